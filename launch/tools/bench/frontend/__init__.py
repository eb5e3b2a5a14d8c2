"""`launch bench frontend`: what the driver and the HTTP server can carry when the ranks cost nothing."""
