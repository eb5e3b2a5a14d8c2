"""EAGLE-3: a decoder layer that reads a token's embedding beside the features of the position before it.

The features are `fc` of three of the target's layers. In later passes the drafter's own output takes their place.
"""

from dataclasses import replace

import torch
from torch import Tensor

from enfilade.parallel.collectives import Mesh
from enfilade.runtime.config.engine import EngineConfig, ModelInfo, SpeculativeConfig
from enfilade.runtime.drafters.autoregressive.shifted import ShiftedHead
from enfilade.runtime.drafters.checkpoint import read_checkpoint
from enfilade.runtime.drafters.eagle.config import EagleConfig, read_eagle_config
from enfilade.runtime.drafters.eagle.layers import EagleLayer, FirstLayer
from enfilade.runtime.drafters.feature_sum import FeatureSum
from enfilade.runtime.errors import ConfigError
from enfilade.runtime.layers.base import Builder
from enfilade.runtime.layers.embedding import VocabParallelEmbedding
from enfilade.runtime.layers.norm import RMSNorm
from enfilade.runtime.layers.state import Pass, Spec
from enfilade.runtime.loader.formats.choice import Quantization, has_matrix
from enfilade.runtime.loader.weights import Weights
from enfilade.runtime.models import model_class
from enfilade.runtime.models.base import Model

_PREFIX = "drafter"


def _read(speculative: SpeculativeConfig, target: ModelInfo) -> EagleConfig:
    depth, width = model_class(target.architecture).depth_and_width(target)
    return read_eagle_config(speculative.raw, depth, width, target.vocab_size)


