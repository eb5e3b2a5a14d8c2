"""`launch bench all` beside vLLM: a tiny Enfilade on the CPU, and a stand-in for vLLM whose times are known."""

import json
import random
import shutil
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import torch

from enfilade.launch.tools.bench.suite.figures import Sizes
from enfilade.launch.tools.bench.suite.page import BEGIN, END, read_results, table
from enfilade.launch.tools.bench.suite.run import run_suite
from enfilade.launch.tools.bench.suite.versus import run
from enfilade.launch.tools.bench.suite.versus.child import Report
from enfilade.launch.tools.bench.suite.versus.engines import RandomWeights
from enfilade.launch.tools.bench.suite.versus.matchups import MATCHUPS, Matchup
from enfilade.launch.tools.bench.suite.versus.table import Line, comparison
from enfilade.launch.tools.bench.suite.versus.work import Load, Prefill, Steps
from enfilade.runtime.config.options import EngineOptions
from enfilade.runtime.config.resolve import resolve
from tests.checkpoints import TINY
from tests.launch.children import alive
from tests.runtime.drafters.tiny import save, tiny_config
from tests.waiting import eventually

HERE = Path(__file__).parent
STEPS, PREFILL, LOAD = Steps(2, 20), Prefill(30, repeats=3), Load("load", 8, prompt=(10, 10), answer=(5, 5))


@pytest.fixture
def stand_in(tmp_path, monkeypatch):
    """Installs it, and returns a function that reads its notes."""
    monkeypatch.syspath_prepend(HERE / "stand_in")
    monkeypatch.setenv("PYTHONPATH", ":".join(sys.path))
    monkeypatch.setenv("STAND_IN_NOTES", str(notes := tmp_path / "notes"))
    return lambda: [json.loads(line) for line in notes.read_text().splitlines()]


@pytest.fixture
def tiny(tmp_path):
    config = TINY | {"model_type": "qwen3", "architectures": ["Qwen3ForCausalLM"]}
    limits = {"max_model_len": 200, "max_num_seqs": 8, "token_ids": range(10, 300)}
    return Matchup("Tiny", save(tmp_path / "tiny", config), (STEPS,), (STEPS, PREFILL, LOAD), **limits)


@pytest.fixture
def measure(tmp_path, monkeypatch):
    """Returns the stored lines, each engine's errors, and whether the part failed."""

    def measure(matchup):
        monkeypatch.setitem(MATCHUPS, "vllm-dense", matchup)
        _, failed = run_suite(["vllm-dense"], file := tmp_path / "figures.json", Sizes())
        details = read_results(file)["parts"]["vllm-dense"]["details"]
        errors = {name: engine["errors"] for name, engine in details["engines"].items()}
        return [Line(**line) for line in details["lines"]], errors, bool(failed)

    return measure


def test_both_engines_are_timed_and_vllm_stays_on_this_machine(tiny, stand_in, measure, monkeypatch, capfd):
    monkeypatch.setenv("VLLM_HOST_IP", "localhost")
    lines, errors, failed = measure(tiny)
    assert not failed and errors == {"enfilade": {}, "vllm": {}} and all(line.enfilade > 0 for line in lines)
    assert [line.vllm for line in lines] == pytest.approx([4, 1000 + 0.3 + 4, 40 / (1 + 80e-5 + 20e-3)])
    start, redrawn, *calls = stand_in()
    assert start["options"] == tiny.options | {"skip_tokenizer_init": True} and redrawn == {"redrawn": True}
    quiet = {"VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1", "HF_HUB_OFFLINE": "1", "VLLM_HOST_IP": "127.0.0.1"}
    assert {name: start["environment"][name] for name in quiet} == quiet
    assert start["listening"] == ["127.0.0.1"]
    assert calls[0]["prompts"][0] == random.Random("step_2x20").choices(range(10, 300), k=20)
    assert "vLLM logs" in (printed := capfd.readouterr()).err and not printed.out
    eventually(lambda: not psutil.pid_exists(start["core"]) or not alive(psutil.Process(start["core"])))


