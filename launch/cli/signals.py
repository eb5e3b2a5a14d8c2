"""Makes SIGINT and SIGTERM end the process promptly, whatever it is doing.

The first signal raises KeyboardInterrupt in the main thread, which unwinds and closes what it opened. That alone is
not enough: the thread may be inside native code, and a library that is being imported may swallow the exception. So
a second thread hears of the signal too, and ends the process if it lingers. Ray's keeper then ends the ranks.

Wrappers such as `timeout` and `make` pass on a signal that the whole group got, so a repeat means nothing.
"""

import os
import select
import signal
import sys
import threading
import time
from typing import ClassVar

_STOPS = signal.SIGINT, signal.SIGTERM
_GRACE = 5.0


class StopSignals:
    """Takes over both signals for the rest of the process. Make it on the main thread."""

    installed: ClassVar["StopSignals | None"] = None

    def __init__(self) -> None:
        self._heard = threading.Event()
        self._number = 0
        self._raised = False
        self._patience: float | None = None
        # Python writes each signal's number to this pipe, even after `ray.init` has put in a handler of its own.
        self._pipe, writer = os.pipe()
        os.set_blocking(writer, False)
        signal.set_wakeup_fd(writer, warn_on_full_buffer=False)
        threading.Thread(target=self._watch, name="enfilade-signals", daemon=True).start()
        sys.unraisablehook = _hide_lost_interrupt
        self._take_over()
        StopSignals.installed = self

    def exit_code(self) -> int | None:
        """128 plus the number of the signal that came, if one did. From here on a signal raises nothing."""
        self._raised = True
        self._take_over()
        return 128 + self._number if self._heard.wait(0.05) else None

    def defer_sigterm(self, seconds: float) -> threading.Event:
        """From here on SIGTERM raises nothing. It sets the event, and the process has `seconds` more to end."""
        self._patience = seconds
        self._take_over()
        return self._heard

    def _take_over(self) -> None:
        for number in _STOPS:
            signal.signal(number, self._interrupt)

    def _interrupt(self, number: int, _: object) -> None:
        if not self._raised and (number == signal.SIGINT or self._patience is None):
            self._raised = True
            raise KeyboardInterrupt

    def _watch(self) -> None:
        while self._number not in _STOPS:
            self._number = os.read(self._pipe, 1)[0]
        self._heard.set()
        deadline = time.monotonic() + (self._patience or 0)
        while self._number == signal.SIGTERM and (left := deadline - time.monotonic()) > 0:
            if select.select([self._pipe], [], [], left)[0] and os.read(self._pipe, 1)[0] == signal.SIGINT:
                self._number = signal.SIGINT
        time.sleep(_GRACE)
        os._exit(128 + self._number)


def _hide_lost_interrupt(lost: "sys.UnraisableHookArgs") -> None:
    """Python would print a stack trace for one that comes where nothing can be raised, as in a finaliser."""
    if lost.exc_type is not KeyboardInterrupt:
        sys.__unraisablehook__(lost)
