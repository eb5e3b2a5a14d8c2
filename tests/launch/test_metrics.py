"""Prometheus metrics: vLLM's names, values that follow the requests, and who may read them."""

import socket
from collections import Counter
from contextlib import closing

import pytest

from enfilade import Output, RankFailure
from enfilade.launch.access import Access
from enfilade.launch.server.frontend import Frontend
from enfilade.launch.server.metrics.collector import Metrics
from enfilade.launch.server.metrics.recorder import Recorder
from enfilade.launch.server.metrics.server import MetricsServer
from enfilade.runtime.driver.watching import Times
from tests.launch.scraping import families, fetch, scrape, trusting
from tests.waiting import eventually

VLLM = {
    "gauge": "num_requests_running num_requests_waiting kv_cache_usage_perc cache_config_info",
    "counter": """prompt_tokens_total generation_tokens_total request_success_total num_preemptions_total
        prefix_cache_queries_total prefix_cache_hits_total spec_decode_num_drafts_total
        spec_decode_num_draft_tokens_total spec_decode_num_accepted_tokens_total
        spec_decode_num_accepted_tokens_per_pos_total prompt_tokens_cached_total""",
    "histogram": """time_to_first_token_seconds inter_token_latency_seconds request_time_per_output_token_seconds
        e2e_request_latency_seconds request_queue_time_seconds request_prefill_time_seconds request_decode_time_seconds
        request_prompt_tokens request_generation_tokens iteration_tokens_total request_inference_time_seconds
        request_params_n request_params_max_tokens request_max_num_generation_tokens
        request_prefill_kv_computed_tokens""",
}


def test_the_names_types_and_labels_are_vllms(metered):
    samples = [(family.type, sample) for family in families(metered[1]) for sample in family.samples]
    found = {(kind, sample.name) for kind, sample in samples if sample.name.startswith("vllm:")}
    endings = {"gauge": [""], "counter": [""], "histogram": ["_bucket", "_count", "_sum"]}
    assert found == {
        (kind, f"vllm:{name}{end}") for kind in VLLM for name in VLLM[kind].split() for end in endings[kind]
    }
    assert {(sample.labels["model_name"], sample.labels["engine"]) for _, sample in samples} == {("tiny", "0")}
    labels = {sample.name: sample.labels for _, sample in samples}
    assert labels["vllm:cache_config_info"]["block_size"] == "16"
    assert "finished_reason" in labels["vllm:request_success_total"]
    assert labels["vllm:spec_decode_num_accepted_tokens_per_pos_total"]["position"] == "3"


def test_the_values_follow_the_requests(metered, engine):
    client, address = metered
    (letter,), before = engine.tokenizer.encode("a"), scrape(address)
    pieces = list(client.stream("a" * 40, max_tokens=20, logit_bias={letter: 100}))
    stopped = client.generate("a" * 40, logit_bias={letter: 100}, stop_token_ids=[letter])
    added = Counter(scrape(address))
    added.subtract(before)
    expected = {
        "prompt_tokens_total": 80,
        "generation_tokens_total": 21,
        "request_success_total/length": 1,
        "request_success_total/stop": 1,
        "prefix_cache_hits_total": pieces[0].cached_tokens + stopped.cached_tokens,
        "spec_decode_num_drafts_total": sum(piece.draft_tokens > 0 for piece in pieces),
        "spec_decode_num_draft_tokens_total": sum(piece.draft_tokens for piece in pieces),
        "spec_decode_num_accepted_tokens_total": sum(piece.accepted_tokens for piece in pieces),
        "spec_decode_num_accepted_tokens_per_pos_total/1": sum(piece.accepted_tokens > 1 for piece in pieces),
        "time_to_first_token_seconds_count": 2,
        "inter_token_latency_seconds_count": len(pieces) - 1,
        "request_generation_tokens_sum": 21,
        "request_generation_tokens_bucket/10.0": 1,
        "request_generation_tokens_bucket/20.0": 2,
        "request_prompt_tokens_bucket/+Inf": 2,
    }
    assert {name: added[f"vllm:{name}"] for name in expected} == expected
    parts = sum(added[f"vllm:request_{part}_time_seconds_sum"] for part in ("queue", "prefill", "decode"))
    assert 0 < parts == pytest.approx(added["vllm:e2e_request_latency_seconds_sum"])
    assert added["vllm:iteration_tokens_total_count"] >= len(pieces)

    gauges = "vllm:num_requests_running", "vllm:num_requests_waiting", "enfilade:open_calls", "vllm:kv_cache_usage_perc"
    with closing(client.stream("a", n=5, ignore_eos=True)) as endless:
        next(endless)
        *counts, usage = map(scrape(address).get, gauges)
        assert counts == [4, 1, 1] and 0 < usage < 1
    eventually(lambda: scrape(address)["vllm:request_success_total/abort"] == 5)
    assert not any(map(scrape(address).get, (*gauges, "enfilade:unread_bytes")))


