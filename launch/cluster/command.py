"""`launch cluster`."""

import json
import logging
from typing import Annotated

import typer

_log = logging.getLogger("enfilade")

cluster = typer.Typer(help="Start, inspect and stop a Ray cluster.")


@cluster.command()
def up(
    file: Annotated[
        str | None,
        typer.Argument(metavar="FILE", help="A YAML list of hosts, the head first. Default: this machine alone."),
    ] = None,
) -> None:
    """Start Ray on each host where it is not running, and print the variables that Ray's own commands need."""
    from enfilade.launch.cluster.hostfile import read_host_file
    from enfilade.launch.cluster.lifecycle import bring_up
    from enfilade.launch.cluster.report import cluster_status, render, shell_lines

    record = bring_up(None if file is None else read_host_file(file))
    for line in render(cluster_status(None)).splitlines():
        _log.info("%s", line)
    _log.info("`launch` finds it by itself. For `ray status` and `ray job`:")
    print(shell_lines(record))


@cluster.command()
def status(
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
    ray_address: Annotated[
        str | None, typer.Option(metavar="HOST:PORT", help="Any Ray cluster. Default: `launch cluster up`'s.")
    ] = None,
) -> None:
    """Show the nodes, their slots in use, and the jobs. The exit code is 1 if a node is gone."""
    from enfilade.launch.cluster.report import cluster_status, find_jobs, render

    found = cluster_status(ray_address)
    found["jobs"] = find_jobs(ray_address)
    print(json.dumps(found, indent=2) if as_json else render(found))
    if gone := [node["address"] for node in found["nodes"] if node["state"] != "alive"]:
        _log.warning("Gone: %s. `launch cluster up` restarts what does not rejoin", ", ".join(gone))
        raise typer.Exit(1)


@cluster.command()
def down() -> None:
    """End what `up` started, with the jobs and ranks on it."""
    from enfilade.launch.cluster.lifecycle import bring_down

    _log.info("The cluster is down" if bring_down() else "No cluster was up")
