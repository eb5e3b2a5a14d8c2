"""A client of Ray's Jobs API.

Ray's `JobSubmissionClient` lets `RAY_ADDRESS` override the address that it is given, and it follows redirects and
proxy settings. Any of those could send the cluster's token to another host.
"""

import asyncio
import contextlib
import json
import time
from collections.abc import Callable
from typing import Any
from urllib.parse import urlsplit

import aiohttp

from enfilade.parallel.errors import ConfigError, EnfiladeError, last_line
from enfilade.parallel.ray.cluster import (
    JOBS_PORT,
    find_cluster,
    find_token,
    is_loopback,
    recorded_jobs_url,
    split_address,
    token_refusal,
)
from enfilade.parallel.ray.gcs import open_gcs, speaks_http

_ENDED = "SUCCEEDED", "FAILED", "STOPPED"
_TIMEOUT = aiohttp.ClientTimeout(sock_connect=5, sock_read=120)
_QUIET = 10
"""Seconds without a log line, after which the job's status is asked for."""
_POLL = 2
_LIST_TIMEOUT = 10
_PATIENCE = 30
"""Seconds for which the Jobs API may be unreachable while a job is followed."""


class Unreachable(EnfiladeError):
    """The Jobs API did not answer."""


def find_jobs_url(given: str | None) -> str:
    """The Jobs API of a cluster that is given by that URL, by its head's HOST:PORT, or not at all."""
    if given and given.startswith(("http://", "https://")):
        return given.rstrip("/")
    if given and "://" in given:
        raise ConfigError(f"{given} is not the Jobs API, which is usually at http://HOST:{JOBS_PORT}")
    if (address := find_cluster(given)) is None:
        raise ConfigError("a job needs a cluster; run `launch cluster up`, or give --ray-address")
    if url := recorded_jobs_url(address):
        return url
    if speaks_http(address):
        return f"http://{address}"
    with open_gcs(address) as gcs:
        if not (dashboard := gcs.value("dashboard", "dashboard")):
            raise ConfigError(f"the Ray cluster at {address} has no dashboard, which jobs need")
    host, port = split_address(dashboard)
    return f"http://{split_address(address)[0] if is_loopback(host) else host}:{port}"


class Jobs:
    """It uses no proxy and follows no redirect, so the token goes only to the address that was given."""

    def __init__(self, url: str) -> None:
        try:
            parts = urlsplit(url)
            host, port = parts.hostname, parts.port or (443 if parts.scheme == "https" else 80)
        except ValueError:
            host = None
        if not host or parts.username is not None:
            raise ConfigError(f"--ray-address must look like http://HOST:{JOBS_PORT}")
        self.url, self._token = url, find_token(f"{host}:{port}")
        self._headers = {"Authorization": f"Bearer {self._token}"} if self._token else {}

    def submit(self, job_id: str, entrypoint: str, env: dict[str, str]) -> None:
        job = {"submission_id": job_id, "entrypoint": entrypoint, "runtime_env": {"env_vars": env}}
        asyncio.run(self._call("POST", "", job))

    def stop(self, job_id: str) -> None:
        asyncio.run(self._call("POST", f"{job_id}/stop"))

    def current(self) -> list[dict[str, Any]]:
        """The details of each job that has not ended, with its whole command line."""
        try:
            jobs = asyncio.run(asyncio.wait_for(self._call("GET", ""), _LIST_TIMEOUT))
        except TimeoutError:
            raise Unreachable(f"the Jobs API at {self.url} did not answer in {_LIST_TIMEOUT} s") from None
        if not isinstance(jobs, list):
            raise ConfigError(f"{self.url} is not Ray's Jobs API, which is usually on port {JOBS_PORT}")
        return [job for job in jobs if job["status"] not in _ENDED]

    def follow(self, job_id: str, write: Callable[[str], None]) -> dict[str, Any]:
        """Pass on the job's log as it grows, and return its details once it has ended."""
        return asyncio.run(self._follow(job_id, write))

    async def _follow(self, job_id: str, write: Callable[[str], None]) -> dict[str, Any]:
        written = 0
        with contextlib.suppress(aiohttp.ClientError, TimeoutError, Unreachable):
            async with self._session() as session, session.ws_connect(f"{self.url}/api/jobs/{job_id}/logs/tail") as log:
                while not log.closed:
                    try:
                        message = await log.receive(_QUIET)
                    except TimeoutError:
                        if (await self._call("GET", job_id))["status"] in _ENDED:
                            break
                        continue
                    if message.type == aiohttp.WSMsgType.TEXT:
                        write(message.data)
                        written += len(message.data)
        # The stream may have broken, or a proxy may not carry it.
        heard = time.monotonic()
        while True:
            try:
                details = await self._call("GET", job_id)
                rest = (await self._call("GET", f"{job_id}/logs"))["logs"][written:]
            except Unreachable as error:
                if time.monotonic() - heard > _PATIENCE:
                    raise Unreachable(f"lost sight of job {job_id}, which may still be running: {error}") from None
            else:
                write(rest)
                written, heard = written + len(rest), time.monotonic()
                if details["status"] in _ENDED:
                    return details
            await asyncio.sleep(_POLL)

    def _session(self) -> aiohttp.ClientSession:
        return aiohttp.ClientSession(headers=self._headers, timeout=_TIMEOUT)

    async def _call(self, method: str, path: str, body: Any = None) -> Any:
        url = f"{self.url}/api/jobs/{path}"
        not_jobs = ConfigError(f"{self.url} is not Ray's Jobs API, which is usually on port {JOBS_PORT}")
        try:
            async with (
                self._session() as session,
                session.request(method, url, json=body, allow_redirects=False) as reply,
            ):
                status, text = reply.status, await reply.text(errors="replace")
        except aiohttp.ClientResponseError:
            raise not_jobs from None
        except (aiohttp.ClientError, TimeoutError) as error:
            cause = getattr(error, "strerror", None) or str(error)[:100] or "it timed out"
            raise Unreachable(
                f"no Jobs API answers at {self.url} ({cause}); check the address, and `launch cluster status`"
            ) from None
        if status in (401, 403):
            raise token_refusal(self.url, self._token)
        if status == 200:
            with contextlib.suppress(ValueError):
                return json.loads(text)
        if not path and (status < 400 or status in (404, 405)):
            raise not_jobs
        kind = Unreachable if status >= 500 else EnfiladeError
        raise kind(f"{self.url} answered {status}: {last_line(text)[:300]}")
