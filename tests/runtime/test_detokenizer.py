import random

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer as Core
from tokenizers import decoders, models
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from enfilade.runtime.chat.tokenizer import Tokenizer
from enfilade.runtime.driver.answers import Answer
from enfilade.runtime.driver.detokenizer import Detokenizer
from enfilade.runtime.driver.requests import Request
from enfilade.runtime.driver.seqs import Progress, Seq
from enfilade.runtime.driver.stops import StopStrings
from enfilade.runtime.loader.hub import locate
from enfilade.runtime.sampling.params import SamplingParams
from enfilade.runtime.steps import RowParams
from tests.checkpoints import SMOL

TEXT = "部屋の扉が一列に並ぶ 👩‍👩‍👧 — naïve 𠮷野家 \ufffd 🇫🇷 done."


@pytest.fixture(scope="module")
def smol():
    return Tokenizer(locate(SMOL))


def streamed(tokenizer, ids, prompt=()):
    text = Detokenizer(tokenizer, prompt, ())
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
        assert streamed(smol, ids) == smol.hf.decode(ids)


def test_a_token_that_was_seen_before_takes_no_decode(smol, monkeypatch):
    ids = smol.encode(TEXT)
    assert streamed(smol, ids, prompt=ids) == TEXT
    monkeypatch.setattr(smol, "_decoder", None)
    assert streamed(smol, ids, prompt=ids) == TEXT


def test_sentencepiece_keeps_its_spaces_and_byte_fallback(tmp_path):
    pieces = ["▁", "▁Hello", "▁world", *(f"<0x{byte:02X}>" for byte in range(256))]
    core = Core(models.BPE({piece: i for i, piece in enumerate(pieces)}, [], byte_fallback=True))
    core.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    )
    ids = [2, 0, 0, *(3 + byte for byte in ("扉👧" * 20).encode()), 1]
    core.save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "tokenizer_config.json").write_text('{"tokenizer_class": "PreTrainedTokenizerFast"}')
    tokenizer = Tokenizer(tmp_path)
    assert streamed(tokenizer, ids, prompt=[1]) == " world  " + "扉👧" * 20 + " Hello"
    assert streamed(tokenizer, ids) == core.decode(ids)


def chat_content(tokenizer, ids, messages=({"role": "user", "content": "Hello"},), **options):
    """The content of an answer that the engine decodes a token at a time."""
    turn = tokenizer.open_chat(messages, **options)
    request = Request(turn.ids, turn.params(SamplingParams()))
    answer, parser = Answer(request, 0, Seq(list(turn.ids), RowParams(2, 999)), tokenizer, print), turn.parser()
    texts = [answer.advance(Progress(answer.seq, [token], None)).text for token in ids]
    texts.append(answer.end(None).text)
    return "".join(parser.feed(text).content for text in texts) + parser.feed("", last=True).content


@pytest.mark.parametrize("kind", ["byte level", "byte fallback", "metaspace"])
def test_a_chats_content_is_what_transformers_decodes(smol, tmp_path, kind):
    tokenizer = smol
    words = [
        smol.encode(each) for each in (" Hello", "  ", "\n", "扉👧", " .", " n't", "<|im_start|>", "<|endoftext|>")
    ]
    if kind != "byte level":
        pieces = ["▁", "▁▁", "▁Hello", "lo", "▁.", "\n", "<s>", *(f"<0x{byte:02X}>" for byte in range(256))]
        core = Core(models.BPE({piece: i for i, piece in enumerate(pieces)}, [], byte_fallback=True))
        llama = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
        core.decoder = decoders.Sequence(llama) if kind == "byte fallback" else decoders.Metaspace()
        hf = PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<s>")
        hf.chat_template = "{% for m in messages %}<s>{{ m.content }}{% endfor %}"
        hf.save_pretrained(tmp_path)
        tokenizer = Tokenizer(tmp_path)
        words = [[token] for token in range(7)] + [[7 + byte for byte in "扉👧".encode()]]
        begun = [{"role": "assistant", "content": "Hello"}]
        assert chat_content(tokenizer, [2], begun, continue_final_message=True, add_generation_prompt=False) == " Hello"
    reference, rng = AutoTokenizer.from_pretrained(tokenizer.folder), random.Random(0)
    for _ in range(100):
        ids = [token for word in rng.choices(words, k=rng.randrange(1, 6)) for token in word]
        assert chat_content(tokenizer, ids) == reference.decode(ids, skip_special_tokens=True), ids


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
        assert any(stop.startswith(matcher.held) for stop in stops), "text was held for no reason"
    assert wanted is None
    assert shown + matcher.flush() == whole
