"""What Qwen3.5's MTP head proposes. A broken head would still give the right text."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from enfilade import LLM, ConfigError, Request, SamplingParams
from tests.checkpoints import edit_json, edit_weights
from tests.families.tiny import unstack_experts
from tests.hybrid.mtp import MTP, Oracle, play, write_with_head
from tests.hybrid.tiny import FULL
from tests.oracle import random_ids
from tests.probes import PROBE
from tests.quantized.encoders import ENCODINGS
from tests.quantized.helpers import configure
from tests.quantized.test_families import QWEN, SIZES, restack
from tests.runtime.helpers import greedy_params, ids_of

SMALL = {"dtype": "float32", "max_num_seqs": 4, "max_num_batched_tokens": 40, "max_model_len": 128}
SMALL |= {"prefix_checkpoint_bytes": 2**21, "num_gpu_blocks_override": 32, "show_progress": False}
PROMPTS = [random_ids(seed, length) for seed, length in enumerate((1, 15, 90, 32))]


def full(*values):
    return pytest.param(*values, marks=pytest.mark.full)


def start(folder, speculative=MTP, **options):
    return LLM(folder, speculative_config=speculative, **SMALL | PROBE | options)


@pytest.fixture(scope="module")
def dense(tmp_path_factory):
    return write_with_head(tmp_path_factory.mktemp("dense"))


@pytest.fixture(scope="module")
def oracle(dense):
    return Oracle(dense)


@pytest.fixture(scope="module")
def llm(dense):
    with start(dense) as llm:
        yield llm


@pytest.fixture(scope="module")
def plain(dense):
    with start(dense, None) as llm:
        yield llm


def assert_proposes_as_the_oracle(llm, oracle):
    """In one batch: after rejections, over the ends of pages and chunks, and up to the limit."""
    llm.engine.reset_prefix_cache()
    results = play(llm, oracle, PROMPTS)
    assert 0 < sum(each.accepted_tokens for each in results) < sum(each.draft_tokens for each in results)
    play(llm, oracle, [random_ids(9, 29)], temperature=0.8)
    assert not any(llm.engine.ranks.call("spare_row_is_written"))


def cached_after_hits(llm, run):
    """Each prompt leaves an earlier one with another token: at the end of a page, and at the end of an answer."""
    llm.engine.reset_prefix_cache()
    prompt = random_ids(5, 50)
    whole = prompt + run(prompt).token_ids
    run(random_ids(6, 20))
    return [run(turn).cached_tokens for turn in ([*prompt[:48], 300], [*whole[:-1], 299, 298], prompt)]


def assert_a_hit_loses_nothing(llm, oracle, plain):
    script = random_ids(12, 12)
    wanted = cached_after_hits(
        plain, lambda p: plain.run([Request(p, greedy_params(12), script=script, forced=True)])[0]
    )
    assert cached_after_hits(llm, lambda prompt: play(llm, oracle, [prompt])[0]) == wanted and min(wanted) >= 32


def test_proposals_are_the_oracles(llm, oracle):
    assert_proposes_as_the_oracle(llm, oracle)


def test_a_hit_that_goes_on_differently_loses_nothing(llm, oracle, plain):
    assert_a_hit_loses_nothing(llm, oracle, plain)


@pytest.mark.full
@pytest.mark.parametrize(
    ("settings", "options"),
    [
        ({"tie_word_embeddings": True, "attention_bias": True}, {"pp": 2, "tp": 2}),
        ({"experts": True}, {}),
        ({"experts": True}, {"pp": 2, "tp": 2, "ep": 2}),
        ({"experts": True}, {"tp": 2, "batch_invariant": True}),
        ({"layer_types": [FULL, FULL]}, {"block_size": 1, "num_gpu_blocks_override": 300}),
        ({}, {"prefix_features": "off", "speculative": MTP | {"num_speculative_tokens": 16}}),
    ],
    ids=str,
)
def test_other_models_and_layouts(tmp_path, settings, options):
    oracle = Oracle(write_with_head(tmp_path, **settings))
    same_cache = {name: options[name] for name in ("block_size", "num_gpu_blocks_override") if name in options}
    with start(tmp_path, **options) as llm, start(tmp_path, None, **same_cache) as plain:
        assert_proposes_as_the_oracle(llm, oracle)
        assert_a_hit_loses_nothing(llm, oracle, plain)


def test_proposals_hold_through_preemption_and_up_to_the_last_position(dense, oracle):
    with start(dense, max_model_len=49, num_gpu_blocks_override=4) as llm:
        play(llm, oracle, [random_ids(seed, 12 - seed) for seed in range(2)], 37)
        assert llm.engine.stats().preemptions > 0


SETTINGS = [
    {"temperature": 0, "repetition_penalty": 1.3, "frequency_penalty": 0.4, "min_tokens": 9, "logprobs": 2},
    {"temperature": 6, "top_k": 40, "top_p": 0.9, "min_p": 0.01, "presence_penalty": 0.2},
    {"temperature": 1, "logit_bias": {7: 12, 8: 12}, "n": 2},
    {"temperature": 1, "structured_outputs": {"regex": "[ab]{9}-[0-9]{9}"}},
]


@pytest.mark.parametrize(
    ("speculative", "options"),
    [
        (MTP | {"method": "qwen3_next_mtp"}, {}),
        full({"method": "mtp"}, {}),
        full(MTP, {"force_single_token_verify": True}),
        full(MTP, {"kv_cache_dtype": "fp8"}),
        full(MTP, {"batch_invariant": True}),
        full({"method": "qwen3_5_mtp", "num_speculative_tokens": 1}, {"pp": 2}),
    ],
    ids=str,
)
def test_its_own_drafts_change_no_answer(dense, speculative, options):
    params = [SamplingParams(seed=i, max_tokens=14, **each) for i, each in enumerate(SETTINGS)]
    with start(dense, None, kv_cache_dtype=options.get("kv_cache_dtype", "auto")) as plain:
        wanted = ids_of(plain.generate(PROMPTS, params))
    with start(dense, speculative, **options) as llm:
        results = llm.generate(PROMPTS, params)
    assert ids_of(results) == wanted
    if "num_speculative_tokens" in speculative:  # An automatic length depends on the clock.
        assert any(result.draft_tokens for result in results)
        assert any(result.accepted_tokens for result in results) != ("force_single_token_verify" in options)


def first_drafts(llm, count=40):
    """Each prompt's ids and first draft, once its first token is there."""
    llm.engine.ranks.call("shadow")
    llm.generate([random_ids(seed, 20) for seed in range(count)], greedy_params(2))
    return [(ids, drafts[0]) for ids, drafts in llm.engine.ranks.call("shadow")[-1]]


