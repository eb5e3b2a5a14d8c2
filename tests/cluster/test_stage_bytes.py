"""What a prefill sends from one host to the next, by the server's metric and by the interface's own counter."""

import json
import sys

import pytest

from enfilade import LLM
from tests.checkpoints import write_tiny
from tests.cluster.hosts import LAUNCH, network
from tests.oracle import random_ids
from tests.runtime.helpers import greedy_params
from tests.waiting import eventually

pytestmark = pytest.mark.full
HIDDEN, PROMPT = 2048, random_ids(0, 1000)
CLIENT = """
import json, sys, time, urllib.request
import psutil
from tests.launch.scraping import scrape

def sent_by_ranks():
    return {name: value for name, value in scrape("127.0.0.1:8000").items() if "stage_sent_bytes_total" in name}

def sent_by_interface():
    return psutil.net_io_counters(pernic=True)["eth0"].bytes_sent

before = sent_by_interface()
body = {"prompt": json.loads(sys.argv[1]), "max_tokens": 1, "temperature": 0, "echo": True, "logprobs": 0}
headers = {"Content-Type": "application/json"}
request = urllib.request.Request("http://127.0.0.1:8000/v1/completions", json.dumps(body).encode(), headers)
logprobs = json.load(urllib.request.urlopen(request))["choices"][0]["logprobs"]["token_logprobs"]
interface = sent_by_interface() - before
time.sleep(2)  # The ranks' counts come with their heartbeats.
print(json.dumps([logprobs, interface, sent_by_ranks()]))
"""


@pytest.mark.parametrize("tp", [2, 4])
def test_a_prefill_sends_one_copy_of_the_stream(tp, tmp_path):
    model = write_tiny(tmp_path / "model", hidden_size=HIDDEN, num_hidden_layers=2, max_position_embeddings=1024)
    with LLM(model, device="cpu", show_progress=False) as plain:
        (alone,) = plain.generate([PROMPT], greedy_params(1, prompt_logprobs=0))
    log = tmp_path / "log"
    with network(2) as hosts, log.open("w") as errors:
        hosts[0].launch("cluster", "up", hosts.cluster_file(slots=[tp, tp]))
        server = hosts[0].start(*LAUNCH, "serve", model, "--pp", 2, "--tp", tp, stderr=errors)
        eventually(lambda: "Serving" in log.read_text() or server.poll() is not None, 600)
        assert server.poll() is None, log.read_text()
        logprobs, interface, ranks = json.loads(hosts[0].run(sys.executable, "-c", CLIENT, json.dumps(PROMPT)).stdout)

    one_copy = len(PROMPT) * HIDDEN * 4
    names = [f"enfilade:stage_sent_bytes_total/{rank}/{rank // tp}" for rank in range(2 * tp)]
    assert [ranks[name] for name in names] == [one_copy / tp] * tp + [0] * tp
    assert one_copy < interface < 1.1 * one_copy
    assert logprobs[1:-1] == pytest.approx([each.logprob for each in alone.prompt_logprobs[1:]], abs=1e-3)
