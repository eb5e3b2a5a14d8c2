"""Gives a command the engine's options as flags, so that flags and `LLM`'s keywords cannot drift apart."""

import functools
import inspect
import logging
from collections.abc import Callable
from dataclasses import fields
from typing import Annotated, Any

import typer

from enfilade.launch.cli.foreign_flags import warn_of_variables
from enfilade.runtime.checks import Checks
from enfilade.runtime.config.options import SIZES, EngineOptions
from enfilade.runtime.errors import ConfigError

_SHORT = {
    "pipeline_parallel_size": ("--pp", "-pp"),
    "tensor_parallel_size": ("--tp", "-tp"),
    "expert_parallel_size": ("--ep",),
    "enable_expert_parallel": ("-ep",),
    "speculative_config": ("-sc",),
}
_PANEL = "Engine"
_LEVELS = "debug", "info", "warning", "error"


def _chat(text: str, metavar: str) -> Any:
    return typer.Option(help=f"{text} Default: the model's.", metavar=metavar, rich_help_panel="Chat")


ChatTemplate = Annotated[str | None, _chat("A Jinja chat template, or a file with one.", "FILE")]
ToolCallParser = Annotated[str | None, _chat("How tool calls are written, by vLLM's name.", "NAME")]
ReasoningParser = Annotated[str | None, _chat("How reasoning is written, by vLLM's name.", "NAME")]


def with_engine_options(command: Callable[..., None]) -> Callable[..., None]:
    """Replace the command's first parameter, `options: EngineOptions`, by MODEL and a flag for each option.

    A parameter of the command's own that is named like an option is the flag for both. None is the option's default.
    """
    model, *rest = fields(EngineOptions)
    own = dict(list(inspect.signature(command).parameters.items())[1:])

    def parameter(name: str, kind: Any, info: Any, default: Any) -> inspect.Parameter:
        return inspect.Parameter(
            name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=Annotated[kind, info]
        )

    parameters = [parameter("model", str | None, typer.Argument(metavar="MODEL", help=model.metadata["help"]), None)]
    parameters += [each.replace(kind=each.KEYWORD_ONLY) for each in own.values()]
    level = typer.Option(help=f"What goes to standard error: {', '.join(_LEVELS)}. debug shows tracebacks.")
    parameters.append(parameter("log_level", str, level, "info"))
    parameters.append(parameter("model_flag", str | None, typer.Option("--model", hidden=True), None))
    config = typer.Option("--config", metavar="FILE", help="Read flags from a YAML file. The command line wins.")
    parameters.append(parameter("config_file", str | None, config, None))  # `translate` has put its flags in its place.
    for option in (option for option in rest if option.name not in own):
        flag = "--" + option.name.replace("_", "-")
        names = [f"{flag}/--no-{flag[2:]}" if option.type is bool else flag, *_SHORT.get(option.name, ())]
        info = typer.Option(*names, help=option.metadata["help"], rich_help_panel=_PANEL)
        kind = str | None if option.name in ("speculative_config", "pp_layer_partition", *SIZES) else option.type
        parameters.append(parameter(option.name, kind, info, option.default))

    @functools.wraps(command)
    def run(*, model: str | None, model_flag: str | None, log_level: str, **arguments: Any) -> None:
        Checks(ConfigError).choice("--log-level", log_level.lower(), _LEVELS)
        logging.getLogger("enfilade").setLevel(log_level.upper())
        if bool(model) == bool(model_flag):
            raise ConfigError("give one model: a name on the hub, or a folder")
        warn_of_variables()
        chosen = {option.name: arguments[option.name] for option in rest if arguments[option.name] is not None}
        command(EngineOptions(model or model_flag or "", **chosen), **{name: arguments[name] for name in own})

    run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {each.name: each.annotation for each in parameters}
    return run
