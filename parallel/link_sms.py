"""How many of a GPU's multiprocessors (SMs) the links between stages may take.

A NCCL transfer spins on whole SMs until its peer is ready, while this rank runs a step. By default it takes up to 32.
With two for each link, a middle stage's prefill is up to 9% slower.
"""

from enfilade.parallel.topology import ParallelState

SMS_OF_A_LINK = 1


def link_sms(parallel: ParallelState) -> int:
    """The SMs that a rank's kernels leave to its links. The last stage's commits need none: they never wait."""
    from_previous_stage = 0 if parallel.is_first else 1
    to_next_stage_and_commits = 0 if parallel.is_last else 2
    return SMS_OF_A_LINK * (from_previous_stage + to_next_stage_and_commits)
