"""From options to a configuration. All that can be refused without starting a rank is refused here."""

import pkgutil
from dataclasses import replace

import psutil
import torch

from enfilade.kernels.backends import TRITON, VOLTA, named_cache
from enfilade.parallel.collectives import Mesh
from enfilade.runtime.chat.drafter_tokenizer import check_drafter_tokenizer
from enfilade.runtime.config.engine import EngineConfig, ModelInfo
from enfilade.runtime.config.hardware import GpuInfo, find_hardware
from enfilade.runtime.config.options import EngineOptions
from enfilade.runtime.drafters import parse_speculative_config
from enfilade.runtime.errors import ConfigError
from enfilade.runtime.loader.catalog import Catalog, read_catalog
from enfilade.runtime.loader.folder import HEAD_FILES
from enfilade.runtime.loader.formats.choice import Quantization
from enfilade.runtime.loader.formats.eight_bit import SCALE_SUFFIXES
from enfilade.runtime.loader.hub import download_if_there, download_weights, is_from_hub
from enfilade.runtime.loader.hub_file import HubFile, open_missing
from enfilade.runtime.loader.model_info import model_info_for
from enfilade.runtime.loader.tensor_files import TensorFiles
from enfilade.runtime.loader.weights import Survey
from enfilade.runtime.models import model_class
from enfilade.runtime.rank.reads import weight_reads
from enfilade.runtime.rank.stage import Stage


def resolve(options: EngineOptions) -> EngineConfig:
    cluster, ranks_per_gpu, gpu = find_hardware(options)
    if not gpu and options.kernels != "auto":
        raise ConfigError(f"kernels is {options.kernels}, which needs a CUDA GPU")
    backend = gpu_backend(options, gpu.name, gpu.has_bf16) if gpu else None
    model = model_info_for(options)
    if gpu:
        device, dtype = "cuda", gpu_dtype(options.dtype, model, backend == TRITON)
    else:
        device, dtype = "cpu", "float32" if options.dtype == "auto" else options.dtype
    config = configure(options, model, device, ranks_per_gpu, dtype)
    config = replace(config, cluster=cluster, kernels=backend, kernel_cache=named_cache(options.kernel_cache))
    config = with_fp8_activations(config, bool(gpu and gpu.has_fp8))
    if gpu and config.invariant:
        config = replace(config, gpu_name=_only_kind(gpu))
    stage_bytes, _ = _rehearse(config, None)  # The layout is checked before a long download.
    check_drafter_tokenizer(config)
    if options.load_format != "dummy":
        _check_fit(config, stage_bytes, gpu)
        config = replace(config, catalogs=_list_checkpoints(config))
        _refuse_stale_config(config)
        stored_bytes, stage_files = _rehearse(config, TensorFiles(config, may_download=False))
        config = replace(config, stage_files=stage_files)
        _check_fit(config, stored_bytes, gpu)  # The tensors may be less quantised than the config says.
    return config


def _only_kind(gpu: GpuInfo) -> str:
    if gpu.other_names:
        kinds = " or ".join([gpu.name, *sorted(gpu.other_names)])
        raise ConfigError(
            f"batch_invariant needs one kind of GPU, but ranks could get {kinds}; "
            "hide the others with CUDA_VISIBLE_DEVICES"
        )
    return gpu.name


def _list_checkpoints(config: EngineConfig) -> dict[str, Catalog]:
    catalogs = {}
    for prefix, folder in config.folders.items():
        is_target = prefix == ""
        name, on_the_hub = config.checkpoint_names[prefix], {}
        if config.cluster:  # Each node downloads what its own stages need.
            on_the_hub = open_missing(name, folder, pickled=not is_target)
        else:
            download_weights(name, folder, pickled=not is_target)
        model = config.model if is_target else config.speculative and config.speculative.draft_model
        rename = model_class(model.architecture).rename if model else str
        catalogs[prefix] = read_catalog(folder, rename, pickled=not is_target, on_the_hub=on_the_hub)
        if is_target and config.speculative and config.speculative.in_target:
            catalogs[prefix] = _with_draft_head(catalogs[prefix], config, on_the_hub)
    return catalogs


