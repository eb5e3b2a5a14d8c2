"""The engine's options. `LLM`'s keywords and `launch`'s flags are both made from this one class."""

import json
import numbers
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, fields
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, ConfigDict, Field, PlainValidator, ValidationInfo, field_validator
from pydantic.dataclasses import dataclass

from enfilade.runtime.checks import Checks
from enfilade.runtime.config import vllm_options
from enfilade.runtime.errors import ConfigError
from enfilade.runtime.validation import raises, unknown_name

ALIASES = {
    "dp": "data_parallel_size",
    "pp": "pipeline_parallel_size",
    "tp": "tensor_parallel_size",
    "ep": "expert_parallel_size",
}
_FOREIGN = vllm_options.TUNING | vllm_options.HARMLESS.keys()
_DTYPE_ALIASES = {"bf16": "bfloat16", "half": "float16", "fp16": "float16", "float": "float32", "fp32": "float32"}
DEFAULT_STEP_TIMEOUT = 300.0
_MAX_INT, _MAX_FLOAT = 2**31 - 1, 1e38
_check = Checks(ConfigError)


def _not_empty(name: str) -> str:
    if not name:
        raise ValueError("must be a name")
    return name


def _power_of_two(number: int) -> int:
    if number.bit_count() != 1:
        raise ValueError("must be a power of two")
    return number


def _parse_dtype(value: Any) -> str:
    name = str(value).removeprefix("torch.")
    return _DTYPE_ALIASES.get(name, name)


def _parse_cache_dtype(value: Any) -> Any:
    if value == "fp8_e4m3":
        return "fp8"
    return "auto" if value is None else value


def _parse_on_off(value: Any) -> Any:
    if isinstance(value, bool):
        return "on" if value else "off"
    return value


def _parse_size(value: Any) -> Any:
    """A size as vLLM allows it: 8k is 8000, 8K is 8192, and auto or -1 is the default."""
    if isinstance(value, str | int) and value in ("auto", "-1", -1):
        return None
    if not isinstance(value, str):
        return value
    if re.fullmatch(r"\d{1,15}", value):
        return int(value)
    if match := re.fullmatch(r"(\d{1,9}(?:\.\d+)?)([kmgKMG])", value):
        number, unit = match.groups()
        base = 1024 if unit.isupper() else 1000
        power = "kmg".index(unit.lower()) + 1
        return round(float(number) * base**power)
    return value


def _parse_partition(value: Any) -> str | None:
    if value is None:
        return None
    text = ",".join(map(str, value)) if isinstance(value, list | tuple) else value
    if not (isinstance(text, str) and re.fullmatch(r"( *[1-9][0-9]{0,3} *,){1,1024}", text + ",")):
        raise ValueError("must be each stage's number of layers, with commas between them")
    return text.replace(" ", "")


def _parse_object(value: Any, info: ValidationInfo) -> Mapping[str, Any] | None:
    if isinstance(value, str):
        try:
            value = json.loads(value)
        except (ValueError, RecursionError) as error:
            raise ValueError(f"{info.field_name} is not JSON: {error}") from None
    if value is not None and not isinstance(value, Mapping):
        raise ValueError("must be a JSON object")
    return value


def _parse_config_object(value: Any, info: ValidationInfo) -> Mapping[str, Any] | None:
    """A copy that holds only what a JSON file can."""
    if not (parsed := _parse_object(value, info)):
        return None
    try:
        return dict(json.loads(json.dumps(dict(parsed), allow_nan=False)))
    except (TypeError, ValueError, RecursionError) as error:
        raise ValueError(f"{info.field_name} is not JSON: {error}") from None


Name = Annotated[str, AfterValidator(_not_empty)]
_SIZE = BeforeValidator(_parse_size)


