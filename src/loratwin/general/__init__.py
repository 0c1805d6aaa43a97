"""The public names of `docs/general.md`."""
