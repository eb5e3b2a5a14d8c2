"""`launch bench --prompts`: files as people save them, and the speed-up over no drafts."""

import json

import pytest

from enfilade.launch.cli import run
from enfilade.launch.tools.bench import run as bench_run
from enfilade.launch.tools.bench.prompt_file import read_prompts
from enfilade.launch.tools.bench.real_prompts import summarise_requests
from enfilade.launch.tools.bench.timing import Arrival
from enfilade.runtime.errors import ConfigError
from tests.oracle import greedy, random_ids

ASKED = ['Say "hi", s\'il te plaît', "[1] 你好\u2028吗"]


def lines(*records):
    return "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records)


def user(text):
    return [{"role": "user", "content": text}]


def shared(text):
    return {"conversations": [{"from": "human", "value": text}, {"from": "gpt", "value": "No."}]}


FILES = {
    "plain.txt": "\n\n".join(ASKED),
    "no suffix": lines(*({"prompt": text, "max_tokens": 3} for text in ASKED)),
    "strings.jsonl": lines(*ASKED),
    "mt_bench.jsonl": lines(*({"question_id": 1, "turns": [text, "Again."]} for text in ASKED)),
    "list.json": json.dumps(ASKED),
    "alpaca.json": json.dumps([{"instruction": text, "input": "", "output": "x"} for text in ASKED], indent=2),
    "sharegpt.json": json.dumps([shared(ASKED[0]), {"conversations": []}, shared(ASKED[1])], indent=1),
    "sheet.csv": 'id,Prompt\n1,"Say ""hi"", s\'il te plaît"\n,\n2,[1] 你好\u2028吗\n',
    "gaps.csv": '\nid;text\n1;"Say ""hi"", s\'il te plaît"\n \n2;[1] 你好\u2028吗\n',
    "europe.CSV": 'id;text\n1;"Say ""hi"", s\'il te plaît"\n2;[1] 你好\u2028吗\n',
}


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")])
def test_files_are_read_as_people_save_them(tmp_path, name, encoding, newline):
    (tmp_path / name).write_text(FILES[name], encoding=encoding, newline=newline)
    assert [prompt.text for prompt in read_prompts(tmp_path / name, 9)] == ASKED


def test_conversations_lose_their_answers_and_ids_stay_ids(tmp_path):
    answered = [*user("a"), {"role": "assistant", "content": "b"}]
    records = {"messages": answered}, {"url": "/v1/chat/completions", "body": {"messages": user("c")}}, [1, 2], "unread"
    (tmp_path / "in.jsonl").write_text(lines(*records))
    found = [prompt.messages or prompt.ids for prompt in read_prompts(tmp_path / "in.jsonl", 3)]
    assert found == [user("a"), user("c"), [1, 2]]


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.txt", b" \n\n", "holds no prompts"),
        ("a.json", b"[]", "holds no prompts"),
        ("a.txt", b"caf\xe9 au lait", "not text in UTF-8 or UTF-16"),
        ("a.parquet", b"PAR1\x15\x00\x15", "not text"),
        ("a.jsonl", b'{"prompt": "a"}\n\n{"prompt": "b"', "line 3: not JSON"),
        ("a.jsonl", b'{"prompt": "a"}\n{"query": "b"}', "line 2: a prompt must be .* one of: messages"),
        ("a.json", b'["a", ""]', "item 2: a prompt must be"),
        ("a.csv", b"What is this?\n", "must name a column"),
        ("a.csv", b"prompt\nWell, then\n", "line 2: it has 2 columns"),
    ],
)
def test_a_bad_file_is_refused_by_its_line(tmp_path, name, content, cause):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(ConfigError, match=cause):
        read_prompts(tmp_path / name, 9)


def test_decoding_time_leaves_out_the_gaps_and_counts_overlaps_once():
    rows = [[(1, 1), (3, 4)], [(2, 1), (4, 2), (5, 3)], [(8, 1), (9, 6)]]
    timing = summarise_requests([0, 0, 3], [[Arrival(*each) for each in row] for row in rows], [10, 20, 30])
    assert (timing.decode_tokens_per_s, timing.overall_tokens_per_s) == (10 / 5, 13 / 9)
    assert (timing.tokens_per_step, timing.first_token_ms, timing.mean_context) == (2.5, 2000, 21.25)


def test_the_speed_up_is_over_an_engine_with_no_drafter(tiny_qwen3, tmp_path, monkeypatch, capsys):
    engines, close = [], bench_run.LLM.close
    monkeypatch.setattr(bench_run, "copy_bandwidth", lambda device: 1e9)
    monkeypatch.setattr(bench_run.LLM, "close", lambda llm: (engines.append(llm.engine.config), close(llm)))
    prompts = [random_ids(seed, 8 + seed) for seed in range(3)]
    (tmp_path / "in.jsonl").write_text(lines(*prompts))
    flags = ["--prompts", str(tmp_path / "in.jsonl"), "--json", str(tmp_path / "out"), "--output-len", "40"]
    drafter = '{"method": "ngram", "num_speculative_tokens": 3}'
    assert run(["bench", str(tiny_qwen3), *flags, "--batch-sizes", "2", "--speculative-config", drafter]) == 0
    report = json.loads((tmp_path / "out").read_text())
    (result,), plain = report["results"], report["results"][0]["no_drafts"]
    assert [config.max_drafts for config in engines] == [3, 0]
    assert (report["version"], report["prompts"], report["context_len"], report["notes"]) == (1, 3, 9, [])
    assert plain["timed_steps"] == round(sum(len(greedy(tiny_qwen3, prompt, 40)) - 1 for prompt in prompts) / 3)
    assert result["tokens_per_step"] > plain["tokens_per_step"] == 1
    assert result["speed_up"] == result["overall_tokens_per_s"] / plain["overall_tokens_per_s"]
    assert f"{result['speed_up']:.2f}" in capsys.readouterr().out.splitlines()[-1]


@pytest.mark.parametrize(
    ("records", "flags", "cause"),
    [
        (["a"], ["--batch-sizes", "2"], "needs at least that many prompts, not 1"),
        (["a"], ["--context-len", "9"], "cannot go with --prompts"),
        (["a"], ["--num-prompts", "0"], "--num-prompts must be"),
        (["a"], ["--prompts", "absent"], "cannot read absent"),
        ([[1], [301]], [], "line 2: token ids must be from 0 to 300"),
        (["a", "b" * 500], [], "line 2: its 5"),
        ([{"messages": [{"role": "nobody"}]}], [], "in.jsonl, line 1: "),
    ],
)
def test_bad_prompts_are_refused_before_any_work(tiny_qwen3, tmp_path, monkeypatch, caplog, records, flags, cause):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delattr(bench_run, "copy_bandwidth")
    (tmp_path / "in.jsonl").write_text(lines(*records))
    assert run(["bench", str(tiny_qwen3), "--prompts", "in.jsonl", *flags]) == 2
    assert cause in caplog.text
