"""OpenAI's bodies and responses, with vLLM's additions. It knows no transport: start at `routes.open_exchange`."""
