"""`launch serve`: the HTTP and gRPC servers, OpenAI's API, and metrics."""
