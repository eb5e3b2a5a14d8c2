"""The requests of a run, as an endless stream of bodies. They need no tokenizer, so they suit any server."""

import itertools
import json
import random
from collections.abc import Iterator
from typing import Any

from enfilade.runtime.errors import ConfigError

Body = dict[str, Any]
_MAX_LINE_LENGTH = 2**24
WORDS = """
the of and to in is that for it as was with be by on not he this are or his from at which but have an had they you
were their one all we can her has there been if more when will would who so no out up into do time than them some
could only other new two may first then any my now such like our over man me even most made after also did many before
must through back years where much your way well down should because each just those people how too little state good
very make world still own see men work long get here between both life being under never day same another know while
last might us great old year off come since against go came right used take three house water light city river book
""".split()  # noqa: SIM905
"""After a space, each is one token in the usual vocabularies."""


def random_bodies(seed: int, input_len: int, output_len: int, prefix_len: int, ratio: float) -> Iterator[Body]:
    """Each length is drawn evenly within `ratio` of the one given. The shared prefix comes on top."""
    generator = random.Random(f"prompts {seed}")

    def near(length: int) -> int:
        return max(1, generator.randint(round(length * (1 - ratio)), round(length * (1 + ratio))))

    prefix = generator.choices(WORDS, k=prefix_len)
    while True:
        words = prefix + generator.choices(WORDS, k=near(input_len))
        yield {"prompt": "".join(f" {word}" for word in words), "max_tokens": near(output_len)}


def read_bodies(path: str, limit: int, output_len: int, chat: bool) -> list[Body]:
    """The first `limit` requests of a JSONL file."""
    bodies: list[Body] = []
    try:
        with open(path, encoding="utf-8-sig", errors="surrogateescape") as file:
            lines = enumerate(iter(lambda: file.readline(_MAX_LINE_LENGTH + 1), ""), 1)
            for number, line in itertools.islice((pair for pair in lines if pair[1].strip()), limit):
                try:
                    bodies.append(_body(line, output_len, chat))
                except (ValueError, RecursionError) as error:
                    raise ConfigError(f"{path}, line {number}: {error}") from None
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}") from None
    if not bodies:
        raise ConfigError(f"{path} holds no requests")
    return bodies


def _body(line: str, output_len: int, chat: bool) -> Body:
    if len(line.removesuffix("\n")) > _MAX_LINE_LENGTH:
        raise ValueError(f"it is longer than {_MAX_LINE_LENGTH} characters")
    try:
        found = json.loads(line.encode().decode("utf-8-sig"))
    except UnicodeEncodeError:
        raise ValueError("it is not UTF-8") from None
    except json.JSONDecodeError as error:
        raise ValueError(f"not JSON: {error.msg.removesuffix(' at')} at column {error.colno}") from None
    found = found.get("body", found) if isinstance(found, dict) else None  # A line of an OpenAI batch has a body.
    body = {name: value for name, value in found.items() if value is not None} if isinstance(found, dict) else {}
    if ("prompt" in body) == ("messages" in body):
        raise ValueError('it must be an object with a "prompt" or with "messages"')
    if "messages" in body and not chat:
        raise ValueError('"messages" need --backend openai-chat')
    if chat and not isinstance(body.get("prompt", ""), str):
        raise ValueError('with --backend openai-chat, a "prompt" must be text')
    lengths = [body.pop(name) for name in ("max_completion_tokens", "max_tokens", "output_tokens") if name in body]
    return body | {"max_tokens": lengths[0] if lengths else output_len}
