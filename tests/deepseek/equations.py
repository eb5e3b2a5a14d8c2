"""DeepSeek-V4 straight from its equations: one whole sequence at a time, in float64, with no cache and no ops of ours.

transformers has neither the cache's rounding nor the draft heads. Without those, a test holds this to transformers.
"""

import json
import math
from functools import cache

import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from scipy.linalg import hadamard

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], dtype=torch.float64)


def e4m3(code):
    exponent, fraction = code >> 3 & 15, (code & 7) / 8
    size = math.nan if code & 127 == 127 else (1 + fraction) * 2.0 ** (exponent - 7) if exponent else fraction / 64
    return -size if code & 128 else size


E4M3 = torch.tensor([e4m3(code) for code in range(127)], dtype=torch.float64)


def nearest(x, grid):
    """The nearest value of a symmetric grid. A tie goes to the even code."""
    above = torch.searchsorted(grid, x.abs().contiguous()).clamp(1, len(grid) - 1)
    up, down = grid[above] - x.abs(), x.abs() - grid[above - 1]
    return x.sign() * grid[torch.where((up < down) | ((up == down) & (above % 2 == 0)), above, above - 1)]


def quantise(x, group, grid, floor):
    groups = x.double().unflatten(-1, (-1, group))
    scale = 2 ** torch.log2(groups.abs().amax(-1, keepdim=True).clamp(min=floor) / grid[-1]).ceil()
    return (scale * nearest(groups / scale, grid)).flatten(-2)


def q8(key):
    """The cache keeps the rotary channels as bfloat16."""
    return torch.cat([quantise(key[..., :-64], 64, E4M3, 1e-4), key[..., -64:].bfloat16().double()], -1)


def q4(x):
    return quantise(x, 32, E2M1, 6 * 2.0**-126)


def mixed(x):
    return x.double() @ torch.tensor(hadamard(x.shape[-1])).double() / math.sqrt(x.shape[-1])


def rms(x):
    return x / (x.square().mean(-1, keepdim=True) + 1e-6).sqrt()


@cache
def network(folder, rounds=False):
    return Network(folder, rounds)


