"""Models by their hub name, through the real client."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import huggingface_hub
import pytest
import torch

from enfilade import LLM, ConfigError
from enfilade.launch.batch.identity import _weights
from enfilade.parallel.collectives import Mesh
from enfilade.runtime.config.hardware import Hardware
from enfilade.runtime.config.options import EngineOptions
from enfilade.runtime.config.resolve import resolve
from enfilade.runtime.driver.engine import Engine
from enfilade.runtime.rank.loading import load_stage
from tests.checkpoints import edit_weights
from tests.deepseek.tiny import write_deepseek
from tests.runtime.mock_hub import NAME, mock_hub
from tests.waiting import eventually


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


@pytest.fixture
def on_cluster(monkeypatch):
    """Resolves options as the driver of a cluster does."""

    def configure(**options):
        with monkeypatch.context() as patch:
            patch.setattr("enfilade.runtime.config.resolve.find_hardware", lambda _: Hardware("127.0.0.1:1", 0, None))
            return resolve(EngineOptions.from_keywords(NAME, device="cpu", **options))

    return configure


def weights_fetched(hub):
    return sorted(file for file in hub.downloads if file.endswith(".safetensors"))


@pytest.mark.parametrize("serves_ranges", [True, False])
def test_a_clusters_driver_lists_the_same_tensors_with_no_download(hub, on_cluster, tmp_path, serves_ranges):
    hub.serves_ranges = serves_ranges
    published = write_deepseek(tmp_path / "deepseek", num_hidden_layers=2)
    (published / "encoding").mkdir()
    (published / "encoding/encoding_dsv4.py").write_text("")
    (published / "tokenizer_config.json").write_text("{}")
    hub.push(published)
    config = on_cluster(pp=2)
    identity = _weights(config)
    assert weights_fetched(hub) == []
    hub.requests.clear()
    assert on_cluster(pp=2).catalogs == config.catalogs and _weights(config) == identity and hub.requests == []
    whole = resolve(EngineOptions(NAME, device="cpu", pipeline_parallel_size=2))
    assert whole.catalogs[""].tensors == config.catalogs[""].tensors and whole.stage_files == config.stage_files
    assert _weights(whole) == identity


def test_a_stages_files_come_in_one_call_and_once_for_all_its_shards(hub, on_cluster, tmp_path, monkeypatch):
    hub.push(published := write_deepseek(tmp_path / "deepseek", num_hidden_layers=2))
    config, calls, events, download = on_cluster(pp=2, tp=2), [], [], huggingface_hub.snapshot_download
    monkeypatch.setattr(huggingface_hub, "snapshot_download", lambda *a, **k: calls.append(a) or download(*a, **k))

    def load(rank):
        return load_stage(config, Mesh(config.parallel_state(rank)), torch.device("cpu"), lambda *e: events.append(e))

    with ThreadPoolExecutor(2) as pool:
        read = sorted({read.file for loaded in pool.map(load, (2, 3)) for read in loaded.files_read})
    assert weights_fetched(hub) == read and len(read) > 1 and "model-layers-0.safetensors" not in read
    assert len(calls) <= 2 and ("progress", "downloading weights") in events
    sizes = [data for kind, data in events if kind == "downloaded"]
    assert 0 < max(sizes)[0] <= sum((published / file).stat().st_size for file in read)


def test_a_rank_advances_while_it_waits_for_another_engines_download(hub, on_cluster, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "DOWNLOAD_CHUNK_SIZE", 512)
    config, events = on_cluster(), []

    def load(emit):
        return load_stage(config, Mesh(config.parallel_state(0)), torch.device("cpu"), emit)

    def has_advanced():
        return events.count(("progress", "downloading weights")) >= 3

    hub.is_slow = lambda: bool(weights_fetched(hub)) and not has_advanced()
    with ThreadPoolExecutor(1) as pool:
        other = pool.submit(load, lambda *_: None)
        eventually(lambda: weights_fetched(hub))
        load(lambda *event: events.append(event))
        other.result()
    assert has_advanced() and weights_fetched(hub) == ["model.safetensors"]


def test_an_engine_starts_though_its_driver_read_only_headers(hub, on_cluster):
    with closing(Engine(replace(on_cluster(show_progress=False), cluster=None))):
        assert weights_fetched(hub) == ["model.safetensors"]


def test_a_clusters_driver_refuses_a_bad_checkpoint_before_any_download(hub, on_cluster, copy, tiny_qwen3):
    edit_weights(copy, lambda tensors: tensors.update({"lm_head.bias": torch.ones(301)}))
    hub.push(copy)
    with pytest.raises(ConfigError, match=r"lm_head\.bias that its config\.json has no use for"):
        on_cluster(revision="main")
    (copy / "model.safetensors").write_text("version https://git-lfs.github.com/spec/v1")
    hub.push(copy)
    with pytest.raises(ConfigError, match="it has no valid safetensors header"):
        on_cluster(revision="main")
    hub.commits[hub.main]["model.safetensors"] = (tiny_qwen3 / "model.safetensors").read_bytes()
    assert on_cluster().catalogs  # A bad answer, as from a proxy, is not kept.
    (copy / "model.safetensors").unlink()
    hub.push(copy)
    with pytest.raises(ConfigError, match=r"has no \.safetensors file"):
        on_cluster(revision="main")
    assert weights_fetched(hub) == []