class Eagle3(ShiftedHead):
    settings = ("model", "revision", "quantization", "draft_sample_method")
    tap_weights = (f"{_PREFIX}.fc", f"{_PREFIX}.input_norm.")

    @classmethod
    def configure(cls, config: SpeculativeConfig, target: ModelInfo) -> SpeculativeConfig:
        folder, raw = read_checkpoint(config.settings)
        config = replace(config, folder=folder, raw=raw)
        _read(config, target)
        return super().configure(config, target)

    def __init__(self, config: EngineConfig, mesh: Mesh, weights: Weights, target: Model) -> None:
        super().__init__(config, mesh, weights, target)
        speculative = config.speculative
        assert speculative is not None
        self.eagle = eagle = _read(speculative, config.model)
        asked = speculative.settings.get("quantization")
        quantization = Quantization.read(speculative.raw, asked, config.fp8_activations, f"{_PREFIX}.")
        # Drafters are trained in bfloat16, and their updates can pass float16's range.
        build = Builder(config, mesh, weights, quantization, float32_updates=weights.dtype == torch.float16)
        hidden_size, eps = eagle.backbone.hidden_size, eagle.backbone.rms_norm_eps
        self.fc = FeatureSum(build, _PREFIX, target, eagle.taps, hidden_size, eagle.tap_norm, eps)
        self.taps, self.intermediates = eagle.taps, self.fc.intermediates
        self.tapped_bytes = self.fc.token_bytes
        if mesh.parallel.is_last:
            self._build_layers(build)
            self._build_tables(build, target)

    def _build_layers(self, build: Builder) -> None:
        eagle, config, weights = self.eagle, self.eagle.backbone, build.weights
        is_midlayer = weights.has(f"{_PREFIX}.midlayer.hidden_norm.weight")
        first = f"{_PREFIX}.midlayer" if is_midlayer else f"{_PREFIX}.layers.0"
        # Outside speculators' layout, model_type is often just copied from the target.
        is_qwen3 = eagle.speculators and getattr(config, "model_type", None) == "qwen3"
        qk_norm = is_qwen3 or weights.has(f"{first}.self_attn.q_norm.weight")
        self.first_layer = FirstLayer(eagle, build, first, qk_norm)
        self.layers = [
            EagleLayer(config, build, f"{_PREFIX}.layers.{index}", eagle.windows[index], qk_norm)
            for index in range(1, config.num_hidden_layers)
        ]
        self.norm = RMSNorm(build, f"{_PREFIX}.norm", config.hidden_size, config.rms_norm_eps)
        # In SpecForge `norm_output` means only that the head's input is normed. In EAGLE 3.1 the next pass's is.
        is_specforges = is_midlayer and not eagle.speculators
        self.norms_for_head = eagle.norm_output is not False or not is_specforges
        self.carries_norm = bool(eagle.norm_output) and not is_specforges

        # A window limits what a layer reads, but its keys stay in the target's full pages.
        layers = self.first_layer, *self.layers
        caches = {name: spec._replace(window=0) for each in layers for name, spec in each.attention.paged_state.items()}
        self.use_caches(caches, Spec((config.hidden_size,), torch.float32))
        self.max_positions = config.max_positions
        self.token_bytes = (16 + 4 * build.dtype.itemsize) * config.hidden_size
        if self.layers:
            self.token_bytes += config.activation_bytes(build.parallel.tp, build.dtype)

    def _build_tables(self, build: Builder, target: Model) -> None:
        """With no files to look at, as in `launch plan`, a table is taken to be where its trainer puts it."""
        eagle, weights, hidden_size = self.eagle, build.weights, self.eagle.backbone.hidden_size
        can_borrow = hidden_size == target.depth_and_width(build.engine.model)[1]

        def is_own(name: str, usually: bool) -> bool:
            return not can_borrow or (has_matrix(weights, name) if weights.files else usually)

        if is_own(embedding := f"{_PREFIX}.embed_tokens", usually=eagle.speculators):
            self.embedding = VocabParallelEmbedding(build, embedding, self.vocab_size, hidden_size)
        else:
            self.embedding = target.input_embedding(build)
        is_reduced = eagle.draft_vocab_size < self.vocab_size
        if is_own(name := f"{_PREFIX}.lm_head", usually=True) or is_reduced:
            head = VocabParallelEmbedding(build, name, eagle.draft_vocab_size, hidden_size, is_head=True)
            self.use_head(head, self._read_target_ids(weights) if is_reduced else None)
        else:
            self.use_head(target.head)

    def _read_target_ids(self, weights: Weights) -> Tensor:
        """`d2t` holds offsets: row i of the head is the target's id i + d2t[i]."""
        name, rows = f"{_PREFIX}.d2t", self.eagle.draft_vocab_size
        offsets = weights.read_integers(name, (rows,))
        if weights.files:
            ids = weights.files.peek(name) + torch.arange(rows)
            if ids.min() < 0 or ids.max() >= self.vocab_size or len(ids.unique()) < rows:
                raise ConfigError(f"{name} must hold offsets to different ids from 0 to {self.vocab_size - 1}")
        return offsets + torch.arange(rows, device=weights.device)

    def ignores(self, name: str) -> bool:
        """What only training reads. With a whole vocabulary, `d2t` is zeros."""
        return name in (f"{_PREFIX}.t2d", f"{_PREFIX}.d2t") or name.startswith(f"{_PREFIX}.verifier_")

    def tap(self, step: Pass, layer: int, residual: Tensor) -> None:
        self.fc.add(step, layer, residual)

    def hidden_states(self, step: Pass) -> Tensor:
        return self.fc.whole(step)

    def store(self, step: Pass, earlier: Tensor) -> None:
        if self.layers:
            self.forward(step, earlier)
        else:
            self.first_layer.store(self.embedding.embed(step.batch.ids), earlier, step)

    def forward(self, step: Pass, carried: Tensor) -> tuple[Tensor, Tensor]:
        residual, update = self.first_layer.join(self.embedding.embed(step.batch.ids), carried, step)
        for layer in self.layers:
            update = layer(residual, update, step)
        normed = self.norm(residual, update)
        for_head = normed if self.norms_for_head else residual.to(normed.dtype)
        return for_head, normed.float() if self.carries_norm else residual
