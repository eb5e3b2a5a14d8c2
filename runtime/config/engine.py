"""The engine's resolved, frozen configuration. The driver makes it once, and every rank gets a copy."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from enfilade.kernels import backends
from enfilade.parallel.topology import ParallelState
from enfilade.runtime.config.options import EngineOptions
from enfilade.runtime.loader.catalog import Catalog


@dataclass(frozen=True)
class ModelInfo:
    """What the engine needs to know of any checkpoint. A model class reads the rest from `raw`."""

    folder: Path
    raw: Mapping[str, Any]
    """config.json"""
    architecture: str
    vocab_size: int
    eos_token_ids: tuple[int, ...]
    default_sampling: Mapping[str, Any]
    """The sampling fields that generation_config.json and its overrides set."""
    max_new_tokens: int | None = None
    """No answer is longer, whatever its request asks for."""


@dataclass(frozen=True)
class SpeculativeConfig:
    method: str
    num_speculative_tokens: int
    automatic: bool
    """Whether the engine picks the length. `num_speculative_tokens` is then the longest."""
    settings: Mapping[str, Any]
    """The keys that belong to the method."""
    folder: Path | None = None
    """The drafter's checkpoint, if it has one. Its tensors are read under the prefix `drafter.`."""
    raw: Mapping[str, Any] = field(default_factory=dict)
    """That checkpoint's config.json."""
    draft_model: ModelInfo | None = None
    """That checkpoint, if it is a language model of its own."""
    in_target: bool = False
    """Whether the drafter is a head inside the target's checkpoint, as DeepSeek's are."""
    autoregressive: bool = False
    """Whether each draft takes a pass of the drafter."""
    has_distributions: bool = False
    """Whether every draft is the pick of a sampler that was told its `first_draft`. The ratio test needs that."""

    @property
    def has_weights(self) -> bool:
        return self.in_target or self.folder is not None

    @property
    def name(self) -> str:
        return self.settings.get("model", self.method)


@dataclass(frozen=True)
class EngineConfig:
    """`max_model_len` and `max_num_seqs` are upper bounds: `Engine.capacity` says what fitted in memory."""

    options: EngineOptions
    model: ModelInfo
    speculative: SpeculativeConfig | None
    device: str
    ranks_per_gpu: int
    """Zero on the CPU."""
    dtype: str
    max_model_len: int
    max_num_seqs: int
    max_num_batched_tokens: int
    cluster: str | None = None
    """The address of the Ray cluster that the ranks are on."""
    kernels: str | None = None
    """The kernel backend of every rank. None on the CPU."""
    kernel_cache: str | None = None
    """An absolute path, since a rank may have another working directory."""
    gpu_name: str | None = None
    """The kind of GPU that every rank must have, if results are to be batch-invariant."""
    fp8_activations: bool = False
    """Whether large batches are rounded to FP8 for the FP8 weights that ask for it."""
    tail_layers: float = 0
    """The last stage's other work (the drafter and the LM head), in units of one of the target's layers."""
    catalogs: Mapping[str, Catalog] = field(default_factory=dict)
    """The tensors of each of `folders`. With dummy weights there are none."""
    stage_files: Mapping[int, Sequence[tuple[str, str]]] = field(default_factory=dict)
    """The files that each stage reads, each with the prefix of its checkpoint."""

    @property
    def num_ranks(self) -> int:
        return self.options.pipeline_parallel_size * self.options.tensor_parallel_size

    @property
    def uses_ray(self) -> bool:
        """If not, the single rank is a thread of its engine."""
        return self.num_ranks > 1 or self.cluster is not None

    @property
    def invariant(self) -> bool:
        return bool(self.options.batch_invariant)

    def choose_backend(self) -> None:
        """Use this engine's kernels on this thread from now on."""
        backends.choose(self.kernels, self.kernel_cache, self.invariant)

    def choosing_backend(self) -> AbstractContextManager[None]:
        return backends.choosing(self.kernels, self.kernel_cache, self.invariant)

    @property
    def max_drafts(self) -> int:
        return self.speculative.num_speculative_tokens if self.speculative else 0

    @property
    def uses_ratio_test(self) -> bool:
        """For requests with no seed. Under it the drafts change which answer comes, so a repeatable engine has none."""
        is_repeatable = self.invariant or self.options.seed not in (None, -1)
        return bool(self.speculative and self.speculative.has_distributions) and not is_repeatable

    @property
    def drafter_passes(self) -> int:
        """In a round of the longest length."""
        return self.max_drafts if self.speculative and self.speculative.autoregressive else 1

    def drafts_proposed(self, width: int, rounds: int) -> int:
        """How many drafts a step proposes, if it drafts at all. It has `rounds` rounds, each of `width` tokens.

        An autoregressive drafter pays for each, so under an automatic length it makes only as many as the step
        verifies, and one in a probe. This follows from the step's shape, and so needs no more graphs.
        """
        if self.speculative and self.speculative.autoregressive and len(self.draft_lengths) > 1 and rounds:
            return max(width - 1, 1)
        return self.max_drafts

    @property
    def draft_lengths(self) -> tuple[int, ...]:
        """The lengths that the scheduler chooses from. Each has its own graphs."""
        if not (self.speculative and self.speculative.automatic) or self.options.force_single_token_verify:
            return (self.max_drafts,)
        shorter = [length for length in (0, 1, 3, 7) if length < self.max_drafts]
        return (*shorter, self.max_drafts)

    @property
    def folders(self) -> dict[str, Path]:
        """The checkpoints, by the prefix of their tensors' names."""
        folders = {"": self.model.folder}
        if self.speculative and self.speculative.folder:
            folders["drafter."] = self.speculative.folder
        return folders

    @property
    def checkpoint_names(self) -> dict[str, str]:
        """What the user called each of `folders`."""
        names = {"": self.options.model}
        if self.speculative:
            names["drafter."] = self.speculative.name
        return names

    def parallel_state(self, rank: int) -> ParallelState:
        options = self.options
        sizes = str(options.pp_layer_partition).split(",") if options.pp_layer_partition else ()
        return ParallelState(
            options.pipeline_parallel_size,
            options.tensor_parallel_size,
            rank,
            options.tensor_parallel_size if self.invariant else options.expert_groups,
            partition=tuple(map(int, sizes)),
            tail=self.tail_layers,
            invariant=self.invariant,
        )
