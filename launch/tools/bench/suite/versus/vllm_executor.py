"""vLLM's executor for one GPU, without its open port. Only vLLM's own processes import this."""

import os
from pathlib import Path

from vllm.v1.executor.uniproc_executor import UniProcExecutor

from enfilade.launch.tools.bench.suite.versus.engines import RENDEZVOUS_VARIABLE


class FileRendezvousExecutor(UniProcExecutor):
    """PyTorch's TCP rendezvous listens on every address, whichever one it is given. A file needs no port."""

    def _distributed_args(self) -> tuple[str, int, int]:
        _, rank, local_rank = super()._distributed_args()
        return Path(os.environ[RENDEZVOUS_VARIABLE]).as_uri(), rank, local_rank
