"""Sampling parameters, and log probabilities."""
