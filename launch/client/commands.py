"""`launch chat` and `launch status`."""

import json
from contextlib import closing
from typing import Annotated, Any

import typer

from enfilade.runtime.errors import ConfigError


def _connection(text: str, metavar: str | None = None, *names: str) -> Any:
    return typer.Option(*names, help=text, metavar=metavar, rich_help_panel="Connection")


_WHERE = "The server's HTTP or gRPC port, or its URL. Default: this machine's gRPC on 50051, or else HTTP on 8000."
_Address = Annotated[str | None, _connection(_WHERE, "HOST:PORT", "--address", "--url")]
_Key = Annotated[str | None, _connection("Default: $ENFILADE_API_KEY or $VLLM_API_KEY.", "KEY")]
_Tls = Annotated[bool, _connection("Use TLS. Any of the files below implies it.", None, "--tls")]
_Authorities = Annotated[str | None, _connection("Trust these certificates, not the public authorities.", "FILE")]
_Certificate = Annotated[str | None, _connection("This client's certificate, if the server wants one.", "FILE")]
_PrivateKey = Annotated[str | None, _connection("Its private key, unless that is in the same file.", "FILE")]


def chat(
    address: _Address = None,
    system: Annotated[str | None, typer.Option(help="A system message to start with.")] = None,
    thinking: Annotated[bool | None, typer.Option(help="Reason before answering. Default: the model's.")] = None,
    reasoning_effort: Annotated[str | None, typer.Option(help="With --thinking: low, high or max.")] = None,
    max_tokens: Annotated[int | None, typer.Option(help="For each answer. Default: until the context is full.")] = None,
    temperature: Annotated[float | None, typer.Option(help="0 is greedy. Default: the model's.")] = None,
    top_p: Annotated[float | None, typer.Option(help="Default: the model's.")] = None,
    top_k: Annotated[int | None, typer.Option(help="Default: the model's.")] = None,
    seed: Annotated[int | None, typer.Option(help="Makes sampling repeat.")] = None,
    api_key: _Key = None,
    tls: _Tls = False,
    ssl_ca_certs: _Authorities = None,
    ssl_certfile: _Certificate = None,
    ssl_keyfile: _PrivateKey = None,
) -> None:
    """Talk to a served model. Each line of input is a turn."""
    from enfilade.launch.client.connect import connect
    from enfilade.launch.client.conversation import Conversation
    from enfilade.runtime.sampling.params import SamplingParams

    given = {"max_tokens": max_tokens, "temperature": temperature, "top_p": top_p, "top_k": top_k, "seed": seed}
    sampling = {name: value for name, value in given.items() if value is not None}
    SamplingParams.from_mapping(sampling)  # A bad value is refused before anything is typed.
    if reasoning_effort is not None and not thinking:
        raise ConfigError("--reasoning-effort needs --thinking")
    files = {"ssl_ca_certs": ssl_ca_certs, "ssl_certfile": ssl_certfile, "ssl_keyfile": ssl_keyfile}
    with closing(connect(address, api_key=api_key, tls=tls, **files)) as client:
        Conversation(client, system, thinking=thinking, reasoning_effort=reasoning_effort, **sampling).run()


def status(
    address: _Address = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
    api_key: _Key = None,
    tls: _Tls = False,
    ssl_ca_certs: _Authorities = None,
    ssl_certfile: _Certificate = None,
    ssl_keyfile: _PrivateKey = None,
) -> None:
    """Show a server's replicas, ranks, memory, load and acceptance."""
    from enfilade.launch.client.connect import connect
    from enfilade.launch.client.report import report
    from enfilade.launch.console import write_text

    files = {"ssl_ca_certs": ssl_ca_certs, "ssl_certfile": ssl_certfile, "ssl_keyfile": ssl_keyfile}
    with closing(connect(address, api_key=api_key, tls=tls, **files)) as client:
        answer = client.status()
    write_text((json.dumps(answer, indent=2) if as_json else report(answer)) + "\n")
