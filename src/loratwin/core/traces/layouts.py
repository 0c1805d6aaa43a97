"""The names that logs give their columns, and the layouts that are known by them."""

from typing import NamedTuple

from loratwin.core.workload.prefixes import MOONCAKE_HASH_TOKENS

# For each role, its names with the preferred first. Letter case and underscores do not matter.
# A name with a dot is also found at the end of a nested key, as in `response.usage.prompt_tokens`.
_NAMES = {
    "time": "time timestamp arrived_at arrival_s time_s time_ms timestamp_ms start_time "
    "start_times created_at arrival_time arrival_ms time_us time_ns timestamp_us timestamp_ns "
    "request_start_time metadata.request_start_ns start_time_unix_nano start_time_ms started_at "
    "send_time_us arrival_time_us "
    "created @timestamp ts datetime time_local time_iso8601 response.created body.created",
    "date": "date day",
    "adapter": "adapter adapter_name adapter_id lora_name lora_adapter lora_adapter_name lora "
    "lora_adapter_id lora_id lora_module lora_model peft_adapter lora_request.lora_name "
    "lora.name adapter.name",
    "model": "model_group gen_ai.request.model request.model model model_name request_model "
    "served_model_name model_id body.model gen_ai.response.model response.model name",
    "prompt_tokens": "prompt_tokens input_tokens context_tokens input_length input_lens "
    "num_prefill_tokens request_tokens usage.prompt_tokens usage.input_tokens "
    "metrics.input_sequence_length.value input_len prompt_len num_prompt_tokens isl "
    "prompt_length prompt_token_count usage_metadata.prompt_token_count input_token_count",
    "output_tokens": "output_tokens completion_tokens generated_tokens output_length output_lens "
    "num_decode_tokens response_tokens usage.completion_tokens usage.output_tokens "
    "metrics.output_sequence_length.value output_len num_output_tokens osl "
    "candidates_token_count usage_metadata.candidates_token_count output_token_count",
    "reasoning_tokens": "reasoning_tokens usage.reasoning_tokens "
    "completion_tokens_details.reasoning_tokens output_tokens_details.reasoning_tokens "
    "thinking_tokens thoughts_token_count usage_metadata.thoughts_token_count",
    "rank": "rank lora_rank r adapter_rank",
    "rate": "rate rate_per_s rps req_s requests_per_s rate_per_min rate_per_hour qps req/s "
    "requests_per_second rpm requests_per_min requests_per_minute requests_per_hour req/min "
    "requests/s requests/min rate_req/s rate_req/min request_rate arrival_rate",
    "instance": "instance pod replica server backend node upstream_host api_base pod_name "
    "instance_id replica_id server_id server_name k8s.pod.name kubernetes.pod_name",
    "count": "count requests request_count num_requests num_model_requests api_requests "
    "n_requests total_requests req_count calls num_calls call_count cnt",
    "request_id": "request_id idempotency_key client_request_id x_request_id litellm_call_id",
    "attempt": "attempt attempt_number retry retry_count retry_attempt is_retry "
    "x_stainless_retry_count",
    "phase": "metadata.phase_kind metadata.benchmark_phase benchmark_phase phase",
    "path": "path",
    "tier": "tier adapter_tier tenant_tier customer_tier",
    "tokens_per_step": "tokens_per_step",
    "status": "status status_code response_code http_status status.code status.status_code "
    "response.status_code http.status_code",
    "errors": "errors error error_message error.type error.message failed cancelled "
    "metadata.was_cancelled",
    "success": "success",
    "cache_hit": "cache_hit",
    "hash_ids": "hash_ids block_hashes",
    "prefix_id": "prefix_id prefix_group prefix_hash",
    "prefix_tokens": "prefix_tokens prefix_length prefix_len",
    "cached_tokens": "cached_tokens usage.cached_tokens prompt_tokens_details.cached_tokens "
    "input_tokens_details.cached_tokens num_cached_tokens cached_prompt_tokens "
    "usage.cached_input_tokens usage.cache_read.input_tokens cache_read_input_tokens "
    "usage.cache_read_input_tokens cache_read_tokens cache_hit_tokens prompt_cache_hit_tokens "
    "usage.prompt_cache_hit_tokens cached_input_tokens cached_content_token_count "
    "usage_metadata.cached_content_token_count",
    "cache_write_tokens": "cache_creation_input_tokens usage.cache_creation_input_tokens "
    "cache_write_input_tokens usage.cache_write_input_tokens cache_creation_tokens "
    "cache_write_tokens usage.cache_creation.input_tokens",
    # Measured latencies. A name that does not show its unit is not among them.
    "ttft_ms": "ttft_ms time_to_first_token_ms first_token_ms metrics.time_to_first_token.value",
    "ttft_s": "ttft_s ttft_seconds time_to_first_token_s time_to_first_token_seconds ttfts "
    "gen_ai.latency.time_to_first_token gen_ai.server.time_to_first_token",
    "tpot_ms": "tpot_ms inter_token_latency_ms itl_ms metrics.inter_token_latency.value",
    "tpot_s": "tpot_s tpot_seconds inter_token_latency_s gen_ai.server.time_per_output_token",
    "e2e_ms": "e2e_ms latency_ms e2e_latency_ms request_latency_ms duration_ms "
    "request_duration_ms metrics.request_latency.value",
    "e2e_s": "e2e_s latency_s e2e_latency_s request_latency_s request_latency latencies "
    "gen_ai.latency.e2e",
    "first_token_us": "first_chunk_time_us",  # on the clock of `time`
    "last_token_us": "last_chunk_time_us",
}
LATENCY_ROLES = tuple(role for role in _NAMES if role.endswith(("_ms", "_s", "_us")))
NAMES = {role: names.split() for role, names in _NAMES.items()}
# Words that make any other column one of adapter names, such as `served_lora_name`.
ADAPTER_WORDS = r"(served|requested|request|active|peft|model|metadata\.)?(lora|adapter)+(name|id)?"
# A table of rates may give its rates and lengths as means, as in `avg_prompt_tokens`.
MEAN_WORDS = r"^(avg|average|mean)_?|_(avg|average|mean)$|_per_req(uest)?$"
# LiteLLM puts the provider before the name that vLLM serves.
PROVIDER_PREFIXES = ("hosted_vllm/", "vllm/")


