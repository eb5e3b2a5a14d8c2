"""Brings a cluster up and down. A host is recorded before anything starts on it, so that `down` always finds it."""

import logging
import secrets
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from enfilade.launch.cluster.hostfile import Host, HostFile
from enfilade.launch.cluster.record import Record, locked, token_path
from enfilade.launch.cluster.report import describe_job, find_jobs
from enfilade.launch.cluster.ssh import HostError, ask_all, ask_each
from enfilade.parallel.errors import ConfigError
from enfilade.parallel.ray.records import known_clusters, write_private

_log = logging.getLogger("enfilade")


def bring_up(wanted: HostFile | None) -> Record:
    """Make the cluster match the file. With no file it is the recorded cluster, or else this machine."""
    with locked():
        record = Record.load() or Record(secrets.token_hex(6))
        if wanted is None and not record.hosts:
            _refuse_on_a_node(record)
        wanted = wanted or HostFile(record.hosts or [Host("127.0.0.1")])
        hosts, head = wanted.hosts, wanted.hosts[0]
        _log.info("Checking %s", _names(hosts))
        reports = ask_all(hosts, "check", id=record.id)
        check_versions(hosts, [report["versions"] for report in reports])
        if record.hosts and record.hosts[0].address != head.address:
            raise ConfigError(f"a cluster with its head at {record.hosts[0].address} is up; run `launch cluster down`")

        fresh = not record.hosts
        alive = set()
        if not fresh and reports[0]["running"] and token_path().exists():
            alive = {node["address"] for node in ask_all([head], "survey", id=record.id, address=record.address)[0]}
            alive &= {host.address for host, report in zip(hosts, reports, strict=True) if report["running"]}
        if head.address in alive:
            _warn_of_changes(record, wanted, alive)
        else:
            alive = set()
            _choose_ports(record, wanted)
        before = {host.address: host for host in record.hosts}
        listed = {host.address for host in hosts}
        record.leftovers = [host for host in record.hosts + record.leftovers if host.address not in listed]
        record.hosts = [_as_started(host, before[host.address]) if host.address in alive else host for host in hosts]
        if fresh or not token_path().exists():
            write_private(token_path(), secrets.token_hex(32))
        record.save()

        missing = [host for host in hosts if host.address not in alive]
        try:
            _start(record, missing)
        except BaseException:
            _undo(record, [host for host in missing if host.address not in before])
            raise
        for error in _stop_leftovers(record):
            _log.warning("Could not stop %s. It stays in the record", error)
        return record


def bring_down() -> int:
    """Stop every recorded host, and return how many there were."""
    with locked():
        if (record := Record.load()) is None:
            _refuse_on_a_node(None)
            return 0
        if record.hosts:
            for job in find_jobs(None) or ():
                _log.info("Ending job %s", describe_job(job))
        record = Record(record.id, leftovers=record.hosts + record.leftovers)
        record.save()
        count = len(record.leftovers)
        if errors := _stop_leftovers(record):
            causes = "; ".join(map(str, errors))
            raise HostError(f"could not stop {len(errors)} of {count} hosts; run this again when they answer. {causes}")
        return count


def check_versions(hosts: Sequence[Host], versions: Sequence[dict[str, str]]) -> None:
    differences = [
        f"{host.address} has {name} {own.get(name)}, and the head has {version}"
        for host, own in zip(hosts, versions, strict=True)
        for name, version in versions[0].items()
        if own.get(name) != version
    ]
    if differences:
        raise ConfigError(f"versions must match: {'; '.join(differences)}")


def _refuse_on_a_node(record: Record | None) -> None:
    for node, _ in known_clusters():
        if record is None or node["id"] != record.id:
            raise ConfigError(
                f"this machine is a node of the cluster at {node['address']}; run this where that was started"
            )


def _ports(record: Record) -> list[int | None]:
    return [int(address.rpartition(":")[2]) if address else None for address in (record.address, record.jobs_url)]


def _choose_ports(record: Record, wanted: HostFile) -> None:
    """A head that is started again keeps its ports."""
    head = wanted.hosts[0]
    ray_port, jobs_port = _ports(record)
    asked: dict[str, Any] = {"ray_port": wanted.ray_port or ray_port, "jobs_port": wanted.jobs_port or jobs_port}
    ray_port, jobs_port = ask_all([head], "ports", id=record.id, **asked)[0]
    record.address, record.jobs_url = f"{head.address}:{ray_port}", f"http://{head.address}:{jobs_port}"


def _as_started(host: Host, old: Host) -> Host:
    """A running node keeps what it was started with, and takes a new way to log in."""
    return replace(host, python=old.python, slots=old.slots, env=old.env)


def _warn_of_changes(record: Record, wanted: HostFile, alive: set[str]) -> None:
    running = {host.address: host for host in record.hosts if host.address in alive}
    changed = [host for host in wanted.hosts if host != _as_started(host, running.get(host.address, host))]
    ports = zip((wanted.ray_port, wanted.jobs_port), _ports(record), strict=True)
    if any(new not in (None, old) for new, old in ports) and wanted.hosts[0] not in changed:
        changed.insert(0, wanted.hosts[0])
    if changed:
        _log.warning("New settings for %s apply only after `launch cluster down`", _names(changed))


def _start(record: Record, hosts: list[Host]) -> None:
    fields = {"id": record.id, "address": record.address, "jobs_url": record.jobs_url}
    heads = [host for host in hosts if host.address == record.hosts[0].address]
    for wave in (heads, hosts[len(heads) :]):
        if wave:
            _log.info("Starting Ray on %s", _names(wave))
            ask_all(wave, "start", token=token_path().read_text().strip(), **fields)


def _undo(record: Record, added: list[Host]) -> None:
    """Take back the hosts that a failed `up` added. Those that were in the cluster before stay in it."""
    record.hosts = [host for host in record.hosts if host not in added]
    record.leftovers += added
    if not record.hosts:
        record.address = record.jobs_url = None
    record.save()
    for error in _stop_leftovers(record, added):
        _log.warning("Could not stop %s. `launch cluster down` tries again", error)


def _stop_leftovers(record: Record, only: list[Host] | None = None) -> list[HostError]:
    hosts = record.leftovers if only is None else only
    if not hosts:
        return []
    _log.info("Stopping Ray on %s", _names(hosts))
    replies = ask_each(hosts, "stop", id=record.id)
    stopped = [host for host, reply in zip(hosts, replies, strict=True) if not isinstance(reply, HostError)]
    record.leftovers = [host for host in record.leftovers if host not in stopped]
    record.save()
    return [reply for reply in replies if isinstance(reply, HostError)]


def _names(hosts: Sequence[Host]) -> str:
    return ", ".join(host.address for host in hosts) if len(hosts) <= 8 else f"{len(hosts)} hosts"
