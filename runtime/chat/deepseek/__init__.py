"""DeepSeek-V4's chat format, which has no Jinja template. Start at `request.write_prompt`."""
