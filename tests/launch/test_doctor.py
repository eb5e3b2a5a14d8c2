"""`launch doctor` on machines that are described to it, and on the one that is here."""

import os

import pytest
import torch

from enfilade.kernels import backends, ops, reference
from enfilade.launch.cli import run
from enfilade.launch.tools.doctor import comparing, examination, machine
from enfilade.launch.tools.doctor.machine import Gpu, Machine
from enfilade.launch.tools.doctor.trial import model_trial, run_trial
from enfilade.parallel.collectives import Mesh
from enfilade.runtime.config.hardware import unfit
from enfilade.runtime.config.options import EngineOptions
from enfilade.runtime.inventory import tensor_bytes
from enfilade.runtime.loader.weights import Survey
from enfilade.runtime.rank.stage import Stage
from tests.families.tiny import write_family

CU126, CU130 = (
    ["sm_50", "sm_60", "sm_70", "sm_75", "sm_80", "sm_86", "sm_90"],
    ["sm_75", "sm_80", "sm_90", "compute_120"],
)
V100S = Machine([Gpu("V100", (7, 0), 31.7)] * 8, True, (13, 0), "580.1", "2.13.0+cu126", "12.6", CU126, "2.28", "3.7")
FOR_VOLTA = "pip install torch==2.13.0+cu126 --index-url https://download.pytorch.org/whl/cu126"


def test_eight_v100s_with_the_right_torch_are_fine():
    findings = {finding.subject: finding for finding in examination.judge(V100S, "auto")}
    assert all(finding.fine for finding in findings.values())
    assert (findings["cards"].text, findings["route"].text) == ("8 x V100, sm_70, 31.7 GiB", "sm70, in float16")


@pytest.mark.parametrize(
    ("changes", "kernels", "wrong"),
    [
        ({"cuda": "13.0", "built_for": CU130}, "auto", {"torch": FOR_VOLTA, "nccl": FOR_VOLTA}),
        ({"cuda": "12.8", "built_for": CU130}, "auto", {"torch": "no kernels for V100 (sm_70)"}),
        ({"cuda": None, "usable": False, "nccl": None}, "auto", {"torch": FOR_VOLTA, "nccl": "has none"}),
        ({"driver": (11, 4), "usable": False}, "auto", {"driver": "driver 580", "torch": "too new for the driver"}),
        ({"usable": False}, "auto", {"torch": "CUDA_VISIBLE_DEVICES"}),
        ({"triton": None}, "auto", {"triton": FOR_VOLTA}),
        ({"gpus": [Gpu("P100", (6, 0), 16)]}, "auto", {"torch": "older than Volta"}),
        ({"gpus": [Gpu("B200", (10, 0), 180)]}, "auto", {"torch": "+cu130"}),
        ({"gpus": []}, "sm70", {"cards": "needs one"}),
        ({}, "triton", {"route": "Ampere or later"}),
    ],
)
def test_it_says_what_is_wrong_and_what_to_install(changes, kernels, wrong, monkeypatch, capsys):
    described = V100S._replace(**changes)
    found = {finding.subject: finding.text for finding in examination.judge(described, kernels) if not finding.fine}
    assert found.keys() == wrong.keys() and all(advice in found[subject] for subject, advice in wrong.items())
    monkeypatch.setattr(examination, "survey", lambda: described)
    assert run(["doctor", "--kernels", kernels]) == 1
    assert capsys.readouterr().out.count("WRONG") == len(wrong)


@pytest.mark.parametrize("capability", [(7, 5), (8, 9), (12, 1)])
def test_a_card_is_served_by_an_earlier_one_of_its_family_or_by_ptx(capability):
    assert unfit("a GPU", capability, CU130) is None


