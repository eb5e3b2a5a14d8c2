"""Text to ids and back. This is the only module of the runtime that imports transformers, and no rank imports it."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from enfilade.parallel.errors import first_line
from enfilade.runtime.chat.conversation import Conversation
from enfilade.runtime.chat.deepseek.texts import ENCODER_FILE
from enfilade.runtime.chat.formats import ChatFormat
from enfilade.runtime.chat.parser import ReplyParser
from enfilade.runtime.chat.reply import Reply
from enfilade.runtime.chat.settings import ChatSettings
from enfilade.runtime.chat.token_bytes import TokenBytes
from enfilade.runtime.chat.token_limit import TokenLimit
from enfilade.runtime.chat.tools import Tools
from enfilade.runtime.chat.turn import Turn
from enfilade.runtime.checks import Checks
from enfilade.runtime.config.engine import EngineConfig, ModelInfo
from enfilade.runtime.errors import ConfigError, InvalidRequest
from enfilade.runtime.loader.folder import hash_file, read_json
from enfilade.runtime.loader.hub import locate

_VOCABULARIES = "tokenizer.json", "tokenizer.model", "vocab.json", "tekken.json"
_FILES = (
    "tokenizer.json",
    "tokenizer.model",
    "tekken.json",
    "tokenizer_config.json",
    "vocab.json",
    "merges.txt",
    "added_tokens.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/*.jinja",
)
_check = Checks(InvalidRequest)


class Tokenizer:
    def __init__(self, folder: Path, model: ModelInfo | None = None) -> None:
        """`model` decides the chat format. Without it, that is the template in `folder`."""
        self.folder = folder
        try:
            self.hf: Any = _load(folder)
            self.hf.chat_template = self.hf.chat_template or _processors_template(folder)
        except Exception as error:
            cause = f"{type(error).__name__}: {first_line(error)}"
            raise ConfigError(f"cannot load the tokenizer in {folder}: {cause}") from error
        self.hf.clean_up_tokenization_spaces = False
        self._decoder = getattr(self.hf, "backend_tokenizer", self.hf)  # Several times quicker than the wrapper.
        added = {token for token, added in self.hf.added_tokens_decoder.items() if added.special}
        self._chat = ChatFormat(self.hf, folder, model)
        self.reasoning_tags = self._chat.reasoning_tags
        special = frozenset(added | set(self.hf.all_special_ids))
        self.unparsed_ids = special - set(self._chat.markers.values())
        """The tokens that `skip_special_tokens` leaves out when `keep_markers` is set."""
        self.special_ids = self.unparsed_ids if self.has_built_in_format else special
        """The tokens that it leaves out otherwise. DeepSeek-V4's markers always stay, for `parse_chat`."""
        self.token_bytes = TokenBytes(self.decode, self.hf.convert_ids_to_tokens, self.encode("a", False))

    def encode(self, text: str, add_special_tokens: bool = True, *, limit: TokenLimit | None = None) -> list[int]:
        """With a `limit`, a text that is far too long is refused or shortened before it is tokenised."""
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise InvalidRequest(f"the prompt is not valid Unicode at character {error.start}") from None
        if limit is not None:
            text = limit.apply(text, lambda part: len(self.encode(part, add_special_tokens=False)))
        return self.hf.encode(text, add_special_tokens=add_special_tokens, verbose=False)

    def decode(self, ids: Sequence[int], skip_special_tokens: bool = False) -> str:
        shown = [token for token in ids if not (skip_special_tokens and int(token) in self.special_ids)]
        return self._decoder.decode(shown, skip_special_tokens=False)

    @property
    def has_chat_format(self) -> bool:
        return self.has_built_in_format or bool(self.hf.chat_template)

    @property
    def has_built_in_format(self) -> bool:
        """Whether the model is DeepSeek-V4, which has no template."""
        return self._chat.texts is not None

    def open_chat(
        self,
        messages: Sequence[Mapping[str, Any]],
        *,
        tools: Sequence[Mapping[str, Any]] | None = None,
        tool_choice: str | Mapping[str, Any] | None = None,
        parallel_tool_calls: bool = True,
        thinking: bool | None = None,
        reasoning_effort: str | None = None,
        response_format: Mapping[str, Any] | None = None,
        template_kwargs: Mapping[str, Any] | None = None,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        settings: ChatSettings | None = None,
        limit: TokenLimit | None = None,
    ) -> Turn:
        """The assistant's turn in a conversation, for any model. The arguments mean what they do in OpenAI's API.

        `response_format` is only shown, to a model that has a place for it. `Turn.constraint` enforces one.
        `limit` means what it does in `encode`.
        """
        conversation = Conversation(
            messages,
            Tools.read(tools, tool_choice, parallel_tool_calls),
            thinking,
            reasoning_effort,
            response_format,
            {} if template_kwargs is None else template_kwargs,
            add_generation_prompt,
            continue_final_message,
        )
        return self._open(conversation, settings, limit)

    def encode_chat(
        self,
        messages: Sequence[Mapping[str, Any]],
        *,
        tools: Sequence[Mapping[str, Any]] | None = None,
        response_format: Mapping[str, Any] | None = None,
        thinking: bool | None = None,
        keep_reasoning: bool = False,
        reasoning_effort: str | None = None,
    ) -> list[int]:
        """The ids of a conversation in the model's chat format, ready for the assistant's turn.

        Unlike `open_chat`, it hands the format the messages as they are given. `thinking` is off by default for
        DeepSeek-V4, and otherwise left to the model's template.
        """
        has_response_format = response_format not in (None, {}, {"type": "text"})
        if not self.has_built_in_format and (keep_reasoning or has_response_format):
            name = "keep_reasoning" if keep_reasoning else "response_format"
            raise InvalidRequest(f"{name} is only for DeepSeek-V4; a chat template has no place for it")
        conversation = Conversation(
            messages,
            Tools.read(tools, choice=None, parallel=None),
            thinking,
            reasoning_effort,
            response_format,
            template_kwargs={"drop_thinking": False} if _check.switch("keep_reasoning", keep_reasoning) else {},
            verbatim=True,
        )
        return self._open(conversation).ids

    def chat_parser(self, *, thinking: bool | None = None) -> ReplyParser:
        """A parser for one answer's text as it streams. `thinking` is what `encode_chat` was given."""
        return self._chat.parser_without_prompt(thinking is not None and _check.switch("thinking", thinking))

    def parse_chat(self, text: str, *, thinking: bool | None = None) -> Reply:
        """The reasoning, content and tool calls of a whole answer. `thinking` is what `encode_chat` was given."""
        if not isinstance(text, str):
            _check.refuse("the answer", "a string", text)
        return self.chat_parser(thinking=thinking).feed(text, last=True)

    def _open(
        self, conversation: Conversation, settings: ChatSettings | None = None, limit: TokenLimit | None = None
    ) -> Turn:
        encode = partial(self.encode, add_special_tokens=False)
        return self._chat.open(conversation, settings or ChatSettings(), encode, limit)


