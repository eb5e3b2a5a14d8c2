"""A rank: it loads its slice, reports its memory, and then runs the driver's steps in order."""

import gc
import os
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import psutil
import torch

from enfilade.kernels import backends, ops
from enfilade.kernels.cuda.reserved_sms import reserve_sms
from enfilade.kernels.layouts import SPARE_ROW, commit_width
from enfilade.parallel.all_reduce_limits import choose_limits
from enfilade.parallel.collectives import Mesh, connect, disconnect, sever
from enfilade.parallel.custom_all_reduce import Limits
from enfilade.parallel.executor.group import Emit, Vitals, describe
from enfilade.parallel.executor.stalls import PROGRESS
from enfilade.parallel.link_sms import link_sms
from enfilade.parallel.link_speed import measure_links
from enfilade.parallel.pipeline import Pipeline
from enfilade.runtime.config.engine import EngineConfig
from enfilade.runtime.errors import CheckpointUnavailable, ConfigError
from enfilade.runtime.inventory import checksum
from enfilade.runtime.loader.tensor_files import FileRead
from enfilade.runtime.rank.graphs import Graphs
from enfilade.runtime.rank.inputs import prepare_inputs
from enfilade.runtime.rank.loading import load_stage
from enfilade.runtime.rank.memory import budget, pipeline_bytes, spare_bytes, working_bytes
from enfilade.runtime.rank.reports import Reporter
from enfilade.runtime.rank.round import Round, StepOutput
from enfilade.runtime.rank.scoring import score_commits, score_prompts
from enfilade.runtime.rank.stopwatch import Stopwatch
from enfilade.runtime.steps import Budget, Chunk, Step

_TRIAL_ROWS = 16
_TRIAL_LENGTH = 4096
_WARM_UP_SIZES = (1, 2, 4, 8, 16, 32, 64, 128, 256, 320, 512, 1024, 2048, 4096)
_INVARIANT_WARM_UP_SIZES = (192, 448, 576, 8192)
"""A batch-invariant matmul has kernels for narrow ranges of rows, where the ordinary one leaves them to cuBLAS."""


