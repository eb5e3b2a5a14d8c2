"""The proposals of block drafters against their own implementations. The final text would hide a broken drafter."""

from dataclasses import replace

import pytest
import torch

from enfilade.kernels.reference.sampling import gumbel_noise
from tests.checkpoints import VOCAB_SIZE, write_tiny
from tests.oracle import random_ids
from tests.runtime.drafters.oracles import Oracle
from tests.runtime.drafters.tiny import BODY, DRAFTS, MARKOV, WINDOW, Traced, save, tiny_config
from tests.runtime.helpers import greedy_params

PROMPT = random_ids(0, 4 * WINDOW + 3)


def full(*values):
    return pytest.param(values, marks=pytest.mark.full)


def assert_plays(llm, plays):
    results = llm.run(
        [replace(request, request_id=f"{request.request_id} {llm.engine.stats().steps}") for request, _ in plays]
    )
    for result, (_, wanted) in zip(results, plays, strict=True):
        assert llm.rounds(result)[: len(wanted)] == wanted
    return results


@pytest.fixture(
    scope="module",
    params=[
        *((kind, 1, 1) for kind in DRAFTS),
        ("dflash2", 2, 2),
        full("dflash", 2, 2),
        full("dspark", 2, 2),
        full("dflash", 4, 1),
        full("dflash2", 1, 3),
    ],
    ids=lambda case: "{}-pp{}-tp{}".format(*case),
)
def pair(request, tiny_qwen3, tmp_path_factory):
    (kind, pp, tp), folder = request.param, tmp_path_factory.mktemp("drafter")
    oracle = Oracle(tiny_config(kind), tiny_qwen3)
    with Traced(
        tiny_qwen3, oracle.save(folder), folder / "trace", DRAFTS[kind], pp=pp, tp=tp, max_num_batched_tokens=64
    ) as llm:
        yield oracle, llm


def test_proposals_equal_the_oracles_round_after_round(pair):
    oracle, llm = pair
    plays = [oracle.play(prompt, 8) for prompt in (PROMPT, [7], random_ids(1, 130))]
    assert len({tuple(drafts) for _, drafts, _ in plays[0][1]}) > 5
    assert [result.cached_tokens for result in assert_plays(llm, plays)] == [0, 0, 0]