@pytest.mark.full
def test_both_engines_force_their_rounds(tiny, stand_in, measure, tmp_path):
    drafter = save(tmp_path / "drafter", tiny_config("dflash"))
    (line,), _, failed = measure(replace(tiny, work=(STEPS,), dflash=drafter, drafts=3, temperature=1.0))
    start, _, call, *_ = stand_in()
    forced = {"rejection_sample_method": "synthetic", "synthetic_acceptance_length": 1.0}
    assert start["options"]["speculative_config"].items() > (forced | {"num_speculative_tokens": 3}).items()
    assert call["params"][0] == {"max_tokens": 16, "temperature": 1.0, "ignore_eos": True, "detokenize": False}
    assert not failed and line.enfilade > 0


@pytest.mark.full
def test_a_line_or_an_engine_that_fails_takes_no_other_with_it(tiny, stand_in, measure, monkeypatch):
    monkeypatch.setenv("STAND_IN_FAULT", "lines")
    lines, errors, failed = measure(replace(tiny, work=(PREFILL, Steps(1, 500), LOAD)))
    timed = [(line.enfilade is not None, line.vllm is not None) for line in lines]
    assert failed and timed == [(True, False), (False, True), (True, False)]
    assert list(errors["enfilade"]) == ["step_1x500"] and "lengths" in errors["vllm"]["prefill_30"]
    assert errors["vllm"]["engine"] == "its process ended with code 9"

    monkeypatch.setenv("STAND_IN_FAULT", "start")
    (line,), errors, failed = measure(replace(tiny, work=(PREFILL,)))
    assert failed and line.enfilade and errors["vllm"] == {"engine": "RuntimeError: no room for the KV cache"}


def test_vllms_weights_are_drawn_as_enfilades_are():
    torch.manual_seed(0)
    model = torch.nn.ModuleDict({"proj": torch.nn.Linear(400, 300), "norm": torch.nn.RMSNorm(8)})
    for parameter in model.parameters():
        parameter.data.uniform_(-1e-3, 1e-3)
    RandomWeights.draw_like_enfilade(SimpleNamespace(get_model=lambda: model))
    assert model["proj"].weight.std().item() == pytest.approx(1 / 20, rel=0.02) and model["norm"].weight.eq(1).all()


@pytest.mark.parametrize("matchup", MATCHUPS.values(), ids=MATCHUPS)
def test_the_real_work_fits_its_limits(matchup):
    config = resolve(EngineOptions.from_keywords(matchup.folder, device="cpu", **matchup.options))
    assert matchup.token_ids[-1] < config.model.vocab_size and set(matchup.headline) <= set(matchup.work)

    def generate(prompts, lengths):
        assert max(map(len, prompts)) + max(lengths) <= matchup.max_model_len
        assert isinstance(work, Load) or len(prompts) <= matchup.max_num_seqs
        return max(lengths)

    for work in matchup.work:
        work.measure(generate, matchup.token_ids)


@pytest.fixture
def bench_all(launch, tmp_path, monkeypatch):
    """The command, with engines that give each line in turn the figure that `.speeds` has for it."""

    def report_speeds(engine, matchup, on_report):
        figures = {}
        for work, figure in zip(matchup.work, command.speeds[engine], strict=False):
            if isinstance(figure, BaseException):
                raise figure
            figures = figures | {work.name: figure}
            on_report(engine, Report("0.26.0", figures=figures))

    monkeypatch.setattr(run, "_run", report_speeds)
    monkeypatch.setattr(run, "find_spec", lambda name: name in command.speeds)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "card")
    for name in "page.md", "README.md":
        (tmp_path / name).write_text(f"Before\n{BEGIN}\nstale\n{END}\nAfter")
    pages = "--page", tmp_path / "page.md", "--headline", tmp_path / "README.md"
    command = partial(launch, "bench", "all", "--out", tmp_path, *pages, "--only")
    command.speeds = {"enfilade": [2.0, 8.0, 20.0, 50.0, 6000.0], "vllm": [4.0, 10.0, 19.95, 40.0, 5000.0]}
    return command


