"""Runs a worker on each rank, and carries commands to them."""
