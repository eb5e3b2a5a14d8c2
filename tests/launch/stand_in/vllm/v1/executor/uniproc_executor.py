"""A stand-in for vLLM's executor for one GPU."""


class UniProcExecutor:
    def _distributed_args(self):
        return "tcp://127.0.0.1:29500", 0, 0
