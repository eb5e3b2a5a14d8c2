"""Harmony, the chat format of gpt-oss. An answer is a row of messages, each with a header that says what it is for."""
