"""gpt-oss's answers, whole and under every way of cutting the text."""

import json
import random
from importlib import metadata
from itertools import pairwise

import pytest

from enfilade import SamplingParams
from enfilade.runtime.chat.reply import Reply
from enfilade.runtime.driver.stops import Stops
from tests.runtime.chat_models import function
from tests.runtime.harmony.gpt_oss import HI, MARKERS, NEXT, OSLO, RAIN, answer, calling, on

TOOLS = [RAIN, function("rain.fall"), function("a b")]
THOUGHT = on("analysis", "Hm.")


@pytest.fixture(scope="module")
def turn(tokenizer):
    return tokenizer.open_chat(HI, tools=TOOLS)


def feed(turn, pieces):
    """The reasoning, content and whole calls, and each call as a client would join it from its pieces."""
    parser = turn.parser()
    reply = Reply.join([parser.feed(piece, last=number == len(pieces)) for number, piece in enumerate(pieces, 1)])
    joined = []
    for piece in reply.call_pieces:
        if piece.id is not None:
            joined.append((piece.name, ""))
        assert piece.index == len(joined) - 1
        joined[-1] = (joined[-1][0], joined[-1][1] + piece.arguments)
    calls = [(call.name, call.arguments) for call in reply.tool_calls]
    assert [each for each in joined if is_json(each[1])] == calls
    return reply.reasoning, reply.content, calls, joined


def is_json(text):
    try:
        return isinstance(json.loads(text), dict)
    except ValueError:
        return False


def parse(turn, text, rng=None):
    rng = rng or random.Random(0)
    whole = feed(turn, [text])
    cuts = sorted(rng.randint(0, len(text)) for _ in range(rng.randint(1, 8)))
    assert feed(turn, [text[start:end] for start, end in pairwise([0, *cuts, len(text)])]) == whole, text
    assert feed(turn, [*text, ""]) == whole, text
    return whole[:3]


@pytest.mark.parametrize(
    "header",
    [
        " to=functions.rain<|channel|>commentary json<|message|>",
        " to=functions.rain<|channel|>commentary <|constrain|>json<|message|>",
        " to=functions.rain<|channel|>analysis<|message|>",
        "<|channel|>commentary to=functions.rain <|constrain|>json<|message|>",
        "<|channel|>analysis to=functions.rain code<|message|>",
        "<|channel|>commentary to=functions.rain<|message|>\n",
        # As the model is known to miswrite it:
        "<|channel|>commentary to=functions.rain<|constrain|>json<|message|>",
        "<|channel|>commentary to=functions.rain<|channel|>commentary json<|message|>",
        "<|channel|>commentary to=functions.rainjson<|message|>",
        "<|channel|>commentary to=functions.raincommentary<|message|>",
        " to=functions.rain<|channel|>commentary to=functions.rain <|constrain|>json<|message|>",
        "<|channel|>commentary to=assistant<|channel|>commentary to=functions.rain json<|message|>",
        "<|channel|>commentary to=rain<|message|>",
        "<|channel|>commentary?commentary? to=functions.rain?<|message|>",
        "<|channel|>commentary <|constrain|>functions.rain<|message|>",
        "<|channel|>commentary to=functions.rain <|constrain|>json",
    ],
)
def test_a_call_is_found_under_any_header(turn, header):
    for end in ("", "<|call|>", "}\n<|end|>"):
        assert parse(turn, header + OSLO + end) == ("", "", [("rain", OSLO)])
        assert parse(turn, answer(THOUGHT, header + OSLO + end)) == ("Hm.", "", [("rain", OSLO)])


@pytest.mark.parametrize(
    ("text", "reasoning", "content"),
    [
        (answer(THOUGHT, on("final", " 1 < 2\n<|return|>")), "Hm.", " 1 < 2\n"),
        (answer(THOUGHT, THOUGHT, on("commentary", "So."), on("final", "Yes.")), "Hm.\nHm.", "So.\nYes."),
        (answer(THOUGHT, on("final <|constrain|>json", "{}")), "Hm.", "{}"),
        (answer(THOUGHT, "<|channel|>final <|constrain|>{}"), "Hm.", "{}"),
        (answer(THOUGHT, "<|channel|>final Yes."), "Hm.", "Yes."),
        (THOUGHT + "<|end|>" + on("final", "Yes."), "Hm.", "Yes."),
        (THOUGHT + "<|end|>assistant" + on("final", "Yes."), "Hm.", "Yes."),
        (THOUGHT + on("final", "Yes."), "Hm.", "Yes."),
        (THOUGHT + "<|end|>Yes.", "Hm.", "Yes."),
        ("<|channel|>commentary to=assistant" + answer(THOUGHT, on("final", "Yes.")), "Hm.", "Yes."),
        (answer("<|channel|>commentary?commentary?", THOUGHT, on("final", "Yes.")), "Hm.", "Yes."),
        (answer("<|channel|>We think", on("final", "Yes.")), "We think", "Yes."),
        (THOUGHT + "<|end|><|start|>functions.rain to=assistant" + on("commentary", "9"), "Hm.\n9", ""),
        (on("??", "Yes."), "", "Yes."),
        ("finally, no header", "", "finally, no header"),
        ('{"no": "header"}</s>', "", '{"no": "header"}'),
        (on("final", "Write <|end|> or <|channel|>final."), "", "Write <|end|> or <|channel|>final."),
        (on("final", json.dumps({"a": NEXT + calling()})), "", json.dumps({"a": NEXT + calling()})),
    ],
)
def test_channels_are_reasoning_or_content(turn, text, reasoning, content):
    assert parse(turn, text) == (reasoning, content, [])


