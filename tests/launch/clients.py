"""A server in this process, and a client made from the published stubs alone."""

from contextlib import closing, contextmanager

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from smg_grpc_proto import vllm_engine_pb2 as pb
from smg_grpc_proto import vllm_engine_pb2_grpc

from enfilade.launch.server.grpc.server import GrpcServer
from enfilade.runtime.config.options import EngineOptions
from enfilade.runtime.driver.engine import Engine

NGRAM = {"method": "ngram", "num_speculative_tokens": 4}
SERVING, NOT_SERVING = health_pb2.HealthCheckResponse.SERVING, health_pb2.HealthCheckResponse.NOT_SERVING


class Client:
    def __init__(self, address, options=()):
        self.address = address
        self.channel = grpc.insecure_channel(address, options=[("grpc.enable_http_proxy", 0), *options])
        self.stub = vllm_engine_pb2_grpc.VllmEngineStub(self.channel)
        self.health = health_pb2_grpc.HealthStub(self.channel)

    def start(self, prompt, *, stream=True, request_id="", timeout=None, **sampling):
        given = {"text": prompt} if isinstance(prompt, str) else {"tokenized": {"input_ids": prompt}}
        request = pb.GenerateRequest(request_id=request_id, sampling_params=sampling, stream=stream, **given)
        return self.stub.Generate(request, timeout=timeout)

    def endless(self, **settings):
        """A call that has begun to answer, and will go on until it is stopped."""
        call = self.start([1, 2, 3], ignore_eos=True, **settings)
        assert next(call).chunk.token_ids
        return call

    def complete(self, prompt, **sampling):
        (response,) = self.start(prompt, stream=False, **sampling)
        return response.complete

    def load(self):
        (load,) = self.stub.GetLoads(pb.GetLoadsRequest()).loads
        return load

    def status(self, service=""):
        return self.health.Check(health_pb2.HealthCheckRequest(service=service)).status

    def close(self):
        self.channel.close()


def make_engine(model, **options):
    options = {"device": "cpu", "dtype": "float32", "show_progress": False} | options
    return Engine(EngineOptions.from_keywords(model, **options))


@contextmanager
def serving(model, served_model_name=None, **options):
    """A client of a new engine, which is its `engine`."""
    with GrpcServer() as server, closing(make_engine(model, **options)) as engine:
        server.attach(engine, served_model_name)
        with closing(Client(server.address)) as client:
            client.engine = engine
            yield client


@contextmanager
def attached(engine, **settings):
    """A new server of an engine that is already running."""
    with GrpcServer(**settings) as server:
        server.attach(engine, "tiny")
        yield server


def split(call):
    """A call's chunks, and its completes in the order of their index."""
    responses = list(call)
    completes = [response.complete for response in responses if response.HasField("complete")]
    chunks = [response.chunk for response in responses if response.HasField("chunk")]
    return chunks, sorted(completes, key=lambda complete: complete.index)


def refusal(action):
    """The status code and details with which a call fails."""
    with pytest.raises(grpc.RpcError) as caught:
        action()
    return caught.value.code(), caught.value.details()
