"""The batch-invariant twins of the backends. A token's bits depend on its own sequence's tokens, and on nothing else.

The number of rows, the shard and the padding may choose tiles and grids. They never choose an order of addition, or a
point of rounding. `docs/batch-invariance.md` gives the order of each op. Each twin lists every op, so that a new one is
not taken for invariant until someone has said so.
"""
