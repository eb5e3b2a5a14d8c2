"""The references against transformers, plain mathematics and worked examples."""

import pytest
import torch
import torch.nn.functional as F
from scipy.stats import chisquare
from transformers import Qwen3Config
from transformers.generation import logits_process
from transformers.models.qwen3 import modeling_qwen3 as qwen3

from enfilade.kernels import layouts, reference
from enfilade.kernels.layouts import AT_LIMIT, GENERATED, IN_PROMPT, IS_STOP, LIVE, NOT_FINITE, STOPPED
from enfilade.kernels.reference.sampling import GAMMA, _mix, gumbel_noise
from tests.kernels.scenes import DEVICE, ints, make_plan, make_rotation, make_rows, make_sampling, randn

CONFIG = Qwen3Config(hidden_size=24, intermediate_size=40, num_attention_heads=6, num_key_value_heads=2, head_dim=16)


def their_norm(weight):
    norm = qwen3.Qwen3RMSNorm(len(weight), eps=1e-2)
    norm.weight.data = weight
    return norm


def test_norm_and_mlp_match_transformers():
    residual, update, gain = randn(5, 24), randn(5, 24), randn(24)
    mlp, total = qwen3.Qwen3MLP(CONFIG).to(DEVICE).requires_grad_(False), residual + update
    x = reference.add_norm(residual, update, gain, 1e-2)
    x = reference.gated_linear(x, torch.cat([mlp.gate_proj.weight, mlp.up_proj.weight]), None)
    torch.testing.assert_close(reference.linear(x, mlp.down_proj.weight, None, None), mlp(their_norm(gain)(total)))
    assert torch.equal(residual, total)


def test_embedding_shards_add_up_to_the_table():
    table, ids = randn(11, 6), ints([0, 3, 4, 10])
    assert torch.equal(reference.embed(ids, table[:4], 0) + reference.embed(ids, table[4:], 4), F.embedding(ids, table))


def test_paged_chunks_and_a_round_match_unpaged_attention():
    qkv, q_norm, k_norm = randn(23, 10 * 16), randn(16), randn(16)
    rows, cache = make_rows([19], page_size=4), torch.full((15, 2, 2, 4, 16), torch.nan, device=DEVICE)
    pieces = []
    plans = [make_plan(chunks=[(1, 0, 7)]), make_plan(chunks=[(1, 7, 11)]), make_plan([1], 5)]
    for plan, part in zip(plans, qkv.split([7, 11, 5]), strict=True):
        batch = reference.prepare(rows, plan, 4)
        q = reference.rope_store(part, cache, batch, make_rotation(23, 16), q_norm, k_norm, 1e-2)
        pieces.append(reference.paged_attention(q, cache, batch, 0.25))

    q, k, v = qkv.view(1, 23, 10, 16).transpose(1, 2).split([6, 2, 2], dim=1)
    cos, sin = qwen3.Qwen3RotaryEmbedding(CONFIG).to(DEVICE)(q, torch.arange(23, device=DEVICE)[None])
    q, k = qwen3.apply_rotary_pos_emb(their_norm(q_norm)(q), their_norm(k_norm)(k), cos, sin)
    expected = F.scaled_dot_product_attention(q, k.repeat_interleave(3, 1), v.repeat_interleave(3, 1), is_causal=True)
    torch.testing.assert_close(torch.cat(pieces), expected[0].transpose(0, 1).flatten(1), atol=2e-5, rtol=1e-4)


def test_prepare_worked_example():
    rows = make_rows([4, 6, 9], max_drafts=2, page_size=4)
    rows.page_table[:] = torch.arange(rows.page_table.numel()).view(4, 4)
    rows.limit[2] = 8
    batch = reference.prepare(rows, make_plan([1, 2, 0], 3, [(3, 7, 2)], sampled_chunks=1), 4)
    assert [batch.first.tolist(), batch.counts.tolist()] == [[3, 5, 0, 7], [3, 2, 0, 2]]
    assert batch.depth.tolist() == [3, 2, 0, 1]
    assert batch.positions.tolist() == [3, 4, 5, 5, 6, 0, 0, 0, 0, 7, 8]
    assert batch.slots.tolist() == [19, 20, 21, 37, 38, 0, 0, 0, 0, 55, 56]
    tokens, drafts = rows.tokens.tolist(), rows.drafts.tolist()
    assert batch.ids.tolist() == [tokens[1][3], *drafts[1], tokens[2][5], drafts[2][0], 0, 0, 0, 0, *tokens[3][7:9]]


