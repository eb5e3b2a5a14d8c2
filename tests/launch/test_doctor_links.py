"""What `launch doctor` measures on several ranks, what it makes of that, and its report."""

import json
import os
from dataclasses import replace
from unittest import mock

import pytest
import torch

from enfilade.launch.tools.doctor import measuring, nccl_log, small_model
from enfilade.launch.tools.doctor.diagnosis import diagnose
from enfilade.launch.tools.doctor.measuring import HOST_MEMORY_SWITCH, Outcome
from enfilade.launch.tools.doctor.probe import Probe, active_rdma_devices
from enfilade.launch.tools.doctor.report import Finding, read_measurements, write_report
from enfilade.parallel.collectives import Mesh
from enfilade.parallel.errors import RankFailure
from enfilade.parallel.executor.stalls import StallClock
from enfilade.runtime.config.hardware import Hardware
from enfilade.runtime.config.options import EngineOptions
from enfilade.runtime.rank.worker import Worker
from tests.launch.doctor_reports import ETHERNET, PCIE, h100s

SHM_FAILURE = "transport/shm.cc:590 NCCL WARN Cuda failure 217 'peer access is not supported between these two devices'"


@pytest.mark.parametrize(
    ("line", "transport"),
    [
        ("Channel 00/0 : 0[0] -> 1[1] via P2P/IPC/read", "P2P/IPC"),
        ("Channel 31/1 : 0[0] -> 1[6] via P2P/CUMEM", "P2P/CUMEM"),
        ("Channel 00/0 : 0[0] -> 1[1] via P2P/direct pointer", "P2P/direct pointer"),
        ("Channel 00 : 1[1] -> 2[2] via SHM/direct/direct", "SHM"),
        ("Channel 01/1 : 2[2] -> 3[3] [receive] via NET/Socket/0/Shared", "NET/Socket"),
        ("Channel 00/0 : 7[2d000] -> 8[0] [send] via NET/IB/8(3)/GDRDMA(PCI)", "NET/IB/GDRDMA"),
        ("Channel 00/0 : 7[7] -> 8[0] [send] via NET/AWS Libfabric/0", "NET/AWS Libfabric"),
        ("Channel 00/02 :    0   1", None),
        ("NET/Socket : Using [0]eth0:172.17.0.4<0>", None),
        ("Using network Socket", None),
    ],
)
def test_only_a_connection_names_a_transport(line, transport):
    assert nccl_log.transports([f"host:126:600 [1] NCCL INFO {line}"]) == ({transport} if transport else set())


def test_a_warning_is_found_with_its_source():
    others = "misc/shmutils.cc:87 (ncclShmOpen) NCCL WARN Error", "transport/p2p.cc:238 NCCL WARN failed to open"
    lines = [f"[2025-09-09 23:51:24] host:774:854 [0] {warning}" for warning in (SHM_FAILURE, *others)]
    found = nccl_log.warnings(["", *lines, "host:1:1 [0] NCCL INFO transport.cc:68 -> 1"])
    assert found == [SHM_FAILURE, *others] and list(map(nccl_log.blames_shared_memory, found)) == [True, True, False]


@pytest.mark.parametrize(
    ("machine", "warnings"),
    [
        ({"infiniband": ["mlx5_0"]}, []),
        ({"inside": PCIE}, ["TP group of stage 0 spans a slow link", "TP group of stage 1 spans a slow link"]),
        ({"across": ETHERNET}, ["stage 0 to stage 1 is slow: 80 us and 1.1 GB/s from rank 0 on node0 to rank 2 on"]),
        ({"across": ("NET/IB", 5e-3, 45e9)}, ["stage 0 to stage 1 is slow: 5.0 ms"]),
        ({"across": ("NET/Socket", 80e-6, 5e9)}, []),
        ({"across": ("NET/Socket", 80e-6, 5e9), "infiniband": ["mlx5_0"]}, ["TCP, though InfiniBand is up: mlx5_0 on"]),
    ],
)
def test_it_warns_of_links_that_would_slow_the_engine(machine, warnings):
    found = [finding.text for finding in diagnose(h100s(2, 2, **machine)) if finding.warns]
    assert len(found) == len(warnings) and all(map(str.__contains__, found, warnings))


