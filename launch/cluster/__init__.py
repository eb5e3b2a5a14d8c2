"""`launch cluster`, and what `launch submit` needs of a cluster."""