def _with_draft_head(catalog: Catalog, config: EngineConfig, on_the_hub: dict[str, HubFile]) -> Catalog:
    """A quantised checkpoint may keep its draft head in a file that transformers would not read."""
    name, folder = config.options.model, config.model.folder
    if any(tensor.startswith("mtp.") for tensor in catalog.tensors):
        return catalog
    for file in HEAD_FILES:
        if is_from_hub(name, folder) and not (folder / file).exists():
            download_if_there(name, folder.name, file)
        if (folder / file).exists():
            rename = model_class(config.model.architecture).rename
            return read_catalog(folder, rename, extra=[folder / file], on_the_hub=on_the_hub)
    return catalog


def configure(options: EngineOptions, model: ModelInfo, device: str, ranks_per_gpu: int, dtype: str) -> EngineConfig:
    """The part of `resolve` that needs neither the devices nor the weights."""
    family = model_class(model.architecture)
    if (shards := options.tensor_parallel_size) % options.expert_groups:
        raise ConfigError(f"expert_parallel_size ({options.expert_groups}) must divide tensor_parallel_size ({shards})")
    if options.expert_groups > 1 and not family.has_experts(model):
        raise ConfigError(f"expert parallelism needs a model with experts, and {model.architecture} has none")
    if options.batch_invariant and family.has_experts(model):
        options = replace(options, expert_parallel_size=shards)  # Each expert is whole on one shard.
    if options.kv_cache_dtype == "fp8_ds_mla" and not family.packs_cache:
        raise ConfigError(f"kv_cache_dtype must be auto or fp8 for {model.architecture}, not {options.kv_cache_dtype}")
    Quantization.read(model.raw, options.quantization)
    options = replace(options, block_size=max(options.block_size, family.smallest_page))
    speculative = parse_speculative_config(options, model)
    longest = family.max_positions(model)
    if options.max_model_len and options.max_model_len > longest:
        raise ConfigError(f"max_model_len is {options.max_model_len}, but the model has {longest} positions")
    try:
        pkgutil.resolve_name(options.worker_cls)
    except (ImportError, AttributeError, ValueError) as error:
        raise ConfigError(f"worker_cls cannot be imported: {error}") from None
    config = EngineConfig(
        options=options,
        model=model,
        speculative=speculative,
        device=device,
        ranks_per_gpu=ranks_per_gpu,
        dtype=dtype,
        max_model_len=options.max_model_len or longest,
        max_num_seqs=options.max_num_seqs or 256,
        max_num_batched_tokens=options.max_num_batched_tokens or (8192 if device == "cuda" else 2048),
    )
    if config.max_num_batched_tokens <= config.max_drafts:
        raise ConfigError(
            f"max_num_batched_tokens is {config.max_num_batched_tokens}, too few for a round of "
            f"{config.max_drafts} drafts and their anchor"
        )
    return with_tail(config)


def with_fp8_activations(config: EngineConfig, has_fp8_cores: bool) -> EngineConfig:
    """Set `fp8_activations`, once the kernels are chosen."""
    is_possible = has_fp8_cores and config.kernels == TRITON and config.dtype != "float32" and not config.invariant
    return replace(config, fp8_activations=is_possible and config.options.fp8_activations)


def with_tail(config: EngineConfig) -> EngineConfig:
    """Set `tail_layers`, so that the stage with the drafter gets fewer of the target's layers.

    Time is taken to follow the bytes read: the target's head, and the drafter's layers and head in each of its passes.
    """
    if config.options.pipeline_parallel_size == 1 or not (config.speculative and config.speculative.has_weights):
        return config
    last = config.num_ranks - 1
    stage, reads = weight_reads(config, last, rows=None)
    depth, _ = stage.model.depth_and_width(config.model)
    layer = reads.layers / len(config.parallel_state(last).layers(depth))
    return replace(config, tail_layers=(reads.head + config.drafter_passes * reads.drafter_pass) / layer)


def stage_layers(config: EngineConfig) -> list[int]:
    """How many layers each stage has."""
    depth, _ = model_class(config.model.architecture).depth_and_width(config.model)
    first_shards = range(0, config.num_ranks, config.options.tensor_parallel_size)
    return [len(config.parallel_state(rank).layers(depth)) for rank in first_shards]


