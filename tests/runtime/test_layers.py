"""The layer library, apart from any family."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

from enfilade import LLM, ConfigError
from enfilade.kernels.formats import Packed
from enfilade.kernels.reference.weights import dequantize
from enfilade.parallel.collectives import Mesh
from enfilade.parallel.topology import ParallelState
from enfilade.runtime.config.options import EngineOptions
from enfilade.runtime.config.resolve import resolve
from enfilade.runtime.drafters.script import ScriptDrafter
from enfilade.runtime.layers.base import Builder
from enfilade.runtime.layers.linear import Linear
from enfilade.runtime.layers.mlp import GatedMLP
from enfilade.runtime.layers.state import Spec
from enfilade.runtime.loader.formats.choice import Quantization
from enfilade.runtime.loader.weights import Loader, Survey
from enfilade.runtime.models.qwen3 import Qwen3, Qwen3Config


@pytest.fixture
def build(tiny_qwen3):
    engine = resolve(EngineOptions(tiny_qwen3, device="cpu", load_format="dummy"))
    return Builder(engine, Mesh(ParallelState()), Loader(None, torch.device("cpu"), torch.float32, 0, lambda _: None))


@pytest.mark.parametrize("quantised", [False, True])
def test_one_linear_layer_serves_every_format(build, quantised):
    blocks = {"quant_method": "fp8", "weight_block_size": [128, 128]} if quantised else None
    build = replace(build, quantization=Quantization.read({"quantization_config": blocks}, None))
    x = torch.randn(3, 256, generator=torch.Generator().manual_seed(0))
    linear = Linear(build, "linear", 256, 384, bias=True)
    assert isinstance(linear.weight, Packed) == quantised
    wanted = F.linear(x, dequantize(linear.weight), linear.bias)
    torch.testing.assert_close(linear(x), wanted)
    torch.testing.assert_close(linear.select_outputs(range(128, 256))(x, torch.empty(3, 128)), wanted[:, 128:256])

    mlp = GatedMLP(build, "mlp", 256, 128, bias=True)
    gate, up = F.linear(x, dequantize(mlp.gate_up_proj.weight), mlp.gate_up_proj.bias).chunk(2, 1)
    wanted = F.linear(F.silu(gate) * up, dequantize(mlp.down_proj.weight), mlp.down_proj.bias)
    torch.testing.assert_close(mlp(x, torch.zeros(3, 256)).total(), wanted)


def test_a_model_is_built_under_a_prefix_and_its_layers_name_all_that_it_read(build):
    survey = Survey(torch.float32)
    model = Qwen3(Qwen3Config.read(build.engine.model.raw), replace(build, weights=survey), "draft.")
    parameters = {name: tensor for name, tensor in model.named_parameters() if "cos_sin_cache" not in name}
    assert all(name.startswith("draft.") for name in (*survey.sizes, *parameters, *model.paged_state))
    assert sum(tensor.nbytes for tensor in parameters.values()) == survey.bytes
    assert parameters["draft.model.layers.2.self_attn.qkv_proj.matrices.0"].shape == ((6 + 2 * 3) * 16, 56)


class Squatter(ScriptDrafter):
    def __init__(self, config, mesh, weights, target):
        super().__init__(config, mesh, weights, target)
        self.row_state = {"model.layers.0.self_attn": Spec((4,), torch.int64)}


def test_a_drafter_cannot_share_a_tensor_of_the_models_by_its_name(tiny_qwen3):
    with pytest.raises(ConfigError, match=r"drafter declares 'model\.layers\.0\.self_attn'"):
        LLM(tiny_qwen3, speculative_config={"method": f"{__name__}:Squatter"})