class Worker:
    """The driver calls `load`, `measure` and `start` once each, and then `step`.

    When the ranks are rebuilt, only new ones get `load`, and none gets `measure`.
    """

    def __init__(self, config: EngineConfig, rank: int, rendezvous: Any, emit: Emit) -> None:
        self.config = config
        self.parallel = config.parallel_state(rank)
        self.emit = emit
        self.device = torch.device(f"cuda:{torch.cuda.current_device()}" if config.device == "cuda" else "cpu")
        self.reporter: Reporter | None = None
        self.stopwatch = Stopwatch(self.device)
        self.sent_bytes = 0
        self._checksum: list[int] | None = None
        self._files_read: list[FileRead] = []
        self._set_up_thread()
        self.mesh = self._connect(rendezvous)

    def load(self) -> str:
        """Read this rank's weights, and describe the rank."""
        config = self.config
        name = torch.cuda.get_device_name() if config.device == "cuda" else "CPU"
        if config.gpu_name not in (None, name):  # A node may have joined the cluster since the engine started.
            raise ConfigError(f"batch_invariant needs one kind of GPU, but a rank got {name}, not {config.gpu_name}")
        self.stage, held, self._files_read = load_stage(config, self.mesh, self.device, self.emit)
        self._checksum = checksum(self.stage) if config.num_ranks > 1 and config.options.max_restarts else []
        parts = [name, f"{ops.backend_name(self.device)} kernels", f"{held / 2**30:.2f} GiB of weights"]
        if self.mesh.custom or self.mesh.no_custom:
            parts.append("custom all-reduce" if self.mesh.custom else f"NCCL alone, as {self.mesh.no_custom}")
        return ", ".join(parts)

    def load_if_new(self) -> str | None:
        """Load, unless this rank has its weights. Returns a problem of the checkpoint that no restart would mend."""
        try:
            if not hasattr(self, "stage"):
                self.load()
        except CheckpointUnavailable:
            raise
        except ConfigError as error:
            return str(error)
        return None

    def files_read(self) -> list[FileRead]:
        return self._files_read

    def link_speeds(self) -> dict[str, float]:
        self.emit(PROGRESS, "timing its links")
        return measure_links(self.mesh, self.device)

    def choose_all_reduce(self) -> tuple[Limits, str]:
        """Settle which messages the custom all-reduce takes. Returns its limits, and where they come from."""
        if not (custom := self.mesh.custom):
            return Limits(), ""
        custom.limits, origin = choose_limits(self.mesh, self.device, self.config.ranks_per_gpu > 1)
        return custom.limits, origin

    def limit_all_reduce(self, stages: Sequence[Sequence[int]]) -> str:
        """After a rebuild, take the limits that this stage had. Returns why it cannot, if so."""
        limits = Limits(*stages[self.parallel.stage])
        if self.mesh.custom:
            self.mesh.custom.limits = limits
        return self.mesh.no_custom if any(limits) else ""

    def measure(self) -> Budget:
        """Profile two dummy steps: most activations grow with the tokens, but a drafter's and the logits with rows."""
        self.emit(PROGRESS, "measuring its memory")
        config, width = self.config, self.config.max_drafts + 1
        trial = Round(config, self.parallel, self.stage, _TRIAL_ROWS, 0, 0, self.device)
        for_tokens = working_bytes(self.device, partial(self._dummy_run, trial, 0, 1, config.max_num_batched_tokens))
        # The first step has measured the scratch that grows with the context, so the second may have a short one.
        short = replace(config, max_model_len=min(config.max_model_len, _TRIAL_LENGTH))
        trial = Round(short, self.parallel, self.stage, _TRIAL_ROWS, 0, 0, self.device)
        for_rows = working_bytes(self.device, partial(self._dummy_run, trial, _TRIAL_ROWS - 1, width, 1))
        del trial
        spare = spare_bytes(config, self.device) - for_tokens - pipeline_bytes(config, self.parallel, self.stage)
        return budget(config, self.parallel, self.stage, spare, for_rows // _TRIAL_ROWS)

    def start(self, rows: int, pages: int, snapshots: int, sliding_groups: int = 0) -> int:
        """Allocate the state, compile and capture, and return the number of graphs."""
        self.emit(PROGRESS, "allocating its KV cache")
        self.round = Round(self.config, self.parallel, self.stage, rows, pages, snapshots, self.device, sliding_groups)
        self.graphs = Graphs(self.config, self.round, rows, self.parallel)
        layout = self.stage.message_layout(self.parallel.tp)
        self.pipeline = Pipeline(self.mesh, self.device, layout, self.config.max_num_batched_tokens)
        if self.device.type == "cuda":
            self._warm_up()
            self.graphs.capture(partial(self.emit, PROGRESS, "capturing CUDA graphs"))
        if self.parallel.is_last and self.parallel.shard == 0:
            emit = self.emit
            self.reporter = Reporter(emit, self.device, lambda error: emit("error", describe(error)))
        return len(self.graphs)

    def step(self, message: Sequence[Any]) -> None:
        """Queue one step on the device."""
        if self.mesh.custom:
            self.mesh.custom.check()
        step = Step(*message)
        step = step._replace(chunks=[Chunk(*chunk) for chunk in step.chunks])
        # A step runs as a graph if it can be padded to one: as a whole if it has chunks, and else by its rounds.
        padded_step = self.graphs.pad_prefill(step)
        step = padded_step or step
        padded_rows = None if step.chunks else self.graphs.padded(step.rounds, step.width)

        tokens = len(padded_rows or step.rounds) * step.width + sum(chunk.size for chunk in step.chunks)
        intermediates = {} if self.parallel.is_first else self.pipeline.receive(tokens)
        self.settle(step.needs)
        self.update_rows(step)

        with self.stopwatch.step():
            for chunks in step.backlog if self.parallel.is_last else ():
                self.round.run_drafter([Chunk(*chunk) for chunk in chunks])
            if padded_rows:
                output = self.graphs.run(padded_rows, step.width, step.drafts, intermediates)
            elif padded_step:
                output = self.graphs.run_prefill(step, intermediates)
            else:
                inputs = prepare_inputs(
                    step.rounds, step.width, step.chunks, step.num_sampled, step.drafts, self.device
                )
                output = self.round.run(inputs, intermediates)
        if self.parallel.is_last:
            self._report(step, output)
        else:
            self.sent_bytes += self.pipeline.send(output.intermediates, tokens)
            self._expect_commit(step.id, len(padded_rows) if padded_rows else step.num_sampled)

    def update_rows(self, step: Step) -> None:
        if (faults := self.round.update(step)) is not None:
            self.emit("receipt", (step.id, faults))

    def settle(self, step: int) -> None:
        """Apply the commits of all steps up to `step`."""
        for commit in self.pipeline.settle(step):
            ops.apply_commit(self.round.table.rows, commit)

    def vitals(self) -> Vitals:
        """It is called on another thread."""
        on_gpu = self.device.type == "cuda"
        memory = torch.cuda.memory_reserved(self.device) if on_gpu else psutil.Process().memory_info().rss
        return Vitals(memory, self.stopwatch.steps, self.stopwatch.seconds, self.sent_bytes)

    def interrupt(self) -> None:
        """On another thread: free a rank that waits for a peer that is gone."""
        if self.device.type == "cuda":
            torch.cuda.set_device(self.device)
        if custom := self.mesh.custom:
            custom.give_up()  # First, since freeing a graph may wait for the all-reduce's kernel to end.
        if hasattr(self, "graphs"):
            self.graphs.forget()
        sever(self.mesh)

    def release(self) -> bool:
        """Free all but the weights. Returns whether they are intact: an interrupted step may have written anywhere."""
        if self.reporter:
            self.reporter.close()
        disconnect(self.mesh)
        self.reporter = None
        for name in ("round", "graphs", "pipeline"):
            vars(self).pop(name, None)
        gc.collect()
        if self.device.type == "cuda":
            torch.cuda.synchronize()
            torch.cuda.empty_cache()
        return self._checksum is not None and checksum(self.stage) == self._checksum

    def rejoin(self, rendezvous: Any, emit: Emit) -> None:
        self.emit = emit
        self._set_up_thread()
        # The layers hold the old mesh, so it takes over the new one's process groups in place.
        new_mesh = self._connect(rendezvous)
        vars(self.mesh).update(vars(new_mesh))

    def close(self) -> None:
        """Give the memory back. Only a rank in the driver's process outlives its engine."""
        if self.reporter:
            self.reporter.close()
        on_gpu = self.device.type == "cuda"
        vars(self).clear()
        gc.collect()
        if on_gpu:
            torch.cuda.empty_cache()

    def _set_up_thread(self) -> None:
        config = self.config
        if config.device == "cuda":
            torch.cuda.set_device(self.device)
        elif (ranks := config.num_ranks * config.options.data_parallel_size) > 1:
            cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
            torch.set_num_threads(max(1, cores // ranks))
        torch.set_grad_enabled(False)
        config.choose_backend()
        reserve_sms(self.device, link_sms(self.parallel))

    def _connect(self, rendezvous: Any) -> Mesh:
        self.emit(PROGRESS, "connecting to the other ranks")
        return connect(self.parallel, self.device, rendezvous, custom=not self.config.options.disable_custom_all_reduce)

    def _expect_commit(self, step: int, sampled: int) -> None:
        if sampled:
            width = commit_width(self.round.table.rows.drafts.shape[1])
            self.pipeline.share_commit(step, torch.empty(sampled, width, dtype=torch.int32, device=self.device))

    def _report(self, step: Step, output: StepOutput) -> None:
        if output.commit is not None and self.parallel.pp > 1:
            self.pipeline.share_commit(step.id, output.commit.clone())
        prompt_scores = []
        if step.prompt_logprobs:
            assert output.hidden is not None
            prompt_scores = score_prompts(step, output.hidden, self.round, self.config)
        scores = score_commits(step, output, self.round, self.config.options.logprobs_mode)
        if self.reporter:
            self.reporter.report(step, output, scores, prompt_scores)

    def _warm_up(self) -> None:
        """Compile the kernels, so that no request waits for that."""
        most_tokens = self.config.max_num_batched_tokens
        widths = {1, *(length + 1 for length in self.config.draft_lengths)}
        shapes = set()
        for size in _WARM_UP_SIZES + (_INVARIANT_WARM_UP_SIZES if self.config.invariant else ()):
            shapes.add((0, 1, min(size, most_tokens)))
            for width in widths:
                rounds = min(size, self.round.most_sampled - 1, most_tokens // width)
                shapes.add((rounds, width, 1))
        for rounds, width, chunk in sorted(shapes):
            self._dummy_run(self.round, rounds, width, chunk)
        if self.parallel.is_last and self.parallel.tp > 1:  # The sampler's kernels for a large top-k.
            self.round.set_gathering(True)
            self._dummy_run(self.round, 1, max(widths), 1)
            self.round.set_gathering(False)

    def _dummy_run(self, runner: Round, rounds: int, width: int, chunk: int) -> None:
        """Run the real round on the spare row, where it changes nothing."""
        inputs = prepare_inputs(
            [SPARE_ROW] * rounds, width, [Chunk(SPARE_ROW, 0, chunk)], rounds + 1, True, self.device
        )
        specs = {} if self.parallel.is_first else self.stage.intermediates
        advance = partial(self.emit, PROGRESS, "compiling kernels and warming up")
        advance()
        with backends.watching_compiles(advance):
            runner.run(inputs, {name: spec.zeros(inputs.plan.num_tokens, self.device) for name, spec in specs.items()})
