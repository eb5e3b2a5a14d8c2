"""Fixtures for the command and the server."""

import logging

import pytest

from enfilade.launch import cli
from enfilade.launch.console import log_to_stderr
from tests.checkpoints import write_tiny


@pytest.fixture(scope="session")
def roomy_qwen3(tmp_path_factory):
    """A tiny Qwen3 whose context is so long that a request with no limit outlasts any test."""
    return write_tiny(tmp_path_factory.mktemp("roomy-qwen3"), max_position_embeddings=2**16)


@pytest.fixture
def launch(capfd, monkeypatch):
    """Runs a command line in this process. Returns its exit code, standard output and standard error."""
    log = logging.getLogger("enfilade")
    level = log.level
    monkeypatch.setattr(log, "handlers", [])
    monkeypatch.setattr(log, "propagate", True)

    def run(*arguments):
        log_to_stderr()
        capfd.readouterr()
        return cli.run([str(argument) for argument in arguments]), *capfd.readouterr()

    yield run
    log.setLevel(level)
