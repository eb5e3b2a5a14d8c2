"""`launch generate`."""

import logging
import queue
import time
from contextlib import closing
from typing import TYPE_CHECKING, Annotated, Any

import typer

from enfilade.launch.console import notes_held_back, write_now
from enfilade.launch.flags import ChatTemplate, ReasoningParser, ToolCallParser, with_engine_options
from enfilade.launch.jsonl import InputFile, OutputFile
from enfilade.runtime.chat.settings import ChatSettings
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
        typer.Option("--thinking/--no-thinking", help="In a chat: reason first, or not. Default: the model's own."),
    ] = None,
    reasoning_effort: Annotated[
        str | None, typer.Option(help="With --thinking: how hard to reason. DeepSeek-V4 takes low, high or max.")
    ] = None,
    *,
    resume: Annotated[
        bool | None,
        typer.Option(help="Carry --output on, or start again. Default: carry on if this same run was interrupted."),
    ] = None,
    chat_template: ChatTemplate = None,
    tool_call_parser: ToolCallParser = None,
    reasoning_parser: ReasoningParser = None,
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
    if reasoning_effort is not None and not thinking:
        raise ConfigError("--reasoning-effort needs --chat and --thinking")
    chat_options: dict[str, Any] = {"settings": ChatSettings(chat_template, tool_call_parser, reasoning_parser)}
    if thinking is not None:
        chat_options |= {"thinking": thinking, "reasoning_effort": reasoning_effort}
    if prompt is not None and input_path is None and output_path is None and resume is None:
        _check_thinking(thinking, chat)
        _answer_prompt(options, prompt, sampling, chat, chat_options)
    elif prompt is None and input_path is not None:
        settings = repr([options.model, options.revision, options.tokenizer, sampling, chat, chat_options])
        with closing(InputFile(input_path)) as source:
            _check_thinking(thinking, chat or source.has_chat)
            with closing(OutputFile(output_path or "-", source, settings=settings, resume=resume)) as target:
                _answer_file(options, source, target, sampling, chat, chat_options)
    else:
        raise ConfigError("give either --prompt TEXT, or --input FILE and perhaps --output FILE and --resume")


def _check_thinking(thinking: bool | None, has_chat: bool) -> None:
    if thinking is not None and not has_chat:
        raise ConfigError(f"--{'' if thinking else 'no-'}thinking needs --chat")


def _answer_prompt(
    options: EngineOptions, prompt: str, sampling: dict[str, Any], chat: bool, chat_options: dict[str, Any]
) -> None:
    from enfilade.launch.prompter import Prompter
    from enfilade.runtime.driver.engine import Engine

    pieces: queue.SimpleQueue[Output] = queue.SimpleQueue()
    with closing(Engine(options)) as engine:
        prompter, start = Prompter(engine, sampling, chat, **chat_options), time.monotonic()
        engine.submit([prompter.request(prompt)], pieces.put)
        with notes_held_back():
            try:
                while not (piece := pieces.get()).error:
                    write_now(piece.text)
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
    earlier = target.earlier
    if earlier.total:
        _log.info("Resuming %s, which has %d of %d results", target.name, earlier.total, source.count)
    if earlier.count == source.count:
        failed = earlier.failed
        target.finish()
    else:
        if source.bad:
            _log.warning(
                "%d of %d lines are bad and will not run; the first is %s", source.bad, source.count, source.first_fault
            )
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
