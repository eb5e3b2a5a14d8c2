"""Codex's own CLI, with an empty home and no network but loopback."""

import json
import shutil
import subprocess
import sys

import pytest

from tests.launch.children import ROOT
from tests.launch.codex_loop import CALL
from tests.runtime.chat_models import write_family

ISOLATED = ["unshare", "--map-root-user", "--net"]


@pytest.mark.full
def test_codex_finishes_a_tool_loop(roomy_qwen3, tmp_path_factory):
    for program in ("codex", "unshare", "ip"):
        if not shutil.which(program):
            pytest.skip(f"needs {program}")
    if subprocess.run([*ISOLATED, "true"]).returncode:
        pytest.skip("needs the right to make network namespaces")
    tokenizer = write_family(tmp_path_factory.mktemp("qwen3.5"), "qwen3.5")
    arguments = [shutil.which("codex"), roomy_qwen3, tokenizer, tmp_path_factory.mktemp("home")]
    command = [*ISOLATED, sys.executable, "-m", "tests.launch.codex_loop", *arguments]
    ran = json.loads(subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, check=True).stdout)

    assert (ran["status"], ran["output"].strip()) == (0, "The loop is done.")
    first, second = ran["prompts"]
    assert second.startswith(first + CALL) and "42pears" in second.removeprefix(first + CALL)