def test_infiniband_counts_only_with_an_active_port(tmp_path):
    for device, state in (("mlx5_0", "1: DOWN"), ("mlx5_1", "4: ACTIVE")):
        (port := tmp_path / device / "ports" / "1").mkdir(parents=True)
        (port / "state").write_text(f"{state}\n")
    assert active_rdma_devices(tmp_path) == ["mlx5_1"] and active_rdma_devices(tmp_path / "absent") == []


def test_a_report_holds_no_secret_and_reads_back(tmp_path, monkeypatch):
    secrets = {"HF_TOKEN": "hf_abcdefgh", "ENFILADE_API_KEY": "first-key,second-key", "NCCL_PLUGIN_SECRET": "sesame"}
    for name, value in (secrets | {"NCCL_IB_HCA": "mlx5", "UNRELATED": "private words"}).items():
        monkeypatch.setenv(name, value)
    quoted = Finding("ranks", "raised: hf_abcdefgh second-key sesame cluster-token", False)
    write_report(path := tmp_path / "report.json", [quoted], measured := h100s(2, 2), ["cluster-token"])
    report = json.loads(text := path.read_text())
    assert report["findings"] == [{"verdict": "wrong", "subject": "ranks", "text": "raised:" + " [hidden]" * 4}]
    assert (report["format"], report["version"], report["environment"]["NCCL_IB_HCA"]) == ("enfilade-doctor", 1, "mlx5")
    assert not any(word in text for word in (*secrets, "private words"))
    assert read_measurements(path) == measured


def test_one_rank_starts_nothing_and_has_no_measurements(launch, tmp_path):
    code, out, _ = launch("doctor", "--device", "cpu", "--json", tmp_path / "report.json")
    assert code == 0 and out.endswith("No problem found.\n") and "small model" not in out
    code, _, err = launch("plan", "any", "--doctor-report", tmp_path / "report.json")
    assert code == 2 and "has no measurements" in err


@pytest.mark.skipif(torch.cuda.is_available(), reason="is about a machine with too few GPUs")
def test_too_few_gpus_are_a_fault_unless_a_models_shard_is_tried(launch, tiny_qwen3):
    code, out, _ = launch("doctor", "--tp", 2, "--device", "cuda")
    assert code == 1 and "WRONG ranks       no link is timed: device is cuda" in out
    code, out, _ = launch("doctor", tiny_qwen3, "--tp", 2, "--device", "cuda")
    assert code == 0 and "WARN  ranks       no link is timed" in out


@pytest.mark.parametrize(
    ("warning", "cured", "said"),
    [(SHM_FAILURE, True, "that works"), (SHM_FAILURE, False, "did not help"), ("net.cc:1 NCCL WARN no", True, None)],
)
def test_only_a_failure_in_shared_memory_is_tried_again(warning, cured, said, launch, monkeypatch):
    switches = []

    def attempt(*_):
        switches.append(os.environ.get(HOST_MEMORY_SWITCH))
        if cured and switches[-1] == "0":
            return Outcome(h100s(1, 2), []), []
        return Outcome(None, [Finding("ranks", "rank 0 raised", False)]), [warning]

    monkeypatch.delenv(HOST_MEMORY_SWITCH, raising=False)
    monkeypatch.setattr(measuring, "_attempt", attempt)
    monkeypatch.setattr("enfilade.launch.tools.doctor.rank_checks.answer_at_layout", lambda _: None)
    code, out, _ = launch("doctor", "--tp", 2, "--device", "cpu")
    assert code == 1 and HOST_MEMORY_SWITCH not in os.environ
    assert switches == ([None, "0"] if said else [None]) and (said or "rank 0 raised") in out


