"""The server's other methods, and its life from binding a port to shutting down."""

import hashlib
import io
import json
import random
import shutil
import zipfile
from contextlib import closing

import pytest
from google.protobuf.descriptor_pool import DescriptorPool
from grpc import StatusCode
from grpc_health.v1 import health_pb2
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import ProtoReflectionDescriptorDatabase
from smg_grpc_proto import vllm_engine_pb2 as pb
from smg_grpc_proto.generated import common_pb2
from transformers import AutoTokenizer

from enfilade import ConfigError
from enfilade.launch.server.grpc.server import GrpcServer
from tests import oracle
from tests.checkpoints import BOS, EOS, VOCAB_SIZE, write_tiny
from tests.launch.clients import NOT_SERVING, SERVING, Client, make_engine, refusal, serving
from tests.waiting import eventually

SERVICE = "vllm.grpc.engine.VllmEngine"


@pytest.fixture(scope="module")
def folder(roomy_qwen3, tmp_path_factory):
    folder = shutil.copytree(roomy_qwen3, tmp_path_factory.mktemp("served") / "model")
    padding = random.Random(0).randbytes(100_000).hex()  # So that the zip takes several pieces.
    (folder / "generation_config.json").write_text(json.dumps({"temperature": 0.6, "top_k": 20, "note": padding}))
    (folder / "private.json").write_text("{}")
    return folder


@pytest.fixture(scope="module")
def client(folder):
    with serving(folder, "tiny", max_num_seqs=2, num_gpu_blocks_override=4096) as client:
        yield client


def test_model_info(client, folder):
    assert client.stub.GetModelInfo(pb.GetModelInfoRequest()) == pb.GetModelInfoResponse(
        model_path=str(folder),
        tokenizer_path=str(folder.resolve()),
        served_model_name="tiny",
        is_generation=True,
        max_context_length=2**16,
        max_req_input_len=2**16 - 1,
        vocab_size=VOCAB_SIZE,
        model_type="qwen3",
        architectures=["Qwen3ForCausalLM"],
        eos_token_ids=[EOS],
        bos_token_id=BOS,
        pad_token_id=-1,
        default_sampling_params_json='{"temperature": 0.6, "top_k": 20}',
    )


def test_server_info_and_loads_follow_the_requests(client):
    call = client.endless(n=3)
    load = eventually(lambda: (load := client.load()).gen_throughput > 0 and load.num_running_reqs == 2 and load)
    assert (load.num_waiting_reqs, load.num_total_reqs, load.max_running_requests) == (1, 3, 2)
    assert load.max_total_num_tokens == 2**16 and 0 < load.token_usage == load.num_used_tokens / 2**16
    info = client.stub.GetServerInfo(pb.GetServerInfoRequest())
    assert (info.active_requests, info.max_num_seqs, info.block_size, info.data_parallel_size) == (3, 2, 16, 1)
    assert info.model_dtype == "torch.float32" and info.uptime_seconds > 0 and info.last_receive_timestamp > 0
    assert info.constrained_decoding_start == "first_token"
    call.cancel()
    eventually(lambda: client.load().num_total_reqs == client.load().num_used_tokens == 0)
    assert refusal(lambda: client.stub.GetLoads(pb.GetLoadsRequest(dp_rank=1)))[0] == StatusCode.INVALID_ARGUMENT


def test_flush_cache_waits_for_requests_in_flight(client):
    def cached():
        return client.complete(oracle.random_ids(9, 40), max_tokens=1).cached_tokens

    assert [cached(), cached()] == [0, 32] and client.load().cache_hit_rate > 0
    call = client.endless()
    assert not client.stub.FlushCache(common_pb2.FlushCacheRequest()).success
    patient = client.stub.FlushCache.future(common_pb2.FlushCacheRequest(timeout_s=120))
    assert cached() == 32 and not patient.done()
    call.cancel()
    assert patient.result().success and cached() == 0


