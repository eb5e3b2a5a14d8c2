"""Decode rounds as CUDA graphs: one for each batch size and kind of round. A batch is padded up to the next size."""

from bisect import bisect_left

import torch
from torch import Tensor

from enfilade.kernels.layouts import SPARE_ROW
from enfilade.parallel.topology import Place
from enfilade.runtime.config import EngineConfig
from enfilade.runtime.rank.round import Products, Round, lay_out
from enfilade.runtime.rank.staging import staged

_SIZES = (1, 2, 4, 8, 16, 24, 32, *range(48, 257, 16), *range(288, 513, 32))
_Shape = tuple[int, int, bool]


def graph_sizes(config: EngineConfig, rows: int, width: int) -> list[int]:
    """The batch sizes to capture, up to the largest microbatch that the scheduler can make."""
    if config.options.enforce_eager:
        return []
    pp = config.options.pipeline_parallel_size
    largest = min(-(-rows // pp), config.max_num_batched_tokens // width, _SIZES[-1])
    return [size for size in _SIZES if size < largest] + [largest]


class Graphs:
    """The CPU has no graphs, but pads in the same way, so that its tests cover the padding."""

    def __init__(self, config: EngineConfig, runner: Round, rows: int, place: Place) -> None:
        self._runner, self._receives, self._drafts = runner, not place.is_first, place.is_last and config.max_drafts > 0
        self._sizes = {length + 1: graph_sizes(config, rows, length + 1) for length in (0, *config.draft_lengths)}
        shapes = {
            self._shape(size, width, drafts)
            for width, sizes in self._sizes.items()
            for size in sizes
            for drafts in (False, True)
        }
        self._layouts = {
            (size, width, drafts): lay_out([SPARE_ROW] * size, width, [], size, drafts, runner.device)
            for size, width, drafts in sorted(shapes, key=lambda shape: (shape[0] * shape[1], shape), reverse=True)
        }
        tokens = max((size * width for size, width, _ in shapes), default=0)
        self._carried = {name: spec.zeros(tokens, runner.device) for name, spec in runner.stage.carried.items()}
        self._captured: dict[_Shape, tuple[torch.cuda.CUDAGraph, Products]] = {}

    def __len__(self) -> int:
        return len(self._captured)

    def padded(self, rounds: list[int], width: int) -> list[int] | None:
        """The rows of a graph that holds these rounds, or None if there is none so large."""
        sizes = self._sizes[width]
        fit = bisect_left(sizes, len(rounds))
        return rounds + [SPARE_ROW] * (sizes[fit] - len(rounds)) if fit < len(sizes) else None

    def capture(self) -> None:
        """Largest first, so that the smaller graphs fit in the memory that it leaves in their common pool."""
        pool, stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream()
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            for shape in self._layouts:
                self._run(shape)  # Compiles whatever this shape needs.
                stream.synchronize()
                graph = torch.cuda.CUDAGraph()
                graph.capture_begin(pool, capture_error_mode="thread_local")
                products = self._run(shape)
                graph.capture_end()
                self._captured[shape] = graph, products
        torch.cuda.synchronize()

    def forget(self) -> None:
        """NCCL cannot give up a communicator while a graph refers to it."""
        self._captured = {}

    def run(self, rows: list[int], width: int, drafts: bool, carried: dict[str, Tensor]) -> Products:
        """The products are valid until the next run."""
        shape = self._shape(len(rows), width, drafts)
        self._layouts[shape].plan.rows.copy_(staged(rows, self._runner.device), non_blocking=True)
        for name, tensor in carried.items():
            self._carried[name][: len(tensor)] = tensor
        if shape not in self._captured:
            return self._run(shape)
        graph, products = self._captured[shape]
        graph.replay()
        return products

    def _shape(self, size: int, width: int, drafts: bool) -> _Shape:
        """A round that verifies drafts always makes the next ones. Only the last stage can tell the difference."""
        return size, width, self._drafts and (drafts or width > 1)

    def _run(self, shape: _Shape) -> Products:
        buffers = {name: buffer[: shape[0] * shape[1]] for name, buffer in self._carried.items()}
        products = self._runner.run(self._layouts[shape], buffers if self._receives else {})
        # Results go to shared buffers, and what nobody reads is let go, so that no graph pins much memory.
        carried = {name: buffers[name].copy_(tensor) for name, tensor in products.carried.items()}
        return products._replace(carried=carried, hidden=None)
