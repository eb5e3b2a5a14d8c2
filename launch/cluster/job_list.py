"""The jobs that are on a cluster now, in a form that is safe to show."""

import re
import shlex
from itertools import dropwhile
from typing import Any

from enfilade.launch.cluster.jobs import Jobs

_ASSIGNMENT = re.compile(r"\w+=[^$`(]*", re.DOTALL)
_NAME = re.compile(r"[\w./~][\w./~+-]*")
_PYTHON = re.compile(r"python[\d.]*")
_LAUNCH = re.compile(r"(.*/)?(launch|launch/__main__\.py)|enfilade\.launch")
_TAKE_A_MODEL = ("serve", "generate", "chat", "bench", "gate", "plan")


def list_jobs(url: str) -> list[dict[str, Any]]:
    """Submitted jobs that have not ended, and programs that have joined the cluster by themselves. Oldest first."""
    return [
        {
            "id": job.get("submission_id") or job["job_id"],
            "kind": "submitted" if job.get("submission_id") else "driver",
            "state": job["status"].lower(),
            "command": outline(job.get("entrypoint") or ""),
        }
        for job in sorted(Jobs(url).current(), key=lambda job: job.get("start_time") or 0)
    ]


def outline(command: str) -> str:
    """The program, its script, and a `launch` command's model. Any other word might be a key, so none is shown."""
    try:
        words = list(dropwhile(_ASSIGNMENT.fullmatch, shlex.split(command)))
    except ValueError:
        return "..."
    shown: list[str] = []

    def take(is_wanted: object) -> bool:
        if is_wanted:
            shown.append(words.pop(0))
        return bool(is_wanted)

    def next_is(pattern: re.Pattern[str]) -> bool:
        return bool(words and pattern.fullmatch(words[0]))

    if take(next_is(_NAME)):
        shown[0] = shown[0].rpartition("/")[2]
        if _PYTHON.fullmatch(shown[0]):
            while words[:1] in (["-P"], ["-u"]):
                words.pop(0)
            take(words[:1] == ["-m"])
            take(next_is(_NAME))
        if _LAUNCH.fullmatch(shown[-1]) and take(next_is(_NAME)) and shown[-1] in _TAKE_A_MODEL:
            take(next_is(_NAME))
    return " ".join([*shown, "..."] if words else shown)
