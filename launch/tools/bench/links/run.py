"""Times one prefill with and without SMs reserved for the links, and with and without a kernel that holds them."""

from collections.abc import Callable
from itertools import product
from statistics import median

import torch

from enfilade.kernels.cuda.hold_sms import holding_sms
from enfilade.kernels.cuda.reserved_sms import reserving_sms
from enfilade.launch.tools.alone import Alone
from enfilade.launch.tools.bench.shard.run import resolve_alone
from enfilade.launch.tools.device import device_name
from enfilade.launch.tools.fixed_pages import fixed_pages
from enfilade.parallel.link_sms import link_sms
from enfilade.parallel.topology import ParallelState
from enfilade.runtime.config.engine import EngineConfig
from enfilade.runtime.config.options import EngineOptions
from enfilade.runtime.errors import ConfigError, EnfiladeError
from enfilade.runtime.loader.weights import Loader
from enfilade.runtime.rank.inputs import prepare_inputs
from enfilade.runtime.rank.round import Round
from enfilade.runtime.rank.stage import Stage
from enfilade.runtime.steps import Admission, Chunk, RowParams

_REPEATS = 31


def run_links(options: EngineOptions, stage: int, tokens: int) -> str:
    """The report, as a table."""
    config = resolve_alone(options)
    if config.device != "cuda":
        raise ConfigError("launch bench links needs a GPU")
    if tokens > (most := min(config.max_num_batched_tokens, config.max_model_len - 1)):
        raise ConfigError(f"--context-len is {tokens}, but a step has room for {most} tokens")
    device, parallel = torch.device("cuda", 0), config.parallel_state(stage * options.tensor_parallel_size)
    sms = link_sms(parallel)
    # The cases take turns, since a GPU's clock drifts as it warms.
    times: dict[tuple[int, ...], list[float]] = {case: [] for case in product((0, sms), repeat=2)}
    with config.choosing_backend():
        prefill = _prefill(config, parallel, tokens, device)
        for _, (reserved, held) in product(range(_REPEATS), times):
            with reserving_sms(device, reserved):
                times[reserved, held].append(_milliseconds(prefill, device, held))
    lines = [f"A prefill of {tokens} tokens on stage {stage} of {parallel.pp}, on {device_name('cuda')}"]
    lines.append("SMs reserved  SMs held        ms")
    for (reserved, held), each in times.items():
        lines.append(f"{reserved:12} {held:9} {median(each):9.2f} {median(each) / median(times[0, 0]) - 1:+7.1%}")
    return "\n".join(lines)


def _prefill(config: EngineConfig, parallel: ParallelState, tokens: int, device: torch.device) -> Callable[[], object]:
    """With random weights, tokens and inputs."""
    weights = Loader(None, device, getattr(torch, config.dtype), config.options.seed, lambda _: None)
    stage = Stage.build(config, Alone(parallel), weights)
    pages = fixed_pages(config, parallel, stage, tokens + 1, tokens)
    runner = Round(config, parallel, stage, 1, pages.per_row, 0, device, pages.sliding_groups)
    pages.assign(runner.table, 1)
    prompt = torch.randint(config.model.vocab_size, (tokens + 1,)).tolist()
    runner.table.admit([Admission(1, 1, prompt, (), 0, (), RowParams(len(prompt), config.max_model_len))])
    inputs = prepare_inputs([], 1, [Chunk(1, 0, tokens)], 0, False, device)
    specs = {} if parallel.is_first else stage.intermediates
    received = {name: spec.zeros(tokens, device).normal_() for name, spec in specs.items()}
    return lambda: runner.run(inputs, {name: tensor.clone() for name, tensor in received.items()})


def _milliseconds(work: Callable[[], object], device: torch.device, held_sms: int) -> float:
    work()  # Loads its kernels, which would wait for the stand-in to end.
    begin, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    with holding_sms(device, held_sms) as held:
        begin.record()
        work()
        end.record()
    if held.item() != held_sms:
        raise EnfiladeError("the stand-in ended before the prefill did")
    return begin.elapsed_time(end)
