"""One model for every GPU, base model and kind of traffic. docs/general.md explains it."""
