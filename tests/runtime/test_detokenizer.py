import random

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer as Core
from tokenizers import decoders, models

from enfilade.runtime.checkpoint.hub import locate
from enfilade.runtime.checkpoint.tokenizer import Tokenizer
from enfilade.runtime.driver.answers import Answer
from enfilade.runtime.driver.detokenizer import Detokenizer, StopStrings
from enfilade.runtime.driver.requests import Request
from enfilade.runtime.driver.seqs import Progress, Seq
from enfilade.runtime.sampling.params import SamplingParams
from enfilade.runtime.steps import RowParams
from tests.checkpoints import SMOL

TEXT = "部屋の扉が一列に並ぶ 👩‍👩‍👧 — naïve 𠮷野家 \ufffd 🇫🇷 done."


@pytest.fixture(scope="module")
def smol():
    return Tokenizer(locate(SMOL))


def streamed(decode, ids, prompt=(), **options):
    text = Detokenizer(decode, prompt, (), **options)
    return "".join(text.push(token) for token in ids) + text.flush()


@pytest.mark.parametrize("group", range(1, 9))
def test_streaming_never_splits_a_character(smol, group):
    ids = smol.encode(TEXT)
    answer = Answer(Request("", SamplingParams()), 0, Seq(smol.encode("Say:"), RowParams(2, 999)), smol, print)
    pieces = [
        answer.advance(Progress(answer.seq, ids[i : i + group], "length" if i + group >= len(ids) else None)).text
        for i in range(0, len(ids), group)
    ]
    assert "".join(pieces) == TEXT


def test_random_ids_stream_as_the_tokenizer_decodes_them(smol):
    broken = [token for token in range(3000) if "\ufffd" in smol.decode([token])]
    for seed in range(50):
        rng = random.Random(seed)
        ids = [rng.choice(broken) if rng.random() < seed / 49 else rng.randrange(49152) for _ in range(150)]
        assert streamed(smol.decode, ids) == streamed(smol.decode, ids, byte_level=True) == smol.hf.decode(ids)


def test_a_long_run_of_broken_bytes_takes_linear_work(smol):
    lengths = []

    def decode(ids):
        lengths.append(len(ids))
        return smol.decode(ids)

    assert streamed(decode, smol.encode("𠮷")[1:2] * 1000) == "\ufffd" * 1000
    assert max(lengths) < 100


@pytest.mark.parametrize("byte_level", [False, True])
def test_a_token_that_was_seen_before_takes_one_decode_or_none(smol, byte_level):
    ids, lone_texts, calls = smol.encode("Each of these words is whole."), {}, []
    for _ in range(2):
        calls.clear()
        options = {"lone_texts": lone_texts, "byte_level": byte_level}
        text = Detokenizer(lambda window: calls.append(1) or smol.decode(window), ids, (), **options)
        assert "".join(map(text.push, ids)) == smol.decode(ids)
    assert smol.byte_level and len(calls) == (0 if byte_level else len(ids))


def test_sentencepiece_keeps_its_spaces_and_byte_fallback(tmp_path):
    pieces = ["▁", "▁Hello", "▁world", *(f"<0x{byte:02X}>" for byte in range(256))]
    core = Core(models.BPE({piece: i for i, piece in enumerate(pieces)}, [], byte_fallback=True))
    core.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    )
    ids = [2, 0, 0, *(3 + byte for byte in ("扉👧" * 20).encode()), 1]
    assert streamed(core.decode, ids, prompt=[1]) == " world  " + "扉👧" * 20 + " Hello"
    core.save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "tokenizer_config.json").write_text('{"tokenizer_class": "PreTrainedTokenizerFast"}')
    assert not Tokenizer(tmp_path).byte_level


@given(
    st.lists(st.text("ab", max_size=4), max_size=12),
    st.lists(st.text("ab", min_size=1, max_size=5), min_size=1, max_size=3),
    st.booleans(),
)
def test_text_ends_at_the_first_stop_string_to_be_completed(pieces, stops, include):
    whole, wanted = "".join(pieces), None
    for end in range(len(whole) + 1):
        if met := [stop for stop in stops if whole[:end].endswith(stop)]:
            wanted = whole[: end if include else end - max(map(len, met))]
            break
    matcher, shown = StopStrings(stops, include), ""
    for piece in pieces:
        text, stop = matcher.push(piece, may_stop=True)
        shown += text
        if stop:
            assert shown == wanted
            return
        assert any(stop.startswith(matcher.flush()) for stop in stops), "text was held for no reason"
    assert wanted is None
    assert shown + matcher.flush() == whole
