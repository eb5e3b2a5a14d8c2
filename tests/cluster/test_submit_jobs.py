"""Jobs on a real cluster, which `up` starts with no file."""

import json
import shlex
import signal
import subprocess

import pytest

from tests.cluster.hosts import LAUNCH, RAY, network
from tests.waiting import eventually

pytestmark = pytest.mark.full


@pytest.fixture(scope="module")
def head():
    with network(1) as (host,):
        lines = host.launch("cluster", "up").stdout.splitlines()
        host.exports = dict(shlex.split(line)[1].split("=", 1) for line in lines)
        yield host


def ranks(host):
    return [pid for pid, command in host.processes().items() if command.startswith("ray::Rank")]


def test_a_submitted_job_writes_what_a_direct_run_does(head, tiny_qwen3, tmp_path):
    (tmp_path / "my model").symlink_to(tiny_qwen3)
    requests = [{"prompt": "one", "temperature": 0}, {"prompt": "it's two", "temperature": 1, "seed": 3}]
    (tmp_path / "in.jsonl").write_text("".join(json.dumps(request) + "\n" for request in requests))
    generate = ["generate", "my model", "--pp", "2", "--max-tokens", "12", "--ignore-eos", "--input", "in.jsonl"]
    done = head.launch("submit", "--", *generate, "--output", "job.jsonl", cwd=tmp_path)
    assert done.stdout.count("24 tokens in") == 1
    head.launch(*generate, "--output", "direct.jsonl", "--ray-address", "local", cwd=tmp_path)
    written = (tmp_path / "job.jsonl").read_text()
    assert written == (tmp_path / "direct.jsonl").read_text() and len(written.splitlines()) == 2


def test_a_failing_job_gives_its_exit_code_and_cause(head):
    done = head.launch("submit", "--", "generate", "./absent", "--prompt", "x", check=False)
    assert done.returncode == 2 and done.stderr.endswith("failed with exit code 2: there is no folder ./absent\n")


def test_a_folder_that_the_head_does_not_share_is_refused(head, tmp_path):
    script = 'mount -t tmpfs none "$0" && cd "$0" && exec "$@" submit -- generate a/b --input in.jsonl'
    done = head.run("sh", "-c", script, tmp_path, *LAUNCH, check=False)  # Each command has mounts of its own.
    assert done.returncode == 2 and "in.jsonl is relative to" in done.stderr


@pytest.mark.parametrize("address", ["RAY_ADDRESS", "RAY_API_SERVER_ADDRESS"])
def test_a_cluster_that_is_not_recorded(head, address):
    env = {"ENFILADE_STATE_DIR": "none"}
    submit = "submit", "--ray-address", head.exports[address], "--", "--version"
    assert "needs a token" in head.launch(*submit, env=env, check=False).stderr
    env["RAY_AUTH_TOKEN_PATH"] = head.exports["RAY_AUTH_TOKEN_PATH"]
    assert "enfilade 0." in head.launch(*submit, env=env).stdout


def test_rays_own_commands_reach_it_and_stopping_a_job_frees_its_ranks(head, tiny_qwen3):
    def ray(*arguments):
        return head.run(*RAY, *arguments, env=head.exports).stdout

    eventually(lambda: "Active:" in ray("status"))
    assert f"{head.home}\n" in ray("job", "submit", "--", "printenv", "HOME")
    serve = ["launch", "serve", tiny_qwen3, "--pp", "2", "--grpc-port", "50051"]
    ray("job", "submit", "--no-wait", "--submission-id", "server", "--", *serve)
    eventually(lambda: head.run("ss", "-Hltn", "sport = :50051").stdout and len(ranks(head)) >= 2, 300)
    ray("job", "stop", "server")
    eventually(lambda: not ranks(head))
    assert not [command for command in head.processes().values() if "enfilade.launch serve" in command]


def test_ctrl_c_stops_the_job(head, tiny_qwen3):
    serve = ["serve", tiny_qwen3, "--pp", "2", "--grpc-port", "0"]
    submit = head.start(*LAUNCH, "submit", "--", *serve, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE)
    eventually(lambda: len(ranks(head)) >= 2, 300)
    submit.send_signal(signal.SIGINT)
    assert "Traceback" not in submit.communicate(timeout=60)[1] and submit.returncode == 130
    eventually(lambda: not ranks(head))


def test_down_ends_a_running_job_and_its_ranks(head, tiny_qwen3):
    serve = ["serve", tiny_qwen3, "--pp", "2", "--grpc-port", "0"]
    job = head.launch("submit", "--no-wait", "--", *serve).stdout.strip()
    assert job in head.run(*RAY, "job", "status", job, env=head.exports).stdout
    eventually(lambda: len(ranks(head)) == 2 + 1, 400)  # The spare starts last, and uses no slot.
    found = json.loads(head.launch("cluster", "status", "--json").stdout)
    assert [node["used"] for node in found["nodes"]] == [2]
    command = f"launch serve {tiny_qwen3} ..."
    assert found["jobs"] == [{"id": job, "kind": "submitted", "state": "running", "command": command}]
    assert f"Ending job {job} (submitted, running)" in head.launch("cluster", "down").stderr
    assert head.processes() == {}
