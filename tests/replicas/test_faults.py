"""Real engines that are killed, frozen or poisoned, and checkpoints that change under them."""

import os
import re
import shutil
import signal
import time
from contextlib import closing
from dataclasses import replace

import psutil
import pytest

from enfilade import LLM, ConfigError, EngineClosed, GenerationError, Request
from enfilade.runtime.errors import CheckpointChanged
from enfilade.runtime.replicas.identity import Identity
from enfilade.runtime.replicas.start import EarlyStart, start_engines
from tests.checkpoints import edit_json, nudge_one_weight, write_tiny
from tests.launch.children import Child, alive
from tests.launch.web import COMPLETIONS, ask
from tests.probes import POISON
from tests.replicas.streams import Answers, all_serve, assert_same, once, options_for, sixteen_streams
from tests.replicas.workers import HANG, HOG
from tests.runtime.helpers import greedy_params
from tests.runtime.mock_hub import NAME, mock_hub
from tests.waiting import eventually

pytestmark = pytest.mark.full
DEADLY = {"worker_cls": "tests.replicas.workers:Deadly"}


@pytest.fixture
def model(thinker, tmp_path):
    return shutil.copytree(thinker, tmp_path / "model")


@pytest.fixture(scope="module")
def work(alone):
    return sixteen_streams(alone)


def signalling(engines, number, replica=0):
    """Once all the streams are under way."""
    return once(lambda found: len(found) == 16, lambda: os.kill(engines.replica_status()[replica].pid, number))


def test_with_one_replica_streams_wait_for_its_restart_and_a_replaced_checkpoint_is_never_served(model, work):
    requests, wanted = work
    with closing(start_engines(options_for(model))) as engines:
        edit_json(model / "config.json", rms_norm_eps=0.5)
        (model / "generation_config.json").unlink()
        (model / "model.safetensors").touch()
        found = Answers(engines, requests, signalling(engines, signal.SIGKILL))
        eventually(lambda: engines.trouble, 60)
        assert "signal 9" in str(engines.trouble) and engines.failure is None
        left = Answers(engines, [Request([1], request_id="left")])
        engines.abort("left")
        assert left.wait()["left", 0].finish_reason == "abort"
        late = Answers(engines, [replace(requests[6], caller="late")])  # Its grammar waits for an engine.
        assert_same(found.wait(), wanted)
        assert_same(late.wait(), {("grammar", 0): wanted["grammar", 0]})

        nudge_one_weight(model)
        found = Answers(engines, requests, signalling(engines, signal.SIGKILL)).wait()
        assert f"{model}/model.safetensors on 127.0.0.1 has changed" in str(engines.failure)
        assert found["greedy", 0].error is engines.failure and isinstance(engines.failure, EngineClosed)
        for key, answer in found.items():
            assert answer.token_ids == wanted[key].token_ids[: len(answer.token_ids)]
        assert engines.replica_status()[0][1:5] == (0, "failed", str(engines.failure), 2)


def test_a_frozen_engine_is_killed_and_a_busy_one_is_not(thinker, work, caplog):
    requests, wanted = work
    with closing(start_engines(options_for(thinker, data_parallel_size=2, rank_timeout=2, **DEADLY))) as engines:
        Answers(engines, [Request([HOG], greedy_params(2))]).wait()
        assert [replica.engine_restarts for replica in engines.replica_status()] == [0, 0]
        victim = psutil.Process(engines.replica_status()[0].pid)
        assert_same(Answers(engines, requests, signalling(engines, signal.SIGSTOP)).wait(), wanted)
        assert not alive(victim) and "Replica 0: Starting the engine again, because the engine is not" in caplog.text
        eventually(lambda: all_serve(engines), 300)