def _load(folder: Path) -> Any:
    from transformers import AutoTokenizer, PreTrainedTokenizerFast

    if [file for file in _VOCABULARIES if (folder / file).exists()] == ["tekken.json"]:
        # transformers converts Mistral's own file, but does not take from it which tokens begin and end a text.
        ends = {"bos_token": "<s>", "eos_token": "</s>", "add_bos_token": True}
        return PreTrainedTokenizerFast.from_pretrained(folder, local_files_only=True, **ends)
    # Where mistral-common is installed, as it is beside vLLM, transformers would otherwise return a wrapper of it.
    loaded = AutoTokenizer.from_pretrained(folder, local_files_only=True, trust_remote_code=False, mistral_format=False)
    if not _is_byte_level(loaded) and (path := folder / "tokenizer.json").exists():
        stored_decoder = read_json(path).get("decoder") or {}
        # transformers 5.17 rebuilds all that is labelled LlamaTokenizerFast as SentencePiece, and loses the spaces.
        if stored_decoder.get("type") == "ByteLevel":
            return PreTrainedTokenizerFast.from_pretrained(folder, local_files_only=True)
    return loaded


def _processors_template(folder: Path) -> Any:
    """A multimodal checkpoint, such as Mistral Small 3.1, may keep its template for its processor alone."""
    path = folder / "chat_template.json"
    return read_json(path).get("chat_template") if path.exists() else None


def _is_byte_level(hf: Any) -> bool:
    decoder = getattr(getattr(hf, "backend_tokenizer", None), "decoder", None)
    return type(decoder).__name__ == "ByteLevel"


def with_tokenizer_eos(config: EngineConfig, tokenizer: Tokenizer | None) -> EngineConfig:
    """Add the tokenizer's EOS to the model's. A fine-tune may name the end of a turn in its tokenizer alone."""
    model = config.model
    eos = tokenizer.hf.eos_token_id if tokenizer else None
    if eos is None or eos >= model.vocab_size or eos in model.eos_token_ids:
        return config
    return replace(config, model=replace(model, eos_token_ids=(*model.eos_token_ids, eos)))


def tokenizer_folder(config: EngineConfig) -> Path:
    name = config.options.tokenizer
    return locate(name, markers=["tokenizer_config.json"]) if name else config.model.folder


def tokenizer_digests(folder: Path, model_folder: Path) -> dict[str, str]:
    """By their names, of the files that decide how text and chats become ids."""
    paths = [path for pattern in _FILES for path in sorted(folder.glob(pattern))]
    encoders = [path for path in (model_folder / ENCODER_FILE, folder / ENCODER_FILE) if path.is_file()]
    return {path.name: hash_file(path) for path in paths + encoders[:1]}


def has_tokenizer(folder: Path) -> bool:
    return any((folder / file).exists() for file in _VOCABULARIES)


def load_tokenizer(config: EngineConfig) -> Tokenizer | None:
    """The model's tokenizer, or None if its folder has none."""
    folder = tokenizer_folder(config)
    if config.options.tokenizer or has_tokenizer(folder):
        return Tokenizer(folder, config.model)
    return None
