"""Masks, with no engine: whatever walks through them ends in text that `re` or jsonschema accepts."""

import json
import random
import re
import zlib

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers

from enfilade import InvalidRequest, SamplingParams, StructuredOutputs, StructuredOutputsParams
from enfilade.runtime.sampling.grammars import Cursor, Grammar, GrammarError, Vocabulary
from enfilade.runtime.sampling.structured import MAX_NESTING, MAX_SIZE
from tests.runtime.schemas import SCHEMAS, assert_valid

EOS = (0, 1)
SIZE = 400


@pytest.fixture(scope="module")
def core():
    """It normalises, and has tokens that run past "END", and markers of each kind."""
    core = Tokenizer(models.BPE())
    core.normalizer, core.decoder = normalizers.NFC(), decoders.ByteLevel()
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    specials, alphabet = ["<eos>", "<eot>", "<|call|>"], pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(special_tokens=specials, initial_alphabet=alphabet, show_progress=False)
    core.train_from_iterator(["EN", "Dy", "Dx", "Dyes", '{"', '":', '",', "name", "true", "null", "12"], trainer)
    core.add_tokens(["</think>", "｜DSML｜"])
    return core


@pytest.fixture(scope="module")
def vocabulary(core):
    assert core.get_vocab_size() < SIZE
    return Vocabulary(core.to_str(), SIZE, EOS)


def start(vocabulary, kind, text, after=None, stop_ids=EOS, min_tokens=0):
    text = text if isinstance(text, str) else json.dumps(text)
    return Cursor(Grammar(vocabulary, kind, text, after), stop_ids, min_tokens)


def tokens_of(mask):
    bits = int.from_bytes(zlib.decompress(mask), "little")
    return [token for token in range(bits.bit_length()) if bits >> token & 1]


def allowed(cursor, *tokens):
    for token in tokens:
        cursor.advance(token)
    return tokens_of(cursor.masks(())[0][0])


def walk(cursor, seed):
    rng, tokens = random.Random(seed), []
    while (token := rng.choice(allowed(cursor, *tokens[-1:]))) not in EOS:
        tokens.append(token)
    return tokens


@pytest.mark.parametrize("schema", SCHEMAS)
def test_every_walk_through_a_schema_is_valid_and_drafts_change_no_mask(core, vocabulary, schema):
    for seed in range(3):
        rng, tokens = random.Random(seed), walk(start(vocabulary, "json", schema), seed)
        assert max(tokens) < core.get_vocab_size()
        assert_valid(core.decode(tokens, skip_special_tokens=False), schema)
        plain, drafted, at = start(vocabulary, "json", schema), start(vocabulary, "json", schema), 0
        wanted = [allowed(plain), *(allowed(plain, token) for token in tokens)]
        while at < len(tokens):
            right = tokens[at : at + rng.randrange(5)]
            masks, _ = drafted.masks([*right, rng.randrange(SIZE), 5])
            assert [tokens_of(mask) for mask in masks[: len(right) + 1]] == wanted[at : at + len(right) + 1]
            for token in tokens[at : (at := at + len(right) + 1)]:
                drafted.advance(token)


@pytest.mark.parametrize(
    ("kind", "text", "language"),
    [
        ("regex", r"(ab|é/)+[0-9]{2}", r"(ab|é/)+[0-9]{2}"),
        ("grammar", 'start: item ("," item)?\nitem: /[a-c]/ | "(" item ")"', r"\(*[a-c]\)*(,\(*[a-c]\)*)?"),
        ("grammar", '\ufeff# A sum\r\n  root ::= n ("+" n)?\r\n\r\n  n ::= [1-3]', r"[1-3](\+[1-3])?"),
        ("grammar", 'start: <|call|> %json {"enum": [1, 2]} </think>', r"<\|call\|>[12]</think>"),
        ("grammar", 'start: "</think>" "<eos>" ("｜DSML｜" | <[2]>)', r"</think><eos>(｜DSML｜|<\|call\|>)"),
    ],
)
def test_every_walk_through_a_regex_or_a_grammar_is_in_its_language(core, vocabulary, kind, text, language):
    found = {core.decode(walk(start(vocabulary, kind, text), seed), skip_special_tokens=False) for seed in range(12)}
    assert len(found) > 1 and all(re.fullmatch(language, each) for each in found)


AWKWARD = st.sampled_from(["<eos>", "</think>", "e\u0301", '"', "\\", "/", "\n", "\x7f", "\x00", "😀", " ", "a", "|"])