class Network:
    """Of an unquantised checkpoint. `rounds` turns on the rounding of the cache and the indexer."""

    def __init__(self, folder, rounds):
        self.c, self.rounds = json.loads((folder / "config.json").read_text()), rounds
        stored = {name: w for file in folder.glob("*.safetensors") for name, w in load_file(file).items()}
        self.w = {
            name.removesuffix(".weight"): w.double() if w.is_floating_point() else w for name, w in stored.items()
        }

    def linear(self, name, x):
        return x @ self.w[name].T

    def norm(self, name, x):
        return self.w[name] * rms(x)

    def rope(self, x, positions, ratio):
        i = torch.arange(32, dtype=torch.float64)
        frequencies = self.c["compress_rope_theta" if ratio else "rope_theta"] ** (-i / 32)
        if ratio:
            yarn, theta = self.c["rope_scaling"], self.c["compress_rope_theta"]
            length = yarn["original_max_position_embeddings"]
            low, high = (32 * math.log(length / (2 * math.pi * n)) / math.log(theta) for n in (32, 1))
            low, high = max(math.floor(low), 0), min(math.ceil(high), 63)
            ramp = ((i - low) / (high - low)).clamp(0, 1)
            frequencies = frequencies * (1 - ramp) + frequencies / yarn["factor"] * ramp
        turns = torch.exp(1j * positions[:, None] * frequencies).view(len(x), *[1] * (x.ndim - 2), 32)
        pairs = torch.view_as_complex(x[..., -64:].unflatten(-1, (32, 2)).contiguous())
        return torch.cat([x[..., :-64], torch.view_as_real(pairs * turns).flatten(-2)], -1)

    def keys(self, name, x, positions, ratio=0):
        keys = self.rope(self.norm(f"{name}.kv_norm", self.linear(f"{name}.wkv", x)), positions, ratio)
        return q8(keys) if self.rounds else keys

    def entries(self, name, x, ratio):
        """Not yet rounded."""
        size = len(self.w[f"{name}.norm"])
        v, s = self.linear(f"{name}.wkv", x), self.linear(f"{name}.wgate", x)
        s = s + self.w[f"{name}.ape"][torch.arange(len(x)) % ratio]
        pooled = x.new_zeros(len(x) // ratio, size)
        for j in range(len(pooled)):
            slots = [(t, slice(-size, None)) for t in range(ratio * j, ratio * (j + 1))]
            slots += [(t, slice(size)) for t in range(4 * j - 4, 4 * j) if ratio == 4 and j]
            values, scores = (torch.stack([each[slot] for slot in slots]) for each in (v, s))
            pooled[j] = (scores.softmax(0) * values).sum(0)
        return self.rope(self.norm(f"{name}.norm", pooled), ratio * torch.arange(len(pooled)), ratio)

    def chosen(self, name, x, latent, visible):
        heads, size = self.c["index_n_heads"], self.c["index_head_dim"]
        q = self.rope(self.linear(f"{name}.wq_b", latent).view(len(x), heads, size), torch.arange(len(x)), 4)
        k = self.entries(f"{name}.compressor", x, 4)
        q, k = (q4(mixed(q)), q4(mixed(k))) if self.rounds else (q, k)
        weights = self.linear(f"{name}.weights_proj", x) / math.sqrt(size * heads)
        scores = torch.einsum("th,thj->tj", weights, (q @ k.T).relu()).masked_fill(~visible, -math.inf)
        best = scores.topk(min(self.c["index_topk"], len(k))).indices
        return visible & torch.zeros_like(visible).scatter(1, best, True)

    def attention(self, name, x, ratio=0, context=None, floor=0):
        """With `context`, the features of the positions so far, `x` is a DSpark block. No key is below `floor`."""
        c, start = self.c, 0 if context is None else len(context)
        t, window = torch.arange(start, start + len(x)), c["sliding_window"]
        latent = self.norm(f"{name}.q_norm", self.linear(f"{name}.wq_a", x))
        q = self.rope(rms(self.linear(f"{name}.wq_b", latent).view(len(x), -1, c["head_dim"])), t, ratio)
        keys, seen = self.keys(name, x, t, ratio), (t <= t[:, None]) & (t > t[:, None] - window) & (t >= floor)
        if context is not None:
            keys = torch.cat([self.keys(name, context, torch.arange(start))[floor:][-window:], keys])
            seen = torch.ones(len(x), len(keys), dtype=torch.bool)
        if ratio and len(x) >= ratio:
            entries = self.entries(f"{name}.compressor", x, ratio)
            visible = torch.arange(len(entries)) < (t[:, None] + 1) // ratio
            visible = self.chosen(f"{name}.indexer", x, latent, visible) if ratio == 4 else visible
            keys, seen = torch.cat([keys, q8(entries) if self.rounds else entries]), torch.cat([seen, visible], 1)
        e = (q @ keys.T / math.sqrt(c["head_dim"])).exp() * seen[:, None]
        out = self.rope(e @ keys / (e.sum(2) + self.w[f"{name}.attn_sink"].exp())[..., None], -t, ratio)
        groups = self.w[f"{name}.wo_a"].unflatten(0, (c["o_groups"], -1))
        ranks = torch.einsum("tgi,gri->tgr", out.reshape(len(x), c["o_groups"], -1), groups)
        return self.linear(f"{name}.wo_b", ranks.flatten(1))

    def moe(self, name, x, ids):
        def expert(which, x):
            gate, up = self.linear(f"{name}.{which}.w1", x), self.linear(f"{name}.{which}.w3", x)
            return self.linear(f"{name}.{which}.w2", F.silu(gate.clamp(max=10)) * up.clamp(-10, 10))

        a = F.softplus(self.linear(f"{name}.gate", x)).sqrt()
        if f"{name}.gate.tid2eid" in self.w:
            experts = self.w[f"{name}.gate.tid2eid"][ids]
        else:
            experts = (a + self.w[f"{name}.gate.bias"]).topk(self.c["num_experts_per_tok"]).indices
        weights = torch.zeros_like(a).scatter(1, experts, a.gather(1, experts))
        weights, y = 1.5 * weights / weights.sum(1, keepdim=True), expert("shared_experts", x)
        for e in experts.unique().tolist():
            used = weights[:, e] > 0
            y[used] += weights[used, e, None] * expert(f"experts.{e}", x[used])
        return y

    def sublayer(self, name, kind, streams, function):
        b, s, eps = self.w[f"{name}.hc_{kind}_base"], self.w[f"{name}.hc_{kind}_scale"], self.c["hc_eps"]
        m = self.linear(f"{name}.hc_{kind}_fn", rms(streams.flatten(1)))
        pre, post = (s[0] * m[:, :4] + b[:4]).sigmoid() + eps, 2 * (s[1] * m[:, 4:8] + b[4:8]).sigmoid()
        mix = (s[2] * m[:, 8:] + b[8:]).view(-1, 4, 4).softmax(2) + eps
        mix = mix / (mix.sum(1, keepdim=True) + eps)
        for _ in range(19):
            mix = mix / (mix.sum(2, keepdim=True) + eps)
            mix = mix / (mix.sum(1, keepdim=True) + eps)
        y = function(self.norm(f"{name}.{kind}_norm", torch.einsum("ti,tid->td", pre, streams)))
        return post[:, :, None] * y[:, None] + torch.einsum("tij,tid->tjd", mix, streams)

    def block(self, name, streams, ids, ratio=0, context=None, floor=0):
        streams = self.sublayer(
            name, "attn", streams, lambda x: self.attention(f"{name}.attn", x, ratio, context, floor)
        )
        return self.sublayer(name, "ffn", streams, lambda x: self.moe(f"{name}.ffn", x, ids))

    def collapse(self, prefix, streams):
        m = self.linear(f"{prefix}hc_head_fn", rms(streams.flatten(1)))
        p = (self.w[f"{prefix}hc_head_scale"] * m + self.w[f"{prefix}hc_head_base"]).sigmoid() + self.c["hc_eps"]
        return torch.einsum("ti,tid->td", p, streams)

    def logits(self, streams, prefix=""):
        return self.linear("head", self.norm(f"{prefix}norm", self.collapse(prefix, streams)))

    def trunk(self, ids):
        """The streams after each layer."""
        after = [self.w["embed"][ids][:, None].expand(-1, 4, -1)]
        for i in range(self.c["num_hidden_layers"]):
            after.append(self.block(f"layers.{i}", after[-1], ids, self.c["compress_ratios"][i]))
        return after[1:]

    def mtp(self, trunk, ids, count, pick, floor=0):
        """Drafts after the anchor, which ends `ids`. `pick` takes logits and their position."""
        sources, ids = trunk[-1][: len(ids) - 1], list(ids)
        for _ in range(count):
            e = self.linear("mtp.0.e_proj", self.norm("mtp.0.enorm", self.w["embed"][ids[1:]]))
            joined = e[:, None] + self.linear("mtp.0.h_proj", self.norm("mtp.0.hnorm", sources))
            streams = self.block("mtp.0", joined, None, floor=floor)
            ids.append(pick(self.logits(streams[-1:], "mtp.0.")[0], len(ids)))
            sources = torch.cat([sources, streams[-1:]])
        return ids[-count:]

    def dspark(self, trunk, ids, count, pick, threshold=0, floor=0):
        """Likewise, up to the first draft whose confidence is below `threshold`."""
        c, chain = self.c, ids[-1:]
        taps = torch.cat([trunk[layer][: len(ids) - 1].mean(1) for layer in c["dspark_target_layer_ids"]], 1)
        features = self.norm("mtp.0.main_norm", self.linear("mtp.0.main_proj", taps))
        block = chain + [c["dspark_noise_token_id"]] * (max(c["dspark_block_size"], count) - 1)
        streams = self.w["embed"][block][:, None].expand(-1, 4, -1)
        for stage in range(3):
            streams = self.block(f"mtp.{stage}", streams, None, context=features, floor=floor)
        hidden, base = self.collapse("mtp.2.", streams), self.logits(streams, "mtp.2.")
        for i in range(count):
            latent = self.w["mtp.2.markov_head.markov_w1"][chain[-1]]
            if self.linear("mtp.2.confidence_head.proj", torch.cat([hidden[i], latent])).sigmoid() < threshold:
                break
            chain.append(pick(base[i] + self.linear("mtp.2.markov_head.markov_w2", latent), len(ids) + i))
        return chain[1:]
