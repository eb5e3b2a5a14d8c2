"""The `launch bench` command."""

import json
from pathlib import Path
from typing import Annotated

import typer

from enfilade.launch.cli.flags import with_engine_options
from enfilade.launch.output import check_writable, write_atomically
from enfilade.launch.tools.bench.prompt_file import read_prompts
from enfilade.runtime.checks import Checks
from enfilade.runtime.config.options import EngineOptions
from enfilade.runtime.errors import ConfigError

_BATCH = typer.Option(metavar="N,N,...", help="The batch sizes to time.")
_CONTEXT = typer.Option(help="Tokens in each prompt. Default: 4096, or as many as fit.")
_OUTPUT = typer.Option(help="Tokens to decode with the whole batch running.")
_TRANSFORMERS = typer.Option("--transformers", help="Also time transformers' eager decoding.")
_HIT = typer.Option("--prefix-hit", help="Also time the first token when the same prompts come again.")
_PROMPTS = typer.Option(
    "--prompts", metavar="FILE", help="Use real prompts, from text, CSV or JSON, and report a drafter's speed-up."
)
_COUNT = typer.Option(
    help="How many of --prompts to use. Default: 32, or four times the largest batch if that is more."
)
_JSON = typer.Option("--json", metavar="FILE", help="Also write the results to FILE.")
_check = Checks(ConfigError)


@with_engine_options
def bench(
    options: EngineOptions,
    batch_sizes: Annotated[str, _BATCH] = "1",
    context_len: Annotated[int | None, _CONTEXT] = None,
    output_len: Annotated[int, _OUTPUT] = 128,
    transformers: Annotated[bool, _TRANSFORMERS] = False,
    json_file: Annotated[Path | None, _JSON] = None,
    prefix_hit: Annotated[bool, _HIT] = False,
    prompts_file: Annotated[Path | None, _PROMPTS] = None,
    num_prompts: Annotated[int | None, _COUNT] = None,
) -> None:
    """Time decode steps, and compare them with the time that reading their bytes must take.

    `launch bench shard` times one rank of a layout on one GPU, op by op.
    """
    try:
        batches = [_check.integer("a batch size", int(size), 1, 2**16) for size in batch_sizes.split(",")]
    except ValueError:
        _check.refuse("--batch-sizes", "numbers from 1 to 65536 with commas between them", batch_sizes)
    if context_len is not None:
        _check.integer("--context-len", context_len, 1)
    if json_file:
        check_writable(json_file)
    batches, prompts = list(dict.fromkeys(batches)), []
    if prompts_file:
        for flag, given in {
            "--context-len": context_len,
            "--transformers": transformers,
            "--prefix-hit": prefix_hit,
        }.items():
            if given:
                raise ConfigError(f"{flag} is only for random prompts, so it cannot go with --prompts")
        _check.integer("--output-len", output_len, 2)
        count = max(32, 4 * max(batches)) if num_prompts is None else _check.integer("--num-prompts", num_prompts, 1)
        prompts = read_prompts(prompts_file, count)
    elif num_prompts is not None:
        raise ConfigError("--num-prompts needs --prompts")

    from enfilade.launch.tools.bench.report import render
    from enfilade.launch.tools.bench.run import run_bench, run_prompts

    if prompts:
        report = run_prompts(options, batches, prompts, output_len)
    else:
        report = run_bench(options, batches, context_len, output_len, transformers, hits=prefix_hit)
    print(render(report))
    if json_file:
        write_atomically(json_file, json.dumps(report, indent=2) + "\n")
