"""Experts that are stored in stacks, seen as the separate matrices `experts.{e}.{gate,up,down}_proj`.

In memory, transformers keeps a layer's experts in `gate_up_proj` [experts, 2 * width, hidden], with each gate above its
up projection, and `down_proj` [experts, hidden, width]. Many checkpoints are saved so. Qwen3-VL's and gpt-oss's stacks
are transposed, and gpt-oss's gate and up rows take turns.
"""

import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from torch import Tensor

from enfilade.runtime.errors import ConfigError

Shape = tuple[int, ...]
_STACK = re.compile(r"(?P<layer>.*\.experts)\.(?P<projection>gate_up_proj|down_proj)(?P<ending>[._][a-z]\w*)?")
_ENDINGS = {
    "": "weight",
    "blocks": "weight",
    "scales": "weight_scale",
    "packed": "weight_packed",
    "scale": "weight_scale",
    "scale_inv": "weight_scale_inv",
    "global_scale": "weight_global_scale",
    "zero_point": "weight_zero_point",
    "shape": "weight_shape",
}
"""A stack is a parameter and not a module, so writers join its suffix on with an underscore, and drop `weight`."""
_CODES = "weight", "weight_packed"
_SCALES = "weight_scale", "weight_scale_inv"


class ExpertView(NamedTuple):
    """One expert's tensor inside a stack."""

    expert: int
    transposed: bool = False
    rows: range | None = None
    """Of the expert's tensor, once it is transposed back and repeated. None is all."""
    repeat: int = 1
    """How often each row counts. It divides a block of scales that spans the gate and the up projection."""

    def shape(self, stored: Shape) -> Shape:
        own = stored[1:]
        if len(own) == 3:  # gpt-oss's MXFP4 has an axis for the bytes of a group.
            own = own[0], own[1] * own[2]
        if self.transposed:
            own = own[::-1]
        return own if self.rows is None else (len(self.rows), *own[1:])

    def of(self, own: Tensor) -> Tensor:
        """From the expert's part of the stack. It is a view, so only what is copied from it is read from the file."""
        if own.ndim == 3:
            own = own.flatten(1)
        if self.transposed:
            own = own.T
        if self.repeat > 1:
            own = own.repeat_interleave(self.repeat, 0)
        return own if self.rows is None else own[self.rows.start : self.rows.stop : self.rows.step]


def unstack(shapes: Mapping[str, Shape]) -> Iterator[tuple[str, str, ExpertView]]:
    """Yields the name of a stack, and the name and view of a tensor in it. `shapes` has each that `is_stack`."""
    layers: dict[str, dict[tuple[str, str], str]] = {}
    for name in shapes:
        match = _STACK.fullmatch(name)
        assert match
        ending = (match["ending"] or "")[1:]
        first = layers.setdefault(match["layer"], {}).setdefault(
            (match["projection"], _ENDINGS.get(ending, ending)), name
        )
        if first != name:
            raise ConfigError(f"the checkpoint holds one tensor twice: {first} and {name}")
    for layer, names in layers.items():
        stacks = _Stacks({key: shapes[name] for key, name in names.items()})
        for (projection, suffix), name in names.items():
            for part, view in stacks.views(name, projection, suffix):
                yield name, f"{layer}.{view.expert}.{part}.{suffix}", view


def is_stack(name: str) -> bool:
    return _STACK.fullmatch(name) is not None


class _Stacks:
    """The stacks of one layer. `shapes` has each by its projection and its suffix."""

    def __init__(self, shapes: Mapping[tuple[str, str], Shape]) -> None:
        self._shapes = shapes
        self._is_transposed = _is_transposed(self._codes("gate_up_proj"), self._codes("down_proj"))
        # Only gpt-oss has biases in its experts, and only its rows take turns.
        self._is_interleaved = ("gate_up_proj", "bias") in shapes

    def views(self, name: str, projection: str, suffix: str) -> Iterator[tuple[str, ExpertView]]:
        """Each tensor in the stack `name`, and the projection that it is of."""
        shape, codes = self._shapes[projection, suffix], self._codes(projection)
        if not codes:
            raise ConfigError(f"{name} is no stack of experts, and has none beside it")
        if suffix == "weight_shape":  # The config gives the shapes.
            return
        if shape[:1] != codes[:1] or len(shape) > 4:
            raise ConfigError(f"{name} has the shape {list(shape)}, but its stack has {codes[0]} experts")
        whole = ExpertView(0, transposed=self._is_transposed and len(shape) == 3)
        parts = {"down_proj": whole}
        if projection == "gate_up_proj":
            rows = codes[2] if self._is_transposed else codes[1]
            gate, up = self._halves(name, whole, whole.shape(shape), rows, is_scale=suffix in _SCALES)
            parts = {"gate_proj": gate, "up_proj": up}
        for expert in range(codes[0]):
            for part, view in parts.items():
                yield part, view._replace(expert=expert)

    def _codes(self, projection: str) -> Shape:
        """The shape of the weights or their codes. It is empty if they are not a stack."""
        shapes = (self._shapes.get((projection, suffix), ()) for suffix in _CODES)
        return next((shape for shape in shapes if len(shape) in (3, 4)), ())

    def _halves(
        self, name: str, whole: ExpertView, shape: Shape, rows: int, is_scale: bool
    ) -> tuple[ExpertView, ExpertView]:
        """The gate's and the up projection's parts of a tensor of `shape`, which serves `rows` rows of weights."""
        if not shape or shape[0] == 1:
            return whole, whole
        count = shape[0]
        if self._is_interleaved and count == rows:
            return whole._replace(rows=range(0, count, 2)), whole._replace(rows=range(1, count, 2))
        has_whole_blocks = count > 0 and rows % count == 0 and (rows // count).bit_count() == 1
        has_a_scalar_each = shape == (2,)
        if self._is_interleaved or not (has_whole_blocks or has_a_scalar_each) or (count % 2 and not is_scale):
            raise ConfigError(f"{name} has blocks that span a gate and an up projection, which is not supported")
        repeat = 2 if count % 2 else 1
        half = count * repeat // 2
        repeated = whole._replace(repeat=repeat)
        return repeated._replace(rows=range(half)), repeated._replace(rows=range(half, 2 * half))


def _is_transposed(gate_up: Shape, down: Shape) -> bool:
    """Whether the stacks are [experts, hidden, 2 * width] and [experts, width, hidden].

    One square stack cannot tell, and transformers then takes it as it is. But the two together always can.
    """
    if len(gate_up) != 3 or len(down) != 3:
        return False
    (_, hidden, both_widths), (_, width, down_hidden) = gate_up, down
    return both_widths == 2 * width and hidden == down_hidden
