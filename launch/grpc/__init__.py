"""The `vllm.grpc.engine.VllmEngine` service."""
