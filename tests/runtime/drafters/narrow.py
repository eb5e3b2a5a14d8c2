"""A target and drafters with so few tokens that even a random drafter is often right."""

from tests.checkpoints import write_tiny
from tests.runtime.drafters.tiny import save_random, tiny_config

VOCABULARY = 20
PENALTIES = {"repetition_penalty": 1.3, "frequency_penalty": 0.4, "presence_penalty": 0.2}
SETTINGS = [
    {"temperature": 0},
    {"temperature": 0, "min_tokens": 9, "stop_token_ids": [3, 4], **PENALTIES},
    {"temperature": 4.0},
    {"temperature": 3.0, "top_k": 12, "top_p": 0.95, "min_p": 0.02, "logit_bias": {5: 2.0}, **PENALTIES},
]


def write_narrow_target(folder, **changes):
    config = {"vocab_size": VOCABULARY, "num_hidden_layers": 2, "bos_token_id": None, "eos_token_id": None}
    return write_tiny(folder, tokenizer=False, **config | changes)


def write_narrow_drafter(target, kind, folder):
    config = tiny_config(kind, {"target_layer_ids": [0, -1]}, vocab_size=VOCABULARY, num_target_layers=2)
    return save_random(folder, config, target)
