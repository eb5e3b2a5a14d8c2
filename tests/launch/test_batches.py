"""Files of chat messages and of OpenAI batch lines, their progress, and resuming them."""

import codecs
import io
import json
import logging
import os
import random
import signal
import sys
from contextlib import closing, suppress

import jsonschema
import pytest
from openai.types import Completion
from openai.types.chat import ChatCompletion
from transformers import AutoTokenizer

from enfilade import ConfigError, EngineClosed
from enfilade.launch.batch import progress
from enfilade.launch.batch.input import InputFile
from enfilade.launch.batch.output import OutputFile
from enfilade.launch.batch.prompter import Prompter
from enfilade.launch.batch.runner import Batch
from enfilade.launch.console import log_to_stderr
from enfilade.runtime.chat.settings import ChatSettings
from enfilade.runtime.results import Output
from tests import oracle
from tests.launch.children import Child
from tests.launch.test_jsonl import read, write
from tests.runtime.chat_models import function

HI = [{"role": "user", "content": "hé"}]
GREEDY = {"temperature": 0, "max_tokens": 4, "ignore_eos": True}
SWITCH = function("switch", {"on": {"type": "boolean"}}, ["on"], additionalProperties=False)


def openai(custom_id, url="/v1/chat/completions", **body):
    return {"custom_id": custom_id, "method": "POST", "url": url, "body": {"model": "any", **body}}


def run(engine, folder, sampling=GREEDY, resume=None):
    """Returns the number of lines that failed."""
    source = InputFile(str(folder / "in"))
    with closing(source), closing(OutputFile(str(folder / "out"), source, resume)) as target:
        return Batch(Prompter(engine, sampling, False), source, target).run()


def test_chat_and_openai_lines_give_the_oracles_answers_however_they_were_saved(engine, roomy_qwen3, tmp_path):
    tokenizer = AutoTokenizer.from_pretrained(roomy_qwen3)
    prompt = tokenizer.apply_chat_template(HI, add_generation_prompt=True, return_dict=False)
    ids = [oracle.greedy(roomy_qwen3, each, count) for each, count in ((prompt, 4), ([7], 2), ([8], 2))]
    chat, *plain = (tokenizer.decode(each, skip_special_tokens=True) for each in ids)
    lines = [{"messages": HI, "custom_id": 0}, openai("a", messages=HI, stream=True, temperature=None)]
    lines.append(openai("b", "/v1/completions", prompt=[[7], [8]], n=2, max_tokens=2))
    clean = "".join(json.dumps(line, ensure_ascii=False) + "\n" for line in lines)
    for content in (clean.encode(), codecs.BOM_UTF8 + ("\n" + clean.rstrip()).replace("\n", "\r\n\r\n").encode()):
        (tmp_path / "in").write_bytes(content)
        assert run(engine, tmp_path, resume=False) == 0
        ours, first, second = read(tmp_path / "out")
        assert (ours["custom_id"], ours["token_ids"]) == (0, ids[0])
        assert ours["message"] == {"role": "assistant", "content": chat}
        for result, name in ((first, "a"), (second, "b")):
            assert (result["custom_id"], result["error"], result["response"]["status_code"]) == (name, None, 200)
        assert ChatCompletion.model_validate(first["response"]["body"]).choices[0].message.content == chat
        choices = Completion.model_validate(second["response"]["body"]).choices
        assert [choice.text for choice in choices] == [plain[0], plain[0], plain[1], plain[1]]
    assert sorted(os.listdir(tmp_path)) == ["in", "out"]


def test_lines_may_force_a_call_or_a_form(engine, tmp_path):
    forced = {"messages": HI, "tools": [SWITCH], "tool_choice": "required", "parallel_tool_calls": False}
    chosen = {"messages": HI, "structured_outputs": {"choice": ["yes", "no"]}}
    write(tmp_path / "in", [forced, openai("a", **forced), chosen])
    assert run(engine, tmp_path, {"max_tokens": 100}) == 0
    ours, theirs, choice = read(tmp_path / "out")
    for message in (ours["message"], theirs["response"]["body"]["choices"][0]["message"]):
        (call,) = message["tool_calls"]
        jsonschema.validate(json.loads(call["function"]["arguments"]), SWITCH["function"]["parameters"])
    assert choice["text"] in ("yes", "no")

    prompter = Prompter(engine, {}, True, settings=ChatSettings("{{ messages[0].content }}<think>{# </think> #}"))
    request = prompter.request("q", structured_outputs=chosen["structured_outputs"])
    assert engine.tokenizer.decode(request.prompt) == "q<think>"
    assert request.params.structured_outputs.after == "</think>"


