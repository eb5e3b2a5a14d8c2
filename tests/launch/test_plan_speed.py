"""The times that `launch plan` predicts, and how links change its ranking."""

import json
import random
import shlex
from pathlib import Path

import numpy as np
import pytest
import torch

from enfilade.launch.tools.doctor.report import read_measurements, write_report
from enfilade.launch.tools.plan.fabric import interpolate, measured_gpu, usual_fabric, with_measurements
from enfilade.launch.tools.plan.gpus import GPU_SPECS
from enfilade.launch.tools.plan.prediction import StageCost
from enfilade.launch.tools.shapes import SHAPES
from enfilade.parallel.collectives import Mesh
from enfilade.runtime.config.options import EngineOptions
from enfilade.runtime.config.resolve import configure
from enfilade.runtime.errors import ConfigError
from enfilade.runtime.loader.model_info import model_info_for
from enfilade.runtime.loader.weights import Survey
from enfilade.runtime.rank.stage import Stage
from tests.launch.doctor_reports import h100s

QWEN, STORED = SHAPES / "qwen3-4b", Path(__file__).with_name("doctor-v1.json")


@pytest.fixture
def plan(launch, tmp_path):
    def run(line):
        """The predictions by DP, PP and TP, best first, and the text."""
        code, out, err = launch("plan", QWEN, *shlex.split(line), "--json", tmp_path / "plan.json")
        assert code == 0, err
        layouts = json.loads((tmp_path / "plan.json").read_text())["layouts"]
        ranked = sorted((each for each in layouts if "place" in each), key=lambda each: each["place"])
        assert [each["command"] for each in ranked] == [line for line in out.splitlines() if line.startswith("launch ")]
        return {(each["dp"], each["pp"], each["tp"]): each["predicted"] for each in ranked}, out

    return run


def best(planned):
    return next(iter(planned[0]))


@pytest.mark.parametrize(
    ("shape", "all_reduces", "active_weights"), [("qwen3-4b", 73, 3.6e9), ("qwen3-30b-a3b", 97, 3.3e9 - 0.62e9)]
)
def test_a_stages_work_is_the_published_models(shape, all_reduces, active_weights):
    """The weights are from the models' cards, without the embedding and the head."""
    options, survey = EngineOptions(SHAPES / shape), Survey(torch.bfloat16)
    config = configure(options, model_info_for(options), "cuda", 1, "bfloat16")
    cost = StageCost(config, 0, Stage.build(config, Mesh(config.parallel_state(0)), survey), survey)
    assert cost.all_reduces == all_reduces and cost.layer_weights == pytest.approx(active_weights, rel=0.02)


def test_tp_wins_over_nvlink_and_not_over_pcie(plan):
    line = "--gpus 4 --gpu h100-80gb"
    assert best(plan(line)) == best(plan(f"{line} --rank-by prefill")) == (1, 1, 4)
    assert best(plan(f"{line} --link pcie")) == best(plan(f"{line} --link pcie --rank-by prefill")) == (1, 4, 1)


def test_a_slow_network_costs_the_time_of_one_copy_of_the_stream(plan):
    line = "--gpus 4 --gpus-per-node 2 --gpu h100-80gb --rank-by prefill --compare-replicas"
    (fast, _), (slow, out) = plan(f"{line} --network 400"), plan(f"{line} --network 0.1")
    assert next(iter(fast))[0] == 1 and next(iter(slow)) == (2, 1, 2) and fast[2, 1, 2] == slow[2, 1, 2]
    stream_ms = 4096 * 2560 * 4 * 8 / (0.9 * 0.1e9) * 1000
    assert slow[1, 2, 2]["prefill_ms"] == pytest.approx(stream_ms, rel=0.01)
    assert "PP 1 x TP 4 is not possible: a stage must be on one node" in out


def test_replicas_multiply_the_gpus_and_the_throughput(plan):
    (one, _), (three, out) = (plan(f"--gpu a100-80gb --tp 2 {more}") for more in ("", "-dp 3"))
    assert "on 6 x a100-80gb" in out and "DP 3 x PP 1 x TP 2" in out and " --dp 3 --tp 2 " in out
    assert three[3, 1, 2]["tokens_per_s"] == pytest.approx(3 * one[1, 1, 2]["tokens_per_s"])
    assert three[3, 1, 2]["latency_ms"] == one[1, 1, 2]["latency_ms"]


