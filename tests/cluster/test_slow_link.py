"""Three hosts of one slot each. The doctor finds which is behind a slow link, and the plan then avoids that link."""

import json

import pytest

from tests.cluster.hosts import network
from tests.cluster.slow_link import slow_link
from tests.families.test_configs import write_config
from tests.waiting import eventually

pytestmark = pytest.mark.full
DELAY_MS, MEGABITS = 100, 2
MODEL = {"architectures": ["Qwen3ForCausalLM"], "model_type": "qwen3", "vocab_size": 2048, "hidden_size": 512}
MODEL |= {"num_hidden_layers": 3, "intermediate_size": 512, "num_attention_heads": 4, "num_key_value_heads": 4}
MODEL |= {"head_dim": 128, "max_position_embeddings": 4096}


def test_the_doctor_finds_a_slow_link_and_the_plan_then_avoids_it(tmp_path):
    model, report, planned = write_config(tmp_path, MODEL), tmp_path / "doctor.json", tmp_path / "plan.json"
    with network(3) as hosts:
        head = hosts[0]

        def examine():
            """The report, and the DP and PP with the quickest prefill."""
            print(head.launch("doctor", "--json", report, timeout=1200).stdout)
            flags = "--compare-replicas", "--rank-by", "prefill", "--json", planned
            print(head.launch("plan", model, "--doctor-report", report, *flags).stdout)
            (best,) = (layout for layout in json.loads(planned.read_text())["layouts"] if layout.get("place") == 1)
            return json.loads(report.read_text()), (best["dp"], best["pp"])

        head.launch("cluster", "up", hosts.cluster_file(slots=[1, 1, 1]))
        fast, best_when_fast = examine()
        with slow_link(hosts, 2, DELAY_MS, MEGABITS):
            slow, best_when_slow = examine()
        (token,) = {path.read_text().strip() for path in head.state.rglob("*token*") if path.is_file()}
        head.launch("cluster", "down")
        eventually(lambda: not hosts.processes())

    assert (best_when_fast, best_when_slow) == ((1, 3), (3, 1))
    assert all(link["latency_s"] < DELAY_MS / 2000 for link in fast["measurements"]["links"])
    nodes = [rank["node"] for rank in slow["measurements"]["ranks"]]
    assert sorted(nodes) == [host.address for host in hosts] and len(slow["measurements"]["links"]) == 3
    warnings = [finding["text"] for finding in slow["findings"] if finding["subject"] == "slow link"]
    for link in slow["measurements"]["links"]:
        if hosts[2].address in (nodes[link["source"]], nodes[link["target"]]):
            assert link["latency_s"] >= DELAY_MS / 1000 and 0.25 < link["bytes_per_s"] / (MEGABITS * 1e6 / 8) < 1.25
            assert any(f"from stage {link['source']} to stage {link['target']} is slow" in text for text in warnings)
        else:
            assert link["latency_s"] < DELAY_MS / 2000
    assert slow["findings"][-1]["subject"] == "small model" and token not in report.read_text()
