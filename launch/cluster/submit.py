"""`launch submit`."""

import contextlib
import logging
import os
import re
import secrets
import shlex
from typing import Annotated, Any

import typer

from enfilade.launch.access import KEY_VARIABLES, checked_key, hashed_key, key_from_environment
from enfilade.launch.cli.vllm_flags import change_values, respell
from enfilade.launch.cluster.job_folder import folder_variables
from enfilade.launch.console import write_now
from enfilade.parallel.errors import ConfigError

_FORWARDED = "NCCL_", "GLOO_", "HF_", "VLLM_BATCH_INVARIANT", "VLLM_PP_LAYER_PARTITION"
_SECRET_NAME = re.compile("TOKEN|KEY|SECRET|PASSWORD|CREDENTIAL")
_LOGIN_IN_URL = re.compile("://[^/]*@")
_STOPPED = 143  # What the command itself exits with on SIGTERM.
_log = logging.getLogger("enfilade")


def submit(
    context: typer.Context,
    arguments: Annotated[
        list[str] | None, typer.Argument(metavar="-- ARGS", help="A `launch` command, such as: generate MODEL ...")
    ] = None,
    ray_address: Annotated[
        str | None,
        typer.Option(help="Any cluster's http://HOST:8265, or its HOST:PORT. Default: `launch cluster up`'s."),
    ] = None,
    no_wait: Annotated[bool, typer.Option("--no-wait", help="Print the job's id and return.")] = False,
    cwd: Annotated[
        str | None,
        typer.Option(metavar="DIR", help="The job's folder on the head. Default: this one, if it is shared."),
    ] = None,
    env: Annotated[
        list[str] | None, typer.Option(metavar="NAME=VALUE", help="A variable for the job. May be repeated.")
    ] = None,
) -> None:
    """Run a `launch` command as a Ray job, follow its log, and exit as it does. Ctrl-C stops the job."""
    arguments = arguments[1:] if arguments and arguments[0] == "launch" else arguments
    if not arguments:
        raise ConfigError("give a command to run, as in `launch submit -- generate MODEL --prompt Hello`")
    stored = _with_config(context, arguments) if cwd is None else []
    variables = job_variables(env or []) | folder_variables([*arguments, *stored], cwd, _path_flags(context))
    if arguments[0] == "serve":
        arguments, variables = _with_hashed_keys(context, arguments, variables)
    else:
        _refuse_secrets(arguments, variables)

    from enfilade.launch.cluster.jobs import Jobs, find_jobs_url

    jobs = Jobs(find_jobs_url(ray_address))
    job_id = f"enfilade-{secrets.token_hex(6)}"
    log = _Log()
    try:
        jobs.submit(job_id, shlex.join(["launch", *arguments]), variables)
        if no_wait:
            print(job_id)
            return
        _log.info("Submitted job %s to %s", job_id, jobs.url)
        details = jobs.follow(job_id, log.write)
    except KeyboardInterrupt:
        _log.info("Stopping job %s", job_id)
        jobs.stop(job_id)
        raise
    if details["status"] != "SUCCEEDED":
        code, ending = _ending(details, log.tail)
        _log.error("job %s %s", job_id, ending)
        raise typer.Exit(code)


def job_variables(given: list[str]) -> dict[str, str]:
    """Others can read a job's variables, so secrets stay behind. So do the names of this machine's interfaces."""
    variables = {}
    for name, value in os.environ.items():
        if name.startswith(_FORWARDED) and not name.endswith("_SOCKET_IFNAME"):
            if _SECRET_NAME.search(name) or _LOGIN_IN_URL.search(value):
                _log.info("%s is not sent with the job; the nodes must have their own", name)
            else:
                variables[name] = value
    for entry in given:
        name, equals, value = entry.partition("=")
        if not (equals and name.isidentifier()):
            raise ConfigError(f"--env takes NAME=VALUE, not {name!r}")
        variables[name] = value
    return variables


def _with_hashed_keys(
    context: Any, arguments: list[str], variables: dict[str, str]
) -> tuple[list[str], dict[str, str]]:
    """Others can read a job's arguments and variables. A server needs only its keys' hashes, so it gets those."""
    serve = context.find_root().command.commands["serve"]
    flags = change_values(serve, arguments[1:], "--api-key", lambda key: hashed_key(checked_key(key, "--api-key")))
    given = (checked_key(variables[name].strip(), name) for name in KEY_VARIABLES if variables.get(name))
    if key := next(given, None) or key_from_environment():
        others = {name: value for name, value in variables.items() if name not in KEY_VARIABLES}
        variables = others | {KEY_VARIABLES[0]: hashed_key(key)}
    return ["serve", *flags], variables


def _refuse_secrets(arguments: list[str], variables: dict[str, str]) -> None:
    """Other commands are clients, which need the key itself. So it cannot be hashed, and must not be sent."""
    shown = [flag for flag in ("--api-key", "--hf-token") if _has_flag(arguments, flag)]
    shown += [f"--env {name}" for name in KEY_VARIABLES if variables.get(name)]
    if shown:
        raise ConfigError(
            f"{shown[0]} would show in the job's log and listing; set its variable on the head, "
            "as with `env` in the cluster's file"
        )


def _has_flag(arguments: list[str], flag: str) -> bool:
    return any(word.replace("_", "-").partition("=")[0] == flag for word in arguments)


def _with_config(context: Any, arguments: list[str]) -> list[str]:
    """The flags that the job will have, if its `--config` can be read here too. They are not sent: one may be a key."""
    with contextlib.suppress(ConfigError):  # The head's file is the one that counts, and the job reports its faults.
        if _has_flag(arguments, "--config"):
            return respell(context.find_root().command, arguments)[1:]
    return []


def _path_flags(context: Any) -> set[str]:
    options = [option for command in context.find_root().command.commands.values() for option in command.params]
    flags = {flag for option in options if option.metavar == "FILE" for flag in option.opts}
    return flags - {"--chat-template"} | {"--trace-rounds"}  # A template may be given as text.


class _Log:
    """Copies a job's log to standard output, and keeps its end."""

    tail = ""

    def write(self, text: str) -> None:
        write_now(text)
        self.tail = (self.tail + text)[-20_000:]


def _ending(details: dict[str, Any], log: str) -> tuple[int, str]:
    """The exit code of a job that did not succeed, and what became of it."""
    if details["status"] == "STOPPED":
        return _STOPPED, "was stopped"
    if not (code := details.get("driver_exit_code")):
        return 1, f"failed: {' '.join((details.get('message') or 'Ray gave no cause').split())[:500]}"
    if code < 0:
        return 128 - code, f"was killed by signal {-code}"
    lines = [line for line in log.splitlines() if line.strip() and not line.startswith("Running entrypoint for job")]
    errors = [line.removeprefix("error: ") for line in lines if line.startswith("error: ")]
    cause = (errors or lines or ["it printed nothing"])[-1]
    return code, f"failed with exit code {code}: {cause}"
