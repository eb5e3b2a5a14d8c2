"""API keys and TLS."""

import json
import logging
import re
import signal
from contextlib import closing

import pytest
from grpc import StatusCode
from grpc_health.v1 import health_pb2
from smg_grpc_proto import vllm_engine_pb2 as pb

from enfilade import AccessDenied, Client, RankFailure, Unavailable
from enfilade.launch.access import Access
from enfilade.launch.remote import protocol
from enfilade.launch.server.grpc import health
from tests.launch import clients
from tests.launch.children import Child
from tests.launch.clients import SERVING, attached, refusal
from tests.launch.scraping import fetch, scrape, trusting

KEY = "k3y-of-the-test"


def test_every_call_but_health_needs_the_key(engine, caplog, monkeypatch):
    services = pb.DESCRIPTOR.services_by_name["VllmEngine"], protocol.SERVICE
    paths = {f"/{service.full_name}/{method.name}" for service in services for method in service.methods}
    paths.remove("/vllm.grpc.engine.VllmEngine/HealthCheck")
    paths.add("/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo")
    wrong = [None, "", "Bearer", KEY, f"Basic {KEY}", f"Bearer {KEY}x", f"Bearer {KEY[:-1]}", f"Bearer {KEY.upper()}"]
    caplog.set_level(logging.DEBUG, "enfilade")
    with attached(engine, access=Access([KEY, "other"])) as server, closing(clients.Client(server.address)) as client:

        def call(path, header):
            metadata = [] if header is None else [("authorization", header)]
            return list(client.channel.unary_stream(path)(b"", metadata=metadata, timeout=60))

        for path in paths:
            for header in wrong:
                code, details = refusal(lambda path=path, header=header: call(path, header))
                assert code == StatusCode.UNAUTHENTICATED and "API key" in details and KEY[:-1] not in details
        for header in (f"Bearer {KEY}", "bearer other"):
            assert call("/vllm.grpc.engine.VllmEngine/GetLoads", header) and call(
                "/enfilade.v1.Enfilade/Status", header
            )
        assert client.status() == next(client.health.Watch(health_pb2.HealthCheckRequest())).status == SERVING

        monkeypatch.setattr(type(engine), "trouble", RankFailure(1, "raised: /a/private/path"))
        assert client.stub.HealthCheck(pb.HealthCheckRequest()).message == "rank 1 failed"
        trusted = client.stub.HealthCheck(pb.HealthCheckRequest(), metadata=[("authorization", f"Bearer {KEY}")])
        assert not trusted.healthy and "private" in trusted.message
    assert KEY[:-1] not in caplog.text


def test_watches_of_health_are_bounded(engine, monkeypatch):
    monkeypatch.setattr(health, "MAX_WATCHES", 1)
    with attached(engine) as server, closing(clients.Client(server.address)) as client:
        first = client.health.Watch(health_pb2.HealthCheckRequest())
        assert next(first).status == client.status() == SERVING
        code, _ = refusal(lambda: next(client.health.Watch(health_pb2.HealthCheckRequest())))
        assert code == StatusCode.RESOURCE_EXHAUSTED


def test_the_commands_take_the_key_from_a_flag_or_the_environment(engine, launch, monkeypatch):
    with attached(engine, access=Access([KEY])) as server:
        status = "status", "--address", server.address
        assert launch(*status) == (1, "", f"error: {server.address} wants an API key: set ENFILADE_API_KEY\n")
        assert launch(*status, "--api-key", "wrong") == (1, "", f"error: {server.address} refused the API key\n")
        assert launch(*status, "--api-key", KEY)[0] == 0
        monkeypatch.setenv("VLLM_API_KEY", KEY + "\n")
        assert launch(*status)[0] == 0
        monkeypatch.setenv("ENFILADE_API_KEY", "wrong")
        with Client(server.address) as client, pytest.raises(AccessDenied):
            client.generate("a")


