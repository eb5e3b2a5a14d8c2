"""Answers end where they should, and no field or setting that would change one is ignored in silence."""

import json
import re
from contextlib import closing, contextmanager

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from openai.lib.streaming.chat import ChatCompletionStreamState
from openai.types.chat import ChatCompletionChunk
from transformers import AutoTokenizer, LlamaTokenizer

from enfilade import LLM, Client, SamplingParams
from enfilade.runtime.chat.tokenizer import Tokenizer
from tests.checkpoints import EOS, edit_json, write_tiny
from tests.launch import clients
from tests.launch.clients import make_engine
from tests.launch.web import CHAT, COMPLETIONS, ask, attached
from tests.probes import Reciter
from tests.runtime.chat_models import function, write_family

HI = [{"role": "user", "content": "hi"}]
CALL = '<tool_call>\n{"name": "f", "arguments": {"s": "STOP"}}\n</tool_call>'


@contextmanager
def reciting(folder):
    """A function that has the model answer a request with a text."""
    with closing(make_engine(folder, worker_cls="tests.probes:Reciter")) as engine, attached(engine) as server:

        def recite(text, url=CHAT, **fields):
            Reciter.ids = [*(engine.tokenizer.encode(text, False) if isinstance(text, str) else text), EOS]
            status, body = ask(server.address, url, ({"messages": HI} if url == CHAT else {"prompt": "a"}) | fields)
            assert status == 200, body
            return body if fields.get("stream") else body["choices"][0]

        recite.engine = engine
        yield recite


@pytest.fixture(scope="module")
def recite(tmp_path_factory):
    folder = write_family(write_tiny(tmp_path_factory.mktemp("reciter"), tokenizer=False), "qwen3", "special")
    with reciting(folder) as recite:
        yield recite


@pytest.fixture
def post(engine):
    with attached(engine) as server:
        yield lambda url, **fields: ask(server.address, url, fields)


@pytest.mark.parametrize("named_by", ["eos_token", "chat_template"])
def test_an_end_of_turn_that_only_the_tokenizer_names_stops_the_answer(copy, named_by):
    hf = AutoTokenizer.from_pretrained(copy)
    hf.add_tokens(["<|end|>"], special_tokens=True)
    setattr(hf, named_by, "<|end|>" if named_by == "eos_token" else hf.chat_template.replace("</s>", "<|end|>"))
    hf.save_pretrained(copy)
    with reciting(copy) as recite:
        choice = recite("yes<|end|>and on")
        assert (choice["message"]["content"], choice["finish_reason"]) == ("yes", "stop")
        assert recite("yes<|end|>and", ignore_eos=True, max_tokens=7)["message"]["content"] == "yesand"


@pytest.mark.parametrize(
    ("stop", "fields", "text", "met"),
    [
        ("<s>", {}, "a\n", True),
        ("<s>", {"include_stop_str_in_output": True}, "a\n<s>", True),
        ("\n<s>us", {}, "a", True),
        ("<s>other", {}, "a\nuser", False),
        ("<s>", {"min_tokens": 4}, "a\nuser", False),
    ],
)
def test_a_stop_string_may_hold_a_special_token(recite, stop, fields, text, met):
    choice = recite("a\n<s>user", COMPLETIONS, stop=stop, **fields)
    assert (choice["text"], choice["stop_reason"]) == (text, stop if met else EOS)


@pytest.mark.parametrize(
    ("answer", "stop", "reasoning", "content", "calls"),
    [
        ("<think>\nI STOP here\n</think>\n\nyes STOP no", "STOP", "I STOP here", "yes ", 0),
        ("<think>\na\nb\n</think>\n\nyes\nno", "\n", "a\nb", "yes", 0),
        ("no STOP reasoning", "STOP", None, "no ", 0),
        (f"ST\n{CALL}OP then STOP no", "STOP", None, "STOP then ", 1),
        ("<think>\na\n</think>\n\nyes", "</think>", "a", "", 0),
        ("<think>\na\n</think>\n\nb</think>c STOP d", "STOP", "a", "bc ", 0),
        (f"<think>\na\n{CALL}", "STOP", "a", None, 1),
        ("ends with<tool_", "with<", None, "ends ", 0),
    ],
)
def test_in_a_chat_stop_strings_apply_to_the_content(recite, answer, stop, reasoning, content, calls):
    choice = recite(answer, stop=stop, tools=[function("f")])
    message = choice["message"]
    assert (message.get("reasoning", "").strip() or None, message["content"]) == (reasoning, content)
    assert (len(message.get("tool_calls", ())), choice["stop_reason"] == stop) == (calls, content is not None)
    deltas = [event["choices"][0]["delta"] for event in recite(answer, stop=stop, tools=[function("f")], stream=True)]
    assert "".join(delta.get("content", "") for delta in deltas) == (content or "")


