"""The engine's options, and how they are resolved into a frozen configuration."""
