"""Keeps a chat format's control tokens, such as <|im_end|>, as ordinary text where a message spells them.

Before a prompt is rendered, one character of each such token in a message is replaced by a placeholder. The tokens that
the rendered prompt still has are then the format's own, and only those get their ids.
"""

import re
import secrets
import sys
from collections.abc import Callable, Collection, Iterable, Mapping
from functools import cached_property
from typing import Any

from enfilade.runtime.chat import markers
from enfilade.runtime.chat.token_limit import TokenLimit
from enfilade.runtime.errors import InvalidRequest

Encode = Callable[[str], list[int]]
_SECRET, _NAMING_SECRET = (str(secrets.randbelow(9 * 10**17) + 10**17) for _ in range(2))
"""Two random numbers. Digits pass unchanged through whatever a template does, and no text holds these by chance.

`_SECRET` starts each placeholder. A template may leak it, which is harmless: a placeholder only ever becomes text.
`_NAMING_SECRET` names real control tokens, so a user who knew it could forge them. Only the tokenizer sees it.
"""
_PLACEHOLDER = re.compile(_SECRET + r"[0-9]{7}")
_BARRED = re.compile(r"<[|\uff5c].*>")
_PUNCTUATION = re.compile(r"[^\w\s]")
_MAX_DEPTH = 128


def reveal(text: str) -> str:
    """Put back the characters that placeholders stand for."""
    for placeholder in set(_PLACEHOLDER.findall(text)):
        text = text.replace(placeholder, chr(min(int(placeholder[len(_SECRET) :]), sys.maxunicode)))
    return text


def _placeholder(character: str) -> str:
    return f"{_SECRET}{ord(character):07d}"


def _any_of(texts: Iterable[str]) -> str:
    """A regex that takes the longest match, as a tokenizer does. It branches by character: there may be thousands."""
    branches: dict[str, list[str]] = {}
    for text in texts:
        branches.setdefault(text[:1], []).append(text[1:])
    choices = [re.escape(first) + _any_of(rests) for first, rests in branches.items() if first]
    if not choices:
        return "" if branches else "(?!)"
    return f"(?:{'|'.join(choices)})" + ("?" if "" in branches else "")


class Hider:
    """Replaces the first character of each of some tokens, in all the strings of a value.

    `kept` are markers that stay as they are. A template may cut one out, and so join the texts on its two sides.
    """

    def __init__(self, tokens: Collection[str], kept: Collection[str] = ()) -> None:
        self.pattern = re.compile(_any_of(tokens))
        self._kept = re.compile(f"({_any_of(kept)})") if kept else None
        self._starts = {
            first: re.compile(f"{re.escape(first)}(?={_any_of(token[1:] for token in tokens if token[0] == first)})")
            for first in {token[0] for token in tokens}
        }
        self._ends = re.compile(_any_of({end for token in tokens for end in (token[0], token[-1])}))
        self._heads = {token[:cut] for token in tokens for cut in range(1, len(token))}
        self._tails = {token[cut:] for token in tokens for cut in range(1, len(token))}
        self._longest = max(map(len, tokens), default=0)

    def __call__(self, value: Any, levels: int = _MAX_DEPTH) -> Any:
        if isinstance(value, str):
            return self._hide(value) if self._ends.search(value) else value
        if not isinstance(value, (dict, list, tuple, Mapping)):
            return value
        if not levels:
            raise InvalidRequest(f"a message or a tool is nested more than {_MAX_DEPTH} levels deep")
        if isinstance(value, (list, tuple)):
            return [self(each, levels - 1) for each in value]
        return {self(key): self(each, levels - 1) for key, each in value.items()}

    def _hide(self, text: str) -> str:
        for first, start in self._starts.items():
            text = start.sub(_placeholder(first), text)
        pieces = self._kept.split(text) if self._kept else [text]
        pieces[::2] = map(self._hide_parts, pieces[::2])  # Between them are the kept markers.
        return "".join(pieces)

    def _hide_parts(self, text: str) -> str:
        """Hide parts of a token at either end of the text.

        Such a part could make a token together with what the format puts beside it, also after trimming spaces.
        """
        end = len(text.rstrip())
        for at in reversed(range(max(end - self._longest, 0), end)):
            if not text[at].isalnum() and text[at:end] in self._heads:
                text = text[:at] + _placeholder(text[at]) + text[at + 1 :]
                end = at
        begin = len(text) - len(text.lstrip())
        for at in range(begin, min(begin + self._longest, len(text))):
            if not text[at].isalnum() and text[begin : at + 1] in self._tails:
                return text[:at] + _placeholder(text[at]) + text[at + 1 :]
        return text


