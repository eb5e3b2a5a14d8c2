"""`launch generate`."""

import logging
import queue
import time
from contextlib import closing, nullcontext
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple

import typer

from enfilade.launch.batch.input import InputFile
from enfilade.launch.batch.output import OutputFile
from enfilade.launch.cli.flags import (
    ChatTemplate,
    ReasoningParser,
    TemplateKwargs,
    ToolCallParser,
    read_template_kwargs,
    with_engine_options,
)
from enfilade.launch.console import notes_held_back, write_now
from enfilade.runtime.chat.settings import ChatSettings
from enfilade.runtime.config.options import EngineOptions
from enfilade.runtime.errors import ConfigError, GenerationError
from enfilade.runtime.replicas.start import EarlyStart, start_engines_here
from enfilade.runtime.results import Output
from enfilade.runtime.sampling.params import SamplingParams

if TYPE_CHECKING:
    from enfilade.launch.batch.prompter import Prompter
    from enfilade.runtime.replicas.client import EngineClient

_log = logging.getLogger("enfilade")


class _Flags(NamedTuple):
    sampling: dict[str, Any]
    chat: bool
    settings: ChatSettings
    thinking: dict[str, Any]

    def prompter(self, engine: "EngineClient") -> "Prompter":
        from enfilade.launch.batch.prompter import Prompter

        return Prompter(engine, self.sampling, self.chat, settings=self.settings, **self.thinking)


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
    max_tokens: Annotated[int | None, _sampling("The longest answer. With none, it may fill the context.")] = None,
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
        typer.Option(help="Carry --output on, or replace it. Default: carry on if this same run was interrupted."),
    ] = None,
    chat_template: ChatTemplate = None,
    default_chat_template_kwargs: TemplateKwargs = None,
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
    sampling = {name: value for name, value in given.items() if value is not None}
    if max_tokens is not None:
        sampling["max_tokens"] = max_tokens  # It comes last, since a record of version 1 hashes the keys' order.
    SamplingParams.from_mapping({"max_tokens": None} | sampling)  # A bad value is refused before the model loads.
    if reasoning_effort is not None and not thinking:
        raise ConfigError("--reasoning-effort needs --chat and --thinking")
    template_kwargs = read_template_kwargs(default_chat_template_kwargs)
    settings = ChatSettings(chat_template, tool_call_parser, reasoning_parser, template_kwargs)
    reasoning = {} if thinking is None else {"thinking": thinking, "reasoning_effort": reasoning_effort}
    flags = _Flags(sampling, chat, settings, reasoning)
    if prompt is not None and input_path is None and output_path is None and resume is None:
        _check_thinking(thinking, chat)
        _answer_prompt(options, prompt, flags)
    elif prompt is None and input_path is not None:
        from enfilade.launch.batch.identity import version_1_settings

        with closing(InputFile(input_path)) as source:
            _check_thinking(thinking, chat or source.has_chat)
            target = OutputFile(output_path or "-", source, resume, version_1_settings(options, *flags))
            with closing(target):
                _answer_file(options, source, target, flags)
    else:
        raise ConfigError("give either --prompt TEXT, or --input FILE and perhaps --output FILE and --resume")


def _check_thinking(thinking: bool | None, has_chat: bool) -> None:
    if thinking is not None and not has_chat:
        raise ConfigError(f"--{'' if thinking else 'no-'}thinking needs --chat")


def _answer_prompt(options: EngineOptions, prompt: str, flags: _Flags) -> None:
    pieces: queue.SimpleQueue[Output] = queue.SimpleQueue()
    with closing(start_engines_here(options)) as engine:
        prompter = flags.prompter(engine)
        start = time.monotonic()
        request = prompter.request(prompt)
        engine.submit([request], pieces.put)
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
        if piece.finish_reason == "length" and request.params.max_tokens is None:
            _log.warning("The answer was cut short, because the context is full")


def _answer_file(options: EngineOptions, source: InputFile, target: OutputFile, flags: _Flags) -> None:
    earlier = target.earlier
    record = target.record
    is_finished = earlier.count == source.count
    if source.bad and not is_finished:
        _log.warning(
            "%d of %d lines are bad and will not run; the first is %s", source.bad, source.count, source.first_fault
        )
    with nullcontext() if is_finished else EarlyStart(options) as early:
        if not is_finished or (record and record.needs_identity):
            from enfilade.launch.batch.identity import run_identity, unrecorded_parts
            from enfilade.runtime.config.resolve import resolve

            config = resolve(options)
            if record:
                record.identify(run_identity(config, *flags), unrecorded_parts())
        if earlier.total:
            _log.info("Resuming %s, which has %d of %d results", target.name, earlier.total, source.count)
        if early is None:
            failed = earlier.failed
            target.finish()
        else:
            from enfilade.launch.batch.runner import Batch

            with closing(early.start(config)) as engine:
                if record:
                    record.identify_context(engine.capacity.max_model_len)
                prompter = flags.prompter(engine)
                start = time.monotonic()
                failed = Batch(prompter, source, target).run()
                _summarise(engine, start)
    if failed:
        raise GenerationError(f"{failed} of {source.count} requests failed, and have an error in place of a result")


def _summarise(engine: "EngineClient", start: float) -> None:
    stats = engine.stats()
    seconds = time.monotonic() - start
    summary = f"{stats.generated_tokens} tokens in {seconds:.2f} s: {stats.generated_tokens / seconds:.1f} tokens/s"
    if engine.config.speculative:
        summary += f", {stats.accepted_tokens} of {stats.draft_tokens} drafts accepted"
    _log.info("%s", summary)
