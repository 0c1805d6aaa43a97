"""A stand-in for `vllm serve` that notes how it was started and which models were asked for.

It writes to PORT.json and PORT.asked in the working folder, and fails if `broken` is there.
"""

import json
import os
import sys
from http.server import BaseHTTPRequestHandler, HTTPServer
from itertools import takewhile
from pathlib import Path

WORDS = sys.argv[1:]
PORT = [WORDS[place + 1] for place, word in enumerate(WORDS) if word == "--port"][-1]
MODULES = takewhile(lambda word: word[0] != "-", WORDS[WORDS.index("--lora-modules") + 1 :])
MODELS = [{"id": module.partition("=")[0]} for module in MODULES]


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_GET(self):
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps({"version": "9.9.9", "data": MODELS}).encode())

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        with Path(f"{PORT}.asked").open("a") as stream:
            print(request["model"], file=stream)
        self.do_GET()


if __name__ == "__main__":
    if Path("broken").exists():
        sys.exit(3)
    start = {"words": WORDS, "devices": os.environ.get("CUDA_VISIBLE_DEVICES"), "pid": os.getpid()}
    Path(f"{PORT}.json").write_text(json.dumps(start))
    HTTPServer(("127.0.0.1", int(PORT)), Handler).serve_forever()
