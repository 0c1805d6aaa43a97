"""Models that answer (adapters, slots, throughput) without simulating. See `docs/models.md`."""
