"""Folders that hold a second copy of a model, in Mistral's own format or in gpt-oss's."""

import base64
import json

import pytest
import torch
from safetensors.torch import save_file

from enfilade import ConfigError
from enfilade.runtime.chat.tokenizer import load_tokenizer
from tests.quantized.helpers import configure
from tests.runtime.mock_hub import NAME, mock_hub

FLAGS = {"tokenizer_mode": "mistral", "config_format": "mistral", "load_format": "mistral"}
COPIES = "consolidated.safetensors", "original/model.safetensors", "metal/model.bin"


@pytest.fixture
def both(copy):
    for file in COPIES:
        (copy / file).parent.mkdir(exist_ok=True)
        save_file({"layers.0.attention.wq.weight": torch.ones(2, 2)}, copy / file)
    (copy / "params.json").write_text('{"dim": 56}')
    (copy / "original/config.json").write_text("{}")
    pieces = [*(bytes([byte]) for byte in range(256)), b"ab"]
    tekken = {
        "config": {"pattern": r"\S+|\s+", "default_vocab_size": 262, "default_num_special_tokens": 5, "version": "v13"},
        "vocab": [{"rank": i, "token_bytes": base64.b64encode(piece).decode()} for i, piece in enumerate(pieces)],
        "special_tokens": [{"rank": i, "token_str": text} for i, text in enumerate(["<unk>", "<s>", "</s>", "[INST]"])],
    }
    (copy / "tekken.json").write_text(json.dumps(tekken))
    return copy


def test_no_second_copy_is_downloaded(both, tmp_path, monkeypatch):
    with mock_hub(tmp_path / "cache", monkeypatch) as hub:
        hub.push(both)
        assert list(configure(NAME, **FLAGS).catalogs[""].stamps) == ["model.safetensors"]
        assert not [path for path in hub.requests if path.endswith((*COPIES, "original/config.json", "tekken.json"))]


def test_no_second_copy_is_read_where_nothing_lists_the_weights(both):
    (both / "model.safetensors").rename(both / "model-1.safetensors")
    assert list(configure(both).catalogs[""].stamps) == ["model-1.safetensors"]


@pytest.mark.parametrize("file", ["config.json", "model.safetensors"])
def test_mistrals_format_alone_is_refused(both, file):
    (both / file).unlink()
    with pytest.raises(ConfigError, match=f"Mistral's own format .* but no {file}"):
        configure(both, **FLAGS)


def test_tekken_is_read_only_where_it_is_the_only_tokenizer(both):
    assert len(load_tokenizer(configure(both)).encode("ab c")) == 4
    for file in "tokenizer.json", "tokenizer_config.json":
        (both / file).unlink()
    tokenizer = load_tokenizer(configure(both))
    assert tokenizer.encode("ab c") == [1, 5 + 256, 5 + ord(" "), 5 + ord("c")]  # Mistral's texts begin with <s>.
    assert tokenizer.decode([3, 261, 2], skip_special_tokens=True) == "ab"
    assert tokenizer.hf.eos_token_id == 2 and tokenizer.has_chat_format
