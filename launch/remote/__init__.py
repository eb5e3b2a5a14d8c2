"""The `enfilade.v1` gRPC protocol. Clients generate their stubs from this folder's `.proto` file."""
