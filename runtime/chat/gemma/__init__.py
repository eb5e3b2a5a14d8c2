"""Gemma 4's tool calls, whose arguments have a notation of their own. Start at `calls.GemmaCalls`."""
