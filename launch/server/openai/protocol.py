"""The fields of each request body. `body.read_body` makes one of these classes from a body's JSON.

Null means unset, and unknown fields are ignored. The fields in `UNSUPPORTED` are refused by name.

`SkipValidation` marks the values that may be large, so that pydantic neither walks nor copies them. The code that reads
such a value checks it, and its size first.
"""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, SkipValidation

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]


class Fields(BaseModel):
    model_config = ConfigDict(strict=True, frozen=True, extra="ignore", defer_build=True)


class Body(Fields):
    model: str = ""
    """Empty means the model that is served."""


class Sampling(Fields):
    """The fields that `SamplingParams` has too, which holds their limits. An unset one takes the model's default."""

    n: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    """0 means the likeliest token, as it does at OpenAI."""
    top_k: int | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    frequency_penalty: float | None = None
    presence_penalty: float | None = None
    logit_bias: SkipValidation[dict[str, float] | None] = None
    seed: int | None = None
    max_tokens: int | None = None
    min_tokens: int | None = None
    thinking_token_budget: int | None = None
    stop: SkipValidation[str | list[str] | None] = None
    stop_token_ids: SkipValidation[list[int] | None] = None
    ignore_eos: bool | None = None
    prompt_logprobs: int | None = None
    truncate_prompt_tokens: int | None = None
    truncation_side: str | None = None
    cache_salt: SkipValidation[str | None] = None
    """It is a secret, which pydantic's error would quote."""
    skip_special_tokens: bool | None = None
    include_stop_str_in_output: bool | None = None


class Constraints(Fields):
    """The ways to constrain an answer, of which a body may set one. `StructuredOutputs` holds their limits."""

    response_format: SkipValidation[dict[str, Any] | None] = None
    structured_outputs: SkipValidation[dict[str, Any] | None] = None
    # Older vLLM's names.
    guided_json: SkipValidation[dict[str, Any] | str | None] = None
    guided_regex: str | None = None
    guided_choice: SkipValidation[list[str] | None] = None
    guided_grammar: str | None = None
    # SGLang's names.
    json_schema: SkipValidation[dict[str, Any] | str | None] = None
    regex: str | None = None
    ebnf: str | None = None


class StreamOptions(Fields):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class GenerationBody(Body, Sampling, Constraints):
    """What completions and chat share."""

    max_completion_tokens: int | None = None
    """It wins over `max_tokens`."""
    priority: Annotated[int, Field(ge=-(2**31), lt=2**31)] = 0
    request_id: SkipValidation[str | None] = None
    stream: bool = False
    stream_options: StreamOptions | None = None
    echo: bool = False
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False

    @property
    def asked_max_tokens(self) -> int | None:
        return self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens


class Thinking(Fields):
    type: Literal["enabled", "adaptive", "disabled"]


class ChatPrompt(Fields):
    """A conversation, and how to render it. `Tokenizer.open_chat` checks the messages and the tools."""

    messages: SkipValidation[list[dict[str, Any]]]
    tools: SkipValidation[list[dict[str, Any]] | None] = None
    tool_choice: SkipValidation[str | dict[str, Any] | None] = None
    parallel_tool_calls: bool = True
    documents: SkipValidation[list[Any] | None] = None
    response_format: SkipValidation[dict[str, Any] | None] = None
    """DeepSeek-V4's prompt shows it to the model."""
    chat_template_kwargs: SkipValidation[dict[str, Any] | None] = None
    thinking: bool | Thinking | None = None
    """The object is DeepSeek's form."""
    enable_thinking: bool | Thinking | None = None
    """Qwen's name for `thinking`."""
    reasoning_effort: str | None = None
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    """It wins over `add_generation_prompt`."""
    add_special_tokens: bool = False

    @property
    def wants_thinking(self) -> bool | None:
        given = self.enable_thinking if self.thinking is None else self.thinking
        return given.type != "disabled" if isinstance(given, Thinking) else given


class CompletionBody(GenerationBody):
    """`/v1/completions`."""

    prompt: SkipValidation[str | list[int] | list[str] | list[list[int]]]
    add_special_tokens: bool = True
    logprobs: int | bool | None = None
    """The number of top logprobs. True, which is how chat asks, means 1."""


class ChatBody(GenerationBody, ChatPrompt):
    """`/v1/chat/completions`."""

    logprobs: bool = False
    top_logprobs: Annotated[int, Field(ge=-1, lt=2**31)] = 0
    include_reasoning: bool = True


class TokenizeTextBody(Body):
    """`/tokenize`, unless the body has `messages`."""

    prompt: str
    add_special_tokens: bool = True
    return_token_strs: bool = False


class TokenizeChatBody(Body, ChatPrompt):
    """`/tokenize`, if the body has `messages`."""

    return_token_strs: bool = False


class DetokenizeBody(Body):
    """`/detokenize`."""

    tokens: SkipValidation[list[int]]


# OpenAI's, vLLM's and SGLang's fields that would change the answer, each with what to use instead.
UNSUPPORTED = {
    "allowed_token_ids": "logit_bias",
    "audio": "",
    "bad_words": "logit_bias",
    "best_of": "n",
    "chat_template": "a server with --chat-template",
    "custom_logit_processor": "",
    "ec_transfer_params": "",
    "function_call": "tool_choice",
    "functions": "tools",
    "guided_whitespace_pattern": "",
    "kv_transfer_params": "",
    "logits_processors": "",
    "logprob_token_ids": "top logprobs",
    "lora_path": "",
    "modalities": "",
    "moderation": "",
    "no_stop_trim": "include_stop_str_in_output",
    "prompt_embeds": "prompt",
    "repetition_detection": "repetition_penalty",
    "return_prompt_text": "return_token_ids",
    "return_weight_versions": "",
    "stop_regex": "stop",
    "structural_tag": "",
    "suffix": "",
    "use_beam_search": "",
    "vllm_xargs": "",
    "watermarking": "",
    "web_search_options": "",
}
