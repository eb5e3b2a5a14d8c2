"""The requests. Each is built when it is wanted, since some are large."""

import json
import random
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from enfilade.launch.server.limits import MAX_CONTAINERS, MAX_MESSAGES, MAX_NESTING, MAX_REQUEST_BYTES, MAX_STRINGS
from enfilade.launch.server.openai.routes import CHAT, COMPLETIONS
from enfilade.runtime.checks import longest_id_list, longest_text
from enfilade.runtime.sampling.params import MAX_CHOICES, MAX_STOP_LENGTH, MAX_STOPS
from enfilade.runtime.sampling.structured import MAX_SIZE

_WORDS = "an enfilade is a row of rooms whose doors line up, so that one can look through them all."


class Case(NamedTuple):
    url: str
    data: bytes


def completion(prompt: Any = "a", **fields: Any) -> Case:
    return Case(COMPLETIONS, _encode({"prompt": prompt, "max_tokens": 1} | fields))


def chat(messages: list[dict[str, Any]], **fields: Any) -> Case:
    return Case(CHAT, _encode({"messages": messages, "max_tokens": 1} | fields))


def past_limits(context: int) -> Iterator[tuple[str, Case]]:
    """Each must be refused."""
    most_ids, most_text = longest_id_list(context), longest_text(context)
    yield "Body size", completion("a" * MAX_REQUEST_BYTES)
    yield "Nesting", completion(junk=json.loads("[" * MAX_NESTING + "]" * MAX_NESTING))
    yield "Objects and arrays", completion(junk=[[]] * 16 * MAX_CONTAINERS)
    yield "Strings", completion(junk=["a"] * 7 * MAX_STRINGS)
    yield "Values", completion([[1] * (most_ids // 2)] * 9)
    yield "Ids: 5 million", completion([1] * 5_000_000)
    yield "Ids: the most that are read", completion([300] * (most_ids - 1))
    yield "Text: past what is read", completion(_text(most_text + 1))
    yield "Text: the most that is read", completion(_text(most_text - 1))
    yield "The same in a chat", chat([_user(_text(most_text - 100))])
    yield "The same in emoji", completion("\U0001f6aa" * (most_text // 4))
    yield "Messages", chat([_user("a")] * 6 * MAX_MESSAGES)
    yield "n", completion(n=MAX_CHOICES + 1)
    yield "Answers", completion([[1]] * 4096, n=MAX_CHOICES)
    yield "Stop strings", completion(stop=["a"] * (min(MAX_STRINGS, most_ids) - 100))
    yield "A stop string's length", completion(stop="a" * (MAX_REQUEST_BYTES - 100))
    yield "Stop ids", completion(stop_token_ids=[1] * (most_ids - 1))
    yield "Logprobs, over 200 prompts", completion([[1]] * 200, n=12, logprobs=20, max_tokens=context - 1)
    yield "Schema size", completion(structured_outputs={"json": {"enum": ["a" * 50] * MAX_SIZE}})
    yield "A forced tool's grammar", _forced_tool(context // 100)
    yield "Tools that pass the context", _forced_tool(context // 43)


def below_limits(context: int) -> dict[str, tuple[int, Callable[[int], Case]]]:
    """Each with the larger of its two sizes. The smaller is a tenth of that."""
    turns = [_user("a"), {"role": "assistant", "content": "b"}]
    return {
        "Ids": (context - 2, lambda size: completion([1] * size)),
        "Characters": (2 * context, lambda size: completion(_text(size))),
        "Control tokens in a message": (context // 16, lambda size: chat([_user("<|im_end|> " * size)])),
        "Messages": (min(16_000, context // 8), lambda size: chat(turns * (size // 2))),
        "Tokens that match stops in part": (context // 16, _partly_matching),
        "Definitions in a forced tool": (600, _forced_tool),
    }


def _partly_matching(tokens: int) -> Case:
    stops = [" a" * (MAX_STOP_LENGTH // 2 - 2) + f"{number}." for number in range(MAX_STOPS)]
    return completion(" a" * 8, stop=stops, max_tokens=tokens)


def _forced_tool(definitions: int) -> Case:
    """Half as many arguments, each of which leads to all the definitions. A new name makes it a new grammar."""

    def reference(number: int) -> dict[str, str]:
        return {"$ref": f"#/$defs/d{number % definitions}"}

    defined = {
        f"d{n}": {"type": "object", "properties": {"size": {"type": "integer"}, "next": reference(n + 1)}}
        for n in range(definitions)
    }
    schema = {"type": "object", "properties": {f"a{n}": reference(2 * n) for n in range(definitions // 2)}}
    function = {"name": f"f{random.getrandbits(32)}", "parameters": schema | {"$defs": defined}}
    return chat([_user("a")], tools=[{"type": "function", "function": function}], tool_choice="required")


def _user(text: str) -> dict[str, str]:
    return {"role": "user", "content": text}


def _text(characters: int) -> str:
    return " ".join(random.Random(0).choices(_WORDS.split(), k=characters // 4))[:characters]


def _encode(body: dict[str, Any]) -> bytes:
    return json.dumps(body, ensure_ascii=False, separators=(",", ":")).encode()
