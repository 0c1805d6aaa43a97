"""Writing files so that nothing is lost, and reading back what loratwin wrote."""
