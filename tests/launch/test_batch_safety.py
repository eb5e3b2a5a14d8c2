"""A batch's results are never destroyed or mixed."""

import errno
import json
import os
import re
import shutil

import pytest

from enfilade import EngineClosed
from enfilade.launch.batch.input import InputFile
from enfilade.launch.batch.output import OutputFile
from tests.checkpoints import edit_json, nudge_one_weight
from tests.launch.test_jsonl import read, write

COMMAND = "--input", "in", "--output", "out", "--max-tokens", 3, "--max-num-seqs", 1


@pytest.fixture
def generate(launch, copy, tmp_path, monkeypatch):
    """Runs in a folder that holds the model `copy`, and six requests."""
    monkeypatch.chdir(tmp_path)
    write(tmp_path / "in", [{"prompt": [number]} for number in range(6)])

    def run(*flags, model="copy", interrupted=False):
        def write_three(self, line, write=OutputFile.write):
            if (tmp_path / "out").exists() and len(read(tmp_path / "out")) == 3:
                raise EngineClosed("interrupted")
            write(self, line)

        with monkeypatch.context() as patch:
            if interrupted:
                patch.setattr(OutputFile, "write", write_three)
            code, _, err = launch("generate", model, *COMMAND, *flags)
        assert not interrupted or (code == 1 and (tmp_path / "out.resume").exists())
        return code, err.splitlines()[-1]

    return run


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file()}


@pytest.mark.parametrize(
    ("first", "change", "part"),
    [
        (["--load-format", "dummy"], None, "weights"),
        ([], nudge_one_weight, "weights"),
        ([], lambda model: edit_json(model / "config.json", rms_norm_eps=0.1), "config.json"),
        ([], lambda model: edit_json(model / "generation_config.json", top_k=1), "generation_config.json"),
        ([], lambda model: (model / "chat_template.jinja").write_text("{{ 1 }}"), "tokenizer"),
        ([], lambda model: write(model.parent / "in", [{"prompt": [9]}] * 6), "input"),
        (["--override-generation-config", '{"top_k": 1}'], None, "generation_config.json"),
        (["--hf-overrides.rope_theta", 7], None, "config.json"),
        (["--logprobs-mode", "raw_logits"], None, "--logprobs-mode"),
        (["--batch-invariant"], None, "--batch-invariant"),
        (["--dtype", "bfloat16"], None, "--dtype"),
        ([], lambda model: write(model.parent / "out", [{"finish_reason": "stop"}] * 4), "first result"),
        (["--top-k", 2], None, "sampling flags"),
        (["--chat"], None, "chat flags"),
    ],
)
def test_another_runs_results_are_neither_carried_on_nor_replaced(generate, copy, tmp_path, first, change, part):
    generate(*first, interrupted=True)
    if change:
        change(copy)
    before = contents(tmp_path)
    for flags in ([], ["--resume"]):
        code, last_line = generate(*flags)
        assert code == 2 and f"differs in its {part}; give another output, or --no-resume" in last_line
    assert contents(tmp_path) == before


def test_a_record_from_before_batch_invariance_is_of_a_run_without_it(generate, tmp_path):
    generate(interrupted=True)
    record = json.loads((tmp_path / "out.resume").read_text())
    del record["run"]["--batch-invariant"]
    (tmp_path / "out.resume").write_text(json.dumps(record))
    assert "differs in its --batch-invariant;" in generate("--batch-invariant")[1]
    assert generate()[0] == 0


@pytest.mark.parametrize("model", ["copy/", "./copy", "moved"])
def test_the_same_run_resumes_however_its_model_is_spelt_and_laid_out(generate, copy, tmp_path, model):
    generate(interrupted=True)
    begun = (tmp_path / "out").read_bytes()
    shutil.copytree(copy, tmp_path / "moved", copy_function=shutil.copyfile)
    flags = "--dtype", "float32", "--load-format", "safetensors", "--block-size", 4, "--spec-method", "ngram"
    assert generate(*flags, model=model)[0] == 0
    assert (tmp_path / "out").read_bytes().startswith(begun) and len(read(tmp_path / "out")) == 6


