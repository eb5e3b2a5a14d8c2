"""The `openai` client against SmolLM2 at PP 2 with drafts. transformers gives the right answers."""

import json
from contextlib import ExitStack, closing
from functools import cache

import openai
import pydantic
import pytest

from enfilade.launch.access import Access
from tests import oracle
from tests.checkpoints import SMOL
from tests.launch.clients import NGRAM, make_engine
from tests.launch.scripted import strict_anthropic, strict_openai
from tests.launch.web import attached, sdk
from tests.waiting import eventually

REPEATS = "red green blue, red green blue, red green blue, red"
MESSAGES = [{"role": "user", "content": "What is the capital of France?"}]
GREEDY = {"model": "smol", "temperature": 0}
STREAMED = {"stream": True, "stream_options": {"include_usage": True}}
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")  # The client's, on completions.


@pytest.fixture(scope="module")
def server():
    options = {"pp": 2, "max_model_len": 1024, "max_num_seqs": 4, "max_queued_requests": 2}
    sizes = {"max_num_batched_tokens": 64, "num_gpu_blocks_override": 256}
    with closing(make_engine(SMOL, speculative_config=NGRAM, **options, **sizes)) as engine:  # noqa: SIM117
        with attached(engine, "smol", access=Access(["key"])) as server:
            yield server


@pytest.fixture
def client(server):
    with sdk(server.url, "key") as client:
        yield client
    eventually(lambda: server.frontend.engine.stats()[:3] == (0, 0, 0) and not server.frontend.open_calls)


@cache
def hf():
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(SMOL)


def test_a_completion_is_transformers_streamed_or_not(client, server):
    prompt = hf().encode(REPEATS)
    answer = oracle.greedy(SMOL, prompt, 12)
    accepted = server.frontend.engine.stats().accepted_tokens
    whole = client.completions.create(prompt=REPEATS, max_tokens=12, logprobs=3, **GREEDY)
    *chunks, last = client.completions.create(prompt=prompt, max_tokens=12, logprobs=3, **GREEDY, **STREAMED)
    (choice,), pieces = whole.choices, [chunk.choices[0] for chunk in chunks]
    assert server.frontend.engine.stats().accepted_tokens > accepted and len(pieces) < 12

    assert choice.text == "".join(piece.text for piece in pieces) == hf().decode(answer)
    assert [piece.finish_reason for piece in pieces] == [None] * (len(pieces) - 1) + [choice.finish_reason]
    assert choice.finish_reason == "length" and pieces[0].text
    assert {(chunk.id, chunk.object, chunk.usage) for chunk in chunks} == {(last.id, "text_completion", None)}
    assert last.choices == []
    for usage in (whole.usage, last.usage):
        assert (usage.prompt_tokens, usage.completion_tokens, usage.total_tokens) == (len(prompt), 12, len(prompt) + 12)

    rows = oracle.logprobs(SMOL, prompt + answer)[len(prompt) - 1 : -1]
    for parts in ([choice], pieces):
        got = {key: [x for part in parts for x in getattr(part.logprobs, key)] for key, _ in choice.logprobs}
        assert got["tokens"] == [hf().decode([token]) for token in answer]
        assert got["text_offset"] == [len(hf().decode(answer[:count])) for count in range(12)]
        assert got["token_logprobs"] == pytest.approx(rows[range(12), answer].tolist(), abs=1e-3)
        for top, values, ids in zip(got["top_logprobs"], *rows.topk(3), strict=True):
            expected = {hf().decode([token]): float(value) for token, value in zip(ids, values, strict=True)}
            assert top == pytest.approx(expected, abs=1e-3)


def test_a_chat_is_transformers_streamed_or_not(client):
    prompt = hf().apply_chat_template(MESSAGES, add_generation_prompt=True)["input_ids"]
    answer = oracle.greedy(SMOL, prompt, 20)
    request = {"max_completion_tokens": 20, "logprobs": True, "top_logprobs": 2, **GREEDY}
    whole = client.chat.completions.create(messages=MESSAGES, **request)
    parts = [{"role": "user", "content": [{"type": "text", "text": MESSAGES[0]["content"]}]}]
    with client.chat.completions.stream(messages=parts, stream_options={"include_usage": True}, **request) as stream:
        chunks = [event.chunk for event in stream if event.type == "chunk"]
        joined = stream.get_final_completion()
    assert [chunk.choices[0].delta.role for chunk in chunks[:2]] == ["assistant", None] and chunks[-1].choices == []

    rows = oracle.logprobs(SMOL, prompt + answer)[len(prompt) - 1 : -1]
    for completion in (whole, joined):
        (choice,), usage = completion.choices, completion.usage
        assert choice.message.content == hf().decode(answer, skip_special_tokens=True)
        assert (choice.finish_reason, choice.message.role, completion.model) == ("stop", "assistant", "smol")
        assert (usage.prompt_tokens, usage.completion_tokens) == (len(prompt), len(answer))
        entries = choice.logprobs.content
        assert b"".join(bytes(entry.bytes) for entry in entries).decode() == hf().decode(answer)
        assert [entry.logprob for entry in entries] == pytest.approx(rows.max(-1).values.tolist(), abs=1e-3)
        tops = [top.logprob for entry in entries for top in entry.top_logprobs]
        assert tops == pytest.approx(rows.topk(2).values.flatten().tolist(), abs=1e-3)
    assert joined.usage.prompt_tokens_details.cached_tokens > 0


