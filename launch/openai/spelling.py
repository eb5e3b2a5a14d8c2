"""Single tokens as bytes and as text, for logprobs. A token may hold only part of a character."""

import re
from functools import lru_cache

from enfilade.runtime.checkpoint.tokenizer import Tokenizer

_VISIBLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
# A byte-level vocabulary writes a visible byte as itself, and the others, in order, from U+0100 on.
_BYTE_OF = {chr(byte): byte for byte in _VISIBLE} | {
    chr(256 + place): byte for place, byte in enumerate(sorted(set(range(256)) - set(_VISIBLE)))
}
_FALLBACK = re.compile(r"<0x([0-9A-F]{2})>")


class Spelling:
    """With `as_ids`, or with no tokenizer, a token's text is `token_id:N`."""

    def __init__(self, tokenizer: Tokenizer | None, as_ids: bool = False) -> None:
        self._tokenizer, self._as_ids = tokenizer, as_ids or tokenizer is None
        self.special_ids = tokenizer.special_ids if tokenizer else frozenset()

    def raw(self, token: int) -> bytes:
        return _table(self._tokenizer)[token] if self._tokenizer else b""

    def text(self, token: int) -> str:
        """Part of a character is spelled as OpenAI does, `bytes:\\xe2\\x80`, so that no two such tokens look alike."""
        if self._as_ids:
            return f"token_id:{token}"
        try:
            return self.raw(token).decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in self.raw(token))


class _Table(dict[int, bytes]):
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._lead = tokenizer.encode("a", add_special_tokens=False)  # A first token may lose its space.
        self._lead_length = len(tokenizer.decode(self._lead))

    def __missing__(self, token: int) -> bytes:
        text = self._tokenizer.decode([*self._lead, token])
        self[token] = text[self._lead_length :].encode()
        if "\ufffd" in text:
            name = self._tokenizer.hf.convert_ids_to_tokens(token)
            if found := _FALLBACK.fullmatch(name):
                self[token] = bytes.fromhex(found[1])
            elif set(name) <= _BYTE_OF.keys():
                self[token] = bytes(map(_BYTE_OF.__getitem__, name))
        return self[token]


_table = lru_cache(maxsize=4)(_Table)
