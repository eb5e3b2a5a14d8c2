"""One rank's all-reduce kernel, with its peers' part already done. So it runs in the emulator, or under a sanitizer.

tests/parallel/test_one_shot.py has real peers.
"""

import pytest
import torch

from enfilade.kernels.cuda.all_reduce import BLOCK_BYTES, KINDS, LANE_BYTES, MAX_BYTES, MAX_RANKS, all_reduce
from tests.kernels.scenes import DEVICE, randn
from tests.trees import tree_sum

pytestmark = pytest.mark.usefixtures("volta")
SLOT_BYTES = 2 * MAX_RANKS * BLOCK_BYTES


class Inboxes:
    """They share a buffer with their addresses, as the emulator lets a kernel touch only its arguments' buffers."""

    def __init__(self, ranks, size):
        blocks = -(-size // BLOCK_BYTES)
        memory = torch.zeros(128 + ranks * blocks * LANE_BYTES, dtype=torch.uint8, device=DEVICE)
        lanes = memory[128:].view(ranks, blocks, LANE_BYTES)
        self.addresses = memory[: 8 * ranks].view(torch.int64).copy_(torch.tensor([own.data_ptr() for own in lanes]))
        self.slots = lanes[..., :SLOT_BYTES].unflatten(-1, (2, MAX_RANKS, BLOCK_BYTES))
        self.arrived = lanes[..., SLOT_BYTES:].view(torch.int32)[..., :ranks]
        self.given_up = torch.zeros(1, dtype=torch.int32, device=DEVICE)

    def deliver(self, x, sender, receiver, turn):
        for block, piece in enumerate(x.view(torch.uint8).split(BLOCK_BYTES)):
            self.slots[receiver, block, turn % 2, sender, : len(piece)] = piece
        self.arrived[receiver, :, sender] = turn


@pytest.mark.parametrize("dtype", KINDS)
@pytest.mark.parametrize(
    ("ranks", "rank", "size"), [(2, 0, 16), (3, 1, 4096), (4, 2, 2 * BLOCK_BYTES + 48), (8, 7, MAX_BYTES)]
)
def test_it_sends_to_every_peer_and_sums_pairwise(dtype, ranks, rank, size):
    inboxes, peers = Inboxes(ranks, size), [peer for peer in range(ranks) if peer != rank]
    for turn in 1, 2, 3:
        parts = randn(ranks, size // dtype.itemsize, dtype=dtype)
        for peer in peers:
            inboxes.deliver(parts[peer], peer, rank, turn)
        all_reduce(x := parts[rank].clone(), inboxes.addresses, rank, inboxes.given_up, 10)
        assert torch.equal(x, tree_sum(parts))
        for peer in peers:
            sent = inboxes.slots[peer, :, turn % 2, rank].flatten()
            assert torch.equal(sent[:size].view(dtype), parts[rank]) and not sent[size:].any()
            assert (inboxes.arrived[peer, :, rank] == turn).all()
    assert not inboxes.given_up.item()


@pytest.mark.parametrize(("given_up", "seconds"), [(0, 0.01), (1, 600)])
def test_a_missing_peer_makes_this_sum_and_the_next_nan(given_up, seconds):
    inboxes, (first, second) = Inboxes(2, 64), randn(2, 32, dtype=torch.float16)
    all_reduce(first, inboxes.addresses, 0, inboxes.given_up.fill_(given_up), seconds)
    inboxes.deliver(second, 1, 0, 2)
    all_reduce(second, inboxes.addresses, 0, inboxes.given_up, seconds)
    assert first.isnan().all() and second.isnan().all() and inboxes.given_up.item()
