"""A server that the user has started, at a URL."""

import json
import os
import urllib.request
from http.client import HTTPException
from typing import Any
from urllib.error import HTTPError
from urllib.parse import urlsplit

from loratwin.core.errors import InputError

_TIMEOUT_S = 10
_MOST_BYTES = 64 * 2**20


class _NoRedirect(urllib.request.HTTPRedirectHandler):
    def redirect_request(self, *_: Any, **__: Any) -> None:
        """The key would go to a host that the user did not name."""


class Endpoint:
    def __init__(self, url: str) -> None:
        if "@" in url or "?" in url:
            raise InputError("--url has a password or a query. Give a key in VLLM_API_KEY instead.")
        try:
            parts = urlsplit(url)
            is_good = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
        except ValueError:
            is_good = False
        if not is_good:
            raise InputError(f"--url is {url!r}. Give one such as http://127.0.0.1:8000.")
        self.url = url.rstrip("/").removesuffix("/v1")
        self._key = os.environ.get("VLLM_API_KEY", "").strip()
        if not (self._key.isascii() and self._key.isprintable()):
            raise InputError(
                "VLLM_API_KEY has a line break or a letter beyond ASCII. Set it again."
            )
        self.headers = {"Authorization": f"Bearer {self._key}"} if self._key else {}

    def text(self, path: str) -> str:
        """Over a new connection each time, so that a balancer may choose another replica."""
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}), _NoRedirect)
        request = urllib.request.Request(self.url + path, headers=self.headers)
        try:
            with direct.open(request, timeout=_TIMEOUT_S) as answer:
                return answer.read(_MOST_BYTES).decode(errors="replace")
        except HTTPError as error:
            raise self._refusal(path, error.code) from None
        except (OSError, HTTPException, ValueError) as error:
            reason = self.without_key(str(error))[:200]
            raise InputError(
                f"No vLLM answers at {self.url} ({reason}). Start it, or correct --url."
            ) from None

    def models(self) -> list[dict[str, Any]]:
        """The base model first. An adapter has a `parent`."""
        models = self.json("/v1/models").get("data")
        is_list = isinstance(models, list) and all(isinstance(each, dict) for each in models)
        if not (models and is_list and all(isinstance(each.get("id"), str) for each in models)):
            raise self.not_vllm("/v1/models lists no models")
        return models

    def json(self, path: str) -> dict[str, Any]:
        try:
            answer = json.loads(self.text(path))
        except (json.JSONDecodeError, RecursionError):
            answer = None
        if not isinstance(answer, dict):
            raise self.not_vllm(f"{path} is no JSON object")
        return answer

    def not_vllm(self, reason: str) -> InputError:
        return InputError(
            f"{self.url} does not answer as vLLM does: {reason}. Give the address of one vLLM "
            "server, and not that of a gateway."
        )

    def fault(self, fault: Exception) -> InputError:
        return InputError(f"{self.url}: {self.without_key(str(fault))} See the server's log.")

    def without_key(self, text: str) -> str:
        return text.replace(self._key, "…") if self._key else text

    def _refusal(self, path: str, status: int) -> InputError:
        if status in (401, 403):
            mend = "Correct VLLM_API_KEY" if self._key else "Set VLLM_API_KEY to its key"
            return InputError(f"{self.url} refuses {path} as unauthorised ({status}). {mend}.")
        if 300 <= status < 400:
            return InputError(
                f"{self.url} redirects {path}, which is not followed. Give vLLM's own address."
            )
        return self.not_vllm(f"{path} gives status {status}")