@pytest.mark.parametrize(("replicas", "token"), [(1, POISON), (2, POISON), (2, HANG)])
def test_a_request_that_ends_engines_is_given_up_alone(thinker, work, replicas, token):
    requests, wanted = work
    limits = {"max_restarts": 2, "step_timeout": 20}
    with closing(start_engines(options_for(thinker, data_parallel_size=replicas, **limits, **DEADLY))) as engines:
        others = Answers(engines, requests)
        eventually(lambda: len(others) == 16, 120)
        error = Answers(engines, [Request([token], request_id="bad")]).wait()["bad", 0].error
        assert isinstance(error, GenerationError) and "failed 3 times" in str(error)
        assert_same(others.wait(), wanted)
        eventually(
            lambda: all_serve(engines) and sum(each.engine_restarts for each in engines.replica_status()) == 3, 300
        )
        assert not any(replica._counted for replica in engines._replicas)


def test_a_fault_that_hits_every_step_blames_no_request(model):
    with closing(start_engines(options_for(model, max_restarts=3, **DEADLY))) as engines:
        (model / "doom").touch()
        error = Answers(engines, [Request([1], request_id="a")]).wait()["a", 0].error
        assert error is engines.failure and "status 9; there have been 3 restarts" in str(error)


def test_with_no_restarts_the_others_go_on_until_none_is_left(thinker, work):
    requests, wanted = work
    with closing(start_engines(options_for(thinker, data_parallel_size=2, max_restarts=0))) as engines:
        assert_same(Answers(engines, requests, signalling(engines, signal.SIGKILL)).wait(), wanted)
        assert [replica.state for replica in engines.replica_status()] == ["failed", "serving"] and not engines.trouble
        os.kill(engines.replica_status()[1].pid, signal.SIGKILL)
        assert str(eventually(lambda: engines.failure, 60)).startswith("the engine died")


def test_a_template_that_changes_during_the_start_is_refused(model):
    identity = Identity.of(options := options_for(model))
    (model / "chat_template.jinja").write_text("{{ messages }}")
    with pytest.raises(CheckpointChanged, match=r"chat_template\.jinja has changed"), EarlyStart(options) as early:
        early.start(identity)
    assert not [child for child in psutil.Process().children() if alive(child) and "replicas" in str(child.cmdline())]


def test_a_branch_that_moves_is_not_followed(thinker, alone, tmp_path, monkeypatch):
    request = Request("Hello", greedy_params(8), "a")
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")  # For the engines, which must find all in the cache.
    with mock_hub(tmp_path / "cache", monkeypatch) as hub:
        hub.push(thinker)
        with closing(start_engines(options_for(NAME, revision="main", tokenizer=NAME))) as engines:
            hub.push(write_tiny(tmp_path / "next", seed=1))
            LLM(NAME, revision="main", show_progress=False).close()
            os.kill(engines.replica_status()[0].pid, signal.SIGKILL)
            assert_same(Answers(engines, [request]).wait(), Answers(alone, [request]).wait())
            assert engines.replica_status()[0].engine_restarts == 1


def test_an_engines_error_at_the_start_is_raised_as_it_is(thinker):
    with pytest.raises(ConfigError, match=r"^max_model_len is 500, but the KV cache holds 32 tokens$"):
        start_engines(options_for(thinker, max_model_len=500, num_gpu_blocks_override=2))


def test_a_suspended_server_blames_nobody_and_no_engine_outlives_a_killed_one(thinker, tmp_path):
    flags = "--port", 0, "--device", "cpu", "--data-parallel-size", 2, "--rank-timeout", 2
    with closing(Child(tmp_path, "serve", thinker, *flags)) as server:
        address = server.until(lambda: re.search(r"Serving .*(127\.0\.0\.1:\d+)", server.log))[1]
        engines = server.descendants()
        assert len(engines) == 2  # No Ray.
        for suspended in ([server.process], [server.process, *engines]):
            for number in (signal.SIGSTOP, signal.SIGCONT):
                for process in suspended:
                    process.send_signal(number)
                time.sleep(4)
        engines[0].terminate()
        assert ask(address, COMPLETIONS, {"prompt": "a"})[0] == 200 and all(map(alive, engines))
        assert "again" not in server.log and len(re.findall(r"Loading rank 0 of replica [01]", server.log)) == 2
        engines[1].suspend()
        server.process.kill()
        eventually(lambda: not any(map(alive, engines)), 30)
