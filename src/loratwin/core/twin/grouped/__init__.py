"""The scheduler for several groups of layers, and for speculation.

Requests then no longer advance together, so it visits each running one, as vLLM does. With one
group and no drafts it takes the same steps as `scheduler.py`, which is several times faster.
"""
