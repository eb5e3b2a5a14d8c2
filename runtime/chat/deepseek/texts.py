"""DeepSeek-V4's fixed English texts. They are read from the checkpoint's own encoder, which is never run."""

import ast
import os
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from string import Formatter
from typing import Any

from enfilade.runtime.chat.deepseek.markers import DSML
from enfilade.runtime.chat.markers import THINK, THINK_END
from enfilade.runtime.checks import Checks
from enfilade.runtime.errors import InvalidRequest

ARCHITECTURE = "DeepseekV4ForCausalLM"
ENCODER_FILE = "encoding/encoding_dsv4.py"
CHAT_FILES = {ARCHITECTURE: (ENCODER_FILE,)}
"""What each architecture's chat format needs from a checkpoint, beside the tokenizer's files."""
EFFORTS = ("low", "high", "max")
MAX_FILE_BYTES = 2**20
_EFFORT_TABLE = "REASONING_EFFORT_PROMPTS"
_EFFORT_MAX = "REASONING_EFFORT_MAX"


class Texts:
    """Reads the file, from the first of `folders` that has it, when a text is first needed."""

    def __init__(self, *folders: Path) -> None:
        self._paths = [folder / ENCODER_FILE for folder in folders]

    def tools(self, schemas: Sequence[str]) -> str:
        tokens = {"dsml_token": DSML, "thinking_start_token": THINK, "thinking_end_token": THINK_END}
        return self._fill("tools", "TOOLS_TEMPLATE", tool_schemas="\n".join(schemas), **tokens)

    def response_format(self, schema: str) -> str:
        return self._fill("response_format", "response_format_template", schema=schema)

    def effort(self, level: str) -> str:
        """The 0731 release has a table of levels. The first release has one text, for `max`."""
        if level == "low":
            return ""
        try:
            if _EFFORT_TABLE not in self._assigned:
                text = self._literal(_EFFORT_MAX, str)
                return text if level == "max" else ""
            text = self._literal(_EFFORT_TABLE, dict).get(level)
            if not isinstance(text, str):
                raise ValueError(f"its {_EFFORT_TABLE} has no text for {level}")
            return text
        except ValueError as error:
            raise self._lacking(f"reasoning_effort {level}", error) from None

    def _fill(self, purpose: str, name: str, /, **values: str) -> str:
        """Fill in the text `name`. `str.format` would let the file read attributes, or fill memory."""
        try:
            pieces = []
            for text, field, spec, conversion in Formatter().parse(self._literal(name, str)):
                if field is not None and (field not in values or spec or conversion):
                    raise ValueError(f"its {name} has a placeholder that is not plain or not known: {field[:100]!r}")
                pieces += [text, "" if field is None else values[field]]
            return "".join(pieces)
        except ValueError as error:
            raise self._lacking(purpose, error) from None

    def _lacking(self, purpose: str, cause: ValueError) -> InvalidRequest:
        return InvalidRequest(f"the text for {purpose} comes from the checkpoint's {self._path()}, but {cause}")

    def _literal(self, name: str, kind: type) -> Any:
        node = self._assigned.get(name)
        if node is None:
            raise ValueError(f"it does not set {name}")
        try:
            value = ast.literal_eval(node)
        except (ValueError, TypeError, RecursionError):
            value = None
        if not isinstance(value, kind):
            raise ValueError(f"its {name} is not a {kind.__name__} literal")
        return value

    def _path(self) -> Path:
        return next((path for path in self._paths if os.path.isfile(path)), self._paths[0])

    @cached_property
    def _assigned(self) -> dict[str, ast.expr]:
        """The last value given to each top-level name. A failure is not kept, so the file can be added later."""
        if not os.path.isfile(path := self._path()):
            raise ValueError("there is no such file")
        source = Checks(ValueError).file("it", path, MAX_FILE_BYTES)
        try:
            statements = ast.parse(source, path.name).body
        except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
            raise ValueError(f"it is not valid Python: {str(error) or 'it is nested too deeply'}") from None
        assigned = {}
        for statement in statements:
            if isinstance(statement, ast.Assign | ast.AnnAssign) and statement.value:
                targets = statement.targets if isinstance(statement, ast.Assign) else [statement.target]
                assigned.update({target.id: statement.value for target in targets if isinstance(target, ast.Name)})
        return assigned
