"""What a pasted `vllm serve` line says. Each word is applied, known not to matter, or refused."""

import argparse
import json
import re
import shlex
from typing import Any, NamedTuple, NoReturn

from loratwin.core.errors import InputError, require_whole
from loratwin.core.estimate.server import DEFAULT_MAX_RANK, OPTION_NAMES
from loratwin.core.profile.memory import SLOT_RANKS
from loratwin.core.workload.requests import MAX_ADAPTERS

_LONGEST_THAT_FITS = -1  # as `--max-model-len`
_PROGRAM = re.compile(r"(.*/)?vllm((==|@)[\w.+]+)?|vllm\.entrypoints\.openai\.api_server")
_IMAGE = re.compile(r"(.*/)?vllm/vllm-openai([:@].*)?")
_VERSION = re.compile(r"vllm(?:-openai:|==|@)v?(\d+\.\d+\.\d+)")
_SHELL_ENDINGS = ("&", "&&", ";", "|", "||")
_QUOTED_OR_COMMENT = re.compile(r"""(\\.|'[^']*'|"(?:\\.|[^"\\])*")|(?<!\S)#.*""")
_FLAG = re.compile(r"--|-[a-zA-Z]")
# These change neither speed nor memory, or only how the server is reached. By their values:
_HARMLESS_SWITCHES = re.compile(
    r"--(no-)?(trust-.*|allow-credentials|skip-tokenizer-init|use-tqdm-on-load|use-v2-block-manager"
    r"|return-tokens-as-token-ids|exclude-tools-.*|log-error-stack|enable-ssl-refresh"
    r"|(enable|disable)-(log-.*|.*-log|.*-details|.*-metrics|auto-tool-choice|.*-docs|reasoning"
    r"|request-id-headers|server-load-tracking|force-include-usage|tokenizer-info-endpoint))"
    r"|--enable-chunked-prefill"
)
_HARMLESS_WITH_ONE = re.compile(
    r"--(host|port|grpc-port|uds|seed|download-dir|(code-)?revision|hf-token|root-path|swap-space"
    r"|response-role|(override-)?generation-config|.*-parser(-plugin)?|tokenizer.*|config-format"
    r"|(default-)?chat-template.*|ssl-.*|allowed-.*|otlp-.*|uvicorn-.*|log-level|logging-config"
    r"|max-log-len|max-logprobs|shutdown-timeout|safetensors-.*|model-loader-extra-config"
    r"|disable-access-log-for-endpoints|show-hidden-metrics-for-version|kv-events-config"
    r"|prefix-caching-hash-algo|device-ids|guided-decoding-backend)"
)
# These are harmless only with such values, which are mostly vLLM's defaults.
_HARMLESS_VALUES = {
    "--load-format": r"(?!bitsandbytes|gguf).*",
    "--distributed-executor-backend": "mp|uni",
    **dict.fromkeys(("--lora-dtype", "--device", "--model-impl"), "auto|cuda|vllm|b?float16"),
    **dict.fromkeys(("--task", "--runner"), "auto|generate"),
    **dict.fromkeys(("--cpu-offload-gb", "--long-prefill-token-threshold"), r"0(\.0)?"),
    **dict.fromkeys(("--pipeline-parallel-size", "-pp", "--stream-interval"), "1"),
    **dict.fromkeys(("--data-parallel-size", "-dp", "--num-scheduler-steps"), "1"),
}
_VARIABLE = re.compile(r"(?:-e|--env=)?((?:VLLM|NCCL|CUDA)_\w+(?:=.*)?)")
_HARMLESS_VARIABLES = re.compile(
    r"VLLM_USE_V1=1|(VLLM_(API_KEY|.*LOG.*|ALLOW_.*|NO_USAGE_STATS|DO_NOT_TRACK|PLUGINS|HOST_IP|PORT"
    r"|LORA_RESOLVER_.*|.*_ROOT|WORKER_MULTIPROC_METHOD|USE_MODELSCOPE|.*TIMEOUT.*)"
    r"|CUDA_(VISIBLE_DEVICES|DEVICE_ORDER|HOME)|NCCL_(DEBUG|SOCKET_IFNAME))(=.*)?"
)
# Before the program, these starve its host or hide its settings.
_HOST_LIMITS = re.compile(r"--(cpus|cpuset-cpus|cpu-quota|memory|env-file)(=.*)?|taskset")
_MENDS = {
    "--config": "Write that file's settings as flags",
    "--env-file": "Write that file's variables with -e",
    **dict.fromkeys(("--data-parallel-size", "-dp"), "Remove it, and multiply --replicas by it"),
}
# Some of these only change how many drafts are accepted, which is given apart.
_DRAFTING_KEYS = {"method", "model", "num_speculative_tokens", "revision"}
_DRAFTING_KEYS |= {"prompt_lookup_min", "prompt_lookup_max", "draft_tensor_parallel_size"}
_OF_ENGINE = ("block_tokens", "graph_tokens")
_MEND = "Remove it to judge the server without it"


