"""Keywords of vLLM's `LLM` that are not among the engine's options."""

import logging
from collections.abc import Mapping
from typing import Any

from enfilade.runtime.errors import ConfigError

_TUNING = {
    "allowed_local_media_path",
    "allowed_media_domains",
    "attention_backend",
    "attention_config",
    "compilation_config",
    "cudagraph_capture_sizes",
    "disable_cascade_attn",
    "guided_decoding_backend",
    "language_model_only",
    "limit_mm_per_prompt",
    "max_seq_len_to_capture",
    "mm_processor_cache_gb",
    "mm_processor_kwargs",
    "moe_backend",
    "num_scheduler_steps",
    "optimization_level",
    "swap_space",
}
"""They only tune vLLM's insides, or its images, so any value will do."""
_OFF: dict[str, tuple[Any, ...]] = {
    "convert": ("auto", "none"),
    "cpu_offload_gb": (0,),
    "download_dir": (),
    "enable_lora": (False,),
    "enable_sleep_mode": (False,),
    "hf_overrides": ({},),
    "hf_token": (True,),
    "logits_processors": ([],),
    "runner": ("auto", "generate"),
    "skip_tokenizer_init": (False,),
    "task": ("auto", "generate"),
    "tokenizer_revision": (),
}
"""Features that Enfilade lacks, each with the values, beside None, that do not ask for it."""
_RENAMED = {"use_tqdm_on_load": "show_progress"}
_SPECULATIVE_KEYS = {"spec_method": "method", "spec_model": "model", "spec_tokens": "num_speculative_tokens"}
_log = logging.getLogger("enfilade")


def from_vllm(keywords: Mapping[str, Any]) -> dict[str, Any]:
    """The keywords as `EngineOptions.from_keywords` takes them."""
    given = {_RENAMED.get(name, name): value for name, value in keywords.items()}
    for name in ("gpu_memory_utilization", "enable_prefix_caching", "enforce_eager", "block_size"):
        if given.get(name) is None:
            given.pop(name, None)
    refused = [name for name, values in _OFF.items() if given.pop(name, None) not in (None, *values)]
    if refused:
        raise ConfigError(f"these keywords of vLLM are not supported: {', '.join(refused)}")
    ignored = [name for name in sorted(_TUNING) if given.pop(name, None) is not None]
    if ignored:
        _log.info("These keywords only tune vLLM, and have no effect here: %s", ", ".join(ignored))

    drafter = {key: value for name, key in _SPECULATIVE_KEYS.items() if (value := given.pop(name, None)) is not None}
    if drafter and given.get("speculative_config"):
        raise ConfigError("give speculative_config, or spec_method, spec_model and spec_tokens, but not both")
    return given | {"speculative_config": drafter} if drafter else given
