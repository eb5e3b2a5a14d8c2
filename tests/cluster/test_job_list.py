"""What `launch cluster status` shows of jobs, whose names and commands are users' text."""

import json
import random
import shlex

import pytest

from enfilade.launch.cluster.job_list import list_jobs, outline
from enfilade.launch.cluster.report import render
from tests.cluster.test_submit import api  # noqa: F401


@pytest.mark.parametrize(
    ("command", "shown"),
    [
        ("launch serve Qwen/Qwen3-4B", "launch serve Qwen/Qwen3-4B"),
        ("launch serve Qwen/Qwen3-4B --api-key s3cr3t", "launch serve Qwen/Qwen3-4B ..."),
        ("launch serve --api-key s3cr3t Qwen/Qwen3-4B", "launch serve ..."),
        ("launch serve https://me:s3cr3t@host/model", "launch serve ..."),
        (
            "/env/bin/python3.11 -P -m enfilade.launch serve ./a --hf-token=s3cr3t",
            "python3.11 -m enfilade.launch serve ./a ...",
        ),
        ("/env/bin/python /env/bin/launch status s3cr3t", "python /env/bin/launch status ..."),
        ("HF_TOKEN=s3cr3t A='b s3cr3t' python train.py s3cr3t", "python train.py ..."),
        ("KEY=$(echo s3cr3t s3cr3t) python train.py", "..."),
        ("python -c 'login(\"s3cr3t\")'", "python ..."),
        ("curl -H 'Authorization: Bearer s3cr3t", "..."),
        ("", ""),
    ],
)
def test_a_command_is_shown_in_outline(command, shown):
    assert outline(command) == shown


def test_no_flags_value_and_no_variable_is_ever_shown():
    draw = random.Random(0)
    plain = ["launch", "serve", "python", "-m", "-u", "a/b", "&&", "sh", "-c", "env"]
    secret = [
        ["--api-key", "s3cr3t"],
        ["--token=s3cr3t"],
        ["-k", "s3cr3t", "s3cr3t"],
        ["KEY=s3cr3t"],
        ["a://u:s3cr3t@h"],
    ]
    for _ in range(2000):
        parts = draw.choices([[word] for word in plain] + secret, k=draw.randint(1, 6))
        assert "s3cr3t" not in outline(shlex.join(word for part in parts for word in part))


def test_jobs_that_have_not_ended_are_listed_as_text(api):  # noqa: F811
    forged = "a\x1b[2J\nJob b" + "c" * 500
    api.details = [
        {
            "job_id": "02000000",
            "submission_id": None,
            "status": "RUNNING",
            "entrypoint": "python a.py s3cr3t",
            "start_time": 9,
        },
        {"job_id": None, "submission_id": forged, "status": "PENDING", "entrypoint": "true", "runtime_env": "s3cr3t"},
        {"job_id": "01000000", "submission_id": "over", "status": "STOPPED", "entrypoint": "true", "start_time": 1},
    ]
    jobs = list_jobs(f"http://127.0.0.1:{api.server_port}")
    assert [job["id"] for job in jobs] == [forged, "02000000"] and "s3cr3t" not in json.dumps(jobs)
    first, second = render({"address": "a:1", "jobs_url": None, "nodes": [], "jobs": jobs}).splitlines()[2:]
    assert first.startswith(r"Job a\x1b[2J\nJob bccc") and first.endswith("c... (submitted, pending): true")
    assert second == "Job 02000000 (driver, running): python a.py ..."
