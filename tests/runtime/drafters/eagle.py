"""Tiny EAGLE-3 drafters, and their oracles: SpecForge's model, and transformers' layers joined as speculators does."""

import warnings

import pytest
import torch
from safetensors.torch import load_file

from tests.checkpoints import randomise
from tests.oracle import reference_model
from tests.runtime.drafters.oracles import Oracle
from tests.runtime.drafters.tiny import BODY, Traced, save, save_random

DRAFTS = 4
TAP_IDS = "eagle_aux_hidden_state_layer_ids"
LAYER = {key: value for key, value in BODY.items() if key != "num_target_layers"}
LAYER |= {"model_type": "llama", "num_hidden_layers": 1}


def specforge_config(taps=(3, 0, 1), **keys):
    nested = {"eagle_config": {TAP_IDS: list(taps), "use_aux_hidden_state": True}} if taps else {}
    return LAYER | {"architectures": ["LlamaForCausalLMEagle3"], "draft_vocab_size": 97} | nested | keys


def speculators_config(layer=(), **keys):
    config = {"speculators_model_type": "eagle3", "transformer_layer_config": LAYER | dict(layer)}
    return config | {"draft_vocab_size": 97, "norm_before_residual": False, TAP_IDS: [4, 1, 2]} | keys


def random_offsets(rows, vocab_size):
    ids = torch.randperm(vocab_size, generator=torch.Generator().manual_seed(0))[:rows].sort().values
    return ids - torch.arange(rows)


def write_narrow_eagle(target, folder, vocab_size):
    """For a target of two layers. It needs no oracle's package."""
    config = specforge_config((0, -1, 0), vocab_size=vocab_size, draft_vocab_size=vocab_size - 3, fc_norm=True)
    tensors = load_file(save_random(folder, config, target) / "model.safetensors")
    tensors = {name: tensor.clone() for name, tensor in tensors.items()}
    return save(folder, config, tensors | {"d2t": random_offsets(vocab_size - 3, vocab_size)})


def traced(target, drafter, folder, drafts=DRAFTS, **options):
    """With no method, so that it is recognised."""
    return Traced(target, drafter, folder / "trace", drafts, {"method": None}, **options)


class SpecForgeOracle(Oracle):
    """`layers` are those whose outputs it reads. It borrows the target's embedding unless `own_embedding` is set."""

    def __init__(self, config, target, layers=(3, 0, 1), own_embedding=False):
        self.config, self.layers, self.own_embedding = config, layers, own_embedding
        self.target, self.model = reference_model(target), self.build().float().eval()
        randomise(self.model, seed=1)
        for name, parameter in self.model.named_parameters():
            parameter.data *= 3 if "q_proj" in name or "q_norm" in name else 1  # Sharp attention.
        self.embedding = self.model.embed_tokens if own_embedding else self.target.get_input_embeddings()
        self.vocab_size, rows = len(self.embedding.weight), self.model.lm_head.out_features
        self.offsets = random_offsets(rows, self.vocab_size)
        self.target_ids = self.offsets + torch.arange(rows)

    def build(self):
        from transformers import LlamaConfig

        with warnings.catch_warnings(action="ignore"):
            module = pytest.importorskip("specforge.modeling.draft.llama3_eagle", reason="`make test` installs it")
        return module.LlamaForCausalLMEagle3(LlamaConfig(**self.config))

    def tensors(self):
        tensors = {name: t for name, t in self.model.state_dict().items() if self.own_embedding or "embed_" not in name}
        return tensors | {"d2t": self.offsets, "t2d": torch.ones(self.vocab_size, dtype=torch.bool)}

    def features(self, taps):
        return self.model.project_hidden_states(taps)

    def step(self, embedded, features):
        """The logits and what is carried on, for every position."""
        output = self.model.backbone(embedded, features, None, None, torch.arange(features.shape[1])[None])
        return self.model.compute_logits(output), output

    @torch.no_grad()
    def taps(self, ids):
        states = self.target(torch.tensor([ids]), output_hidden_states=True).hidden_states
        return torch.cat([states[layer + 1] for layer in self.layers], dim=-1)

    @torch.no_grad()
    def propose(self, tokens, pick=lambda scores, _: scores.argmax()):
        with torch.compiler.set_stance("force_eager"):
            features, drafts = self.features(self.taps(tokens[:-1])), []
            for index in range(DRAFTS):
                logits, carried = self.step(self.embedding.weight[torch.tensor([tokens[1:] + drafts])], features)
                scores = torch.full((self.vocab_size,), -torch.inf).index_copy(0, self.target_ids, logits[0, -1])
                drafts.append(int(pick(scores, len(tokens) + index)))
                features = torch.cat([features, carried[:, -1:]], dim=1)
        return drafts


class SpeculatorsOracle(SpecForgeOracle):
    def build(self):
        from transformers import AutoConfig, AutoModel

        self.body = body = AutoConfig.for_model(**self.config["transformer_layer_config"])
        model, size, taps = AutoModel.from_config(body), body.hidden_size, len(self.layers)
        first = model.layers[0]
        for name in ("q_proj", "k_proj", "v_proj"):
            outputs = getattr(first.self_attn, name).out_features
            setattr(first.self_attn, name, torch.nn.Linear(2 * size, outputs, bias=body.attention_bias))
        first.hidden_norm = torch.nn.RMSNorm(size, body.rms_norm_eps)
        model.fc = torch.nn.Linear(taps * size, size, bias=False)
        model.lm_head = torch.nn.Linear(size, self.config["draft_vocab_size"], bias=False)
        if self.config.get("norm_before_fc"):
            model.input_norm = torch.nn.RMSNorm(taps * size, body.rms_norm_eps)
        if self.config.get("fc_norm"):
            model.fc_norm = torch.nn.ModuleList(torch.nn.RMSNorm(size, body.rms_norm_eps) for _ in range(taps))
        return model

    def features(self, taps):
        if self.config.get("fc_norm"):
            pairs = zip(self.model.fc_norm, taps.chunk(len(self.layers), -1), strict=True)
            taps = torch.cat([norm(tap) for norm, tap in pairs], dim=-1)
        return self.model.fc(self.model.input_norm(taps) if self.config.get("norm_before_fc") else taps)

    def step(self, embedded, features):
        first, *others = self.model.layers
        positions = torch.arange(features.shape[1])
        rope, distance = self.model.rotary_emb(features, positions[None]), positions[:, None] - positions

        def attention(index):
            slides = (getattr(self.body, "layer_types", None) or [""] * 9)[index] == "sliding_attention"
            sees = (distance >= 0) & (distance < (self.body.sliding_window if slides else len(positions)))
            return {"position_embeddings": rope, "attention_mask": sees[None, None]}

        normed = first.hidden_norm(features)
        x = normed if self.config["norm_before_residual"] else features
        x = x + first.self_attn(torch.cat([first.input_layernorm(embedded), normed], dim=-1), **attention(0))[0]
        x = x + first.mlp(first.post_attention_layernorm(x))
        for index, layer in enumerate(others, 1):
            x = layer(x, **attention(index))
        return self.model.lm_head(self.model.norm(x)), self.model.norm(x) if self.config.get("norm_output") else x
