"""Checkpoints are recognised, pickles are read safely, and an EAGLE-3 that would be misread is refused by name."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from enfilade import LLM, ConfigError, RankFailure
from enfilade.launch.tools.floor import step_bytes
from enfilade.launch.tools.shapes import SHAPES
from enfilade.runtime.config.options import EngineOptions
from enfilade.runtime.config.resolve import resolve, stage_layers
from enfilade.runtime.drafters.checkpoint import recognise
from enfilade.runtime.drafters.eagle.config import read_eagle_config
from enfilade.runtime.rank.reads import drafter_share
from tests.probes import PROBE
from tests.runtime.drafters.eagle import TAP_IDS, specforge_config, speculators_config, write_narrow_eagle
from tests.runtime.drafters.narrow import VOCABULARY, write_narrow_target
from tests.runtime.drafters.tiny import save, tiny_config
from tests.runtime.mock_hub import NAME, mock_hub
from tests.runtime.test_same_weights import after_a_rebuild

AUTHORS = specforge_config((), architectures=["LlamaForCausalLM"])


@pytest.mark.parametrize(
    ("config", "method"),
    [
        *((tiny_config(kind), "dflash") for kind in ("dflash", "dflash2", "dspark")),
        ({"architectures": ["Qwen3DSparkModel"], "draft_vocab_size": 9}, "dflash"),
        ({"speculators_model_type": "dspark", "draft_vocab_size": 9}, "dflash"),
        *((config, "eagle3") for config in (AUTHORS, specforge_config(), speculators_config())),
        (json.loads((SHAPES / "qwen3-4b" / "config.json").read_text()), "draft_model"),
    ],
    ids=range(9),
)
def test_a_checkpoint_tells_its_method(config, method):
    assert recognise(config) == method


@pytest.mark.parametrize(
    ("config", "taps"),
    [
        (AUTHORS, (1, 17, 32)),
        (specforge_config((1, 17, 32)), (1, 17, 32)),
        (specforge_config((), **{TAP_IDS: [2, 18, 33]}), (1, 17, 32)),
        (speculators_config(**{TAP_IDS: [0, 9]}), (-1, 8)),
        (speculators_config(**{TAP_IDS: None}), (1, 17, 32)),
    ],
    ids=range(5),
)
def test_each_layout_counts_taps_in_its_own_way(config, taps):
    assert read_eagle_config(config, 36, 56, 301).taps == taps


REFUSED = {
    "its hidden_size is 64": specforge_config(hidden_size=64),
    "its target_hidden_size is 64": specforge_config(target_hidden_size=64),
    "its vocab_size is 300": specforge_config(vocab_size=300),
    "draft_vocab_size": specforge_config(draft_vocab_size=302),
    "for a target of 5 layers": specforge_config((0, 1, 4)),
    "name different layers": specforge_config(**{TAP_IDS: [3, 0, 1]}),
    "num_aux_hidden_states is 4": specforge_config(num_aux_hidden_states=4),
    "architecture": specforge_config(architectures=["LlamaForCausalLMEagle4"]),
    "EAGLE 1 and 2": {key: value for key, value in AUTHORS.items() if key != "draft_vocab_size"},
    "speculators_model_type": speculators_config(speculators_model_type="peagle"),
    "model_type": speculators_config({"model_type": "gemma3_text"}),
    "use_aux_hidden_state": specforge_config(eagle_config={"use_aux_hidden_state": False}),
    "new_idea": specforge_config(eagle_config={"new_idea": 1}),
    "parallel_drafting": speculators_config(parallel_drafting=True),
    "logit_scale": speculators_config({"logit_scale": 0.5}),
    "partial_rotary_factor": specforge_config(partial_rotary_factor=0.25),
    "hidden_act": specforge_config(hidden_act="gelu"),
    "fc_norm": specforge_config(fc_norm="yes"),
    "both norm_before_fc and fc_norm": speculators_config(fc_norm=True, norm_before_fc=True),
}


@pytest.mark.parametrize("cause", REFUSED)
def test_a_config_that_would_be_misread_is_refused(cause):
    with pytest.raises(ConfigError, match=cause):
        read_eagle_config(REFUSED[cause], 5, 56, 301)


@pytest.fixture(scope="module")
def narrow(tmp_path_factory):
    target = write_narrow_target(tmp_path_factory.mktemp("target"))
    return target, write_narrow_eagle(target, tmp_path_factory.mktemp("eagle"), VOCABULARY)


@pytest.fixture
def pickled(narrow, tmp_path):
    """The target, a drafter's folder with only its config, and its tensors."""
    (folder := tmp_path / "drafter").mkdir()
    shutil.copy(narrow[1] / "config.json", folder)
    return narrow[0], folder, {name: t.clone() for name, t in load_file(narrow[1] / "model.safetensors").items()}


