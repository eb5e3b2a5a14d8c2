"""The `launch bench serve` command."""

import itertools
import json
import math
import secrets
from pathlib import Path
from typing import Annotated, Any

import typer

from enfilade.launch.output import check_writable, write_atomically
from enfilade.runtime.checks import Checks
from enfilade.runtime.errors import ConfigError

_MAX_REQUESTS, _MAX_LOADS, _MAX_WORDS = 10**6, 64, 2**28
_check = Checks(ConfigError)


def _flag(panel: str, text: str, metavar: str | None = None, *names: str) -> Any:
    return typer.Option(*names, help=text, metavar=metavar, rich_help_panel=panel)


def bench_serve(
    base_url: Annotated[str | None, _flag("Server", "Default: http://127.0.0.1:8000.", "URL")] = None,
    host: Annotated[str | None, _flag("Server", "With --port, another way to give a plain HTTP address.")] = None,
    port: Annotated[int | None, _flag("Server", "See --host.")] = None,
    backend: Annotated[str, _flag("Server", "openai sends completions, and openai-chat chats.")] = "openai",
    model: Annotated[str | None, _flag("Server", "Default: the first that the server lists.")] = None,
    api_key: Annotated[str | None, _flag("Server", "Default: $ENFILADE_API_KEY or $VLLM_API_KEY.", "KEY")] = None,
    ssl_ca_certs: Annotated[str | None, _flag("Server", "Trust these, not the public authorities.", "FILE")] = None,
    ssl_certfile: Annotated[str | None, _flag("Server", "This client's certificate.", "FILE")] = None,
    ssl_keyfile: Annotated[str | None, _flag("Server", "Its private key.", "FILE")] = None,
    request_rate: Annotated[str, _flag("Load", "Requests a second, arriving at random.", "R,R,...")] = "inf",
    max_concurrency: Annotated[str | None, _flag("Load", "The most requests open at once.", "N,N,...")] = None,
    num_prompts: Annotated[int | None, _flag("Load", "For each load. Default: 100, or 4 x its concurrency.")] = None,
    num_warmups: Annotated[int, _flag("Load", "Requests that go first, and are not counted.")] = 1,
    timeout: Annotated[float, _flag("Load", "Seconds after which a request has failed.")] = 600.0,
    dataset_path: Annotated[str | None, _flag("Requests", "A JSONL file. Default: random words.", "FILE")] = None,
    dataset_name: Annotated[str | None, typer.Option(hidden=True)] = None,
    random_input_len: Annotated[
        int, _flag("Requests", "Words in a prompt.", None, "--input-len", "--random-input-len")
    ] = 1024,
    output_len: Annotated[
        int, _flag("Requests", "Tokens in an answer.", None, "--output-len", "--random-output-len")
    ] = 128,
    random_prefix_len: Annotated[int, _flag("Requests", "Words that all prompts start with, on top.")] = 0,
    random_range_ratio: Annotated[float, _flag("Requests", "Vary the lengths by this fraction either way.")] = 0.0,
    ignore_eos: Annotated[bool | None, _flag("Requests", "Run to the full length. Default: with random words.")] = None,
    temperature: Annotated[float | None, _flag("Requests", "Default: the server's.")] = None,
    extra_body: Annotated[str, _flag("Requests", "More fields for every request.", "JSON")] = "{}",
    seed: Annotated[int | None, _flag("Requests", "Fixes the prompts and the arrivals. Default: a new one.")] = None,
    json_file: Annotated[Path | None, _flag("Results", "Also write them to FILE.", "FILE", "--json")] = None,
    plot: Annotated[Path | None, _flag("Results", "Draw latency against throughput, as SVG.", "FILE")] = None,
    compare: Annotated[
        list[Path] | None, _flag("Results", "Also plot this earlier --json. May be repeated.", "FILE")
    ] = None,
    label: Annotated[str | None, _flag("Results", "This run's name in a plot. Default: the model and URL.")] = None,
) -> None:
    """Load any OpenAI endpoint, and report its latency and throughput. Exits with 1 if a request failed."""
    import asyncio

    from enfilade.launch.access import checked_key, key_from_environment
    from enfilade.launch.tools.bench.serve.endpoint import Endpoint, api_root, client_tls
    from enfilade.launch.tools.bench.serve.load import Load
    from enfilade.launch.tools.bench.serve.plot import COLOURS, draw
    from enfilade.launch.tools.bench.serve.prompts import random_bodies, read_bodies
    from enfilade.launch.tools.bench.serve.report import FORMAT, VERSION, read_report, render
    from enfilade.launch.tools.bench.serve.sweep import sweep

    if base_url and (host or port is not None):
        raise ConfigError("give --base-url, or --host and --port, not both")
    host = f"[{host}]" if host and ":" in host and "[" not in host else host
    root = api_root(base_url or f"http://{host or '127.0.0.1'}:{8000 if port is None else port}")
    chat = _check.choice("--backend", backend, ("openai", "openai-chat", "vllm")) == "openai-chat"
    if dataset_name not in (None, "custom" if dataset_path else "random"):  # vLLM's names for the two kinds.
        raise ConfigError("--dataset-name can be random, or custom with a JSONL file as --dataset-path")
    key = key_from_environment() if api_key is None else checked_key(api_key, "--api-key")
    if ignore_eos is None:
        ignore_eos = not dataset_path
    shared = _shared_fields(model, temperature, ignore_eos, extra_body)
    _check.real("--timeout", timeout, 0, 86400, above=True)
    endpoint = Endpoint(root, chat, shared, timeout, key, client_tls(root, ssl_ca_certs, ssl_certfile, ssl_keyfile))

    if num_prompts is not None:
        _check.integer("--num-prompts", num_prompts, 1, _MAX_REQUESTS)
    _check.integer("--num-warmups", num_warmups, 0, _MAX_REQUESTS)
    _check.integer("--output-len", output_len, 1)
    loads = [
        (Load(*load), num_prompts or max(100, 4 * (load[1] or 0))) for load in _loads(request_rate, max_concurrency)
    ]
    if seed is None:
        seed = secrets.randbelow(10**9)
    counts = [count for _, count in loads]
    notes = []
    settings: dict[str, Any] = {"backend": backend, "seed": seed, "output_len": output_len, "num_warmups": num_warmups}
    if dataset_path:
        needed = num_warmups + sum(counts)
        stored = read_bodies(dataset_path, needed, output_len, chat)
        bodies: Any = itertools.cycle(stored)
        settings["dataset_path"] = dataset_path
        if len(stored) < needed:
            notes.append(f"The file has {len(stored)} of the {needed} requests, so they repeat, which a cache rewards.")
    else:
        ratio = _check.real("--random-range-ratio", random_range_ratio, 0, 1)
        words = _check.integer("--input-len", random_input_len, 1, 2**22)
        prefix = _check.integer("--random-prefix-len", random_prefix_len, 0, 2**22)
        if (words + prefix) * max(num_warmups, *counts) > _MAX_WORDS:
            raise ConfigError(f"a load may have {_MAX_WORDS:,} words in all; lower --num-prompts or --input-len")
        bodies = random_bodies(seed, words, output_len, prefix, ratio)
        settings |= {"input_len": words, "prefix_len": prefix, "range_ratio": ratio}

    if compare and not (plot and len(compare) < len(COLOURS)):
        raise ConfigError(f"--compare needs --plot, and can be given {len(COLOURS) - 1} times")
    earlier = [read_report(path) for path in compare or ()]
    _check_outputs([path for path in (json_file, plot) if path], [*(compare or ()), *filter(None, [dataset_path])])
    report: dict[str, Any] = {"format": FORMAT, "version": VERSION, "url": root, "settings": settings, "notes": notes}
    results: list[dict[str, Any]] = []

    async def run() -> None:
        async for result in sweep(endpoint, bodies, loads, num_warmups, seed):
            results.append(result)
            name = shared["model"]
            report.update(model=name, label=label or f"{name} at {root}", body=shared, results=results)
            if json_file:
                write_atomically(json_file, json.dumps(report, indent=2) + "\n")
            if plot:
                write_atomically(plot, draw([report, *earlier]))

    try:
        asyncio.run(run())
    finally:
        if results:  # Also after an interrupt.
            print(render(report))
    if any(result["failed"] for result in results):
        raise typer.Exit(1)


