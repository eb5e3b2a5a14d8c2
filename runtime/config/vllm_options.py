"""vLLM's options that are accepted and have no effect, as flags and as keywords of `LLM`.

One belongs here only if leaving it out changes nothing but speed, memory or rounding. Any other works, or is refused.
"""

import contextlib
import json
import logging
from collections.abc import Iterable, Mapping
from typing import Any

from enfilade.runtime.errors import ConfigError

HARMLESS: dict[str, tuple[Any, ...]] = {
    "chat_template_content_format": ("auto",),
    "config_format": ("auto", "hf", "mistral"),  # Mistral publishes each file in both formats.
    "convert": ("auto", "none"),
    "cpu_offload_gb": (0,),
    "data_parallel_backend": ("mp", "ray"),
    "decode_context_parallel_size": (1,),
    "disable_fastapi_docs": (True,),
    "disable_log_requests": (True, False),
    "disable_log_stats": (True, False),
    "disable_uvicorn_access_log": (True,),
    "distributed_executor_backend": ("ray", "mp", "uni"),
    "enable_chunked_prefill": (True,),
    "enable_log_requests": (False,),
    "enable_lora": (False,),
    "enable_prompt_tokens_details": (True,),
    "enable_request_id_headers": (True,),
    "enable_sleep_mode": (False,),
    "language_model_only": (True, False),
    "model_impl": ("auto", "vllm"),
    "prefill_context_parallel_size": (1,),
    "runner": ("auto", "generate"),
    "skip_tokenizer_init": (False,),
    "task": ("auto", "generate"),
    "tokenizer_mode": ("auto", "hf", "mistral", "deepseek_v4"),
    "trust_remote_code": (True, False),  # Enfilade never runs a checkpoint's code, so either value is safe.
}
"""Options with the only values that are accepted: those that describe what Enfilade does anyway."""


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


TUNING_SWITCHES = _names("""
    aggregate_engine_logging allow_deprecated_quantization async_scheduling disable_cascade_attn
    disable_chunked_mm_input disable_hybrid_kv_cache_manager disable_mm_preprocessor_cache
    disable_nccl_for_dp_synchronization enable_batch_sharded_sampling enable_cumem_allocator enable_dbo
    enable_ep_weight_filter enable_eplb enable_extensible_kv_cache enable_flashinfer_autotune enable_hc_sp
    enable_mamba_cache_stochastic_rounding enable_mamba_shared_prefix_checkpoint enable_prefill_hold
    enable_shm_tensor_arena interleave_mm_strings jit_monitor_verbose long_prefill_token_threshold_adaptive
    mm_device_do_normalize monokernel numa_bind release_weight_page_cache scheduler_reserve_full_isl
    shuffle_safetensors_files skip_mm_profiling swa_bounded_replay use_fp64_gumbel use_replayssm use_tqdm_on_load
""")
TUNING_VALUES = _names("""
    all2all_backend all2all_timeout_seconds api_server_count async_scheduling_depth attention_backend
    cache_aware_admission_threshold cache_aware_admission_window cp_kv_cache_interleave_size
    cpu_distributed_timeout_seconds dbo_decode_token_threshold dbo_prefill_token_threshold dbo_schedule
    dcp_comm_backend dcp_kv_cache_interleave_size distributed_timeout_seconds encoder_cache_size
    expert_placement_strategy gdn_prefill_backend guided_decoding_backend jit_monitor_mode kda_decode_backend
    kda_prefill_backend linear_backend long_prefill_token_threshold mamba_backend mamba_block_size mamba_cache_dtype
    mamba_cache_mode mamba_cache_philox_rounds mamba_prefill_backend mamba_ssm_cache_dtype mamba_ssu_algorithm
    max_cudagraph_capture_size max_long_partial_prefills max_num_partial_prefills max_num_scheduled_tokens
    max_parallel_loading_workers max_seq_len_to_capture mm_encoder_attn_backend mm_encoder_attn_dtype
    mm_encoder_tp_mode mm_hasher_algorithm mm_ipc_gpu_memory_gb mm_processor_cache_gb mm_processor_cache_type
    mm_processor_device mm_shm_cache_max_object_size_mb mm_tensor_ipc moe_backend optimization_level performance_mode
    pp_microbatch_min_tokens prefill_hold_max_wait prefill_hold_ttft_weight prefill_schedule_interval
    prefix_cache_retention_interval prefix_match_unit renderer_num_workers replayssm_buffer_len
    safetensors_load_strategy safetensors_prefetch_block_size safetensors_prefetch_num_threads
    sparse_indexer_topk_backend stream_interval swap_space ubatch_size uvicorn_log_level video_pruning_method
    video_pruning_rate watermark
""")
TUNING_NUMBER_LISTS = _names("cuda_graph_sizes cudagraph_capture_sizes numa_bind_nodes")
TUNING_MAPPINGS = _names("""
    attention_config compilation_config eplb_config ir_op_priority kernel_config limit_mm_per_prompt mamba_config
    media_io_kwargs mm_processor_kwargs model_loader_extra_config structured_outputs_config
""")
TUNING = TUNING_SWITCHES | TUNING_VALUES | TUNING_NUMBER_LISTS | TUNING_MAPPINGS
"""Options of vLLM's compiler, kernels, scheduler, loader and image pipeline. Any value is accepted."""

