"""The engine's options. `LLM`'s keywords and `launch`'s flags are both made from this one class."""

import json
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any

from enfilade.runtime.checks import Checks
from enfilade.runtime.errors import ConfigError

ALIASES = {"pp": "pipeline_parallel_size", "tp": "tensor_parallel_size", "ep": "expert_parallel_size"}
DTYPES = {
    "auto": "auto",
    "bfloat16": "bfloat16",
    "bf16": "bfloat16",
    "float16": "float16",
    "half": "float16",
    "fp16": "float16",
    "float32": "float32",
    "float": "float32",
    "fp32": "float32",
}
HARMLESS: dict[str, tuple[Any, ...]] = {
    "async_scheduling": (True,),
    "data_parallel_size": (1,),
    "disable_log_requests": (True, False),
    "disable_log_stats": (True, False),
    "distributed_executor_backend": ("ray", "mp"),
    "enable_chunked_prefill": (True,),
    "tokenizer_mode": ("auto", "deepseek_v4"),
    "trust_remote_code": (True, False),  # A permission that is never used.
}
"""vLLM's options that ask for what happens anyway, with the values for which that is so."""
SIZES = ("max_model_len", "max_num_batched_tokens", "kv_cache_memory_bytes", "prefix_checkpoint_bytes")
"""These may be written as vLLM allows: 8k is 8000, 8K is 8192, and auto or -1 is the default."""
_check = Checks(ConfigError)


def _option(default: Any, text: str, kw_only: bool = False) -> Any:
    return field(default=default, metadata={"help": text}, kw_only=kw_only)


def _size(value: Any) -> Any:
    if isinstance(value, str | int) and value in ("auto", "-1", -1):
        return None
    if not (isinstance(value, str) and (match := re.fullmatch(r"(\d{1,15})|(\d{1,9}(?:\.\d+)?)([kmgKMG])", value))):
        return value
    digits, number, unit = match.groups()
    return int(digits or round(float(number) * (1024 if unit.isupper() else 1000) ** ("kmg".index(unit.lower()) + 1)))


def _partition(name: str, value: Any) -> str:
    text = ",".join(map(str, value)) if isinstance(value, list | tuple) else value
    if not (isinstance(text, str) and re.fullmatch(r"( *[1-9][0-9]{0,3} *,){1,1024}", text + ",")):
        _check.refuse(name, "each stage's number of layers, with commas between them", value)
    return text.replace(" ", "")


