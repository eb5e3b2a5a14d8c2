"""`launch gate` on the CPU in float32, with each family as it is published."""

import pytest

from enfilade.launch.tools.gate import reference
from enfilade.launch.tools.gate.golden import seeded_cases
from enfilade.launch.tools.gate.judge import EXACT_LIMITS
from enfilade.launch.tools.gate.replay import gate_config, replay
from enfilade.launch.tools.gate.report import render
from enfilade.runtime.config.options import EngineOptions
from tests.families.checks import by_default
from tests.families.tiny import FAMILIES, write_family


@pytest.mark.parametrize("name", by_default(FAMILIES, ["gpt_oss"]))
def test_every_pass_of_the_gate_on_two_sequences(tmp_path, monkeypatch, name):
    monkeypatch.setattr(reference, "seeded_cases", lambda vocab_size: seeded_cases(vocab_size)[:2])
    folder = write_family(tmp_path, name, multimodal=bool(FAMILIES[name].wrapper))
    sizes = {"max_model_len": 320, "max_num_seqs": 16, "num_gpu_blocks_override": 1024}
    config = gate_config(EngineOptions(folder, device="cpu", show_progress=False, **sizes))
    report = replay(config, reference.record_golden(config, []))
    assert report.limits == EXACT_LIMITS
    assert not report.failed, render(report)
