"""A small model as the drafter: its proposals against transformers', and what is refused."""

import json
import random
import signal
from dataclasses import replace

import psutil
import pytest

from enfilade import LLM, Request, SamplingParams
from enfilade.runtime.config.options import EngineOptions
from enfilade.runtime.config.resolve import resolve
from enfilade.runtime.drafters.autoregressive.draft_model import DraftModel
from enfilade.runtime.driver.draft_length import DraftLength
from enfilade.runtime.errors import ConfigError
from tests.checkpoints import VOCAB_SIZE, edit_json, edit_weights, write_tiny
from tests.families.tiny import write_family
from tests.oracle import random_ids
from tests.quantized.writers import by_encoder
from tests.runtime.drafters.draft_models import (
    HOT,
    PARAMS,
    PROMPTS,
    SMALL,
    assert_proposes_as_transformers,
    drafting,
    set_lengths,
    write_sibling,
)
from tests.runtime.drafters.narrow import PENALTIES
from tests.runtime.helpers import assert_same_logprobs, greedy_params, ids_of
from tests.runtime.outages import eight_requests, through_fault

full = pytest.mark.full
OTHER_SHAPE = {"seed": 5, "num_hidden_layers": 2, "hidden_size": 40, "num_attention_heads": 4, "num_key_value_heads": 2}


@pytest.fixture(scope="module")
def sibling(tiny_qwen3, tmp_path_factory):
    return write_sibling(tiny_qwen3, tmp_path_factory.mktemp("sibling"))


@pytest.fixture(scope="module")
def llm(tiny_qwen3, sibling, tmp_path_factory):
    trace = tmp_path_factory.mktemp("trace") / "rounds"
    padding = {"worker_cls": "tests.probes:PaddingWorker", "max_num_batched_tokens": 96}
    with drafting(tiny_qwen3, sibling, trace, 3, **padding) as llm:
        llm.engine.ranks.call("poison")
        yield llm


@pytest.fixture(scope="module")
def automatic(tiny_qwen3, sibling, tmp_path_factory):
    with drafting(tiny_qwen3, sibling, tmp_path_factory.mktemp("trace") / "rounds", None) as llm:
        yield llm


def check(llm, drafter, plain=None, prompts=PROMPTS, params=PARAMS):
    """Returns the results, and how many drafts each round accepted."""
    results = llm.generate(prompts, params)
    if plain:
        assert ids_of(results) == ids_of(plain.generate(prompts, params))
    return results, assert_proposes_as_transformers(llm, drafter, prompts, params, results)


def start_afresh(llm):
    llm.engine.reset_prefix_cache()
    llm.engine.ranks.call("poison")


