"""Gives a command the engine's options as flags, so that flags and `LLM`'s keywords cannot drift apart."""

import functools
import inspect
import json
import logging
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Annotated, Any

import typer
from pydantic import BeforeValidator, PlainValidator
from pydantic.fields import FieldInfo

from enfilade.launch.cli.command_flags import dashed
from enfilade.launch.cli.foreign_flags import warn_of_variables
from enfilade.launch.cli.vllm_flags import NO_EFFECT
from enfilade.runtime.chat.settings import ChatSettings
from enfilade.runtime.checks import Checks
from enfilade.runtime.config.options import EngineOptions
from enfilade.runtime.config.vllm_options import in_one_message, log_no_effect, without_tuning
from enfilade.runtime.errors import ConfigError

_SHORT = {
    "data_parallel_size": ("--dp", "-dp"),
    "pipeline_parallel_size": ("--pp", "-pp"),
    "tensor_parallel_size": ("--tp", "-tp"),
    "expert_parallel_size": ("--ep",),
    "enable_expert_parallel": ("-ep",),
    "quantization": ("-q",),
    "speculative_config": ("-sc",),
}
_SWITCHES = bool, bool | None
_REALS = float, float | None
_PANEL = "Engine"
_LEVELS = "debug", "info", "warning", "error"
_FIELDS: dict[str, FieldInfo] = EngineOptions.__pydantic_fields__  # type: ignore[attr-defined]


def _chat(text: str, metavar: str) -> Any:
    return typer.Option(help=f"{text} Default: the model's.", metavar=metavar, rich_help_panel="Chat")


ChatTemplate = Annotated[str | None, _chat("A Jinja chat template, or a file with one.", "FILE")]
ToolCallParser = Annotated[str | None, _chat("How tool calls are written, by vLLM's name.", "NAME")]
ReasoningParser = Annotated[str | None, _chat("How reasoning is written, by vLLM's name.", "NAME")]
TemplateKwargs = Annotated[str | None, _chat("The template's variables, as JSON, unless a request sets them.", "JSON")]


def read_template_kwargs(text: str | None) -> dict[str, Any] | None:
    """The value of --default-chat-template-kwargs."""
    if text is None:
        return None
    with suppress(ValueError, RecursionError):
        if isinstance(kwargs := json.loads(text), dict):
            return kwargs
    Checks(ConfigError).refuse("--default-chat-template-kwargs", "a JSON object", text)


def bad_option_texts(texts: Mapping[str, str]) -> list[str]:
    """Why any of the engine's and chat's options among these, as they were typed, would be refused."""
    values: dict[str, Any] = {}
    for name, text in texts.items():
        if name in _FIELDS and name != "model":
            values[name] = text
            if _flag_type(_FIELDS[name]) != str | None:
                with suppress(ValueError):
                    values[name] = float(text) if _FIELDS[name].annotation in _REALS else int(text)
    kept, _ = without_tuning(None, values)
    return EngineOptions.bad_values(kept) + _bad_chat_flags(texts)


def _bad_chat_flags(given: Mapping[str, Any]) -> list[str]:
    """The template is left out: for `launch plan`, its file may be on another machine."""
    checks: dict[str, Callable[[str], object]] = {
        "tool_call_parser": lambda name: ChatSettings(tool_parser=name),
        "reasoning_parser": lambda name: ChatSettings(reasoning_parser=name),
        "default_chat_template_kwargs": lambda text: ChatSettings(default_template_kwargs=read_template_kwargs(text)),
    }
    problems = []
    for name, check in checks.items():
        try:
            if given.get(name) is not None:
                check(given[name])
        except ConfigError as error:
            problems.append(str(error))
    return problems


def with_engine_options(command: Callable[..., None]) -> Callable[..., None]:
    """Replace the command's first parameter, `options: EngineOptions`, by MODEL and a flag for each option.

    If the command has a parameter with an option's name, that one flag sets both, and None means the option's default.
    """
    _, *own = inspect.signature(command).parameters.values()
    own_names = [parameter.name for parameter in own]
    option_names = [name for name in _FIELDS if name != "model"]

    model = typer.Argument(metavar="MODEL", help=_help(_FIELDS["model"]))
    log_level = typer.Option(help=f"What goes to standard error: {', '.join(_LEVELS)}. debug shows tracebacks.")
    config = typer.Option("--config", metavar="FILE", help="Read flags from a YAML file. The command line wins.")
    parameters = [
        _parameter("model", str | None, model, None),
        *(parameter.replace(kind=parameter.KEYWORD_ONLY) for parameter in own),
        _parameter("log_level", str, log_level, "info"),
        _parameter("model_flag", str | None, typer.Option("--model", hidden=True), None),
        _parameter("no_effect", list[str] | None, typer.Option(NO_EFFECT, hidden=True), None),
        # Typer only shows this flag in the help: `respell` has already replaced it with the file's flags.
        _parameter("config_file", str | None, config, None),
        *(_option_parameter(name) for name in option_names if name not in own_names),
    ]

    @functools.wraps(command)
    def run(*, model: str | None, model_flag: str | None, log_level: str, **arguments: Any) -> None:
        Checks(ConfigError).choice("--log-level", log_level.lower(), _LEVELS)
        logging.getLogger("enfilade").setLevel(log_level.upper())
        if bool(model) == bool(model_flag):
            raise ConfigError("give one model: a name on the hub, or a folder")
        warn_of_variables()
        chosen = {name: arguments[name] for name in option_names if arguments[name] is not None}
        chosen, dropped = without_tuning(model or model_flag, chosen)
        if problems := EngineOptions.bad_values(chosen) + _bad_chat_flags(arguments):
            raise ConfigError(in_one_message(problems))
        log_no_effect([*(arguments["no_effect"] or ()), *map(dashed, (f"--{name}" for name in dropped))])
        options = EngineOptions(model or model_flag or "", **chosen)
        command(options, **{name: arguments[name] for name in own_names})

    run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return run


def _parameter(name: str, kind: Any, info: Any, default: Any) -> inspect.Parameter:
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=Annotated[kind, info])


def _option_parameter(name: str) -> inspect.Parameter:
    field = _FIELDS[name]
    spelt = dashed(name)
    flag = f"--{spelt}/--no-{spelt}" if field.annotation in _SWITCHES else f"--{spelt}"
    info = typer.Option(flag, *_SHORT.get(name, ()), help=_help(field), rich_help_panel=_PANEL)
    return _parameter(name, _flag_type(field), info, field.default)


def _flag_type(field: FieldInfo) -> Any:
    """Typer converts plain numbers and switches. Any other text, such as the size 8k, goes to the option as it is."""
    has_parser = any(isinstance(item, BeforeValidator | PlainValidator) for item in field.metadata)
    if not has_parser and field.annotation in (*_SWITCHES, *_REALS, int, int | None):
        return field.annotation
    return str | None


def _help(field: FieldInfo) -> str:
    return (field.description or "").replace("\n", " ")
