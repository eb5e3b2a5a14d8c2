"""The two files of `launch generate`. Both are checked when they are opened, which is before a model loads."""

from enfilade.launch.jsonl.input import MAX_LINE_LENGTH, InputFile, Line
from enfilade.launch.jsonl.output import OutputFile
from enfilade.launch.jsonl.results import error_line, result_line

__all__ = ["MAX_LINE_LENGTH", "InputFile", "Line", "OutputFile", "error_line", "result_line"]
