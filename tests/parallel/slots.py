"""`python -m tests.parallel.slots CASE...`: reserving slots on a private Ray that believes it has four GPUs.

The CUDA driver is a mock, whose GPUs lie on the bus in another order than their numbers.
"""

import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from enfilade import LLM
from enfilade.parallel.errors import ConfigError
from enfilade.parallel.ray import autoscaler, local_ray
from enfilade.parallel.ray.handover import child_environment
from enfilade.parallel.ray.pools import find_pool, wait_for
from enfilade.parallel.ray.reserving import reserve
from tests.runtime.helpers import greedy_params
from tests.waiting import eventually

BUS = {"0": 7, "1": 3, "2": 9, "3": 5, "GPU-a": 8, "GPU-b": 6, "GPU-c": 4, "GPU-d": 2}
MOCK_DRIVER = """
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
static char visible[256];
int cuInit(int flags) {
    const char *named = getenv("CUDA_VISIBLE_DEVICES");
    if (!*visible) strcpy(visible, named ? named : "0,1,2,3");
    return 0;
}
int cuDeviceGet(int *device, int index) { *device = index; return 0; }
int cuDeviceGetPCIBusId(char *text, int size, int device) {
    char copy[256], *name = strtok(strcpy(copy, visible), ",");
    while (device--) name = strtok(0, ",");
    CASES
    return 0;
}
""".replace("CASES", "".join(f'if (!strcmp(name, "{n}")) strcpy(text, "0000:0{bus}:00.0");' for n, bus in BUS.items()))


def take(stages, shards, ranks_per_gpu=1, timeout=30):
    """The reservation of an engine's stages on the one node, and their GPUs."""
    ray, never = local_ray.connect_ray(), threading.Event()
    pool = find_pool(ray, shards, ranks_per_gpu, never, multi_node=False)
    reservation, *others = reserve(pool, stages, timeout, False, pool.nodes())
    assert others == [reservation] * (stages - 1) and wait_for(ray, reservation.answers, 120, never)
    return reservation, reservation.gpus()


def all_free(ray):
    eventually(lambda: ray.available_resources().get("GPU") == 4, 60)


def live_groups(ray):
    return [group for group in ray.util.placement_group_table().values() if group["state"] != "REMOVED"]


def in_order(ray):
    reservation, gpus = take(2, 2)
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    names = (visible or "0,1,2,3").split(",")
    assert [gpu.name for gpu in gpus] == sorted(names, key=BUS.get)
    assert all((gpu.visible, names[gpu.device]) == (visible, gpu.name) for gpu in gpus)
    assert [group["bundles"] for group in live_groups(ray)] == [{0: {"GPU": 2}, 1: {"GPU": 2}}]
    with pytest.raises(ConfigError, match="need 1 GPUs, and Ray has 0 free of 4"):
        eventually(lambda: "GPU" not in ray.available_resources())
        take(1, 1, timeout=0)
    reservation.release()
    all_free(ray)
    with pytest.raises(ConfigError, match="need 6 GPUs, and Ray has 4 free of 4"):
        take(3, 2, timeout=10**6)
    assert not live_groups(ray)


def side_by_side(ray):
    """Four engines fit, and so does no fifth. Then three engines share the GPUs, three ranks to each."""
    for engines, shards, ranks_per_gpu in ((4, 1, 1), (3, 4, 3)):
        with ThreadPoolExecutor(engines) as threads:
            taken = list(threads.map(take, *([each] * engines for each in (1, shards, ranks_per_gpu))))
        assert sorted(gpu.name for _, gpus in taken for gpu in gpus) == sorted("0123" * ranks_per_gpu)
        for reservation, _ in taken:
            reservation.release()
        all_free(ray)


def start_child(case):
    command = [sys.executable, "-m", "tests.parallel.slots", case]
    env = os.environ | child_environment(local_ray.connect_ray())
    child = subprocess.Popen(command, env=env, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
    return child, child.stdout.readline().split()


def hold_two(_):
    reservation, gpus = take(1, 2)
    print(*(gpu.name for gpu in gpus), bool(reservation.group), flush=True)
    sys.stdin.read()


class Host:
    """An actor that runs engines."""

    def take(self, *layout):
        self.reservation, gpus = take(*layout, timeout=0)
        return [gpu.name for gpu in gpus]

    def generate_through_a_kill(self, model):
        """Returns the ids before and after."""
        self.llm = LLM(model, pp=2, device="cpu", show_progress=False)
        (before,) = self.llm.generate([[1]], greedy_params(4))
        os.kill(self.llm.engine.rank_status()[1].pid, signal.SIGKILL)
        (after,) = self.llm.generate([[1]], greedy_params(4))
        assert self.llm.engine.restarts == 1
        return before.token_ids, after.token_ids

    def child(self):
        self.process, said = start_child("hold_two")
        return said


def with_their_owner(ray):
    child, said = start_child("hold_two")
    assert said[2:] == ["True"] and len(live_groups(ray)) == 1
    child.kill()
    all_free(ray)
    host = ray.remote(num_cpus=0)(Host).remote()
    assert len(ray.get(host.take.remote(2, 2))) == 4
    ray.kill(host)
    all_free(ray)
    assert not live_groups(ray)


def in_a_given_group(ray):
    for bundles in ([{"memory": 1}, {"GPU": 2}, {"GPU": 2}], [{"memory": 1}, *[{"GPU": 1}] * 4]):
        group = ray.util.placement_group(bundles)
        inside = ray.util.scheduling_strategies.PlacementGroupSchedulingStrategy(group, 0, True)
        host = ray.remote(num_cpus=0, scheduling_strategy=inside)(Host).remote()
        with pytest.raises(ConfigError, match=r"need 5 GPUs, and the placement group that the engine runs in has \d f"):
            ray.get(host.take.remote(1, 5))
        *of_child, made_a_group = ray.get(host.child.remote())
        eventually(lambda group=group: ray.available_resources().get(f"GPU_group_{group.id.hex()}") == 2)
        assert sorted(of_child + ray.get(host.take.remote(2, 1))) == list("0123")
        assert (made_a_group, len(live_groups(ray))) == ("False", 1)
        ray.util.remove_placement_group(group)
        all_free(ray)


def an_engine_in_a_given_group(ray):
    group = ray.util.placement_group([{"CPU": 2}])
    inside = ray.util.scheduling_strategies.PlacementGroupSchedulingStrategy(group, 0, True)
    host = ray.remote(num_cpus=0, scheduling_strategy=inside)(Host).remote()
    before, after = ray.get(host.generate_through_a_kill.remote(os.environ["MODEL"]))
    assert len(before) == 4 and before == after and len(live_groups(ray)) == 1
    slots = f"CPU_group_{group.id.hex()}"
    eventually(lambda: slots not in ray.available_resources())
    ray.kill(host)
    eventually(lambda: ray.available_resources().get(slots) == 2)


def beyond_the_autoscalers_limit(ray):
    """Ray's own autoscaler runs, with no nodes to add."""
    autoscaler._SILENCE = 10**6
    with pytest.raises(ConfigError, match="need 6 GPUs"):
        take(3, 2)
    (demand,) = ray.util.placement_group_table().values()
    assert (demand["state"], list(demand["bundles"].values())) == ("REMOVED", [{"GPU": 2}] * 3)


if __name__ == "__main__":
    from tests.parallel import slots  # Ray's workers then find `Host` by its module.

    local_ray.NODE_FLAGS += ("--num-gpus=4", "--num-cpus=2")
    for name in sys.argv[1:]:
        getattr(slots, name)(local_ray.connect_ray())