class ControlTokens:
    """A tokenizer's control tokens under one template. Other added tokens, such as a fine-tune's words, are text."""

    def __init__(self, hf: Any, template: str) -> None:
        self._hf = hf
        self.ids: dict[str, int] = {
            added.content: token
            for token, added in hf.added_tokens_decoder.items()
            if added.special or _is_markup(added.content, template)
        }
        self.hide = Hider(self.ids)
        self._counted = set(self.ids.values()) - {hf.unk_token_id}

    def encode(self, prompt: str, encode: Encode, limit: TokenLimit | None = None) -> list[int]:
        """The ids of a prompt that was rendered from hidden texts. `encode` is the tokenizer's own."""
        if limit:
            prompt = limit.apply(prompt, lambda part: len(encode(reveal(part))))
        from_format = len(self.hide.pattern.findall(prompt))
        text = reveal(prompt)
        ids = encode(text)
        in_text = len(self.hide.pattern.findall(text))
        # The ids are counted too, because the tokenizer's normaliser may make a control token of another spelling.
        in_ids = sum(map(self._counted.__contains__, ids))
        if max(in_text, in_ids) <= from_format:  # No message spells one, so the ordinary ids are right.
            return ids
        return self._encode_literally(prompt)

    def _encode_literally(self, prompt: str) -> list[int]:
        """Give the format's own control tokens their secret names, so that any others are tokenised as text."""
        tokenizer, real_ids = self._renamed
        renamed = reveal(self.hide.pattern.sub(lambda found: _secret_name(self.ids[found[0]]), prompt))
        ids = []
        for token in tokenizer.encode(renamed, add_special_tokens=False).ids:
            if token in real_ids:
                ids.append(real_ids[token])
            elif token in self._counted:  # The base vocabulary has the control token too, so spell it out.
                characters = tokenizer.id_to_token(token)
                ids += [part.id for character in characters for part in tokenizer.model.tokenize(character)]
            else:
                ids.append(token)
        return ids

    @cached_property
    def _renamed(self) -> tuple[Any, dict[Any, int]]:
        """The same tokenizer with secret names for the control tokens, and the real id of each of its added tokens."""
        from tokenizers import AddedToken, Tokenizer

        backend = getattr(self._hf, "backend_tokenizer", None)
        if backend is None:
            raise InvalidRequest("a message holds a control token, which needs a tokenizer with a tokenizer.json")
        tokenizer = Tokenizer(backend.model)
        real_ids = {}
        tokenizer.normalizer = backend.normalizer
        tokenizer.pre_tokenizer = backend.pre_tokenizer
        added = dict(self._hf.added_tokens_decoder)
        for token in self.ids.values():
            strips = {"lstrip": added[token].lstrip, "rstrip": added[token].rstrip}
            added[token] = AddedToken(_secret_name(token), normalized=False, **strips)
        tokenizer.add_tokens(list(added.values()))
        for token, each in added.items():
            real_ids[tokenizer.token_to_id(each.content)] = token
        return tokenizer, real_ids


def _secret_name(token: int) -> str:
    return f"<{_NAMING_SECRET}:{token}>"


def _is_markup(token: str, template: str) -> bool:
    """Qwen and DeepSeek do not call all of their control tokens special."""
    in_template = len(token) > 2 and _PUNCTUATION.search(token) and token in template
    return bool(in_template or token in markers.CONTROL_TOKENS or _BARRED.fullmatch(token))
