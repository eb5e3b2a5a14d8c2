"""The HTTP server: OpenAI's routes, with vLLM's for tokens, health and metrics."""