def configure(target, drafter, **options):
    return resolve(EngineOptions.from_keywords(target, device="cpu", speculative_config={"model": drafter}, **options))


DAMAGE = {
    "no tensor drafter.d2t": lambda t: t.pop("d2t"),
    "d2t must hold offsets": lambda t: t.update(d2t=t["d2t"] + torch.arange(len(t["d2t"]))),
    "drafter.fc.bias that": lambda t: t.update({"fc.bias": torch.ones(56)}),
    "must hold tensors by name": lambda t: t.update(epoch=3),
}


@pytest.mark.parametrize("cause", DAMAGE)
def test_wrong_tensors_are_refused(pickled, cause):
    target, folder, tensors = pickled
    DAMAGE[cause](tensors)
    torch.save(tensors, folder / "pytorch_model.bin")
    with pytest.raises(ConfigError, match=cause):
        configure(target, folder)


class TouchesWhenLoaded:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_no_code_in_a_pickle_runs_and_a_broken_one_is_named(pickled):
    target, folder, tensors = pickled
    file = folder / "pytorch_model.bin"
    torch.save(tensors | {"extra": TouchesWhenLoaded(folder / "ran")}, file)
    with pytest.raises(ConfigError, match="holds more than tensors"):
        configure(target, folder)
    assert not (folder / "ran").exists()
    for content in (file.read_bytes()[:999], b"", b"version https://git-lfs.github.com/spec/v1\n"):
        file.write_bytes(content)
        with pytest.raises(ConfigError, match=f"cannot read {file}"):
            configure(target, folder)


def test_a_rebuild_notices_that_a_pickle_has_changed(pickled):
    target, folder, tensors = pickled
    file = folder / "pytorch_model.bin"
    torch.save(tensors, file, _use_new_zipfile_serialization=False)
    with LLM(target, speculative_config={"model": folder}, **PROBE) as llm:
        torch.save(tensors | {"fc.weight": -tensors["fc.weight"]}, file)
        with pytest.raises(RankFailure, match=f"{file} on .* has changed"):
            after_a_rebuild(llm)


@pytest.mark.parametrize("wanted", ["pytorch_model.bin", "model.safetensors"])
def test_the_hub_gives_a_pickle_only_if_it_has_nothing_else_and_only_once(pickled, tmp_path, monkeypatch, wanted):
    target, folder, tensors = pickled
    torch.save(tensors, folder / "pytorch_model.bin")
    if wanted == "model.safetensors":
        save(folder, json.loads((folder / "config.json").read_text()), tensors)
    with mock_hub(tmp_path / "cache", monkeypatch) as hub:
        hub.push(folder)
        config = configure(target, NAME)
        assert {path.name for path in config.speculative.folder.iterdir()} == {"config.json", wanted}
        hub.requests.clear()
        assert list(configure(target, NAME).catalogs["drafter."].stamps) == [wanted]
        assert hub.requests == []


def test_it_is_weighed_by_its_own_head_and_for_each_draft():
    def shapes(drafts, **options):
        drafter = {"model": SHAPES / "qwen3-4b-eagle3", "num_speculative_tokens": drafts} if drafts else None
        options |= {"device": "cpu", "load_format": "dummy", "dtype": "bfloat16", "speculative_config": drafter}
        return resolve(EngineOptions.from_keywords(SHAPES / "qwen3-4b", **options))

    hidden = 2560
    one_pass = 2 * hidden * (2 * (32 + 8 + 8) * 128 + 32 * 128 + 3 * 9728 + 4 + 32000) + 8 * 32000
    plain = step_bytes(shapes(0), 1, 1).weights
    for drafts in (1, 3):
        assert step_bytes(shapes(drafts), 1, 1).weights == plain + 2 * 3 * hidden**2 + drafts * one_pass
    assert drafter_share(shapes(3)) == one_pass / plain
    # A layer has 202 MB, the target's head 778 and a pass 397.
    assert [stage_layers(shapes(drafts, pp=2)) for drafts in (1, 3)] == [[21, 15], [23, 13]]
