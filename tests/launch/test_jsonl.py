"""`generate --input --output`."""

import codecs
import json
import os
import threading
from contextlib import closing

import pytest
from transformers import AutoTokenizer

from enfilade import ConfigError, EngineClosed
from enfilade.launch.batch import runner as batch
from enfilade.launch.batch.input import MAX_LINE_LENGTH, InputFile
from enfilade.launch.batch.output import OutputFile
from enfilade.launch.batch.prompter import Prompter
from tests import oracle
from tests.checkpoints import VOCAB_SIZE
from tests.launch.clients import make_engine
from tests.waiting import eventually

REQUESTS = [{"prompt": "a\u2028b\x85c 模型", "max_tokens": 3}, {"prompt": [1, 2]}]
TEXT = "".join(json.dumps(request, ensure_ascii=False) + "\n" for request in REQUESTS)


def write(path, requests):
    path.write_text("".join(json.dumps(request) + "\n" for request in requests))
    return path


def read(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def run_batch(engine, folder, requests):
    with closing(InputFile(str(write(folder / "in", requests)))) as source:
        with closing(OutputFile(str(folder / "out"), source, resume=False)) as target:
            batch.Batch(Prompter(engine, {"ignore_eos": True, "max_tokens": None}, False), source, target).run()
        return read(folder / "out")


@pytest.mark.parametrize(
    "content",
    [
        TEXT.encode(),
        TEXT.rstrip().encode(),
        codecs.BOM_UTF8 + TEXT.replace("\n", "\r\n").encode(),
        TEXT.replace("\n", "\r").encode(),
        TEXT.replace("\n", "\n\ufeff").encode(),
        ("\n" + TEXT.replace("\n", " \n \t\n")).encode(),
        TEXT.encode("utf-16"),
        codecs.BOM_UTF16_BE + TEXT.encode("utf-16-be"),
        TEXT.replace(": 3", ': 3.0, "seed": null').encode(),
    ],
    ids=[
        "plain",
        "no last newline",
        "BOM and CRLF",
        "CR",
        "joined",
        "blank lines",
        "UTF-16",
        "UTF-16 BE",
        "data frame",
    ],
)
def test_files_as_people_save_them(tmp_path, content):
    (tmp_path / "in").write_bytes(content)
    with closing(InputFile(str(tmp_path / "in"))) as source:
        assert repr([request for _, request in source]) == repr(REQUESTS)


def test_broken_utf16_is_refused(tmp_path):
    (tmp_path / "in").write_bytes(TEXT.encode("utf-16") + b"\x00\xd8a\x00")
    with pytest.raises(ConfigError, match="not valid UTF-16"):
        InputFile(str(tmp_path / "in"))


def test_a_pipe_can_be_the_input(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    threading.Thread(target=pipe.write_bytes, args=(TEXT.encode(),), daemon=True).start()
    with closing(InputFile(str(pipe))) as source:
        assert list(source) == list(enumerate(REQUESTS, 1))


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b'{"prompt": "a"', "not JSON"),
        (b'["a"]', 'an object with a "prompt"'),
        (b'{"text": "a"}', 'an object with a "prompt"'),
        (b'{"prompt": "a", "temprature": 0}', "did you mean temperature?"),
        (b'{"prompt": "a", "prompt": "b"}', "'prompt' is there twice"),
        (b'{"prompt": "caf\xe9"}', "column 16 is not UTF-8"),
        (b"[" * 100_000, "nested too deeply"),
        (b" " * (MAX_LINE_LENGTH + 9), "longer than"),
        (b'{"prompt": "a", "messages": []}', "it has both"),
        (b'{"prompt": "a", "tools": []}', "unknown field 'tools'"),
        (b'{"url": "/v1/completions", "body": {}}', "custom_id must be a string"),
        (b'{"custom_id": "a", "method": "GET", "body": {}}', "method must be POST"),
        (b'{"custom_id": "a", "url": "/v1/completions"}', "body must be an object"),
    ],
    ids=range(13),
)
def test_bad_syntax_names_its_line_before_the_model_is_looked_for(launch, tmp_path, line, cause):
    (tmp_path / "in").write_bytes(b'{"prompt": "a"}\r\n\r\n' + line + b'\r\n{"prompt": "b"}')
    warning, error = launch("generate", "./absent", "--input", tmp_path / "in")[2].splitlines()
    assert "1 of 3 lines are bad" in warning and "line 3: " in warning and cause in warning and "./absent" in error
    with closing(InputFile(str(tmp_path / "in"))) as source:
        assert list(source)[2] == (4, {"prompt": "b"})


