"""The file of hosts, and the command lines that are made from it."""

import json
import subprocess

import pytest

from enfilade.launch.cluster.hostfile import Host, read_host_file
from enfilade.launch.cluster.ssh import agent_command
from enfilade.parallel.errors import ConfigError

FILE = """\
python: ~/env/bin/python
ray_port: 7000
env: {NCCL_DEBUG: INFO, A: 010}
hosts:
  - address: 192.0.2.1
    slots: 0

  - ops@192.0.2.2
  - address: 192.0.2.3
    ssh: gpu3
    port: 2222
    python:
    env: {A: no}
"""


def read(folder, text):
    (folder / "hosts.yaml").write_bytes(text if isinstance(text, bytes) else text.encode())
    return read_host_file(str(folder / "hosts.yaml"))


@pytest.mark.parametrize("text", [FILE, "\ufeff\r\n" + FILE.replace("\n", " \r\n\r\n"), FILE.encode("utf-16")])
def test_hosts_inherit_the_shared_settings_and_values_stay_text(tmp_path, text):
    found, python, env = read(tmp_path, text), "~/env/bin/python", {"NCCL_DEBUG": "INFO", "A": "010"}
    assert (found.ray_port, found.jobs_port) == (7000, None)
    assert found.hosts == [
        Host("192.0.2.1", python=python, slots=0, env=env),
        Host("192.0.2.2", user="ops", python=python, env=env),
        Host("192.0.2.3", ssh="gpu3", port=2222, python=python, env=env | {"A": "no"}),
    ]


def test_a_bare_list_names_and_paths_beside_the_file(tmp_path):
    (tmp_path / "key").touch()
    assert read(tmp_path, "- {address: localhost, identity_file: key}").hosts == [
        Host("127.0.0.1", name="localhost", identity_file=str(tmp_path / "key"))
    ]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("# nothing\n", "is empty"),
        ("192.0.2.1\n192.0.2.2\n", "expected a list of hosts"),
        ("hosts: []", "a list of 1 to"),
        ("slots: 2", "a list of 1 to"),
        ("hosts:\n- adress: 192.0.2.1", "line 2: unknown key 'adress'; did you mean address"),
        ("workers: 2", "unknown key 'workers'"),
        ("- {slots: 1}", "no address"),
        ("- {address: 192.0.2.1, slots: 1, slots: 2}", "slots is given twice"),
        ("- {address: 192.0.2.1, slots: -1}", "slots must be a whole number"),
        ("- {address: 192.0.2.1, ssh: -V}", "ssh must be HOST or USER@HOST"),
        ("- {address: 192.0.2.1, env: {RAY_AUTH_MODE: disabled}}", "cannot set RAY_AUTH_MODE"),
        ("- {address: 192.0.2.1, env: {A: [1]}}", "A must be one plain value"),
        ("- {address: 192.0.2.1, ssh_config: absent}", "does not exist"),
        ("- 192.0.2.1:22", "with no port"),
        ("- 192.0.2", "not an IPv4 address"),
        ("- 192.0.2.1\n- 192.0.2.1", "line 2: 192.0.2.1 is listed twice"),
        ("- localhost\n- 192.0.2.1", "is loopback"),
        ("hosts:\n\t- a", "line 2: not valid YAML"),
        (b"- caf\xe9", "not UTF-8"),
        pytest.param("[" * 5000, "nested", id="deep"),
        pytest.param("#" * 300_000, "larger than", id="large"),
    ],
)
def test_a_bad_file_is_refused_with_its_cause(tmp_path, text, message):
    with pytest.raises(ConfigError, match=message):
        read(tmp_path, text)


def test_the_remote_shell_takes_a_path_as_text(tmp_path):
    python = tmp_path / "it's $HOME; `x`"
    python.write_text('#!/bin/sh\necho "$@"\n')
    python.chmod(0o700)
    command = agent_command(Host("192.0.2.1", python=f"~/{python.name}", env={"HF_TOKEN": "hidden"}))
    assert {"-oBatchMode=yes", "-oStrictHostKeyChecking=yes"} < set(command)
    assert command[-3:-1] == ["--", "192.0.2.1"] and "hidden" not in json.dumps(command)
    said = subprocess.check_output(["/bin/sh", "-c", command[-1]], env={"HOME": str(tmp_path)}, text=True)
    assert said == "-P -m enfilade.launch.cluster.agent\n"
