"""Experts in stacks, in each form that people store them in, under any TP and EP."""

import random
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F

from enfilade import ConfigError
from enfilade.kernels.formats import FLOAT16_SCALES
from enfilade.kernels.layouts import Activation, Router, Scoring
from enfilade.launch.tools.decoded_weights import decoded_weights
from enfilade.parallel.topology import ParallelState
from enfilade.runtime.inventory import contents, tensor_bytes
from enfilade.runtime.layers.moe import FusedMoE
from enfilade.runtime.loader.catalog import read_catalog
from enfilade.runtime.loader.weights import Loader, Survey
from tests.checkpoints import randomise
from tests.quantized.encoders import ENCODINGS, Encoding
from tests.quantized.helpers import builder, store

EXPERTS, MXFP4 = 4, {"quant_method": "mxfp4"}
LAYOUTS = [(1, 1), (2, 1), (2, 2), (3, 1), (4, 1), (4, 2), (6, 3)]
"""TP and EP."""
KINDS = {"plain": Encoding(lambda weight: ({"weight": weight}, weight), None), **ENCODINGS}


def shards(files, config, tp, ep, *arguments, asked=None, **options):
    builds = [builder(files, config, ParallelState(1, tp, rank, ep), asked=asked) for rank in range(tp)]
    return [FusedMoE(build, "mlp", *arguments, **options) for build in builds]


def by_the_gate(folder, config, to_fp8=False):
    model = SimpleNamespace(folder=folder, raw={"quantization_config": config})
    return decoded_weights(SimpleNamespace(model=model, catalogs={"": read_catalog(folder)}), torch.float32, to_fp8)


def write_stacks(folder, kind, hidden, width, joint="_", transposed=False):
    """Each stack is rounded whole, as its writers do. Returns the files, and the stacks' values."""
    generator, tensors, values = torch.Generator().manual_seed(hidden + width), {}, []
    for stack, shape in {"gate_up_proj": (2 * width, hidden), "down_proj": (hidden, width)}.items():
        weights = torch.randn(EXPERTS, *shape, generator=generator) / shape[1] ** 0.5
        parts, decoded = zip(*map(KINDS[kind].encode, weights), strict=True)
        values.append(torch.stack(decoded))
        for suffix in parts[0]:
            tensor = torch.stack([part[suffix] for part in parts])
            ending = f".{suffix}" if joint == "." else f"_{suffix}".replace("_weight", "")
            tensors[stack + ending] = tensor.mT if transposed else tensor
    return store(folder, {"mlp.experts": tensors}), values


def mean_of_experts(x, gate_up, down):
    gate, up = (x @ gate_up.mT).chunk(2, dim=2)
    return ((F.silu(gate) * up) @ down.mT).mean(0)


def even_router(hidden):
    return Router(torch.zeros(EXPERTS, hidden), EXPERTS, Scoring.SOFTMAX, normalise=True)


@pytest.mark.parametrize(
    ("kind", "transposed"),
    [(kind, False) for kind in ("plain", "fp8 block", "fp8 channel", "fp8 tensor", "int4", "int4 zeros", "nvfp4")]
    + [("mxfp4", False), ("plain", True), ("fp8 block", True)],
)
def test_the_shards_of_stacks_add_up(tmp_path, kind, transposed):
    """In the first two sizes one stack is square. In the third a block of FP8 spans gate and up, as in Gemma 4."""
    draw, config = random.Random(kind), KINDS[kind].config
    for hidden, width in (256, 128), (128, 128), (128, 192):
        folder = tmp_path / f"{hidden}-{width}"
        files, (gate_up, down) = write_stacks(folder, kind, hidden, width, draw.choice("._"), transposed)
        x = torch.randn(3, hidden, generator=torch.Generator().manual_seed(0))
        layers = shards(files, config, *draw.choice(LAYOUTS), even_router(hidden), width, names=("w1", "w3", "w2"))
        torch.testing.assert_close(sum(layer(x).total() for layer in layers), mean_of_experts(x, gate_up, down))
        wanted = {"mlp.experts.gate_up_proj": gate_up, "mlp.experts.down_proj": down}
        torch.testing.assert_close(by_the_gate(folder, config), wanted, rtol=3e-7, atol=0)