def test_the_headline_has_its_chosen_lines_and_every_one_that_is_lost(bench_all, tmp_path):
    code, out, _ = bench_all("vllm-moe")
    page, readme = (tmp_path / "page.md").read_text(), (tmp_path / "README.md").read_text()
    assert code == 0 and out.strip() in page and readme.startswith("Before\n") and readme.endswith("\nAfter")
    for text in page, readme:
        assert "| Qwen3-30B-A3B | Step, 1 x 4,096 tokens | 2.00 ms | 4.00 ms | 2.00 |" in text
        assert "| Step, 64 x 1,024 tokens | 20.0 ms | 19.9 ms | **0.997, vLLM wins** |" in text
        assert "| Prefill of 4,096 tokens | 50.0 ms | 40.0 ms | **0.80, vLLM wins** |" in text
        assert "| 6,000 tokens/s | 5,000 tokens/s | 1.20 |" in text
        assert f"Enfilade {run._own_version()} and vLLM 0.26.0, in turn on one card with" in text
    assert "8 x 1,024" in page and "8 x 1,024" not in readme


def test_no_old_figure_of_vllms_stands_beside_a_new_one(bench_all, tmp_path):
    assert bench_all("vllm-moe,vllm-drafts")[0] == 0
    bench_all.speeds = {"enfilade": [1.5, 7.0, 18.0]}
    assert bench_all("vllm-drafts")[0] == 0
    readme = (tmp_path / "README.md").read_text()
    assert "forced | Step, 1 x 4,096 tokens | 1.50 ms | not timed |  |" in readme
    drafts, moe = (line for line in readme.splitlines() if line.startswith("- "))
    assert drafts.endswith("vLLM was not timed, because it was not installed.") and "and vLLM 0.26.0" in moe


def test_an_interrupted_run_keeps_what_it_has_measured(bench_all, tmp_path, monkeypatch):
    assert "has no figures to show" in bench_all("none")[2]
    assert bench_all("vllm-moe")[0] == 0
    bench_all.speeds = {"enfilade": [1.5, KeyboardInterrupt()], "vllm": []}
    with pytest.raises(KeyboardInterrupt):
        run_suite(["vllm-moe"], tmp_path / "figures.json", Sizes())
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert bench_all("none")[0] == 0
    page = (tmp_path / "page.md").read_text()
    assert "| 1.50 ms | not timed |  |" in page and page.count(" ms") == 1 and "vLLM was not timed." in page


def test_a_line_that_only_vllm_finished_is_lost():
    lines = [Line("a", "Won", "ms", False, 1, 2), Line("b", "Failed", "ms", False, None, 2)]
    engines = {"enfilade": {"version": "1", "errors": {"b": "?"}}, "vllm": {"version": "2", "errors": {}}}
    details = {"model": "M", "lines": [line._asdict() for line in lines], "engines": engines}
    text = comparison({"m": {"details": details, "machine": "a GPU", "versions": {"torch": "3"}}}, headline=True)
    assert "| M | Failed | not timed | 2.00 ms | **vLLM wins** |" in text and "Won" not in text
    assert text.endswith("Enfilade failed where it is not timed.")


def test_the_first_releases_figures_stay_whole(bench_all, tmp_path):
    old = read_results(Path(shutil.copy(HERE / "version_1" / "figures.json", tmp_path)))
    code, out, _ = bench_all("vllm-moe")
    new = read_results(tmp_path / "figures.json")
    assert code == 0 and new["parts"].pop("vllm-moe") and new == old and len(old["parts"]) == 9
    assert table(old) in out and "| Qwen3-4B, batch 1 at 4,096 tokens |" in table(old)
