"""The draft heads inside DeepSeek-V4-Flash checkpoints: MTP in the first release, and DSpark in 0731."""
