"""The parts that time Enfilade and vLLM on the same work."""
