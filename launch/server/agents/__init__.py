"""The APIs that agents speak, each a stateless translation to one chat turn. Start at `routes.py`."""
