"""`init_ray`, which takes the place of `ray.init`."""

import os

from enfilade.parallel.ray.cluster import find_cluster
from enfilade.parallel.ray.local_ray import HeadSize, connect_ray
from enfilade.runtime.checks import Checks
from enfilade.runtime.errors import ConfigError

_check = Checks(ConfigError)


def init_ray(address: str | None = None, *, num_cpus: int | None = None, object_store_memory: int = 2**30) -> None:
    """Connect to the Ray that `launch` would use, with the settings that keep it from contacting other hosts.

    With no cluster, this starts a private Ray of that size, which ends with the program. If the program has already
    connected to a Ray, it keeps that one.
    """
    cpus = len(os.sched_getaffinity(0)) if num_cpus is None else _check.integer("num_cpus", num_cpus, 1)
    store = _check.integer("object_store_memory", object_store_memory, 80 * 2**20, 2**50)
    connect_ray(find_cluster(address), HeadSize(cpus, store))