@settings(max_examples=60)
@given(st.text("ab\n", max_size=8), st.text("ab\n", max_size=12), st.text("ab\n", min_size=1, max_size=3))
@pytest.mark.full
def test_the_content_is_cut_at_its_first_stop_whatever_the_reasoning_holds(recite, reasoning, content, stop):
    message = recite(f"<think>{reasoning}.</think>\n\n.{content}", stop=stop, tools=[function("f")])["message"]
    assert (message["reasoning"], message["content"]) == (f"{reasoning}.".lstrip("\n"), f".{content}".split(stop)[0])


def streamed_choice(recite, answer, **fields):
    """What OpenAI's client makes of the stream, and the fragments of arguments that it was sent."""
    state = ChatCompletionStreamState()
    events = recite(answer, stream=True, **fields)
    for event in events:
        state.handle_chunk(ChatCompletionChunk.model_validate(event))
    pieces = [piece for event in events for piece in event["choices"][0]["delta"].get("tool_calls", ())]
    return state.current_completion_snapshot.choices[0], [piece["function"]["arguments"] for piece in pieces]


@pytest.mark.parametrize("stop", [None, "STOP"])
def test_arguments_stream_as_they_are_made(recite, stop):
    choice, fragments = streamed_choice(recite, CALL, tools=[function("f")], stop=stop)
    assert set("STOP") < set(fragments)
    (call,) = choice.message.tool_calls
    assert (call.function.name, call.function.arguments, choice.finish_reason) == ("f", '{"s": "STOP"}', "tool_calls")


@pytest.mark.parametrize(
    ("broken", "stop"),
    [
        (CALL[: CALL.index("}") + 1], "STOP"),
        pytest.param(CALL[: CALL.index("OP") + 2], None, marks=pytest.mark.full),
        pytest.param(CALL.replace('"}}', '" 1}}'), None, marks=pytest.mark.full),
    ],
)
def test_a_broken_call_is_the_same_streamed_and_whole_and_cannot_be_run(recite, broken, stop):
    fields = {"tools": [function("f")], "stop": stop}
    whole = recite(CALL + broken, **fields)
    choice, _ = streamed_choice(recite, CALL + broken, **fields)
    arguments = [call["function"]["arguments"] for call in whole["message"]["tool_calls"]]
    assert arguments == [call.function.arguments for call in choice.message.tool_calls]
    assert whole["finish_reason"] == choice.finish_reason == "length"
    assert whole["message"]["content"] == choice.message.content == broken
    assert json.loads(arguments[0]) == {"s": "STOP"}
    with pytest.raises(ValueError):
        json.loads(arguments[1])
    replayed = recite("Sorry", messages=[*HI, whole["message"], *HI], **fields)
    assert replayed["message"]["content"] == "Sorry"


def test_every_way_in_has_those_stops(recite):
    recite("<think>\nSTOP\n</think>\n\nyes STOP no")
    with clients.attached(recite.engine) as server, Client(server.address) as client:
        answer = client.chat(HI, stop="STOP")
    assert (answer.reasoning, answer.text) == ("STOP", "yes ")


def test_bytes_that_can_form_no_character_do_not_wait(recite):
    stray, lead = recite.engine.tokenizer.encode("é", False)[::-1]
    events = recite([stray] * 5 + [lead] * 3 + [stray], COMPLETIONS, stream=True, max_tokens=9)
    assert [event["choices"][0]["text"] for event in events] == [*"\ufffd" * 5, "", "\ufffd", "\ufffd", "é"]


@pytest.mark.parametrize("begun", ['{"city": "', '{"city": "Oslo"}', [{"type": "text", "text": '{"ci'}]])
def test_a_continued_message_fits_its_schema_as_a_whole(post, begun):
    schema = {"properties": {"city": {"enum": ["Oslo", "Rome"]}}, "required": ["city"], "additionalProperties": False}
    form = {"type": "json_schema", "json_schema": {"name": "city", "schema": schema | {"type": "object"}}}
    fields = {"continue_final_message": True, "response_format": form, "echo": True, "n": 4, "seed": 0}
    status, body = post(CHAT, messages=[*HI, {"role": "assistant", "content": begun}], **fields)
    assert status == 200 and {json.loads(each["message"]["content"])["city"] for each in body["choices"]} <= {
        "Oslo",
        "Rome",
    }
    status, body = post(CHAT, messages=[*HI, {"role": "assistant", "content": '{"town"'}], **fields)
    assert status == 400 and "the message to be continued" in body["error"]["message"]


