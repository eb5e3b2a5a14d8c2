"""Runs the shards of `sample_sharded` in one process, as threads that take turns."""

import threading
from concurrent.futures import ThreadPoolExecutor

import torch
import torch.nn.functional as F

from enfilade.kernels import backends
from enfilade.kernels.layouts import Distributions, VocabShard


class Sharded:
    """Has a backend's `sample`, on whole logits. Each shard keeps its own drafted distributions."""

    def __init__(self, backend, shards):
        self.backend, self.shards = backend, shards
        self.drafted = []
        self.exchanged = []
        """The bytes of each exchange, from all shards."""

    def sample(self, logits, rows, sampling, batch, allowed, first_draft=None):
        share = -(-logits.shape[2] // self.shards)
        parts = F.pad(logits, (0, share * self.shards - logits.shape[2]), value=torch.nan).split(share, 2)
        if sampling.drafted and not self.drafted:
            self.drafted = [Distributions(*(field.clone() for field in sampling.drafted)) for _ in parts]
        turn, barrier, sent = threading.Lock(), threading.Barrier(self.shards), [None] * self.shards
        name = backends.chosen.name

        def run(shard):
            def exchange(message):
                sent[shard] = message
                turn.release()  # Triton's interpreter runs one kernel at a time.
                try:
                    barrier.wait()
                    received = torch.stack(sent)
                    barrier.wait()
                finally:
                    turn.acquire()
                self.exchanged += [received.nbytes] * (shard == 0)
                return received

            own = sampling._replace(drafted=self.drafted[shard]) if sampling.drafted else sampling
            args = parts[shard], VocabShard(shard * share, exchange), rows, own, batch, allowed, first_draft
            try:
                with turn, backends.choosing(name):
                    return self.backend.sample_sharded(*args)
            except threading.BrokenBarrierError:
                return None  # Another shard has the error to show.
            except BaseException:
                barrier.abort()
                raise

        with ThreadPoolExecutor(self.shards) as pool:
            first, *others = pool.map(run, range(self.shards))
        assert all(torch.equal(first, picks) for picks in others)
        return first
