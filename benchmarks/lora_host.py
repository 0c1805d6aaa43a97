"""Times the host's work in vLLM's own LoRA manager at each step. It needs no GPU.

Run it with the Python of a vLLM environment, and it prints CSV: see docs/maintaining.md.
"""

import sys
import timeit
from functools import partial
from pathlib import Path

import vllm
from vllm.lora.request import LoRARequest

sys.path.append(str(Path(__file__).parents[1] / "tests" / "vllm"))
from load_driver import CountingWorker

CPU_ADAPTERS = (1, 8, 32, 128, 512, 2048)
BATCH_ADAPTERS = (1, 4, 16, 64, 256)


def main() -> None:
    print("vllm,cpu_adapters,adapters,host_ms")
    for registered in CPU_ADAPTERS:
        loras = [LoRARequest(f"a{number}", number + 1, "unread") for number in range(registered)]
        slots = min(registered, max(BATCH_ADAPTERS))
        limits = {"max_sequences": 256, "max_batched_tokens": 2048}
        worker = CountingWorker({"slots": slots, "cpu_slots": registered, **limits})
        for lora in loras:
            worker.add_adapter(lora)
        for count in (count for count in BATCH_ADAPTERS if count <= registered):
            # These are in slots already, so a step only looks each of them up.
            step = partial(worker.set_active_adapters, set(loras[-count:]), None)
            least_ms = 1e3 * min(timeit.repeat(step, number=5, repeat=9)) / 5
            print(f"{vllm.__version__},{registered},{count},{least_ms:.5g}")


if __name__ == "__main__":
    main()