@dataclass(frozen=True)
class EngineOptions:
    """What the user asked for. None leaves the choice to the engine."""

    model: str = field(metadata={"help": "A model's name on the Hugging Face hub, or a folder."})
    revision: str | None = _option(None, "The hub branch, tag or commit.")
    tokenizer: str | None = _option(None, "Take the tokenizer from another name or folder.")
    dtype: str = _option("auto", "bfloat16, float16 or float32. auto is 16 bits on a GPU and float32 on the CPU.")
    load_format: str = _option("auto", "auto or safetensors read the weights; dummy makes random ones.")
    seed: int | None = _option(None, "Makes requests with no seed of their own repeatable, and seeds dummy weights.")
    max_model_len: int | None = _option(None, "The most tokens in a prompt and its answer. Default: the model's.")

    pipeline_parallel_size: int = _option(1, "Pipeline stages.")
    pp_layer_partition: Sequence[int] | str | None = _option(
        None,
        "Layers on each stage, as in 22,21. Default: $VLLM_PP_LAYER_PARTITION, or an even split, "
        "in which a block drafter takes the place of some of the last stage's layers.",
        kw_only=True,
    )
    tensor_parallel_size: int = _option(1, "Shards in each stage.")
    expert_parallel_size: int | None = _option(
        None, "Groups among which a stage's shards divide the experts. It divides TP. Default: 1.", kw_only=True
    )
    enable_expert_parallel: bool = _option(False, "Make each shard an expert group of its own.", kw_only=True)
    device: str = _option("auto", "cuda or cpu. auto is cuda if there is a card.")
    ray_address: str | None = _option(
        None,
        "A Ray cluster's HOST:PORT, or local for none. Default: this job's, or `launch cluster up`'s.",
        kw_only=True,
    )
    share_gpus: bool = _option(False, "Let ranks share cards when there are too few. Slow: for trying a layout.")

    max_num_seqs: int | None = _option(None, "Requests that run at once. Default: 256, or fewer if memory is short.")
    max_num_batched_tokens: int | None = _option(None, "Tokens in one step. Default: 8192, or 2048 on the CPU.")
    max_queued_requests: int = _option(4096, "Requests that may wait to run. More are refused.")
    max_logprobs: int = _option(20, "The most top logprobs that a request may ask for. -1 is no limit.")
    speculative_config: Mapping[str, Any] | str | None = _option(
        None, 'The drafter, as JSON: {"method": "dflash", "model": ...} or {"method": "ngram"}.'
    )
    force_single_token_verify: bool = _option(False, "Run whole rounds but commit one token, to measure their cost.")
    trace_rounds: str | None = _option(None, "Append a JSON line for each request in each round to this file.")
    enable_prefix_caching: bool = _option(True, "Reuse the KV of prompts that start alike.")
    enforce_eager: bool = _option(False, "Run without CUDA graphs.")
    kernels: str = _option(
        "auto", "triton, or sm70: Volta's float16 kernels, which run on any card. auto goes by the card.", kw_only=True
    )
    kernel_cache: str | None = _option(
        None, "The folder of compiled CUDA kernels. Default: $ENFILADE_KERNEL_CACHE, or one in ~/.cache.", kw_only=True
    )
    disable_custom_all_reduce: bool = _option(False, "Use NCCL for small all-reduces too.", kw_only=True)

    gpu_memory_utilization: float = _option(0.9, "The fraction of each card that the engine may fill.")
    kv_cache_memory_bytes: int | None = _option(None, "Size the KV pool of each rank in bytes, not from free memory.")
    num_gpu_blocks_override: int | None = _option(None, "Size the KV pool in pages.")
    prefix_checkpoint_bytes: int | None = _option(
        None, "Memory on each rank for the prefix cache's copies of per-row state. Default: a tenth of what is spare."
    )
    prefix_features: str = _option(
        "on", "off keeps a drafter's window out of prefix checkpoints: less memory, worse drafts.", kw_only=True
    )
    block_size: int = _option(16, "Tokens in a page of KV: a power of two, up to 256. DeepSeek-V4 takes 128 at least.")
    kv_cache_dtype: str = _option(
        "auto", "auto is the model's own cache format. unquantized turns DeepSeek-V4's rounding off.", kw_only=True
    )

    rank_timeout: float = _option(8.0, "Seconds without a heartbeat after which a rank counts as dead.")
    step_timeout: float = _option(300.0, "Seconds after which a step counts as hung.")
    max_restarts: int = _option(6, "How often in ten minutes the ranks may be rebuilt after a failure.", kw_only=True)
    restart_timeout: float = _option(120.0, "Seconds that a rebuild waits for a node with room.", kw_only=True)
    show_progress: bool = _option(True, "Show a progress bar while weights load.")
    worker_cls: str = _option("enfilade.runtime.rank.worker:Worker", "The class that each rank runs, as module:name.")

    @classmethod
    def from_keywords(cls, model: str | os.PathLike[str], **options: Any) -> "EngineOptions":
        """Like the constructor, but with the short names `pp`, `tp` and `ep`, and clear errors for unknown options."""
        for name in HARMLESS.keys() & options.keys():
            if (value := options.pop(name)) is not None and value not in HARMLESS[name]:
                _check.refuse(name, " or ".join(map(str, HARMLESS[name])), value)
        _check.known("option", options, [option.name for option in fields(cls)] + list(ALIASES))
        for short, name in ALIASES.items():
            if short in options and options.setdefault(name, options[short]) != options.pop(short):
                raise ConfigError(f"{short} and {name} are one option, and they differ")
        return cls(model, **options)  # type: ignore[arg-type]

    @property
    def saves_features(self) -> bool:
        return self.prefix_features == "on"

    @property
    def expert_groups(self) -> int:
        return self.expert_parallel_size or (self.tensor_parallel_size if self.enable_expert_parallel else 1)

    def __post_init__(self) -> None:
        def keep(name: str, value: Any) -> None:
            object.__setattr__(self, name, value)

        for name in ("model", "revision", "tokenizer", "trace_rounds", "ray_address", "kernel_cache", "worker_cls"):
            value = getattr(self, name)
            if isinstance(value, os.PathLike):
                keep(name, os.fspath(value))
            elif not (isinstance(value, str) and value) and (value is not None or name in ("model", "worker_cls")):
                _check.refuse(name, "a name", value)
        for name in SIZES:
            keep(name, _size(getattr(self, name)))
        keep("dtype", DTYPES[_check.choice("dtype", str(self.dtype).removeprefix("torch."), DTYPES)])
        _check.choice("load_format", self.load_format, ("auto", "safetensors", "dummy"))
        cache = "auto" if self.kv_cache_dtype is None else self.kv_cache_dtype
        keep("kv_cache_dtype", _check.choice("kv_cache_dtype", cache, ("auto", "unquantized", "fp8", "fp8_ds_mla")))
        if isinstance(self.prefix_features, bool):
            keep("prefix_features", "on" if self.prefix_features else "off")
        _check.choice("prefix_features", self.prefix_features, ("on", "off"))
        _check.choice("device", self.device, ("auto", "cuda", "cpu"))
        _check.choice("kernels", self.kernels, ("auto", "triton", "sm70"))
        for name in (
            "enable_expert_parallel",
            "share_gpus",
            "enable_prefix_caching",
            "enforce_eager",
            "disable_custom_all_reduce",
            "show_progress",
            "force_single_token_verify",
        ):
            _check.switch(name, getattr(self, name))
        for name, low, high in (
            ("pipeline_parallel_size", 1, 1024),
            ("tensor_parallel_size", 1, 1024),
            ("max_queued_requests", 0, 2**31 - 1),
            ("max_restarts", 0, 2**31 - 1),
            ("max_logprobs", -1, 2**31 - 1),
            ("block_size", 1, 256),
        ):
            keep(name, _check.integer(name, getattr(self, name), low, high))
        for name, low, high in (
            ("seed", -(2**63), 2**64 - 1),
            ("expert_parallel_size", 1, 1024),
            ("max_model_len", 2, 2**30),
            ("max_num_seqs", 1, 2**16),
            ("max_num_batched_tokens", 1, 2**20),
            ("kv_cache_memory_bytes", 1, 2**50),
            ("prefix_checkpoint_bytes", 0, 2**50),
            ("num_gpu_blocks_override", 1, 2**24),
        ):
            if getattr(self, name) is not None:
                keep(name, _check.integer(name, getattr(self, name), low, high))
        if self.pp_layer_partition is not None:
            keep("pp_layer_partition", _partition("pp_layer_partition", self.pp_layer_partition))
        elif self.pipeline_parallel_size > 1 and (sizes := os.environ.get("VLLM_PP_LAYER_PARTITION")):
            keep("pp_layer_partition", _partition("VLLM_PP_LAYER_PARTITION", sizes))
        if self.block_size & (self.block_size - 1):
            _check.refuse("block_size", "a power of two", self.block_size)
        _check.real("gpu_memory_utilization", self.gpu_memory_utilization, 0, 1, above=True)
        _check.real("restart_timeout", self.restart_timeout, 0)
        _check.real("rank_timeout", self.rank_timeout, 1)
        _check.real("step_timeout", self.step_timeout, 0, above=True)
        if isinstance(self.speculative_config, str):
            try:
                keep("speculative_config", json.loads(self.speculative_config))
            except (ValueError, RecursionError) as error:
                raise ConfigError(f"speculative_config is not JSON: {error}") from None
        if self.speculative_config is not None and not isinstance(self.speculative_config, Mapping):
            _check.refuse("speculative_config", "a JSON object", self.speculative_config)
