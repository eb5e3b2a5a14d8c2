"""Runs one rank's real rounds without the other ranks: first without the drafter, then with it."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from enfilade.launch.output import progress
from enfilade.launch.tools.alone import Alone
from enfilade.launch.tools.bench.run import versions
from enfilade.launch.tools.bench.shard.calls import Call, recording
from enfilade.launch.tools.bench.shard.clock import REPEATS, measure, now
from enfilade.launch.tools.device import device_name, release_memory
from enfilade.launch.tools.fixed_pages import fixed_pages
from enfilade.launch.tools.floor import copy_bandwidth
from enfilade.parallel.collectives import Mesh
from enfilade.runtime.config.engine import EngineConfig
from enfilade.runtime.config.options import EngineOptions
from enfilade.runtime.config.resolve import resolve
from enfilade.runtime.errors import ConfigError
from enfilade.runtime.inventory import tensor_bytes
from enfilade.runtime.loader.weights import Loader, Survey
from enfilade.runtime.rank.inputs import prepare_inputs
from enfilade.runtime.rank.memory import budget, spare_bytes
from enfilade.runtime.rank.round import Round
from enfilade.runtime.rank.stage import Stage
from enfilade.runtime.steps import Admission, Chunk, RowParams

FORMAT, VERSION = "enfilade-bench-shard", 1
_HEADROOM = REPEATS + 64
"""Positions past the context, for the timed steps and their drafts."""


def resolve_alone(options: EngineOptions) -> EngineConfig:
    """A layout of any size, of which one rank at a time has this machine's first device."""
    config = resolve(replace(options, load_format="dummy", share_gpus=True, ray_address="local"))
    return replace(config, ranks_per_gpu=min(config.ranks_per_gpu, 1))


def run_shard(options: EngineOptions, rank: int, batch: int, contexts: Sequence[int]) -> dict[str, Any]:
    """The report, as it is written to JSON."""
    config = resolve_alone(options)
    longest = max(contexts) + _HEADROOM
    if longest > config.max_model_len:
        raise ConfigError(
            f"--context-len {max(contexts)} needs a max_model_len of {longest}, not {config.max_model_len}"
        )
    device, dtype = torch.device(config.device), getattr(torch, config.dtype)
    mesh = Alone(config.parallel_state(rank))
    _check_fit(config, mesh, batch, longest)
    bandwidth = copy_bandwidth(config.device)
    release_memory(config.device)
    progress(options.show_progress, f"Making rank {rank}'s weights")
    stage = Stage.build(config, mesh, Loader(None, device, dtype, options.seed, lambda _: None))
    runs = [(replace(config, speculative=None), replace(stage, drafter=None))]
    if stage.drafter:
        runs.append((config, stage))
    results = []
    for context in contexts:
        for run_config, run_stage in runs:
            progress(options.show_progress, f"Timing {run_config.max_drafts} drafts at {context} tokens")
            with config.choosing_backend():
                results.append(_Shard(run_config, mesh, run_stage, batch, longest).time(context, bandwidth))
    return {
        "format": FORMAT,
        "version": VERSION,
        "device": device_name(config.device),
        "versions": versions(),
        "options": vars(config.options) | {"dtype": config.dtype, "expert_parallel_size": config.options.expert_groups},
        "rank": rank,
        "batch_size": batch,
        "collectives": "left out",
        "weight_bytes": tensor_bytes(stage),
        "copy_bytes_per_s": bandwidth,
        "results": results,
    }


def _check_fit(config: EngineConfig, mesh: Mesh, batch: int, longest: int) -> None:
    stage = Stage.build(config, mesh, Survey(getattr(torch, config.dtype)))
    sizes = budget(config, mesh.parallel, stage, spare_bytes(config, torch.device(config.device)), 0)
    pages = fixed_pages(config, mesh.parallel, stage, longest, config.max_num_batched_tokens)
    needed = tensor_bytes(stage) + batch * (sizes.row + pages.per_row * pages.page_bytes)
    spare = sizes.spare * (config.num_ranks if config.device == "cpu" else 1)
    if needed > spare:
        raise ConfigError(f"this rank needs {needed / 2**30:.1f} GiB, and the device can spare {spare / 2**30:.1f}")


