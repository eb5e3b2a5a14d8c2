"""The requests of a run, as an endless stream of bodies. They need no tokenizer, so they suit any server."""

import random
from collections.abc import Iterator
from contextlib import closing
from itertools import islice
from typing import Any

from enfilade.launch.batch.input import InputFile
from enfilade.runtime.errors import ConfigError

Body = dict[str, Any]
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
    """The first `limit` requests of a file like `launch generate`'s. A bad line would skew a run, so it stops one."""
    bodies = []
    with closing(InputFile(path)) as file:
        for number, line in islice(file, limit):
            given = line["body"] if line.is_openai and not line.fault else line
            body = {name: value for name, value in given.items() if value is not None and name != "custom_id"}
            if fault := line.fault or _unfit(body, chat):
                raise ConfigError(f"{file.name}, line {number}: {fault}")
            bodies.append({"max_tokens": body.pop("max_completion_tokens", output_len)} | body)
    return bodies


def _unfit(body: Body, chat: bool) -> str | None:
    if "messages" in body:
        return None if chat else '"messages" need --backend openai-chat'
    if not isinstance(body.get("prompt"), str if chat else str | list):
        return f'its "prompt" must be text{"" if chat else " or token ids"}'
    return None
