"""Golden files: old ones open, broken ones are refused, and each belongs to one checkpoint."""

import json
import os
import random
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from enfilade.launch.cli import run
from enfilade.launch.tools.gate import replay
from enfilade.launch.tools.gate.fingerprint import digest, fingerprint
from enfilade.launch.tools.gate.golden import read_golden, write_golden
from enfilade.runtime.errors import ConfigError

# Never record this again: it stands for the files that users keep.
VERSION_1 = Path(replay.__file__).with_name("example-v1.json")


def write_fixed(folder):
    """The checkpoint that `VERSION_1` was made for. Its bytes depend on no library's generator or defaults."""
    config = {"architectures": ["LlamaForCausalLM"], "model_type": "llama", "tie_word_embeddings": True}
    config |= {"vocab_size": 200, "hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
    config |= {"num_hidden_layers": 1, "max_position_embeddings": 512}
    shapes = {"embed_tokens": (200, 32), "norm": (32,)}
    shapes |= {f"layers.0.{name}_layernorm": (32,) for name in ("input", "post_attention")}
    shapes |= {f"layers.0.self_attn.{name}_proj": (32, 32) for name in "qkvo"}
    shapes |= {f"layers.0.mlp.{name}_proj": (32, 32) for name in ("gate", "up", "down")}
    draw = random.Random(1).random
    tensors = {
        f"model.{name}.weight": torch.tensor([draw() - 0.5 for _ in range(torch.Size(shape).numel())]).view(shape)
        for name, shape in shapes.items()
    }
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


@pytest.fixture
def fixed(tmp_path):
    return write_fixed(tmp_path / "fixed")


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes, indent=4, sort_keys=True))


def refusal(model, golden, caplog, monkeypatch):
    monkeypatch.delattr(replay, "LLM")  # No rank may load.
    assert run(["gate", str(model), "--golden", str(golden)]) == 2
    (message,) = caplog.messages
    assert "\n" not in message
    return message


def test_a_version_1_golden_still_opens_and_passes(fixed):
    assert set(read_golden(VERSION_1).own_errors) == {"bfloat16", "float16"}
    assert run(["gate", str(fixed), "--golden", str(VERSION_1)]) == 0


def test_the_fingerprint_ignores_paths_shards_and_bookkeeping(fixed, tmp_path):
    before, tensors = fingerprint(fixed), load_file(fixed / "model.safetensors")
    other = write_fixed(tmp_path / "other")
    (other / "model.safetensors").unlink()
    for name, tensor in tensors.items():
        save_file({name: tensor}, other / f"{name}.safetensors")
    edit_config(other, transformers_version="9.0", _name_or_path="elsewhere", eos_token_id=3)
    assert fingerprint(other) == before


def test_the_fingerprint_sees_a_nudge_to_any_one_tensor(fixed):
    path = fixed / "model.safetensors"
    tensors, seen = {name: tensor.clone() for name, tensor in load_file(path).items()}, {fingerprint(fixed)["weights"]}
    for name, tensor in tensors.items():
        nudged = tensor.clone()
        nudged[len(nudged) // 2 :] *= 1.001
        save_file(tensors | {name: nudged}, path)
        seen.add(fingerprint(fixed)["weights"])
    assert len(seen) == len(tensors) + 1


def test_another_config_is_refused(fixed, caplog, monkeypatch):
    edit_config(fixed, rope_theta=500000)
    assert refusal(fixed, VERSION_1, caplog, monkeypatch).endswith("another checkpoint, with different config")


def test_an_override_counts_as_that_edit_of_the_config(fixed, launch):
    code, _, err = launch("gate", fixed, "--golden", VERSION_1, "--hf-overrides.rms_norm_eps", 0.5)
    assert code == 2 and "another checkpoint, with different config" in err
    overridden = fingerprint(fixed, hf_overrides={"rms_norm_eps": 0.5})
    edit_config(fixed, rms_norm_eps=0.5)
    assert fingerprint(fixed) == overridden


def test_other_weights_are_refused(fixed, caplog, monkeypatch):
    path = fixed / "model.safetensors"
    save_file({name: tensor * 1.001 for name, tensor in load_file(path).items()}, path)
    assert refusal(fixed, VERSION_1, caplog, monkeypatch).endswith("another checkpoint, with different weights")


def resealed(text, **changes):
    content = {key: value for key, value in (json.loads(text) | changes).items() if key != "sha256"}
    return json.dumps(content | {"sha256": digest(content)})


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda text: text[: len(text) // 2], "not valid JSON"),
        (lambda text: "", "not valid JSON"),
        (lambda text: '{"results": []}', "is not a golden"),
        (lambda text: text.replace('"version":1', '"version":2'), "version 2 golden"),
        (lambda text: text.replace('"forced":[', '"forced":[1', 1), "checksum does not match"),
        (lambda text: text.replace('"sha256"', '"sha"'), "has no 'sha256'"),
        (lambda text: resealed(text, sequences=[]), "no sequences"),
        (lambda text: resealed(text, sequences=[{"prompt": [1], "forced": 5}]), "forced must be a list"),
        (lambda text: resealed(text, own_errors={"float16": {"regret": 1e999}}), "regret must be a number"),
    ],
)
def test_a_broken_file_is_refused_in_one_line(fixed, tmp_path, caplog, monkeypatch, spoil, cause):
    (path := tmp_path / "golden.json").write_text(spoil(VERSION_1.read_text()))
    assert cause in refusal(fixed, path, caplog, monkeypatch)


def test_a_failed_write_keeps_the_old_file(tmp_path, monkeypatch):
    def full_disk(descriptor):
        raise OSError(28, "No space left on device")

    (path := tmp_path / "golden.json").write_text("old")
    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(ConfigError, match="No space left"):
        write_golden(path, read_golden(VERSION_1))
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]


def test_writing_follows_a_link_and_replaces_no_pipe(tmp_path):
    golden = read_golden(VERSION_1)
    (link := tmp_path / "link").symlink_to(tmp_path / "golden.json")
    write_golden(link, golden)
    assert link.is_symlink() and read_golden(tmp_path / "golden.json") == golden
    os.mkfifo(pipe := tmp_path / "pipe")
    with pytest.raises(ConfigError, match="not a regular file"):
        write_golden(pipe, golden)
