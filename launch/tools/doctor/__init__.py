"""`launch doctor`: whether this machine can serve, and kernels compiled ahead of time."""
