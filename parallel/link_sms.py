"""How many of a GPU's multiprocessors (SMs) the links between stages may take.

A NCCL transfer spins on whole SMs until its peer is ready, while this rank runs a step. By default it takes up to 32.
"""

from enfilade.parallel.topology import ParallelState

FORWARD_SMS, COMMIT_SMS = 2, 1


def link_sms(parallel: ParallelState) -> int:
    """The SMs that a rank's kernels leave to its links. The last stage's commits need none: they never wait."""
    receiving = 0 if parallel.is_first else FORWARD_SMS
    sending = 0 if parallel.is_last else FORWARD_SMS + COMMIT_SMS
    return receiving + sending
