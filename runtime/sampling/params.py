"""How a request picks its tokens and when it stops. The names and meanings are vLLM's, where it has them."""

import numbers
from collections.abc import Callable, Mapping, Sequence, Sized
from dataclasses import dataclass, field, fields, replace
from functools import cache
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, InstanceOf, PlainValidator, create_model

from enfilade.runtime.chat.reasoning import ReasoningTags
from enfilade.runtime.checks import Checks
from enfilade.runtime.errors import InvalidRequest
from enfilade.runtime.sampling.structured import StructuredOutputs, read_structure
from enfilade.runtime.validation import validated

MAX_CHOICES = 256
MAX_STOPS = 64
MAX_STOP_LENGTH = 1024
MAX_STOP_IDS = 1024
MAX_SALT_LENGTH = 1024
_INT32_MAX = 2**31 - 1
_BUILT_IN = frozenset([type(None), bool, int, float, str, tuple])
_check = Checks(InvalidRequest)


# The collections have validators of their own, which stop at the first fault. pydantic would report every bad item.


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
    if stops is None:
        return ()
    if isinstance(stops, str):
        stops = (stops,)
    if not isinstance(stops, list | tuple) or len(stops) > MAX_STOPS:
        _check.refuse("stop", f"a string or a list of at most {MAX_STOPS}", stops)
    for stop in stops:
        if not isinstance(stop, str) or not 0 < len(stop) <= MAX_STOP_LENGTH:
            _check.refuse("each stop", f"a string of 1 to {MAX_STOP_LENGTH} characters", stop)
    return tuple(stops)


def _checked_stop_ids(ids: Any) -> tuple[int, ...]:
    if ids is None:
        return ()
    ids = ids.tolist() if hasattr(ids, "tolist") else ids
    if isinstance(ids, Sized) and len(ids) > MAX_STOP_IDS:
        _check.refuse("stop_token_ids", f"a list of at most {MAX_STOP_IDS}", ids)
    return tuple(_check.ids("stop_token_ids", ids))


def _checked_allowed_ids(ids: Any) -> tuple[int, ...] | None:
    if ids is None:
        return None
    checked = tuple(_check.ids("allowed_token_ids", ids))
    return checked or _check.refuse("allowed_token_ids", "a list of one or more token ids", ids)


def _checked_salt(salt: Any) -> str | None:
    """A salt is a secret, so its error does not quote it."""
    if salt is not None and not (isinstance(salt, str) and len(salt) <= MAX_SALT_LENGTH):
        raise InvalidRequest(f"cache_salt must be a string of at most {MAX_SALT_LENGTH} characters")
    return salt or None