def test_bad_lines_keep_their_places_and_a_finished_run_needs_no_model(launch, tiny_qwen3, tmp_path):
    bad = {
        "line 2 has the same custom_id": openai("a", messages=HI),
        "url must be one of": openai("b", "/v1/embeddings", input="a"),
        "messages is missing": openai("c"),
        "maximum context length": openai("d", "/v1/completions", prompt=[1] * 600),
    }
    source = write(tmp_path / "in", [openai("a", messages=HI), *bad.values(), openai("z", messages=HI)])
    source.write_text('{"custom_id": "torn\n' + source.read_text())
    flags = "--input", source, "--output", tmp_path / "out", "--max-tokens", 2, "--no-thinking"
    code, _, err = launch("generate", tiny_qwen3, *flags)
    results = read(tmp_path / "out")
    assert code == 1 and "error: 5 of 7 requests failed" in err
    assert [result["custom_id"] for result in results] == [None, "a", "a", "b", "c", "d", "z"]
    assert [result["response"]["status_code"] for result in results] == [400, 200, 400, 400, 400, 400, 200]
    for number, cause in zip((1, 3, 4, 5, 6), ("not JSON", *bad), strict=True):
        message = results[number - 1]["error"]["message"]
        assert message.startswith(f"line {number}: ") and cause in message and message in err
    code, _, err = launch("generate", "./absent", *flags, "--resume")
    assert code == 1 and "error: 5 of 7 requests failed" in err and read(tmp_path / "out") == results


class Flaky:
    """An engine that answers at once with the prompt and the attempt, but may stop, or fail to finish a request."""

    def __init__(self, engine, rng, attempt, risk):
        self.config, self.capacity, self.stats = engine.config, engine.capacity, engine.stats
        self.tokenizer, self._rng, self._attempt, self._risk = engine.tokenizer, rng, attempt, risk
        self._open = []

    def submit(self, requests, sink, bounded):
        (request,) = requests
        if self._rng.random() < self._risk / 2:
            for earlier in self._open:
                earlier(Output("", 0, 1, finish_reason="error", error=EngineClosed("stopped")))
            raise EngineClosed("stopped")
        if self._rng.random() < self._risk and len(self._open) < 3 and request.prompt[0] < 15:
            self._open.append(sink)
        elif self._open and request.prompt[0] >= 15:
            self._risk = 2
            self.submit(requests, sink, bounded)
        else:
            sink(Output(request.request_id, 0, 1, text=f"{request.prompt[0]} {self._attempt}", finish_reason="stop"))


def finished(content):
    """The attempt that answered each prompt, in the whole lines of an output."""
    records = map(json.loads, content.split(b"\n")[:-1])
    texts = (
        each.get("text") or each["response"]["body"]["choices"][0]["text"] for each in records if not each.get("error")
    )
    return [tuple(map(int, text.split())) for text in texts]


@pytest.mark.parametrize("seed", range(20))
def test_interruptions_lose_no_line_and_repeat_none(engine, tmp_path, seed):
    rng, out, known = random.Random(seed), tmp_path / "out", {}
    lines = [openai(str(n), "/v1/completions", prompt=[n]) if seed % 2 else {"prompt": [n]} for n in range(20)]
    write(tmp_path / "in", [*lines[:5], "bad", *lines[5:]])
    for attempt in range(6):
        with suppress(EngineClosed):
            failed = run(Flaky(engine, rng, attempt, 0.3 * (attempt < 5)), tmp_path)
            break
        if out.exists():
            content = out.read_bytes().removesuffix(b"\0\0\0\n")
            if rng.random() < 0.5:  # As after SIGKILL, or a crash of the machine.
                whole = content[: content.rfind(b"\n", 0, rng.randrange(len(content) + 1)) + 1]
                out.write_bytes(whole + rng.choice([content[len(whole) :][:9], b"\0\0\0\n", b""]))
                known = {n: at for n, at in known.items() if n not in dict(finished(content[len(whole) :]))}
                content = whole
            assert all(known.setdefault(number, at) == at for number, at in finished(content))
    results = finished(out.read_bytes())
    assert [number for number, _ in results] == list(range(20)) and set(known.items()) <= set(results)
    assert failed == 1 and len(read(out)) == 21 and sorted(os.listdir(tmp_path)) == ["in", "out"]


