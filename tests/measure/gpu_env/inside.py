"""Asks vLLM's GPU build what it makes of loratwin's inputs: `inside.py LINES.json ANSWERS.json`.

It runs in the `server-gpu` environment, with or without a GPU.
"""

import json
import os
import sys
from pathlib import Path
from unittest.mock import patch

import torch
from loratwin_steplog import _description
from vllm import envs
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.entrypoints.cli.serve import ServeSubcommand
from vllm.platforms.interface import DeviceCapability
from vllm.utils.argparse_utils import FlexibleArgumentParser
from vllm.v1 import kv_cache_interface as kv
from vllm.v1.core import kv_cache_utils
from vllm.v1.sample.ops import topk_topp_sampler as sampler


def parse(words):
    """As `vllm serve` does, down to the engine's config if the model is a folder."""
    parser, serve = FlexibleArgumentParser(), ServeSubcommand()
    serve.subparser_init(parser.add_subparsers(dest="subparser"))
    args = parser.parse_args(words[1:])
    serve.validate(args)
    args.model, config = args.model_tag, None
    if Path(args.model).is_dir():
        config = AsyncEngineArgs.from_cli_args(args).create_engine_config()
        config.scheduler_config.get_scheduler_cls()
    return args, config


def verdict(words):
    try:
        args, _ = parse(words)
    except (SystemExit, Exception) as error:
        return {"error": repr(error)}
    modules = {module.name: module.path for module in args.lora_modules or ()}
    return {"max_loras": args.max_loras, "modules": modules}


def compiles_sampler_on_an_h100():
    with (
        patch.object(sampler, "current_platform") as platform,
        patch.object(sampler, "_flashinfer_jit_unsupported_reason", return_value=None),
        patch.object(torch.accelerator, "current_device_index"),
    ):
        platform.get_device_capability.return_value = DeviceCapability(9, 0)
        platform.num_compute_units.return_value = 132
        return sampler.flashinfer_sampler_supported()


def logged_kv_tokens(words, window_tokens):
    """What the step log says of 1,024 blocks of 16 tokens, for two layers in two groups."""
    _, config = parse(words)
    layer = {"block_size": 16, "num_kv_heads": 1, "head_size": 64, "dtype": torch.bfloat16}
    specs = (
        kv.FullAttentionSpec(**layer),
        kv.SlidingWindowSpec(**layer, sliding_window=window_tokens),
    )
    groups = [kv.KVCacheGroupSpec([f"layer{n}"], spec) for n, spec in enumerate(specs)]
    config.cache_config.num_gpu_blocks, config.cache_config.block_size = 1024, 16
    kv_cache_utils.update_kv_cache_capacity(config, kv.KVCacheConfig(1024, [], groups))
    return _description(config)["kv_tokens"]


def main(lines_path, answers_path):
    lines = json.loads(Path(lines_path).read_text())
    answers = {
        "lines": {name: verdict(words) for name, words in lines.items()},
        "unknown_variables": [
            name
            for name in os.environ
            if name.startswith("VLLM_") and name not in envs.environment_variables
        ],
        "compiles_sampler": compiles_sampler_on_an_h100(),
        "windowed_kv_tokens": logged_kv_tokens(lines["gpu standard no-lora"], window_tokens=4096),
    }
    with patch.dict(os.environ):
        del os.environ["VLLM_USE_FLASHINFER_SAMPLER"]
        answers["compiles_sampler_by_default"] = compiles_sampler_on_an_h100()
    Path(answers_path).write_text(json.dumps(answers))


main(*sys.argv[1:])
