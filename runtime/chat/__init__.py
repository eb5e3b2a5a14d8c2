"""Messages to a prompt, and an answer to a message: Jinja templates, DeepSeek-V4's format, reasoning and tool calls."""
