"""In a batch-invariant layout, a layer's weights and the bits of its sum do not depend on the number of shards."""

import random
from functools import partial

import pytest
import torch
import torch.nn.functional as F

from enfilade import ConfigError
from enfilade.kernels import backends
from enfilade.kernels.layouts import Router, Scoring
from enfilade.kernels.reference.weights import dequantize
from enfilade.parallel.leaves import halve_heads
from enfilade.parallel.topology import ParallelState, scaled
from enfilade.runtime.layers.linear import ColumnParallelLinear, Projection, RowParallelLinear
from enfilade.runtime.layers.mlp import GatedMLP
from enfilade.runtime.layers.moe import FusedMoE, SharedExpert
from tests.quantized.encoders import ENCODINGS
from tests.quantized.helpers import builder, store
from tests.quantized.test_slicing import assert_contract, size, write
from tests.trees import tree_sum

KINDS = [*ENCODINGS, "plain", "to fp8"]
QUICK = "plain", "fp8 block", "nvfp4", "awq"
MOSTLY_FULL = [kind if kind in QUICK else pytest.param(kind, marks=pytest.mark.full) for kind in KINDS]


@pytest.fixture(autouse=True)
def invariant_backend():
    with backends.choosing(None, invariant=True):
        yield


def randn(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def units(kind):
    return ENCODINGS[kind][2] if kind in ENCODINGS else (1, 1)


def checkpoint(folder, kind, shapes):
    """What makes a builder for a shard, and each matrix's values."""
    if kind in ENCODINGS:
        files, values = write(folder, kind, shapes, 0)
        return partial(builder, files, ENCODINGS[kind].config), values
    generator = torch.Generator().manual_seed(0)
    values = {name: torch.randn(shape, generator=generator) / shape[1] ** 0.5 for name, shape in shapes.items()}
    files = store(folder, {name: {"weight": weight} for name, weight in values.items()})
    if kind == "plain":
        return partial(builder, files, None), values
    scales = {name: weight.abs().amax(1, keepdim=True) / 448 for name, weight in values.items()}
    values = {name: (values[name] / scale).to(torch.float8_e4m3fn).float() * scale for name, scale in scales.items()}
    return partial(builder, files, None, asked="fp8"), values


def layouts(make_builder):
    for tp in 1, 2, 4, 8:
        yield [make_builder(ParallelState(1, tp, shard, tp, invariant=True)) for shard in range(tp)]


def assert_same_sums(sums, wanted):
    torch.testing.assert_close(sums[0], wanted)
    assert [torch.equal(each, sums[0]) for each in sums] == [True] * 4


def factors(weight, inputs):
    """Each weight's value without its row's scale, those scales, and how a kernel meets the groups."""
    if isinstance(weight, torch.Tensor):
        return weight, [], None
    row_scales = [] if weight.row_scales is None else weight.row_scales.tolist()
    groups = weight.scales is not None and (weight.scales.dtype, weight.zeros is None)
    return dequantize(weight._replace(row_scales=None))[:, :inputs], row_scales, groups


def mlp_shapes(prefix, hidden, width):
    shapes = {"gate_proj": (width, hidden), "up_proj": (width, hidden), "down_proj": (hidden, width)}
    return {f"{prefix}.{name}": shape for name, shape in shapes.items()}


def mlp(x, values, prefix):
    gate, up, down = (values[name] for name in mlp_shapes(prefix, 0, 0))
    return (F.silu(x @ gate.T) * (x @ up.T)) @ down.T


@pytest.mark.parametrize("kind", KINDS)
def test_heads_that_cut_through_groups_leave_every_factor_and_the_sum_as_they_are(tmp_path, kind):
    heads, kv_heads, head_size, hidden = 9, 3, 64 if 48 % max(units(kind)) else 48, 128
    inputs = heads * head_size
    make_builder, values = checkpoint(tmp_path, kind, {"o": (hidden, inputs), "q": (inputs, hidden)})
    x, leaves, sums, groups = randn(3, inputs), halve_heads(heads, kv_heads, head_size), [], set()
    for builds in layouts(make_builder):
        parts = []
        for build in builds:
            own = scaled(build.parallel.heads(heads, kv_heads)[0], head_size)
            o = RowParallelLinear(build, "o", inputs, hidden, own, leaves=leaves)
            q = ColumnParallelLinear(build, "q", hidden, [Projection("q", inputs, own)])
            parts.append(o(x[:, own.start : own.stop]))
            if len(builds) == 1:
                whole_o, whole_q = factors(o.weight, inputs), factors(q.weight, hidden)
            codes, *rest = factors(o.weight, o.padding[0] + len(own))
            assert codes[:, o.padding[0] :].equal(whole_o[0][:, own.start : own.stop]) and rest == [*whole_o[1:]]
            codes, *rest = factors(q.weight, hidden)
            assert codes.equal(whole_q[0][own.start : own.stop])
            assert rest == [whole_q[1][own.start : own.stop], whole_q[2]]
            if kind in ENCODINGS and build.format_of("o", hidden, inputs).group < inputs:
                groups.add(o.weight.group)
            assert kind == "plain" or (own.start - o.padding[0]) % 64 == 0  # Ampere's order follows these runs.
            assert_contract([o, q])
        sums.append(tree_sum(torch.stack(parts)))
    assert len(groups) <= 1
    assert_same_sums(sums, x @ values["o"].T)


@pytest.mark.parametrize("kind", MOSTLY_FULL)
def test_an_mlp_of_any_width_has_the_same_bits(tmp_path, kind):
    draw, unit = random.Random(kind), max(units(kind))
    for most in 150, 1400:
        hidden, width = size(draw, unit, 150), size(draw, unit, most)
        make_builder, values = checkpoint(tmp_path / str(most), kind, mlp_shapes("mlp", hidden, width))
        x = randn(3, hidden)
        parts = (
            [GatedMLP(build, "mlp", hidden, width)(x).total() for build in builds] for builds in layouts(make_builder)
        )
        assert_same_sums([tree_sum(torch.stack(each)) for each in parts], mlp(x, values, "mlp"))


@pytest.mark.parametrize("kind", MOSTLY_FULL)
def test_whole_experts_and_a_shared_one_have_the_same_bits_even_on_more_shards_than_experts(tmp_path, kind):
    count, hidden, width = random.Random(kind).choice([3, 5, 11]), 128, 128
    prefixes = [*(f"mlp.experts.{expert}" for expert in range(count)), "shared"]
    shapes = {name: shape for prefix in prefixes for name, shape in mlp_shapes(prefix, hidden, width).items()}
    make_builder, values = checkpoint(tmp_path, kind, shapes)
    x, router = randn(4, hidden), Router(randn(count, hidden) / 16, 3, scoring=Scoring.SOFTMAX, normalise=True)
    best, chosen = (x @ router.weight.T).topk(3)
    shares = F.pad(torch.zeros(4, count).scatter(1, chosen, best.softmax(1)), (0, 1), value=1)
    wanted = sum(share[:, None] * mlp(x, values, prefix) for share, prefix in zip(shares.T, prefixes, strict=True))

    def layer(build):
        return FusedMoE(build, "mlp", router, width, shared=SharedExpert(build, "shared", hidden, width))

    sums = [tree_sum(torch.stack([layer(build)(x).total() for build in builds])) for builds in layouts(make_builder)]
    assert_same_sums(sums, wanted)


def test_a_gate_and_an_up_projection_of_two_formats_have_the_same_bits(tmp_path):
    hidden, width, fp8 = 128, 1003, ENCODINGS["fp8 channel"]
    modules = {name: {"weight": randn(*shape) / 16} for name, shape in mlp_shapes("mlp", hidden, width).items()}
    values = {name: parts["weight"] for name, parts in modules.items()}
    modules["mlp.up_proj"], values["mlp.up_proj"] = fp8.encode(values["mlp.up_proj"].flip(0))
    x, sums = randn(33, hidden), []
    for builds in layouts(partial(builder, store(tmp_path, modules), fp8.config)):
        layers = [GatedMLP(build, "mlp", hidden, width) for build in builds]
        assert len(layers[0].gate_up_proj.matrices) == 2
        sums.append(tree_sum(torch.stack([layer(x).total() for layer in layers])))
    assert_same_sums(sums, mlp(x, values, "mlp"))


def test_a_layer_that_is_not_cut_between_its_leaves_is_refused():
    build = builder(None, None, ParallelState(1, 2, invariant=True))
    with pytest.raises(ConfigError, match="batch_invariant needs own to be cut between its leaves"):
        RowParallelLinear(build, "own", 96, 8, range(40))
