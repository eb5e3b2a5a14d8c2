"""Steps as CUDA graphs: one for each batch size and kind of round, alone or beside a small prefill."""

from bisect import bisect_left
from typing import NamedTuple

import torch
from torch import Tensor

from enfilade.kernels.layouts import SPARE_ROW
from enfilade.parallel.topology import ParallelState
from enfilade.runtime.config.engine import EngineConfig
from enfilade.runtime.rank.padding import PrefillPadding, fill_chunks, graph_sizes, sampled_chunks
from enfilade.runtime.rank.round import Layout, Round, StepOutput, lay_out, tabulate
from enfilade.runtime.rank.staging import staged
from enfilade.runtime.steps import Step

__all__ = ["Graphs", "graph_sizes"]


class _Shape(NamedTuple):
    rounds: int
    width: int
    drafts: bool
    prefill: int

    @property
    def tokens(self) -> int:
        return self.rounds * self.width + self.prefill


class Graphs:
    """The CPU has no graphs, but pads rounds in the same way, so that its tests cover the padding."""

    def __init__(self, config: EngineConfig, runner: Round, rows: int, place: ParallelState) -> None:
        self._runner, self._receives, self._drafts = runner, not place.is_first, place.is_last and config.max_drafts > 0
        self._sizes = {length + 1: graph_sizes(config, rows, length + 1) for length in (0, *config.draft_lengths)}
        self.pad_prefill = PrefillPadding(config, rows)
        plain = [(size, width, 0) for width, sizes in self._sizes.items() for size in sizes]
        shapes = {
            self._shape(rounds, width, drafts, prefill)
            for rounds, width, prefill in plain + self.pad_prefill.shapes
            for drafts in (False, True)
        }
        self._layouts = {
            shape: self._spare_layout(shape) for shape in sorted(shapes, key=lambda s: (s.tokens, s), reverse=True)
        }
        tokens = max((shape.tokens for shape in shapes), default=0)
        self._carried = {name: spec.zeros(tokens, runner.device) for name, spec in runner.stage.intermediates.items()}
        self._captured: dict[_Shape, tuple[torch.cuda.CUDAGraph, StepOutput]] = {}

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
                if not self._captured:
                    self._run(shape)  # cuBLAS makes this stream's workspace, which must not be in the pool.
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

    def run(self, rows: list[int], width: int, drafts: bool, intermediates: dict[str, Tensor]) -> StepOutput:
        """Rounds from `padded`. The products are valid until the next run."""
        shape = self._shape(len(rows), width, drafts, 0)
        self._layouts[shape].plan.rows.copy_(staged(rows, self._runner.device), non_blocking=True)
        return self._replay(shape, intermediates)

    def run_prefill(self, step: Step, intermediates: dict[str, Tensor]) -> StepOutput:
        """The same for a step from `pad_prefill`."""
        shape = self._shape(len(step.rounds), step.width, step.drafts, sum(chunk.size for chunk in step.chunks))
        columns = tabulate(step.rounds, step.width, step.chunks, step.num_sampled)
        table = self._layouts[shape].table
        assert table is not None
        table.copy_(staged([value for column in columns for value in column], self._runner.device), non_blocking=True)
        return self._replay(shape, intermediates)

    def _shape(self, rounds: int, width: int, drafts: bool, prefill: int) -> _Shape:
        """A round that verifies drafts always makes the next ones. Only the last stage can tell the difference."""
        return _Shape(rounds, width, self._drafts and (drafts or width > 1), prefill)

    def _spare_layout(self, shape: _Shape) -> Layout:
        rounds, width, drafts, prefill = shape
        chunks, sampled = fill_chunks([], [], prefill) or [], rounds + (sampled_chunks(prefill) if prefill else 0)
        layout = lay_out([SPARE_ROW] * rounds, width, chunks, sampled, drafts, self._runner.device)
        # Its later chunks may have any lengths, and start anywhere.
        return layout._replace(plan=layout.plan._replace(max_chunk=prefill, max_end=2**30))

    def _replay(self, shape: _Shape, intermediates: dict[str, Tensor]) -> StepOutput:
        for name, tensor in intermediates.items():
            self._carried[name][: len(tensor)] = tensor
        if not (captured := self._captured.get(shape)):
            return self._run(shape)
        graph, products = captured
        graph.replay()
        return products

    def _run(self, shape: _Shape) -> StepOutput:
        buffers = {name: buffer[: shape.tokens] for name, buffer in self._carried.items()}
        products = self._runner.run(self._layouts[shape], buffers if self._receives else {})
        # Results go to shared buffers, and what nobody reads is let go, so that no graph pins much memory.
        intermediates = {name: buffers[name].copy_(tensor) for name, tensor in products.intermediates.items()}
        return products._replace(intermediates=intermediates, hidden=None)
