"""Steps as CUDA graphs: one for each batch size and kind of round, alone or beside a small prefill."""

from bisect import bisect_left
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from enfilade.kernels.layouts import SPARE_ROW
from enfilade.parallel.topology import ParallelState
from enfilade.runtime.config.engine import EngineConfig
from enfilade.runtime.rank.inputs import StepInputs, input_columns, prepare_inputs
from enfilade.runtime.rank.padding import PrefillPadding, fill_chunks, graph_sizes, sampled_chunks
from enfilade.runtime.rank.round import Round, StepOutput
from enfilade.runtime.rank.staging import staged
from enfilade.runtime.steps import Step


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

    def __init__(self, config: EngineConfig, runner: Round, rows: int, parallel: ParallelState) -> None:
        self._runner = runner
        self._receives = not parallel.is_first
        self._samples_in_shards = parallel.is_last and parallel.tp > 1
        self._drafts = parallel.is_last and config.max_drafts > 0
        self._sizes = {length + 1: graph_sizes(config, rows, length + 1) for length in (0, *config.draft_lengths)}
        """The captured batch sizes, by width."""
        self.pad_prefill = PrefillPadding(config, rows)
        decode_only = [(size, width, 0) for width, sizes in self._sizes.items() for size in sizes]
        shapes = {
            self._shape(rounds, width, drafts, prefill)
            for rounds, width, prefill in decode_only + self.pad_prefill.shapes
            for drafts in (False, True)
        }
        largest_first = sorted(shapes, key=lambda shape: (shape.tokens, shape), reverse=True)
        self._inputs = {shape: self._padding_inputs(shape) for shape in largest_first}
        self._uploaded_rows: dict[_Shape, list[int]] = {}
        """What each decode graph's inputs hold. Most steps repeat their rows, and so need no copy before the graph."""
        tokens = max((shape.tokens for shape in shapes), default=0)
        self._intermediates = {
            name: spec.zeros(tokens, runner.device) for name, spec in runner.stage.intermediates.items()
        }
        self._captured: dict[tuple[_Shape, bool], tuple[torch.cuda.CUDAGraph, StepOutput]] = {}
        """By shape, and by whether the sampler always gathers."""

    def __len__(self) -> int:
        return len(self._captured)

    def padded(self, rounds: list[int], width: int) -> list[int] | None:
        """The rows of the smallest graph that holds these rounds, or None if there is none so large."""
        sizes = self._sizes[width]
        index = bisect_left(sizes, len(rounds))
        if index == len(sizes):
            return None
        return rounds + [SPARE_ROW] * (sizes[index] - len(rounds))

    def capture(self, on_progress: Callable[[], None]) -> None:
        """Largest first, so that the smaller graphs fit in the memory that it leaves in their common pool."""
        pool, stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream()
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            for shape in self._inputs:
                on_progress()
                if not self._captured:
                    self._run(shape)  # cuBLAS makes this stream's workspace, which must not be in the pool.
                    stream.synchronize()
                # A large top-k makes the sampler gather. Steps that also have a prefill then run eagerly.
                for gathers in (True, False) if self._samples_in_shards and not shape.prefill else (False,):
                    self._runner.set_gathering(gathers)
                    graph = torch.cuda.CUDAGraph()
                    graph.capture_begin(pool, capture_error_mode="thread_local")
                    output = self._run(shape)
                    graph.capture_end()
                    self._captured[shape, gathers] = graph, output
        torch.cuda.synchronize()

    def forget(self) -> None:
        """Drop the graphs. NCCL cannot give up a communicator while a graph refers to it."""
        self._captured = {}

    def run(self, rows: list[int], width: int, drafts: bool, intermediates: dict[str, Tensor]) -> StepOutput:
        """Run the rounds that `padded` returned. The output is valid until the next run."""
        shape = self._shape(len(rows), width, drafts, 0)
        if rows != self._uploaded_rows.get(shape):
            self._inputs[shape].plan.rows.copy_(staged(rows, self._runner.device), non_blocking=True)
            self._uploaded_rows[shape] = list(rows)
        return self._replay(shape, intermediates)

    def run_prefill(self, step: Step, intermediates: dict[str, Tensor]) -> StepOutput:
        """Like `run`, for a step that `pad_prefill` returned."""
        shape = self._shape(len(step.rounds), step.width, step.drafts, sum(chunk.size for chunk in step.chunks))
        columns = input_columns(step.rounds, step.width, step.chunks, step.num_sampled)
        values = [value for column in columns for value in column]
        self._inputs[shape].buffer.copy_(staged(values, self._runner.device), non_blocking=True)
        return self._replay(shape, intermediates)

    def _shape(self, rounds: int, width: int, drafts: bool, prefill: int) -> _Shape:
        """To need fewer graphs, a round that verifies drafts always proposes more, and earlier stages never do."""
        return _Shape(rounds, width, self._drafts and (drafts or width > 1), prefill)

    def _padding_inputs(self, shape: _Shape) -> StepInputs:
        """The inputs to capture a graph with. Every sequence is the spare row."""
        rounds, width, drafts, prefill = shape
        chunks = fill_chunks([], [], prefill) or []
        sampled = rounds + (sampled_chunks(prefill) if prefill else 0)
        inputs = prepare_inputs([SPARE_ROW] * rounds, width, chunks, sampled, drafts, self._runner.device)
        # The chunks of a replay may have any lengths, and start anywhere.
        return inputs._replace(plan=inputs.plan._replace(max_chunk=prefill, max_end=2**30))

    def _replay(self, shape: _Shape, intermediates: dict[str, Tensor]) -> StepOutput:
        for name, tensor in intermediates.items():
            self._intermediates[name][: len(tensor)] = tensor
        if not (captured := self._captured.get((shape, self._runner.sampler.always_gathers))):
            return self._run(shape)
        graph, output = captured
        graph.replay()
        return output

    def _run(self, shape: _Shape) -> StepOutput:
        buffers = {name: buffer[: shape.tokens] for name, buffer in self._intermediates.items()}
        output = self._runner.run(self._inputs[shape], buffers if self._receives else {})
        # Outputs go to shared buffers, and the hidden states are dropped, so that no graph pins much memory.
        intermediates = {name: buffers[name].copy_(tensor) for name, tensor in output.intermediates.items()}
        return output._replace(intermediates=intermediates, hidden=None)