def test_a_requests_n_and_longest_answer_count_once_and_its_cached_tokens_for_each_answer(metered):
    client, address = metered
    client.generate("metrics " * 8, max_tokens=1)
    before = scrape(address)
    answers = client.generate("metrics " * 8, n=3, max_tokens=5, ignore_eos=True).outputs
    added = Counter(scrape(address))
    added.subtract(before)
    cached = sum(answer.cached_tokens for answer in answers)
    expected = {
        "request_params_n_count": 1,
        "request_params_n_sum": 3,
        "request_max_num_generation_tokens_count": 1,
        "request_max_num_generation_tokens_sum": 5,
        "request_params_max_tokens_sum": 15,
        "prompt_tokens_cached_total": cached,
        "request_prefill_kv_computed_tokens_sum": 3 * answers[0].prompt_tokens - cached,
    }
    assert cached and {name: added[f"vllm:{name}"] for name in expected} == expected


def test_an_answer_that_is_cut_short_counts_only_what_happened():
    recorder = Recorder()
    recorder.on_piece(Output("queued", 0, 9, finish_reason="abort"), Times(0, None, None, None, 5, 0))
    recorder.on_piece(Output("running", 0, 9, finish_reason="abort"), Times(0, 1, 3, 7, 20, 3))
    totals = {name: histogram.total for name, histogram in recorder.of(0).histograms.items() if "_time_" in name}
    assert totals == {
        "request_queue_time_seconds": 1,
        "request_prefill_time_seconds": 2,
        "request_decode_time_seconds": 4,
        "request_inference_time_seconds": 6,
        "request_time_per_output_token_seconds": 2,
    }


def test_health_ranks_and_restarts(metered, engine, monkeypatch):
    names = "enfilade:healthy", "enfilade:rank_healthy/0/0", "enfilade:restarts_total"
    assert list(map(scrape(metered[1]).get, names)) == [1, 1, 0]
    (rank,) = engine.rank_status()
    monkeypatch.setattr(engine, "rank_status", lambda: [rank._replace(healthy=False, timed_steps=4, step_seconds=0.5)])
    monkeypatch.setattr(type(engine), "trouble", RankFailure(0, "died"))
    monkeypatch.setattr(type(engine), "restarts", 2)
    names += "enfilade:stage_step_seconds_count/0/0", "enfilade:stage_step_seconds_sum/0/0"
    assert list(map(scrape(metered[1]).get, names)) == [0, 0, 2, 4, 0.5]


def test_the_key_and_tls_cover_the_port_and_a_silent_client_holds_up_nobody(pki):
    access = Access(["key"], certfile=pki / "server.pem", keyfile=pki / "server.key", ca_certs=pki / "ca.pem")
    known = trusting(pki)
    known.load_cert_chain(pki / "client.pem", pki / "client.key")
    with MetricsServer(Metrics(Frontend()).registry, access=access) as server:
        host, port = server.address.split(":")
        with socket.create_connection((host, int(port))):
            assert scrape(server.address, key="key", context=known)["enfilade:healthy"] == 0
        assert fetch(server.address, context=known)[0] == fetch(server.address, key="kéy", context=known)[0] == 401
        assert fetch(server.address, "/other", key="key", context=known)[0] == 404
        for context in (None, trusting(pki)):
            with pytest.raises(OSError):
                fetch(server.address, key="key", context=context)


def test_a_metrics_port_in_use_is_found_before_the_model(launch):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        code, _, err = launch("serve", "./absent", "--grpc-port", 0, "--metrics-port", port)
    assert code == 2 and err.endswith(f"port {port}: Address already in use\n")