def test_the_tokenizer_that_is_sent_loads(client, folder, tmp_path):
    *pieces, last = client.stub.GetTokenizer(common_pb2.GetTokenizerRequest())
    data = b"".join(piece.data for piece in [*pieces, last])
    assert {(len(piece.data), piece.sha256) for piece in pieces} == {(2**16, "")}
    assert last.sha256 == hashlib.sha256(data).hexdigest()
    zipfile.ZipFile(io.BytesIO(data)).extractall(tmp_path)
    left_out = {path.name for path in folder.iterdir()} - {path.name for path in tmp_path.iterdir()}
    assert left_out == {"model.safetensors", "private.json"}
    sent, original = (AutoTokenizer.from_pretrained(path) for path in (tmp_path, folder))
    chat = [{"role": "user", "content": "héllo"}]
    assert sent.apply_chat_template(chat) == original.apply_chat_template(chat)


def test_a_model_with_no_tokenizer_serves_ids(tmp_path):
    with serving(write_tiny(tmp_path, tokenizer=False)) as client:
        assert client.complete([1, 2], temperature=0, max_tokens=4).output_ids == oracle.greedy(tmp_path, [1, 2], 4)
        assert client.complete([1] * 500, ignore_eos=True).completion_tokens == 12
        assert refusal(lambda: client.complete("text"))[0] == StatusCode.INVALID_ARGUMENT
        code, _ = refusal(lambda: list(client.stub.GetTokenizer(common_pb2.GetTokenizerRequest())))
        assert code == StatusCode.FAILED_PRECONDITION


def test_other_methods_are_unimplemented_and_log_nothing(client, caplog):
    for action in (
        lambda: client.stub.Embed(pb.EmbedRequest()),
        lambda: client.stub.StartProfile(common_pb2.StartProfileRequest()),
        lambda: client.stub.StopProfile(common_pb2.StopProfileRequest()),
        lambda: list(client.stub.SubscribeKvEvents(common_pb2.SubscribeKvEventsRequest())),
    ):
        assert refusal(action)[0] == StatusCode.UNIMPLEMENTED
    assert not caplog.records


def test_reflection_describes_the_service(client):
    database = ProtoReflectionDescriptorDatabase(client.channel)
    assert {SERVICE, "grpc.health.v1.Health"} <= set(database.get_services())
    assert "Generate" in DescriptorPool(database).FindServiceByName(SERVICE).methods_by_name


def test_health_knows_its_services(client):
    assert client.status() == client.status(SERVICE) == SERVING
    assert refusal(lambda: client.status("other"))[0] == StatusCode.NOT_FOUND
    watch = client.health.Watch(health_pb2.HealthCheckRequest(service="other"))
    assert next(watch).status == health_pb2.HealthCheckResponse.SERVICE_UNKNOWN


def test_unavailable_while_loading_and_after_shutdown(roomy_qwen3):
    with GrpcServer() as server, closing(Client(server.address)) as client:
        watch = client.health.Watch(health_pb2.HealthCheckRequest(service=SERVICE), timeout=120)
        assert next(watch).status == client.status() == NOT_SERVING
        health = client.stub.HealthCheck(pb.HealthCheckRequest())
        assert not health.healthy and "loading" in health.message
        for action in (
            lambda: client.complete([1]),
            client.load,
            lambda: client.stub.GetModelInfo(pb.GetModelInfoRequest()),
            lambda: client.stub.GetServerInfo(pb.GetServerInfoRequest()),
            lambda: client.stub.FlushCache(common_pb2.FlushCacheRequest()),
            lambda: list(client.stub.GetTokenizer(common_pb2.GetTokenizerRequest())),
        ):
            assert refusal(action) == (StatusCode.UNAVAILABLE, "the model is loading")

        with closing(make_engine(roomy_qwen3, max_num_seqs=1)) as engine:
            server.attach(engine)
            assert next(watch).status == SERVING and client.stub.HealthCheck(pb.HealthCheckRequest()).healthy
            call = client.endless()
        assert refusal(lambda: list(call)) == (StatusCode.UNAVAILABLE, "the engine is shut down")
        assert next(watch).status == NOT_SERVING


def test_a_port_is_never_shared_and_is_free_after_close():
    with GrpcServer("localhost") as first:
        host, port = first.address.split(":")
        assert host == "127.0.0.1"
        with pytest.raises(ConfigError, match=f"port {port}: Address already in use"):
            GrpcServer(host, int(port))
    with GrpcServer(host, int(port)) as second:
        assert second.address == first.address
