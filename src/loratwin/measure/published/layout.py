"""The authors' two testbeds, which files of their repository hold data, and what the paths say."""

import re
from typing import NamedTuple

from loratwin.core.estimate.built_in import BUILT_IN
from loratwin.core.profile import EngineSettings, Testbed
from loratwin.core.profile.shapes import decoder_shape

REPOSITORY_URL = "https://github.com/FerranAgulloLopez/GPULLMAdapterOptimization"
COMMIT = "bae36e2dad9615d851ff32d10a96633d21615647"
ORIGIN = (
    "Measured by Agulló, Oliveras, Wang, Gutiérrez-Torre, Tardieu, Youssef, Torres and Berral "
    f"(arXiv 2508.08343). Data from {REPOSITORY_URL} at commit {COMMIT}, Apache-2.0."
)
BLOCK_TOKENS = 16
BATCHED_TOKENS = 2048
_RESULTS = "benchmarks/lora/definitive_results"
_ESTIMATORS = "digital_twin_dynamic/estimators"

_CLIENT_LOG = r"log_\d{1,18}\.out"
_RUN_FILES = (
    rf"{_CLIENT_LOG}|server_err\.log"
    r"|(?:time|num_running|num_waiting|num_preempted|gpu_cache_usage_perc)\.npy"
)
_STEP_FILES = rf"{_CLIENT_LOG}|server_out\.log"

_N = r"[1-9]\d{0,5}"
_RATE = r"\d{1,3}(?:\.\d+)?"
_CELL = rf"_{_N}_{_N}_{_N}_"  # slots, adapters, largest rank
_FIT_RUN = rf"rank_{_N}_rates(?:_{_RATE})+/{_CELL}"
_TEST_RUN = rf"rate_{_RATE}(?:-{_RATE})*_size_{_N}(?:-{_N})*/{_CELL}"
_SETTINGS = r"_[\d_]+"


def _testbed(name: str, model: str) -> Testbed:
    hub_id, config = BUILT_IN[model]
    return Testbed(
        name=name,
        origin=ORIGIN,
        device="NVIDIA H100 64 GB",
        device_memory_gib=63.43,
        model=decoder_shape(config, hub_id),
        engine=EngineSettings(
            vllm_version="0.8.5",
            block_tokens=BLOCK_TOKENS,
            max_batched_tokens=BATCHED_TOKENS,
            max_sequences=2048,
            max_model_len=config["max_position_embeddings"],
        ),
    )


# By the name of the model's folder in the authors' repository.
TESTBEDS = {
    "llama-3.1-8b-instruct": _testbed("h100-64gb-llama-3.1-8b", "llama-3.1-8b"),
    "qwen-2.5-7b-instruct": _testbed("h100-64gb-qwen-2.5-7b", "qwen2.5-7b"),
}
PUBLISHED_TESTBEDS = tuple(testbed.name for testbed in TESTBEDS.values())


class Tree(NamedTuple):
    root: str
    case: str  # a pattern for the folders under root/model
    files: str


TREES = {
    "fit": Tree(f"{_RESULTS}/digital_twin_modelling/real_results", _FIT_RUN, _RUN_FILES),
    "test": Tree(f"{_RESULTS}/ml_modelling/test_dataset", _TEST_RUN, _RUN_FILES),
    "paper": Tree(
        f"{_RESULTS}/digital_twin_modelling/simulation_results_mean", _FIT_RUN, _CLIENT_LOG
    ),
    "capacity": Tree(
        f"{_ESTIMATORS}/find_available_gpu_memory_depending_on_loaded_adapters",
        rf"_{_N}_{_N}_",
        r"server_(?:out|err)\.log",
    ),
    "backbone": Tree(
        f"{_ESTIMATORS}/predictor_default_latency", rf"(?:input|output)/{_SETTINGS}", _STEP_FILES
    ),
    "overhead": Tree(
        f"{_ESTIMATORS}/predictor_latency_overhead",
        rf"(?:find_max_batch_small|(?:initial_points|overhead)_small/output)/{_SETTINGS}",
        _STEP_FILES,
    ),
    "loading": Tree(f"{_ESTIMATORS}/predictor_loading", rf"adapter_rank_{_N}/_{_N}_", _STEP_FILES),
}

_MODELS = "|".join(map(re.escape, TESTBEDS))
_PATTERNS = {
    name: re.compile(rf"(?:^|/){tree.root}/({_MODELS})/({tree.case})/({tree.files})$")
    for name, tree in TREES.items()
}
_WARM_UPS = (
    re.compile(rf"overhead_small/output/_{_N}_{_N}_{_N}__{_N}_({_N})_({_N})"),
    re.compile(rf"find_max_batch_small/_({_N})_{_N}__{_N}_({_N})"),
)
_MAX_WARM_UP_STEPS = 19_200


class Place(NamedTuple):
    tree: str
    model: str
    case: str
    file: str


def place_of(path: str) -> Place | None:
    """Where a file belongs, or None if the importer has no use for it."""
    for tree, pattern in _PATTERNS.items():
        if match := pattern.search(path):
            place = Place(tree, *match.groups())
            return None if _is_bulky(place) else place
    return None


def _is_bulky(place: Place) -> bool:
    """The client warms up each adapter alone, which fills the server log: adapters × output lines.

    Judged by name, because a partial clone does not know a file's size until it has fetched it.
    """
    return place.file == "server_out.log" and any(
        int(match[1]) * int(match[2]) > _MAX_WARM_UP_STEPS
        for pattern in _WARM_UPS
        if (match := pattern.fullmatch(place.case))
    )
