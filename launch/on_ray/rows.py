"""Ray Data's rows as the lines of a batch file, and those lines' results as columns."""

import json
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from enfilade.launch.batch.input import Line, read_line
from enfilade.runtime.errors import InvalidRequest

INPUT_COLUMNS = "prompt", "messages", "sampling_params"


def row_to_line(row: Mapping[str, Any], defaults: Mapping[str, Any]) -> Line:
    """The request that a row means, or an `InvalidRequest`."""
    try:
        given = {name: value for name, value in _plain(row).items() if not _is_gap(value)}
        for name in "messages", "sampling_params":
            if isinstance(given.get(name), str):
                given[name] = json.loads(given[name])
        own = given.pop("sampling_params", {})
        if not isinstance(own, dict):
            raise ValueError("sampling_params must be a dict, or the JSON of one")
        if not given:
            raise ValueError("the row has neither a prompt nor messages")
        line = read_line(json.dumps({**defaults, **own, **given}))
    except json.JSONDecodeError as error:
        raise InvalidRequest(f"{name} is text, but not JSON: {error}") from None
    except (TypeError, ValueError, RecursionError) as error:
        raise InvalidRequest(str(error)) from None
    if line.is_openai:
        raise InvalidRequest("sampling_params cannot have method, url or body")
    return line


def output_columns(results: Sequence[bytes]) -> dict[str, list[Any]]:
    """No value is null, so that every block has the same schema."""
    lines = [json.loads(result) for result in results]
    return {
        "generated_text": [_storable(_text(line)) for line in lines],
        "generated_tokens": [line.get("token_ids", []) for line in lines],
        "finish_reason": [line["finish_reason"] for line in lines],
        "error": [_storable(line.get("error", "")) for line in lines],
        "result": [result.decode().rstrip("\n") for result in results],
    }


def _plain(value: Any) -> Any:
    """Without NumPy's types, and without the nulls that Arrow gives a row for the keys that only others have."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {key: _plain(each) for key, each in value.items() if each is not None}
    return list(map(_plain, value)) if isinstance(value, list | tuple) else value


def _is_gap(value: Any) -> bool:
    """pandas puts NaN where a row has no value."""
    return isinstance(value, float) and math.isnan(value)


def _text(line: Mapping[str, Any]) -> str:
    return (line["message"].get("content") or "") if "message" in line else line.get("text", "")


def _storable(text: str) -> str:
    """Arrow refuses a whole column for one lone surrogate."""
    return text.encode(errors="backslashreplace").decode()
