"""`launch bench all`: every figure of the performance page, each beside vLLM, its floor or a baseline."""
