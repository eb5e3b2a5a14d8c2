"""What an operator reads: the log's times, its line of throughput and load, and `--help`."""

import logging
import re
import threading
from contextlib import closing
from datetime import datetime

import pytest

from enfilade import Client
from enfilade.launch import cli
from enfilade.launch.cli.signals import StopSignals
from enfilade.launch.console import log_to_stderr
from enfilade.launch.server.metrics import stats_log
from enfilade.launch.server.metrics.recorder import Recorder
from enfilade.runtime.replicas.start import EarlyStart
from tests.launch.clients import attached
from tests.launch.parsing import commands
from tests.waiting import eventually


def test_log_lines_have_times(launch, capfd):
    log_to_stderr()
    before = datetime.now().replace(microsecond=0)
    logging.getLogger("enfilade").warning("a\nb")
    day, time, text = capfd.readouterr().err.split(" ", 2)
    assert before <= datetime.fromisoformat(f"{day} {time}") <= datetime.now() and text == "warning: a\\nb\n"


def test_the_periodic_line_covers_its_interval_and_is_silent_when_idle(launch, capfd, engine, monkeypatch):
    monkeypatch.setattr(engine, "watchers", [recorder := Recorder()])
    log = stats_log.StatsLog(engine, recorder, now=0)

    def line_at(now):
        log_to_stderr()
        capfd.readouterr()
        log.tick(now)
        return capfd.readouterr().err[20:]

    with attached(engine) as server, Client(server.address) as client:
        assert line_at(10) == ""
        answers = [client.generate("periodic line " * 5, max_tokens=15, ignore_eos=True) for _ in range(2)]
        prompt = sum(answer.prompt_tokens for answer in answers)
        cached = sum(answer.cached_tokens for answer in answers)
        eventually(lambda: engine.stats()[:3] == (0, 0, 0))
        assert line_at(19) == "" and cached > 0
        assert line_at(30).startswith(
            f"Prefill {(prompt - cached) / 20:.1f} tokens/s, generation 1.5 tokens/s, 0 running, 0 waiting, "
            f"KV cache 0.0% full, prefix cache hits {cached / prompt:.1%}"
        )
        assert line_at(40) == ""
        with closing(client.stream("a", n=5, ignore_eos=True)) as endless:
            next(endless)
            assert "4 running, 1 waiting" in line_at(50)


@pytest.mark.parametrize("flags", [(), ("--disable-log-stats",)])
def test_serve_logs_the_line_unless_it_is_turned_off(launch, engine, monkeypatch, flags):
    class SoonStopped(threading.Event):
        def is_set(self):
            was_set = super().is_set()
            self.set()
            return was_set

    ticks = []
    monkeypatch.setattr(engine, "watchers", [])
    monkeypatch.setattr(engine, "close", lambda: None)
    monkeypatch.setattr(EarlyStart, "start", lambda *_: engine)
    monkeypatch.setattr(StopSignals, "installed", type("Signals", (), {"defer_sigterm": lambda _: SoonStopped()}))
    monkeypatch.setattr(stats_log.StatsLog, "tick", lambda _, now: ticks.append(now))
    assert launch("serve", "m", "--port", 0, *flags)[0] == 0
    assert len(ticks) == (0 if flags else 1)


def all_commands(command, words=()):
    yield words, command
    for name, each in getattr(command, "commands", {}).items():
        yield from all_commands(each, (*words, *name.split()))


def test_every_commands_help_is_whole_at_80_columns(launch, monkeypatch):
    def letters(text):
        return re.sub(r"\s", "", text or "")

    monkeypatch.setenv("COLUMNS", "80")
    monkeypatch.setattr(cli, "_commands", commands)
    for words, command in all_commands(commands()):
        code, out, _ = launch(*words, "--help")
        assert code == 0 and max(map(len, out.splitlines())) <= 80, out
        for each in getattr(command, "commands", {}).values():
            assert letters(each.help.partition("\n\n")[0]) in letters(out)
        for option in command.params:
            if option.param_type_name == "option" and not option.hidden:
                assert all(flag in out for flag in option.opts + option.secondary_opts)
                assert letters(option.help) in letters(out)
