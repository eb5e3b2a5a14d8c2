"""`Generate` and `Abort`: what the fields mean, and the status of each refusal."""

import pytest
from grpc import StatusCode
from smg_grpc_proto import vllm_engine_pb2 as pb
from transformers import AutoTokenizer

from enfilade import SamplingParams
from enfilade.launch.server.grpc.generation import to_request
from enfilade.launch.server.grpc.server import MAX_REQUEST_BYTES
from tests import oracle
from tests.checkpoints import EOS, VOCAB_SIZE
from tests.launch.clients import NGRAM, refusal, serving, split
from tests.waiting import eventually

PROMPT = oracle.random_ids(5, 40)


@pytest.fixture(scope="module")
def shared_client(roomy_qwen3):
    with serving(roomy_qwen3, speculative_config=NGRAM, max_num_seqs=2, max_queued_requests=1) as client:
        yield client


@pytest.fixture
def client(shared_client):
    yield shared_client
    eventually(lambda: shared_client.load().num_total_reqs == shared_client.load().num_used_tokens == 0)


def test_chunks_are_deltas_and_the_complete_holds_totals(client, roomy_qwen3):
    expected = oracle.greedy(roomy_qwen3, PROMPT, 20)
    client.complete(PROMPT, max_tokens=1)
    chunks, (complete,) = split(client.start(PROMPT, temperature=0, max_tokens=20))
    assert [token for chunk in chunks for token in chunk.token_ids] == list(complete.output_ids) == expected
    assert all(chunk.completion_tokens == len(chunk.token_ids) for chunk in chunks)
    assert {(each.prompt_tokens, each.cached_tokens) for each in [*chunks, complete]} == {(40, 32)}
    assert (complete.finish_reason, complete.completion_tokens) == ("length", 20)
    assert not complete.WhichOneof("matched_stop")
    assert not complete.HasField("output_logprobs") and not complete.HasField("input_logprobs")
    assert client.complete(PROMPT, temperature=0, max_tokens=20) == complete


def test_a_text_prompt(client, roomy_qwen3):
    ids = AutoTokenizer.from_pretrained(roomy_qwen3).encode("naïve 模型")
    assert client.complete("naïve 模型", temperature=0, max_tokens=6).output_ids == oracle.greedy(roomy_qwen3, ids, 6)


def test_each_of_n_choices_has_its_own_stream(client):
    chunks, completes = split(client.start(PROMPT, n=3, seed=7, max_tokens=8))
    assert [complete.index for complete in completes] == [0, 1, 2]
    for index, complete in enumerate(completes):
        assert [token for chunk in chunks if chunk.index == index for token in chunk.token_ids] == complete.output_ids
        assert client.complete(PROMPT, seed=7 + index, max_tokens=8).output_ids == complete.output_ids
    assert len({tuple(complete.output_ids) for complete in completes}) == 3


@pytest.mark.parametrize("top", [0, 3])
def test_logprobs_are_transformers(client, roomy_qwen3, top):
    chunks, (complete,) = split(client.start(PROMPT, seed=1, max_tokens=6, logprobs=top, prompt_logprobs=top))
    given, made, ids = complete.input_logprobs, complete.output_logprobs, PROMPT + list(complete.output_ids)
    table = oracle.logprobs(roomy_qwen3, ids)[:-1]
    assert [*given.token_ids, *made.token_ids] == ids
    assert not given.token_logprobs[0].HasField("value") and not given.top_logprobs[0].values
    values = [entry.value for entry in given.token_logprobs[1:]] + list(made.token_logprobs)
    assert values == pytest.approx([line[token].item() for line, token in zip(table, ids[1:], strict=True)], abs=1e-3)
    for line, entry in zip(table, [*given.top_logprobs[1:], *made.top_logprobs], strict=True):
        assert entry.token_ids == line.topk(top).indices.tolist()
        assert list(entry.values) == pytest.approx(line.topk(top).values.tolist(), abs=1e-3)
    assert [value for chunk in chunks for value in chunk.output_logprobs.token_logprobs] == made.token_logprobs
    assert chunks[0].input_logprobs == given and not any(chunk.HasField("input_logprobs") for chunk in chunks[1:])


def test_the_matched_stop_is_reported(client, roomy_qwen3):
    (letter,) = AutoTokenizer.from_pretrained(roomy_qwen3).encode("a")
    complete = client.complete(PROMPT, logit_bias={letter: 100}, stop=["aaa"], max_tokens=9)
    assert (complete.finish_reason, complete.matched_stop_str, complete.output_ids) == ("stop", "aaa", [letter] * 3)
    for token, sampling in ((0, {"stop_token_ids": [0]}), (EOS, {})):
        complete = client.complete(PROMPT, logit_bias={token: 100}, max_tokens=9, **sampling)
        assert (complete.finish_reason, complete.output_ids) == ("stop", [token])
        assert complete.HasField("matched_token_id") and complete.matched_token_id == token


def test_zero_means_unset_only_in_fields_that_cannot_be_absent():
    def params(**sampling):
        return to_request(pb.GenerateRequest(text="a", sampling_params=sampling), 512).params

    bare = {"max_tokens": None, "detokenize": False, "skip_special_tokens": False}
    assert params() == params(top_p=0, top_k=0, n=0, repetition_penalty=0) == SamplingParams(**bare)
    zeros = {"temperature": 0, "seed": 0, "logprobs": 0, "prompt_logprobs": 0}
    assert params(**zeros) == SamplingParams(**bare | zeros)
    rest = {"top_p": 0.5, "top_k": 4, "min_p": 0.25, "repetition_penalty": 1.5, "n": 2, "min_tokens": 3}
    rest |= {"frequency_penalty": -1, "presence_penalty": 2, "max_tokens": 5, "truncate_prompt_tokens": -1}
    rest |= {"ignore_eos": True, "skip_special_tokens": True, "include_stop_str_in_output": True}
    assert params(**rest) == SamplingParams(**bare | rest)


