"""Sampling parameters, grammars, and log probabilities."""