def test_a_report_gives_the_gpus_and_the_fastest_all_reduce(plan, tmp_path):
    forms = {"NCCL": [1e-4, 1e-4], "one-shot": [1e-5, 1e-2]}
    write_report(report := tmp_path / "doctor.json", [], h100s(2, 2, all_reduces=forms))
    flags = "", "--disable-custom-all-reduce"
    (custom, out), (nccl, _) = (plan(f"--doctor-report {report} {flag}") for flag in flags)
    assert "on 4 x NVIDIA H100" in out and "of 2 + 2 GPUs: 25 us and 45.0 GB/s, as measured" in out
    assert nccl[1, 2, 2]["latency_ms"] - custom[1, 2, 2]["latency_ms"] == pytest.approx(73 * 0.09)
    assert (best((custom, "")), best((nccl, ""))) == ((1, 2, 2), (1, 4, 1))


def test_the_json_keeps_the_first_releases_keys_types_and_order_of_layouts(plan, tmp_path):
    def assert_kept(old, new):
        assert type(new) is type(old)
        if isinstance(old, dict):
            for key, value in old.items():
                assert_kept(value, new[key])
        elif isinstance(old, list):
            for pair in zip(old, new, strict=True):
                assert_kept(*pair)

    plan("--gpus 2 --gpu h100-80gb")
    old, new = (json.loads((folder / "plan.json").read_text()) for folder in (STORED.with_name("version_1"), tmp_path))
    assert_kept(old, new)
    assert (new["format"], new["version"]) == (old["format"], old["version"])


def test_a_report_of_version_1_opens(plan):
    assert set(plan(f"--doctor-report {STORED} --gpu-memory 32")[0]) == {(1, 1, 4), (1, 2, 2), (1, 4, 1)}


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("{", "[", "is not valid JSON"),
        ("enfilade-doctor", "enfilade-plan", "is not a doctor's report"),
        ('"version": 1', '"version": 2', "is a version 2 report"),
        ('"latency_s": ', '"latency_s": -', "is damaged: measurements.links[0].latency_s must be above 0"),
        ('"flops": ', '"flops": NaN, "was": ', "is damaged: measurements.ranks[0].flops must be"),
        ('"target": 1', '"target": 9', "is damaged: its measurements do not match its list of ranks"),
        ("8192,", "", "is damaged: measurements.collectives[0] must have rising sizes"),
    ],
)
def test_a_damaged_or_foreign_report_is_refused(old, new, cause, launch, tmp_path):
    (path := tmp_path / "report.json").write_text(STORED.read_text().replace(old, new))
    code, out, err = launch("plan", QWEN, "--doctor-report", path)
    assert (code, out) == (2, "") and f"{path} {cause}" in err


def test_any_damage_to_a_report_is_refused_or_harmless(tmp_path):
    draw, refused = random.Random(0), 0
    for _ in range(200):
        holder = report = json.loads(STORED.read_text())
        key = "measurements"
        while isinstance(holder[key], dict | list) and holder[key] and draw.random() < 0.9:
            holder = holder[key]
            key = draw.choice(list(holder) if isinstance(holder, dict) else range(len(holder)))
        holder[key] = draw.choice([None, True, -1, 0, 3, 1e308, 10**400, "", "\x1b", [], {}, [[]]])
        (tmp_path / "report.json").write_text(json.dumps(report))
        try:
            measured = read_measurements(tmp_path / "report.json")
        except ConfigError:
            refused += 1
        else:
            name, spec = measured_gpu(measured)
            fabric = with_measurements(usual_fabric(spec, 4), measured, True)
            assert name.isprintable() and sum(fabric.nodes) == 4 and 0 < fabric.all_reduce(2, 1e6) < 1e12
    assert 100 < refused < 200


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("--link wifi", "--link must be one of nvlink, pcie"),
        ("--network 0", "--network must be"),
        ("--gpus-per-node 0", "--gpus-per-node must be"),
        ("--rank-by price", "--rank-by must be one of latency"),
        ("--gpus 4 --dp 3", "no layout of 4 GPUs"),
        ("--dp 2 --compare-replicas", "give only one"),
        ("--doctor-report .", "not a regular file"),
    ],
)
def test_a_mistake_names_its_cause(launch, line, cause):
    code, out, err = launch("plan", QWEN, "--gpu", "l4-24gb", *line.split())
    assert (code, out) == (2, "") and cause in err


def test_interpolation_is_numpys_between_the_timed_sizes():
    draw = random.Random(0)
    for _ in range(100):
        curve = {size: draw.random() for size in sorted(draw.sample(range(10, 1000), draw.randint(1, 5)))}
        size = draw.randint(1, max(curve))
        assert interpolate(curve, size) == pytest.approx(np.interp(size, list(curve), list(curve.values())))


def test_the_usual_nodes_hold_any_tp_that_is_asked_for():
    for gpus in range(1, 65):
        for tp in (tp for tp in range(1, gpus + 1) if gpus % tp == 0):
            fabric = usual_fabric(GPU_SPECS["l4-24gb"], gpus, tp)
            (nodes,) = fabric.place(1, gpus // tp, tp)
            assert [nodes.count(node) * tp for node in range(len(fabric.nodes))] == fabric.nodes
