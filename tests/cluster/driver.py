"""`python -m tests.cluster.driver MODEL`, on a cluster's head: eight streams through each of four faults.

When the streams are open it prints its ranks, and waits for a line to say that the fault has been made. Then it prints
what it saw.
"""

import json
import sys

from enfilade import LLM
from tests.probes import ORACLE, PROBE
from tests.runtime.outages import eight_requests, through_fault


def say(**message):
    print(json.dumps(message), flush=True)


def main(model):
    with LLM(model, ray_address="local", enable_prefix_caching=False, show_progress=False) as plain:
        wanted = plain.run(eight_requests(160))
    with LLM(model, pp=2, tp=2, **ORACLE, **PROBE) as llm:

        def ranks():
            return [status._asdict() for status in llm.engine.rank_status()]

        def fault():
            say(ranks=ranks())
            sys.stdin.readline()

        for _ in range(4):
            trouble, noticed, resumed = through_fault(llm, wanted, fault)
            say(trouble=trouble, noticed=noticed, resumed=resumed, ranks=ranks())
        sys.stdin.readline()


if __name__ == "__main__":
    main(sys.argv[1])
