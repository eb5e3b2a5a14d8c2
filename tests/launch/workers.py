"""A rank that tests can find."""

import os

from enfilade.runtime.rank.worker import Worker


class FindableWorker(Worker):
    def pid(self):
        return os.getpid()
