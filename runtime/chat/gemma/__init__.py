"""Gemma 4's template, and its tool calls, whose arguments have a notation of their own. Start at `calls.GemmaCalls`."""