@pytest.mark.parametrize("transposed", [False, True])
def test_quantization_fp8_rounds_each_output_of_a_stack(tmp_path, transposed):
    files, stacks = write_stacks(tmp_path, "plain", 64, 96, transposed=transposed)
    rounded = [torch.stack([KINDS["fp8 modelopt channel"].encode(each)[1] for each in stack]) for stack in stacks]
    x = torch.randn(3, 64, generator=torch.Generator().manual_seed(0))
    layers = shards(files, None, 4, 2, even_router(64), 96, asked="fp8")
    torch.testing.assert_close(sum(layer(x).total() for layer in layers), mean_of_experts(x, *rounded))
    torch.testing.assert_close(list(by_the_gate(tmp_path, None, to_fp8=True).values()), rounded)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"down_proj": None}, "down_proj_scale_inv is no stack of experts, and has none beside it"),
        ({"down_proj_scale_inv": torch.ones(3, 1, 1)}, r"shape \[3, 1, 1\], but its stack has 4 experts"),
        ({"gate_up_proj_scale_inv": torch.ones(4, 3, 1)}, "blocks that span a gate and an up projection"),
        ({"down_proj.weight": torch.ones(4, 128, 128)}, "holds one tensor twice"),
        ({"0.down_proj.weight": torch.ones(128, 128)}, "holds one tensor twice"),
    ],
)
def test_broken_stacks_are_refused(tmp_path, change, cause):
    shapes = {"gate_up_proj": (256, 128), "down_proj": (128, 128), "gate_up_proj_scale_inv": (2, 1)}
    tensors = {name: torch.ones(EXPERTS, *shape) for name, shape in (shapes | {"down_proj_scale_inv": (1, 1)}).items()}
    with pytest.raises(ConfigError, match=cause):
        store(tmp_path, {"mlp.experts": {name: each for name, each in (tensors | change).items() if each is not None}})