_SPECULATIVE_TUNING = _names("""
    attention_backend disable_padded_drafter_batch draft_lm_head_quantization draft_tensor_parallel_size
    enable_adaptive_verification enforce_eager index_share_for_mtp_iteration kv_cache_dtype max_model_len moe_backend
    num_speculative_tokens_per_batch_size use_local_argmax_reduction
""")
_UNSET_IF_NONE = _names("""
    block_size download_dir enable_prefix_caching enforce_eager gpu_memory_utilization hf_token
    logits_processors tokenizer_revision
""")
_SPECULATIVE_KEYS = {"spec_method": "method", "spec_model": "model", "spec_tokens": "num_speculative_tokens"}
_SAFETENSORS_READERS = "fastsafetensors", "hf", "instanttensor", "mistral", "runai_streamer"
_LARGER_BLOCK_SIZES = 512, 1024, 2048, 4096, 8192
_log = logging.getLogger("enfilade")


def respell(keywords: Mapping[str, Any]) -> dict[str, Any]:
    """Drop the keywords that vLLM's scripts leave unset with None, and join `spec_method` and its kin."""
    given = {name: value for name, value in keywords.items() if value is not None or name not in _UNSET_IF_NONE}
    drafter = {key: value for name, key in _SPECULATIVE_KEYS.items() if (value := given.pop(name, None)) is not None}
    if not drafter:
        return given
    if given.get("speculative_config"):
        raise ConfigError("give speculative_config, or spec_method, spec_model and spec_tokens, but not both")
    return given | {"speculative_config": drafter}


def keys_that_matter(name: str, mapping: Mapping[str, Any]) -> list[str]:
    """The keys of one of `TUNING_MAPPINGS` that would change answers, and so must be refused."""
    keys = [key for key, value in mapping.items() if value]
    if name == "structured_outputs_config":
        return [key for key in keys if key != "backend"]
    if name == "attention_config":
        return [key for key in keys if key == "use_non_causal"]
    return []


def without_tuning(model: object, options: Mapping[str, Any]) -> tuple[dict[str, Any], list[str]]:
    """Take out of Enfilade's own options the values that only tune vLLM. Also returns the names of what went."""
    kept = dict(options)
    dropped = []
    for name, values in ("load_format", _SAFETENSORS_READERS), ("block_size", _LARGER_BLOCK_SIZES):
        if kept.get(name) in values:
            dropped.append(f"{name} {kept.pop(name)}")

    speculative = kept.get("speculative_config")
    if isinstance(speculative, str):
        with contextlib.suppress(ValueError, RecursionError):  # `EngineOptions` says what is wrong with it.
            speculative = json.loads(speculative)
    if isinstance(speculative, Mapping):
        tuning = set(_SPECULATIVE_TUNING)
        is_targets_own_head = speculative.get("model") in (None, model) and speculative.get("method") != "ngram"
        if not is_targets_own_head:  # Only those heads have two ways to draw a draft.
            tuning.add("draft_sample_method")
        if speculative.get("rejection_sample_method") == "standard":  # vLLM's other methods may change answers.
            tuning.add("rejection_sample_method")
        if keys := [key for key in speculative if key in tuning]:
            kept["speculative_config"] = {key: value for key, value in speculative.items() if key not in tuning}
            dropped += [f"speculative_config.{key}" for key in keys]
    return kept, dropped


def refusal_of(name: str, value: Any) -> str | None:
    """Why a keyword of `HARMLESS` or `TUNING` cannot have this value, or None if it can."""
    if name in HARMLESS and value is not None and value not in HARMLESS[name]:
        return f"{name} must be {' or '.join(map(str, HARMLESS[name]))}, not {value!r:.100}"
    if name in TUNING_MAPPINGS:
        mapping = value if isinstance(value, Mapping) else getattr(value, "__dict__", {})
        if isinstance(value, str):
            with contextlib.suppress(ValueError, RecursionError):
                mapping = json.loads(value)
        if isinstance(mapping, Mapping) and (keys := keys_that_matter(name, mapping)):
            return f"{name}'s {' and '.join(keys):.100} would change answers, and is not supported"
    return None


def log_no_effect(names: Iterable[str]) -> None:
    if listed := ", ".join(dict.fromkeys(names)):
        _log.info("These options of vLLM have no effect here: %s", listed)


def in_one_message(problems: Iterable[str]) -> str:
    first, *others = dict.fromkeys(problems)
    if not others:
        return first
    numbered = " ".join(f"({number}) {problem}" for number, problem in enumerate([first, *others], 1))
    return f"{len(others) + 1} options are refused: {numbered}"
