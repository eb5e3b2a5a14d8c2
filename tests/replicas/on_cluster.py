"""`python -m tests.replicas.on_cluster MODEL`, on a cluster's head: two replicas at PP 2, through three faults.

It checks the answers itself, and prints a line of JSON for each stage. To cut a node off, it prints the node's address
and waits for a line.
"""

import json
import os
import signal
import sys
import time
from contextlib import closing
from dataclasses import replace
from functools import partial

from enfilade.runtime.driver.engine import Engine
from enfilade.runtime.replicas.start import start_engines
from tests.replicas.streams import Answers, Seen, all_serve, assert_same, once, options_for, sixteen_streams
from tests.waiting import eventually


def say(**message):
    print(json.dumps(message), flush=True)


def pinned(requests, replica):
    return [replace(request, data_parallel_rank=replica) for request in requests]


def nodes(engines):
    return [[rank.node for rank in replica.ranks] for replica in engines.replica_status()]


def signal_engine(number, replica):
    os.kill(replica.pid, number)


def cut_off_last_stage(replica):
    signal_engine(signal.SIGSTOP, replica)  # So that no stream ends while the test is being asked.
    say(cut=replica.ranks[-1].node)
    sys.stdin.readline()
    signal_engine(signal.SIGCONT, replica)


def through_fault(engines, requests, wanted, victim, fault):
    """All the streams start on the victim."""
    engines.watchers = [seen := Seen()]
    faulted = []

    def make_fault():
        fault(engines.replica_status()[victim])
        faulted.append(time.monotonic())

    found = Answers(engines, pinned(requests, victim), once(lambda found: len(found) == len(wanted), make_fault))
    while not (trouble := engines.replica_status()[victim].trouble):
        time.sleep(0.005)
    noticed = time.monotonic()
    assert_same(found.wait(), wanted)

    elsewhere = [(piece, times) for piece, times in seen if times.replica != victim]
    resumed = {(piece.request_id, piece.index): times.now for piece, times in reversed(elsewhere)}
    assert sum(piece.accepted_tokens for piece, _ in elsewhere) > 0
    eventually(lambda: all_serve(engines), 600)
    seconds = {"noticed": noticed - faulted[0], "resumed": max(resumed.values()) - noticed}
    say(trouble=trouble, moved=len(resumed), nodes=nodes(engines), **seconds)


def main(model):
    with closing(Engine(options_for(model, ray_address="local"))) as alone:
        requests, wanted = sixteen_streams(alone)
    with closing(start_engines(options_for(model, data_parallel_size=2, pipeline_parallel_size=2))) as engines:
        for replica in range(2):
            assert_same(Answers(engines, pinned(requests, replica)).wait(), wanted)
        tokens = [replica.stats.generated_tokens for replica in engines.replica_status()]
        say(nodes=nodes(engines), tokens=tokens)

        through_fault(engines, requests, wanted, 0, partial(signal_engine, signal.SIGKILL))
        through_fault(engines, requests, wanted, 1, partial(signal_engine, signal.SIGSTOP))
        through_fault(engines, requests, wanted, 0, cut_off_last_stage)
        assert_same(Answers(engines, pinned(requests, 0)).wait(), wanted)
        say(restarts=[[replica.engine_restarts, replica.restarts] for replica in engines.replica_status()])
        sys.stdin.readline()


if __name__ == "__main__":
    main(sys.argv[1])
