"""Where to send each adapter's requests: as a table, and as a config of the LiteLLM proxy."""

from collections.abc import Iterator
from typing import NamedTuple

from loratwin.csvfile import csv_text
from loratwin.plan.deploy.flags import FIRST_PORT
from loratwin.plan.deploy.yaml_text import Quoted, yaml_text
from loratwin.plan.stored import Plan
from loratwin.plan.warnings import is_plain_to_litellm
from loratwin.twin.routers import LeastLoaded, Scorers, Weights


class _Row(NamedTuple):
    adapter: str  # empty for the base model
    gpu: int
    port: int
    weight: float


def routing_csv(plan: Plan) -> str:
    return csv_text((row._asdict() for row in sorted(_rows(plan))), _Row._fields)


def litellm_yaml(plan: Plan) -> str:
    heading = [
        "For the LiteLLM proxy, in front of the servers of serve.sh:",
        "  litellm --config litellm.yaml --host 127.0.0.1",
        "It needs a key of your own in LITELLM_MASTER_KEY, which clients then send.",
        "Change each api_base if the servers run elsewhere.",
    ]
    strategy = "simple-shuffle"
    if plan.layout == "pool":
        rows = [_Row("*", number, FIRST_PORT + number, 1) for number in range(len(plan.gpus))]
        name = (plan.router or "").partition(":")[0]
        strategy = "least-busy" if name in (LeastLoaded.name, Scorers.name) else strategy
        if name not in (LeastLoaded.name, Weights.name):
            nearest = LeastLoaded.name if name == Scorers.name else Weights.name
            heading.append(
                f"The plan is for the router {plan.router}, which LiteLLM lacks. Try the nearest "
                f"with: loratwin check LOG --plan DIR --router {nearest}"
            )
    else:
        named = [row._replace(adapter=row.adapter or plan.model) for row in sorted(_rows(plan))]
        rows = [row for row in named if is_plain_to_litellm(row.adapter)]
        if len(rows) < len(named):
            heading.append("Names that LiteLLM would read as a pattern or a variable are left out.")
    if any(max(adapter.name) > "\xff" for adapter in plan.adapters):
        heading.append("LiteLLM 1.108 fails on a name with letters beyond Latin-1. Rename those.")
    config = {
        "model_list": list(map(_litellm_entry, rows)),
        "router_settings": {"routing_strategy": strategy, "num_retries": 2},
    }
    return yaml_text(heading, config)


def _litellm_entry(row: _Row) -> dict:
    return {
        "model_name": Quoted(row.adapter),
        "litellm_params": {
            "model": Quoted(f"hosted_vllm/{row.adapter}"),
            "api_base": f"http://127.0.0.1:{row.port}/v1",
            "api_key": "os.environ/VLLM_API_KEY",
            "weight": row.weight,
        },
    }


def _rows(plan: Plan) -> Iterator[_Row]:
    for number, gpu in enumerate(plan.gpus):
        pairs = (*zip(gpu.adapters, gpu.weights, strict=True), ("", gpu.base_model_weight))
        yield from (_Row(name, number, FIRST_PORT + number, w) for name, w in pairs if w)
