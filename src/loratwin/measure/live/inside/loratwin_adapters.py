"""Writes one random PEFT adapter of each rank: `MODEL_FOLDER OUT_FOLDER RANK...`.

This file runs inside vLLM's environment, which has torch, transformers and safetensors.
"""

import json
import sys
from pathlib import Path

import torch
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.pytorch_utils import Conv1D


def linear_layers(model_folder: str) -> dict[str, tuple[int, int]]:
    """Inputs and outputs of each linear layer. On the meta device, the model takes no memory."""
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(model_folder))
    layers = {}
    for name, module in model.named_modules():
        if isinstance(module, Conv1D):
            layers[name] = (module.weight.shape[0], module.weight.shape[1])
        elif isinstance(module, torch.nn.Linear) and module is not model.get_output_embeddings():
            layers[name] = (module.in_features, module.out_features)
    return layers


def write_adapter(folder: Path, layers: dict[str, tuple[int, int]], rank: int) -> None:
    torch.manual_seed(rank)
    tensors = {}
    for name, (inputs, outputs) in layers.items():
        for half, size in (("A", (rank, inputs)), ("B", (outputs, rank))):
            weight = (0.01 * torch.randn(size)).to(torch.bfloat16)
            tensors[f"base_model.model.{name}.lora_{half}.weight"] = weight
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "r": rank,
        "lora_alpha": rank,
        "bias": "none",
        "target_modules": sorted({name.rpartition(".")[2] for name in layers}),
    }
    folder.mkdir(parents=True)
    save_file(tensors, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps(config))


if __name__ == "__main__":
    found = linear_layers(sys.argv[1])
    for word in sys.argv[3:]:
        write_adapter(Path(sys.argv[2]) / f"rank{word}", found, int(word))
