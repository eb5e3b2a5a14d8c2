"""vLLM's executor for one GPU, without its open port. Only vLLM's own processes import this."""

import os

from vllm.v1.executor.uniproc_executor import UniProcExecutor

from enfilade.launch.tools.bench.suite.versus.engines import RENDEZVOUS_VARIABLE

if not hasattr(UniProcExecutor, "_distributed_args"):
    raise RuntimeError("this version of vLLM would open a port to other hosts; use vLLM 0.26")


class FileRendezvousExecutor(UniProcExecutor):
    """PyTorch's TCP rendezvous listens on every address, whichever one it is given. A file needs no port."""

    def _distributed_args(self) -> tuple[str, int, int]:
        _, rank, local_rank = super()._distributed_args()
        return f"file://{os.environ[RENDEZVOUS_VARIABLE]}", rank, local_rank  # PyTorch does not unquote the path.
