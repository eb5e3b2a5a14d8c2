"""Mistral's two formats of tool calls, and what its templates ask of a conversation."""