def test_a_stop_string_inside_a_round_cuts_text_logprobs_and_usage(client):
    request = {"prompt": REPEATS, "max_tokens": 12, "logprobs": 0, "stop": ["never", "e, r"], **GREEDY}
    whole = client.completions.create(**request)
    *chunks, last = client.completions.create(**request, **STREAMED)
    assert whole.choices[0].text == "".join(chunk.choices[0].text for chunk in chunks) == " green blu"
    assert whole.choices[0].logprobs.tokens == [" green", " blue", ",", " red"]
    assert whole.choices[0].finish_reason == chunks[-1].choices[0].finish_reason == "stop"
    assert whole.usage.completion_tokens == last.usage.completion_tokens == 4

    request = {"messages": MESSAGES, "stop": "ance is", **GREEDY}
    deltas = [chunk.choices[0].delta.content for chunk in client.chat.completions.create(**request, stream=True)]
    assert client.chat.completions.create(**request).choices[0].message.content == "".join(deltas)
    assert "".join(deltas) == "The capital of Fr"


def test_echo_scores_a_prompt_even_if_it_is_cached(client):
    text = "Naïve café prices rose by 5 € in 東京 this year, and nobody knew why 🙂."
    ids = hf().encode(text)
    expected = oracle.logprobs(SMOL, ids)[range(len(ids) - 1), ids[1:]].tolist()
    for prompt, count in ((text, 0), ([ids], 1)):
        (choice,) = client.completions.create(prompt=prompt, echo=True, logprobs=1, max_tokens=count, **GREEDY).choices
        scores = choice.logprobs
        assert choice.text == text + "".join(scores.tokens[len(ids) :]) and len(scores.tokens) == len(ids) + count
        assert scores.token_logprobs[0] is scores.top_logprobs[0] is None
        assert scores.token_logprobs[1 : len(ids)] == pytest.approx(expected, abs=1e-3)
        assert scores.text_offset[: len(ids)] == [
            at for at, _ in hf()(text, return_offsets_mapping=True).offset_mapping
        ]


def test_the_client_parses_an_answer_under_its_schema(client):
    class Capital(pydantic.BaseModel):
        city: str = pydantic.Field(max_length=12)
        in_europe: bool

    request = {"messages": MESSAGES, "max_tokens": 60, **GREEDY}
    message = client.chat.completions.parse(response_format=Capital, **request).choices[0].message
    assert isinstance(message.parsed, Capital) and set(json.loads(message.content)) == {"city", "in_europe"}


def test_each_refusal_raises_the_clients_own_exception(client, server):
    for stream in (False, True):
        with pytest.raises(openai.BadRequestError, match="temperature must be"):
            client.chat.completions.create(model="smol", messages=MESSAGES, temperature=-1, stream=stream)
        with pytest.raises(openai.BadRequestError, match="max_logprobs is 20"):
            client.completions.create(model="smol", prompt="a", logprobs=21, stream=stream)
        with pytest.raises(openai.BadRequestError) as long:
            client.completions.create(model="smol", prompt="a " * 1024, stream=stream)
        with pytest.raises(openai.AuthenticationError) as key:
            client.with_options(api_key="wrong").completions.create(model="smol", prompt="a", stream=stream)
        with pytest.raises(openai.NotFoundError) as model:
            client.chat.completions.create(model="gpt-4o", messages=MESSAGES, stream=stream)
        codes = [caught.value.code for caught in (long, key, model)]
        assert codes == ["context_length_exceeded", "invalid_api_key", "model_not_found"]

    with ExitStack() as open_streams:
        endless = {"model": "smol", "prompt": "a", "max_tokens": 1000, "extra_body": {"ignore_eos": True}}
        open_streams.enter_context(client.completions.create(**endless, n=6, stream=True))
        for stream in (False, True):
            with pytest.raises(openai.RateLimitError, match="the queue is full"):
                client.completions.create(**endless, stream=stream)


def test_models(client):
    (model,) = client.models.list()
    assert (model.id, model.root, model.max_model_len) == ("smol", SMOL, 1024)
    assert client.models.retrieve("smol") == model
    with pytest.raises(openai.NotFoundError):
        client.models.retrieve("org/other")


def test_all_three_apis_give_transformers_text_streamed_or_not(client, server):
    messages = [{"role": "user", "content": f"Say again: {REPEATS}"}]
    prompt = hf().apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    expected = hf().decode(oracle.greedy(SMOL, prompt, 8), skip_special_tokens=True)
    chat = client.chat.completions.create(**GREEDY, messages=messages, max_tokens=8)
    with strict_openai(server.url, "key") as strict:
        fields = GREEDY | {"input": messages, "max_output_tokens": 8}
        response = strict.responses.create(**fields)
        *_, last_event = strict.responses.create(**fields, stream=True)
    with strict_anthropic(server.url, "key") as strict:
        fields = {"model": "smol", "messages": messages, "extra_body": {"temperature": 0}}
        message = strict.messages.create(**fields, max_tokens=8)
        with strict.messages.stream(**fields, max_tokens=8) as events:
            streamed = events.get_final_text()
        # A limit that passes the context is cut down to it.
        stopped = strict.messages.create(**fields, max_tokens=4096, stop_sequences=[expected[-3:]])
    texts = chat.choices[0].message.content, response.output_text, last_event.response.output_text
    assert {*texts, message.content[0].text, streamed} == {expected}
    assert (stopped.stop_reason, stopped.stop_sequence) == ("stop_sequence", expected[-3:])
    cached = response.usage.input_tokens_details.cached_tokens
    assert (message.usage.cache_read_input_tokens, message.usage.input_tokens) == (cached, len(prompt) - cached)
    assert cached > 0
