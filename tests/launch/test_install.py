"""An installed copy works at PP 2 without the checkout."""

import json
import os
import shutil
import site
import subprocess
import sys
import venv
from pathlib import Path

import pytest

from tests import oracle
from tests.launch.children import ROOT

pytestmark = [pytest.mark.full, pytest.mark.skipif(not (ROOT / ".git").exists(), reason="needs a git checkout")]


def run(*command, cwd, check=True):
    env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True)
    assert done.returncode == 0 or not check, done.stdout + done.stderr
    return done


def build_wheel(folder):
    """From a copy, since setuptools would leave its build folder in the checkout, and reuse a stale one."""
    for name in run("git", "ls-files", "-z", "-co", "--exclude-standard", cwd=ROOT).stdout.split("\0")[:-1]:
        if os.path.lexists(ROOT / name):
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name, follow_symlinks=False)
    run(sys.executable, "-m", "build", "--wheel", "--no-isolation", cwd=folder)
    (wheel,) = (folder / "dist").glob("*.whl")
    moved = shutil.move(wheel, folder.parent)
    shutil.rmtree(folder)
    return moved


@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_generate_at_pp_2(origin, tiny_qwen3, tmp_path):
    venv.create(tmp_path / "env", symlinks=True)
    python, (packages,) = tmp_path / "env/bin/python", (tmp_path / "env/lib").glob("python*/site-packages")
    # This shows the dependencies, but runs none of their .pth files, such as the hook of an editable install.
    (packages / "dependencies.pth").write_text("\n".join(site.getsitepackages()))
    probe = python, "-c", "import enfilade.kernels.ops as ops; print(ops.__file__)"
    assert "No module named 'enfilade'" in run(*probe, cwd=tmp_path, check=False).stderr

    package = build_wheel(tmp_path / "copy") if origin == "wheel" else f"git+{ROOT.as_uri()}"
    offline = "--no-deps", "--no-index", "--no-build-isolation", "--ignore-installed"
    run(python, "-m", "pip", "install", *offline, package, cwd=tmp_path)
    assert Path(run(*probe, cwd=tmp_path).stdout.strip()).resolve().is_relative_to(packages.resolve())
    run(python, "-c", "from enfilade import Client", cwd=tmp_path)
    assert (packages / "enfilade/launch/remote/enfilade.proto").exists()

    (tmp_path / "in").write_text(json.dumps({"prompt": [1, 2, 3], "temperature": 0, "max_tokens": 8}))
    done = run(tmp_path / "env/bin/launch", "generate", tiny_qwen3, "--pp", "2", "--input", "in", cwd=tmp_path)
    assert json.loads(done.stdout)["token_ids"] == oracle.greedy(tiny_qwen3, [1, 2, 3], 8)
    assert "Rank 1 is stage 1" in done.stderr and "Layers on each stage: " in done.stderr
