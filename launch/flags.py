"""Gives a command the engine's options as flags, so that flags and `LLM`'s keywords cannot drift apart."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import fields
from typing import Annotated, Any

import typer

from enfilade.runtime.errors import ConfigError
from enfilade.runtime.options import EngineOptions

_SHORT = {
    "pipeline_parallel_size": ("--pp", "-pp"),
    "tensor_parallel_size": ("--tp", "-tp"),
    "speculative_config": ("-sc",),
}
_PANEL = "Engine"


def with_engine_options(command: Callable[..., None]) -> Callable[..., None]:
    """Replace the command's first parameter, `options: EngineOptions`, by MODEL and a flag for each option."""
    model, *rest = fields(EngineOptions)

    def parameter(name: str, kind: Any, info: Any, default: Any) -> inspect.Parameter:
        return inspect.Parameter(
            name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=Annotated[kind, info]
        )

    parameters = [parameter("model", str | None, typer.Argument(metavar="MODEL", help=model.metadata["help"]), None)]
    parameters += [own.replace(kind=own.KEYWORD_ONLY) for own in inspect.signature(command).parameters.values()][1:]
    parameters.append(parameter("model_flag", str | None, typer.Option("--model", hidden=True), None))
    for option in rest:
        flag = "--" + option.name.replace("_", "-")
        names = [f"{flag}/--no-{flag[2:]}"] if option.type is bool else [flag, *_SHORT.get(option.name, ())]
        info = typer.Option(*names, help=option.metadata["help"], rich_help_panel=_PANEL)
        kind = str | None if option.name == "speculative_config" else option.type
        parameters.append(parameter(option.name, kind, info, option.default))

    @functools.wraps(command)
    def run(*, model: str | None, model_flag: str | None, **arguments: Any) -> None:
        if bool(model) == bool(model_flag):
            raise ConfigError("give one model: a name on the hub, or a folder")
        chosen = {option.name: arguments.pop(option.name) for option in rest}
        command(EngineOptions(model or model_flag or "", **chosen), **arguments)

    run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {own.name: own.annotation for own in parameters}
    return run
