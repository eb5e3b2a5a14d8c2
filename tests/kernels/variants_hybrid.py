"""Each kernel that Qwen3.5 adds or varies, once, at Qwen3.8-27B's shapes."""

from enfilade.kernels import reference
from enfilade.kernels import triton as tuned
from tests.kernels.scenes import make_plan, make_rows, randn
from tests.kernels.test_delta import REAL, make_inputs, make_net, make_state


def call_every_op(dtype):
    batch = reference.prepare(make_rows([9, 9], 7), make_plan([1], 8, [(2, 0, 8)]), 16)
    net = make_net(REAL, dtype)
    tuned.gated_delta(make_inputs(16, net, dtype), net, make_state(3, REAL, 8, dtype), batch)
    step = reference.prepare(make_rows([9]), make_plan([1], 1), 16)
    tuned.gated_delta(make_inputs(1, net, dtype), net, make_state(3, REAL, 8, dtype), step)
    qkv, gates = randn(16, 56 * 256, dtype=dtype).split([32 * 256, 24 * 256], dim=1)
    q = tuned.rope_store(qkv, randn(1, 2, 4, 16, 256, dtype=dtype), batch, randn(1, 64), *randn(2, 256), 0.1)
    tuned.sigmoid_gate(q.flatten(1), gates)
    tuned.add_norm(randn(16, 5120), None, randn(5120, dtype=dtype), 0.1, plus_one=True)
