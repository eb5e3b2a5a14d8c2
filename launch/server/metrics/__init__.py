"""Prometheus metrics, under vLLM's names where it has one."""
