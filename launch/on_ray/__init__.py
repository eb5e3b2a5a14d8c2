"""Engines inside Ray's libraries: an application for Ray Serve, and a class for Ray Data."""
