"""Tables and figures. Import each from its own module, so that editing one rebuilds only it."""
