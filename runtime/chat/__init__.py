"""DeepSeek-V4's chat format, which has no Jinja template: messages to a prompt, and an answer to a message."""