class _Shard:
    """Its rows commit one token in every round, as under `force_single_token_verify`."""

    def __init__(self, config: EngineConfig, mesh: Alone, stage: Stage, batch: int, longest: int) -> None:
        self.mesh = mesh
        self.config, self.parallel, self.device = config, mesh.parallel, torch.device(config.device)
        self.row_ids, self.generator = range(1, batch + 1), torch.Generator(self.device).manual_seed(0)
        pages = fixed_pages(config, mesh.parallel, stage, longest, config.max_num_batched_tokens)
        self.round = Round(
            config, mesh.parallel, stage, batch, batch * pages.per_row, 0, self.device, pages.sliding_groups
        )
        for row in self.row_ids:
            pages.assign(self.round.table, row)

    def time(self, context: int, bandwidth: float) -> dict[str, Any]:
        config, rows, width = self.config, self.round.table.rows, self.config.max_drafts + 1
        params = RowParams(context, config.max_model_len, single=True)
        self.round.table.admit([Admission(row, 1, [0] * context, (), 0, (), params) for row in self.row_ids])
        rows.tokens.random_(config.model.vocab_size, generator=self.generator)
        self._prefill(context, self.row_ids[:1], config.max_num_batched_tokens)  # Compiles.
        start = now(self.device)
        self._prefill(context, self.row_ids, context)
        prefill_ms = 1e3 * (now(self.device) - start)

        inputs = prepare_inputs(self.row_ids, width, [], len(self.row_ids), width > 1, self.device)
        intermediates = self._received(inputs.plan.num_tokens)

        def renew(advance: bool = not self.parallel.is_last) -> None:
            """New tokens, and so new experts. A stage that does not sample moves its rows on here."""
            rows.length[1:] += advance
            rows.num_drafts[1:] = width - 1
            rows.drafts.random_(config.model.vocab_size, generator=self.generator)
            for tensor in intermediates.values():
                tensor.normal_(generator=self.generator)

        renew(advance=False)
        whole = measure(partial(self.round.run, inputs, intermediates), self.device, renew)
        renew()
        with recording() as calls, self.mesh.counting() as collectives:
            output = self.round.run(inputs, intermediates)
        if rows.finish[1:].any() or not all(tensor.isfinite().all() for tensor in output.intermediates.values()):
            raise ConfigError(f"the random weights gave results that are not finite in {config.dtype}")
        kinds: dict[str, list[Call]] = defaultdict(list)
        for call in calls:
            kinds[call.kind].append(call)
        ops = [self._time_kind(kind, same, bandwidth) for kind, same in kinds.items()]
        floor = sum(op["floor_us"] for op in ops)
        totals = {"step_us": whole.microseconds, "floor_us": floor, "ratio": whole.microseconds / floor}
        about = {"context_len": context, "drafts": width - 1, "prefill_ms": prefill_ms}
        traffic = self._traffic(collectives, inputs.plan.num_tokens)
        return {**about, **totals, "launches": whole.launches, "ops": ops, **traffic}

    def _traffic(self, collectives: dict[str, list[int]], tokens: int) -> dict[str, Any]:
        message = self.round.stage.message_layout(self.parallel.tp)
        return {
            "collectives": {kind: {"calls": len(sizes), "bytes": sum(sizes)} for kind, sizes in collectives.items()},
            "sent_bytes": 0 if self.parallel.is_last else message.slice_bytes(tokens),
        }

    def _time_kind(self, kind: str, calls: list[Call], bandwidth: float) -> dict[str, Any]:
        time, launches = measure(lambda: [call.run() for call in calls], self.device)
        floor = 1e6 * sum(call.bytes for call in calls) / bandwidth
        return {"op": kind, "calls": len(calls), "launches": launches, "time_us": time, "floor_us": floor}

    def _prefill(self, context: int, row_ids: Sequence[int], most: int) -> None:
        """The first `most` tokens of each row, up to its anchor."""
        size, end = self.config.max_num_batched_tokens, min(context - 1, most)
        for row in row_ids:
            for start in range(0, end, size):
                inputs = prepare_inputs([], 1, [Chunk(row, start, min(size, end - start))], 0, False, self.device)
                self.round.run(inputs, self._received(inputs.plan.num_tokens))

    def _received(self, tokens: int) -> dict[str, Tensor]:
        specs = {} if self.parallel.is_first else self.round.stage.intermediates
        return {name: spec.zeros(tokens, self.device).normal_(generator=self.generator) for name, spec in specs.items()}