def test_only_the_same_run_is_resumed(engine, tmp_path):
    source, out = write(tmp_path / "in", [{"prompt": [n], "custom_id": n} for n in range(20)]), tmp_path / "out"
    with pytest.raises(EngineClosed):
        run(Flaky(engine, random.Random(0), 0, 0.3), tmp_path)
    before = out.read_bytes()

    def kept(**options):
        with closing(InputFile(str(source))) as given, closing(OutputFile(str(out), given, **options)) as target:
            with pytest.raises(ConfigError, match="another run is writing"):
                OutputFile(str(out), given)
            return target.earlier.total

    source.write_bytes(codecs.BOM_UTF8 + source.read_bytes().replace(b"\n", b"\r\n"))
    assert kept(resume=None) == kept(resume=True) == len(finished(before)) > 0
    assert kept(resume=False) == 0
    (tmp_path / "out.resume").write_text('{"format": "enfilade-resume", "version": 3, "run": {}, "results": {}}')
    with pytest.raises(ConfigError, match="not a record that this version reads"):
        kept(resume=True)

    (tmp_path / "out.resume").unlink()
    assert kept(resume=True) == len(finished(before))
    for lines, cause in (([{"prompt": [0], "custom_id": 0}], "more lines"), ([{"prompt": [0]}], "line 1 is no result")):
        write(source, lines)
        with pytest.raises(ConfigError, match=cause):
            kept(resume=True)
    assert out.read_bytes() == before


@pytest.mark.full
def test_the_same_command_resumes_after_sigint_and_sigkill(launch, roomy_qwen3, tmp_path):
    counts = [300 if number % 16 == 15 else 8 for number in range(160)]
    lines = [openai(str(n), "/v1/completions", prompt=[n], max_tokens=count) for n, count in enumerate(counts)]
    source, out, kept = write(tmp_path / "in", lines), tmp_path / "out", []
    command = "generate", roomy_qwen3, "--input", source, "--output", out, "--ignore-eos", "--max-num-seqs", 4
    for number, enough in ((signal.SIGINT, 15), (signal.SIGKILL, 90)):
        with closing(Child(tmp_path, *command)) as child:
            child.until(lambda enough=enough: out.exists() and out.read_bytes().count(b"\n") >= enough)
            if number == signal.SIGINT:
                child.stop(number)
                assert "The same command will resume" in child.log
        kept += [line for line in out.read_bytes().split(b"\n")[:-1] if b"batch_cancelled" not in line]
        assert (tmp_path / "out.resume").exists()
    code, _, err = launch(*command)
    assert code == 0 and "Resuming" in err and set(kept) <= set(out.read_bytes().split(b"\n"))
    results = [(each["custom_id"], each["response"]["body"]["usage"]["completion_tokens"]) for each in read(out)]
    assert results == [(str(number), count) for number, count in enumerate(counts)]


@pytest.mark.parametrize("terminal", [False, True])
def test_progress_is_a_bar_only_on_a_terminal(launch, monkeypatch, terminal):
    monkeypatch.setattr(sys, "stderr", stream := type("Stream", (io.StringIO,), {"isatty": lambda _: terminal})())
    monkeypatch.setattr(progress, "INTERVAL", -1)
    monkeypatch.setenv("TERM", "xterm")
    log_to_stderr()
    with progress.progress(10, 2, bar=True) as show:
        show(5, 1, 100)
        logging.getLogger("enfilade").warning("a bad line")
    shown = stream.getvalue()
    assert "5 of 10 done, 1 failed" in shown and "a bad line\n" in shown and ("\x1b[" in shown) == terminal
