"""The token embedding and the language-model head."""

import torch.nn.functional as F
from torch import Tensor

from enfilade.kernels import ops
from enfilade.runtime.layers.base import Builder, Layer


class VocabParallelEmbedding(Layer):
    """An embedding or a head. Ranks divide the token ids equally, and the last rank's share is padded with zeros."""

    def __init__(self, build: Builder, prefix: str, vocab_size: int, hidden_size: int) -> None:
        super().__init__(prefix)
        self.mesh, self.vocab_size = build.mesh, vocab_size
        padded_size = -(-vocab_size // build.parallel.tp)
        self.first_id = padded_size * build.parallel.shard
        own_ids = range(min(self.first_id, vocab_size), min(self.first_id + padded_size, vocab_size))
        weight = build.weights.read(f"{prefix}.weight", (vocab_size, hidden_size), own_ids)
        self.num_own_ids, self.own_bytes = len(own_ids), weight.nbytes
        padding = padded_size - len(own_ids)
        self.weight = F.pad(weight, (0, 0, 0, padding)) if padding else weight

    def embed(self, ids: Tensor) -> Tensor:
        """The float32 vectors of `ids`."""
        return self.mesh.all_reduce(ops.embed(ids, self.weight, self.first_id))

    def own_logits(self, x: Tensor, out: Tensor) -> Tensor:
        """The logits of this rank's ids, from `first_id` on. `out` is float32, and as wide as the padded share."""
        return ops.linear(x, self.weight, out=out)[:, : self.num_own_ids]

    def logits(self, x: Tensor, out: Tensor) -> Tensor:
        """Fill the float32 `out` with logits over the whole vocabulary, the same on every rank."""
        if self.mesh.parallel.tp == 1:
            return ops.linear(x, self.weight, out=out)
        own = ops.linear(x, self.weight, out=out.new_empty(len(x), len(self.weight)))
        gathered = self.mesh.all_gather(own).transpose(0, 1).flatten(1)
        return out.copy_(gathered[:, : self.vocab_size])
