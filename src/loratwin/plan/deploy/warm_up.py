"""Wait for a vLLM server, and send each of its models one request. Arguments: PORT VERSION [PID]"""

import json
import os
import sys
import time
import urllib.request


def ask(port: str, path: str, body: object = None) -> dict:
    headers = {"Content-Type": "application/json"}
    if key := os.environ.get("VLLM_API_KEY"):
        headers["Authorization"] = f"Bearer {key}"
    data = json.dumps(body).encode() if body else None
    request = urllib.request.Request(f"http://127.0.0.1:{port}{path}", data, headers)
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with direct.open(request, timeout=600) as answer:
        return json.loads(answer.read() or "{}")


def warm_up(port: str, planned: str, pid: str = "") -> None:
    while True:
        if pid:
            os.kill(int(pid), 0)  # raises once the server has stopped
        try:
            ask(port, "/health")
            break
        except OSError:
            time.sleep(0.5)
    version = ask(port, "/version")["version"]
    if version.partition("+")[0] != planned:
        print(f"Warning: the plan is for vLLM {planned}, and this is {version}.", file=sys.stderr)
    models = [model["id"] for model in ask(port, "/v1/models")["data"]]
    for model in models:
        ask(port, "/v1/completions", {"model": model, "prompt": [100] * 8, "max_tokens": 2})
    print(f"The server on port {port} is ready: {len(models)} models are warm.", file=sys.stderr)


if __name__ == "__main__":
    try:
        warm_up(*sys.argv[1:])
    except ProcessLookupError:
        sys.exit(f"The server for port {sys.argv[1]} stopped before it was ready. See its log.")
    except OSError as error:
        sys.exit(f"Cannot warm the server on port {sys.argv[1]} ({error}). Is VLLM_API_KEY set?")
