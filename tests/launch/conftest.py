"""Fixtures for the command and the server."""

import logging
from contextlib import closing

import pytest

from enfilade import Client
from enfilade.launch import cli
from enfilade.launch.access import KEY_VARIABLES
from enfilade.launch.console import log_to_stderr
from enfilade.launch.server.metrics.collector import Metrics
from enfilade.launch.server.metrics.server import MetricsServer
from enfilade.runtime.driver.engine import Engine
from enfilade.runtime.replicas.start import EarlyStart
from tests.checkpoints import write_tiny
from tests.launch.certificates import write_certificates
from tests.launch.clients import NGRAM, attached, make_engine
from tests.waiting import eventually


@pytest.fixture(scope="session")
def roomy_qwen3(tmp_path_factory):
    """A tiny Qwen3 whose context is so long that a request with no limit outlasts any test."""
    return write_tiny(tmp_path_factory.mktemp("roomy-qwen3"), max_position_embeddings=2**16)


@pytest.fixture(scope="session")
def shared_engine(roomy_qwen3):
    with closing(make_engine(roomy_qwen3, speculative_config=NGRAM, max_num_seqs=4, max_queued_requests=28)) as engine:
        yield engine


@pytest.fixture
def engine(shared_engine):
    """One engine for any number of servers. A test must leave no request in it."""
    yield shared_engine
    eventually(lambda: shared_engine.stats()[:3] == (0, 0, 0))


@pytest.fixture
def metered(engine, monkeypatch):
    """A client of that engine, and the address of its metrics."""
    monkeypatch.setattr(engine, "watchers", [])
    with attached(engine) as server, Client(server.address) as client:
        metrics = Metrics(server.frontend)
        metrics.watch(engine)
        with MetricsServer(metrics.registry) as exposed:
            yield client, exposed.address


@pytest.fixture(scope="session")
def pki(tmp_path_factory):
    return write_certificates(tmp_path_factory.mktemp("pki"))


@pytest.fixture(autouse=True)
def no_key_from_the_environment(monkeypatch):
    for name in KEY_VARIABLES:
        monkeypatch.delenv(name, raising=False)


@pytest.fixture
def launch(capfd, monkeypatch):
    """Runs a command line in this process. Returns its exit code, standard output and standard error.

    A single engine runs here too, since a process of its own would take seconds to import PyTorch each time.
    """
    in_processes = EarlyStart.__init__, EarlyStart.start

    def prepare(early, options):
        early._processes = []
        if options.data_parallel_size > 1:
            in_processes[0](early, options)

    def start(early, settings):
        return in_processes[1](early, settings) if early._processes else Engine(settings)

    monkeypatch.setattr(EarlyStart, "__init__", prepare)
    monkeypatch.setattr(EarlyStart, "start", start)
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
