"""Where to send each adapter's requests: as a table, and as a config of the LiteLLM proxy."""

from collections.abc import Callable, Sequence

from loratwin.core.storage.csvfile import csv_text
from loratwin.plan.deploy.yaml_text import Quoted, yaml_text
from loratwin.plan.serve_flags import FIRST_PORT
from loratwin.plan.stored import Detour, Plan

ROUTER_SETTINGS = {"routing_strategy": "simple-shuffle", "num_retries": 2}
_PRIORITY_HEADER = "X-Vllm-Priority"  # vLLM prefers it to a priority in the client's own request
_Row = tuple[str, int, bool, float]  # a `Detour`'s fields


def routing_csv(plan: Plan) -> str:
    priorities = _priorities(plan)
    columns = ("adapter", "gpu", "port", "weight", *["priority"] * bool(priorities))
    rows = (
        (name, number, FIRST_PORT + number, weight, priorities.get(name, 0))
        for name, number, _, weight in _rows(plan)
    )
    return csv_text((dict(zip(columns, row, strict=False)) for row in rows), columns)


def litellm_yaml(plan: Plan) -> str:
    heading = [
        "For the LiteLLM proxy, in front of the servers of serve.sh:",
        "  litellm --config litellm.yaml --host 127.0.0.1",
        "It needs a key of your own in LITELLM_MASTER_KEY, which clients then send.",
        "Change each api_base if the servers run elsewhere.",
    ]
    entries = litellm_entries(plan, lambda number, _: f"127.0.0.1:{FIRST_PORT + number}")
    return yaml_text(heading, {"model_list": entries, "router_settings": ROUTER_SETTINGS})


def litellm_entries(
    plan: Plan, address: Callable[[int, bool], str], detours: Sequence[Detour] = ()
) -> list[dict]:
    """`address` is that of a server, or of its stand-in."""
    priorities, elsewhere = _priorities(plan), {each.adapter for each in detours}
    rows = [row for row in _rows(plan) if row[0] not in elsewhere]
    rows += [(each.adapter, each.server, each.is_stand_in, each.weight) for each in detours]
    if plan.layout == "pool" and not priorities:
        rows = [("*", number, False, 1) for number in range(len(plan.gpus))]
    entries = {}
    for name, number, is_stand_in, weight in rows:
        params = {
            "model": Quoted(f"hosted_vllm/{name or plan.model}"),
            "api_base": f"http://{address(number, is_stand_in)}/v1",
            "api_key": "os.environ/VLLM_API_KEY",
            "weight": weight,
        }
        if priorities:
            params["extra_headers"] = {_PRIORITY_HEADER: Quoted(priorities.get(name, 0))}
        entry = {"model_name": Quoted(name or plan.model), "litellm_params": params}
        entries[name, params["api_base"]] = entry  # a pool's replicas may have one address
    return list(entries.values())


def _priorities(plan: Plan) -> dict[str, int]:
    """A server that does not schedule by them ignores them."""
    is_used = any(gpu.by_priority for gpu in plan.gpus)
    return {adapter.name: adapter.priority for adapter in plan.adapters if is_used}


def _rows(plan: Plan) -> list[_Row]:
    each = enumerate(gpu.weight_of for gpu in plan.gpus)
    return sorted((name, n, False, weight) for n, own in each for name, weight in own.items())
