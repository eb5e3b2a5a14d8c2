"""A tiny Qwen3.5 with an MTP head, and what the head must propose.

transformers drops the head. But the head is its own model with one full-attention layer, behind two norms and a matrix.
"""

from copy import deepcopy

import torch
from safetensors.torch import load_file
from torch import nn

from enfilade import Request
from enfilade.kernels.reference.sampling import gumbel_noise
from tests.checkpoints import edit_json, edit_weights, randomise, write_byte_tokenizer
from tests.families.tiny import build_model, save_model
from tests.hybrid.tiny import FULL, LINEAR, write_hybrid
from tests.oracle import random_ids
from tests.runtime.helpers import greedy_params

SHALLOW = {"num_hidden_layers": 2, "layer_types": [LINEAR, FULL]}
MTP = {"method": "mtp", "num_speculative_tokens": 3}
SEED = 5


class Head(nn.Module):
    def __init__(self, target):
        super().__init__()
        config, body = deepcopy(target.config), target.model
        config.num_hidden_layers, config.layer_types = 1, [FULL]
        self.body, size = type(body)(config), config.hidden_size
        del self.body.embed_tokens
        self.pre_fc_norm_embedding, self.pre_fc_norm_hidden = deepcopy(body.norm), deepcopy(body.norm)
        self.fc = nn.Linear(2 * size, size, bias=False)

    def forward(self, embedded, hidden):
        joined = torch.cat([self.pre_fc_norm_embedding(embedded), self.pre_fc_norm_hidden(hidden)], -1)
        return self.body(inputs_embeds=self.fc(joined)[None], use_cache=False).last_hidden_state[0]

    def stored(self):
        """Its parameters, by their names in a checkpoint."""
        return {f"mtp.{name.removeprefix('body.')}": tensor for name, tensor in self.state_dict().items()}


def _load_target(folder):
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager").eval()


def write_with_head(folder, *, experts=False, **settings):
    """The head's experts are in stacks."""
    if experts:
        write_byte_tokenizer(save_model(build_model("qwen3_5_moe", **SHALLOW | settings), folder))
    else:
        write_hybrid(folder, multimodal=False, **SHALLOW | settings)
    head = Head(_load_target(folder))
    randomise(head, 7)
    tensors = {name: tensor - int("norm" in name) for name, tensor in head.stored().items()}  # Gains are 1 + weight.
    edit_weights(folder, lambda stored: stored.update(tensors))
    edit_json(folder / "config.json", mtp_num_hidden_layers=1, mtp_use_dedicated_embeddings=False)
    return folder


class Oracle:
    """It keeps no cache, and has the pair (hidden state t, token t + 1) at position t."""

    def __init__(self, folder):
        self.target, stored = _load_target(folder), load_file(folder / "model.safetensors")
        self.head = Head(self.target).eval()
        for name, tensor in self.head.stored().items():
            tensor.copy_(stored[name])

    @torch.no_grad()
    def hidden_states(self, ids):
        return self.target.model(input_ids=torch.tensor([ids]), use_cache=False).last_hidden_state[0]

    @torch.no_grad()
    def propose(self, ids, count, temperature=0, hidden=None):
        """`hidden` may be the target's hidden states for any text that starts with `ids`."""
        hidden, tokens = (self.hidden_states(ids) if hidden is None else hidden)[: len(ids) - 1], list(ids)
        for _ in range(count):
            output = self.head(self.target.model.embed_tokens(torch.tensor(tokens[1:])), hidden)[-1:]
            scores = self.target.lm_head(output)[0]
            if temperature:
                scores = scores / temperature + gumbel_noise(torch.tensor(SEED), len(tokens), torch.arange(len(scores)))
            tokens.append(int(scores.argmax()))
            hidden = torch.cat([hidden, output])
        return tokens[len(ids) :]


def play(llm, oracle, prompts, length=12, temperature=0):
    """Force answers, of whose drafts some are accepted, and check every proposal that the head makes on the way."""
    params, script = greedy_params(length, temperature=temperature, seed=SEED), random_ids(length, length)
    llm.engine.ranks.call("shadow")
    results = llm.run([Request(prompt, params, script=script, forced=True) for prompt in prompts])
    *others, seen = (each for each in llm.engine.ranks.call("shadow") if each is not None)
    assert all(each == seen for each in others)
    for prompt, result in zip(prompts, results, strict=True):
        text = prompt + result.token_ids
        hidden, own = oracle.hidden_states(text), [each for each in seen if each[0] == text[: len(each[0])]]
        assert result.token_ids == script and own
        for ids, drafts in own:
            count = min(llm.engine.config.max_drafts, len(text) - len(ids))
            assert drafts == oracle.propose(ids, count, temperature, hidden)
    return results
