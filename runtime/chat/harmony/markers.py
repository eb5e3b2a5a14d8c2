"""Harmony's control tokens. A message is `<|start|>`, a header, `<|message|>`, its text, and one of `ENDS`."""

START, CHANNEL, CONSTRAIN, MESSAGE = "<|start|>", "<|channel|>", "<|constrain|>", "<|message|>"
END, CALL, RETURN = "<|end|>", "<|call|>", "<|return|>"

ENDS = (END, CALL, RETURN)
STOPS = (CALL, RETURN)
"""These also end the answer. After `<|end|>`, the model goes on to its next message."""
TOKENS = (START, CHANNEL, CONSTRAIN, MESSAGE, *ENDS)

ASSISTANT = f"{START}assistant"
"""A prompt ends with this, so an answer starts in the middle of a header."""
NEXT_MESSAGE = END + ASSISTANT
ANALYSIS = f"{CHANNEL}analysis{MESSAGE}"
COMMENTARY = f"{CHANNEL}commentary{MESSAGE}"

TOOL_PARSER, REASONING_PARSER = "openai", "openai_gptoss"
"""vLLM's names for the format."""
