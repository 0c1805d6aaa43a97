"""The authors' two testbeds, and where their data lives."""

from loratwin.core.profile import EngineSettings, ModelShape, Testbed

REPOSITORY_URL = "https://github.com/FerranAgulloLopez/GPULLMAdapterOptimization"
COMMIT = "bae36e2dad9615d851ff32d10a96633d21615647"
ORIGIN = (
    "Measured by Agulló, Oliveras, Wang, Gutiérrez-Torre, Tardieu, Youssef, Torres and Berral "
    f"(arXiv 2508.08343). Data from {REPOSITORY_URL} at commit {COMMIT}, Apache-2.0."
)
BLOCK_TOKENS = 16
BATCHED_TOKENS = 2048


def _testbed(name: str, max_model_len: int, model: ModelShape) -> Testbed:
    return Testbed(
        name=name,
        origin=ORIGIN,
        device="NVIDIA H100 64 GB",
        device_memory_gib=63.43,
        model=model,
        engine=EngineSettings(
            vllm_version="0.8.5",
            block_tokens=BLOCK_TOKENS,
            max_batched_tokens=BATCHED_TOKENS,
            max_sequences=2048,
            max_model_len=max_model_len,
            graph_tokens=512,
        ),
    )


# By the name of the model's folder in the authors' repository.
TESTBEDS = {
    "llama-3.1-8b-instruct": _testbed(
        "h100-64gb-llama-3.1-8b",
        131_072,
        ModelShape(
            name="meta-llama/Llama-3.1-8B-Instruct",
            layers=32,
            hidden_size=4096,
            intermediate_size=14_336,
            heads=32,
            kv_heads=8,
            head_size=128,
            vocab_size=128_256,
        ),
    ),
    "qwen-2.5-7b-instruct": _testbed(
        "h100-64gb-qwen-2.5-7b",
        32_768,
        ModelShape(
            name="Qwen/Qwen2.5-7B-Instruct",
            layers=28,
            hidden_size=3584,
            intermediate_size=18_944,
            heads=28,
            kv_heads=4,
            head_size=128,
            vocab_size=152_064,
        ),
    ),
}
PUBLISHED_TESTBEDS = tuple(testbed.name for testbed in TESTBEDS.values())
