"""`launch bench all`: every figure of the performance page, each beside its floor or baseline."""
