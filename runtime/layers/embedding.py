"""The token embedding and the language-model head."""

from dataclasses import replace

from torch import Tensor

from enfilade.kernels import ops
from enfilade.kernels.formats import Layout
from enfilade.runtime.errors import ConfigError
from enfilade.runtime.inventory import tensor_bytes
from enfilade.runtime.layers.base import Builder, Layer
from enfilade.runtime.layers.linear import ColumnParallelLinear, Projection


class VocabParallelEmbedding(Layer):
    """An embedding or a head. Ranks divide the token ids equally, and the last rank's share is padded with zeros.

    Only a table that `is_head`, and so is never looked up, may be quantised.
    """

    def __init__(
        self, build: Builder, prefix: str, vocab_size: int, hidden_size: int, *, is_head: bool = False
    ) -> None:
        super().__init__(prefix)
        self.mesh, self.vocab_size = build.mesh, vocab_size
        self.padded_size = build.parallel.vocab_share(vocab_size)
        self.first_id = self.padded_size * build.parallel.shard
        own_ids = range(min(self.first_id, vocab_size), min(self.first_id + self.padded_size, vocab_size))
        if is_head:
            build = replace(build, quantization=replace(build.quantization, to_fp8=False, fp8_activations=False))
        else:
            build = build.unquantized()
            if build.format_of(prefix, vocab_size, hidden_size).layout is not Layout.PLAIN:
                raise ConfigError(f"{prefix} is quantised, and a quantised embedding is not supported")
        rows = Projection(prefix, vocab_size, own_ids, padding=(0, self.padded_size - len(own_ids)))
        self.table = ColumnParallelLinear(build, prefix, hidden_size, [rows])
        self.num_own_ids = len(own_ids)
        self.own_bytes = tensor_bytes(self.table) * len(own_ids) // self.padded_size

    def embed(self, ids: Tensor) -> Tensor:
        """The float32 vectors of `ids`."""
        weight = self.table.weight
        assert isinstance(weight, Tensor)
        return self.mesh.all_reduce(ops.embed(ids, weight, self.first_id))

    def own_logits(self, x: Tensor, out: Tensor) -> Tensor:
        """The logits of this rank's ids, from `first_id` on. `out` is float32, and as wide as the padded share."""
        return self.table(x, out)[:, : self.num_own_ids]

    def logits(self, x: Tensor, out: Tensor) -> Tensor:
        """Fill the float32 `out`, which is as wide as the padded share, or else as the whole vocabulary.

        The second takes a gather, and gives every rank the same.
        """
        if self.mesh.parallel.tp == 1 or out.shape[1] != self.vocab_size:
            return self.table(x, out)
        own = self.table(x, out.new_empty(len(x), self.padded_size))
        return out.copy_(self.mesh.all_gather(own).transpose(0, 1).flatten(1)[:, : self.vocab_size])

    def ids_of(self, logits: Tensor) -> range:
        """The ids in the last dimension of what `logits` filled, without the padding."""
        if logits.shape[-1] == self.vocab_size:
            return range(self.vocab_size)
        return range(self.first_id, self.first_id + self.num_own_ids)
