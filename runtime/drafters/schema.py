"""The parts of config.json that block drafters and EAGLE-3 have in common."""

from collections.abc import Mapping
from typing import Any

from enfilade.runtime.checks import Checks
from enfilade.runtime.config.model import DecoderConfig
from enfilade.runtime.errors import ConfigError

_check = Checks(ConfigError)


class BackboneConfig(DecoderConfig):
    """The drafter's own transformer."""

    largest_head = 256

    def check_masks(self) -> None:
        """Each kind of drafter reads and checks its windows, and whether it is causal."""


def read_backbone(body: Mapping[str, Any]) -> BackboneConfig:
    try:
        backbone = BackboneConfig.read(body)
        _ = backbone.rope  # Reading it checks it.
    except ConfigError as error:
        raise ConfigError(f"the drafter's {error}") from None
    return backbone


def require_same(name: str, own: Any, targets: int) -> None:
    if own != targets:
        raise ConfigError(f"the drafter is for another target: its {name} is {own}, and the target's is {targets}")


def as_object(name: str, value: Any) -> Mapping[str, Any]:
    if not isinstance(value, Mapping):
        _check.refuse(f"the drafter's {name}", "an object", value)
    return value


def read_windows(body: Mapping[str, Any], layers: int) -> tuple[int, ...]:
    """For each layer. Zero is full attention."""
    enabled = body.get("use_sliding_window", body.get("model_type") == "llama")
    kinds = body.get("layer_types")
    if kinds is None:
        full = _check.integer("the drafter's max_window_layers", body.get("max_window_layers", 28), 0)
        slides = enabled and body.get("sliding_window")
        kinds = ["sliding_attention" if slides and i >= full else "full_attention" for i in range(layers)]
    if not isinstance(kinds, list) or len(kinds) != layers:
        _check.refuse("the drafter's layer_types", f"a list of {layers}", kinds)
    for kind in kinds:
        _check.choice("each of the drafter's layer_types", kind, ("full_attention", "sliding_attention"))
    if "sliding_attention" not in kinds:
        return (0,) * layers
    if not enabled:
        raise ConfigError("the drafter has sliding_attention layers, but its use_sliding_window is not true")
    window = _check.integer("the drafter's sliding_window", body.get("sliding_window"), 1)
    return tuple(window if kind == "sliding_attention" else 0 for kind in kinds)


def read_taps(places: Mapping[str, tuple[Any, int]], target_layers: int) -> tuple[int, ...]:
    """The layers whose outputs are read, or none if no key names any.

    `places` has each key's value, and how much higher than the layer's own number that key counts.
    """

    def read(name: str, ids: Any, shift: int) -> tuple[int, ...]:
        if not isinstance(ids, list) or not 0 < len(ids) <= 64:
            _check.refuse(f"the drafter's {name}", "a list of 1 to 64 layers", ids)
        # Not the last layer: trainers disagree on whether its features have had the final norm.
        label = f"each of the drafter's {name}, for a target of {target_layers} layers,"
        return tuple(_check.integer(label, layer, shift - 1, target_layers - 2 + shift) - shift for layer in ids)

    found = {name: read(name, ids, shift) for name, (ids, shift) in places.items() if ids is not None}
    if len(set(found.values())) > 1:
        raise ConfigError(f"the drafter's {' and '.join(found)} name different layers")
    return next(iter(found.values()), ())
