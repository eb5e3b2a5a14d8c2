"""Drafters that draft one token at a time: MTP heads, EAGLE-3 and draft models."""
