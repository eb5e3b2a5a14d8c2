"""Which rank holds which layers, heads, columns and experts."""

from dataclasses import dataclass, field
from itertools import accumulate, pairwise

from enfilade.parallel.errors import ConfigError
from enfilade.parallel.leaves import LEAVES, Leaves, halve, halve_columns, halve_heads


@dataclass(frozen=True)
class ParallelState:
    """One rank's position in a grid of `pp` stages by `tp` shards. A stage's ranks are neighbours.

    They form `ep` groups. A group owns some of the experts, and its shards divide the width of each.
    """

    pp: int = 1
    tp: int = 1
    rank: int = 0
    ep: int = 1
    partition: tuple[int, ...] = field(default=(), kw_only=True)
    """How many layers each stage has, if the user chose."""
    tail: float = field(default=0, kw_only=True)
    """The cost of the last stage's head and sampling, in layers. The default partition allows for it."""
    invariant: bool = field(default=False, kw_only=True)
    """Whether sums across shards must have the same bits at every `tp`. Shards are then made of leaves."""

    def __post_init__(self) -> None:
        if self.invariant and LEAVES % self.tp:
            raise ConfigError(
                f"batch_invariant needs a tensor_parallel_size of 1, 2, 4 or 8: {self.tp} shards would add in another "
                "order"
            )

    @property
    def stage(self) -> int:
        return self.rank // self.tp

    @property
    def shard(self) -> int:
        return self.rank % self.tp

    @property
    def is_first(self) -> bool:
        return self.stage == 0

    @property
    def is_last(self) -> bool:
        return self.stage == self.pp - 1

    def layers(self, count: int) -> range:
        """This stage's layers.

        A remainder goes to the middle stages first, since the last samples and the first embeds.
        """
        if self.pp > count:
            raise ConfigError(f"{self.pp} pipeline stages need at least as many layers, and the model has {count}")
        if self.partition:
            sizes = list(self.partition)
        elif self.tail:
            sizes = balance(count, self.pp, self.tail)
        else:
            sizes = [count // self.pp] * self.pp
            for spare in range(count % self.pp):
                sizes[-2 - spare] += 1
        if (len(sizes), sum(sizes)) != (self.pp, count):
            raise ConfigError(
                f"pp_layer_partition (VLLM_PP_LAYER_PARTITION) puts {sum(sizes)} layers on {len(sizes)} stages, "
                f"but the model has {count} and PP is {self.pp}"
            )
        return range(sum(sizes[: self.stage]), sum(sizes[: self.stage + 1]))

    def own_leaves(self, whole: Leaves, first: int = 0) -> Leaves:
        """This shard's leaves of a `whole` dimension, counted from `first`. Only an invariant layout has any."""
        if not self.invariant:
            return ()
        each = LEAVES // self.tp
        return tuple(bound - first for bound in whole[self.shard * each : (self.shard + 1) * each + 1])

    def part_of(self, whole: Leaves) -> range:
        """What this shard's leaves cover. If they are all empty, it holds the leaf before them, and adds nothing."""
        start, *_, stop = self.own_leaves(whole)
        return range(start if start < stop else max(bound for bound in whole if bound < stop), stop)

    def columns(self, count: int) -> range:
        """This shard's part of a dimension that may be cut anywhere. Cuts fall on multiples of 16 where they can."""
        if self.tp > count:
            raise ConfigError(f"a dimension of {count} cannot be cut into {self.tp} tensor-parallel shards")
        if self.invariant:
            return self.part_of(halve_columns(count))
        unit = 16 if count % 16 == 0 and count >= 16 * self.tp else 1
        return scaled(split(count // unit, self.tp)[self.shard], unit)

    def vocab_share(self, vocab_size: int) -> int:
        """How many token ids each shard has. The last shards' are padded to that."""
        return -(-vocab_size // self.tp)

    def experts(self, count: int) -> range:
        if self.invariant:
            return self.part_of(halve(count))
        if self.ep > count:
            raise ConfigError(f"{self.ep} expert groups need at least as many experts, and the model has {count}")
        return split(count, self.ep)[self.shard // (self.tp // self.ep)]

    @property
    def in_group(self) -> "ParallelState":
        """This rank's position among the shards of its expert group."""
        return ParallelState(1, self.tp // self.ep, self.shard % (self.tp // self.ep))

    def blocks(self, count: int, size: int, what: str) -> range:
        """This shard's equal part of a dimension that may be cut only between blocks of `size`."""
        if count % (size * self.tp):
            raise ConfigError(f"{what} ({count}) cannot be cut into {self.tp} equal shards of whole blocks of {size}")
        return scaled(range(self.shard, self.shard + 1), count // self.tp)

    def heads(self, query_heads: int, kv_heads: int) -> tuple[range, range]:
        """This shard's query heads, and the KV heads that they read.

        With fewer KV heads than shards, several shards copy one KV head and divide its query heads.
        """
        if self.tp > query_heads:
            raise ConfigError(
                f"{self.tp} tensor-parallel shards need at least as many attention heads, and the model has "
                f"{query_heads}"
            )
        group = query_heads // kv_heads
        if self.invariant:
            own = self.part_of(halve_heads(query_heads, kv_heads))
            return own, range(own.start // group, (own.stop - 1) // group + 1)
        if self.tp <= kv_heads:
            kv = split(kv_heads, self.tp)[self.shard]
            return scaled(kv, group), kv
        head, sharers = next((i, part) for i, part in enumerate(split(self.tp, kv_heads)) if self.shard in part)
        own = split(group, len(sharers))[self.shard - sharers.start]
        return range(head * group + own.start, head * group + own.stop), range(head, head + 1)


def balance(depth: int, stages: int, tail: float) -> list[int]:
    """Each stage's layers, if the last has other work that is worth `tail` of them."""
    layers = [1] * stages
    other_work = [0.0] * (stages - 1) + [tail]
    for _ in range(depth - stages):
        lightest = min(range(stages), key=lambda stage: layers[stage] + other_work[stage])
        layers[lightest] += 1
    return layers


def split(count: int, parts: int) -> list[range]:
    """Cut `range(count)` into parts whose sizes differ by one at most."""
    size, remainder = divmod(count, parts)
    sizes = [size + 1] * remainder + [size] * (parts - remainder)
    return [range(start, stop) for start, stop in pairwise(accumulate(sizes, initial=0))]


def scaled(part: range, factor: int) -> range:
    """The columns of `part`, when each of its items is `factor` columns wide."""
    return range(part.start * factor, part.stop * factor)
