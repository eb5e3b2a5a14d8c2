"""The files in deploy/ agree with the product and with each other."""

import json
import math
import re
import shutil
import socket
import subprocess
import tomllib
from contextlib import suppress
from importlib.metadata import version
from urllib.parse import urlencode

import pytest
import yaml
from packaging.requirements import Requirement

from enfilade.launch.access import Access
from enfilade.launch.server.http.server import HttpServer
from tests.launch.children import ROOT
from tests.launch.parsing import parse
from tests.launch.scraping import families, fetch
from tests.launch.web import attached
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
    assert flags["pipeline_parallel_size"] * flags["tensor_parallel_size"] == workers["replicas"] * cards
    assert cluster["enableInTreeAutoscaling"] and workers["minReplicas"] <= workers["replicas"] < workers["maxReplicas"]
    assert cards % flags["tensor_parallel_size"] == 0
    assert flags["port"] == service["spec"]["ports"][0]["targetPort"]
    assert service["spec"]["selector"] == head["metadata"]["labels"]
    assert f"ARG RAY={cluster['rayVersion']}\n" in DOCKERFILE


def test_the_image_gets_every_folder_of_the_package():
    copied = {name for line in re.findall(r"^COPY (.*) \S+$", DOCKERFILE, re.MULTILINE) for name in line.split()}
    assert all((ROOT / name).exists() for name in copied)
    assert copied > {link.name for link in (ROOT / "enfilade").iterdir() if link.is_symlink()} != set()


@pytest.mark.skipif(not shutil.which("wget"), reason="needs wget")
def test_the_probes_follow_a_servers_life(engine):
    """A second server stands in for Ray's health route."""
    _, job, _ = yaml.safe_load_all((ROOT / "deploy/kuberay.yaml").read_text())
    (head,) = job["spec"]["rayClusterSpec"]["headGroupSpec"]["template"]["spec"]["containers"]
    docker = re.search(r"^HEALTHCHECK .*\n +CMD (.*)", DOCKERFILE, re.MULTILINE)[1]
    docker = docker.replace("$ENFILADE_HEALTH_URL", re.search(r"ENFILADE_HEALTH_URL=(\S+)", DOCKERFILE)[1])
    probes = docker, head["readinessProbe"]["exec"]["command"][2], head["livenessProbe"]["exec"]["command"][2]

    def passing(server, ray):
        here = (
            probe.replace("127.0.0.1:8000", server.address).replace("127.0.0.1:8265/api/gcs_healthz", ray)
            for probe in probes
        )
        return [subprocess.run(probe, shell=True).returncode == 0 for probe in here]

    with attached(engine) as ray:
        up, down = f"{ray.address}/health", f"{ray.address}/absent"
        with HttpServer(access=Access(["key"])) as server:
            assert passing(server, up) == [False, False, True]  # Loading
            server.attach(engine, "tiny")
            assert passing(server, up) == [True, True, True]
            assert passing(server, down) == [True, False, False]
        assert passing(server, up) == [False, True, True]  # As before the job is submitted.


def test_only_tested_releases_of_what_is_called_privately_are_installed():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    allowed = {each.name: each.specifier for each in map(Requirement, project["dependencies"])}
    assert all(release in allowed["torch"] for release in ("2.11.0", "2.13.0+cu126", "2.14.1"))
    assert "5.17.0" in allowed["transformers"]
    for name, untested in (("torch", "2.15.0"), ("ray", "2.62.0"), ("uvicorn", "0.59.0")):
        assert untested not in allowed[name] and version(name) in allowed[name]
