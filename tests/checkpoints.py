"""Tiny checkpoints in the published layout, written by transformers with every parameter randomised."""

import json
import os
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
VOCAB_SIZE = 301
BOS, EOS = 256, 257
# Nothing here divides evenly by 2, 3 or 4 ranks, and the head size is not hidden size over heads.
TINY = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 56,
    "intermediate_size": 101,
    "num_hidden_layers": 5,
    "num_attention_heads": 6,
    "num_key_value_heads": 3,
    "head_dim": 16,
    "max_position_embeddings": 512,
    "bos_token_id": BOS,
    "eos_token_id": EOS,
}


def randomise(module: torch.nn.Module, seed: int) -> None:
    """Norm weights and biases too: left at 1 and 0, they would hide a tensor that is never applied."""
    generator = torch.Generator().manual_seed(seed)
    for name, parameter in module.named_parameters():
        noise = torch.randn(parameter.shape, generator=generator)
        if parameter.ndim > 1:
            gain = 3 if "lm_head" in name else 1  # Sharp logits keep near ties rare.
            parameter.data = noise * gain / parameter.shape[-1] ** 0.5
        else:
            parameter.data = 0.2 * noise + (0 if name.endswith("bias") else 1)


def write_tiny(folder: Path, family: str = "qwen3", *, seed: int = 0, tokenizer: bool = True, **config) -> Path:
    """`family` is a `model_type` of transformers, and `config` overrides `TINY`."""
    from transformers import AutoConfig, AutoModelForCausalLM

    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **TINY | config))
    randomise(model, seed)
    model.save_pretrained(folder)
    if tokenizer:
        write_byte_tokenizer(folder)
    return folder


def write_byte_tokenizer(folder: Path) -> None:
    """One token for each byte, and a chat template. Ids above `EOS` have no text."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    core = Tokenizer(models.BPE({character: i for i, character in enumerate(alphabet)}, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    core.add_special_tokens(["<s>", "</s>"])
    template = "{% for m in messages %}<s>{{ m.role }}: {{ m.content }}</s>{% endfor %}<s>assistant: "
    wrapped = PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<s>", eos_token="</s>", chat_template=template)
    wrapped.save_pretrained(folder)


def edit_json(path, drop=(), **changes):
    content = {key: value for key, value in json.loads(path.read_text()).items() if key not in drop}
    path.write_text(json.dumps(content | changes))


def edit_weights(folder, change, file="model.safetensors"):
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / file).items()}
    change(tensors)
    save_file(tensors, folder / file, {"format": "pt"})


def nudge_one_weight(folder):
    """Change one number in place, and put the file's date back."""
    path = folder / "model.safetensors"
    before, data = path.stat(), bytearray(path.read_bytes())
    header_size = int.from_bytes(data[:8], "little")
    start, _ = json.loads(data[8 : 8 + header_size])["lm_head.weight"]["data_offsets"]
    data[8 + header_size + start + 5002] ^= 1
    with path.open("r+b") as file:
        file.write(data)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