@pytest.mark.parametrize("finished", [False, True])
def test_an_output_that_is_there_is_replaced_only_on_request(generate, tmp_path, finished):
    (tmp_path / "out").write_text("" if finished else "my notes\n")
    assert not finished or generate()[0] == 0
    before = contents(tmp_path)
    code, last_line = generate()
    assert code == 2 and "--no-resume to replace it" in last_line and contents(tmp_path) == before
    assert generate("--no-resume")[0] == 0
    assert len(read(tmp_path / "out")) == 6 and contents(tmp_path)["out"] != before["out"]


def test_an_output_that_appears_while_the_model_loads_is_left_alone(generate, tmp_path, monkeypatch):
    from enfilade.launch.batch.runner import Batch

    monkeypatch.setattr(Batch, "run", lambda self, run=Batch.run: (tmp_path / "out").write_text("x\n") and run(self))
    code, last_line = generate()
    assert code == 2 and "another program" in last_line and (tmp_path / "out").read_text() == "x\n"


def test_numbers_that_the_model_may_see_stay_as_typed(tmp_path):
    tool = '[{"type": "function", "function": {"name": "f", "parameters": {"maximum": 20.0}}}]'
    own = f'"messages": [{{"role": "tool", "content": {{"degrees": 20.0}}}}], "tools": {tool}'
    lines = f'{{{own}, "custom_id": 20.0, "n": 2.0}}\n{{"custom_id": "a", "body": {{{own}, "stop_token_ids": [2.0]}}}}'
    (tmp_path / "in").write_text(lines)
    source = InputFile(str(tmp_path / "in"))
    assert "\n".join(json.dumps(line) for _, line in source) == lines.replace("2.0", "2")
    source.close()


def test_a_full_disk_gives_its_cause_and_leaves_no_litter(launch, generate, tmp_path, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fsync", full)
    code, _, err = launch("generate", "copy", *COMMAND)
    assert code == 1 and "None" not in err and f"cannot write {tmp_path}/out.resume: No space left on device" in err
    assert sorted(contents(tmp_path)) == ["in", "out"]


@pytest.mark.parametrize("shortened_by", [["--max-model-len", 64], ["--num-gpu-blocks-override", 5]])
def test_a_run_whose_answers_were_cut_at_another_context_is_not_carried_on(generate, tmp_path, shortened_by):
    generate(*shortened_by, interrupted=True)
    before = contents(tmp_path)
    code, last_line = generate()
    (earlier,) = re.findall(r"had --max-model-len (\d+),", last_line)
    assert code == 2 and contents(tmp_path) == before
    assert generate("--max-model-len", earlier)[0] == 0


@pytest.mark.parametrize("edit", [lambda _: "my notes", lambda results: results.replace("\n", "\nmy notes\n", 1)])
def test_a_record_that_is_left_over_destroys_no_other_text(generate, tmp_path, edit):
    generate(interrupted=True)
    (tmp_path / "out").write_text(edit((tmp_path / "out").read_text()))
    before = contents(tmp_path)
    code, last_line = generate()
    assert code == 2 and "is no result of this input" in last_line and contents(tmp_path) == before


def test_a_seed_gives_each_line_its_own_which_resuming_keeps(generate, tmp_path):
    write(tmp_path / "in", [{"prompt": [1]}] * 6)
    flags = "--seed", 0, "--temperature", 5, "--ignore-eos"
    generate(*flags, interrupted=True)
    generate(*flags)
    resumed = read(tmp_path / "out")
    generate(*flags, "--no-resume")
    assert read(tmp_path / "out") == resumed and len({tuple(line["token_ids"]) for line in resumed}) == 6