def assert_hits_lose_nothing(llm, drafter, results, prompts=PROMPTS):
    """The next turns go on from each answer's end, and with another token from its last whole page."""
    chats = [prompt + result.token_ids for prompt, result in zip(prompts, results, strict=True)]
    cached = [(len(chat) - 1) // 4 * 4 for chat in chats]
    turns = [
        [*chat, 7, 8] if i % 2 else [*chat[:end], 9] for i, (chat, end) in enumerate(zip(chats, cached, strict=True))
    ]
    params = [SamplingParams(seed=1, temperature=i % 2, max_tokens=7, ignore_eos=True) for i in range(len(turns))]
    again, _ = check(llm, drafter, None, turns, params)
    assert [result.cached_tokens for result in again] == cached


def test_proposals_after_chunks_rejections_full_acceptances_and_hits(llm, sibling, plain):
    prompts = [*PROMPTS[2:], random_ids(4, 100), PROMPTS[0]]
    results, accepted = check(llm, sibling, plain, prompts)
    assert set(accepted) == {0, 1, 2, 3} and llm.engine.ranks.call("padded_steps")[0] > 0
    assert_hits_lose_nothing(llm, sibling, results, prompts)


def test_a_hit_on_the_pages_of_a_round_that_stopped_at_its_last_token(llm, sibling):
    """The drafter has not read its own last draft when the row finishes."""
    prompt = random_ids(9, 8)
    for seed in range(40):
        params = SamplingParams(seed=seed, temperature=2 * HOT, max_tokens=5, ignore_eos=True)
        start_afresh(llm)
        if (results := llm.generate([prompt], params))[0].accepted_tokens == 3:
            return assert_hits_lose_nothing(llm, sibling, results, [prompt])
    pytest.fail("no seed had all three drafts accepted")


def test_sampling_options_grammars_and_the_context_limit_change_nothing(llm, plain):
    settings = [
        {"temperature": 0, "min_tokens": 9, "stop_token_ids": list(range(60)), "logprobs": 2, **PENALTIES},
        {"temperature": HOT, "top_k": 40, "top_p": 0.9, "min_p": 0.02, "logit_bias": {5: 2.0}, "n": 2, **PENALTIES},
        {"temperature": HOT, "structured_outputs": {"regex": "[a-zA-Z ]{5}[0-9][ -~]{6}"}},
        {"temperature": HOT, "allowed_token_ids": list(range(200))},
    ]
    params = [SamplingParams(seed=3, max_tokens=14, **each) for each in settings]
    results, wanted = llm.generate(PROMPTS, params), plain.generate(PROMPTS, params)
    assert ids_of(results) == ids_of(wanted) and results[-1].accepted_tokens
    assert_same_logprobs(results[0].logprobs, wanted[0].logprobs)
    nearly_full = [random_ids(0, 122)]
    assert ids_of(llm.generate(nearly_full, greedy_params(9))) == ids_of(plain.generate(nearly_full, greedy_params(6)))


def test_forced_rounds_and_requests_without_drafts_leave_the_drafter_right(llm, sibling):
    start_afresh(llm)
    (forced,) = llm.run([Request(PROMPTS[3], PARAMS[3], single_token=True)])
    assert set(assert_proposes_as_transformers(llm, sibling, PROMPTS[3:], PARAMS[3:], [forced])) == {0}
    undrafted = llm.run([Request(PROMPTS[2], PARAMS[2], speculate=False)])
    assert_hits_lose_nothing(llm, sibling, undrafted, PROMPTS[2:3])


def test_proposals_stay_right_through_every_change_of_length(automatic, sibling, plain, monkeypatch):
    lengths = [length for length in random.Random(0).choices((0, 0, 0, 1, 3, 5), k=100) for _ in range(2)]
    set_lengths(monkeypatch, lambda step_id: lengths[step_id % len(lengths)])
    start_afresh(automatic)
    results, _ = check(automatic, sibling, plain)
    assert {len(drafts) for result in results for _, drafts, _ in automatic.rounds(result)} >= {0, 1, 3}


def test_at_length_zero_the_drafter_rests_and_a_hit_still_loses_nothing(automatic, sibling, monkeypatch):
    passes, read = [], DraftModel._read
    monkeypatch.setattr(DraftModel, "_read", lambda self, step: passes.append(step.batch.plan) or read(self, step))
    monkeypatch.setattr(DraftLength, "drafts", lambda self, _: self.length > 0)  # No probes.
    set_lengths(monkeypatch, lambda _: 0)
    automatic.generate([[5]], greedy_params(2))
    passes.clear()
    start_afresh(automatic)
    prompts = PROMPTS[2:]
    results = automatic.generate(prompts, greedy_params(26))
    assert sum(plan.num_tokens for plan in passes) == sum(map(len, prompts))

    set_lengths(monkeypatch, lambda _: 3)
    assert_hits_lose_nothing(automatic, sibling, results, prompts)
    assert max(plan.num_tokens for plan in passes) == SMALL["max_num_batched_tokens"]
    passes.clear()
    (again,) = automatic.generate([prompts[0] + results[0].token_ids], greedy_params(1))
    unread = len(prompts[0]) + 26 - again.cached_tokens
    assert sum(plan.num_tokens for plan in passes if not plan.num_rounds) == unread, "a backlog is read only once"


@pytest.mark.parametrize("vocab_size", [VOCAB_SIZE + 83, pytest.param(VOCAB_SIZE - 21, marks=full)])
def test_other_padding_and_fewer_positions_under_preemption(tiny_qwen3, plain, tmp_path, vocab_size):
    changes = {"vocab_size": vocab_size, "max_position_embeddings": 56, "tie_word_embeddings": True}
    drafter = write_tiny(tmp_path / "drafter", "llama", **OTHER_SHAPE, **changes)
    # transformers cannot embed a padding id that the drafter lacks, so the target is kept from picking one.
    params = [replace(each, allowed_token_ids=list(range(min(vocab_size, VOCAB_SIZE)))) for each in PARAMS]
    with drafting(tiny_qwen3, drafter, tmp_path / "trace", 4, num_gpu_blocks_override=17, max_model_len=68) as llm:
        results, _ = check(llm, drafter, plain, params=params)
        assert llm.engine.stats().preemptions
        assert max(anchor + len(drafts) for anchor, drafts, _ in llm.rounds(results[1]) if drafts) == 55
        short = replace(PARAMS[1], max_tokens=6)
        padded = [[VOCAB_SIZE - 1, *random_ids(0, 57)], [VOCAB_SIZE - 1]]
        assert ids_of(llm.generate(padded, short)) == ids_of(plain.generate(padded, short))


@full
@pytest.mark.parametrize("name", ["glm4_moe", "minimax_m2", "ministral3", "qwen3_vl_moe"])
def test_each_family_with_full_attention_drafts(tiny_qwen3, plain, tmp_path, name):
    drafter = write_family(tmp_path / "drafter", name, multimodal=name == "ministral3")
    with drafting(tiny_qwen3, drafter, tmp_path / "trace", 2) as llm:
        check(llm, drafter, plain, PROMPTS[1:3], PARAMS[1:3])


@full
@pytest.mark.parametrize("name", ["gemma3", "gpt_oss", "qwen3_5_moe"])
def test_targets_with_windows_or_state_of_their_own(sibling, tmp_path, monkeypatch, name):
    """The hybrid's hits end at a snapshot inside a page, which the drafter has skipped."""
    target = write_family(tmp_path / "target", name)
    options = {"prefix_checkpoint_bytes": 2**22, "num_gpu_blocks_override": 1024}
    with (
        LLM(target, show_progress=False, **SMALL | options) as plain,
        drafting(target, sibling, tmp_path / "trace", None, **options) as llm,
    ):
        llm.engine.ranks.call("poison")
        set_lengths(monkeypatch, lambda step_id: 3 if step_id < 9 else 0)
        results, _ = check(llm, sibling, plain)
        set_lengths(monkeypatch, lambda _: 3)
        turns = [[*prompt, *result.token_ids, 7] for prompt, result in zip(PROMPTS, results, strict=True)]
        again, _ = check(llm, sibling, None, turns)
        wanted = plain.generate(turns, PARAMS)
    assert [(each.token_ids, each.cached_tokens) for each in again] == [(w.token_ids, w.cached_tokens) for w in wanted]
    assert all(each.cached_tokens for each in again)


@full
@pytest.mark.parametrize("encoding", ["awq", "fp8 tensor"])
def test_a_quantised_drafter(tiny_qwen3, plain, tmp_path, encoding):
    sizes = {"hidden_size": 128, "intermediate_size": 256, "head_dim": 32}
    source = write_tiny(tmp_path / "source", "qwen2", tokenizer=False, **OTHER_SHAPE | sizes)
    written = by_encoder(source, tmp_path / "drafter", {r".*layers\.\d+\..*_proj": encoding})
    with drafting(tiny_qwen3, written.folder, tmp_path / "trace", 2) as llm:
        check(llm, written.twin, plain, PROMPTS[1:3], PARAMS[1:3])


@full
def test_batch_invariance_keeps_every_bit(tiny_qwen3, sibling, tmp_path):
    params = [replace(each, logprobs=1) for each in PARAMS[2:]]
    with LLM(tiny_qwen3, batch_invariant=True, show_progress=False, **SMALL) as plain:
        wanted = plain.generate(PROMPTS[2:], params)
    with drafting(tiny_qwen3, sibling, tmp_path / "trace", 3, batch_invariant=True) as llm:
        results, _ = check(llm, sibling, None, PROMPTS[2:], params)
    assert [result.logprobs for result in results] == [result.logprobs for result in wanted]


@full
def test_pipeline_tensor_and_expert_parallelism(tmp_path, monkeypatch):
    full_attention = {"use_sliding_window": False, "sliding_window": None}
    target = write_family(tmp_path / "target", "qwen3_moe", **full_attention)
    drafter = write_family(tmp_path / "drafter", "qwen3_moe", seed=3, num_hidden_layers=1, **full_attention)
    with (
        LLM(target, show_progress=False, **SMALL) as plain,
        drafting(target, drafter, tmp_path / "trace", None, pp=2, tp=2, ep=2) as llm,
    ):
        llm.engine.ranks.call("poison")
        set_lengths(monkeypatch, lambda step_id: (3, 0, 1, 0)[step_id // 7 % 4])
        results, _ = check(llm, drafter, plain)
        set_lengths(monkeypatch, lambda _: 5)
        assert_hits_lose_nothing(llm, drafter, results)


@full
def test_the_drafter_is_right_after_a_recovery(tiny_qwen3, sibling, plain, tmp_path):
    wanted = plain.run(eight_requests(80))
    with drafting(tiny_qwen3, sibling, tmp_path / "trace", 3, tp=2, max_num_seqs=8) as llm:
        victim = psutil.Process(llm.engine.rank_status()[1].pid)
        through_fault(llm, wanted, lambda: victim.send_signal(signal.SIGKILL))
        check(llm, sibling, plain)


def configured(target, drafter, **settings):
    return resolve(EngineOptions(target, device="cpu", speculative_config={"model": drafter, **settings}))


def edit_tokenizer(folder, change):
    content = json.loads((folder / "tokenizer.json").read_text())
    change(content)
    (folder / "tokenizer.json").write_text(json.dumps(content))


def test_it_is_recognised_under_any_saved_names_and_with_a_token_that_the_target_lacks(tiny_qwen3, copy):
    def as_a_base_model(tensors):
        tensors.update({name.removeprefix("model."): tensors.pop(name) for name in list(tensors)})
        tensors["v_head.summary.weight"] = tensors["norm.weight"].clone()

    def add_a_token(content):
        content["added_tokens"].append(content["added_tokens"][-1] | {"id": 258, "content": "<think>"})

    edit_weights(copy, as_a_base_model)
    edit_tokenizer(copy, add_a_token)
    assert configured(tiny_qwen3, copy).speculative.method == "draft_model"


def test_another_tokenizer_of_the_same_size_is_refused(tiny_qwen3, copy):
    def swap(content):
        vocab = content["model"]["vocab"]
        vocab["a"], vocab["b"] = vocab["b"], vocab["a"]

    edit_tokenizer(copy, swap)
    cause = r"'[ab]' is token 6[45] in the drafter, and token 6[45] in the target"
    with pytest.raises(ConfigError, match=f"draft model {copy} has another tokenizer than {tiny_qwen3}: {cause}"):
        configured(tiny_qwen3, copy)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"use_sliding_window": True, "sliding_window": 8, "max_window_layers": 2}, "has sliding-window attention"),
        ({"architectures": ["GPT2LMHeadModel"], "model_type": "gpt2"}, "cannot run: the architecture 'GPT2LMHead"),
        ({"hidden_size": 0}, "cannot run: config.json's hidden_size"),
        ({"vocab_size": 320}, "has 320 tokens .* no tokenizer files"),
    ],
)
def test_refusals_name_the_drafter(tiny_qwen3, copy, changes, cause):
    edit_json(copy / "config.json", ["layer_types"], **changes)
    (copy / "tokenizer.json").unlink()
    with pytest.raises(ConfigError, match=f"the draft model {copy} {cause}"):
        configured(tiny_qwen3, copy)


def test_a_hybrid_drafter_and_a_missing_one_are_refused(tiny_qwen3, hybrid):
    with pytest.raises(ConfigError, match=f"the draft model {hybrid} is a hybrid"):
        configured(tiny_qwen3, hybrid)
    with pytest.raises(ConfigError, match="speculative_config's model"):
        configured(tiny_qwen3, None, method="draft_model")
