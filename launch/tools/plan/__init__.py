"""`launch plan`: the layouts of a model that fit on some cards, from its config alone."""