@pytest.mark.skipif(torch.cuda.is_available(), reason="is about a PyTorch that finds no GPU")
def test_it_finds_cards_and_links_that_torch_does_not(tmp_path, monkeypatch, capsys):
    (tool := tmp_path / "nvidia-smi").write_text(
        '#!/bin/sh\nif [ "$1" = topo ]; then printf "\\tGPU0\\tGPU1\\tCPU Affinity\\nGPU0\\t X \\tNV2\\t0-9\\n'
        'GPU1\\tNV2\\t X \\t0-9\\n"; else echo "535.1, 7.0, 32768, Tesla V100, SXM2"; fi\n'
    )
    tool.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    assert run(["doctor"]) == 1
    out = capsys.readouterr().out
    assert "1 x Tesla V100, SXM2, sm_70, 32.0 GiB" in out and FOR_VOLTA in out
    script = tool.read_text()
    tool.write_text('#!/bin/sh\necho "Field compute_cap is not a valid field to query."; exit 2\n')
    assert run(["doctor"]) == 1
    assert "WRONG driver      nvidia-smi says: Field compute_cap" in capsys.readouterr().out
    tool.write_text(script)
    monkeypatch.setattr(torch.cuda, "can_device_access_peer", lambda a, b: a // 2 == b // 2)
    assert machine.links(4) == "direct access within [0, 1] and [2, 3]\nGPU0  X     NV2\nGPU1  NV2   X"


@pytest.mark.parametrize("flags", [["--compile", "sm_70"], ["--out", "x"], ["--compile", "sm_61", "--out", "x"]])
def test_flags_that_make_no_sense_are_refused(flags, caplog):
    assert run(["doctor", *flags]) == 2
    assert "--compile" in caplog.text


def test_a_wrong_result_and_a_wrong_store_are_found(monkeypatch):
    class Faulty:
        embed = staticmethod(reference.embed)

        def linear(*args):
            return reference.linear(*args) * 1.01

        def add_norm(residual, *args, **options):
            return reference.add_norm(residual.clone(), *args, **options)

    def trial(*_):
        x, weight = torch.randn(2, 8), torch.randn(8, 8)
        ops.linear(ops.add_norm(ops.embed(torch.arange(2), weight, 0), x, weight[0], 0.1), weight)

    monkeypatch.setattr(comparing, "run_trial", trial)
    monkeypatch.setattr(ops, "_backend", lambda _: reference if backends.chosen.name else Faulty)
    with backends.choosing(None):
        errors = comparing.compare_ops(torch.device("cpu"), "float16")
    assert errors["embed"] == 0 and min(errors["linear"], errors["add_norm"]) > comparing.TOLERANCES["float16"]


def test_a_model_with_windows_is_tried_with_a_page_table_for_each_group(tmp_path, monkeypatch):
    tables, prepare = set(), reference.prepare

    def spy(rows, *args):
        tables.add(rows.page_table.shape[:-2])
        return prepare(rows, *args)

    monkeypatch.setattr(reference, "prepare", spy)
    trial = model_trial(EngineOptions(write_family(tmp_path, "gemma4")))
    errors = comparing.compare_ops(torch.device("cpu"), "float32", trial)
    assert tables == {(), (2,)}
    assert errors["prepare"] == errors["paged_attention"] == 0


def test_the_built_in_models_are_small_enough_for_any_gpu(monkeypatch):
    """The comparison holds three copies of an op's operands, and the reference a fourth in float32."""
    sizes = []

    def weigh(config, rank, _):
        sizes.append(tensor_bytes(Stage.build(config, Mesh(config.parallel_state(rank)), Survey(torch.float16))))

    monkeypatch.setattr("enfilade.launch.tools.doctor.trial._run_steps", weigh)
    run_trial(torch.device("meta"), "float16")
    assert 0 < max(sizes) < 2**31


ABSENT_OPS = {
    "--no-batch-invariant": {"tree_linear", "tree_squares"},
    "--batch-invariant": {"add_linear", "sum_squares"},
}


@pytest.mark.gpu
@pytest.mark.parametrize("kernels", ["triton", "sm70"])
@pytest.mark.parametrize("policy", ABSENT_OPS)
def test_every_op_agrees_with_its_reference_on_this_card(kernels, policy, capsys):
    code, out = run(["doctor", "--kernels", kernels, policy]), capsys.readouterr().out
    print(out)
    assert code == 0 and {name for name in comparing.OPS if f" {name} " not in out} == ABSENT_OPS[policy]
