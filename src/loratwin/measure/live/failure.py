"""Why a server failed, from its log.

The log ends with the API server's complaint that the engine is gone. The cause is the first
exception, which the engine or a worker logged long before.
"""

import re
from collections.abc import Iterator
from itertools import takewhile
from pathlib import Path
from typing import NamedTuple

_SHOWN_LINES, _SHOWN_CHARACTERS = 15, 400
_COLOUR = re.compile(r"\x1b\[[\d;]*m")
# As in "(EngineCore pid=7) ERROR 01-31 12:00:00 [core.py:9] text". Either part may be missing.
_LINE = re.compile(
    r"(?P<process>\([^()]*pid=\d+\) ?)?"
    r"(?P<stamp>(?P<level>[A-Z]+) [\d-]+ [\d:.]+ \[[^\]]*\] ?)?(?P<text>.*)"
)
_TRACEBACK = "Traceback (most recent call last):"
_CHAINED = ("During handling of the above exception", "The above exception was the direct cause")
_MENDS = {
    r"nvcc|Ninja build failed": (
        "vLLM tried to compile FlashInfer's kernels. Load a CUDA 13 toolkit, run `vllm "
        "download-kernels` in its environment, or give it --attention-backend FLASH_ATTN."
    ),
    r"Free memory on device": "Stop what else uses the GPU, or lower --gpu-memory-utilization.",
    r"/dev/shm": "Enlarge /dev/shm, as with Docker's --shm-size.",
    r"Read-only file system|Disk quota exceeded": (
        "Set VLLM_CACHE_ROOT, TRITON_CACHE_DIR and FLASHINFER_WORKSPACE_BASE to a folder with room."
    ),
}


class _Line(NamedTuple):
    process: str
    stamp: str
    level: str
    text: str


def describe_failure(log: Path, text: str) -> str:
    """The first exception with its mend, if one is known. Without any, the end of the log."""
    text = _COLOUR.sub("", text)
    if cause := list(_first_exception(text)):
        heading, shown = f"The first exception in {log}:", cause[:_SHOWN_LINES]
    else:
        heading, shown = f"The end of {log}:", text.splitlines()[-_SHOWN_LINES:]
    mends = [mend for sign, mend in _MENDS.items() if re.search(sign, "\n".join(cause))]
    return "\n".join([heading, *(line[:_SHOWN_CHARACTERS] for line in shown), *mends[:1]])


def _first_exception(log_text: str) -> Iterator[str]:
    """Its message, and those of the exceptions that were raised in handling it."""
    lines = [_Line(*found.groups("")) for found in map(_LINE.match, log_text.splitlines()) if found]
    # vLLM also logs tracebacks that it recovers from, below the level of an error.
    starts = (
        number
        for number, line in enumerate(lines)
        if line.text.endswith(_TRACEBACK) and line.level in ("", "ERROR", "CRITICAL")
    )
    if (start := next(starts, None)) is None:
        return
    first = lines[start]
    own = (line for line in lines[start + 1 :] if line.process == first.process)
    in_frames, is_chained = True, False
    for line in takewhile(lambda line: line.stamp == first.stamp, own):
        if line.text == _TRACEBACK:
            if not is_chained:
                return
            in_frames, is_chained = True, False
        elif line.text.startswith(_CHAINED):
            is_chained = True
        elif line.text.strip() and not (in_frames and line.text.startswith(" ")):
            in_frames = False
            yield line.text
