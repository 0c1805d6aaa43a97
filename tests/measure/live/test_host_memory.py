import re

import pytest
from workflow.project import ROOT

from loratwin.measure.live import ProfilingSettings, plan_starts, requested_gib
from loratwin.measure.live.host_memory import needed_gib
from loratwin.measure.live.models import DEFAULT_MODELS

KIB = 1024
# Qwen2.5-7B at rank 8: nine sides of 56 KiB, three of 296 and two of 8, in 28 layers.
PINNED_RANK_8_BYTES = 28 * (9 * 64 + 3 * 512 + 2 * 8) * KIB


def adapters_gib(**changes):
    settings = ProfilingSettings(effort="thorough", **changes)
    without, *_, largest = plan_starts(settings)
    return needed_gib(settings, largest) - needed_gib(settings, without)


def test_each_pinned_tensor_counts_as_the_next_power_of_two():
    # 86 adapters each of ranks 8, 16 and 32, and a spare one of rank 8.
    assert adapters_gib() * 2**30 == pytest.approx((86 * 7 + 1) * PINNED_RANK_8_BYTES)


@pytest.mark.parametrize(
    ("server_args", "factor"), [("-tp 2", 2), ("-tp 2 -pp 2", 4), ("--dtype float32", 2)]
)
def test_every_worker_holds_whole_adapters_in_the_served_type(server_args, factor):
    assert adapters_gib(server_args=server_args.split()) == pytest.approx(factor * adapters_gib())


def test_offloaded_weights_count_for_each_worker():
    plain = ProfilingSettings(server_args=["-tp", "2"])
    offloading = ProfilingSettings(server_args=["-tp", "2", "--cpu-offload-gb=10"])
    start = plan_starts(plain)[0]
    assert needed_gib(offloading, start) == needed_gib(plain, start) + 20


@pytest.mark.parametrize("model", DEFAULT_MODELS)
def test_batch_script_by_itself_has_memory_for_the_built_in_models(model):
    script = (ROOT / "workflow" / "one_node.sbatch").read_text()
    stated_gib = int(re.search(r"#SBATCH --mem=(\d+)G", script)[1])
    assert requested_gib(ProfilingSettings(model=model, effort="thorough")) <= stated_gib
