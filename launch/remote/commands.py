"""`launch chat` and `launch status`."""


def chat() -> None: ...


def status() -> None: ...
