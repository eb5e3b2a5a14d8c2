"""A server's metrics as a Prometheus registry. All but the histograms are read from the engine at each scrape."""

from collections.abc import Iterator
from itertools import chain

from prometheus_client import CollectorRegistry, Metric

from enfilade.launch.server.frontend import Frontend
from enfilade.launch.server.metrics.recorder import Record, Recorder
from enfilade.runtime.driver.watching import ReplicaStatus, Stats, cache_usage
from enfilade.runtime.replicas.client import EngineClient

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"

_Sample = tuple[str, dict[str, object], float]
"""The end of its name, its own labels, and its value."""
_Family = tuple[str, str, str, list[_Sample]]
"""Its name, type, meaning and samples."""


class Metrics:
    def __init__(self, frontend: Frontend) -> None:
        self._frontend, self.recorder = frontend, Recorder()
        self.registry = CollectorRegistry()
        self.registry.register(self)

    def watch(self, engine: EngineClient) -> None:
        """Call it before the frontend has the engine, so that no request is missed."""
        if self.recorder not in engine.watchers:
            engine.watchers.append(self.recorder)

    def collect(self) -> Iterator[Metric]:
        metrics: dict[str, Metric] = {}
        for replica, (name, kind, meaning, samples) in self._families():
            metric = metrics.setdefault(name, Metric(name, meaning, kind))
            shared = {"model_name": self._frontend.model_name, "engine": str(replica)}
            for suffix, labels, value in samples:
                metric.add_sample(name + suffix, shared | {key: str(each) for key, each in labels.items()}, value)
        yield from metrics.values()

    def _families(self) -> Iterator[tuple[int, _Family]]:
        """Each with its replica's number. What belongs to no replica goes under the first, so that sums are right."""
        yield from ((0, family) for family in _of_server(self._frontend))
        if not (engine := self._frontend.engine):
            return
        replicas = engine.replica_status()
        if engine.trouble:  # Requests wait for whichever replica comes back first.
            waiting = engine.stats().waiting - sum(replica.stats.waiting for replica in replicas[1:])
            replicas[0] = replicas[0]._replace(stats=replicas[0].stats._replace(waiting=max(waiting, 0)))
        for replica in replicas:
            families = chain(
                _of_engine(engine, replica.stats),
                _of_snapshots(engine, replica.stats),
                _of_requests(self.recorder.of(replica.number)),
                _of_processes(replica),
            )
            yield from ((replica.number, family) for family in families)


def _gauge(name: str, meaning: str, value: float) -> _Family:
    return name, "gauge", meaning, [("", {}, value)]


def _counter(name: str, meaning: str, value: float) -> _Family:
    return name, "counter", meaning, [("_total", {}, value)]


def _of_server(frontend: Frontend) -> Iterator[_Family]:
    _, trouble = frontend.condition()
    yield _gauge("enfilade:healthy", "1 while health checks pass.", trouble is None)
    yield _gauge("enfilade:open_calls", "Calls whose response is not yet sent in full.", frontend.open_calls)
    yield _gauge("enfilade:unread_bytes", "Output that waits for clients to read it.", frontend.backlog.size)
    yield _counter("enfilade:slow_readers", "Streams that were ended for being read slowly.", frontend.backlog.dropped)


