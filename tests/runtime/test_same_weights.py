"""Every rank serves the weights that the engine started with, or the engine stops and names the file."""

import os
import shutil
import signal
from dataclasses import replace

import pytest

from enfilade import LLM, ConfigError, RankFailure
from enfilade.runtime.rank.worker import Worker
from tests.checkpoints import edit_weights, nudge_one_weight, write_tiny
from tests.probes import PROBE
from tests.runtime.drafters.tiny import save_random, tiny_config
from tests.runtime.helpers import greedy_params
from tests.waiting import eventually

PARAMS = greedy_params(4, logprobs=2)


def retrain(folder):
    other = write_tiny(folder.with_name("other"), seed=1, tokenizer=False)
    (other / "model.safetensors").replace(folder / "model.safetensors")


def after_a_rebuild(llm):
    llm.engine.ranks.cast("throw", 0)
    eventually(lambda: llm.engine.restarts)
    return llm.generate([[1, 2, 3]], PARAMS)[0]


def test_a_rebuilt_stage_does_not_load_what_a_trainer_has_saved_since(copy):
    with LLM(copy, pp=2, device="cpu", **PROBE) as llm:
        retrain(copy)
        os.kill(llm.engine.rank_status()[1].pid, signal.SIGKILL)
        with pytest.raises(RankFailure, match=f"{copy}/model.safetensors on 127.0.0.1 has changed"):
            llm.generate([[1, 2, 3]], PARAMS)
        assert llm.engine.restarts == 1


@pytest.mark.parametrize("change", [nudge_one_weight, lambda folder: (folder / "model.safetensors").unlink()])
def test_any_change_stops_a_rebuild_at_once(copy, change):
    with LLM(copy, **PROBE) as llm:
        change(copy)
        with pytest.raises(RankFailure, match=f"{copy}/model.safetensors"):
            after_a_rebuild(llm)
        assert llm.engine.restarts == 1


def test_a_drafters_weights_count_too(copy, tmp_path):
    drafter = save_random(tmp_path / "drafter", tiny_config("dflash"), copy)
    with LLM(copy, speculative_config={"model": drafter}, **PROBE) as llm:
        edit_weights(drafter, lambda tensors: tensors["fc.weight"].neg_())
        with pytest.raises(RankFailure, match=f"{drafter}/model.safetensors"):
            after_a_rebuild(llm)


def test_the_same_weights_written_again_go_on(copy, tiny_qwen3):
    with LLM(copy, enable_prefix_caching=False, **PROBE) as llm:
        before = llm.generate([[1, 2, 3]], PARAMS)[0]
        shutil.copyfile(tiny_qwen3 / "model.safetensors", copy / "model.safetensors")
        (copy / "model.safetensors.index.json").write_text('{"weight_map": {"lm_head.weight": "next.safetensors"}}')
        assert after_a_rebuild(llm).logprobs == before.logprobs


class Overtaken(Worker):
    def load(self):
        nudge_one_weight(self.config.model.folder)
        return super().load()


class OnAnotherDisk(Worker):
    """It reads another copy than the driver's, as a rank on another node does."""

    def load(self):
        model = self.config.model
        self.config = replace(self.config, model=replace(model, folder=model.folder.with_name("node")))
        return super().load()


@pytest.fixture
def with_worker(monkeypatch):
    def options(worker):
        monkeypatch.setattr("tests.probes.Planted", worker, raising=False)
        return PROBE | {"worker_cls": "tests.probes:Planted"}

    return options


def test_a_file_that_changes_during_the_start_stops_it(copy, with_worker):
    with pytest.raises(ConfigError, match=f"{copy}/model.safetensors changed while the engine was starting"):
        LLM(copy, **with_worker(Overtaken))


def test_another_nodes_copy_must_equal_the_drivers(copy, plain, with_worker):
    node = shutil.copytree(copy, copy.with_name("node"), copy_function=shutil.copyfile)
    with LLM(copy, **with_worker(OnAnotherDisk)) as llm:
        assert llm.generate([[1, 2, 3]], PARAMS)[0].token_ids == plain.generate([[1, 2, 3]], PARAMS)[0].token_ids
    nudge_one_weight(node)
    with pytest.raises(ConfigError, match=r"model\.safetensors on 127\.0\.0\.1 differs from the driver's copy"):
        LLM(copy, **with_worker(OnAnotherDisk))


def test_a_start_reads_each_tensor_once(copy, monkeypatch):
    from enfilade.runtime.loader.tensor_files import TensorFiles

    read, peek = [], TensorFiles.peek
    monkeypatch.setattr(TensorFiles, "peek", lambda self, name, *index: read.append(name) or peek(self, name, *index))
    with LLM(copy, **PROBE) as llm:
        assert sorted(read) == sorted(llm.engine.config.catalogs[""].tensors)
