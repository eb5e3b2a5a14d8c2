"""DeepSeek-V4 on the route for Volta: on a card from its sm_70 PTX, and on the CPU in the emulator."""

import json
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file, save_file

from enfilade import LLM, Request
from enfilade.kernels.formats import Layout, Packed
from enfilade.launch.cli import run
from enfilade.runtime.drafters.deepseek.dspark import _Blocks
from enfilade.runtime.errors import EnfiladeError, GenerationError
from enfilade.runtime.loader.limits import inexact_in_float16
from tests.deepseek.checks import EXACT, scores_of
from tests.deepseek.equations import network
from tests.deepseek.tiny import write_deepseek
from tests.kernels.emulator.worker import ON_SM70, sm70_anywhere
from tests.oracle import random_ids
from tests.runtime.helpers import greedy_params

SMALL = EXACT | {"max_num_seqs": 2, "max_num_batched_tokens": 100, "num_gpu_blocks_override": 40}
SMALL |= {"prefix_checkpoint_bytes": 2**24}
HALF, DSPARK = SMALL | {"dtype": "float16"}, {"method": "dspark", "num_speculative_tokens": 5}
SHALLOW = {"num_hidden_layers": 2, "compress_ratios": [4, 128], "num_hash_layers": 1}
NEAR_TIE = 0.05


def edit(path, change):
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    change(tensors)
    save_file(tensors, path)


def forced(llm, prompt, answer):
    params = greedy_params(len(answer), logprobs=0, prompt_logprobs=0)
    return llm.run([Request(prompt, params, script=answer, forced=True)])[0]


def drafts_in(trace):
    """By position. The file is emptied."""
    lines = [json.loads(line) for line in trace.read_text().splitlines()]
    trace.write_text("")
    return {line["position"]: line["drafts"] for line in lines if line["drafts"]}


@pytest.mark.gpu
def test_the_gate_passes(tmp_path, capsys):
    """With the real sizes of a head and of the window."""
    real = {"head_dim": 512, "num_attention_heads": 16, "sliding_window": 128, "index_topk": 512, "hidden_size": 256}
    folder = write_deepseek(tmp_path, packed=True, num_hidden_layers=3, num_hash_layers=1, **real)
    sizes = ["--max-num-seqs", "48", "--num-gpu-blocks-override", "256", "--prefix-checkpoint-bytes", "64M"]
    code, out = run(["gate", str(folder), "--kernels", "sm70", *sizes]), capsys.readouterr().out
    print(out)
    assert code == 0 and "CUDA graphs" in out and "Note" not in out


@pytest.mark.gpu
def test_eight_ranks_with_dspark_agree_with_one(tmp_path, caplog):
    """They may differ by twice what float16 costs the reference route."""
    shapes = {"moe_intermediate_size": 512, "num_attention_heads": 16, "index_topk": 24}
    folder, trace = write_deepseek(tmp_path / "model", "dspark", packed=True, **shapes), tmp_path / "trace"
    prompt, answer, logits, draw = random_ids(0, 118), random_ids(1, 20), {}, _Blocks.draw

    def watch(self, values, draft):
        logits[int(self.anchor_positions[0]), draft] = values[0].cpu()
        return draw(self, values, draft)

    options = HALF | ON_SM70 | {"speculative_config": DSPARK, "trace_rounds": trace}
    with LLM(folder, enforce_eager=True, **options) as llm, mock.patch.object(_Blocks, "draw", watch):
        forced(llm, prompt, answer)
        answer[1:4] = drafts_in(trace)[len(prompt)][:3]  # So that some are accepted.
        one, wanted = scores_of(forced(llm, prompt, answer)), drafts_in(trace)
    with (
        caplog.at_level("INFO", "enfilade"),
        LLM(folder, pp=2, tp=4, ep=4, share_gpus=True, rank_timeout=120, **options) as llm,
    ):
        result, found = forced(llm, prompt, answer), drafts_in(trace)
    assert caplog.text.count("sm70 kernels") == caplog.text.count("custom all-reduce") == 8
    references = []
    for settings in (SMALL, HALF):
        with LLM(folder, device="cpu", **settings) as llm:
            references.append(scores_of(forced(llm, prompt, answer)))
    errors, cost = (scores_of(result) - one).abs(), (references[0] - references[1]).abs()
    equal = sum(found[position] == wanted[position] for position in found.keys() & wanted.keys())
    print(f"median {errors.median():.1e} ({cost.median():.1e}), most {errors.max():.1e} ({cost.max():.1e})")
    print(f"{equal} of {len(wanted)} proposals equal, {result.accepted_tokens} drafts accepted")
    for share in (0.5, 0.9):
        assert max(errors.quantile(share), (one - references[0]).abs().quantile(share)) < 2 * cost.quantile(share)
    assert result.accepted_tokens >= 3 and found.keys() == wanted.keys() and len(wanted) > 10
    for position, drafts in found.items():
        if differing := [(i, a, b) for i, (a, b) in enumerate(zip(drafts, wanted[position], strict=True)) if a != b]:
            i, ours, theirs = differing[0]
            assert logits[position, i][theirs] - logits[position, i][ours] < NEAR_TIE


