"""`python -P without_gpu.py [SCRIPT ARGUMENT...]`, in a scheduler environment.

Imports vLLM's scheduler with no GPU in sight, and then runs the script.
"""

import importlib
import runpy
import sys
from importlib.metadata import version


def _hide_gpus(event: str, arguments: tuple) -> None:
    """vLLM finds GPUs through NVML, and would then load kernels built for another torch."""
    if event == "ctypes.dlopen" and "libnvidia-ml" in str(arguments[0]):
        raise OSError("a scheduler environment uses no GPU")


def main() -> None:
    sys.addaudithook(_hide_gpus)
    if version("vllm").startswith("0.8."):  # it fakes triton, after which these cannot be imported
        importlib.import_module("torch._inductor.compile_fx")
        importlib.import_module("torch._dynamo.repro.after_dynamo")
    importlib.import_module("vllm.v1.core.sched.scheduler")
    if sys.argv[1:]:
        del sys.argv[0]
        runpy.run_path(sys.argv[0], run_name="__main__")


if __name__ == "__main__":
    main()
