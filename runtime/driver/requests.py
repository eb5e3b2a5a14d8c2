"""A request, and its checks against the engine that will serve it."""

import uuid
from collections.abc import Sequence, Sized
from copy import copy
from dataclasses import dataclass, field
from typing import Any

from enfilade.runtime.chat.token_limit import TokenLimit
from enfilade.runtime.chat.tokenizer import Tokenizer
from enfilade.runtime.checks import Checks, longest_id_list, longest_text
from enfilade.runtime.config.engine import EngineConfig
from enfilade.runtime.driver.seqs import Seq
from enfilade.runtime.errors import InvalidRequest
from enfilade.runtime.sampling.params import SamplingParams
from enfilade.runtime.sampling.thinking_budget import ThinkingBudget
from enfilade.runtime.sampling.token_masks import full_mask, mask_of
from enfilade.runtime.steps import RowParams

MAX_ID_LENGTH = 1024
MAX_LOGPROB_VALUES = 2**25
"""Over a whole request: its answers, their positions, and the top tokens of each."""
_check = Checks(InvalidRequest)


@dataclass(frozen=True)
class Request:
    prompt: str | Sequence[int]
    params: SamplingParams = field(default_factory=SamplingParams)
    request_id: str = field(default_factory=lambda: uuid.uuid4().hex)
    speculate: bool = True
    """False runs this request without drafts."""
    script: Sequence[int] = ()
    """A continuation of the prompt, which the `script` drafter proposes."""
    forced: bool = False
    """Emit the script, whatever the model would pick. With `logprobs`, this scores it in decode steps."""
    single_token: bool = False
    """Verify drafts, but reject them all."""
    caller: str = ""
    """A server names each API key. Callers share neither cached prefixes nor request ids."""
    priority: int = 0
    """Lower goes first, among one caller's requests, and needs the `scheduling_policy` "priority"."""
    data_parallel_rank: int | None = None
    """The replica to run on, as long as it serves. None leaves the choice to the router."""


def check_types(request: Request) -> None:
    if not isinstance(request.params, SamplingParams):
        _check.refuse("params", "SamplingParams", request.params)
    if not isinstance(request.request_id, str) or not 0 < len(request.request_id) <= MAX_ID_LENGTH:
        _check.refuse("request_id", f"a string of 1 to {MAX_ID_LENGTH} characters", request.request_id)


def make_seqs(request: Request, config: EngineConfig, max_model_len: int, tokenizer: Tokenizer | None) -> list[Seq]:
    """A sequence for each of the request's answers, or an `InvalidRequest`. They have no seed and no salt yet."""
    params, vocab_size = request.params, config.model.vocab_size
    if params.stop and tokenizer is None:
        raise InvalidRequest("stop strings need a tokenizer, and the model has none")
    masked = params.structured_outputs is not None
    if masked and request.forced:
        raise InvalidRequest("a forced script cannot have structured_outputs")
    priority = _check.integer("priority", request.priority, -(2**63), 2**63 - 1)
    if priority and config.options.scheduling_policy != "priority":
        raise InvalidRequest("priority must be 0, unless the engine is started with --scheduling-policy priority")
    if request.data_parallel_rank is not None:
        _check.integer("data_parallel_rank", request.data_parallel_rank, 0, config.options.data_parallel_size - 1)
    prompt = _prompt_ids(request, max_model_len, vocab_size, tokenizer)
    room = _room(params, len(prompt), config, max_model_len)
    if params.min_tokens > room == config.model.max_new_tokens:
        raise InvalidRequest(f"min_tokens is {params.min_tokens}, but this engine's max_new_tokens is {room}")
    if params.min_tokens > room:
        raise InvalidRequest(f"min_tokens is {params.min_tokens}, but the context has room for {room} more tokens")
    logprobs, prompt_logprobs = (_num_top_logprobs(name, params, config) for name in ("logprobs", "prompt_logprobs"))
    check_logprob_count(params, [len(prompt)], config, max_model_len)

    stop_ids = _check.ids("stop_token_ids", params.stop_token_ids, vocab_size)
    if not params.ignore_eos:
        stop_ids += config.model.eos_token_ids
    budget = _thinking_budget(params, prompt, vocab_size, tokenizer)
    allowed = full_mask(vocab_size) if budget and not masked else b""
    if params.allowed_token_ids:
        allowed = mask_of(_check.ids("allowed_token_ids", params.allowed_token_ids, vocab_size), vocab_size)
    bias = params.logit_bias or {}
    row = RowParams(
        prompt_length=len(prompt),
        limit=len(prompt) + room,
        # With a grammar, its masks enforce `min_tokens`, as far as the grammar allows.
        min_length=len(prompt) + (0 if masked else params.min_tokens),
        temperature=params.temperature if params.temperature >= 1e-5 else 0.0,
        top_k=max(params.top_k, 0),
        top_p=params.top_p,
        min_p=params.min_p,
        repetition_penalty=params.repetition_penalty,
        frequency_penalty=params.frequency_penalty,
        presence_penalty=params.presence_penalty,
        stop_ids=stop_ids,
        bias_ids=_check.ids("logit_bias", list(bias), vocab_size),
        bias_values=list(bias.values()),
        speculate=bool(request.speculate),
        forced=bool(request.forced),
        single=bool(request.single_token) or config.options.force_single_token_verify,
        masked=masked,
        restricted=bool(allowed),
    )
    script = _check.ids("script", request.script, vocab_size)[:room]
    page_keys: list[bytes] = []  # Like the prompt, they are shared until an answer starts.
    shared: dict[str, Any] = {
        "caller": request.caller,
        "priority": priority,
        "allowed": allowed,
        "page_keys": page_keys,
    }
    return [Seq(prompt, row, script, logprobs, prompt_logprobs, budget=copy(budget), **shared) for _ in range(params.n)]


