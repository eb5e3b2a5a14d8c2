"""`kv_cache_dtype="fp8"` against transformers with a cache that rounds, and the scales that checkpoints bring."""

import pytest
import torch
from transformers import DynamicCache

from enfilade import LLM, ConfigError, Request
from enfilade.launch.batch.identity import run_identity
from enfilade.launch.tools.floor import step_bytes
from enfilade.launch.tools.shapes import SHAPES
from enfilade.parallel.collectives import Mesh
from enfilade.runtime.chat.settings import ChatSettings
from enfilade.runtime.config.options import EngineOptions
from enfilade.runtime.config.resolve import configure, resolve
from enfilade.runtime.loader.model_info import read_model_info
from enfilade.runtime.loader.tensor_files import TensorFiles
from enfilade.runtime.loader.weights import Loader, Survey
from enfilade.runtime.rank.stage import Stage
from tests.checkpoints import edit_json, edit_weights
from tests.oracle import random_ids, reference_model
from tests.probes import CYCLE, ORACLE, PROBE
from tests.runtime.helpers import greedy_params

PER_HEAD = [0.011, 0.7, 0.002]
STORED = {
    "0.self_attn.k_proj.k_scale": torch.tensor(0.013),
    "0.self_attn.v_proj.v_scale": torch.tensor(0.3),
    "1.self_attn.k_scale": torch.tensor([0.375], dtype=torch.bfloat16),
    "1.self_attn.v_scale": torch.tensor(PER_HEAD).view(3, 1, 1),
    "1.self_attn.k_zero_point": torch.zeros(1).to(torch.float8_e4m3fn),
    "2.self_attn.kv_scale": torch.tensor(0.05),
    "3.self_attn.q_scale": torch.tensor(0.1),
    "3.self_attn.prob_scale": torch.tensor(0.1),
}
SCALES = {0: (0.013, 0.3), 1: (0.375, PER_HEAD), 2: (0.05, 0.05)}
"""What those mean, by layer. The smallest makes values saturate."""


class RoundingCache(DynamicCache):
    def __init__(self, config, scales):
        super().__init__(config=config)
        self.scales = scales

    def update(self, keys, values, layer, *args, **options):
        scales = (torch.tensor(scale).view(-1, 1, 1) for scale in self.scales.get(layer, (1.0, 1.0)))
        rounded = (
            (x / scale).clamp(-448, 448).to(torch.float8_e4m3fn).float() * scale
            for x, scale in zip((keys, values), scales, strict=True)
        )
        return super().update(*rounded, layer, *args, **options)


@torch.no_grad()
def their_answer(folder, scales, prompt, count):
    """Greedy ids and their logprobs."""
    model = reference_model(folder)
    cache, new, ids, logprobs = RoundingCache(model.config, scales), prompt, [], []
    for _ in range(count):
        best = model(torch.tensor([new]), past_key_values=cache).logits[0, -1].log_softmax(-1).max(0)
        new = [best.indices.item()]
        ids += new
        logprobs.append(best.values.item())
    return ids, logprobs


def add_scales(folder, stored):
    edit_weights(folder, lambda tensors: tensors.update({f"model.layers.{name}": x for name, x in stored.items()}))
    return folder


def assert_serves(folder, original, scales, **layout):
    """With drafts, of which some are wrong. The second run finds its prompt in the prefix cache."""
    # With this seed, no key or value of the tiny Qwen3 is so near a tie that float32's last bits decide its code.
    prompt = random_ids(1061, 21)
    ids, logprobs = their_answer(original, scales, prompt, 12)
    options = {"dtype": "float32", "device": "cpu", "block_size": 4, "max_num_batched_tokens": 16, "max_num_seqs": 2}
    with LLM(folder, kv_cache_dtype="fp8_e4m3", **options, **layout, **ORACLE, **PROBE) as llm:
        llm.engine.ranks.call("poison")
        llm.engine.ranks.call("wrong_from", CYCLE)
        for is_hit in False, True:
            (result,) = llm.run([Request(prompt, greedy_params(12, logprobs=0), script=ids)])
            assert list(result.token_ids) == ids
            assert [entry.logprob for entry in result.logprobs] == pytest.approx(logprobs, abs=1e-3)
            assert (result.cached_tokens > 0) == is_hit and result.accepted_tokens > 0


@pytest.mark.parametrize("layout", [{}, pytest.param({"pp": 2, "tp": 2}, marks=pytest.mark.full)])
def test_the_engine_matches_transformers(tiny_qwen3, copy, layout):
    assert_serves(add_scales(copy, STORED), tiny_qwen3, SCALES, **layout)


@pytest.mark.full
def test_gated_attention_matches_transformers(hybrid):
    assert_serves(hybrid, hybrid, {})


def test_each_shard_reads_the_scales_of_its_own_heads(copy):
    config = resolve(
        EngineOptions(add_scales(copy, STORED), device="cpu", kv_cache_dtype="fp8", tensor_parallel_size=3)
    )
    for rank, expected in enumerate(PER_HEAD):
        loader = Loader(TensorFiles(config), torch.device("cpu"), torch.float32, 0, lambda _: None)
        model = Stage.build(config, Mesh(config.parallel_state(rank)), loader).model
        assert torch.equal(model.layers[1].attention.cache_scales, torch.tensor([[0.375], [expected]]))


@pytest.mark.parametrize("scale", [0.0, -1.0, torch.inf, torch.nan, [1.0, 1.0]])
def test_a_bad_scale_is_refused_unless_the_cache_has_16_bits(copy, scale):
    add_scales(copy, STORED | {"4.self_attn.v_scale": torch.tensor(scale)})
    resolve(EngineOptions(copy, device="cpu"))
    with pytest.raises(ConfigError, match=r"model\.layers\.4\.self_attn\.v_scale holds"):
        resolve(EngineOptions(copy, device="cpu", kv_cache_dtype="fp8"))


def test_other_formats_and_odd_heads_are_refused(copy):
    with pytest.raises(ConfigError, match=r"kv_cache_dtype must be .*fp8_e5m2"):
        EngineOptions.from_keywords(copy, kv_cache_dtype="fp8_e5m2")
    edit_json(copy / "config.json", head_dim=24)
    with pytest.raises(ConfigError, match="multiple of 16, not 24"):
        resolve(EngineOptions(copy, device="cpu", kv_cache_dtype="fp8"))


def published(name, **options):
    options = EngineOptions(str(SHAPES / name), load_format="dummy", **options)
    return configure(options, read_model_info(options.model, None), "cuda", 1, "bfloat16")


def test_it_halves_the_targets_bytes_and_not_a_drafters():
    assert step_bytes(published("qwen3-4b", kv_cache_dtype="fp8"), 1, 4096).cache == 36 * 2 * 8 * 128 * 4096
    config = published("qwen3-4b", kv_cache_dtype="fp8", speculative_config={"model": str(SHAPES / "qwen3-4b-dflash")})
    stage = Stage.build(config, Mesh(config.parallel_state(0)), Survey(torch.bfloat16))
    assert {spec.dtype for spec in stage.drafter.paged_state.values()} == {torch.bfloat16}


@pytest.mark.parametrize(("name", "differs"), [("qwen3-4b", True), ("deepseek-v4-flash-0731", False)])
def test_a_batch_resumes_only_with_the_same_cache(name, differs):
    auto, fp8 = (
        run_identity(published(name, kv_cache_dtype=x), {}, False, ChatSettings(), {}) for x in ("auto", "fp8")
    )
    assert (auto != fp8) == differs