@pytest.mark.parametrize(
    ("source", "target", "cause"),
    [
        ("missing", "old", "cannot read missing: No such file"),
        (".", "old", "cannot read .: Is a directory"),
        ("empty", "old", "holds no requests"),
        ("old", "new", "old, line 1: not JSON"),
        ("in", "in", "is the input too"),
        ("in", "link", "is the input too"),
        ("in", "missing/out", "cannot write missing/out: No such file"),
        ("in", ".", "cannot write .: Is a directory"),
        ("in", "old", "old is there already"),
        ("in", "new", "there is no folder ./absent"),
    ],
)
def test_a_run_that_cannot_start_changes_no_file(launch, tmp_path, monkeypatch, source, target, cause):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "link").hardlink_to(write(tmp_path / "in", REQUESTS))
    (tmp_path / "old").write_text("earlier results")
    (tmp_path / "empty").write_text("\n")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    code, _, err = launch("generate", "./absent", "--input", source, "--output", target)
    assert code == 2 and cause in err
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_results_are_in_order_and_flags_are_defaults(launch, tiny_qwen3, tmp_path):
    tokenizer = AutoTokenizer.from_pretrained(tiny_qwen3)
    requests = [{"prompt": [7, 8], "max_tokens": 30}, {"prompt": "héllo"}, {"prompt": [9], "max_tokens": 1}]
    requests += [{"prompt": [3, 4], "temperature": 1, "n": 2, "seed": 5, "logprobs": 2, "prompt_logprobs": 0}]
    source, target = write(tmp_path / "in", requests), write(tmp_path / "out", [{"old": "x" * 10_000}])
    flags = "--temperature", 0, "--max-tokens", 5, "--no-resume"
    assert launch("generate", tiny_qwen3, "--input", source, "--output", target, *flags)[:2] == (0, "")
    *plain, scored = read(target)
    for result, prompt, count in zip(plain, ([7, 8], tokenizer.encode("héllo"), [9]), (30, 5, 1), strict=True):
        ids = oracle.greedy(tiny_qwen3, prompt, count)
        text = tokenizer.decode(ids, skip_special_tokens=True)
        assert result == {"text": text, "token_ids": ids, "finish_reason": "length"}

    first, second = scored["outputs"]
    assert first.items() <= scored.items() and first["token_ids"] != second["token_ids"]
    table = oracle.logprobs(tiny_qwen3, [3, 4, *second["token_ids"]])
    assert [entry["logprob"] for entry in scored["prompt_logprobs"]] == [
        None,
        pytest.approx(table[0, 4].item(), abs=1e-3),
    ]
    for entry, token, line in zip(second["logprobs"], second["token_ids"], table[1:-1], strict=True):
        assert (entry["token_id"], entry["logprob"]) == (token, pytest.approx(line[token].item(), abs=1e-3))
        assert list(map(int, entry["top"])) == line.topk(2).indices.tolist()


def test_a_bad_line_costs_the_others_nothing(launch, tiny_qwen3, tmp_path):
    bad = {
        "600 tokens": {"prompt": [1] * 600},
        "temperature": {"prompt": "a", "temperature": -1},
        "the prompt must be": {"prompt": None},
        "not valid Unicode": {"prompt": "\ud800"},
        "no token is allowed": {"prompt": "a", "min_tokens": 1, "stop_token_ids": list(range(VOCAB_SIZE))},
    }
    source = write(tmp_path / "in", [{"prompt": [5]}, *bad.values(), {"prompt": [6]}])
    code, out, err = launch("generate", tiny_qwen3, "--input", source, "--temperature", 0, "--max-tokens", 4)
    first, *errors, last = map(json.loads, out.splitlines())
    assert code == 1 and "error: 5 of 7 requests failed" in err
    assert [first["token_ids"], last["token_ids"]] == [oracle.greedy(tiny_qwen3, [token], 4) for token in (5, 6)]
    for number, (cause, result) in enumerate(zip(bad, errors, strict=True), 2):
        assert result["error"].startswith(f"line {number}: ") and cause in result["error"]


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
def test_a_full_disk_is_one_line(launch, tiny_qwen3, tmp_path):
    source = write(tmp_path / "in", REQUESTS)
    code, _, err = launch("generate", tiny_qwen3, "--input", source, "--output", "/dev/full")
    assert code == 1 and err.endswith("error: cannot write /dev/full: No space left on device\n")


def test_a_long_file_fills_the_batch_but_not_the_queue(tiny_qwen3, tmp_path, monkeypatch):
    """The slow first line holds up the writing of the others, not their running."""
    with closing(make_engine(tiny_qwen3, max_num_seqs=8)) as engine:
        submit, queued = engine.submit, []

        def counting(*arguments, **keywords):
            queued.append(engine.stats().running + engine.stats().waiting)
            return submit(*arguments, **keywords)

        monkeypatch.setattr(engine, "submit", counting)
        counts = [200] + [20] * 63
        results = run_batch(engine, tmp_path, [{"prompt": [1], "max_tokens": count} for count in counts])
        assert [len(result["token_ids"]) for result in results] == counts
        assert max(queued) < 24 and engine.stats().steps < 260

        monkeypatch.setattr(batch, "MAX_HELD_BYTES", 1)
        steps = engine.stats().steps
        assert len(run_batch(engine, tmp_path, [{"prompt": [1], "max_tokens": count} for count in counts])) == 64
        assert engine.stats().steps - steps > 260, "the limit on waiting results held nothing back"


def test_finished_results_outlive_the_engine(roomy_qwen3, tmp_path):
    endless = {"prompt": [1]}
    with closing(make_engine(roomy_qwen3, max_num_seqs=4)) as engine:

        def stop():
            eventually(lambda: engine.stats().steps > 100)
            engine.close()

        threading.Thread(target=stop, daemon=True).start()
        with pytest.raises(EngineClosed):
            run_batch(engine, tmp_path, [endless, {"prompt": [2], "max_tokens": 3}, endless])
    unfinished, finished = read(tmp_path / "out")
    assert unfinished["error"] == "line 1: not finished: the engine is shut down"
    assert len(finished["token_ids"]) == 3
