"""Replays a golden through the engine, once for each way in which a step can run."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import cycle, islice
from typing import Any, NamedTuple

from enfilade.launch.output import layout_name, progress
from enfilade.launch.tools.device import device_name
from enfilade.launch.tools.gate.fingerprint import fingerprint
from enfilade.launch.tools.gate.golden import FORCED_STEPS, LONGEST_PROMPT, Case, Golden
from enfilade.launch.tools.gate.judge import ASKED, Figures, Top, choose_limits, distance
from enfilade.launch.tools.gate.report import Report, Verdict
from enfilade.runtime.config.engine import EngineConfig
from enfilade.runtime.config.options import EngineOptions
from enfilade.runtime.config.resolve import resolve, stage_layers, with_tail
from enfilade.runtime.drafters import parse_speculative_config
from enfilade.runtime.driver.requests import Request
from enfilade.runtime.errors import ConfigError, GenerationError
from enfilade.runtime.llm import LLM
from enfilade.runtime.loader.formats.choice import Quantization
from enfilade.runtime.loader.hub import download_weights
from enfilade.runtime.loader.model_info import model_info_for
from enfilade.runtime.models import model_class
from enfilade.runtime.rank.padding import graph_sizes
from enfilade.runtime.results import Result
from enfilade.runtime.sampling.params import SamplingParams

_DRAFTS = 4


class _Pass(NamedTuple):
    name: str
    groups: Sequence[int]
    """How many sequences are submitted together, group after group."""
    speculate: bool = False
    padding: tuple[int, int] | None = None
    """The rows that each step should hold, and the size of their graph."""
    repeats: bool = False
    """Whether it must give the same bits as the first pass."""
    rescores: bool = False
    """Whether the forced ids are scored as a part of the prompt, and not in decode steps."""


def gate_config(options: EngineOptions, as_served: bool = False) -> EngineConfig:
    """The user's configuration, with the changes that a replay needs. It keeps the stages and number of drafts.

    Unless `as_served`, it rounds neither activations nor the cache to FP8, since transformers does not.
    """
    asked = options.speculative_config and parse_speculative_config(options, model_info_for(options))
    script = {"method": "script", "num_speculative_tokens": asked.num_speculative_tokens if asked else _DRAFTS}
    changes: dict[str, Any] = {
        "enable_prefix_caching": False,
        "force_single_token_verify": False,
        "max_logprobs": ASKED,
        "logprobs_mode": "raw_logprobs",
        "generation_config": "vllm",
        "override_generation_config": None,
    }
    if not as_served:
        changes |= {"kv_cache_dtype": "unquantized", "fp8_activations": False}
    config = resolve(replace(options, speculative_config=script, **changes))
    _check_context(config.max_model_len)
    served = with_tail(replace(config, speculative=asked or None))
    if served.tail_layers:  # The user's drafter would have moved the stages' borders.
        config = replace(config, options=replace(config.options, pp_layer_partition=stage_layers(served)))
    return config


def replay(config: EngineConfig, golden: Golden) -> Report:
    download_weights(config.options.model, config.model.folder)  # A cluster's driver has only the headers.
    found = fingerprint(config.model.folder, Quantization.of_target(config).to_fp8, config.options.hf_overrides)
    if differing := [
        part for part in {**found, **golden.fingerprint} if found.get(part) != golden.fingerprint.get(part)
    ]:
        raise ConfigError(f"the golden was made for another checkpoint, with different {' and '.join(differing)}")
    limits, reason = choose_limits(config.dtype, golden.dtype, golden.own_errors)
    pp, tp = config.options.pipeline_parallel_size, config.options.tensor_parallel_size
    passes = [
        _Pass("single", [1]),
        _Pass("single again", [1], repeats=True),
        _Pass("batched", [len(golden.cases)]),
        _Pass("9 in 16", [9 * pp], padding=(9, 16)),  # Each step takes one stage's share of the rows.
        _Pass("5 in 8", [5 * pp], padding=(5, 8)),
        _Pass("drafts", [1, 2, 3, 5, 9, 28], speculate=True),
    ]
    if config.invariant:
        passes.append(_Pass("rescored", [len(golden.cases)], rescores=True))
        passes = [own._replace(repeats=True) for own in passes]
    with LLM(**vars(config.options)) as llm:
        _check_context(llm.engine.capacity.max_model_len)
        verdicts = list(_run(llm, passes, golden.cases, limits))
    graphs = "CUDA graphs" if config.device == "cuda" and not config.options.enforce_eager else "no graphs"
    layout = layout_name(pp, tp, config.options.expert_groups)
    device = device_name(config.device)
    if config.kernels:
        device += f", {config.kernels} kernels"
    setting = f"{config.options.model}: {config.dtype}, {layout}, {device}, {graphs}"
    if config.invariant:
        setting += ", batch-invariant"
    return Report(setting, golden.dtype, limits, reason, verdicts, _rounding(config))


def _rounding(config: EngineConfig) -> str:
    cache_dtype = config.options.kv_cache_dtype
    packs_cache = cache_dtype.startswith("fp8") or (
        cache_dtype == "auto" and model_class(config.model.architecture).packs_cache
    )
    rounds_activations = config.fp8_activations and Quantization.of_target(config).asks_for_fp8_activations
    activations = "with" if rounds_activations else "without"
    cache = "an FP8" if packs_cache else "an unquantised"
    return f"The engine ran {activations} FP8 activations, and with {cache} KV cache."


def _check_context(max_model_len: int) -> None:
    if max_model_len < (needed := LONGEST_PROMPT + FORCED_STEPS + 1):
        raise ConfigError(f"the gate needs a context of {needed} tokens, and max_model_len is {max_model_len}")


def _run(llm: LLM, passes: Sequence[_Pass], cases: Sequence[Case], limits: Figures) -> Iterator[Verdict]:
    first_bits: list[str] = []
    for own in passes:
        progress(llm.engine.config.options.show_progress, f"Replaying: {own.name}")
        first_step = llm.engine.stats().steps
        pairs = [pair for group in _groups(cases, own.groups) for pair in _force(llm, group, own)]
        steps = llm.engine.stats().steps - first_step
        tops = [top for case, result in pairs for top in _tops(case, result)]
        found = distance([top for case, _ in pairs for top in case.tops], tops)
        faults = found.faults(limits)
        if any(result.error for _, result in pairs):
            faults = ["logits not finite"]
        elif any(result.token_ids != case.forced for case, result in pairs):
            faults.append("forced ids not emitted")
        elif own.speculate and not all(0 < result.accepted_tokens == result.draft_tokens for _, result in pairs):
            faults.append("drafts not all accepted")
        bits = [repr(result.logprobs) for _, result in pairs]  # Unlike equality, this sees the order of a top list.
        first_bits = first_bits or bits
        if own.repeats and any(found != wanted for found, wanted in zip(bits, cycle(first_bits))):
            faults.append("not bit-identical")
        note = _padding_note(llm, *own.padding, len(tops) / steps) if own.padding else None
        yield Verdict(own.name, len(tops), found, faults, note)


def _groups(cases: Sequence[Case], sizes: Sequence[int]) -> Iterator[list[Case]]:
    """Every case at least once. The last group is filled up with the first cases."""
    source, left = cycle(cases), len(cases)
    for size in cycle(sizes):
        yield list(islice(source, size))
        left -= size
        if left <= 0:
            return


def _force(llm: LLM, group: Sequence[Case], own: _Pass) -> list[tuple[Case, Result]]:
    try:
        results = llm.run([_request(case, own) for case in group])
    except GenerationError as error:
        results = error.results or []
    pairs = zip(group, results, strict=True)
    return [(case, _as_decoded(case, result) if own.rescores else result) for case, result in pairs]


def _request(case: Case, own: _Pass) -> Request:
    prompt, forced, _ = case
    params = SamplingParams(temperature=0, ignore_eos=True, logprobs=ASKED, detokenize=False)
    if own.rescores:
        prompt, forced = prompt + forced[:-1], forced[-1:]
        params = replace(params, prompt_logprobs=ASKED)
    return Request(prompt, replace(params, max_tokens=len(forced)), speculate=own.speculate, script=forced, forced=True)


def _as_decoded(case: Case, result: Result) -> Result:
    """A rescored result, with the forced ids moved from its prompt to its answer."""
    scored = (result.prompt_logprobs or [])[len(case.prompt) :] + (result.logprobs or [])
    return replace(result, token_ids=[position.token_id for position in scored], logprobs=scored)


def _tops(case: Case, result: Result) -> list[Top]:
    """One for each forced id. A position that the engine never reached is empty."""
    tops: list[Top] = [position.top for position in result.logprobs or ()]
    return tops + [{}] * (len(case.forced) - len(tops))


def _padding_note(llm: LLM, rows: int, size: int, mean_rows: float) -> str | None:
    """Why a pass was not padded as its name says, if it was not."""
    config = llm.engine.config
    if config.options.enforce_eager:
        return "was not padded, because of --enforce-eager"
    sizes = graph_sizes(config, llm.engine.capacity.max_num_seqs, 1)
    if size not in sizes:
        return f"was not padded as named: --max-num-seqs or --max-num-batched-tokens ends the graphs at {sizes[-1]}"
    if mean_rows < 0.75 * rows:
        return f"was seldom padded as named: its steps held {mean_rows:.1f} rows on average"
    return None
