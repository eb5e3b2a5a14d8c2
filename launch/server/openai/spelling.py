"""Single tokens as bytes and as text, for logprobs. A token may hold only part of a character."""

from enfilade.runtime.chat.tokenizer import Tokenizer


class Spelling:
    """With `as_ids`, or with no tokenizer, a token's text is `token_id:N`."""

    def __init__(self, tokenizer: Tokenizer | None, as_ids: bool = False) -> None:
        self._tokenizer = tokenizer
        self._as_ids = as_ids or tokenizer is None
        self.special_ids = tokenizer.special_ids if tokenizer else frozenset()

    def raw(self, token: int) -> bytes:
        return self._tokenizer.token_bytes[token] if self._tokenizer else b""

    def text(self, token: int) -> str:
        """Part of a character is spelled as OpenAI does, `bytes:\\xe2\\x80`, so that no two such tokens look alike."""
        if self._as_ids:
            return f"token_id:{token}"
        try:
            return self.raw(token).decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in self.raw(token))