def _of_engine(engine: EngineClient, stats: Stats) -> Iterator[_Family]:
    capacity, options = engine.capacity, engine.config.options
    yield _gauge("vllm:num_requests_running", "Requests that are running.", stats.running)
    yield _gauge("vllm:num_requests_waiting", "Requests that wait to run.", stats.waiting)
    yield _gauge("vllm:kv_cache_usage_perc", "Pages in use, from 0 to 1.", cache_usage(stats, capacity))
    cache: dict[str, object] = {
        "block_size": capacity.page_size,
        "num_gpu_blocks": capacity.num_pages,
        "cache_dtype": options.kv_cache_dtype,
        "enable_prefix_caching": capacity.prefix_caching,
        "gpu_memory_utilization": options.gpu_memory_utilization,
    }
    yield "vllm:cache_config_info", "gauge", "The KV cache's settings, as labels.", [("", cache, 1)]
    yield _counter("vllm:generation_tokens", "Tokens of answers.", stats.generated_tokens)
    yield _counter("vllm:num_preemptions", "Requests that lost their pages to older ones.", stats.preemptions)
    yield _counter("vllm:prefix_cache_queries", "Tokens looked up in the prefix cache.", stats.prefix_cache_queries)
    yield _counter("vllm:prefix_cache_hits", "Tokens found in the prefix cache.", stats.prefix_cache_hits)
    yield _counter("vllm:spec_decode_num_drafts", "Rounds that verified a draft.", sum(stats.drafts_by_position[:1]))
    yield _counter("vllm:spec_decode_num_draft_tokens", "Drafts verified.", stats.draft_tokens)
    yield _counter("vllm:spec_decode_num_accepted_tokens", "Drafts accepted.", stats.accepted_tokens)
    accepted = dict.fromkeys(range(engine.config.max_drafts), 0) | dict(enumerate(stats.accepted_by_position))
    samples: list[_Sample] = [("_total", {"position": position}, count) for position, count in accepted.items()]
    yield "vllm:spec_decode_num_accepted_tokens_per_pos", "counter", "Drafts accepted at each position.", samples


def _of_snapshots(engine: EngineClient, stats: Stats) -> Iterator[_Family]:
    room = engine.capacity.num_snapshots * engine.capacity.snapshot_bytes

    def by(label: str, **counts: int) -> list[_Sample]:
        return [("_total", {label: value}, count) for value, count in counts.items()]

    hits = by("features", restored=stats.hits_with_features, missing=stats.hits_without_features)
    yield "enfilade:drafter_prefix_hits", "counter", "Prefix hits, by whether the drafter got its features.", hits
    yield _gauge("enfilade:checkpoints", "Snapshots of request state that the prefix cache holds.", stats.checkpoints)
    yield _gauge("enfilade:checkpoint_bytes", "Bytes of snapshots, on all ranks together.", stats.checkpoint_bytes)
    yield _gauge("enfilade:checkpoint_capacity_bytes", "Bytes that are set aside for snapshots.", room)
    yield _counter("enfilade:checkpoint_evictions", "Snapshots that made way for others.", stats.checkpoint_evictions)
    failures = by("copy", capture=stats.failed_captures, restore=stats.failed_restores)
    yield "enfilade:checkpoint_failures", "counter", "Copies into or out of a snapshot that failed.", failures


def _of_requests(record: Record) -> Iterator[_Family]:
    yield _counter("vllm:prompt_tokens", "Tokens of prompts, cached or not.", record.prompt_tokens)
    yield _counter("vllm:prompt_tokens_cached", "Those of them that the prefix cache held.", record.cached_tokens)
    ends: list[_Sample] = [("_total", {"finished_reason": why}, count) for why, count in record.finished.items()]
    yield "vllm:request_success", "counter", "Requests that ended, by their reason.", ends
    for name, histogram in record.histograms.items():
        buckets = histogram.buckets()
        samples: list[_Sample] = [("_bucket", {"le": bound}, count) for bound, count in buckets]
        samples += [("_count", {}, buckets[-1][1]), ("_sum", {}, histogram.total)]
        yield f"vllm:{name}", "histogram", histogram.meaning, samples


def _of_processes(replica: ReplicaStatus) -> Iterator[_Family]:
    def each(field: str, suffix: str = "") -> list[_Sample]:
        return [(suffix, {"rank": rank.rank, "stage": rank.stage}, getattr(rank, field)) for rank in replica.ranks]

    yield _gauge("enfilade:replica_healthy", "1 while the replica serves.", replica.state == "serving")
    yield _counter("enfilade:engine_restarts", "Times that its engine was started again.", replica.engine_restarts)
    yield _counter("enfilade:restarts", "Times that the ranks were rebuilt.", replica.restarts)
    yield "enfilade:rank_healthy", "gauge", "1 while the rank is alive and answers.", each("healthy")
    yield "enfilade:rank_memory_bytes", "gauge", "A rank's GPU memory, or its RSS on the CPU.", each("memory_bytes")
    times = each("timed_steps", "_count") + each("step_seconds", "_sum")
    yield "enfilade:stage_step_seconds", "summary", "What a sample of steps took on each rank of a stage.", times
    sent = each("sent_bytes", "_total")
    yield "enfilade:stage_sent_bytes", "counter", "Bytes of tensors that a rank sent to the next stage.", sent
