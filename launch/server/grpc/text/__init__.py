"""The `enfilade.v1.Enfilade` service."""