def test_a_seed_of_minus_one_is_no_seed(post):
    answers = (post(COMPLETIONS, prompt="a", seed=-1, temperature=5, ignore_eos=True)[1] for _ in range(3))
    assert len({body["choices"][0]["text"] for body in answers}) == 3


def test_an_engines_seed_makes_unseeded_requests_repeatable_in_any_order(tiny_qwen3):
    def samples(prompts, **options):
        with LLM(tiny_qwen3, show_progress=False, **options) as llm:
            return [each.token_ids for each in llm.generate(prompts, SamplingParams(temperature=5, ignore_eos=True))]

    first, again, other = samples(["a", "a", "b"], seed=0)
    assert first != again and samples(["b", "a", "a"], seed=0) == [other, first, again]
    assert len({tuple(samples(["a"], **options)[0]) for options in ({"seed": 0}, {"seed": 1}, {}, {})}) == 4


def test_generation_config_sets_penalties_and_a_length_and_names_what_it_cannot(copy, post, launch, caplog):
    settings = {"presence_penalty": -2, "frequency_penalty": -2, "temperature": 0}
    edit_json(copy / "generation_config.json", **settings, max_new_tokens=21, no_repeat_ngram_size=3, num_beams=1)
    with closing(make_engine(copy)) as engine, attached(engine) as server:
        assert "are not applied: no_repeat_ngram_size\n" in caplog.text
        for url, fields in ((CHAT, {"messages": HI}), (COMPLETIONS, {"prompt": "a"})):
            fields |= {"ignore_eos": True, "return_token_ids": True}
            wanted = post(url, **fields, **settings, max_tokens=21)[1]["choices"][0]["token_ids"]
            assert wanted != post(url, **fields, temperature=0, max_tokens=21)[1]["choices"][0]["token_ids"]
            assert ask(server.address, url, fields)[1]["choices"][0]["token_ids"] == wanted
            assert ask(server.address, url, fields | {"max_tokens": 30})[1]["usage"]["completion_tokens"] == 30
        assert ask(server.address, COMPLETIONS, {"prompt": [1] * 500})[0] == 200  # A default need not fit.
        with clients.attached(engine) as server, Client(server.address) as client:
            assert len(client.generate("a", ignore_eos=True).token_ids) == 21
    assert "21 tokens in" in launch("generate", copy, "--prompt", "a", "--ignore-eos")[2]


@pytest.mark.parametrize(("side", "kept"), [("right", [1, 2]), ("left", [4, 5]), (None, [4, 5])])
def test_truncation_side(post, side, kept):
    fields = {"truncate_prompt_tokens": 2, "truncation_side": side, "return_token_ids": True}
    assert post(COMPLETIONS, prompt=[1, 2, 3, 4, 5], **fields)[1]["choices"][0]["prompt_token_ids"] == kept


@pytest.mark.parametrize(
    "field",
    [
        {"logprob_token_ids": [5]},
        {"repetition_detection": {"max_pattern_size": 3, "min_count": 2}},
        {"priority": 2**31},
        {"thinking_token_budget": -2},
        {"watermarking": True},
        {"vllm_xargs": {"a": 1}},
        {"ec_transfer_params": {"a": 1}},
        {"return_prompt_text": True},
        {"return_weight_versions": True},
        {"truncation_side": "middle"},
        {"cache_salt": 7},
    ],
    ids=str,
)
def test_a_field_of_vllms_that_is_not_honoured_is_refused_by_name(post, field):
    for url, fields in ((CHAT, {"messages": HI}), (COMPLETIONS, {"prompt": "a"})):
        status, body = post(url, **fields, **field, max_tokens=1)
        assert status == 400 and re.match(f"{next(iter(field))} (is not supported|must be)", body["error"]["message"])
    assert post(COMPLETIONS, prompt="a", priority=0, watermarking=False, thinking_token_budget=-1)[0] == 200


def test_a_byte_level_tokenizer_that_is_labelled_llama_keeps_its_spaces(copy, monkeypatch):
    """transformers 5.17 takes the label at its word, as this stand-in does."""
    wanted = Tokenizer(copy).encode("rain in Oslo")
    edit_json(copy / "tokenizer_config.json", tokenizer_class="LlamaTokenizerFast")
    monkeypatch.setattr(AutoTokenizer, "from_pretrained", LlamaTokenizer.from_pretrained)
    tokenizer = Tokenizer(copy)
    assert (tokenizer.encode("rain in Oslo"), tokenizer.decode(wanted)) == (wanted, "rain in Oslo")