def test_fields_that_ask_for_nothing_are_accepted(client):
    sampling = {"max_tokens": 1, "json_object": False, "spaces_between_special_tokens": True, "top_k": 2**32 - 1}
    request = pb.GenerateRequest(text="a", sampling_params=sampling, data_parallel_rank=0, mm_inputs={})
    (response,) = client.stub.Generate(request)
    assert response.complete.completion_tokens == 1


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"text": None}, "no prompt"),
        ({"text": ""}, "empty"),
        ({"text": None, "tokenized": {"input_ids": [VOCAB_SIZE]}}, str(VOCAB_SIZE)),
        ({"text": None, "tokenized": {"input_ids": [1] * 2**16}}, "65536 tokens"),
        ({"request_id": "x" * 2000}, "request_id"),
        ({"sampling_params": {"temperature": float("nan")}}, "temperature"),
        ({"sampling_params": {"max_tokens": 0}}, "max_tokens"),
        ({"sampling_params": {"logprobs": -1}}, "max_logprobs"),
        ({"sampling_params": {"json_schema": "{"}}, "schema is not JSON"),
        ({"sampling_params": {"regex": ""}}, "regex"),
        ({"sampling_params": {"grammar": "root ::= x"}}, "grammar"),
        ({"sampling_params": {"structural_tag": "{}"}}, "structural_tag"),
        ({"sampling_params": {"choice": {"choices": []}}}, "choice"),
        ({"mm_inputs": {"mm_hashes": ["0"]}}, "mm_inputs"),
        ({"extra_mm_inputs": [{}]}, "extra_mm_inputs"),
        ({"media_refs": {"items": [{"url": "data:,"}]}}, "media_refs"),
        ({"kv_transfer_params": {"remote_port": 1}}, "kv_transfer_params"),
        ({"kv_transfer_params_json": "{}"}, "kv_transfer_params_json"),
        ({"data_parallel_rank": 1}, "data_parallel_rank"),
    ],
)
def test_a_bad_or_unsupported_request_is_refused_by_name(client, fields, named):
    request = pb.GenerateRequest(**{"text": "a", "sampling_params": {"max_tokens": 1}} | fields)
    code, details = refusal(lambda: list(client.stub.Generate(request)))
    assert code == StatusCode.INVALID_ARGUMENT and named in details


def test_the_message_size_limit(client):
    def send(size):
        tokenized = {"input_ids": [1], "original_text": "x" * size}
        return list(client.stub.Generate(pb.GenerateRequest(tokenized=tokenized, sampling_params={"max_tokens": 1})))

    assert send(MAX_REQUEST_BYTES - 100)[0].complete.completion_tokens == 1
    assert refusal(lambda: send(MAX_REQUEST_BYTES))[0] == StatusCode.RESOURCE_EXHAUSTED


def test_a_request_that_fails_while_it_runs_is_an_internal_error(client):
    code, details = refusal(lambda: client.complete(PROMPT, min_tokens=1, stop_token_ids=range(VOCAB_SIZE)))
    assert code == StatusCode.INTERNAL and "no token is allowed" in details


def test_a_full_queue_refuses_until_there_is_room(client):
    call = client.endless(n=3)
    assert refusal(lambda: client.complete(PROMPT, max_tokens=1))[0] == StatusCode.RESOURCE_EXHAUSTED
    call.cancel()
    eventually(lambda: client.load().num_total_reqs == 0)
    assert client.complete(PROMPT, max_tokens=1).completion_tokens == 1


def test_abort_ends_the_named_request_only(client):
    doomed, other = client.endless(request_id="doomed"), client.endless()
    client.stub.Abort(pb.AbortRequest(request_ids=["never seen", "doomed"]))
    assert split(doomed)[1][0].finish_reason == "abort"
    assert client.load().num_total_reqs == 1
    other.cancel()


def test_an_abort_that_comes_while_the_prompt_is_tokenised_is_heard(client, monkeypatch):
    def encode(text, limit):
        client.stub.Abort(pb.AbortRequest(request_ids=["early"]))
        return PROMPT

    monkeypatch.setattr(client.engine.tokenizer, "encode", encode)
    assert client.complete("text", request_id="early", ignore_eos=True, max_tokens=2000).finish_reason == "abort"


def test_an_id_in_use_is_refused_in_plain_text_and_harms_nobody(client):
    request_id = "\x1b[2J\nforged " + "😀" * 1000
    call = client.endless(request_id=request_id)
    code, details = refusal(lambda: client.complete(PROMPT, request_id=request_id))
    assert code == StatusCode.INVALID_ARGUMENT and "forged" in details and details.isprintable()
    assert client.load().num_total_reqs == 1
    call.cancel()


@pytest.mark.parametrize("stream", [True, False])
def test_cancelling_or_missing_a_deadline_aborts(client, stream):
    call = client.start(PROMPT, stream=stream, ignore_eos=True)
    eventually(lambda: client.load().num_running_reqs == 1)
    call.cancel()
    eventually(lambda: client.load().num_total_reqs == 0)
    late = client.start(PROMPT, stream=stream, ignore_eos=True, timeout=0.5)
    assert refusal(lambda: list(late))[0] == StatusCode.DEADLINE_EXCEEDED
    eventually(lambda: client.load().num_total_reqs == 0)
