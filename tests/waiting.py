"""Waits for what another thread or process does."""

import time


def eventually(condition, seconds=120):
    """The first true value of `condition()`. The limit only turns a hang into a failure."""
    deadline = time.monotonic() + seconds
    while True:
        asked = time.monotonic()
        if value := condition():
            return value
        now = time.monotonic()
        assert now < deadline, f"still false after {seconds} s"
        time.sleep(min(0.02 + 4 * (now - asked), 0.2))  # A costly condition must leave the cores to what it waits for.
