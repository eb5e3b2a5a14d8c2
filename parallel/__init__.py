"""Ranks and what passes between them. Nothing here knows a model."""
