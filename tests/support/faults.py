from pathlib import Path

FAULTS = Path(__file__).parents[1] / "faults"
P = "--profile h100-64gb-llama-3.1-8b"
H = "--gpu-type h100-sxm --model llama-3.1-8b"
L = "--gpu-type l40s --model llama-3.1-8b"
Q = "--gpu-type h100-sxm --model qwen3-8b"


def is_refused(finished, *words):
    last = finished.err.splitlines()[-1]
    return finished.code == 2 and all(word in last for word in words)
