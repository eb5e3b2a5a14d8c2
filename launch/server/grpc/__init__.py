"""The gRPC server: `vllm.grpc.engine.VllmEngine`, `enfilade.v1.Enfilade`, health and reflection."""
