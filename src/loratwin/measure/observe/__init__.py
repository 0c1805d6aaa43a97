"""Observing a server from outside: by probing it as it runs, or from logs and benchmarks."""
