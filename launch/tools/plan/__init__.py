"""`launch plan`: the layouts of a model that fit on some GPUs, from its config alone."""