@pytest.mark.parametrize("mutual", [False, True])
def test_tls(engine, pki, mutual):
    def identity(name):
        return {"ssl_certfile": pki / f"{name}.pem", "ssl_keyfile": pki / f"{name}.key"}

    trust = {"ssl_ca_certs": pki / "ca.pem"}
    access = Access(
        certfile=pki / "server.pem", keyfile=pki / "server.key", ca_certs=pki / "ca.pem" if mutual else None
    )
    refused = [{}, {"tls": True}, {"ssl_ca_certs": pki / "stranger.pem"} | identity("client")]
    refused += [trust, trust | identity("stranger")] if mutual else []
    with attached(engine, access=access) as server:
        with Client(server.address, **trust | (identity("client") if mutual else {})) as client:
            assert len(client.generate("a", max_tokens=3, ignore_eos=True).token_ids) == 3
        for settings in refused:
            with Client(server.address, **settings) as client, pytest.raises(Unavailable):
                client.status()


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--ssl-keyfile server.key", "--ssl-keyfile needs --ssl-certfile"),
        ("--ssl-certfile absent.pem", "cannot read --ssl-certfile absent.pem: No such file"),
        ("--ssl-certfile=", "cannot read --ssl-certfile"),
        ("--ssl-certfile .", "is not a regular file"),
        ("--ssl-certfile server.pem", "holds no PEM private key"),
        ("--ssl-certfile server.key --ssl-keyfile server.pem", "holds no PEM certificate"),
        ("--ssl-certfile server.pem --ssl-keyfile client.key", "is not for the certificate"),
        ("--ssl-certfile server.pem --ssl-keyfile locked.key", "is encrypted"),
        ("--ssl-certfile server.pem --ssl-keyfile server.key --ssl-ca-certs ca.key", "holds no PEM certificate"),
        ("--ssl-certfile server.pem --ssl-keyfile server.key --ssl-cert-reqs 2", "needs --ssl-ca-certs"),
        ("--ssl-cert-reqs 1", "must be 0"),
        ("--ssl-ca-certs ca.pem", "needs --ssl-certfile"),
        ("--api-key sécret", "printable ASCII"),
    ],
)
def test_bad_settings_are_found_before_the_model(launch, pki, monkeypatch, flags, cause):
    monkeypatch.chdir(pki)
    code, _, err = launch("serve", "./absent", "--grpc-port", 0, *flags.split())
    assert code == 2 and err.count("\n") == 1 and cause in err and "sécret" not in err


def test_what_is_missing_beyond_loopback_is_warned_of(pki, caplog):
    def warning(ip, *keys, **files):
        caplog.clear()
        Access(keys, **files).warn_if_exposed(ip)
        return caplog.text

    tls = {"certfile": pki / "server.pem", "keyfile": pki / "server.key"}
    assert "no TLS and no authentication" in warning("0.0.0.0") and "no authentication" in warning("::", **tls)
    assert "unencrypted" in warning("0.0.0.0", KEY)
    assert not warning("127.0.0.1") + warning("::1") + warning("0.0.0.0", KEY, **tls)
    assert not warning("0.0.0.0", ca_certs=pki / "ca.pem", **tls)


@pytest.mark.full
def test_the_command_with_a_key_tls_and_metrics(roomy_qwen3, pki, launch, tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", KEY)
    flags = "--grpc-port", 0, "--metrics-port", 0, "--pp", 2, "--max-num-seqs", 2, "--log-level", "debug"
    flags += "--ssl-certfile", pki / "server.pem", "--ssl-keyfile", pki / "server.key"
    with closing(Child(tmp_path, "serve", roomy_qwen3, *flags)) as child:
        address = child.until(lambda: re.search(r"Serving .* on (\S+)\n", child.log))[1]
        metrics, trust = re.search(r"https://(\S+)/metrics", child.log)[1], ("--ssl-ca-certs", pki / "ca.pem")
        with Client(address, ssl_ca_certs=pki / "ca.pem") as client:
            client.chat([{"role": "user", "content": "a"}], max_tokens=100, ignore_eos=True)
        assert launch("status", "--address", address, *trust, "--api-key", "wrong")[0] == 1
        ranks = json.loads(launch("status", "--address", address, *trust, "--json")[1])["ranks"]
        assert [(rank["rank"], rank["stage"]) for rank in ranks] == [(0, 0), (1, 1)]
        assert fetch(metrics, context=trusting(pki))[0] == 401
        assert scrape(metrics, key=KEY, context=trusting(pki))["vllm:time_to_first_token_seconds_count"] == 1
        child.until(lambda: scrape(metrics, key=KEY, context=trusting(pki))["enfilade:stage_step_seconds_sum/1/1"])
        child.stop(signal.SIGTERM)
        assert KEY not in child.log
