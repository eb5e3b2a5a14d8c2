"""Any cut of any format holds exactly the checkpoint's values, in a `Packed` that keeps the kernels' contract."""

import random
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

from enfilade.kernels.formats import Layout, Packed
from enfilade.kernels.layouts import Router, Scoring
from enfilade.kernels.reference.weights import dequantize
from enfilade.launch.tools.decoded_weights import _decode
from enfilade.parallel.topology import ParallelState
from enfilade.runtime.inventory import contents
from enfilade.runtime.layers.linear import ColumnParallelLinear, Linear, Projection
from enfilade.runtime.layers.mlp import GatedMLP
from enfilade.runtime.layers.moe import FusedMoE
from enfilade.runtime.loader import matrices
from tests.hybrid.tiny import write_hybrid
from tests.quantized.encoders import BLOCKS, ENCODINGS
from tests.quantized.helpers import builder, configure, store, surveyed
from tests.quantized.writers import by_encoder

EXACT = {"rtol": 3e-7, "atol": 0}
"""Factors may be multiplied in another order in float32."""


def assert_contract(layer):
    for weight in contents(layer, Packed):
        layout, (*_, outputs, inputs) = weight.layout, weight.shape
        assert inputs % layout.run == 0 and all(tensor.is_contiguous() for tensor in contents(weight, torch.Tensor))
        if weight.scales is None:
            assert layout.bits == 8 and weight.zeros is None
            continue
        assert weight.scales.shape[-2:] == (outputs / weight.block_rows, -(-inputs // weight.group))
        assert weight.block_rows.bit_count() == weight.group.bit_count() == 1
        fixed = {Layout.MXFP4: 32, Layout.NVFP4: 16}
        assert weight.group == fixed[layout] if layout in fixed else weight.group >= layout.run
        assert not weight.fp8_activations or weight.group >= 32  # What FP8 tensor cores take at a time.


def size(draw, multiple, most=400):
    return multiple * draw.randint(1 + 7 // multiple, most // multiple)


def part_of(draw, count):
    return range(*sorted(draw.sample(range(count + 1), 2)))


def write(folder, kind, shapes, seed):
    """The files, and each module's values."""
    generator = torch.Generator().manual_seed(seed)
    encoded = {}
    for name, shape in shapes.items():
        weight = torch.randn(shape, generator=generator) * torch.rand(shape[1], generator=generator) / shape[1] ** 0.5
        encoded[name] = ENCODINGS[kind].encode(weight)
    files = store(folder, {name: parts for name, (parts, _) in encoded.items()})
    for parts, values in encoded.values():
        torch.testing.assert_close(_decode(parts, ENCODINGS[kind].config)["weight"], values, **EXACT)
    return files, {name: values for name, (_, values) in encoded.items()}


@pytest.mark.parametrize("kind", ENCODINGS)
def test_any_rows_and_any_columns_are_exact(tmp_path, monkeypatch, kind):
    draw, (_, config, (row_unit, column_unit)) = random.Random(kind), ENCODINGS[kind]
    for seed in range(6):
        monkeypatch.setattr(matrices, "_CHUNK", draw.choice([2**12, 2**25]))
        inputs = size(draw, column_unit)
        shapes = {name: (size(draw, row_unit), inputs) for name in "ab"}
        files, values = write(tmp_path / str(seed), kind, shapes, seed)
        build = builder(files, config)

        parts = [Projection(name, shapes[name][0], part_of(draw, shapes[name][0])) for name in "aba"]
        merged = ColumnParallelLinear(build, "merged", inputs, parts)
        wanted = torch.cat([values[name][rows.start : rows.stop] for name, _, rows, _ in parts])
        torch.testing.assert_close(dequantize(merged.weight)[:, :inputs], wanted, **EXACT)
        middle = range(len(parts[0].part), len(wanted) - len(parts[2].part))
        selected = merged.select_outputs(middle)
        torch.testing.assert_close(dequantize(selected.weight)[:, :inputs], wanted[middle.start : middle.stop], **EXACT)

        columns = part_of(draw, inputs)
        cut = Linear(build, "a", inputs, shapes["a"][0], part=columns, dim=1)
        found = torch.cat([cut(rows) for rows in torch.eye(len(columns)).split(32)])
        torch.testing.assert_close(found.T, values["a"][:, columns.start : columns.stop], **EXACT)
        assert_contract([merged, selected, cut])


@pytest.mark.parametrize("kind", ENCODINGS)
def test_the_shards_of_an_mlp_and_of_experts_add_up_at_any_tp(tmp_path, kind):
    draw, (_, config, units) = random.Random(kind), ENCODINGS[kind]
    for seed in range(3):
        hidden, width, tp = size(draw, max(units), 200), size(draw, max(units)), draw.randint(1, 7)
        shapes = {"gate_proj": (width, hidden), "up_proj": (width, hidden), "down_proj": (hidden, width)}
        shapes = {f"mlp.experts.{e}.{name}": shape for e in range(2) for name, shape in shapes.items()}
        files, values = write(tmp_path / str(seed), kind, shapes, seed)
        x = torch.randn(5, hidden, generator=torch.Generator().manual_seed(seed))
        gates, ups, downs = (list(values.values())[i::3] for i in range(3))
        wanted = [(F.silu(x @ gate.T) * (x @ up.T)) @ down.T for gate, up, down in zip(gates, ups, downs, strict=True)]

        builds = [builder(files, config, ParallelState(1, tp, rank)) for rank in range(tp)]
        mlps = [GatedMLP(build, "mlp.experts.0", hidden, width) for build in builds]
        torch.testing.assert_close(sum(mlp(x).total() for mlp in mlps), wanted[0])
        even = Router(torch.zeros(2, hidden), 2, scoring=Scoring.SOFTMAX, normalise=True)
        experts = [FusedMoE(build, "mlp", even, width) for build in builds]
        torch.testing.assert_close(sum(layer(x).total() for layer in experts), sum(wanted) / 2)
        assert_contract([mlps, experts])


@pytest.mark.parametrize("kind", ENCODINGS)
def test_dummy_weights_have_the_files_layout_keep_the_size_of_x_and_are_the_same_in_any_cut(tmp_path, kind):
    config, name = ENCODINGS[kind].config, "model.layers.0.mlp.up_proj"
    stored = Linear(builder(write(tmp_path, kind, {name: (256, 384)}, 0)[0], config), name, 384, 256).weight
    whole = Linear(builder(None, config), name, 384, 256).weight
    assert (whole.layout, whole.group, whole.block_rows) == (stored.layout, stored.group, stored.block_rows)
    assert [field is None for field in whole] == [field is None for field in stored]
    assert whole.fp8_activations == stored.fp8_activations
    values = dequantize(whole)
    assert 0.6 < values.square().sum(1).mean() ** 0.5 < 1.5 and values.mean().abs() < 0.1 * values.std()
    rows = Linear(builder(None, config), name, 384, 256, part=range(50, 201)).weight
    columns = Linear(builder(None, config), name, 384, 256, part=range(160, 352), dim=1).weight
    assert dequantize(rows).equal(values[50:201]) and dequantize(columns).equal(values[:, 160:352])


@pytest.mark.parametrize(
    ("width", "widths", "groups"),
    [(1024, [512, 512], [128, 128]), (768, [192] * 4, [128, 64, 128, 64]), (6528, [3328, 3200], [128, 128])],
)
def test_an_mlp_is_cut_between_blocks_if_its_shards_stay_about_even(width, widths, groups):
    builds = [builder(None, BLOCKS, ParallelState(1, len(widths), rank)) for rank in range(len(widths))]
    downs = [GatedMLP(build, "mlp", 128, width).down_proj.weight for build in builds]
    assert ([down.shape[1] for down in downs], [down.group for down in downs]) == (widths, groups)


def test_gated_attention_keeps_its_blocks_and_deltanet_takes_two_matmuls(tmp_path):
    source = write_hybrid(tmp_path / "source", tokenizer=False, hidden_size=256, head_dim=128)
    config = configure(by_encoder(source, tmp_path, {r".*(self_attn|in_proj_qkv|in_proj_z)": "fp8 block"}).folder)
    layers = surveyed(config).model.layers
    assert layers[1].attention.qkv_proj.weight.block_rows == 128
    assert [type(matrix) for matrix in layers[0].attention.in_proj.matrices] == [Packed, torch.Tensor]
    assert not any(weight.fp8_activations for weight in contents(layers, Packed))
    on_hopper = surveyed(replace(config, fp8_activations=True)).model.layers
    assert all(weight.fp8_activations for weight in contents(on_hopper, Packed))


def test_quantization_fp8_gives_the_same_codes_in_any_cut(tmp_path):
    weight = torch.randn(40, 200, generator=torch.Generator().manual_seed(0)).bfloat16()
    weight[3] = 0
    build = builder(store(tmp_path, {"a": {"weight": weight}}), None, asked="fp8")
    whole, cut = Linear(build, "a", 200, 40).weight, Linear(build, "a", 200, 40, part=range(64, 128), dim=1).weight
    assert dequantize(cut).equal(dequantize(whole)[:, 64:128])
    torch.testing.assert_close(whole.row_scales, weight.float().abs().amax(1) / 448, atol=1e-30, rtol=0)
    torch.testing.assert_close(dequantize(whole)[:, :200], weight.float(), rtol=2**-4, atol=1e-5)
