"""The custom all-reduce among CPU processes: the emulator runs its kernel, and a shared file holds the inboxes."""

from types import SimpleNamespace

import torch

from enfilade.kernels.cuda import all_reduce as kernel
from enfilade.kernels.cuda import driver
from enfilade.kernels.cuda.kernel import Kernel
from enfilade.parallel.custom_all_reduce import CustomAllReduce, Unavailable
from tests.kernels import emulator

_PEERS, _SMS = kernel.Peers, 2


def stand_in_for_cuda(parallel, file):
    """For the rest of the process. Addresses lie in the file too, since a kernel may touch only its arguments."""
    shard, table_bytes = parallel.shard, 128
    size = table_bytes + (_SMS + 1) * kernel.LANE_BYTES
    memory = torch.from_file(str(file), shared=True, size=parallel.tp * size, dtype=torch.uint8).view(parallel.tp, size)
    inboxes, table = memory[:, table_bytes:], memory[shard, : 8 * parallel.tp].view(torch.int64)

    Kernel.load = emulator.load
    kernel.load = kernel.close_inbox = torch.cuda.synchronize = lambda _: None
    kernel.empty_inbox = lambda _: (inboxes[shard].zero_().data_ptr(), bytes([shard]) * kernel.HANDLE_BYTES)
    kernel.open_inbox = lambda handle: inboxes[handle[0]].data_ptr()
    kernel.Peers = lambda addresses, *rest: _PEERS(table.copy_(addresses), *rest)
    torch.Tensor.pin_memory = lambda x: x
    # The GPUs differ, so the ranks must agree on the number of blocks.
    gpu = SimpleNamespace(multi_processor_count=_SMS + shard % 2, uuid=f"GPU-{parallel.rank}")
    torch.cuda.get_device_properties = lambda _: gpu
    driver.version = torch.cuda.nccl.version = lambda: (0, 0)


def with_custom(mesh):
    """What `connect` does only on GPUs."""
    try:
        mesh.custom = CustomAllReduce(mesh.shards, torch.device("cpu"))
    except Unavailable as reason:
        mesh.no_custom = str(reason)
    return mesh