def write_gpt_oss(folder, hidden, width, packed, scale_bytes=(121, 125)):
    """The files, transformers' own layer with the same weights, and the arguments of ours."""
    from transformers import GptOssConfig
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors
    from transformers.models.gpt_oss.modeling_gpt_oss import GptOssMLP

    sizes = {"hidden_size": hidden, "intermediate_size": width, "num_local_experts": EXPERTS, "num_experts_per_tok": 2}
    theirs = GptOssMLP(GptOssConfig(**sizes, experts_implementation="eager")).requires_grad_(False)
    randomise(theirs, width)
    tensors, generator = theirs.experts.state_dict(), torch.Generator().manual_seed(0)
    for stack in ("gate_up_proj", "down_proj") if packed else ():
        _, inputs, outputs = tensors.pop(stack).shape
        blocks = torch.randint(256, (EXPERTS, outputs, inputs // 32, 16), generator=generator, dtype=torch.uint8)
        scales = torch.randint(*scale_bytes, blocks.shape[:3], generator=generator, dtype=torch.uint8)
        tensors |= {f"{stack}_blocks": blocks, f"{stack}_scales": scales}
        getattr(theirs.experts, stack).data = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    router = Router(theirs.router.weight, 2, Scoring.SOFTMAX, normalise=True, logit_bias=theirs.router.bias)
    options = {"router": router, "width": width, "bias": True, "activation": Activation.SWIGLU_OAI, "limit": 7.0}
    return store(folder, {"mlp.experts": tensors}), theirs, options


@pytest.mark.parametrize("packed", [False, True], ids=["plain", "mxfp4"])
@pytest.mark.parametrize(("hidden", "width"), [(96, 96), (64, 160), (128, 64)])
def test_gpt_oss_gives_what_transformers_does_in_every_layout(tmp_path, packed, hidden, width):
    """With more shards than groups of 32, a cut goes through a group."""
    files, theirs, options = write_gpt_oss(tmp_path, hidden, width, packed)
    x = 4 * torch.randn(9, hidden, generator=torch.Generator().manual_seed(0))
    wanted, config = theirs(x[None])[0][0], MXFP4 if packed else None
    for tp, ep in LAYOUTS:
        layers = shards(files, config, tp, ep, **options)
        torch.testing.assert_close(sum(layer(x).total() for layer in layers), wanted, atol=1e-4, rtol=1e-5)
        assert sum(layer.experts.w2_bias is not None for layer in layers) == ep
    torch.testing.assert_close(by_the_gate(tmp_path, config), theirs.experts.state_dict(prefix="mlp.experts."))


@pytest.mark.parametrize("packed", [False, True], ids=["plain", "mxfp4"])
def test_a_rank_reads_only_what_it_keeps_and_a_survey_counts_that(tmp_path, monkeypatch, packed):
    files, _, options = write_gpt_oss(tmp_path, 64, 2880, packed)
    config, read, pieces = MXFP4 if packed else None, files.read, []
    monkeypatch.setattr(files, "read", lambda *arguments: pieces.append(read(*arguments)) or pieces[-1])
    widths = []
    for rank in range(4):
        pieces.clear()
        parallel = ParallelState(1, 8, rank, 2)
        loaded = FusedMoE(builder(files, config, parallel), "mlp", **options).experts
        assert sum(piece.nbytes for piece in pieces) == tensor_bytes(loaded)
        assert tensor_bytes(FusedMoE(builder(None, config, parallel), "mlp", **options).experts) == tensor_bytes(loaded)
        for source in files, None:
            survey = Survey(torch.float32, source)
            FusedMoE(replace(builder(None, config, parallel), weights=survey), "mlp", **options)
            assert survey.bytes == tensor_bytes(loaded)
        widths.append(loaded.w2.shape[2])
    assert widths == ([736, 736, 704, 704] if packed else [720] * 4)


@pytest.mark.parametrize("config", [None, MXFP4], ids=["plain", "mxfp4"])
def test_dummy_experts_differ_are_drawn_in_batches_and_are_the_same_in_any_layout(monkeypatch, config):
    router = Router(torch.randn(70, 64, generator=torch.Generator().manual_seed(0)), 8, Scoring.SOFTMAX, normalise=True)
    seeded, draws = Loader._seeded, []
    monkeypatch.setattr(Loader, "_seeded", lambda self, name: draws.append(name) or seeded(self, name))
    (whole,) = shards(None, config, 1, 1, router, 64)
    assert len(draws) == 3 * 3 * (2 if config else 1)
    assert len(next(contents(whole.experts.w2, torch.Tensor)).unique(dim=0)) == 70
    x = torch.randn(20, 64, generator=torch.Generator().manual_seed(1))
    torch.testing.assert_close(
        sum(layer(x).total() for layer in shards(None, config, 6, 3, router, 64)), whole(x).total()
    )


@pytest.mark.gpu
def test_gpt_oss_is_exact_in_float16_or_refused(tmp_path):
    low, high = FLOAT16_SCALES
    files, theirs, options = write_gpt_oss(tmp_path / "small", 64, 64, True, (low, low + 12))
    router = Router._make(each.cuda() if isinstance(each, torch.Tensor) else each for each in options["router"])
    options["router"] = router._replace(weight=router.weight.half())
    theirs.router.weight.data = router.weight.half().float().cpu()
    x = torch.randn(9, 64, generator=torch.Generator().manual_seed(0)).half()
    build = replace(builder(files, MXFP4, dtype=torch.float16, device="cuda"), float32_updates=True)
    layer = FusedMoE(build, "mlp", **options)
    torch.testing.assert_close(layer(x.cuda()).total().cpu(), theirs(x.float()[None])[0][0], atol=0.02, rtol=0.01)
    for byte in low - 1, high + 1:
        files = write_gpt_oss(tmp_path / str(byte), 64, 64, True, (byte, byte + 1))[0]
        with pytest.raises(ConfigError, match=r"^mlp\.experts\.0\.gate_proj has a scale that is out of range"):
            FusedMoE(builder(files, MXFP4, dtype=torch.float16, device="cuda"), "mlp", **options)
