"""Counts the tokens of a Harmony answer's reasoning."""

from collections.abc import Iterable, Mapping

from enfilade.runtime.chat.harmony import markers
from enfilade.runtime.chat.harmony.header import read_header


class HarmonyReasoningTokens:
    """The tokens in the text of every message that is reasoning. Headers and markers do not count."""

    def __init__(self, starts_inside: bool, token_bytes: Mapping[int, bytes]) -> None:
        self.count = 0
        self._token_bytes = token_bytes
        self._is_inside = starts_inside
        self._header: list[str] = []
        """The text since the last message ended, unless that is reasoning."""

    def add(self, token_ids: Iterable[int]) -> None:
        for token in token_ids:
            text = self._token_bytes[token].decode(errors="replace")
            if text == markers.MESSAGE:
                self._is_inside = read_header("".join(self._header), ()).kind == "reasoning"
                self._header = []
            elif text in markers.ENDS:
                self._is_inside = False
                self._header = []
            elif self._is_inside and text not in markers.TOKENS:
                self.count += 1
            else:
                self._is_inside = False
                self._header.append(text)
