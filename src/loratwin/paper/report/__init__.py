"""The paper's tables and figures. Import each from its module, so that an edit rebuilds only it."""
