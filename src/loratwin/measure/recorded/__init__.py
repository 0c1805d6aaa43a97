"""Observations from files: a server's log, or the results of a benchmark."""
