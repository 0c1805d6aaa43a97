"""What a pasted `vllm serve` line says about a server."""

import argparse
import json
import re
import shlex
from itertools import pairwise
from typing import Any, NamedTuple, NoReturn

from loratwin.errors import InputError, require_whole
from loratwin.estimate.server import DEFAULT_MAX_RANK, OPTION_NAMES
from loratwin.profile.memory import SLOT_RANKS
from loratwin.workload.requests import MAX_ADAPTERS

_PROGRAM = re.compile(r"(.*/)?vllm|vllm\.entrypoints\.openai\.api_server|vllm/vllm-openai(:.*)?")
_SHELL_ENDINGS = ("&", "&&", ";", "|", "||")
_QUOTED_OR_COMMENT = re.compile(r"""(\\.|'[^']*'|"(?:\\.|[^"\\])*")|(?<!\S)#.*""")
# A word processor turns two hyphens into a dash.
_FLAG = re.compile(r"--|-[a-zA-Z]|[–—]")
# These change neither speed nor memory, or only how the server is reached.
_HARMLESS = re.compile(
    r"--(no-)?(host|port|uds|api-key|served-model-name|trust-remote-code|seed"
    r"|download-dir|revision|load-format|hf-token|root-path|response-role|generation-config"
    r"|swap-space|(enable|disable)-(.*log.*|.*-details|.*-metrics|auto-tool-choice)|.*-parser"
    r"|(skip-)?tokenizer.*|chat-template.*|ssl-.*|allowed-.*|otlp-.*|uvicorn-.*"
    r"|enable-chunked-prefill)"
)


class ServeLine(NamedTuple):
    """With vLLM's defaults for LoRA, and None or no key for the others."""

    model: str | None
    settings: dict[str, Any]  # by the names that `estimate_profile` takes
    slots: int
    cpu_slots: int
    max_rank: int
    prefix_caching: bool | None
    not_modelled: list[str]
    adapters: list[str]  # the names in --lora-modules


class LoraFlags(NamedTuple):
    """What a user says of a server. None is not said."""

    slots: int | None
    cpu_slots: int | None
    max_rank: int | None


def lora_flags(line: ServeLine | None, given: LoraFlags) -> LoraFlags:
    """Those that were given win over the line."""
    slots, cpu_slots, max_rank = given
    if line:
        slots = line.slots if slots is None else slots
        if cpu_slots is None:
            cpu_slots = max(line.cpu_slots, given.slots or 0) or None
        max_rank = line.max_rank if max_rank is None else max_rank
    if max_rank not in (None, 1, *SLOT_RANKS):
        raise InputError(f"--max-lora-rank is {max_rank}. vLLM takes 1 or one of {SLOT_RANKS}.")
    require_whole("--slots", slots or 0, 0, MAX_ADAPTERS)
    if cpu_slots is not None:
        label = "--max-cpu-loras, which cannot be under --max-loras,"
        require_whole(label, cpu_slots, slots or 1, MAX_ADAPTERS)
    return LoraFlags(slots, cpu_slots, max_rank)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"--serve: {message}. Paste the line as vLLM takes it.")


def parse_serve_line(text: str) -> ServeLine:
    words = _arguments(text)
    model = words.pop(0) if words and not words[0].startswith("-") else None
    found, others = _parser().parse_known_args(words)
    if found.config:
        raise InputError("--serve has --config. Write that file's settings as flags.")
    if max(found.pipeline_parallel_size, found.data_parallel_size) > 1:
        raise InputError(
            "--serve has pipeline or data parallelism, which is not modelled. For data "
            "parallelism, leave it out and multiply --replicas by its size."
        )
    values = vars(found)
    slots = found.max_loras if found.enable_lora else 0
    flags = [word.partition("=")[0] for word in others if _FLAG.match(word)]
    # A shell variable that is no flag's value may hold any flags.
    pairs = pairwise(["", *others])
    flags += [word for before, word in pairs if word.startswith("$") and not _FLAG.match(before)]
    return ServeLine(
        model or found.model,
        {name: values[name] for name in OPTION_NAMES if values.get(name) is not None},
        slots,
        found.max_cpu_loras or slots,
        found.max_lora_rank,
        found.enable_prefix_caching,
        [
            flag
            for flag in flags
            if flag.startswith("--no-enable-chunk") or not _HARMLESS.fullmatch(flag)
        ],
        list(map(_adapter_name, found.lora_modules)),
    )


def _adapter_name(module: str) -> str:
    """vLLM takes name=path, or a JSON object."""
    try:
        return str(json.loads(module)["name"])
    except (ValueError, RecursionError, KeyError, TypeError):
        return module.partition("=")[0]


def _arguments(text: str) -> list[str]:
    """Those after the program's name, and before any redirection or further command."""
    text = _QUOTED_OR_COMMENT.sub(r"\1", text)
    try:
        words = shlex.split(re.sub(r"\\\r?\n", " ", text))
    except ValueError as error:
        raise InputError(f"--serve: {error}. Paste the whole line, within quotes.") from error
    programs = [place for place, word in enumerate(words) if _PROGRAM.fullmatch(word)]
    if programs:
        is_served = [place for place in programs if words[place + 1 : place + 2] == ["serve"]]
        if len(is_served) > 1:
            raise InputError("--serve has several servers. Paste one line, and give --replicas.")
        words = words[is_served[0] + 2 :] if is_served else words[programs[-1] + 1 :]
    elif not (words and words[0].startswith("--")):
        raise InputError("--serve has no `vllm serve`. Paste the whole line, within quotes.")
    ends = (
        n for n, word in enumerate(words) if word in _SHELL_ENDINGS or re.match(r"[\d&]?>", word)
    )
    return list(map(_with_hyphens, words[: next(ends, None)]))


def _with_hyphens(word: str) -> str:
    flag, equals, value = word.partition("=")
    return flag.replace("_", "-") + equals + value if word.startswith("--") else word


def _parser() -> _Parser:
    parser = _Parser(add_help=False)
    add, switch = parser.add_argument, argparse.BooleanOptionalAction
    for flag in ("--model", "--config", "--dtype"):
        add(flag)
    add("--quantization", "-q")
    add("--kv-cache-dtype", dest="kv_dtype")
    add("--tensor-parallel-size", "-tp", dest="tensor_parallel", type=int)
    add("--pipeline-parallel-size", "-pp", type=int, default=1)
    add("--data-parallel-size", "-dp", type=int, default=1)
    add("--gpu-memory-utilization", type=float)
    add("--max-model-len", type=_count)
    add("--max-num-batched-tokens", type=_count)
    add("--max-num-seqs", type=int)
    add("--max-loras", type=int, default=1)
    add("--max-cpu-loras", type=int)
    add("--max-lora-rank", type=int, default=DEFAULT_MAX_RANK)
    add("--lora-modules", nargs="*", default=[])
    add("--lora-target-modules", nargs="+")
    for name in (
        *("enable-lora", "enable-prefix-caching", "async-scheduling", "enforce-eager"),
        *("fully-sharded-loras", "specialize-active-lora"),
    ):
        add(f"--{name}", action=switch)
    return parser


def _count(text: str) -> int:
    """vLLM reads 32k as 32,000 and 32K as 32,768."""
    found = re.fullmatch(r"(\d{1,10}(?:\.\d+)?)([kKmM]?)", text)
    if not found:
        raise argparse.ArgumentTypeError(f"{text!r} is no number of tokens")
    sizes = {"": 1, "k": 10**3, "K": 2**10, "m": 10**6, "M": 2**20}
    return int(float(found[1]) * sizes[found[2]])