@settings(max_examples=60)
@given(
    choices=st.lists(st.lists(AWKWARD | st.characters(codec="utf-8"), max_size=3).map("".join), min_size=1, max_size=3)
)
def test_a_choice_comes_out_as_it_was_written(core, vocabulary, choices):
    assert core.decode(walk(start(vocabulary, "choice", choices), 0)) in choices


def test_an_answer_may_end_only_when_it_is_whole_and_must_once_nothing_can_follow(core, vocabulary):
    a, stop = core.token_to_id("a"), core.token_to_id("z")
    cursor = start(vocabulary, "regex", "a{1,3}", stop_ids=[*EOS, stop], min_tokens=2)
    assert [allowed(cursor), *(allowed(cursor, a) for _ in range(3))] == [[a], [a], [*EOS, a, stop], [*EOS, stop]]
    assert allowed(start(vocabulary, "regex", "a", min_tokens=9), a) == [*EOS]
    assert allowed(start(vocabulary, "regex", "a*", stop_ids=()), a, EOS[1]) == [*EOS]


def test_a_model_with_fewer_tokens_than_its_tokenizer_and_an_eos_that_is_text(core):
    a, b = core.token_to_id("a"), core.token_to_id("b")
    cursor = start(Vocabulary(core.to_str(), 128, [b]), "regex", "(?s:.)+", stop_ids=[b])
    assert b not in allowed(cursor) and b in allowed(cursor, a) and max(allowed(cursor)) < 128


def test_an_answer_is_free_until_its_marker_however_that_is_cut(core, vocabulary):
    def after(marker, *pieces):
        tokens = allowed(start(vocabulary, "choice", ["yes", "no"], marker), *map(core.token_to_id, pieces))
        return {core.id_to_token(token) or token for token in tokens}

    everything = after("</think>")
    assert len(everything) == SIZE and after("</think>", "E", "<|call|>") == everything
    assert after("</think>", "a", "</think>") == after("</think>", *"<</think>") == after("END", "E", "EN", "D")
    assert after("<|call|>", "<|call|>") == after("END", "EN", "D") and {"y", "n"} <= after("END", *"END") < everything
    assert everything - after("END", "EN") == {"Dx"}
    assert after("END", "EN", "Dyes") == {"<eos>", "<eot>"}


def test_a_dead_end_after_a_draft_is_no_failure_until_it_is_reached(core, vocabulary):
    cursor, (a, b) = start(vocabulary, "grammar", 'start: "a" | "b" loop\nloop: loop "c"'), core.encode("ab").ids
    masks, failure = cursor.masks([b, a])
    assert [tokens_of(mask) for mask in masks] == [[a, b], []] and "no text can satisfy" in failure
    assert cursor.masks([a])[1] is None
    with pytest.raises(GrammarError):
        allowed(cursor, b)


def nested(levels):
    return "".join(['{"not":'] * (levels - 1) + ["{}"] + ["}"] * (levels - 1))


@pytest.mark.parametrize(
    ("given", "named"),
    [
        ({}, "exactly one .* none"),
        ({"regex": "a", "json_object": True}, "json_object and regex"),
        ({"jsno": {}}, "did you mean json"),
        ({"json": "{"}, "not JSON"),
        ({"json": "[1]"}, "a JSON object"),
        ({"json": {"const": {1}}}, "cannot be written"),
        ({"json": nested(MAX_NESTING + 1)}, "101 levels"),
        ({"json": "[" * 10**5}, "100000 levels"),
        ({"json": {"title": "a" * MAX_SIZE}}, f"{MAX_SIZE} at most"),
        ({"choice": ["a" * 1000] * 1000}, f"{MAX_SIZE} at most"),
        ({"choice": "ab"}, "a list"),
        ({"regex": "\ud800"}, "not valid Unicode"),
        ({"regex": "a", "after": ""}, "after must be"),
        ("json", "StructuredOutputs or a mapping"),
    ],
)
def test_a_mistake_or_a_passed_limit_is_named(given, named):
    with pytest.raises(InvalidRequest, match=named):
        SamplingParams.from_mapping({"structured_outputs": given})


def test_a_mapping_means_the_dataclass_and_brackets_in_strings_are_no_nesting():
    assert SamplingParams(structured_outputs={"json": {}, "regex": None}).structured_outputs == StructuredOutputs({})
    for schema in (nested(MAX_NESTING), json.dumps({"const": '\\"' + "[" * 500})):
        assert StructuredOutputsParams(json="\ufeff" + schema).schema_text() == schema
