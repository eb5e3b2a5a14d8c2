"""The `launch gate` command."""

from pathlib import Path
from typing import Annotated

import typer

from enfilade.launch.cli.flags import with_engine_options
from enfilade.launch.output import check_writable
from enfilade.launch.tools.gate.golden import read_golden, write_golden
from enfilade.runtime.config.options import EngineOptions
from enfilade.runtime.errors import ConfigError

_RECORD = typer.Option(metavar="FILE", help="Only store transformers' logprobs in FILE.")
_GOLDEN = typer.Option(metavar="FILE", help="Compare with a recorded FILE, and load no reference model.")
_AS_SERVED = typer.Option("--as-served", help="Keep FP8 activations and the FP8 cache, to measure the error they add.")


@with_engine_options
def gate(
    options: EngineOptions,
    record: Annotated[Path | None, _RECORD] = None,
    golden: Annotated[Path | None, _GOLDEN] = None,
    as_served: Annotated[bool, _AS_SERVED] = False,
) -> None:
    """Check the engine's logprobs against transformers', on this hardware and layout."""
    if record and golden:
        raise ConfigError("give --record or --golden, not both; with neither, the gate records and then replays")
    if options.load_format == "dummy":
        raise ConfigError("the gate needs a checkpoint's weights: --load-format dummy has no reference to compare with")
    if record:
        check_writable(record)
    stored = read_golden(golden) if golden else None

    from enfilade.launch.tools.gate.reference import HALF_TYPES, record_golden
    from enfilade.launch.tools.gate.replay import gate_config, replay
    from enfilade.launch.tools.gate.report import render

    config = gate_config(options, as_served)
    if record:
        made = record_golden(config, HALF_TYPES)
        write_golden(record, made)
        print(f"Recorded {made.positions} positions from transformers in {made.dtype} to {record}")
        return
    if options.speculative_config is not None:
        print(f"The gate replaces --speculative-config: its drafts are the forced ids, {config.max_drafts} a round.")
    report = replay(config, stored or record_golden(config, [config.dtype] if config.dtype in HALF_TYPES else []))
    print(render(report))
    if report.failed:
        raise typer.Exit(1)
