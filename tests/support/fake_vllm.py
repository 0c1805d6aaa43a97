"""A stand-in for `vllm serve` that misbehaves on request.

`FAKE_VLLM` names a folder. Its file `fault` says what goes wrong, and `pids` collects the ids of
every process started. Each request runs alone, at a millisecond a step.
"""

import json
import os
import socket
import subprocess
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

HOME = Path(os.environ["FAKE_VLLM"])
FAULT = (HOME / "fault").read_text()
LOCK = threading.Lock()


def flag(name):
    return sys.argv[sys.argv.index(name) + 1]


def log(line):
    with LOCK, Path(os.environ["LORATWIN_STEP_LOG"]).open("a") as stream:
        stream.write(json.dumps(line) + "\n")


def die(last_words):
    print(last_words, flush=True)
    os._exit(1)


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def begin(self, status=200):
        self.send_response(status)
        self.end_headers()

    def do_GET(self):
        self.begin()
        self.wfile.write(flag("--served-model-name").encode())

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        tokens, prompt_tokens = request["max_tokens"], len(request["prompt"])
        # Faults strike once the first timed run has been stored.
        fault = FAULT if any(Path(sys.argv[2]).parent.glob("run0.json")) else ""
        if fault == "dies":
            die("The engine fell over")
        if fault == "memory mid-run":
            die("torch.OutOfMemoryError: CUDA out of memory")
        if fault == "hangs":
            (HOME / "hanging").touch()
            time.sleep(600)
        self.begin(500 if fault == "refuses" else 200)
        self.wfile.write(b'data: {"choices": [{"text": ""}]}\n\n')
        if fault == "broken stream":
            return
        for step in range(tokens):
            log(
                dict.fromkeys(("entering", "waiting", "skipped", "preemptions"), 0)
                | {"decode_tokens": int(step > 0), "prefill_tokens": prompt_tokens * (step == 0)}
                | {"prefill_pairs": prompt_tokens**2 / 2 * (step == 0)}
                | {"context_tokens": prompt_tokens + step, "adapters": 1, "running": 1}
                | {"kv_share": 0.1, "schedule_ms": 0.1, "step_ms": 1, "end_s": time.monotonic()}
            )
        usage = json.dumps({"usage": {"completion_tokens": tokens}})
        self.wfile.write(f"data: {usage}\n\ndata: [DONE]\n\n".encode())


class Server(ThreadingHTTPServer):
    request_queue_size = socket.SOMAXCONN

    def handle_error(self, *_):
        pass  # cancelled requests


def serve():
    worker = subprocess.Popen(["sleep", "600"])
    with (HOME / "pids").open("a") as stream:
        print(os.getpid(), worker.pid, file=stream)
    (HOME / "arguments").write_text(" ".join(sys.argv))
    if FAULT == "never up":
        print("Still loading", flush=True)
        time.sleep(600)
    if FAULT == "no memory":
        die("ValueError: No available memory for the cache blocks.")
    if FAULT == "gpu in use":
        die("ValueError: Free memory on device is less than desired GPU memory utilization")
    max_model_len = int(flag("--max-model-len"))
    if FAULT == "no memory for long" and max_model_len > 1024:
        die("ValueError: To serve at least one request with the model's max seq len")
    engine = {"vllm_version": "0.32.0", "block_tokens": 32, "max_model_len": max_model_len}
    engine |= {"max_batched_tokens": 2048, "max_sequences": 4}
    log({"kv_tokens": 2 * max_model_len, "dtype_bytes": 4, "engine": engine})
    Server((flag("--host"), int(flag("--port"))), Handler).serve_forever()


if sys.argv[1] == "serve":
    serve()
else:  # called as the environment's Python, to make adapters
    for rank in sys.argv[4:]:
        (Path(sys.argv[3]) / f"rank{rank}").mkdir(parents=True)
