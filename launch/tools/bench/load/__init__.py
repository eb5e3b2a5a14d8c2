"""`launch bench load`."""
