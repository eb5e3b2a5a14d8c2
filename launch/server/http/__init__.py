"""The HTTP server: OpenAI's and Anthropic's routes, with vLLM's for tokens, health and metrics."""
