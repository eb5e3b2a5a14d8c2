"""Text to ids and back. This is the only module of the runtime that imports transformers, and no rank imports it."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from enfilade.runtime.checkpoint.folder import locate
from enfilade.runtime.config import EngineConfig
from enfilade.runtime.errors import ConfigError, InvalidRequest


class Tokenizer:
    def __init__(self, folder: Path) -> None:
        from transformers import AutoTokenizer

        self.folder = folder
        try:
            self.hf: Any = AutoTokenizer.from_pretrained(folder, local_files_only=True, trust_remote_code=False)
        except Exception as error:
            cause = str(error).strip().partition("\n")[0]
            raise ConfigError(f"cannot load the tokenizer in {folder}: {type(error).__name__}: {cause}") from error
        self.hf.clean_up_tokenization_spaces = False
        self._decoder = getattr(self.hf, "backend_tokenizer", self.hf)  # Several times quicker than the wrapper.
        added = {token for token, added in self.hf.added_tokens_decoder.items() if added.special}
        self.special_ids = frozenset(added | set(self.hf.all_special_ids))

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise InvalidRequest(f"the prompt is not valid Unicode at character {error.start}") from None
        return self.hf.encode(text, add_special_tokens=add_special_tokens, verbose=False)

    def decode(self, ids: Sequence[int], skip_special_tokens: bool = False) -> str:
        return self._decoder.decode(list(ids), skip_special_tokens=skip_special_tokens)

    def encode_chat(self, messages: Sequence[Mapping[str, Any]]) -> list[int]:
        """The ids of a conversation in the model's chat template, ready for the assistant's turn."""
        if not self.hf.chat_template:
            raise InvalidRequest("the model has no chat template")
        try:
            text = self.hf.apply_chat_template(list(messages), add_generation_prompt=True, tokenize=False)
        except Exception as error:
            raise InvalidRequest(f"the chat template refused the messages: {error}") from error
        return self.encode(text, add_special_tokens=False)


def load_tokenizer(config: EngineConfig) -> Tokenizer | None:
    """The model's tokenizer, or None if its folder has none."""
    if config.options.tokenizer:
        return Tokenizer(locate(config.options.tokenizer, markers=["tokenizer_config.json"]))
    files = ("tokenizer.json", "tokenizer.model", "vocab.json")
    return Tokenizer(config.model.folder) if any((config.model.folder / file).exists() for file in files) else None
