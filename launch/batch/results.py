"""The lines of the output, in our form and in that of OpenAI's batches."""

import json
import re
import uuid
from collections.abc import Mapping, Sequence
from typing import Any, Literal

from enfilade.launch.batch.input import Line
from enfilade.launch.server.openai.errors import error_response
from enfilade.runtime.chat.reply import Reply
from enfilade.runtime.errors import EnfiladeError
from enfilade.runtime.results import Output, TokenLogprobs, json_logprob

# JSON allows these in a string, but some readers take them for the end of a line.
_LINE_BREAKS = {code: f"\\u{code:04x}" for code in (0x85, 0x2028, 0x2029)}
_CANCELLED = "batch_cancelled"
_UNFINISHED = re.compile(r"line \d+: not finished: ")


def result_line(answers: Sequence[Output], *, replies: Sequence[Reply] = (), custom_id: Any = None) -> bytes:
    """The first answer, with all of them under "outputs" if there are several."""
    records = [_record(answer) for answer in answers]
    for record, reply in zip(records, replies, strict=False):
        record["message"] = reply.message()
    line = dict(records[0])
    if len(records) > 1:
        line["outputs"] = records
    if answers[0].prompt_logprobs is not None:
        line["prompt_logprobs"] = _logprobs(answers[0].prompt_logprobs)
    return _encode(line, custom_id)


def error_line(cause: str, *, custom_id: Any = None) -> bytes:
    return _encode({"error": cause, "finish_reason": "error"}, custom_id)


def openai_line(custom_id: Any, status: int, body: Mapping[str, Any] | None, error: Any = None) -> bytes:
    key = uuid.uuid4().hex
    response = body and {"status_code": status, "request_id": body.get("id", f"req_{key}"), "body": body}
    return _encode({"id": f"batch_req_{key}", "custom_id": custom_id, "response": response, "error": error})


def failure_line(number: int, line: Line, error: EnfiladeError) -> bytes:
    if not line.is_openai:
        return error_line(f"line {number}: {error}", custom_id=line.custom_id)
    # OpenAI reports an error in the response, and vLLM beside it, so the line has both.
    status, body = error_response(error)
    told = body["error"]
    summary = {"code": told["code"] or told["type"], "message": f"line {number}: {told['message']}"}
    return openai_line(line.custom_id, status, body, summary)


def unfinished_line(number: int, line: Line, cause: EnfiladeError) -> bytes:
    """The line that stands in for an unfinished request until the run is resumed."""
    message = f"line {number}: not finished: {cause}"
    if line.is_openai:
        return openai_line(line.custom_id, 0, None, {"code": _CANCELLED, "message": message})
    return error_line(message, custom_id=line.custom_id)


def judge(written: bytes, line: Line) -> Literal["done", "failed", "unfinished"] | None:
    """Classify what an earlier run wrote for `line`. None means that it is not this line's result."""
    try:
        record = json.loads(written)
    except (ValueError, RecursionError):
        return None
    expected_key = "response" if line.is_openai else "finish_reason"
    if not isinstance(record, dict) or expected_key not in record:
        return None
    if record.get("custom_id") != line.custom_id:
        return None
    error = record.get("error")
    if not error:
        return "done"
    message = error.get("message") if isinstance(error, dict) else error
    return "unfinished" if _UNFINISHED.match(str(message)) else "failed"


def _record(answer: Output) -> dict[str, Any]:
    record = {"text": answer.text, "token_ids": answer.token_ids, "finish_reason": answer.finish_reason}
    return record if answer.logprobs is None else record | {"logprobs": _logprobs(answer.logprobs)}


def _logprobs(entries: Sequence[TokenLogprobs]) -> list[dict[str, Any]]:
    return [
        {
            "token_id": entry.token_id,
            "logprob": json_logprob(entry.logprob),
            "top": {token: json_logprob(value) for token, value in entry.top.items()},
        }
        for entry in entries
    ]


def _encode(record: Mapping[str, Any], custom_id: Any = None) -> bytes:
    record = record if custom_id is None else {"custom_id": custom_id, **record}
    return json.dumps(record, ensure_ascii=False).translate(_LINE_BREAKS).encode(errors="backslashreplace") + b"\n"
