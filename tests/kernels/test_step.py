"""All the ops in a row, as a round uses them: against the references, and replayed from a CUDA graph."""

import pytest
import torch

from enfilade.kernels import layouts, ops, reference
from enfilade.kernels import triton as tuned
from tests.kernels.scenes import (
    DTYPES,
    assert_fields_equal,
    assert_rows_close,
    clone,
    make_plan,
    make_rotation,
    make_rows,
    make_sampling,
    randn,
)

pytestmark = pytest.mark.usefixtures("either_build")


class Model:
    """Two layers, which share their weights. The cache starts out random, in place of a prefill."""

    def __init__(self, rows, hidden, heads, kv_heads, size, vocabulary, dtype):
        shapes = [((heads + 2 * kv_heads) * size, hidden), (hidden, heads * size), (4 * hidden, hidden)]
        shapes += [(hidden, 2 * hidden), (vocabulary, hidden)]
        self.weights = [randn(*shape, dtype=dtype, scale=shape[1] ** -0.5) for shape in shapes]
        self.norm, self.head_norm = randn(hidden, dtype=dtype), randn(size, dtype=dtype)
        self.caches = randn(2, rows.page_table.numel() + 1, 2, kv_heads, 16, size, dtype=dtype)
        self.cos_sin_cache = make_rotation(rows.tokens.shape[1], size)

    def round(self, route, rows, sampling, plan, caches):
        qkv, o, gated, down, head = self.weights
        batch = route.prepare(rows, plan, 16)
        residual, x = route.embed(batch.ids, head, 0), None
        for cache in caches:
            x = route.linear(route.add_norm(residual, x, self.norm, 1e-6), qkv, None, None)
            x = route.rope_store(x, cache, batch, self.cos_sin_cache, self.head_norm, self.head_norm, 1e-6)
            x = route.linear(route.paged_attention(x, cache, batch, 0.1), o, None, None)
            x = route.gated_linear(route.add_norm(residual, x, self.norm, 1e-6), gated, None)
            x = route.linear(x, down, None, None)
        logits = residual.new_empty(plan.num_sampled, plan.width, len(head))
        route.linear(route.add_norm(residual, x, self.norm, 1e-6), head, None, logits.flatten(0, 1))
        commit = route.verify(route.sample(logits, rows, sampling, batch, None), rows, sampling, batch)
        route.apply_commit(rows, commit)
        drafts, counts = route.ngram_draft(rows, plan.rows, 1, 3)
        commit[:, -drafts.shape[1] :], commit[:, layouts.NUM_DRAFTS] = drafts, counts
        route.apply_commit(rows, commit)
        return logits


def test_rounds_match_the_reference():
    rows, plan = make_rows([30, 15], max_drafts=2, vocabulary=5, max_length=48), make_plan([2, 1], 3)
    model, sampling = Model(rows, 16, 2, 1, 16, 5, torch.float32), make_sampling(rows, 5, temperature=1.0)
    expected_rows, expected_state = clone(rows), (clone(sampling), plan, model.caches[:1].clone())
    for _ in range(2):
        logits = model.round(tuned, rows, sampling, plan, model.caches[:1])
        assert_rows_close(logits, model.round(reference, expected_rows, *expected_state))
        assert_fields_equal(rows, expected_rows)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("sequences", "width"), [(1, 1), (1, 5), (4, 4), (40, 4)])
def test_one_graph_serves_every_length(dtype, sequences, width, monkeypatch):
    """Replays overlap their kernels. They must give the very bits of launches that each wait for the device."""
    rows = make_rows([1] * sequences, vocabulary=1000, max_length=4200)
    plan, sampling = make_plan(range(1, sequences + 1), width), make_sampling(rows, 1000, temperature=1.0, top_k=20)
    model = Model(rows, 2560, 32, 8, 128, 1000, dtype)
    model.round(ops, rows, sampling, plan, model.caches)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        logits = model.round(ops, rows, sampling, plan, model.caches)

    route = ops._backend
    monkeypatch.setattr(ops, "_backend", lambda device: torch.cuda.synchronize() or route(device))
    for length in 4096, 1, 63, 700:
        rows.length[1:] = length // torch.arange(1, sequences + 1) + 1
        expected_rows, expected_state = clone(rows), (clone(sampling), plan, model.caches.clone())
        if dtype == torch.float32:
            exact = model.round(reference, clone(rows), clone(sampling), plan, model.caches.clone())
        for repeat in range(10):
            graph.replay()
            assert torch.equal(logits, model.round(ops, expected_rows, *expected_state))
            assert_fields_equal(rows, expected_rows)
            if dtype == torch.float32 and repeat == 0:
                torch.testing.assert_close(logits, exact, rtol=0, atol=1e-4)