def gpu_backend(options: EngineOptions, gpu_name: str, has_bf16: bool) -> str:
    """Choose the kernels. Triton uses no tensor cores on the GPUs that lack bfloat16, so those get sm70."""
    if options.dtype == "bfloat16" and not has_bf16:
        raise ConfigError(f"{gpu_name} has no bfloat16; use float16")
    if options.kernels == TRITON and not has_bf16:
        raise ConfigError(f"the triton kernels need Ampere or later; {gpu_name} takes sm70")
    if has_bf16 and options.kernels != VOLTA:
        return TRITON
    if options.dtype not in ("auto", "float16"):
        raise ConfigError(f"the sm70 kernels are for float16, not {options.dtype}")
    return VOLTA


def gpu_dtype(asked: str, model: ModelInfo, has_bf16: bool) -> str:
    if asked != "auto":
        return asked
    stored = model.raw.get("dtype") or model.raw.get("torch_dtype")
    return "bfloat16" if has_bf16 and stored != "float16" else "float16"


def _rehearse(config: EngineConfig, files: TensorFiles | None) -> tuple[list[int], dict[int, list[tuple[str, str]]]]:
    """Build each stage from tensors with no data, which checks the layout and every name and shape.

    Returns the bytes of each stage's largest shard, and the files that each stage reads.
    """
    read: set[str] = set()
    stage_files: dict[int, list[tuple[str, str]]] = {}
    sizes = [0] * config.options.pipeline_parallel_size
    # Within an expert group the first shard is the largest, and the others read the same names.
    shards_per_group = config.parallel_state(0).in_group.tp
    for rank in range(0, config.num_ranks, shards_per_group):
        parallel = config.parallel_state(rank)
        survey = Survey(getattr(torch, config.dtype), files)
        stage = Stage.build(config, Mesh(parallel), survey)
        read.update(survey.used)
        sizes[parallel.stage] = max(sizes[parallel.stage], survey.bytes)
        if files:
            stage_files[parallel.stage] = sorted(files.touched.union(stage_files.get(parallel.stage, ())))
            files.touched.clear()
    if files:
        _refuse_unread(files, read, stage)
    return sizes, stage_files


def _refuse_unread(files: TensorFiles, read: set[str], stage: Stage) -> None:
    """Refuse a checkpoint with a tensor that no layer reads, since dropping it could change the output."""
    for name in sorted(files.locations.keys() - read):
        if stage.ignores(name) or (name.endswith(".bias") and not files.peek(name).any()):
            continue
        raise ConfigError(f"the checkpoint has a tensor {name} that its config.json has no use for")


def _refuse_stale_config(config: EngineConfig) -> None:
    """A checkpoint that was expanded to 16 bits may still say FP8, and `quantization` fp8 would then do nothing."""
    if config.options.quantization != "fp8" or Quantization.of_target(config).to_fp8:
        return
    if not any(name.rpartition(".")[2] in SCALE_SUFFIXES for name in config.catalogs[""].tensors):
        raise ConfigError(
            "config.json says FP8, but the weights are not quantised; remove its quantization_config to quantise them"
        )


def _check_fit(config: EngineConfig, stage_bytes: list[int], gpu: GpuInfo | None) -> None:
    if config.cluster and not gpu:
        return  # This machine's memory says nothing of the nodes'.
    if gpu:
        needed, where = max(stage_bytes) * config.ranks_per_gpu, "on one GPU"
        present = gpu.memory * config.options.gpu_memory_utilization
        advice = "raise tensor_parallel_size, pipeline_parallel_size or gpu_memory_utilization"
    else:
        copies = config.options.tensor_parallel_size * config.options.data_parallel_size
        needed, where = sum(stage_bytes) * copies, "of memory"
        present, advice = psutil.virtual_memory().total, "use a smaller dtype or model"
    if needed > present:
        if not (config.options.quantization or config.model.raw.get("quantization_config")):
            advice += ", or set quantization to fp8"
        raise ConfigError(
            f"the weights need {needed / 2**30:.1f} GiB {where}, and there are {present / 2**30:.1f}; {advice}"
        )
