from typing import Literal

import pytest
from pydantic import BaseModel, ConfigDict, Field, field_validator

from enfilade.runtime.errors import ConfigError
from enfilade.runtime.validation import validated


class Rope(BaseModel):
    kind: Literal["linear", "yarn"]


class Model(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid")

    width: int = Field(ge=1)
    stop: str | list[str] = ""
    ropes: list[Rope] = []

    @field_validator("width")
    @classmethod
    def _even(cls, width):
        if width % 2:
            raise ValueError("must be even")
        return width


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ({}, "width is required"),
        ({"width": "8"}, "width must be an integer, not '8'"),
        ({"width": 0}, "width must be at least 1, not 0"),
        ({"width": 3}, "width must be even, not 3"),
        ({"width": 2, "stop": 1}, "stop must be a string or a list, not 1"),
        ({"width": 2, "stop": ["a", 1]}, "stop[1] must be a string, not 1"),
        ({"width": 2, "ropes": [{"kind": "x"}]}, "ropes[0].kind must be 'linear' or 'yarn', not 'x'"),
        ({"width": 2, "ropes": [{}]}, "ropes[0].kind is required"),
        ({"width": 2, "depth": 1}, "depth is not a known field"),
    ],
)
def test_an_error_names_the_field_and_what_it_must_be(data, message):
    with pytest.raises(ConfigError) as raised:
        validated(Model, data, ConfigError, "config.json's ")
    assert str(raised.value) == f"config.json's {message}"


@pytest.mark.parametrize("data", [{"width": "a\n" * 10_000}, {"width": 2, "a\n" * 10_000: 1}])
def test_an_error_is_one_short_line_whatever_the_input(data):
    with pytest.raises(ConfigError) as raised:
        validated(Model, data, ConfigError)
    assert len(str(raised.value)) < 100 and "\n" not in str(raised.value)