@pytest.mark.parametrize(
    "message",
    [
        on("analysis to=browser.search code", '{"query": "rain"}'),
        on("analysis to=python", "print({})"),
        on("commentary to=container.exec <|constrain|>json", '{"cmd": ["ls"]}'),
        calling(arguments="Oslo"),
        calling(arguments='{"town": "Os'),
        calling(arguments='{"town": "Oslo"}, "days": 2}'),
        calling(arguments='{"days": NaN}'),
        calling(arguments='{"town": "\\ud800"}'),
        calling(arguments='{"a": ' + "[" * 2000),
    ],
    ids=range(9),
)
def test_a_built_in_tool_or_a_broken_call_is_content_and_no_call(turn, message):
    assert parse(turn, answer(THOUGHT, message)) == ("Hm.", "<|start|>assistant" + message, [])


def test_names_types_and_the_number_of_calls(tokenizer, turn):
    for name in ("rain.fall", "a b", "rainy"):
        assert parse(turn, calling(name, "{}"))[2] == [(name, "{}")]
    assert parse(turn, calling(arguments='{"town": 7, "days": "2",}'))[2] == [("rain", '{"town": "7", "days": 2}')]
    two = answer(on("commentary", "Both."), calling(), calling("a b", "{}"))
    assert parse(turn, two) == ("", "Both.", [("rain", OSLO), ("a b", "{}")])
    assert parse(tokenizer.open_chat(HI, tools=TOOLS, parallel_tool_calls=False), two)[2] == [("rain", OSLO)]
    for options in ({}, {"tools": TOOLS, "tool_choice": "none"}):
        assert parse(tokenizer.open_chat(HI, **options), calling()) == ("", calling(), [])


def test_arguments_stream_and_the_last_brace_waits_for_the_end(turn):
    parser = turn.parser()
    (first,) = parser.feed(calling(arguments='{"town": "Os')).call_pieces
    assert (first.name, first.arguments) == ("rain", '{"town": "Os')
    assert parser.feed('lo"}').call_pieces[0].arguments == 'lo"'
    assert parser.feed("", last=True).tool_calls[0].arguments == '{"town": "Oslo"}'


def test_an_answer_that_is_cut_at_any_token_shows_no_header_and_no_call(tokenizer, turn):
    for last in (on("final", "Yes."), calling()):
        ids = tokenizer.encode(answer(THOUGHT, last))
        for length in range(len(ids)):
            text = tokenizer.decode(ids[:length])
            reasoning, content, calls = parse(turn, text)
            is_in_call = "json<|message|>" in text
            assert "Hm.".startswith(reasoning) and not calls
            assert text.endswith(content) if is_in_call else "Yes.".startswith(content), text


def test_any_text_parses_alike_under_any_cuts(turn):
    rng = random.Random(0)
    words = ["analysis", "commentary", "final", "assistant", " to=", "functions.rain", "python", " json", "</s>"]
    parts = [*MARKERS, *words, *'{}"\\<| \n', NEXT, THOUGHT, on("final", "é"), calling(), calling(arguments=""), OSLO]
    results = [parse(turn, "".join(rng.choices(parts, k=rng.randint(0, 12))), rng) for _ in range(1000)]
    assert all(sum(map(bool, column)) > 20 for column in zip(*results, strict=True))


def test_stop_strings_match_only_content(turn):
    def shown(text, stop):
        stops, released = Stops(turn.params(SamplingParams(stop=[stop]))), ""
        for position, character in enumerate(text, 1):
            piece, found = stops.push(character, may_stop=True, last=position == len(text))
            released += piece
            if found:
                break
        return parse(turn, released)

    assert shown(answer(on("analysis", "a final b"), on("final", "c final d")), "final") == ("a final b", "c ", [])
    assert shown(answer(THOUGHT, calling()), "Oslo") == ("Hm.", "", [("rain", OSLO)])
    assert shown(answer(THOUGHT, "<|channel|>final Yes, so"), ",") == ("Hm.", "Yes", [])


def test_well_formed_answers_parse_as_in_the_harmony_library(turn):
    try:
        metadata.version("oss-harmony")  # OpenAI's own build has the same module, and downloads its vocabulary.
    except metadata.PackageNotFoundError:
        pytest.skip("needs oss-harmony")
    import openai_harmony as library

    encoding, rng = library.load_harmony_encoding("HarmonyGptOss"), random.Random(0)
    words = ["final", " to=functions.rain", "\n", " ", "é", "<", "|", '"', "{", "}", "analysis"]
    headers = [" to=functions.rain<|channel|>{}{}<|message|>", "<|channel|>{} to=functions.rain{}<|message|>"]
    for _ in range(200):
        texts = ["".join(rng.choices(words, k=rng.randint(1, 6))) for _ in range(4)]
        messages = [on(rng.choice(["analysis", "commentary"]), text) for text in texts[: rng.randrange(4)]]
        channel, kind = rng.choice(["analysis", "commentary"]), rng.choice(["", " json", " <|constrain|>json"])
        call = rng.choice(headers).format(channel, kind) + json.dumps({"town": texts[3]}) + "<|call|>"
        text = answer(*messages, rng.choice([call, on("final", texts[3] + "<|return|>")]))
        ids = encoding.encode(text, allowed_special="all")
        theirs = encoding.parse_messages_from_completion_tokens(ids, library.Role.ASSISTANT)
        said = [each for each in theirs if not each.recipient]
        assert parse(turn, encoding.decode(ids[:-1]), rng) == (
            "\n".join(each.content[0].text for each in said if each.channel == "analysis"),
            "\n".join(each.content[0].text for each in said if each.channel != "analysis"),
            [(each.recipient.removeprefix("functions."), each.content[0].text) for each in theirs if each.recipient],
        )
