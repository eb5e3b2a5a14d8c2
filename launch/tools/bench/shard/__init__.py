"""`launch bench shard`: one rank of a layout, alone on one GPU."""