class Layout(NamedTuple):
    name: str
    told_by: str  # the columns that it must have
    time_unit: str | None = None  # of whole numbers that are no epoch times
    hash_tokens: int = MOONCAKE_HASH_TOKENS  # for each of its `hash_ids`


# The first match wins. A layout whose columns have new names also adds them above.
LAYOUTS = (
    Layout("a trace of blis observe", "send_time_us prefix_group prefix_length"),
    Layout("an Azure trace", "timestamp context_tokens"),
    Layout("a Qwen-Bailian trace", "timestamp input_length chat_id turn", hash_tokens=16),
    Layout("a Mooncake trace", "timestamp input_length hash_ids", "ms"),
    Layout("a request log", "timestamp input_length output_length", "ms"),
    Layout("a Vidur trace", "arrived_at num_prefill_tokens"),
    Layout("a BurstGPT trace", "timestamp request_tokens"),
    Layout("an Envoy AI Gateway log", "response_code gen_ai.usage.input_tokens"),
    Layout("OpenTelemetry GenAI spans", "gen_ai.usage.input_tokens"),
    Layout("OpenTelemetry GenAI spans", "gen_ai.usage.prompt_tokens"),
    Layout("a LiteLLM spend log", "start_time completion_tokens"),
    Layout("vllm bench serve results", "input_lens output_lens"),
    Layout("an AIPerf export", "metadata.request_start_ns"),
    Layout("GuideLLM results", "request_start_time prompt_tokens"),
    Layout("a log with OpenAI's usage", "usage.prompt_tokens"),
    Layout("a log with OpenAI's usage", "usage.input_tokens"),
    Layout("a request log", ""),
)
