"""Counts the adapter loads of vLLM's own LoRA manager: `load_driver.py CASES.json COUNTS.json`.

vLLM's scheduler makes the steps, and the batch state of the GPU's model runner turns each into the
set that the manager walks. Only the model, its kernels and the adapters' files are left out.
It runs in a vLLM environment, so it imports nothing of loratwin.
"""

import json
import sys
import tempfile
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import torch
from vllm import config
from vllm.lora.request import LoRARequest
from vllm.lora.worker_manager import LRUCacheWorkerLoRAManager
from vllm.sampling_params import SamplingParams

sys.path.append(str(Path(__file__).parent))
from driver import IS_0_8, MAX_MODEL_LEN, model_config, new_scheduler, steps_of

managers = import_module("vllm.lora.models" if IS_0_8 else "vllm.lora.model_manager")
CPU = torch.device("cpu")


class CountingModelManager(managers.LRUCacheLoRAModelManager):
    activations = evictions = 0

    def activate_adapter(self, lora_id):
        was_copied = super().activate_adapter(lora_id)
        self.activations += was_copied
        return was_copied

    def _deactivate_adapter(self, lora_id):
        self.evictions += lora_id in self.lora_index_to_id
        super()._deactivate_adapter(lora_id)

    def _create_lora_modules(self):
        """The model has no layers."""

    def _create_merged_loras_inplace(self, lora_model):
        """The adapters have no weights."""


class CountingWorker(LRUCacheWorkerLoRAManager):
    disk_reads = 0

    def __init__(self, case):
        model = torch.nn.Module()
        model.packed_modules_mapping = {}
        lora = config.LoRAConfig(max_loras=case["slots"], max_cpu_loras=case["cpu_slots"])
        arguments = (model, case["max_sequences"], case["max_batched_tokens"], 8, lora, CPU)
        stubs = {
            "get_supported_lora_modules": lambda _: ["none"],
            "get_punica_wrapper": mock.Mock(),
        }
        with mock.patch.multiple(managers, **stubs):
            self._adapter_manager = CountingModelManager(*arguments, *[None] * (not IS_0_8))

    def _load_adapter(self, lora_request):
        self.disk_reads += 1
        return SimpleNamespace(id=lora_request.lora_int_id, scaling_factor=None)

    def counts(self):
        manager = self._adapter_manager
        return np.array([manager.activations, manager.evictions, self.disk_reads])


def sets_of_runner_v1(case, steps, loras):
    """As `GPUModelRunner._update_states` keeps its `InputBatch`."""
    from vllm.v1.worker.gpu_input_batch import CachedRequestState, InputBatch

    batch = InputBatch(case["max_sequences"], MAX_MODEL_LEN, 1, CPU, False, 8)
    sampling = SamplingParams(temperature=0)
    for tokens in steps:
        gone = [name for name in batch.req_id_to_index if name not in tokens]
        holes = sorted(map(batch.remove_request, gone), reverse=True)
        for name in [name for name in tokens if name not in batch.req_id_to_index]:
            state = CachedRequestState(name, [1], [], [], sampling, None, [], 0, [])
            state.lora_request = loras[name]
            batch.add_request(state, holes.pop() if holes else None)
        batch.condense(holes)
        yield batch.make_lora_inputs(np.array([tokens[name] for name in batch.req_ids]))[2]


def sets_of_runner_v2(case, steps, loras):
    """As its `execute_model` asks its `LoraState`, which gets the decoding requests first."""
    from vllm.v1.worker.gpu.lora_utils import LoraState

    state = LoraState(1)
    for name, lora in loras.items():
        state.add_request(name, 0, lora)
    for tokens in steps:
        yield state.get_activate_loras(sorted(tokens, key=tokens.get))


def scheduled_tokens(case, model):
    """For each step that reaches the model, the tokens by request in the scheduler's order."""
    scheduler, steps = new_scheduler(case, model), []
    schedule = scheduler.schedule

    def recording():
        scheduled = schedule()
        steps.append(dict(scheduled.num_scheduled_tokens))
        return scheduled

    scheduler.schedule = recording
    list(steps_of(case, scheduler))
    return [tokens for tokens in steps if tokens]


def counts_by_step(case, steps, naming):
    """Activations, evictions and disk reads. Adapters hash by name, so a naming is an order."""
    adapters = [LoRARequest(f"{naming}-{a}", a + 1, "unread") for a in range(case["adapters"])]
    loras = {
        str(n): adapters[a] if a >= 0 else None for n, (_, a, *_) in enumerate(case["requests"])
    }
    worker, walked = CountingWorker(case), None
    for adapter in adapters:  # as --lora-modules does
        worker.add_adapter(adapter)
    totals = [worker.counts()]
    for wanted in (sets_of_runner_v1 if IS_0_8 else sets_of_runner_v2)(case, steps, loras):
        walk = [lora.lora_int_id for lora in wanted]
        if walk != walked:  # the same walk again only hits, and leaves the same order
            worker.set_active_adapters(wanted, None)
            assert set(walk) <= set(worker._adapter_manager.lora_index_to_id)
        totals.append(worker.counts())
        walked = walk
    return np.diff(totals, axis=0)


def main(cases_path, counts_path):
    with tempfile.TemporaryDirectory() as folder:
        model, counts = model_config(folder), []
        for case in json.loads(Path(cases_path).read_text()):
            steps = scheduled_tokens(case, model)
            orders = [counts_by_step(case, steps, naming) for naming in range(case["namings"])]
            counts.append(np.stack(orders).tolist())
    Path(counts_path).write_text(json.dumps(counts))


if __name__ == "__main__":
    main(*sys.argv[1:])