@sm70_anywhere
def test_streams_past_float16s_range_give_right_logprobs_and_drafts(tmp_path):
    """As the first token's do in the published weights. It is id 0 there, which is also what padding holds."""
    folder, trace = write_deepseek(tmp_path, "dspark", **SHALLOW, dspark_target_layer_ids=[0, 1]), tmp_path / "trace"
    edit(folder / "model-embed-weight.safetensors", lambda tensors: tensors["embed.weight"][0].mul_(15_000))
    # Each of these updates is within range, and their sum is not.
    for layer in range(2):
        name = f"layers.{layer}.attn.wo_b.weight"
        edit(folder / f"model-layers-{layer}.safetensors", lambda tensors, name=name: tensors[name].mul_(1.7e4))
    prompt, answer, found = [0, 7, 9, 5, 3, 0], [4, 6, 8], []
    assert network(folder).trunk(prompt)[0].mean(1).abs().max() > torch.finfo(torch.float16).max
    for options in (SMALL | {"device": "cpu"}, HALF | ON_SM70):
        with LLM(folder, speculative_config=DSPARK, trace_rounds=trace, **options) as llm:
            found.append((scores_of(forced(llm, prompt, answer)), drafts_in(trace)))
    torch.testing.assert_close(found[1][0], found[0][0], atol=0.02, rtol=0)
    assert found[1][1] == found[0][1] != {}


@sm70_anywhere
def test_an_expert_that_overflows_fails_only_the_request_that_chose_it(tmp_path):
    folder = write_deepseek(tmp_path, **SHALLOW)

    def plant(tensors):
        tensors["layers.0.ffn.gate.tid2eid"][:] = torch.arange(6)
        tensors["layers.0.ffn.gate.tid2eid"][9, 2] = 11
        tensors["layers.0.ffn.experts.11.w2.weight"].mul_(1e6)

    edit(folder / "model-layers-0.safetensors", plant)
    params, found = greedy_params(2, logprobs=0, logit_bias={9: -100}), []
    with LLM(folder, **HALF | ON_SM70) as llm:
        for length in (3, 7):  # In router order, and sorted.
            with pytest.raises(GenerationError, match="not finite") as raised:
                llm.generate([[1, 9, 2, 3, 4, 5, 6][:length], [1, 8, 2, 3, 4, 5, 6][:length]], params)
            bad, good = raised.value.results
            assert (bad.finish_reason, bad.token_ids, good.finish_reason) == ("error", [], "length")
            found.append(good)
    with LLM(folder, device="cpu", **SMALL) as llm:
        for ours, theirs in zip(found, llm.generate([good.prompt_token_ids for good in found], params), strict=True):
            assert ours.token_ids == theirs.token_ids


@pytest.mark.parametrize(
    ("name", "kind"), [("wq_b", "queries"), ("compressor.wkv", "values"), ("compressor.norm", "keys")]
)
def test_an_indexer_that_could_overflow_is_refused(tmp_path, name, kind):
    folder, name = write_deepseek(tmp_path, **SHALLOW), f"layers.0.attn.indexer.{name}.weight"
    edit(folder / "model-layers-0.safetensors", lambda tensors: tensors[name][-1].mul_(1e4))
    with pytest.raises(EnfiladeError, match=f"the {kind} of layers.0.attn.indexer could reach"):
        LLM(folder, device="cpu", **HALF)


@pytest.mark.parametrize(("scale", "code", "fine"), [(113, 7, 1), (140, 7, 1), (1, 0x88, 1), (112, 1, 0), (141, 0, 0)])
def test_scales_that_float16_cannot_hold_are_refused(scale, code, fine):
    stack = Packed(
        Layout.MXFP4, torch.zeros(2, 8, 32, dtype=torch.uint8), torch.full((2, 8, 2), 120, dtype=torch.uint8), 32
    )
    stack.scales[1, 5, 1], stack.codes[1, 5, 20], stack.codes[1, 5, 3] = scale, code, 7
    assert inexact_in_float16(stack).nonzero().tolist() == ([] if fine else [[1, 5]])
