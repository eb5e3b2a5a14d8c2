"""Reads the objects inside a large value, which pydantic does not walk. An error names the place."""

from collections.abc import Collection, Iterator, Mapping
from typing import Any

from enfilade.launch.server.openai.body import check
from enfilade.runtime.chat.messages import read_objects, read_text

MAX_NAME_LENGTH = 256


class Part:
    """An object at a place in the body, such as `input[2].content[0]`. A null field is unset."""

    def __init__(self, place: str, fields: Mapping[str, Any]) -> None:
        self.place = place
        self.fields = fields

    def get(self, key: str, default: Any = None) -> Any:
        value = self.fields.get(key)
        return default if value is None else value

    def text(self, key: str, default: str | None = None) -> str:
        """With no `default`, the field is required."""
        return read_text(f"{self.place}.{key}", self.get(key, default))

    def name(self, key: str = "name") -> str:
        name = self.text(key)
        if not 0 < len(name) <= MAX_NAME_LENGTH:
            check.refuse(f"{self.place}.{key}", f"a name of 1 to {MAX_NAME_LENGTH} characters", name)
        return name

    def switch(self, key: str) -> bool:
        return check.switch(f"{self.place}.{key}", self.get(key, False))

    def choice(self, key: str, choices: Collection[str], default: str | None = None) -> str:
        return check.choice(f"{self.place}.{key}", self.get(key, default), choices)

    def mapping(self, key: str) -> dict[str, Any] | None:
        value = self.get(key)
        if value is not None and not isinstance(value, dict):
            check.refuse(f"{self.place}.{key}", "an object", value)
        return value

    def child(self, key: str) -> "Part":
        return Part(f"{self.place}.{key}", self.mapping(key) or {})

    def children(self, key: str) -> Iterator["Part"]:
        return parts_of(f"{self.place}.{key}", self.get(key))

    def content(self, key: str, default: str | None = None) -> Iterator["Part"]:
        return content_of(f"{self.place}.{key}", self.get(key, default))


def parts_of(place: str, objects: Any) -> Iterator[Part]:
    """The objects of a list. None is an empty list."""
    return (Part(at, fields) for at, fields in read_objects(place, objects))


def content_of(place: str, content: Any) -> Iterator[Part]:
    """The parts of some content. A string is one text part."""
    if isinstance(content, str):
        return iter([Part(place, {"type": "text", "text": read_text(place, content)})])
    if not isinstance(content, list):
        check.refuse(place, "a string or a list of objects", content)
    return parts_of(place, content)
