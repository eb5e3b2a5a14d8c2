"""transformers in float32, as the oracle that the engine is compared with."""

import random
from functools import cache

import torch


@cache
def reference_model(model):
    import transformers

    has_text_class = type(transformers.AutoConfig.from_pretrained(model)) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    auto_class = transformers.AutoModelForCausalLM if has_text_class else transformers.AutoModelForImageTextToText
    return auto_class.from_pretrained(model, dtype=torch.float32).eval()


def greedy(model, prompt, count, **settings):
    """The ids that transformers generates. With `eos_token_id=None` it does not stop early."""
    ids = torch.tensor([prompt])
    out = reference_model(model).generate(
        ids, attention_mask=torch.ones_like(ids), do_sample=False, max_new_tokens=count, pad_token_id=0, **settings
    )
    return out[0, len(prompt) :].tolist()


@torch.no_grad()
def logprobs(model, ids):
    """[positions, vocabulary]: line i is the distribution of the token after `ids[i]`."""
    return reference_model(model)(torch.tensor([ids])).logits[0].log_softmax(-1)


def random_ids(seed, count, vocab_size=256):
    return random.Random(seed).choices(range(vocab_size), k=count)
