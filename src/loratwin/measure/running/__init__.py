"""Observing a vLLM server that is already running, through its API and its metrics alone."""
