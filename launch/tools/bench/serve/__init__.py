"""`launch bench serve`: a load generator for any OpenAI endpoint."""
