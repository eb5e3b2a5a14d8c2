"""`launch bench limits`: what a request costs the server, past each limit and below it."""
