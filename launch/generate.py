"""`launch generate`."""

import logging
import queue
import sys
import time
from contextlib import closing
from typing import TYPE_CHECKING, Annotated, Any

import typer

from enfilade.launch.flags import with_engine_options
from enfilade.launch.jsonl import InputFile, OutputFile
from enfilade.runtime.errors import ConfigError, GenerationError
from enfilade.runtime.options import EngineOptions
from enfilade.runtime.results import Output
from enfilade.runtime.sampling.params import SamplingParams

if TYPE_CHECKING:
    from enfilade.runtime.driver.engine import Engine

_log = logging.getLogger("enfilade")


def _sampling(text: str, *names: str) -> Any:
    return typer.Option(*names, help=text, rich_help_panel="Sampling (defaults: the model's generation_config.json)")


@with_engine_options
def generate(
    options: EngineOptions,
    prompt: Annotated[str | None, typer.Option(help="Stream the answer to this text.")] = None,
    input_path: Annotated[
        str | None, typer.Option("--input", metavar="FILE", help="JSONL, a request on each line. - is standard input.")
    ] = None,
    output_path: Annotated[
        str | None, typer.Option("--output", metavar="FILE", help="Where its results go. Default: standard output.")
    ] = None,
    chat: Annotated[bool, typer.Option("--chat", help="Send each text as a user's turn in the chat template.")] = False,
    max_tokens: Annotated[int | None, _sampling("The longest answer. Default: until the context is full.")] = None,
    min_tokens: Annotated[int | None, _sampling("Do not stop before this many tokens.")] = None,
    temperature: Annotated[float | None, _sampling("0 is greedy.")] = None,
    top_p: Annotated[float | None, _sampling("Keep the likeliest tokens that add up to this.")] = None,
    top_k: Annotated[int | None, _sampling("Keep this many of the likeliest tokens. 0 keeps all.")] = None,
    min_p: Annotated[float | None, _sampling("Drop tokens below this fraction of the likeliest.")] = None,
    repetition_penalty: Annotated[float | None, _sampling("Above 1 discourages tokens seen so far.")] = None,
    frequency_penalty: Annotated[float | None, _sampling("Taken off a logit for each use in the answer.")] = None,
    presence_penalty: Annotated[float | None, _sampling("Taken off a logit once it is used in the answer.")] = None,
    stop: Annotated[list[str] | None, _sampling("End the answer at this text. May be repeated.")] = None,
    ignore_eos: Annotated[bool, _sampling("Go on past the end-of-sequence token.", "--ignore-eos")] = False,
    seed: Annotated[int | None, _sampling("Makes sampling repeatable. It also seeds dummy weights.")] = None,
    thinking: Annotated[
        bool | None,
        typer.Option("--thinking/--no-thinking", help="With --chat: reason first, or not. Default: the model's own."),
    ] = None,
    reasoning_effort: Annotated[
        str | None, typer.Option(help="With --thinking: how hard to reason. DeepSeek-V4 takes low, high or max.")
    ] = None,
) -> None:
    """Answer one prompt, or a JSONL file of them."""
    given = {
        "min_tokens": min_tokens,
        "temperature": temperature,
        "top_p": top_p,
        "top_k": top_k,
        "min_p": min_p,
        "repetition_penalty": repetition_penalty,
        "frequency_penalty": frequency_penalty,
        "presence_penalty": presence_penalty,
        "stop": stop,
        "ignore_eos": ignore_eos,
        "seed": seed,
    }
    sampling = {name: value for name, value in given.items() if value is not None} | {"max_tokens": max_tokens}
    SamplingParams.from_mapping(sampling)  # A bad value is refused before the model loads.
    if thinking is not None and not chat:
        raise ConfigError(f"--{'' if thinking else 'no-'}thinking needs --chat")
    if reasoning_effort is not None and not thinking:
        raise ConfigError("--reasoning-effort needs --chat and --thinking")
    chat_options = {} if thinking is None else {"thinking": thinking, "reasoning_effort": reasoning_effort}
    if prompt is not None and input_path is None and output_path is None:
        _answer_prompt(options, prompt, sampling, chat, chat_options)
    elif prompt is None and input_path is not None:
        with closing(InputFile(input_path)) as source, closing(OutputFile(output_path or "-", source)) as target:
            _answer_file(options, source, target, sampling, chat, chat_options)
    else:
        raise ConfigError("give either --prompt TEXT, or --input FILE and perhaps --output FILE")


def _answer_prompt(
    options: EngineOptions, prompt: str, sampling: dict[str, Any], chat: bool, chat_options: dict[str, Any]
) -> None:
    from enfilade.launch.prompter import Prompter
    from enfilade.runtime.driver.engine import Engine

    pieces: queue.SimpleQueue[Output] = queue.SimpleQueue()
    encoding = sys.stdout.encoding
    with closing(Engine(options)) as engine:
        prompter, start = Prompter(engine, sampling, chat, **chat_options), time.monotonic()
        engine.submit([prompter.request(prompt)], pieces.put)
        try:
            while not (piece := pieces.get()).error:
                print(piece.text.encode(encoding, "replace").decode(encoding), end="", flush=True)
                if piece.finish_reason:
                    break
        finally:
            print(flush=True)
        if piece.error:
            raise piece.error
        _summarise(engine, start)
        if piece.finish_reason == "length" and sampling["max_tokens"] is None:
            _log.warning("The answer was cut short, because the context is full")


def _answer_file(
    options: EngineOptions,
    source: InputFile,
    target: OutputFile,
    sampling: dict[str, Any],
    chat: bool,
    chat_options: dict[str, Any],
) -> None:
    from enfilade.launch.batch import Batch
    from enfilade.launch.prompter import Prompter
    from enfilade.runtime.driver.engine import Engine

    with closing(Engine(options)) as engine:
        prompter, start = Prompter(engine, sampling, chat, **chat_options), time.monotonic()
        failed = Batch(prompter, source, target).run()
        _summarise(engine, start)
    if failed:
        raise GenerationError(f"{failed} of {source.count} requests failed, and have an error in place of a result")


def _summarise(engine: "Engine", start: float) -> None:
    stats, seconds = engine.stats(), time.monotonic() - start
    summary = f"{stats.generated_tokens} tokens in {seconds:.2f} s: {stats.generated_tokens / seconds:.1f} tokens/s"
    if engine.config.speculative:
        summary += f", {stats.accepted_tokens} of {stats.draft_tokens} drafts accepted"
    _log.info("%s", summary)