def _loads(rates: str, concurrencies: str | None) -> list[tuple[float | None, int | None]]:
    """Each rate at each concurrency. An infinite rate is None."""
    try:
        speeds = [float(rate) for rate in rates.split(",")]
        finite = [None if rate == math.inf else _check.real("a rate", rate, 1e-3, 1e6) for rate in speeds]
    except ValueError:
        _check.refuse("--request-rate", "numbers from 0.001 to 1000000, or inf, with commas between them", rates)
    try:
        sizes = (
            [_check.integer("a size", int(size), 1, 2**16) for size in concurrencies.split(",")]
            if concurrencies
            else []
        )
    except ValueError:
        _check.refuse("--max-concurrency", "numbers from 1 to 65536 with commas between them", concurrencies)
    if len(finite) * max(len(sizes), 1) > _MAX_LOADS:
        raise ConfigError(f"a sweep may have {_MAX_LOADS} loads")
    return [(rate, size) for size in sizes or [None] for rate in finite]  # type: ignore[list-item]


def _shared_fields(model: str | None, temperature: float | None, ignore_eos: bool, extra: str) -> dict[str, Any]:
    try:
        more = json.loads(extra)
    except (ValueError, RecursionError):
        more = None
    if not isinstance(more, dict):
        _check.refuse("--extra-body", "a JSON object", extra)
    if temperature is not None:
        _check.real("--temperature", temperature, 0)
    fields = {"model": model, "temperature": temperature, "ignore_eos": ignore_eos or None}
    return {name: value for name, value in fields.items() if value is not None} | more


def _check_outputs(outputs: list[Path], inputs: list[Any]) -> None:
    for index, path in enumerate(outputs):
        if path.resolve() in [Path(other).resolve() for other in (*outputs[:index], *inputs)]:
            raise ConfigError(f"{path} is given twice, and would be overwritten")
        check_writable(path)
