"""The one process that schedules. It holds no tensors."""
