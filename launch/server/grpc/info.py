"""What the service says about its model and its load."""

import hashlib
import io
import json
import time
import zipfile
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path
from typing import Any

from smg_grpc_proto import vllm_engine_pb2 as pb
from smg_grpc_proto.generated import common_pb2

from enfilade.runtime.driver.watching import ReplicaStatus, cache_usage
from enfilade.runtime.replicas.client import EngineClient

_PIECE_BYTES = 2**16
_MODEL_FILES = "config.json", "generation_config.json"
_TOKENIZER_FILES = (
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    "merges.txt",
    "special_tokens_map.json",
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
    "vocab.json",
    "vocab.txt",
)


def model_info(engine: EngineClient, served_model_name: str | None) -> Any:
    model = engine.config.model
    name = engine.config.options.model
    tokenizer = engine.tokenizer

    def special(key: str) -> int:
        """A special token's id from the config, or else from the tokenizer, or else -1."""
        candidates = model.raw.get(key), tokenizer and getattr(tokenizer.hf, key, None)
        return next((token for token in candidates if type(token) is int and 0 <= token < model.vocab_size), -1)

    return pb.GetModelInfoResponse(
        model_path=name,
        served_model_name=served_model_name or name,
        tokenizer_path=str(tokenizer.folder) if tokenizer else "",
        is_generation=True,
        max_context_length=engine.capacity.max_model_len,
        max_req_input_len=engine.capacity.max_model_len - 1,
        vocab_size=model.vocab_size,
        model_type=str(model.raw.get("model_type", "")),
        architectures=[model.architecture],
        eos_token_ids=model.eos_token_ids,
        pad_token_id=special("pad_token_id"),
        bos_token_id=special("bos_token_id"),
        default_sampling_params_json=json.dumps(dict(model.default_sampling)),
    )


def server_info(engine: EngineClient, uptime: float, last_request: float) -> Any:
    stats = engine.stats()
    return pb.GetServerInfoResponse(
        server_type="enfilade-grpc",
        active_requests=stats.running + stats.waiting,
        uptime_seconds=uptime,
        last_receive_timestamp=last_request,
        data_parallel_size=engine.config.options.data_parallel_size,
        max_num_seqs=engine.capacity.max_num_seqs,
        block_size=engine.capacity.page_size,
        model_dtype=f"torch.{engine.config.dtype}",
        kv_cache_dtype=engine.config.options.kv_cache_dtype,
        constrained_decoding_start="first_token",
    )


class LoadMeter:
    """Answers `GetLoads`. Its throughput is the mean since an earlier reading that is at least a second old."""

    def __init__(self, engine: EngineClient) -> None:
        self._engine = engine
        self._version = version("enfilade")
        self._since = time.monotonic()
        self._tokens = [replica.stats.generated_tokens for replica in engine.replica_status()]
        self._throughputs = [0.0] * len(self._tokens)

    def read(self, only: int | None) -> Any:
        """The load of each replica, or of `only` one."""
        replicas = self._engine.replica_status()
        now = time.monotonic()
        if (seconds := now - self._since) >= 1:
            tokens = [replica.stats.generated_tokens for replica in replicas]
            self._throughputs = [(new - old) / seconds for new, old in zip(tokens, self._tokens, strict=True)]
            self._since, self._tokens = now, tokens
        loads = [self._load(replica) for replica in replicas if only in (None, replica.number)]
        timestamp = datetime.now(UTC).isoformat()
        return pb.GetLoadsResponse(timestamp=timestamp, version=self._version, dp_rank_count=len(loads), loads=loads)

    def _load(self, replica: ReplicaStatus) -> Any:
        stats, capacity = replica.stats, self._engine.capacity
        usage = cache_usage(stats, capacity)
        return pb.SchedulerLoad(
            dp_rank=replica.number,
            num_running_reqs=stats.running,
            num_waiting_reqs=stats.waiting,
            num_total_reqs=stats.running + stats.waiting,
            num_used_tokens=capacity.tokens_in(stats.used_pages),
            max_total_num_tokens=capacity.tokens_in(capacity.num_pages),
            token_usage=usage,
            utilization=usage,
            gen_throughput=self._throughputs[replica.number],
            cache_hit_rate=stats.prefix_cache_hits / max(stats.prefix_cache_queries, 1),
            max_running_requests=capacity.max_num_seqs,
        )


def tokenizer_chunks(tokenizer_folder: Path, model_folder: Path) -> list[Any]:
    """The tokenizer's files as one zip, in pieces. The same files give the same digest, on any server."""
    paths = [tokenizer_folder / name for name in _TOKENIZER_FILES] + [model_folder / name for name in _MODEL_FILES]
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for path in filter(Path.is_file, paths):
            archive.writestr(zipfile.ZipInfo(path.name), path.read_bytes(), zipfile.ZIP_DEFLATED)
    data = buffer.getvalue()
    starts = range(0, len(data), _PIECE_BYTES)
    chunks = [common_pb2.GetTokenizerChunk(data=data[start : start + _PIECE_BYTES]) for start in starts]
    chunks[-1].sha256 = hashlib.sha256(data).hexdigest()
    return chunks
