"""One file for each question. Each has `run(context) -> Finding`, and is a pipeline target."""
