"""Lets `launch plan` take the flags of `launch serve`, so that one command line can be given to both."""

import copy
import inspect
import shlex
from collections.abc import Callable, Mapping
from typing import Annotated, Any, get_args

from enfilade.launch.access import KEY_VARIABLES
from enfilade.launch.cli.command_flags import dashed
from enfilade.launch.server.command import serve

_, *_PARAMETERS = inspect.signature(inspect.unwrap(serve)).parameters.values()
_USUAL_PORTS = "--port 8000 --grpc-port 50051"


def with_server_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Replace the command's last parameter, `**serving`, by the server's own flags. Its help does not list them."""
    *own, _ = inspect.signature(command).parameters.values()
    command.__signature__ = inspect.Signature([*own, *map(_hidden, _PARAMETERS)])  # type: ignore[attr-defined]
    return command


def server_flags(serving: Mapping[str, Any]) -> str:
    """Those that were given, as a shell needs them. Files are not read, since the server may be on another machine."""
    words = []
    for parameter in _PARAMETERS:
        flag = dashed(f"--{parameter.name}")
        value = serving[parameter.name]
        if value == parameter.default:
            continue
        if parameter.name == "api_key":  # A plan is shared, so it holds no key. Its command must still ask for one.
            words.append(f'{flag} "${KEY_VARIABLES[0]}"')
        elif isinstance(value, bool):
            words.append(flag if value else dashed(f"--no-{parameter.name}"))
        else:
            words += [shlex.join([flag, str(each)]) for each in (value if isinstance(value, list) else [value])]
    if serving["port"] is None and serving["grpc_port"] is None:
        words.append(_USUAL_PORTS)
    return " ".join(words)


def _hidden(parameter: inspect.Parameter) -> inspect.Parameter:
    kind, info = get_args(parameter.annotation)
    hidden = copy.copy(info)
    hidden.hidden = True
    return parameter.replace(kind=parameter.KEYWORD_ONLY, annotation=Annotated[kind, hidden])
