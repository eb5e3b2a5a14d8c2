"""One rank's all-reduce kernel, with its peers' part already done. So it runs in the emulator, or under a sanitizer.

tests/parallel/test_custom_all_reduce.py has real peers.
"""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from enfilade.kernels import backends, ops
from enfilade.kernels.cuda import all_reduce as kernel
from enfilade.kernels.cuda.all_reduce import LANE_BYTES, LANES, MAX_RANKS, SLOT_BYTES, Peers
from enfilade.parallel.all_reduce_limits import SIZES
from tests.kernels.scenes import DEVICE, randn
from tests.trees import tree_sum

pytestmark = pytest.mark.usefixtures("volta")
F32, F16, BF16 = kernel.KINDS
ON_GPU = torch.cuda.is_available()


def rarely(*values):
    """Each type is another build of the emulator."""
    return pytest.param(*values, marks=() if ON_GPU else pytest.mark.full)


@pytest.fixture(params=[backends.VOLTA, backends.TRITON] if ON_GPU else [backends.VOLTA])
def backend(request, volta):
    with backends.choosing(request.param):
        yield


class Inboxes:
    """They share a buffer with their addresses, as the emulator lets a kernel touch only its arguments' buffers."""

    def __init__(self, ranks, rank, blocks, timeout=10):
        memory = torch.zeros(128 + ranks * blocks * LANE_BYTES, dtype=torch.uint8, device=DEVICE)
        lanes = memory[128:].view(ranks, blocks, LANE_BYTES)
        addresses = memory[: 8 * ranks].view(torch.int64).copy_(torch.tensor([own.data_ptr() for own in lanes]))
        self.slots = lanes[..., : 2 * SLOT_BYTES].unflatten(-1, (2, SLOT_BYTES))
        self.arrived = lanes[..., 2 * SLOT_BYTES :].view(torch.int32)[..., :ranks]
        self.peers = Peers(addresses, rank, blocks, torch.zeros(1, dtype=torch.int32, device=DEVICE), timeout)
        self.ranks, self.rank, self.turn = ranks, rank, 0

    def deliver(self, parts, shots, by_rows=False):
        """Do the other ranks' work. Returns what all the slots must hold once this rank has done its own."""
        share = kernel._share(parts[0], self.peers, by_rows)
        shares = parts.cpu().flatten(1).view(torch.uint8).split(share, dim=1)
        sums = tree_sum(parts.cpu()).flatten().view(torch.uint8).split(share)
        before = torch.full(self.slots.shape, 255, dtype=torch.uint8)
        after = before.clone()
        for block, (values, total) in enumerate(zip(shares, sums, strict=True)):
            for sender, receiver, shot, place, data in self._messages(values, total, shots):
                where = receiver, block, (self.turn + shot) % 2, slice(place, place + len(data))
                if sender != self.rank and receiver == self.rank:
                    before[where] = data
                if self.rank in (sender, receiver):
                    after[where] = data
        self.slots.copy_(before)
        self.turn += shots
        self.arrived[self.rank] = self.turn
        self.arrived[self.rank, :, self.rank] = self.turn - shots
        self.used = len(shares)
        return after

    def assert_sent(self, slots):
        assert torch.equal(self.slots.cpu(), slots)
        assert (self.arrived[:, : self.used, self.rank] == self.turn).all()
        assert not self.peers.given_up.item()

    def _messages(self, values, total, shots):
        part = -(-len(total) // (128 * self.ranks)) * 128
        for sender in range(self.ranks):
            for receiver in range(self.ranks):
                if shots == 1:
                    yield sender, receiver, 1, sender * len(total), values[sender]
                else:
                    yield sender, receiver, 1, sender * part, values[sender, receiver * part :][:part]
                    yield sender, receiver, 2, sender * part, total[sender * part :][:part]


SUMS = [(2, 0, 1, 16), (3, 1, 2, 4096 + 16), (4, 2, 3, 8192 + 48), (6, 5, 2, 40_000), (8, 7, 1, 2**15)]
NORMS = [(2, 1, 3, 1, 8), (3, 0, 2, 5, 56), (6, 4, 2, 3, 2880), (8, 2, 1, 2, 4096)]
if ON_GPU:
    SUMS += [(3, 2, LANES, 2**21)]
    NORMS += [(2, 1, LANES, 130, 4096)]


@pytest.mark.parametrize("dtype", [F32, rarely(F16), BF16])
@pytest.mark.parametrize(("ranks", "rank", "blocks", "size"), SUMS)
def test_both_forms_send_to_every_peer_and_sum_pairwise(backend, dtype, ranks, rank, blocks, size):
    inboxes = Inboxes(ranks, rank, blocks)
    for shots in 2, 1, 2:
        parts = randn(ranks, size // dtype.itemsize, dtype=dtype)
        slots = inboxes.deliver(parts, shots)
        x = parts[rank].clone()
        assert kernel.takes(x, inboxes.peers, shots)
        kernel.all_reduce(x, inboxes.peers, shots)
        assert torch.equal(x, tree_sum(parts))
        torch.testing.assert_close(x, parts.double().sum(0).to(dtype))
        inboxes.assert_sent(slots)


@pytest.mark.parametrize(
    ("dtype", "gain"), [(BF16, BF16), (F32, F16), rarely(F16, F16), rarely(F32, BF16), rarely(F32, F32)]
)
@pytest.mark.parametrize(("ranks", "rank", "blocks", "tokens", "hidden"), NORMS)
def test_fused_it_is_the_sum_and_then_add_norm(backend, dtype, gain, ranks, rank, blocks, tokens, hidden):
    inboxes, weight, eps = Inboxes(ranks, rank, blocks), randn(hidden, dtype=gain), 0.1
    for shots, plus_one in (1, False), (2, True):
        parts, residual = randn(ranks, tokens, hidden, dtype=dtype), randn(tokens, hidden, dtype=F32)
        slots, x, unfused_residual = (
            inboxes.deliver(parts, shots, by_rows=True),
            parts[rank].clone(),
            residual.cpu() + 0,
        )
        assert kernel.takes(x, inboxes.peers, shots, weight)
        normed = kernel.all_reduce_add_norm(x, inboxes.peers, shots, residual, weight, eps, plus_one)
        with backends.choosing(None):
            unfused = ops.add_norm(unfused_residual, tree_sum(parts).cpu(), weight.cpu(), eps, plus_one=plus_one)
        assert torch.equal(residual.cpu(), unfused_residual) and torch.equal(x, parts[rank])
        torch.testing.assert_close(normed.cpu(), unfused)
        exact = F.rms_norm(residual.double(), (hidden,), weight.double() + plus_one, eps)
        torch.testing.assert_close(normed, exact.to(gain))
        inboxes.assert_sent(slots)


def test_tensors_that_are_strided_or_misaligned_are_copied(backend):
    inboxes, parts = Inboxes(2, 0, 1), randn(2, 3, 8, dtype=BF16)
    x, residual = parts[0].t().contiguous().t(), randn(3, 9, dtype=F32)[:, 1:]
    weight, added = randn(9, dtype=BF16)[1:], residual + tree_sum(parts)
    inboxes.deliver(parts, 2, by_rows=True)
    normed = kernel.all_reduce_add_norm(x, inboxes.peers, 2, residual, weight, 1e-6, False)
    assert torch.equal(residual, added)
    torch.testing.assert_close(normed, F.rms_norm(added, (8,), weight.float(), 1e-6).to(BF16))
    inboxes.deliver(parts, 1)
    kernel.all_reduce(x, inboxes.peers, 1)
    assert torch.equal(x, tree_sum(parts))


@pytest.mark.parametrize("shots", [1, 2])
@pytest.mark.parametrize(("given_up", "seconds"), [(0, 0.01), (1, 600)])
def test_a_missing_peer_makes_this_sum_and_the_next_nan(backend, given_up, seconds, shots):
    inboxes, parts = Inboxes(2, 0, 1, seconds), randn(2, 4, 8, dtype=BF16)
    inboxes.peers.given_up.fill_(given_up)
    kernel.all_reduce(first := parts[0].clone(), inboxes.peers, shots)
    assert inboxes.arrived[1, 0, 0] == 1  # It must not vouch for a second shot.
    inboxes.turn = shots
    inboxes.deliver(parts, shots, by_rows=True)
    residual, weight = randn(4, 8, dtype=F32), randn(8, dtype=BF16)
    second = kernel.all_reduce_add_norm(parts[0], inboxes.peers, shots, residual, weight, 1e-6, False)
    assert first.isnan().all() and second.isnan().all() and inboxes.peers.given_up.item()


def described(ranks, blocks):
    return Peers(torch.empty(ranks), 0, blocks, torch.empty(1), 0)


@given(st.integers(2, MAX_RANKS), st.integers(1, LANES), st.integers(1, 600), st.integers(1, 5000), st.booleans())
def test_what_it_takes_fits_the_lanes(ranks, blocks, tokens, packs, by_rows):
    x, peers = torch.empty(tokens, 4 * packs, device="meta"), described(ranks, blocks)
    share = kernel._share(x, peers, by_rows)
    assert share * blocks >= x.nbytes and share % (16 * packs if by_rows else 16) == 0
    for shots, part in (1, share), (2, -(-share // (128 * ranks)) * 128):
        assert ranks * part <= SLOT_BYTES or not kernel.takes(x, peers, shots, x[0] if by_rows else None)


def test_two_shots_take_the_largest_timed_message_and_odd_ones_are_left():
    peers, weight = described(MAX_RANKS, 40), torch.empty(4096, dtype=BF16)
    x = torch.empty(SIZES[-1] // weight.nbytes, 4096, dtype=BF16, device="meta")
    assert kernel.takes(x, peers, 2) and kernel.takes(x, peers, 2, weight) and not kernel.takes(x, peers, 1)
    assert kernel.takes(x[:2, :4], peers, 1) and not kernel.takes(x[:2, :4], peers, 1, weight[:4])
    assert not kernel.takes(x[:1, :4], peers, 1) and not kernel.takes(x.double(), peers, 2)
    assert not kernel.takes(x.half(), peers, 2, weight)