class ServeLine(NamedTuple):
    """With vLLM's defaults for LoRA, and None or no key for the others."""

    model: str | None
    settings: dict[str, Any]  # by the names that `estimate_profile` takes
    slots: int
    cpu_slots: int
    max_rank: int
    prefix_caching: bool | None
    adapters: dict[str, str]  # the paths in --lora-modules, by name
    base_names: list[str]
    fits_model_len: bool
    has_embedding_slots: bool
    engine: dict[str, int]  # keys of `EngineSettings`
    kv_cache_bytes: int | None
    kv_blocks: int | None
    speculative_config: str | None
    scheduling_policy: str | None


class LoraFlags(NamedTuple):
    """What a user says of a server. None is not said."""

    slots: int | None
    cpu_slots: int | None
    max_rank: int | None


def lora_flags(line: ServeLine | None, given: LoraFlags, max_loras: int | None = None) -> LoraFlags:
    """Those that were given win over the line. As in a line, `max_loras` brings vLLM's defaults."""
    slots, cpu_slots, max_rank = given
    has_vllms_defaults = line or (slots is None and max_loras is not None)
    slots = slots if max_loras is None else max_loras
    if has_vllms_defaults:
        own = LoraFlags(*line[2:5]) if line else LoraFlags(0, 0, DEFAULT_MAX_RANK)
        slots = own.slots if slots is None else slots
        if cpu_slots is None:
            cpu_slots = max(own.cpu_slots or 0, slots or 0) or None
        max_rank = own.max_rank if max_rank is None else max_rank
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


def parse_serve_line(text: str, version: str | None = None) -> ServeLine:
    """`version` is vLLM's, if the user gave it apart."""
    before, words = _arguments(text)
    first = [words.pop(0)] if words and not words[0].startswith("-") else []
    found, others = _parser().parse_known_args(words)
    model, *strays = [*first, *filter(None, [found.model]), *_plain_words(others)] or [None]
    if strays:
        _refuse(strays[0], "Write it out, or remove it")
    found.vllm_version = _version_in(before, version)
    fits_model_len = found.max_model_len == _LONGEST_THAT_FITS
    found.max_model_len = None if fits_model_len else found.max_model_len
    values = vars(found) | _drafting(found.speculative_config)
    slots = found.max_loras if found.enable_lora else 0
    if (found.max_cpu_loras or slots) < slots:
        raise InputError("--serve has --max-cpu-loras under --max-loras. Raise it.")
    return ServeLine(
        model,
        {name: values[name] for name in OPTION_NAMES if values.get(name) is not None},
        slots,
        found.max_cpu_loras or 0,
        found.max_lora_rank,
        found.enable_prefix_caching,
        dict(map(_adapter, found.lora_modules)),
        found.served_model_name,
        fits_model_len,
        bool(found.enable_lora_embedding_modules),
        {name: values[name] for name in _OF_ENGINE if values[name] is not None},
        found.kv_cache_memory_bytes,
        found.num_gpu_blocks_override,
        found.speculative_config,
        found.scheduling_policy,
    )


def _refuse(word: str, mend: str = _MEND) -> NoReturn:
    raise InputError(f"--serve has {word[:80]!r}, which loratwin does not model. {mend}.")


def _drafting(text: str | None) -> dict[str, Any]:
    """The settings in a `--speculative-config`."""
    if text is None:
        return {}
    try:
        config = {key: value for key, value in json.loads(text).items() if value is not None}
    except (ValueError, RecursionError, AttributeError):
        raise InputError(
            "--speculative-config is no JSON object. Paste it with its quotes."
        ) from None
    for key in config.keys() - _DRAFTING_KEYS:
        _refuse(f"--speculative-config's {key}")
    method, model = str(config.get("method", "")), config.get("model")
    if "ngram" in (method.removesuffix("_gpu"), str(model).strip("[]")):
        model = "ngram"
    elif method.endswith("mtp") or not (method or model):
        model = "mtp"
    elif method not in ("", "eagle", "eagle3", "draft_model"):
        _refuse(f"the speculative method {method}")
    if not isinstance(model, str) or "num_speculative_tokens" not in config:
        raise InputError("--speculative-config lacks its model or num_speculative_tokens. Add it.")
    return {"draft_model": model, "draft_tokens": config["num_speculative_tokens"]}


def _plain_words(others: list[str]) -> list[str]:
    """Those that are no flag and no flag's value. A flag that may matter is refused."""
    plain, words = [], iter(others)
    for word in words:
        flag, equals, value = word.partition("=")
        if not _FLAG.match(word):
            plain.append(word)
        elif not _HARMLESS_SWITCHES.fullmatch(flag):
            allowed = ".*" if _HARMLESS_WITH_ONE.fullmatch(flag) else _HARMLESS_VALUES.get(flag)
            if not allowed or not re.fullmatch(allowed, value if equals else next(words, ""), re.S):
                _refuse(flag, _MENDS.get(flag, _MEND))
    return plain


