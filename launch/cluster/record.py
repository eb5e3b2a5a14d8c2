"""The record of the cluster that was started from this machine."""

import fcntl
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path

from enfilade.launch.cluster.hostfile import Host
from enfilade.parallel.errors import ConfigError, EnfiladeError
from enfilade.parallel.ray.records import CLUSTER, read_record, state_folder, write_record


@dataclass
class Record:
    id: str
    address: str | None = None
    """The head's HOST:PORT. None once the cluster is down, when only leftovers remain."""
    jobs_url: str | None = None
    hosts: list[Host] = field(default_factory=list)
    leftovers: list[Host] = field(default_factory=list)
    """Hosts that are no longer wanted, and that have yet to be stopped."""

    @staticmethod
    def load() -> "Record | None":
        if (fields := read_record(state_folder(), CLUSTER)) is None:
            return None
        try:
            hosts, leftovers = ([Host(**host) for host in fields[key]] for key in ("hosts", "leftovers"))
        except (KeyError, TypeError):
            raise ConfigError(f"{state_folder() / CLUSTER}.json is damaged; remove it") from None
        return Record(fields["id"], fields["address"], fields["jobs_url"], hosts, leftovers)

    def save(self) -> None:
        """A record with no hosts is removed."""
        if self.hosts or self.leftovers:
            write_record(state_folder(), CLUSTER, asdict(self))
        else:
            (state_folder() / f"{CLUSTER}.json").unlink(missing_ok=True)
        if not self.hosts:
            token_path().unlink(missing_ok=True)


def token_path() -> Path:
    return state_folder() / "token"


@contextmanager
def locked() -> Iterator[None]:
    """One `up` or `down` at a time."""
    state_folder().mkdir(mode=0o700, parents=True, exist_ok=True)
    with open(state_folder() / "lock", "w") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise EnfiladeError("another `launch cluster up` or `down` is running") from None
        yield