@pytest.mark.parametrize(
    ("picks", "twist", "tokens", "finish"),
    [
        ([5, 6, 7], None, [5, 6, 7], LIVE),
        ([5, 8, 7], None, [5, 8], LIVE),
        ([5, -1, 7], None, [5], NOT_FINITE),
        ([5, 6, 7], "stop", [5, 6], STOPPED),
        ([5, 6, 7], "limit", [5, 6], AT_LIMIT),
        ([5, 6, 7], "single", [5], LIVE),
        ([1, 2, 3], "forced", [5, 2], LIVE),
    ],
)
def test_verify_and_commit_worked_examples(picks, twist, tokens, finish):
    rows = make_rows([4], max_drafts=2)
    sampling = make_sampling(rows, 50, single=twist == "single", forced=twist == "forced")
    rows.drafts[1], rows.tokens[1, 4], rows.script_end[1] = ints([5, 6]), 5, 5
    rows.limit[1] = 6 if twist == "limit" else 16
    sampling.marks[1, 6] = IS_STOP * (twist == "stop")
    commit = reference.verify(ints([picks]), rows, sampling, reference.prepare(rows, make_plan([1], 3), 16))
    assert (sampling.marks[1] // GENERATED).nonzero().flatten().tolist() == sorted(tokens)

    rows.generation[1] += 1
    reference.apply_commit(rows, commit)
    assert rows.length[1] == 4
    commit[0, layouts.GENERATION] += 1
    reference.apply_commit(rows, commit)
    assert (rows.tokens[1, 4 : rows.length[1]].tolist(), rows.finish[1]) == (tokens, finish)


def test_ngram_drafts_match_a_naive_search():
    rows = make_rows([1, 2, 3, *range(4, 60, 2)], vocabulary=4)
    drafts, counts = reference.ngram_draft(rows, ints(range(1, 32)), 2, 4)
    for row in range(1, 32):
        text = rows.tokens[row, : rows.length[row]].tolist()
        ends = [end for n in (2, 3, 4) for end in range(n, len(text)) if text[end - n : end] == text[-n:]]
        expected = (text[ends[-1] :] * 4)[:4] if ends else [0] * 4
        assert (drafts[row - 1].tolist(), counts[row - 1]) == (expected, 4 * bool(ends))
    assert 0 < counts.count_nonzero() < 31


def picks_of(logits, rows, sampling):
    batch = reference.prepare(rows, make_plan(range(1, len(logits) + 1), logits.shape[1]), 16)
    return reference.sample(logits, rows, sampling, batch, None)


@pytest.mark.parametrize(("min_p", "top_k", "top_p"), [(0.2, 0, 1.0), (0.0, 4, 1.0), (0.0, 0, 0.6), (0.05, 9, 0.7)])
def test_filters_match_transformers(min_p, top_k, top_p):
    rows, logits = make_rows([3] * 200), randn(200, 50)
    sampling = make_sampling(rows, 50, temperature=0.8, min_p=min_p, top_k=top_k, top_p=top_p)
    scores = logits_process.MinPLogitsWarper(min_p)(None, logits_process.TemperatureLogitsWarper(0.8)(None, logits))
    scores = logits_process.TopPLogitsWarper(top_p)(None, logits_process.TopKLogitsWarper(top_k or 50)(None, scores))
    noise = gumbel_noise(sampling.seed[1:, None], 3, torch.arange(50, device=DEVICE))
    assert picks_of(logits[:, None], rows, sampling)[:, 0].tolist() == (scores + noise).argmax(1).tolist()


def test_penalties_match_transformers_and_count_accepted_drafts():
    rows, logits = make_rows([8] * 100, max_drafts=2, vocabulary=12), randn(100, 3, 12) - 1
    penalties = {"repetition_penalty": 1.7, "frequency_penalty": 0.3, "presence_penalty": 0.2}
    sampling = make_sampling(rows, 12, adjusted=1, bias=randn(101, 12), min_length=9, **penalties)
    text = torch.cat([rows.tokens[1:, :8], rows.drafts[1:]], 1).long()
    sampling.marks[1:] = F.one_hot(text[:, :4], 12).amax(1) * IN_PROMPT + F.one_hot(text[:, 4:8], 12).sum(1) * GENERATED
    sampling.marks[:, 0] |= IS_STOP
    picks = picks_of(logits, rows, sampling)
    for j in range(3):
        so_far = text[:, : 8 + j]
        scores = logits_process.RepetitionPenaltyLogitsProcessor(1.7)(so_far, logits[:, j] + sampling.bias[1:])
        generated = F.one_hot(so_far[:, 4:], 12).sum(1)
        scores = scores - 0.3 * generated - 0.2 * (generated > 0)
        scores = logits_process.MinLengthLogitsProcessor(9, [0], device=DEVICE)(so_far, scores)
        assert picks[:, j].tolist() == scores.argmax(1).tolist()


def test_the_generator_is_splitmix64():
    outputs = _mix(1234567 + torch.arange(1, 3) * GAMMA)
    assert outputs.tolist() == [6457827717110365317, 3203168211198807973]


@pytest.mark.parametrize("varied", ["seed", "position"])
def test_gumbel_picks_follow_softmax(varied):
    logits, ids = torch.linspace(-2, 2, 12), torch.arange(12)
    if varied == "seed":
        noise = gumbel_noise(torch.arange(100_000)[:, None], 5, ids)
    else:
        noise = torch.stack([gumbel_noise(torch.tensor(1), position, ids) for position in range(3000)])
    seen = (logits + noise).argmax(1).bincount(minlength=12)
    assert chisquare(seen, logits.double().softmax(0) * len(noise)).pvalue > 1e-3