def _version_in(before: list[str], given: str | None) -> str | None:
    """`before` are the words up to vLLM's arguments: variables, `docker run`, and the program."""
    for word in before:
        variable = _VARIABLE.fullmatch(word)
        if variable and not _HARMLESS_VARIABLES.fullmatch(variable[1]):
            _refuse(variable[1].partition("=")[0])
        if _HOST_LIMITS.fullmatch(word):
            _refuse(flag := word.partition("=")[0], _MENDS.get(flag, _MEND))
    if stated := _VERSION.findall(" ".join(before)):
        return stated[-1]
    is_latest = any(re.fullmatch(r".*vllm-openai(:latest)?", word) for word in before)
    is_contained = {"docker", "podman", "nerdctl"} & set(before) or any(map(_IMAGE.match, before))
    if is_contained and not (is_latest or given):
        raise InputError("--serve has an image whose vLLM is not known. Give --vllm-version.")
    return None


def _adapter(module: str) -> tuple[str, str]:
    """vLLM takes name=path, or a JSON object."""
    try:
        fields = json.loads(module)
        return str(fields["name"]), str(fields.get("path", ""))
    except (ValueError, RecursionError, KeyError, TypeError):
        name, _, path = module.partition("=")
        return name, path


def _arguments(text: str) -> tuple[list[str], list[str]]:
    """The words up to the program's name, and those from there to a redirection or next command."""
    text = _QUOTED_OR_COMMENT.sub(r"\1", text)
    try:
        words = shlex.split(re.sub(r"\\\r?\n", " ", text))
    except ValueError as error:
        raise InputError(f"--serve: {error}. Paste the whole line, within quotes.") from error
    programs = [n for n, word in enumerate(words) if _PROGRAM.fullmatch(word) or _IMAGE.match(word)]
    is_served = [place for place in programs if words[place + 1 : place + 2] == ["serve"]]
    if len(is_served) > 1:
        raise InputError("--serve has several servers. Paste one line, and give --replicas.")
    if not (programs or (words and words[0].startswith("--"))):
        raise InputError("--serve has no `vllm serve`. Paste the whole line, within quotes.")
    # A container or a volume may be called vllm too, but that comes before the image or module.
    images = [n for n in programs if not re.fullmatch(r"(.*/)?vllm", words[n])] or programs
    start = is_served[0] + 2 if is_served else images[-1] + 1 if images else 0
    before, words = words[:start], words[start:]
    ends = (
        n for n, word in enumerate(words) if word in _SHELL_ENDINGS or re.match(r"[\d&]?>", word)
    )
    return before, list(map(_with_hyphens, words[: next(ends, None)]))


def _with_hyphens(word: str) -> str:
    flag, equals, value = word.partition("=")
    return flag.replace("_", "-") + equals + value if word.startswith("--") else word


def _parser() -> _Parser:
    parser = _Parser(add_help=False)
    add, switch = parser.add_argument, argparse.BooleanOptionalAction
    add("--model")
    add("--dtype")
    add("--scheduling-policy", choices=("fcfs", "priority"))
    add("--quantization", "-q")
    add("--kv-cache-dtype", dest="kv_dtype")
    add("--mamba-ssm-cache-dtype", dest="state_dtype")
    add("--speculative-config", "-sc")
    add("--tensor-parallel-size", "-tp", dest="tensor_parallel", type=int)
    add("--gpu-memory-utilization", "--device-memory-utilization", type=float)
    add("--max-model-len", type=_length)
    for flag in (
        "--max-num-batched-tokens",
        "--kv-cache-memory-bytes",
        "--num-gpu-blocks-override",
    ):
        add(flag, type=_count)
    add("--block-size", dest="block_tokens", type=int, choices=[2**n for n in range(13)])
    add("--max-cudagraph-capture-size", dest="graph_tokens", type=_count)
    add("--max-num-seqs", type=int)
    add("--max-loras", type=int, default=1)
    add("--max-cpu-loras", type=int)
    add("--max-lora-rank", type=int, default=DEFAULT_MAX_RANK)
    for flag in ("--lora-modules", "--served-model-name", "--api-key"):
        add(flag, nargs="*", default=[])
    add("--lora-target-modules", nargs="+")
    for name in (
        *("enable-lora", "enable-prefix-caching", "async-scheduling", "enforce-eager"),
        *("fully-sharded-loras", "specialize-active-lora", "enable-lora-embedding-modules"),
        "language-model-only",
    ):
        add(f"--{name}", action=switch)
    return parser


def _length(text: str) -> int:
    return _LONGEST_THAT_FITS if text.lower() in ("auto", "-1") else _count(text)


def _count(text: str) -> int:
    """vLLM reads 32k as 32,000 and 32K as 32,768."""
    found = re.fullmatch(r"(\d{1,13}(?:\.\d+)?)([kKmMgG]?)", text)
    if not found:
        raise argparse.ArgumentTypeError(f"{text!r} is no count")
    power = " kmg".index(found[2].lower())
    return int(float(found[1]) * (1024 if found[2].isupper() else 1000) ** power)


def stated_settings(server_args: tuple[str, ...]) -> dict[str, Any]:
    """Those among the arguments that a profile was made with."""
    values = vars(_parser().parse_known_args(list(map(_with_hyphens, server_args)))[0])
    values |= _drafting(values["speculative_config"])
    return {name: values[name] for name in OPTION_NAMES if values.get(name) is not None}
