"""The bytes that each token stands for. A token may hold only part of a character."""

import re
from collections.abc import Callable

_VISIBLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
# A byte-level vocabulary writes a visible byte as itself, and the others, in order, from U+0100 on.
_BYTE_OF = {chr(byte): byte for byte in _VISIBLE} | {
    chr(256 + place): byte for place, byte in enumerate(sorted(set(range(256)) - set(_VISIBLE)))
}
_FALLBACK = re.compile(r"<0x([0-9A-F]{2})>")


class TokenBytes(dict[int, bytes]):
    """Filled as tokens are met. Each is decoded after `lead`, since the first token of a text may lose its space."""

    def __init__(self, decode: Callable[[list[int]], str], name_of: Callable[[int], str], lead: list[int]) -> None:
        self._decode = decode
        self._name_of = name_of
        self._lead = lead
        self._lead_length = len(decode(lead))

    def __missing__(self, token: int) -> bytes:
        text = self._decode([*self._lead, token])
        found = text[self._lead_length :].encode()
        if "\ufffd" in text:
            name = self._name_of(token)
            if byte := _FALLBACK.fullmatch(name):
                found = bytes.fromhex(byte[1])
            elif set(name) <= _BYTE_OF.keys():
                found = bytes(map(_BYTE_OF.__getitem__, name))
        self[token] = found
        return found
