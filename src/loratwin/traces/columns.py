"""Which column holds what, by the names that logs commonly use."""

from loratwin.csvfile import column_key
from loratwin.errors import InputError
from loratwin.traces.tables import Table

# The first name found wins.
_NAMES = {
    "time": "time timestamp arrived_at arrival_s time_s time_ms timestamp_ms starttime start_time "
    "start_times created_at",
    "adapter": "adapter adapter_name adapter_id lora lora_name model name",
    "prompt_tokens": "prompt_tokens input_tokens contexttokens input_length input_lens "
    "num_prefill_tokens request_tokens",
    "output_tokens": "output_tokens completion_tokens generatedtokens output_length output_lens "
    "num_decode_tokens response_tokens",
    "rank": "rank lora_rank r",
    "rate": "rate rate_per_s rps req_s requests_per_s rate_per_min rate_per_hour",
    "path": "path",
    "status": "status",
    "errors": "errors",
    "cache_hit": "cache_hit",
}
NAMES = {role: names.split() for role, names in _NAMES.items()}
KNOWN_KEYS = {name for names in NAMES.values() for name in names}

_FORMATS = {
    "an Azure trace": {"timestamp", "contexttokens"},
    "a Mooncake trace": {"timestamp", "input_length", "hash_ids"},
    "a Vidur trace": {"arrived_at", "num_prefill_tokens"},
    "a BurstGPT trace": {"timestamp", "request_tokens"},
    "a LiteLLM spend log": {"starttime", "completion_tokens"},
    "vllm bench serve results": {"input_lens", "output_lens"},
}


def parse_mapping(text: str) -> dict[str, str]:
    """From `time=ts,adapter=model name`."""
    mapping = {}
    for pair in filter(str.strip, text.split(",")):
        role, _, name = pair.partition("=")
        if column_key(role) not in NAMES or not name.strip():
            raise InputError(
                f"--columns has {pair!r}. Write ROLE=COLUMN, with roles from: {', '.join(NAMES)}."
            )
        mapping[column_key(role)] = name
    return mapping


def find_columns(table: Table, mapping: dict[str, str]) -> dict[str, str]:
    """The key of each role that the table has."""
    chosen = {role: column_key(name) for role, name in mapping.items()}
    for role, key in chosen.items():
        if role not in NAMES or key not in table.keys:
            raise InputError(f"{table.path} has no column {key!r} for {role}. {_it_has(table)}")
    free = [key for key in table.keys if key not in chosen.values()]
    found = {role: next((n for n in names if n in free), None) for role, names in NAMES.items()}
    return {role: key for role, key in found.items() if key} | chosen


def require(table: Table, columns: dict[str, str], *roles: str) -> None:
    if missing := [role for role in roles if role not in columns]:
        raise InputError(
            f"{table.path} has no column for {' or '.join(missing)}. {_it_has(table)} "
            f"Rename one, or map a log's with --columns {missing[0]}=NAME."
        )


def format_name(table: Table) -> str:
    matches = (name for name, keys in _FORMATS.items() if keys <= set(table.keys))
    return next(matches, "a request log")


def implied_time_unit(table: Table, key: str) -> str | None:
    is_mooncake = key == "timestamp" and {"input_length", "output_length"} <= set(table.keys)
    return "ms" if key.endswith("_ms") or is_mooncake else None


def _it_has(table: Table) -> str:
    return f"It has: {', '.join(repr(key[:40]) for key in table.keys[:20])}."
