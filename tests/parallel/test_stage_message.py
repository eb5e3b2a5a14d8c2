"""The message between stages: its slices make up the tensors, and no slice outgrows the rings."""

import torch
from hypothesis import given
from hypothesis import strategies as st

from enfilade.parallel.stage_message import SMALLEST_SLICED, MessageLayout
from enfilade.runtime.layers.state import Spec

SHAPES = st.lists(st.integers(1, 40), min_size=1, max_size=2).map(tuple)
SPECS = st.lists(st.builds(Spec, SHAPES, st.sampled_from([torch.float32, torch.bfloat16])), min_size=1, max_size=3)


@given(SPECS, st.integers(1, 8), st.integers(1, 300), st.integers(0, 300))
def test_the_slices_are_one_copy_of_the_tensors(specs, shards, tokens, more_tokens):
    specs = {str(i): spec for i, spec in enumerate(specs)}
    layout, generator = MessageLayout(specs, shards), torch.Generator().manual_seed(tokens)
    tensors = {name: torch.randn(tokens, *s.shape, generator=generator).to(s.dtype) for name, s in specs.items()}
    slices = torch.full((shards, layout.slice_bytes(tokens)), 255, dtype=torch.uint8)
    for shard in range(shards):
        layout.pack(tensors, tokens, shard, slices[shard])
    assert slices[0].nbytes <= layout.largest_slice(tokens + more_tokens)

    size = sum(tensor.nbytes for tensor in tensors.values())
    if size >= SMALLEST_SLICED:
        assert slices.nbytes < size + 16 * (shards + len(specs))
    for message in [slices.flatten()] if layout.is_sliced(tokens) else slices:
        received = layout.unpack(message, tokens)
        assert all(torch.equal(received[name], tensors[name]) for name in specs)
        assert all(tensor.data_ptr() % 16 == 0 for tensor in received.values())
