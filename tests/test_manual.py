"""The first release's manual still works: its Python examples run unchanged, and its command lines parse."""

import json
import os
import re
import shlex
import socket
from pathlib import Path

import pytest
import yaml

from enfilade import LLM, ConfigError
from enfilade.launch.access import KEY_VARIABLES
from enfilade.launch.cli.vllm_flags import respell
from enfilade.launch.server.grpc.server import GrpcServer
from enfilade.launch.server.http.server import HttpServer
from tests.checkpoints import SMOL
from tests.launch.parsing import commands

RELEASED = Path(__file__).parent / "released_manual"
EXAMPLES = dict(re.findall(r"^=== (\S+)\n(.*?)(?=^===|\Z)", (RELEASED / "examples.txt").read_text(), re.M | re.S))
COMMAND_LINES = re.findall(r"^launch (.*)", (RELEASED / "commands.txt").read_text(), re.M)
FLAGS = yaml.safe_load((RELEASED / "flags.yaml").read_text())
HOST, HTTP_PORT, GRPC_PORT = "127.0.0.1", 8000, 50051


@pytest.fixture(autouse=True)
def environment(tmp_path, monkeypatch):
    """A folder with the file that `--config` names, no API key, and no proxy in front of the servers."""
    monkeypatch.chdir(tmp_path)
    Path("serve.yaml").write_text("model: Qwen/Qwen3-4B\ntensor-parallel-size: 2\n")
    for name in KEY_VARIABLES:
        monkeypatch.delenv(name, raising=False)
    for name in "no_proxy", "NO_PROXY":
        monkeypatch.setenv(name, ",".join(filter(None, [os.environ.get(name), HOST])))


@pytest.fixture(scope="module")
def llm():
    """It also stands in for Qwen3-4B. The short context bounds the answers that set no limit."""
    with LLM(SMOL, device="cpu", max_model_len=160, max_num_seqs=2, seed=0, show_progress=False) as llm:
        yield llm


@pytest.fixture(scope="module")
def server(llm):
    """Both protocols, on the ports that the examples name. If one is taken, they would reach another program."""
    for port in HTTP_PORT, GRPC_PORT:
        try:
            socket.create_server((HOST, port)).close()
        except OSError:
            pytest.skip(f"needs port {port} to be free")
    with HttpServer(HOST, HTTP_PORT) as http, GrpcServer(HOST, GRPC_PORT) as grpc:
        http.attach(llm.engine, "qwen")
        grpc.attach(llm.engine, "qwen")
        yield


def run(example, **names):
    """Run an example with these names defined, and return its variables."""
    exec(compile(EXAMPLES[example], example, "exec"), names)
    return names


def test_every_example_has_a_test():
    assert set(EXAMPLES) == {"chat-1", "grpc-1", "grpc-2", "http-1", "python-1", "structured-output-1"}


def test_the_python_example(capsys):
    results = run("python-1")["results"]
    assert len(results) == 2 and all(result.token_ids for result in results)
    assert results[1].prompt_token_ids == [504, 3575, 282]
    assert capsys.readouterr().out


def test_the_structured_output_example(capsys):
    run("structured-output-1")
    # It is sampled with no seed, so its limit on tokens may cut the value short.
    assert re.match(r'\s*\{\s*"city"\s*:\s*"', capsys.readouterr().out)


def test_the_chat_example(llm):
    names = run("chat-1", llm=llm)
    call = names["reply"].tool_calls[0]
    assert call.name == "weather" and isinstance(json.loads(call.arguments), dict)
    assert [message["role"] for message in names["messages"][:3]] == ["user", "assistant", "tool"]


def test_the_openai_example(server, capsys):
    names = run("http-1")
    names["client"].close()
    assert names["chunk"].choices[0].finish_reason in ("stop", "length")
    assert capsys.readouterr().out.strip()


def test_the_grpc_client_example(server, capsys):
    names = run("grpc-1")
    completion, _, chat = capsys.readouterr().out.partition("\n")
    assert "Paris" in completion and chat.strip()
    assert names["piece"].finish_reason in ("stop", "length")


def test_the_vllm_stub_example(server, capsys):
    run("grpc-2")
    assert "Paris" in capsys.readouterr().out


def parse(arguments):
    """Check what follows `launch` without running it, down to the command that `submit` wraps."""
    command = commands()
    arguments = respell(command, arguments)
    while hasattr(command, "commands"):
        name, *arguments = arguments
        command = command.commands[name]
    values = command.make_context(name, arguments).params
    if name == "submit" and values["arguments"] and list(values["arguments"]) != ["..."]:
        parse(list(values["arguments"]))


@pytest.mark.parametrize("line", COMMAND_LINES)
def test_a_command_line_parses(line):
    parse(shlex.split(line))


@pytest.mark.parametrize("command", FLAGS)
def test_a_commands_flags_parse(command):
    for flag in re.split(r" (?=--)", " ".join(FLAGS[command])):
        parse(shlex.split(f"{command} {flag}"))


@pytest.mark.parametrize("line", ["serve m --absent", "cluster status --absent", "submit -- serve m --absent"])
def test_a_flag_that_is_gone_would_be_noticed(line):
    with pytest.raises(ConfigError, match="--absent"):
        parse(shlex.split(line))
