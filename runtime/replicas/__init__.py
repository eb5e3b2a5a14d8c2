"""Engines in processes of their own, and the one client through which a server reaches them."""
