"""Models by their hub name, through the real client."""

from dataclasses import replace
from pathlib import Path

import huggingface_hub
import pytest

from enfilade import LLM, ConfigError
from enfilade.runtime.config.options import EngineOptions
from enfilade.runtime.config.resolve import resolve
from tests.deepseek.tiny import write_deepseek
from tests.runtime.mock_hub import NAME, mock_hub


@pytest.fixture
def hub(copy, tmp_path, monkeypatch):
    monkeypatch.setattr("enfilade.runtime.loader.hub._PAUSES", (0, 0))
    with mock_hub(tmp_path / "cache", monkeypatch) as hub:
        hub.push(copy)
        yield hub


def folder_of(name=NAME, **options):
    return resolve(EngineOptions(name, device="cpu", **options)).model.folder


def files_in(folder):
    return {str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file()}


def test_only_the_models_own_files_are_fetched_and_then_the_cache_is_enough(hub, copy):
    (copy / "generation_config.json").unlink()
    wanted = files_in(copy)
    for file in ("original/tokenizer.model", "checkpoint-500/trainer_state.json", "model.safetensors.index.json"):
        (copy / file).parent.mkdir(exist_ok=True)
        (copy / file).write_text('{"weight_map": {"lm_head.weight": "deleted.safetensors"}}')
    hub.push(copy)
    assert files_in(folder_of()) == wanted
    hub.requests.clear()
    assert folder_of() == folder_of(revision=hub.main) and hub.requests == []


def test_each_refusal_names_its_cause(hub):
    with pytest.raises(ConfigError, match=r"no such model; if it is private, log in"):
        folder_of("some/other")
    with pytest.raises(ConfigError, match="has no such revision"):
        folder_of(revision="v2")
    hub.gated = True
    with pytest.raises(ConfigError, match=rf"{NAME} is gated: ask for access .* HF_TOKEN"):
        folder_of()


def test_one_503_is_retried_and_a_lasting_outage_is_reported(hub):
    hub.outage = range(1, 100)
    with pytest.raises(ConfigError, match=r"the hub did not supply it: .*503"):
        folder_of()
    hub.outage = {len(hub.requests) + 1}
    assert "model.safetensors" in files_in(folder_of())


def test_a_cache_that_lacks_the_chat_template_is_completed(hub):
    huggingface_hub.snapshot_download(NAME, allow_patterns=["*.json", "*.safetensors"])
    with LLM(NAME, show_progress=False) as llm:
        assert llm.engine.tokenizer.has_chat_format


@pytest.mark.parametrize("failing", [None, 1, 2])
def test_a_branch_that_has_moved_gives_the_new_commit(hub, copy, failing):
    old = folder_of()
    (copy / "chat_template.jinja").write_text("{{ messages[0].content }}")
    hub.push(copy)
    hub.outage = {failing and len(hub.requests) + failing}
    assert folder_of() == old
    assert folder_of(revision="main").name == hub.main != old.name


def test_with_the_hub_down_a_branch_is_served_from_the_cache(hub, caplog):
    cached = folder_of()
    hub.outage = range(1000)
    assert folder_of(revision="main") == cached and f"Using the cached commit {cached.name}" in caplog.text


def test_another_node_fetches_only_its_stages_files_and_the_driver_the_encoder(hub, tmp_path, monkeypatch):
    from enfilade.runtime.loader.tensor_files import TensorFiles

    published = write_deepseek(tmp_path / "deepseek", num_hidden_layers=2)
    (published / "encoding").mkdir()
    (published / "encoding/encoding_dsv4.py").write_text("")
    hub.push(published)
    config = resolve(EngineOptions(NAME, device="cpu"))
    assert files_in(config.model.folder) == files_in(published)

    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "node"))
    drivers = replace(config.model, folder=Path("/elsewhere", *config.model.folder.parts[-3:]))
    TensorFiles(replace(config, model=drivers)).check("layers.1.attn_norm.weight", (128,))
    assert [path.name for path in (tmp_path / "node").rglob("*.safetensors")] == ["model-layers-1.safetensors"]
