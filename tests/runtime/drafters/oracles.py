"""The drafters' own implementations, as oracles: Z Lab's `dflash` and SpecForge's DSpark, on transformers' target."""

import warnings

import pytest
import torch

from enfilade import Request
from tests.checkpoints import randomise
from tests.oracle import reference_model
from tests.runtime.drafters.tiny import save
from tests.runtime.helpers import greedy_params

_MISSING = "needs `pip install --no-deps dflash==0.1.0 specforge==0.2.0`, which `make test` runs"
# Sharp attention makes a proposal depend on each position, and the heads then weigh about as much as the logits.
_GAINS = {"q_norm": 4, "codebook": 4, "markov_w1": 4, "markov_w2": 2}


def build(config):
    from transformers import Qwen3Config

    name = config["architectures"][0]
    with warnings.catch_warnings(action="ignore"):
        module = pytest.importorskip(
            "specforge.modeling.draft.dspark" if "DSpark" in name else "dflash.model", reason=_MISSING
        )
    settings = {key: value for key, value in config.items() if key != "model_type"}
    return getattr(module, name)(Qwen3Config(**settings, attn_implementation="sdpa")).float().eval()


class Oracle:
    """A drafter with every parameter randomised. It keeps nothing: each proposal is computed from the tokens."""

    def __init__(self, config, target):
        self.config, self.model, self.target = config, build(config), reference_model(target)
        randomise(self.model, seed=1)
        for name, parameter in self.model.named_parameters():
            parameter.data *= next((gain for part, gain in _GAINS.items() if part in name), 1)
        self.embedding, self.head = self.target.get_input_embeddings(), self.target.lm_head

    def tensors(self):
        return {name.replace("codebook.weight", "codebook"): t for name, t in self.model.state_dict().items()}

    def save(self, folder):
        return save(folder, self.config, self.tensors())

    @torch.no_grad()
    def taps(self, ids):
        states = self.target(torch.tensor([ids]), output_hidden_states=True).hidden_states
        return torch.cat([states[layer + 1] for layer in self.model.target_layer_ids], dim=-1)

    @torch.no_grad()
    def hidden(self, tokens, floor=0):
        size, scale = self.model.block_size, self.config["dflash_config"].get("input_embedding_scale", 1)
        block = torch.tensor([tokens[-1:] + [self.model.mask_token_id] * (size - 1)])
        positions = torch.arange(floor, len(tokens) - 1 + size)[None]
        embedded, context = self.embedding(block) * scale, self.taps(tokens[:-1])[:, floor:]
        return self.model(position_ids=positions, noise_embedding=embedded, target_hidden=context)

    @torch.no_grad()
    def propose(self, tokens, floor=0):
        """From a context that starts at `floor`."""
        hidden, anchor, name = self.hidden(tokens, floor), torch.tensor(tokens[-1:]), self.config["architectures"][0]
        if "DSpark" in name:
            chain = self.model.markov_head.sample_block_tokens
            return chain(self.head(hidden), first_prev_token_ids=anchor, hidden_states=hidden)[0][0].tolist()
        if "DFlash2" in name:
            return self.model.propose(hidden[:, 1:], anchor, self.head, 0.0)[0][0].tolist()
        return self.model.compute_logits(hidden[0, 1:], self.head).argmax(-1).tolist()

    @torch.no_grad()
    def scores(self, tokens, drafts):
        """The logits that each of the drafts is drawn from, given those before it."""
        hidden, previous, name = self.hidden(tokens), tokens[-1:] + drafts[:-1], self.config["architectures"][0]
        if "DSpark" in name:
            chain = self.model.markov_head.apply_block_logits
            return chain(self.head(hidden), token_ids=torch.tensor([previous]), hidden_states=hidden)[0]
        if "DFlash2" not in name:
            return self.head(hidden[0, 1:])
        scores = torch.zeros(len(drafts), self.config["vocab_size"])
        for j, token in enumerate(previous):
            _, ids, odds = self.model.propose(hidden[:, j + 1 : j + 2], torch.tensor([token]), self.head, 1.0)
            scores[j, ids.flatten()] = odds.flatten()
        return scores.log()

    def play(self, prompt, rounds, drafts=None):
        """A request, and the rounds that it must have.

        A random drafter has nothing accepted, and would leave most of the round untested. So the answer is forced, and
        follows each of the oracle's proposals for a different distance.
        """
        tokens, wanted = [*prompt, 3], []
        for number in range(rounds):
            proposal = self.propose(tokens)[:drafts]
            accepted = (len(proposal), 0, 2, 1, len(proposal), 3)[number % 6] % (len(proposal) + 1)
            wanted.append((len(tokens) - 1, proposal, accepted))
            tokens += [*proposal[:accepted], ([*proposal, 0][accepted] + 1) % 256]
        script = tokens[len(prompt) :]
        # Room after the script, so that the limit shortens none of these rounds.
        return Request(prompt, greedy_params(len(script) + 8), script=script, forced=True), wanted