@dataclass(kw_only=True, slots=True)
class SamplingParams:
    """A value that breaks its field's limits raises `InvalidRequest`.

    vLLM's programs set fields afterwards. So `LLM` works with a `clone`, which checks them again.
    """

    n: Annotated[int, Field(ge=1, le=MAX_CHOICES)] = 1
    """Answers to one prompt. With a seed, answer i uses `seed + i`."""
    temperature: Annotated[float, Field(ge=0, le=1e6)] = 1.0
    """Below 1e-5 is greedy."""
    top_p: Annotated[float, Field(gt=0, le=1)] = 1.0
    top_k: Annotated[int, Field(ge=-1, le=_INT32_MAX)] = 0
    """0 and -1 are off."""
    min_p: Annotated[float, Field(ge=0, le=1)] = 0.0
    repetition_penalty: Annotated[float, Field(ge=1e-6, le=1e6)] = 1.0
    """On tokens of the prompt and the answer."""
    frequency_penalty: Annotated[float, Field(ge=-2, le=2)] = 0.0
    """On tokens of the answer, like `presence_penalty`."""
    presence_penalty: Annotated[float, Field(ge=-2, le=2)] = 0.0
    logit_bias: Annotated[Mapping[int, float] | None, PlainValidator(_checked_bias)] = None
    allowed_token_ids: Annotated[Sequence[int] | None, PlainValidator(_checked_allowed_ids)] = None
    """No other token is sampled."""
    seed: Annotated[int | None, Field(ge=-(2**63), le=2**64 - 1)] = None
    """-1 means no seed."""
    max_tokens: Annotated[int | None, Field(ge=1, le=2**63 - 1)] = 16
    """None runs until the context is full."""
    min_tokens: Annotated[int, Field(ge=0, le=_INT32_MAX)] = 0
    thinking_token_budget: Annotated[int | None, Field(ge=-1, le=_INT32_MAX)] = None
    """The most tokens of reasoning, after which its closing marker is forced. -1 means no budget."""
    starts_in_reasoning: bool | None = None
    """For that budget. `Turn.params` sets it, and with None the prompt's last marker decides."""
    reasoning_tags: InstanceOf[ReasoningTags] | None = field(default=None, repr=False)
    """For that budget. `Turn.params` sets them, and with None they are the model's own."""
    stop: Annotated[str | Sequence[str] | None, PlainValidator(_checked_stops)] = ()
    stop_token_ids: Annotated[Sequence[int] | None, PlainValidator(_checked_stop_ids)] = ()
    ignore_eos: bool = False
    logprobs: Annotated[int | None, Field(ge=-1, le=_INT32_MAX)] = None
    """Report each token's logprob, and this many top ones; -1 is all. `logprobs_mode` says of what kind."""
    prompt_logprobs: Annotated[int | None, Field(ge=-1, le=_INT32_MAX)] = None
    truncate_prompt_tokens: Annotated[int | None, Field(ge=-1, le=_INT32_MAX)] = None
    """Keep only this many of the prompt's tokens; -1 is as many as fit, and 0 is refused."""
    truncation_side: Literal["left", "right"] = "left"
    """The end of the prompt that is cut off."""
    cache_salt: Annotated[str | None, PlainValidator(_checked_salt)] = None
    """Requests share cached prefixes only if their salts are equal."""
    detokenize: bool = True
    """False leaves the text empty, which saves the driver's time."""
    skip_special_tokens: bool = True
    spaces_between_special_tokens: bool = True
    """vLLM's programs set it. It has no effect: the text is always what the tokenizer decodes."""
    keep_markers: bool = False
    """Never skip the tokens that mark reasoning and tool calls. `Turn.params` sets it for its parser."""
    starts_text: bool = False
    """Decode the answer as a text of its own, not as the prompt's continuation. `Turn.params` sets it."""
    include_stop_str_in_output: bool = False
    structured_outputs: Annotated[StructuredOutputs | Mapping[str, Any] | None, PlainValidator(read_structure)] = None
    """The form that the answer must take. A mapping becomes a `StructuredOutputs`."""
    reply_parser: Callable[[], Any] | None = field(default=None, repr=False, compare=False)
    """Makes a parser of the answer, so that stop strings apply to its content alone. `Turn.params` sets it."""

    @classmethod
    def from_mapping(cls, values: Mapping[str, Any]) -> "SamplingParams":
        """Like the constructor, with a clear error for an unknown field."""
        _check.known("sampling field", values, [each.name for each in fields(cls)])
        return cls(**values)

    def __post_init__(self) -> None:
        values = ((name, getattr(self, name), default) for name, default in DEFAULTS.items())
        given = {name: _plain_number(value) for name, value, default in values if value is not default}
        checked = validated(_field_validator(), given, InvalidRequest)
        for name in given:
            setattr(self, name, getattr(checked, name))
        for name in ("seed", "thinking_token_budget"):
            if getattr(self, name) == -1:
                setattr(self, name, None)
        if self.truncate_prompt_tokens == 0:
            _check.refuse("truncate_prompt_tokens", "positive or -1", 0)
        if self.allowed_token_ids and self.structured_outputs:
            raise InvalidRequest("allowed_token_ids and structured_outputs each constrain the answer: give one")
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            raise InvalidRequest(f"min_tokens is {self.min_tokens}, more than max_tokens, {self.max_tokens}")

    def clone(self) -> "SamplingParams":
        return replace(self)

    def truncate(self, ids: list[int], room: int) -> list[int]:
        """A prompt as `truncate_prompt_tokens` leaves it, if `room` of its tokens fit."""
        kept = room if self.truncate_prompt_tokens == -1 else self.truncate_prompt_tokens
        if kept is None or kept < 1:
            return ids
        return ids[-kept:] if self.truncation_side == "left" else ids[:kept]


DEFAULTS: Mapping[str, Any] = {each.name: each.default for each in fields(SamplingParams)}
"""A field that has its default needs no check, and need not be sent to an engine."""


@cache
def _field_validator() -> type[BaseModel]:
    """A model with the fields of `SamplingParams`, which stays a plain dataclass so as to raise our own errors."""
    declared: dict[str, Any] = {each.name: (each.type, each.default) for each in fields(SamplingParams)}
    return create_model("SamplingFields", __config__=ConfigDict(strict=True), **declared)


def _plain_number(value: Any) -> Any:
    """NumPy's numbers as Python's, which are all that strict validation takes. Other values stay as they are."""
    if type(value) in _BUILT_IN or not isinstance(value, numbers.Real):
        return value
    return int(value) if isinstance(value, numbers.Integral) else float(value)
