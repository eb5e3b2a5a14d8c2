"""The files in deploy/ agree with the product and with each other."""

import json
import math
import re
import shutil
import socket
import subprocess
from contextlib import suppress
from urllib.parse import urlencode

import pytest
import yaml

from tests.launch.children import ROOT
from tests.launch.parsing import parse
from tests.launch.scraping import families, fetch
from tests.waiting import eventually

DASHBOARD = json.loads((ROOT / "deploy/grafana.json").read_text())
TARGETS = [target for panel in DASHBOARD["panels"] for target in panel["targets"]]
DOCKERFILE = (ROOT / "deploy/Dockerfile").read_text()


def test_the_dashboard_names_only_metrics_and_labels_that_exist(metered):
    labels = {sample.name: {"instance", *sample.labels} for family in families(metered[1]) for sample in family.samples}
    queries = [target["expr"] + target.get("legendFormat", "") for target in TARGETS]
    for query in queries + [variable["query"] for variable in DASHBOARD["templating"]["list"][1:]]:
        names = re.findall(r"\w+:\w+", query)
        assert names and labels.keys() >= set(names), query
        used = re.findall(r"by \((.*?)\)|(\w+)=~|\{\{(\w+)\}\}|, (\w+)\)$", query)
        assert labels[names[0]] >= {label for groups in used for label in re.findall(r"\w+", " ".join(groups))}, query


@pytest.mark.full
@pytest.mark.skipif(not shutil.which("prometheus"), reason="needs prometheus")
def test_every_query_gives_numbers_in_prometheus(metered, tmp_path):
    job = {"job_name": "enfilade", "scrape_interval": "1s", "static_configs": [{"targets": [metered[1]]}]}
    (tmp_path / "prometheus.yml").write_text(json.dumps({"scrape_configs": [job]}))
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"

    def answers(target):
        query = re.sub(r"\$(model|instance)", ".*", target["expr"]).replace("$__rate_interval", "1m")
        metered[0].generate("abc" * 20, max_tokens=80, temperature=0, ignore_eos=True)
        with suppress(ConnectionError):
            status, text = fetch(address, "/api/v1/query?" + urlencode({"query": query}))
            assert status in (200, 503), text
            results = json.loads(text)["data"]["result"] if status == 200 else []
            return results and all(math.isfinite(float(result["value"][1])) for result in results)

    with subprocess.Popen(["prometheus", f"--web.listen-address={address}"], cwd=tmp_path) as prometheus:
        try:
            for target in TARGETS:
                eventually(lambda target=target: answers(target), 60)
        finally:
            prometheus.terminate()


def test_the_kuberay_job_parses_and_fits_its_pods(tmp_path):
    files, job, service = yaml.safe_load_all((ROOT / "deploy/kuberay.yaml").read_text())
    cluster = job["spec"]["rayClusterSpec"]
    head, (workers,) = cluster["headGroupSpec"]["template"], cluster["workerGroupSpecs"]
    for name, text in files["data"].items():
        (tmp_path / name).write_text(text)
    mount = head["spec"]["containers"][0]["volumeMounts"][0]["mountPath"]
    flags = parse(job["spec"]["entrypoint"].removeprefix("launch ").replace(mount, str(tmp_path)))
    cards = workers["template"]["spec"]["containers"][0]["resources"]["limits"]["nvidia.com/gpu"]
    assert (flags["pipeline_parallel_size"], flags["tensor_parallel_size"]) == (workers["replicas"], cards)
    assert flags["port"] == service["spec"]["ports"][0]["targetPort"]
    assert service["spec"]["selector"] == head["metadata"]["labels"]
    assert f"ARG RAY={cluster['rayVersion']}\n" in DOCKERFILE


def test_the_image_gets_every_folder_of_the_package():
    copied = {name for line in re.findall(r"^COPY (.*) \S+$", DOCKERFILE, re.MULTILINE) for name in line.split()}
    assert all((ROOT / name).exists() for name in copied)
    assert copied > {link.name for link in (ROOT / "enfilade").iterdir() if link.is_symlink()} != set()