@pytest.mark.full
@pytest.mark.parametrize("options", [{"dtype": "float16"}, {"kv_cache_dtype": "fp8"}], ids=str)
def test_rounding_changes_few_drafts_even_past_float16s_range(tmp_path, options):
    def enlarge(tensors):
        for name in "fc", "layers.0.self_attn.o_proj", "layers.0.mlp.down_proj":
            tensors[f"mtp.{name}.weight"] *= 7e4

    edit_weights(write_with_head(tmp_path), enlarge)
    oracle = Oracle(tmp_path)
    assert oracle.head.fc(torch.randn(9, 112)).abs().max() > torch.finfo(torch.float16).max
    with start(tmp_path, **options) as llm:
        assert sum([draft] == oracle.propose(ids, 1) for ids, draft in first_drafts(llm)) >= 32


@pytest.mark.full
def test_an_mlp_that_overflows_float16_still_drafts(tmp_path):
    edit_weights(write_with_head(tmp_path), lambda tensors: tensors["mtp.layers.0.mlp.up_proj.weight"].mul_(2e4))
    oracle = Oracle(tmp_path)
    with start(tmp_path, dtype="float16") as llm:
        assert sum([draft] == oracle.propose(ids, 1) for ids, draft in first_drafts(llm)) >= 34


def move_head(folder, file, indexed):
    tensors = load_file(folder / "model.safetensors")
    head = {name: tensors.pop(name).clone() for name in list(tensors) if name.startswith("mtp.")}
    save_file({name: tensor.clone() for name, tensor in tensors.items()}, folder / "model.safetensors")
    save_file(head, folder / file)
    if indexed:
        files = dict.fromkeys(tensors, "model.safetensors") | dict.fromkeys(head, file)
        (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))


@pytest.mark.parametrize(
    ("encoding", "quantised", "stacked", "file"),
    [
        ("int4", "model.layers.", True, "model_mtp.safetensors"),
        full("fp8 block", "layers.", False, None),
        full("int4", "layers.", True, None),
        full("awq", "model.layers.", False, "model_extra_tensors.safetensors"),
        full("nvfp4 modelopt", "", False, None),
    ],
)
def test_a_quantised_checkpoint(tmp_path, caplog, encoding, quantised, stacked, file):
    """The matrices with `quantised` in their names are. The config's lists never mention the head."""
    folder, encoder = write_with_head(tmp_path, experts=True, **SIZES | QWEN), ENCODINGS[encoding]
    edit_weights(folder, unstack_experts)
    encoded = {
        name.removesuffix(".weight"): encoder.encode(tensor)
        for name, tensor in load_file(folder / "model.safetensors").items()
        if quantised in name and name.endswith(("fc.weight", "proj.weight")) and "linear_attn" not in name
    }

    def decode(tensors):
        tensors |= {f"{module}.weight": values.clone() for module, (_, values) in encoded.items()}
        restack(tensors)

    def encode(tensors):
        unstack_experts(tensors)
        for module, (parts, _) in encoded.items():
            del tensors[f"{module}.weight"]
            tensors |= {f"{module}.{suffix}": part.clone().contiguous() for suffix, part in parts.items()}
        if stacked:
            restack(tensors)

    edit_weights(folder, decode)
    oracle = Oracle(folder)
    edit_weights(folder, encode)
    edit_json(folder / "config.json", quantization_config=encoder.config)
    if file:
        move_head(folder, file, indexed=stacked)
    with start(folder) as llm:
        play(llm, oracle, PROMPTS[1:2])
    assert encoded and "two different checkpoints" not in caplog.text


@pytest.mark.parametrize(
    ("config", "dropped", "message"),
    [
        ({}, "mtp.", "has no MTP head: mtp.fc.weight is not in its files"),
        ({}, "mtp.norm", "mtp.norm.weight"),
        ({"mtp_num_hidden_layers": 0}, "mtp.", "has no MTP head: config.json's mtp_num_hidden_layers is 0"),
        ({"mtp_num_hidden_layers": 2}, "none", "mtp_num_hidden_layers is 2"),
        ({"mtp_use_dedicated_embeddings": True}, "none", "mtp_use_dedicated_embeddings"),
    ],
)
def test_a_checkpoint_with_no_head_or_another_is_refused(dense, tmp_path, config, dropped, message):
    tensors = load_file(dense / "model.safetensors")
    save_file({name: x for name, x in tensors.items() if not name.startswith(dropped)}, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text(json.dumps(json.loads((dense / "config.json").read_text()) | config))
    configure(tmp_path)
    with pytest.raises(ConfigError, match=message):
        start(tmp_path)
