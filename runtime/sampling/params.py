"""How a request picks its tokens and when it stops. The names and meanings are vLLM's, where it has them."""

from collections.abc import Callable, Mapping, Sequence, Sized
from dataclasses import dataclass, field, fields
from typing import Any

from enfilade.runtime.checks import Checks
from enfilade.runtime.errors import InvalidRequest
from enfilade.runtime.sampling.structured import StructuredOutputs, read_structure

MAX_CHOICES = 256
MAX_STOPS = 64
MAX_STOP_LENGTH = 1024
MAX_STOP_IDS = 1024
MAX_SALT_LENGTH = 1024
_check = Checks(InvalidRequest)


@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    n: int = 1
    """Answers to one prompt. With a seed, answer i uses `seed + i`."""
    temperature: float = 1.0
    """Below 1e-5 is greedy."""
    top_p: float = 1.0
    top_k: int = 0
    """0 and -1 are off."""
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    """On tokens of the prompt and the answer."""
    frequency_penalty: float = 0.0
    """On tokens of the answer, like `presence_penalty`."""
    presence_penalty: float = 0.0
    logit_bias: Mapping[int, float] | None = None
    seed: int | None = None
    """-1 is none."""
    max_tokens: int | None = 16
    """None runs until the context is full."""
    min_tokens: int = 0
    stop: str | Sequence[str] | None = ()
    stop_token_ids: Sequence[int] | None = ()
    ignore_eos: bool = False
    logprobs: int | None = None
    """Report each token's logprob, and this many top ones; -1 is all. They are the model's, before any processing."""
    prompt_logprobs: int | None = None
    truncate_prompt_tokens: int | None = None
    """Keep only this many of the prompt's tokens; -1 is as many as fit."""
    truncation_side: str = "left"
    """The end of the prompt that is cut off."""
    cache_salt: str | None = None
    """Requests share cached prefixes only if their salts are equal."""
    detokenize: bool = True
    """False leaves the text empty, which saves the driver's time."""
    skip_special_tokens: bool = True
    keep_markers: bool = False
    """Never skip the tokens that mark reasoning and tool calls. `Turn.params` sets it for its parser."""
    include_stop_str_in_output: bool = False
    structured_outputs: StructuredOutputs | Mapping[str, Any] | None = None
    """The form that the answer must take. A mapping becomes a `StructuredOutputs`."""
    reply_parser: Callable[[], Any] | None = field(default=None, repr=False, compare=False)
    """Makes a parser of the answer, so that stop strings apply to its content alone. `Turn.params` sets it."""

    @classmethod
    def from_mapping(cls, values: Mapping[str, Any]) -> "SamplingParams":
        """Like the constructor, with a clear error for an unknown field."""
        _check.known("sampling field", values, [each.name for each in fields(cls)])
        return cls(**values)

    def __post_init__(self) -> None:
        checked: dict[str, Any] = {
            "n": _check.integer("n", self.n, 1, MAX_CHOICES),
            "temperature": _check.real("temperature", self.temperature, 0, 1e6),
            "top_p": _check.real("top_p", self.top_p, 0, 1, above=True),
            "top_k": _check.integer("top_k", self.top_k, -1),
            "min_p": _check.real("min_p", self.min_p, 0, 1),
            "repetition_penalty": _check.real("repetition_penalty", self.repetition_penalty, 1e-6, 1e6),
            "frequency_penalty": _check.real("frequency_penalty", self.frequency_penalty, -2, 2),
            "presence_penalty": _check.real("presence_penalty", self.presence_penalty, -2, 2),
            "min_tokens": _check.integer("min_tokens", self.min_tokens, 0),
            "logit_bias": _checked_bias(self.logit_bias),
            "stop": _checked_stops(self.stop),
            "stop_token_ids": _checked_stop_ids(self.stop_token_ids),
            "structured_outputs": read_structure(self.structured_outputs),
            "truncation_side": _check.choice("truncation_side", self.truncation_side, ("left", "right")),
            "cache_salt": _checked_salt(self.cache_salt),
        }
        for name, low, high in (
            ("seed", -(2**63), 2**64 - 1),
            ("max_tokens", 1, 2**63 - 1),
            ("logprobs", -1, 2**31 - 1),
            ("prompt_logprobs", -1, 2**31 - 1),
            ("truncate_prompt_tokens", -1, 2**31 - 1),
        ):
            if getattr(self, name) is not None:
                checked[name] = _check.integer(name, getattr(self, name), low, high)
        for name in ("ignore_eos", "detokenize", "skip_special_tokens", "keep_markers", "include_stop_str_in_output"):
            _check.switch(name, getattr(self, name))
        if self.reply_parser is not None and not callable(self.reply_parser):
            _check.refuse("reply_parser", "a function", self.reply_parser)
        if checked.get("seed") == -1:
            checked["seed"] = None
        for name, value in checked.items():
            object.__setattr__(self, name, value)
        if self.truncate_prompt_tokens == 0:
            _check.refuse("truncate_prompt_tokens", "positive or -1", 0)
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            raise InvalidRequest(f"min_tokens is {self.min_tokens}, more than max_tokens, {self.max_tokens}")

    def truncate(self, ids: list[int], room: int) -> list[int]:
        """A prompt as `truncate_prompt_tokens` leaves it, if `room` of its tokens fit."""
        kept = room if self.truncate_prompt_tokens == -1 else self.truncate_prompt_tokens
        if kept is None or kept < 1:
            return ids
        return ids[-kept:] if self.truncation_side == "left" else ids[:kept]


def _checked_salt(salt: Any) -> str | None:
    if salt is not None and not (isinstance(salt, str) and len(salt) <= MAX_SALT_LENGTH):
        raise InvalidRequest(f"cache_salt must be a string of at most {MAX_SALT_LENGTH} characters")  # It is a secret.
    return salt or None


def _checked_bias(bias: Any) -> dict[int, float] | None:
    if bias is None:
        return None
    if not isinstance(bias, Mapping):
        _check.refuse("logit_bias", "a mapping from token ids to numbers", bias)
    # JSON keys are strings.
    keys = [int(key) if isinstance(key, str) and key.isdecimal() and len(key) < 12 else key for key in bias]
    values = [_check.real("each value in logit_bias", value, -1e9, 1e9) for value in bias.values()]
    return dict(zip(_check.ids("logit_bias", keys), values, strict=True))


def _checked_stops(stops: Any) -> tuple[str, ...]:
    stops = () if stops is None else (stops,) if isinstance(stops, str) else stops
    if not isinstance(stops, list | tuple) or len(stops) > MAX_STOPS:
        _check.refuse("stop", f"a string or a list of at most {MAX_STOPS}", stops)
    for stop in stops:
        if not isinstance(stop, str) or not 0 < len(stop) <= MAX_STOP_LENGTH:
            _check.refuse("each stop", f"a string of 1 to {MAX_STOP_LENGTH} characters", stop)
    return tuple(stops)


def _checked_stop_ids(ids: Any) -> tuple[int, ...]:
    if isinstance(ids, Sized) and len(ids) > MAX_STOP_IDS:
        _check.refuse("stop_token_ids", f"a list of at most {MAX_STOP_IDS}", ids)
    return tuple(_check.ids("stop_token_ids", () if ids is None else ids))
