"""Two replicas that share one GPU."""

import os
import signal
from contextlib import closing

import psutil
import pytest

from enfilade import Request, SamplingParams
from enfilade.runtime.replicas.start import start_engines
from tests.invariant.kinds import KINDS
from tests.launch.children import alive
from tests.oracle import random_ids
from tests.replicas.streams import Answers, Seen, all_serve, once, options_for, with_scripts
from tests.waiting import eventually

SMALL = {"max_num_seqs": 8, "max_num_batched_tokens": 128, "num_gpu_blocks_override": 300, "batch_invariant": True}


def ids(answers):
    return {key: answer.token_ids for key, answer in answers.items()}


@pytest.mark.gpu
def test_streams_go_on_elsewhere_when_their_engine_is_killed(tmp_path):
    """Batch-invariant, so that recomputing a stream rounds as its first run did."""
    model = KINDS["dense"].write(tmp_path, True)
    options = options_for(model, device="cuda", dtype="bfloat16", data_parallel_size=2, share_gpus=True, **SMALL)
    params = [SamplingParams(seed=i, temperature=0.9 * (i % 2), max_tokens=400, ignore_eos=True) for i in range(8)]

    def on_replica(replica):
        return [Request(random_ids(i, 5 + 9 * i), params[i], str(i), data_parallel_rank=replica) for i in range(8)]

    with closing(start_engines(options)) as engines:
        assert [rank.device[:4] for replica in engines.replica_status() for rank in replica.ranks] == ["cuda"] * 2
        wanted = Answers(engines, on_replica(0)).wait()
        requests = with_scripts(on_replica(1), wanted)
        victim = psutil.Process(engines.replica_status()[1].pid)
        engines.watchers = [seen := Seen()]
        kill = once(lambda found: len(found) == 8, lambda: os.kill(victim.pid, signal.SIGKILL))
        assert ids(Answers(engines, requests, kill).wait()) == ids(wanted)
        assert seen[0][1].replica == 1 and {times.replica for piece, times in seen if piece.finished} == {0}
        assert sum(piece.accepted_tokens for piece, times in seen if times.replica == 0) > 0

        eventually(lambda: all_serve(engines), 300)
        assert ids(Answers(engines, requests).wait()) == ids(wanted) and seen[-1][1].replica == 1
        processes = [victim, *(psutil.Process(replica.pid) for replica in engines.replica_status())]
    assert not any(map(alive, processes))