@raises(ConfigError)
@dataclass(frozen=True, config=ConfigDict(strict=True, extra="forbid", use_attribute_docstrings=True))
class EngineOptions:
    """What the user asked for. None leaves the choice to the engine. Each field's docstring is its flag's help."""

    model: Name
    """A model's name on the Hugging Face hub, or a folder."""
    _: KW_ONLY
    revision: Name | None = None
    """The hub branch, tag or commit."""
    tokenizer: Name | None = None
    """Take the tokenizer from another name or folder."""
    dtype: Annotated[Literal["auto", "bfloat16", "float16", "float32"], BeforeValidator(_parse_dtype)] = "auto"
    """bfloat16, float16 or float32. auto is 16 bits on a GPU and float32 on the CPU."""
    quantization: Name | None = None
    """fp8 quantises a 16-bit checkpoint as it loads. A quantised one needs no flag, but takes vLLM's name for it."""
    fp8_activations: bool = True
    """On Ada and Hopper, multiply large batches in FP8 if the checkpoint declares it, or under quantization fp8."""
    load_format: Literal["auto", "safetensors", "dummy"] = "auto"
    """auto or safetensors read the weights; dummy makes random ones."""
    seed: Annotated[int | None, Field(ge=-(2**63), le=2**64 - 1)] = None
    """Makes requests with no seed of their own repeatable, and seeds dummy weights."""
    batch_invariant: bool | None = None
    """The same bits in any batch, with any drafter and on any layout. Default: $VLLM_BATCH_INVARIANT, or off."""
    max_model_len: Annotated[int | None, Field(ge=2, le=2**30), _SIZE] = None
    """The most tokens in a prompt and its answer. Default: the model's."""
    hf_overrides: Annotated[Mapping[str, Any] | str | None, PlainValidator(_parse_config_object)] = None
    """Keys that replace those of the model's config.json, as JSON: {"rope_parameters": {"rope_type": "yarn", ...}}."""
    generation_config: Name = "auto"
    """Where sampling defaults come from: auto (the model's generation_config.json), vllm (none), or a folder."""
    override_generation_config: Annotated[Mapping[str, Any] | str | None, PlainValidator(_parse_object)] = None
    """Sampling defaults that replace those, as JSON: {"temperature": 0.6}."""

    data_parallel_size: Annotated[int, Field(ge=1, le=1024)] = 1
    """Replicas of the model, each with PP x TP ranks of its own. Sizes of memory and batches are those of each."""
    pipeline_parallel_size: Annotated[int, Field(ge=1, le=1024)] = 1
    """Pipeline stages."""
    pp_layer_partition: Annotated[Sequence[int] | str | None, PlainValidator(_parse_partition)] = None
    """Layers on each stage, as in 22,21. Default: $VLLM_PP_LAYER_PARTITION, or an even split,
    in which a drafter with weights takes the place of some of the last stage's layers."""
    tensor_parallel_size: Annotated[int, Field(ge=1, le=1024)] = 1
    """Shards in each stage."""
    expert_parallel_size: Annotated[int | None, Field(ge=1, le=1024)] = None
    """Groups among which a stage's shards divide the experts. It divides TP. Default: 1."""
    enable_expert_parallel: bool = False
    """Make each shard an expert group of its own."""
    device: Literal["auto", "cuda", "cpu"] = "auto"
    """cuda or cpu. auto is cuda if there is a GPU."""
    ray_address: Name | None = None
    """A Ray cluster's HOST:PORT, or local for none. Default: this job's, or `launch cluster up`'s."""
    share_gpus: bool = False
    """Let ranks share GPUs when there are too few. Slow: for trying a layout."""

    max_num_seqs: Annotated[int | None, Field(ge=1, le=2**16)] = None
    """Requests that run at once. Default: 256, or fewer if memory is short."""
    max_num_batched_tokens: Annotated[int | None, Field(ge=1, le=2**20), _SIZE] = None
    """Tokens in one step. Default: 8192, or 2048 on the CPU."""
    max_queued_requests: Annotated[int, Field(ge=0, le=_MAX_INT)] = 4096
    """Requests that may wait to run, on all replicas together. More are refused."""
    scheduling_policy: Literal["fcfs", "priority"] = "fcfs"
    """fcfs runs requests in order of arrival. priority runs those with a lower priority value first."""
    logprobs_mode: Literal["raw_logprobs", "raw_logits", "processed_logprobs", "processed_logits"] = "raw_logprobs"
    """What logprobs hold: raw_logprobs, raw_logits, or processed_logprobs or processed_logits, as sampled from."""
    max_logprobs: Annotated[int, Field(ge=-1, le=_MAX_INT)] = 20
    """The most top logprobs that a request may ask for. -1 is no limit."""
    speculative_config: Annotated[Mapping[str, Any] | str | None, PlainValidator(_parse_object)] = None
    """The drafter, as JSON: {"method": "dflash", "model": ...} or {"method": "ngram"}."""
    force_single_token_verify: bool = False
    """Run whole rounds but commit one token, to measure their cost."""
    trace_rounds: Name | None = None
    """Append a JSON line for each request in each round to this file."""
    enable_prefix_caching: bool = True
    """Reuse the KV of prompts that start alike."""
    enforce_eager: bool = False
    """Run without CUDA graphs."""
    kernels: Literal["auto", "triton", "sm70"] = "auto"
    """The backend: triton, or sm70 for Volta's float16 kernels, which run on any GPU. auto goes by the GPU."""
    kernel_cache: Name | None = None
    """The folder of compiled CUDA kernels. Default: $ENFILADE_KERNEL_CACHE, or one in ~/.cache."""
    disable_custom_all_reduce: bool = False
    """Use NCCL for every all-reduce."""

    gpu_memory_utilization: Annotated[float, Field(gt=0, le=1)] = 0.9
    """The fraction of each GPU's memory that the engine may fill."""
    kv_cache_memory_bytes: Annotated[int | None, Field(ge=1, le=2**50), _SIZE] = None
    """Size the KV pool of each rank in bytes, not from free memory."""
    num_gpu_blocks_override: Annotated[int | None, Field(ge=1, le=2**24)] = None
    """Size the KV pool in pages."""
    prefix_checkpoint_bytes: Annotated[int | None, Field(ge=0, le=2**50), _SIZE] = None
    """Memory on each rank for the prefix cache's snapshots of request state. Default: a tenth of what is spare."""
    prefix_features: Annotated[Literal["on", "off"], BeforeValidator(_parse_on_off)] = "on"
    """off keeps a drafter's window out of the prefix cache's snapshots: less memory, worse drafts."""
    block_size: Annotated[int, Field(ge=1, le=256), AfterValidator(_power_of_two)] = 16
    """Tokens in a page of KV: a power of two, up to 256. DeepSeek-V4 takes 128 at least."""
    kv_cache_dtype: Annotated[
        Literal["auto", "unquantized", "fp8", "fp8_ds_mla"], BeforeValidator(_parse_cache_dtype)
    ] = "auto"
    """auto is the model's own cache format. fp8 halves a 16-bit cache. unquantized turns DeepSeek-V4's rounding off."""

    start_timeout: Annotated[float, Field(gt=0, le=_MAX_FLOAT)] = 600.0
    """Seconds in which no rank downloads, loads, compiles or captures anything, after which a start fails."""
    rank_timeout: Annotated[float, Field(ge=1, le=_MAX_FLOAT)] = 8.0
    """Seconds without a heartbeat after which a rank counts as dead."""
    step_timeout: Annotated[float | None, Field(gt=0, le=_MAX_FLOAT)] = None
    """Seconds after which a step counts as hung. Default: from its expected time, and whether the ranks are busy."""
    max_restarts: Annotated[int, Field(ge=0, le=_MAX_INT)] = 6
    """How often in ten minutes the ranks may be rebuilt after a failure."""
    restart_timeout: Annotated[float, Field(ge=0, le=_MAX_FLOAT)] = 120.0
    """Seconds that a rebuild waits for a node with room."""
    show_progress: bool = True
    """Show a progress bar while weights load."""
    worker_cls: Name = "enfilade.runtime.rank.worker:Worker"
    """The class that each rank runs, as module:name."""

    @classmethod
    def from_keywords(cls, model: str | os.PathLike[str], **options: Any) -> "EngineOptions":
        """Like the constructor, but it also takes `ALIASES` and `vllm_options`, and names all that it refuses."""
        options = vllm_options.respell(options)
        foreign = {name: options.pop(name) for name in list(options) if name in _FOREIGN}
        options, dropped = vllm_options.without_tuning(model, options)
        known = [option.name for option in fields(cls)] + list(ALIASES)
        problems = [unknown_name("option", name, known) for name in options if name not in known]
        problems += filter(None, (vllm_options.refusal_of(name, value) for name, value in foreign.items()))
        problems += cls.bad_values({ALIASES.get(name, name): options[name] for name in options if name in known})
        if problems:
            raise ConfigError(vllm_options.in_one_message(problems))
        vllm_options.log_no_effect([*foreign, *dropped])
        for alias, name in ALIASES.items():
            if alias in options:
                value = options.pop(alias)
                if options.setdefault(name, value) != value:
                    raise ConfigError(f"{alias} and {name} are one option, and they differ")
        return cls(model, **options)  # type: ignore[arg-type]

    @classmethod
    def bad_values(cls, options: Mapping[str, Any]) -> list[str]:
        """Why each of these options is refused. The constructor names only the first."""
        problems = []
        for name, value in options.items():
            try:
                cls("any", **{name: value})
            except ConfigError as error:
                problems.append(str(error))
        return problems

    @property
    def saves_features(self) -> bool:
        return self.prefix_features == "on"

    @property
    def expert_groups(self) -> int:
        if self.expert_parallel_size:
            return self.expert_parallel_size
        return self.tensor_parallel_size if self.enable_expert_parallel else 1

    @field_validator("*", mode="before")
    @classmethod
    def _to_builtin(cls, value: Any) -> Any:
        """Strict validation would refuse paths and NumPy's integers."""
        if isinstance(value, os.PathLike):
            return os.fspath(value)
        if isinstance(value, numbers.Integral) and not isinstance(value, bool):
            return int(value)
        return value

    def __post_init__(self) -> None:
        self._default_invariance()
        self._default_partition()
        self._refuse_data_parallel_attention()

    def _refuse_data_parallel_attention(self) -> None:
        """To vLLM this pair means one model whose experts are spread over all the GPUs, and not replicas."""
        replicas, shards = self.data_parallel_size, self.tensor_parallel_size
        if replicas > 1 and self.enable_expert_parallel:
            gpus = replicas * shards
            raise ConfigError(
                f"--data-parallel-size {replicas} with --enable-expert-parallel is vLLM's data-parallel attention, "
                f"which is not supported; use --tp {gpus} --ep {gpus} for one model over the same GPUs, "
                f"or --dp {replicas} --tp {shards} --ep {shards} for {replicas} whole replicas"
            )

    def _default_invariance(self) -> None:
        switch = os.environ.get("VLLM_BATCH_INVARIANT")
        if switch and self.batch_invariant is None and _check.choice("VLLM_BATCH_INVARIANT", switch, ("0", "1")) == "1":
            object.__setattr__(self, "batch_invariant", True)

    def _default_partition(self) -> None:
        sizes = os.environ.get("VLLM_PP_LAYER_PARTITION")
        if not sizes or self.pp_layer_partition is not None or self.pipeline_parallel_size == 1:
            return
        try:
            object.__setattr__(self, "pp_layer_partition", _parse_partition(sizes))
        except ValueError as error:
            _check.refuse("VLLM_PP_LAYER_PARTITION", str(error).removeprefix("must be "), sizes)
