"""The bench's report as text."""

from collections.abc import Mapping
from typing import Any

from enfilade.launch.output import layout_name, table

_COLUMNS = (
    ("batch", "batch_size", "d"),
    ("step ms", "step_ms", ".3f"),
    ("floor ms", "floor_ms", ".3f"),
    ("ratio", "ratio", ".2f"),
    ("tokens/step", "tokens_per_step", ".2f"),
    ("first token ms", "first_token_ms", ".1f"),
    ("decode tok/s", "decode_tokens_per_s", ".0f"),
    ("overall tok/s", "overall_tokens_per_s", ".0f"),
)


def render(report: Mapping[str, Any]) -> str:
    options, results = report["options"], report["results"]
    layout = layout_name(*(options.get(f"{kind}_parallel_size", 1) for kind in ("pipeline", "tensor", "expert")))
    weights = " with random weights" if options["load_format"] == "dummy" else ""
    ours = [[format(result[key], spec) for _, key, spec in _COLUMNS] for result in results]
    lengths = f"Prompts of {report['context_len']} tokens, answers of {report['output_len']}"
    if count := report.get("prompts"):
        lengths = (
            f"{count} prompts of {report['context_len']} tokens on average, answers of up to {report['output_len']}"
        )
    parts = [
        f"{options['model']}{weights}: {options['dtype']}, {layout}, {report['device']}\n"
        f"{lengths}. Copy bandwidth: {report['copy_bytes_per_s'] / 1e9:.0f} GB/s, read plus written.",
        table([[title for title, _, _ in _COLUMNS], *ours]),
    ]
    if drafted := [_acceptance_line(result) for result in results if result["accepted_by_position"]]:
        parts.append(table([["batch", "steps with drafts", "accepted, by position"], *drafted]))
    if compared := [_speed_up_line(result) for result in results if result.get("no_drafts")]:
        titles = ["batch", "decode tok/s", "overall tok/s", "decode speed-up", "speed-up"]
        parts.append(f"With no drafter, and the speed-up over that:\n{table([titles, *compared])}")
    if hits := [_hit_line(result) for result in results if result.get("hit")]:
        parts.append(table([["batch", "cached tokens", "first token on a hit, ms", "times sooner"], *hits]))
    if theirs := [_baseline_line(result) for result in results if result["transformers"]]:
        titles = ["batch", "step ms", "over ours", "first token ms"]
        parts.append(
            f"transformers {report['versions']['transformers']}, eager, one device:\n{table([titles, *theirs])}"
        )
    if report["notes"]:
        parts.append("\n".join(f"Note: {note}" for note in report["notes"]))
    return "\n\n".join(parts)


def _acceptance_line(result: Mapping[str, Any]) -> list[str]:
    shares = " ".join(f"{share:.2f}" for share in result["accepted_by_position"])
    return [str(result["batch_size"]), f"{result['drafting_share']:.0%}", shares]


def _speed_up_line(result: Mapping[str, Any]) -> list[str]:
    speeds = [f"{result['no_drafts'][f'{kind}_tokens_per_s']:.0f}" for kind in ("decode", "overall")]
    return [str(result["batch_size"]), *speeds, f"{result['decode_speed_up']:.2f}", f"{result['speed_up']:.2f}"]


def _hit_line(result: Mapping[str, Any]) -> list[str]:
    first, cached = result["hit"]["first_token_ms"], result["hit"]["cached_tokens"]
    return [str(result["batch_size"]), str(cached), f"{first:.1f}", f"{result['first_token_ms'] / first:.1f}"]


def _baseline_line(result: Mapping[str, Any]) -> list[str]:
    step, first = result["transformers"]["step_ms"], result["transformers"]["first_token_ms"]
    return [str(result["batch_size"]), f"{step:.3f}", f"{step / result['step_ms']:.1f}", f"{first:.1f}"]
