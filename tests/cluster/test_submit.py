"""`launch submit` against a stand-in for the Jobs API, and the job's side of relative paths."""

import json
import os
import shlex
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from enfilade.launch.cli import run
from enfilade.launch.cluster.job_folder import enter_job_folder
from enfilade.parallel.errors import ConfigError


class JobsApi(BaseHTTPRequestHandler):
    """Like a proxy that carries no WebSocket."""

    def do_POST(self):
        self.server.job = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.answer({})

    def do_GET(self):
        self.answer({"logs": self.server.logs} if self.path.endswith("/logs") else self.server.details)

    def answer(self, body):
        self.send_response(200 if self.headers["Authorization"] == "Bearer right" else 403)
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def api(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("RAY_AUTH_TOKEN", "right")
    monkeypatch.delenv("RAY_AUTH_MODE", raising=False)
    with HTTPServer(("127.0.0.1", 0), JobsApi) as server:
        server.logs, server.details, server.errors = "one\ntwo\n", {"status": "SUCCEEDED"}, []
        server.submit = lambda *words: run(["submit", f"--ray-address=http://127.0.0.1:{server.server_port}", *words])
        monkeypatch.setattr("logging.Logger.error", lambda _, text, *values, **__: server.errors.append(text % values))
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize("start", [["--"], [], ["--", "launch"]])
def test_arguments_arrive_as_they_were_given(api, capsys, start):
    words = ["generate", "a/b", "--prompt", "it's $HOME; `x`\n", "--no-wait", "--max_tokens=3"]
    assert api.submit(*start, *words) == 0
    assert shlex.split(api.job["entrypoint"]) == ["launch", *words]
    assert capsys.readouterr().out == "one\ntwo\n"


def test_no_wait_prints_the_id_and_secrets_stay_behind(api, capsys, monkeypatch):
    sent = {"NCCL_DEBUG": "INFO", "HF_HUB_OFFLINE": "1"}
    kept = {"HF_TOKEN": "x", "HF_ENDPOINT": "https://me:x@hub.invalid", "GLOO_SOCKET_IFNAME": "wlan0", "OTHER": "x"}
    for name, value in (sent | kept).items():
        monkeypatch.setenv(name, value)
    assert api.submit("--no-wait", "--env", "A=b=c", "--", "serve", "a/b") == 0
    assert capsys.readouterr().out == api.job["submission_id"] + "\n"
    variables = api.job["runtime_env"]["env_vars"]
    assert variables.items() >= (sent | {"A": "b=c"}).items() and not variables.keys() & kept.keys()


@pytest.mark.parametrize(
    ("details", "code", "cause"),
    [
        ({"status": "FAILED", "driver_exit_code": 2}, 2, "failed with exit code 2: no such model"),
        ({"status": "FAILED", "driver_exit_code": -9}, 137, "was killed by signal 9"),
        ({"status": "FAILED", "message": "the node\ndied"}, 1, "failed: the node died"),
        ({"status": "STOPPED"}, 143, "was stopped"),
    ],
)
def test_it_exits_as_the_job_did(api, details, code, cause):
    api.details, api.logs = details, "error: no such model\nlater noise\n"
    assert api.submit("plan") == code and api.errors[0].endswith(cause)


def test_refusals(api, monkeypatch):
    monkeypatch.setenv("RAY_AUTH_TOKEN", "wrong")
    for words, message in [
        (["plan"], "refused the token"),
        ([], "give a command"),
        (["generate", "--input", "-"], "no standard input"),
        (["--cwd", "here", "plan"], "absolute"),
        (["--env", "A", "plan"], "NAME=VALUE"),
        (["--ray-address", "local", "plan"], "needs a cluster"),
        (["--ray-address", "ray://127.0.0.1:10001", "plan"], "not the Jobs API"),
    ]:
        assert api.submit(*words) == 2 and message in api.errors[-1]


@pytest.mark.parametrize(
    ("words", "relative"),
    [
        (["a/b", "--output=out.jsonl"], "out.jsonl"),
        (["model"], "model"),
        (["a/b", "-sc", '{"model": "./drafter"}'], "./drafter"),
        (["a/b", "--prompt", "model", "--input", "/data/in.jsonl", "--output", "-"], None),
    ],
)
def test_a_relative_path_needs_the_very_same_folder(api, monkeypatch, tmp_path, words, relative):
    def start_job():
        os.chdir("/")
        for name, value in api.job["runtime_env"]["env_vars"].items():
            monkeypatch.setenv(name, value)
        enter_job_folder()
        return os.getcwd()

    (tmp_path / "work" / "model").mkdir(parents=True)
    os.chdir(tmp_path / "work")
    assert api.submit("--no-wait", "generate", *words) == 0
    assert start_job() == str(tmp_path / "work")
    (tmp_path / "work").rename(tmp_path / "moved")
    (tmp_path / "work").mkdir()
    if relative:
        with pytest.raises(ConfigError, match=f"^{relative} is relative to"):
            start_job()
    else:
        assert start_job() == "/"
    assert api.submit("--no-wait", "--cwd", str(tmp_path), "generate", *words) == 0
    assert start_job() == str(tmp_path)


def test_a_config_is_read_on_the_head_and_its_paths_are_guarded(api, monkeypatch, tmp_path):
    monkeypatch.setenv("VLLM_PP_LAYER_PARTITION", "22,21")
    (tmp_path / "c.yaml").write_text("model: a/b\napi-key: s3cr3t\nssl-certfile: server.pem\n")
    for config, relative in [("c.yaml", "c.yaml"), (tmp_path / "c.yaml", "server.pem"), ("/only/on/head.yaml", None)]:
        assert api.submit("--no-wait", "serve", "--config", str(config)) == 0
        variables = api.job["runtime_env"]["env_vars"]
        assert api.job["entrypoint"] == f"launch serve --config {config}" and "s3cr3t" not in json.dumps(api.job)
        assert variables.get("ENFILADE_JOB_FOLDER_NEEDED_BY") == relative
        assert variables["VLLM_PP_LAYER_PARTITION"] == "22,21"


@pytest.mark.parametrize(
    ("shell", "words", "keys"),
    [
        ({"ENFILADE_API_KEY": "s3cr3t"}, ["--", "serve", "a/b"], ["s3cr3t"]),
        ({"VLLM_API_KEY": "s3cr3t\n"}, ["--", "launch", "serve", "a/b"], ["s3cr3t"]),
        ({"ENFILADE_API_KEY": "other"}, ["--env", "VLLM_API_KEY=s3cr3t", "serve", "a/b"], ["s3cr3t"]),
        ({"ENFILADE_API_KEY": "other"}, ["serve", "--api_key=s3cr3t", "a/b"], ["s3cr3t"]),
        ({}, ["serve", "a/b", "--api-key", "s3cr3t", "s3cr3t2", "--grpc", "-tp", "2"], ["s3cr3t", "s3cr3t2"]),
    ],
)
def test_a_submitted_server_has_its_keys_and_the_job_shows_none(api, monkeypatch, shell, words, keys):
    for name, value in shell.items():
        monkeypatch.setenv(name, value)
    assert api.submit("--no-wait", *words) == 0
    assert "s3cr3t" not in json.dumps(api.job) and "other" not in json.dumps(api.job)

    # The job's side, as far as the moment at which the server would listen.
    def listen(*_, access, **__):
        accesses.append(access)
        raise ConfigError("far enough")

    accesses, variables, entrypoint = [], api.job["runtime_env"]["env_vars"], shlex.split(api.job["entrypoint"])
    monkeypatch.setattr("enfilade.launch.server.http.server.HttpServer", listen)
    monkeypatch.setattr("enfilade.launch.server.grpc.server.GrpcServer", listen)
    for name in shell:
        monkeypatch.delenv(name)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert run(entrypoint[1:]) == 2
    tried = ["", "other", *keys, *entrypoint, *variables.values()]
    assert [key for key in tried if accesses[0].allows(f"Bearer {key}")] == keys


@pytest.mark.parametrize(
    "words",
    [
        ["status", "--api-key", "s3cr3t"],
        ["--env", "ENFILADE_API_KEY=s3cr3t", "bench", "serve"],
        ["serve", "a/b", "--apikey", "s3cr3t"],
        ["serve", "--config", "/on/head.yaml", "--api-key", "s3cr3t", "s3cr3t2"],
        ["generate", "a/b", "--hf-token=s3cr3t"],
    ],
)
def test_a_secret_that_cannot_be_hidden_is_not_sent(api, words):
    assert api.submit("--no-wait", *words) == 2
    assert not hasattr(api, "job") and "s3cr3t" not in api.errors[0]
