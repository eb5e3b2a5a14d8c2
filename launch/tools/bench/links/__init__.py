"""`launch bench links`: what the links between stages cost a rank's prefill."""
