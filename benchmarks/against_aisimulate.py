"""Time NVIDIA's aisimulate beside the twin. It has no LoRA, so both serve the base model alone.

Usage: against_aisimulate.py PATH_TO_AISIMULATE
"""

import json
import os
import subprocess
import sys
import tempfile
import time
import timeit
from pathlib import Path

from loratwin import Lengths, ServerConfig, Workload, load_profile, simulate

REQUESTS, RATE_PER_S, PROMPT_TOKENS, OUTPUT_TOKENS = 27_000, 7.5, 220, 195


def aisimulate_s(program: str, requests: int) -> float:
    lengths = {"input_tokens": PROMPT_TOKENS, "output_tokens": OUTPUT_TOKENS}
    config = {
        "traffic": {
            "source": {"type": "synthetic", **lengths},
            "load": {"type": "poisson", "requests_per_second": RATE_PER_S},
            "stop": {"requests": requests},
        },
        "engine": {
            "mode": "aggregated",
            "model": "meta-llama/Meta-Llama-3.1-8B",
            "hardware": "h100_sxm",
            "backend": "vllm",
            "workers": {"aggregated": {}},
        },
    }
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "config.yaml")
        path.write_text(json.dumps(config))
        command = [program, "predict", "--config", str(path), "--output-dir", f"{folder}/out"]
        start_s = time.perf_counter()
        subprocess.run(
            command, check=True, stdout=subprocess.DEVNULL, env=os.environ | {"HF_HUB_OFFLINE": "1"}
        )
        return time.perf_counter() - start_s


def twin_s() -> float:
    profile = load_profile("h100-64gb-llama-3.1-8b")
    lengths = Lengths.fixed(PROMPT_TOKENS, OUTPUT_TOKENS)
    workload = Workload([], [], lengths, REQUESTS / RATE_PER_S, base_rate_per_s=RATE_PER_S)
    times_s = timeit.repeat(
        lambda: simulate(profile, workload, ServerConfig(0)).summary(), number=1, repeat=51
    )
    return sorted(times_s)[25]


def main(program: str) -> None:
    print(
        f"{REQUESTS:,} requests of {PROMPT_TOKENS}/{OUTPUT_TOKENS} tokens at {RATE_PER_S} a second"
    )
    ours_s = twin_s()
    print(f"loratwin    {1e3 * ours_s:.1f} ms, once loaded", flush=True)
    whole_s, start_up_s = aisimulate_s(program, REQUESTS), aisimulate_s(program, 10)
    print(f"aisimulate  {whole_s:.1f} s, of which {start_up_s:.1f} s is start-up")
    print(f"ratio       {(whole_s - start_up_s) / ours_s:,.0f}×, start-up left out of both")


if __name__ == "__main__":
    main(sys.argv[1])
