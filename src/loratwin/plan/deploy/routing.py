"""Where to send each adapter's requests: as a table, and as a config of the LiteLLM proxy."""

from collections.abc import Iterator
from typing import NamedTuple

from loratwin.core.storage.csvfile import csv_text
from loratwin.plan.deploy.flags import FIRST_PORT
from loratwin.plan.deploy.yaml_text import Quoted, yaml_text
from loratwin.plan.stored import Plan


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
    rows = [row._replace(adapter=row.adapter or plan.model) for row in sorted(_rows(plan))]
    if plan.layout == "pool":
        rows = [_Row("*", number, FIRST_PORT + number, 1) for number in range(len(plan.gpus))]
    config = {
        "model_list": list(map(_litellm_entry, rows)),
        "router_settings": {"routing_strategy": "simple-shuffle", "num_retries": 2},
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
