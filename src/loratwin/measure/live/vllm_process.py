"""The life of one `vllm serve` process, and why it failed if it did."""

import http.client
import re
import secrets
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path
from typing import NamedTuple

from loratwin.core.errors import InputError

HOST = "127.0.0.1"
_PORT_TRIES = 3
_OUT_OF_MEMORY = re.compile(
    r"No available memory for the cache blocks|To serve at least one request with the model"
    r"|CUDA out of memory|OutOfMemoryError|CUDA error: out of memory"
)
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


class ServerFault(Exception):
    """The server stopped answering as it should. Its log decides what that means."""


class OutOfMemory(Exception):
    """A result, not a failure."""


class Launch(NamedTuple):
    command: list[str]
    variables: dict[str, str]
    folder: Path
    locks: list[int]
    timeout_s: float


@dataclass(frozen=True)
class Server:
    port: int
    # Unique, so that another server on the port is never taken for this one.
    base_model: str
    step_log: Path

    @property
    def url(self) -> str:
        return f"http://{HOST}:{self.port}"

    @property
    def args(self) -> list[str]:
        return [
            *("--host", HOST, "--port", str(self.port), "--served-model-name", self.base_model),
            *("--scheduler-cls", "loratwin_steplog.StepLog", "--disable-uvicorn-access-log"),
        ]


@contextmanager
def serving(launch: Launch) -> Iterator[Server]:
    log = launch.folder / "server.log"
    for tries_left in reversed(range(_PORT_TRIES)):
        server = Server(free_port(), f"base-{secrets.token_hex(4)}", launch.folder / "steps.jsonl")
        is_up = False
        try:
            with _process(launch, server, log) as process:
                _wait_until_up(process, server, launch.timeout_s)
                is_up = True
                try:
                    yield server
                except ServerFault:
                    with suppress(subprocess.TimeoutExpired):
                        process.wait(1)  # a dying server is still writing its reason
                    raise
            return
        except ServerFault as fault:
            text = log.read_text(errors="replace")
            if reason := _OUT_OF_MEMORY.search(text):
                raise OutOfMemory(reason[0]) from fault
            if is_up or not tries_left or "address already in use" not in text.lower():
                raise InputError(
                    f"{fault} Finished measurements are kept for the next try. "
                    f"{describe_failure(log, text)}"
                ) from fault


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind((HOST, 0))
        return probe.getsockname()[1]


@contextmanager
def _process(launch: Launch, server: Server, log: Path) -> Iterator[subprocess.Popen]:
    command = [*launch.command, *server.args]
    try:
        server.step_log.write_bytes(b"")
        with log.open("wb") as stream:
            process = subprocess.Popen(
                command,
                env=launch.variables | {"LORATWIN_STEP_LOG": str(server.step_log)},
                stdin=subprocess.DEVNULL,
                stdout=stream,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
    except OSError as error:
        raise InputError(f"Cannot start {command[0]}: {error}. Check its environment.") from error
    # The guard inherits the locks, so the GPU is not handed on before the server has left it.
    guard = [sys.executable, "-P", str(Path(__file__).with_name("guard.py")), str(process.pid)]
    try:
        with subprocess.Popen(
            guard, stdin=subprocess.PIPE, start_new_session=True, pass_fds=launch.locks
        ) as watching:
            try:
                yield process
            finally:
                watching.communicate()
    finally:
        process.kill()
        process.wait()


def _wait_until_up(process: subprocess.Popen, server: Server, timeout_s: float) -> None:
    deadline_s = time.monotonic() + timeout_s
    while not _answers(server):
        if process.poll() is not None:
            raise ServerFault(f"The server ended with status {process.returncode} as it started.")
        if time.monotonic() > deadline_s:
            raise ServerFault(f"The server was not up after {timeout_s:g} s (start_timeout_s).")
        time.sleep(0.1)


def _answers(server: Server) -> bool:
    connection = http.client.HTTPConnection(HOST, server.port, timeout=1)
    try:
        connection.request("GET", "/v1/models")
        return server.base_model.encode() in connection.getresponse().read()
    except (OSError, http.client.HTTPException):
        return False
    finally:
        connection.close()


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