def check_logprob_count(
    params: SamplingParams, prompt_lengths: Sequence[int], config: EngineConfig, max_model_len: int
) -> None:
    """Refuse a request whose prompts together may produce more than `MAX_LOGPROB_VALUES`."""
    positions = {
        "logprobs": sum(_room(params, length, config, max_model_len) for length in prompt_lengths),
        "prompt_logprobs": sum(prompt_lengths),
    }
    tops = {name: top for name in positions if (top := _num_top_logprobs(name, params, config)) is not None}
    values_per_answer = sum(max(top, 1) * positions[name] for name, top in tops.items())
    if params.n * values_per_answer > MAX_LOGPROB_VALUES:
        raise InvalidRequest(f"the request may produce more than {MAX_LOGPROB_VALUES} logprobs; ask for fewer")


def check_prompt_size(prompt: Sized, max_model_len: int) -> None:
    """Refuse a huge prompt cheaply, before a text is tokenised or ids are copied."""
    longest = longest_text(max_model_len) if isinstance(prompt, str) else longest_id_list(max_model_len)
    if len(prompt) > longest:
        raise InvalidRequest(f"the prompt's length is {len(prompt)}, and no more than {longest} is ever read")


def _room(params: SamplingParams, prompt_length: int, config: EngineConfig, max_model_len: int) -> int:
    """The most tokens that an answer can have."""
    limits = params.max_tokens, config.model.max_new_tokens, max_model_len - prompt_length
    return min(limit for limit in limits if limit is not None)


def _thinking_budget(
    params: SamplingParams, prompt: list[int], vocab_size: int, tokenizer: Tokenizer | None
) -> ThinkingBudget | None:
    if params.thinking_token_budget is None:
        return None
    if tokenizer is None or not hasattr(tokenizer.hf, "backend_tokenizer"):  # Others fail on an id with no text.
        raise InvalidRequest("thinking_token_budget needs a tokenizer with a tokenizer.json, and the model has none")
    tags = params.reasoning_tags or tokenizer.reasoning_tags
    closing_ids = tokenizer.encode(tags.end, add_special_tokens=False)
    if max(closing_ids) >= vocab_size:
        raise InvalidRequest(f"thinking_token_budget needs {tags.end}, which is beyond the model's vocabulary")
    if params.min_tokens and not set(closing_ids).isdisjoint(params.stop_token_ids or ()):
        raise InvalidRequest(f"thinking_token_budget may force {tags.end}, which min_tokens forbids as a stop id")
    budget = ThinkingBudget(params.thinking_token_budget, tags, closing_ids, tokenizer.token_bytes, vocab_size)
    budget.read_prompt(prompt, params.starts_in_reasoning)
    return budget


def _prompt_ids(request: Request, max_model_len: int, vocab_size: int, tokenizer: Tokenizer | None) -> list[int]:
    prompt, params = request.prompt, request.params
    if isinstance(prompt, str | list | tuple | range):
        check_prompt_size(prompt, max_model_len)
    if isinstance(prompt, str):
        if tokenizer is None:
            raise InvalidRequest("the model has no tokenizer, so a prompt must be a list of token ids")
        prompt = tokenizer.encode(prompt, limit=TokenLimit(max_model_len, params))
    ids = params.truncate(_check.ids("the prompt", prompt, vocab_size), max_model_len - 1)
    if not ids:
        raise InvalidRequest("the prompt is empty")
    if len(ids) >= max_model_len:
        raise InvalidRequest(f"the prompt has {len(ids)} tokens, which leaves no room in a context of {max_model_len}")
    return ids


def _num_top_logprobs(name: str, params: SamplingParams, config: EngineConfig) -> int | None:
    asked = getattr(params, name)
    allowed = config.options.max_logprobs
    vocab_size = config.model.vocab_size
    if asked is None:
        return None
    count = vocab_size if asked == -1 else min(asked, vocab_size)
    if count > allowed >= 0:
        raise InvalidRequest(f"{name} is {asked}, and this engine's max_logprobs is {allowed}")
    return count