def test_a_prefix_hit_keeps_the_drafters_context(pair):
    oracle, llm = pair
    prompt = random_ids(2, 301)
    play = oracle.play(prompt, 4)
    (cold,) = assert_plays(llm, [play])
    llm.generate([random_ids(3, 60)], greedy_params(3))
    (warm,) = assert_plays(llm, [play])
    assert (cold.cached_tokens, warm.cached_tokens) == (0, 288)

    history = prompt + cold.token_ids
    (next_turn,) = assert_plays(llm, [oracle.play([*history, 5, 6], 3)])
    slides = "sliding_window" in oracle.config
    assert (len(history) - 1) % 16, "the answer must end inside a page"
    assert next_turn.cached_tokens == (len(history) - 1 if slides else len(history) // 16 * 16)

    branches = [assert_plays(llm, [oracle.play(prompt[:100] + random_ids(seed, 30), 2)])[0] for seed in (4, 5)]
    assert [branch.cached_tokens for branch in branches] == [0 if slides else 96, 96]


def test_the_feature_sum_is_right_before_its_norm(pair):
    oracle, llm = pair
    llm.engine.reset_prefix_cache()
    llm.engine.ranks.call("watch_features")
    llm.generate([PROMPT], greedy_params(1))
    found = [features for features in llm.engine.ranks.call("watch_features") if features is not None]
    assert len(found) == llm.engine.config.options.tensor_parallel_size
    for features in found:
        torch.testing.assert_close(
            torch.tensor(features), oracle.model.fc(oracle.taps(PROMPT))[0], atol=1e-4, rtol=1e-4
        )


@pytest.fixture
def check(tiny_qwen3, tmp_path):
    """Run a checkpoint on one rank, and compare it with an oracle."""

    def run(oracle, drafts, config=None, tensors=None, target=tiny_qwen3, prompts=(PROMPT,), **options):
        folder = save(tmp_path / "drafter", config or oracle.config, tensors or oracle.tensors())
        with Traced(target, folder, tmp_path / "trace", drafts, **options) as llm:
            return [assert_plays(llm, [oracle.play(prompt, 4, drafts)])[0] for prompt in prompts]

    return run


SCALED = {"input_embedding_scale": 3.0, "output_multiplier": 0.5, "final_logit_softcapping": 2.0}
VARIANTS = {
    "fewer drafts than the block gives": ("dflash2", 3, {}, {}),
    "scales and a soft cap": ("dflash2", 7, SCALED, {}),
    "three taps in the convolution": ("dflash2", 7, {"conv_kernel_size": 3, "selector_top_k": 5}, {}),
    "a window inside the block": ("dflash2", 7, {}, {"sliding_window": 3}),
    "causal throughout": ("dflash", 5, {}, {"is_causal": True}),
    "the embedding as a tap, and a tap twice": ("dflash", 5, {"target_layer_ids": [-1, 2, 2]}, {}),
    "biases and YaRN": (
        *("dflash", 5, {}),
        {
            "attention_bias": True,
            "rope_parameters": {
                "rope_type": "yarn",
                "rope_theta": 300.0,
                "factor": 4.0,
                "original_max_position_embeddings": 256,
            },
        },
    ),
    "a gated Markov head": ("dspark", 7, {"markov_head_type": "gated"}, {}),
    "a recurrent Markov head": ("dspark", 7, {"markov_head_type": "rnn"}, {}),
}


@pytest.mark.parametrize("name", VARIANTS)
def test_variants(tiny_qwen3, check, name):
    kind, drafts, nested, top = VARIANTS[name]
    check(Oracle(tiny_config(kind, nested, **top), tiny_qwen3), drafts)


@pytest.mark.parametrize(
    "case", [("dflash2", 1, 1), full("dflash2", 2, 2), full("dflash", 1, 4), full("dspark", 1, 2)], ids=str
)
def test_proposals_are_right_under_batch_invariance(tiny_qwen3, tmp_path, case):
    kind, pp, tp = case
    oracle, options = Oracle(tiny_config(kind), tiny_qwen3), {"pp": pp, "tp": tp, "batch_invariant": True}
    with Traced(tiny_qwen3, oracle.save(tmp_path), tmp_path / "trace", DRAFTS[kind], **options) as llm:
        assert_plays(llm, [oracle.play(PROMPT, 4)])


def test_taps_see_the_products_that_add_themselves(tiny_qwen3, check, monkeypatch):
    monkeypatch.setattr("enfilade.runtime.layers.linear.FUSED_ADD_ROWS", 2)
    check(Oracle(tiny_config("dflash"), tiny_qwen3), DRAFTS["dflash"])


def test_default_taps_and_a_tied_llama_target(tmp_path, check):
    target = write_tiny(
        tmp_path / "llama",
        "llama",
        num_attention_heads=2,
        num_key_value_heads=1,
        num_hidden_layers=9,
        tie_word_embeddings=True,
    )
    config = tiny_config("dflash", num_target_layers=9) | {"dflash_config": {"mask_token_id": 19}}
    check(Oracle(config, target), 5, target=target)


def test_deepspecs_schema(tiny_qwen3, check):
    """Its keys are at the top level, and its copies of the target's tables are skipped."""
    oracle = Oracle(tiny_config("dspark"), tiny_qwen3)
    config = BODY | MARKOV | {"architectures": ["Qwen3DSparkModel"], "num_anchors": 512, "block_size": 7}
    config |= {"mask_token_id": 19, "target_layer_ids": [3, 0, 1]}
    copies = {"embed_tokens.weight": oracle.embedding.weight.data, "lm_head.weight": oracle.head.weight.data}
    check(oracle, 7, config, oracle.tensors() | copies)


def speculators_config(oracle, kind, **keys):
    nested = {
        k: v for k, v in oracle.config["dflash_config"].items() if k not in ("target_layer_ids", "projector_type")
    }
    body = {
        key: value for key, value in oracle.config.items() if key in BODY or "sliding" in key or key == "layer_types"
    }
    config = {"speculators_model_type": kind, "architectures": ["DFlashDraftModel"], "transformer_layer_config": body}
    return config | nested | {"aux_hidden_state_layer_ids": [4, 1, 2], "block_size": oracle.model.block_size} | keys


@pytest.mark.parametrize("kind", DRAFTS)
def test_speculators_schema(tiny_qwen3, check, kind):
    """Its layer ids are one higher, and its layout may show only in the count of drafts."""
    oracle = Oracle(tiny_config(kind), tiny_qwen3)
    proposals = {"proposal_methods": [{"speculative_tokens": DRAFTS[kind]}]}
    check(oracle, DRAFTS[kind], speculators_config(oracle, kind, speculators_config=proposals))


def test_a_reduced_vocabulary_with_its_own_tables(tiny_qwen3, check):
    oracle, generator = Oracle(tiny_config("dflash"), tiny_qwen3), torch.Generator().manual_seed(0)
    kept = torch.arange(VOCAB_SIZE) % 3 == 1
    ids, embedding, head = kept.nonzero()[:, 0], *torch.randn(2, VOCAB_SIZE, 56, generator=generator)
    oracle.embedding, oracle.head = lambda x: embedding[x], lambda x: (x @ head.T).masked_fill(~kept, -torch.inf)
    own = {
        "embed_tokens.weight": embedding.clone(),
        "lm_head.weight": head[ids],
        "d2t": ids - torch.arange(len(ids)),
        "t2d": kept,
    }
    check(oracle, 5, speculators_config(oracle, "dflash", draft_vocab_size=len(ids)), oracle.tensors() | own)


@pytest.mark.parametrize("kind", ["dflash", "dflash2"])
def test_no_drafter_state_outlives_its_request(tiny_qwen3, check, kind):
    check(Oracle(tiny_config(kind), tiny_qwen3), DRAFTS[kind], prompts=[random_ids(0, 200), [4, 5]], max_num_seqs=1)


def test_an_evicted_checkpoint_is_recomputed(tiny_qwen3, check):
    ring = 2 * 2 * 2 * (WINDOW + 7) * 32 * 4
    prompts = [PROMPT, PROMPT, random_ids(1, 40), PROMPT]
    results = check(Oracle(tiny_config("dflash2"), tiny_qwen3), 7, prompts=prompts, prefix_checkpoint_bytes=2 * ring)
    assert [result.cached_tokens for result in results] == [0, 32, 0, 0]


def test_preemption_keeps_the_proposals(tiny_qwen3, tmp_path):
    oracle = Oracle(tiny_config("dflash"), tiny_qwen3)
    with Traced(
        tiny_qwen3, oracle.save(tmp_path), tmp_path / "trace", 5, num_gpu_blocks_override=30, block_size=4
    ) as llm:
        prompts = [random_ids(seed, 20) for seed in range(4)]
        results = llm.generate(prompts, greedy_params(30))
        assert llm.engine.stats().preemptions > 0
    for prompt, result in zip(prompts, results, strict=True):
        for position, drafts, _ in llm.rounds(result)[::3]:
            assert drafts == oracle.propose((prompt + result.token_ids)[: position + 1])[: len(drafts)]


@pytest.mark.parametrize("with_markov", [True, False])
def test_drafts_end_before_the_first_that_dspark_doubts(plain, tiny_qwen3, tmp_path, with_markov):
    oracle = Oracle(tiny_config("dspark", {"confidence_head_with_markov": with_markov}), tiny_qwen3)

    def judged(tokens):
        proposal = oracle.propose(tokens)
        previous = torch.tensor([tokens[-1:] + proposal[:-1]])
        return proposal, oracle.model.predict_confidence(oracle.hidden(tokens), prev_token_ids=previous)[0].sigmoid()

    text = PROMPT + plain.generate([PROMPT], greedy_params(30))[0].token_ids
    lowest = sorted(judged(text[: len(PROMPT) + end])[1].min().item() for end in range(1, 11))
    threshold = (lowest[4] + lowest[5]) / 2
    with Traced(tiny_qwen3, oracle.save(tmp_path), tmp_path / "trace", 7, {"confidence_threshold": threshold}) as llm:
        (result,) = llm.generate([PROMPT], greedy_params(30))
    counts = set()
    for position, drafts, _ in llm.rounds(result)[:20]:
        proposal, confidence = judged((PROMPT + result.token_ids)[: position + 1])
        assert drafts == proposal[: int((confidence >= threshold).cumprod(0).sum())]
        counts.add(len(drafts))
    assert len(counts) > 1


@pytest.mark.parametrize("kind", DRAFTS)
def test_sampled_proposals_are_the_oracles_scores_plus_the_targets_noise(tiny_qwen3, tmp_path, kind):
    oracle, temperature, seed = Oracle(tiny_config(kind), tiny_qwen3), 1.5, 9
    with Traced(tiny_qwen3, oracle.save(tmp_path), tmp_path / "trace", DRAFTS[kind]) as llm:
        (result,) = llm.generate([PROMPT], greedy_params(20, temperature=temperature, seed=seed))
    for position, drafts, _ in llm.rounds(result)[:6]:
        tokens = (PROMPT + result.token_ids)[: position + 1]
        assert len(drafts) == DRAFTS[kind]
        for j, scores in enumerate(oracle.scores(tokens, drafts)):
            noise = gumbel_noise(torch.tensor(seed), position + 1 + j, torch.arange(VOCAB_SIZE))
            assert drafts[j] == (scores / temperature + noise).argmax()


def test_drafting_stops_at_the_end_of_the_drafters_positions(plain, tiny_qwen3, tmp_path):
    oracle = Oracle(tiny_config("dflash", max_position_embeddings=64), tiny_qwen3)
    prompts, params = [random_ids(0, 100), random_ids(1, 55), random_ids(2, 125)], greedy_params(14)
    with Traced(tiny_qwen3, oracle.save(tmp_path), tmp_path / "trace", 5, max_model_len=128) as llm:
        past, crossing, at_limit = llm.generate(prompts, params)
    wanted = [result.token_ids for result in plain.generate(prompts, params)]
    assert [past.token_ids, crossing.token_ids, at_limit.token_ids] == [wanted[0], wanted[1], wanted[2][:3]]
    assert past.draft_tokens == 0
    assert all(len(drafts) == max(0, min(5, 63 - position)) for position, drafts, _ in llm.rounds(crossing))


def test_float16_survives_features_and_updates_past_its_range(tiny_qwen3, tmp_path):
    oracle = Oracle(tiny_config("dflash"), tiny_qwen3)
    for module in (oracle.model.fc, oracle.model.layers[1].mlp.down_proj, oracle.model.layers[1].self_attn.o_proj):
        module.weight.data *= 50_000 / module.weight.data.abs().max()
    assert oracle.model.fc(oracle.taps(PROMPT)).abs().max() > 2 * 65504
    request, wanted = oracle.play(PROMPT, 1)
    with Traced(tiny_qwen3, oracle.save(tmp_path), tmp_path / "trace", 5, dtype="float16") as llm:
        assert llm.rounds(llm.run([request])[0])[:1] == wanted