@pytest.mark.parametrize(
    ("failure", "advises"), [(StallClock().failure("connect", [0, 1], 300), True), (RankFailure(1, "died"), False)]
)
def test_only_gpus_that_hang_get_the_advice_to_turn_off_their_direct_links(failure, advises, monkeypatch):
    monkeypatch.setattr(measuring, "RayRanks", mock.Mock())
    monkeypatch.setattr(measuring, "_run", mock.Mock(side_effect=failure))
    hardware = Hardware(None, 1, mock.Mock(has_bf16=True))
    (finding,) = measuring.measure(EngineOptions("any", tensor_parallel_size=2), hardware).findings
    assert not finding.fine and ("NCCL_P2P_DISABLE=1" in finding.text) == advises


def test_the_small_model_is_wrong_if_its_logprobs_differ():
    options = EngineOptions("any", device="cpu")
    answers = small_model.answer_at_layout(options)
    assert small_model.compare_with_one_rank(options, answers).fine
    answers.tops[-1] = {token: logprob - 0.01 for token, logprob in answers.tops[-1].items()}
    assert small_model.compare_with_one_rank(options, answers).text.endswith("limits of `launch gate`: p99")


class CrashingProbe(Probe):
    """Fails as NCCL does on some GPUs without peer access."""

    def connect(self, tp):
        if self.rank == 1 and os.environ.get(HOST_MEMORY_SWITCH) != "0":
            with self._explaining():
                self.log.path.write_text(f"\nhost:774:854 [0] {SHM_FAILURE}\n")
                raise RuntimeError("NCCL error")
        return super().connect(tp)


class ForgetfulWorker(Worker):
    """Its second shard adds nothing to the sums."""

    def load(self):
        if self.parallel.shard == 1:
            self.mesh.all_reduce = lambda x: Mesh.all_reduce(self.mesh, x.zero_())
        return super().load()


@pytest.mark.full
def test_ranks_are_measured_after_a_retry_and_the_plan_reads_the_report(launch, tiny_qwen3, tmp_path, monkeypatch):
    monkeypatch.setattr(measuring, "PROBE", f"{__name__}:CrashingProbe")
    code, out, _ = launch("doctor", "--tp", 4, "--device", "cpu", "--json", report := tmp_path / "report.json")
    print(out)
    assert code == 1 and out.count("WRONG") == 1 and SHM_FAILURE in out and "that works: set it" in out
    assert "ok    small model at PP 1 x TP 4" in out
    measured = read_measurements(report)
    assert len(measured.links) == 6
    assert [each.ranks for each in measured.collectives if each.name == "all-reduce"] == [[0, 1, 2, 3], [0, 1], [2, 3]]
    code, out, _ = launch("plan", tiny_qwen3, "--doctor-report", report)
    assert code == 0 and "float32 on 4 x CPU" in out and "as measured" in out


@pytest.mark.full
def test_the_small_model_finds_a_shard_that_is_left_out():
    options = EngineOptions("any", device="cpu", tensor_parallel_size=2)
    answers = small_model.answer_at_layout(replace(options, worker_cls=f"{__name__}:ForgetfulWorker"))
    assert not small_model.compare_with_one_rank(options, answers._replace(dtype="bfloat16")).fine


@pytest.mark.gpu
@pytest.mark.parametrize("layout", ["--pp 2 --tp 2", "--tp 4 --batch-invariant"])
def test_ranks_that_share_a_gpu_are_measured(layout, launch, tmp_path, monkeypatch):
    monkeypatch.setattr("enfilade.launch.tools.doctor.examination._kernels", lambda *_: ())
    code, out, _ = launch("doctor", *layout.split(), "--share-gpus", "--json", tmp_path / "report.json")
    print(out)
    assert code == 0 and "ok    small model" in out
    measured = read_measurements(tmp_path / "report.json")
    assert {"NCCL", "one-shot"} <= {each.form for each in measured.collectives}
    if measured.shared_gpus:
        assert {each.transport for each in (*measured.links, *measured.collectives)} == {"NET/Socket"}
