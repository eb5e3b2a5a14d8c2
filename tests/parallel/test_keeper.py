import subprocess
import sys

import psutil

# The grandchild leaves the session and is orphaned, as a daemon would be.
SPAWN = """
import subprocess, sys, time
sleeper = "import subprocess; print(subprocess.Popen(['sleep', '600'], start_new_session=True).pid, flush=True)"
subprocess.run([sys.executable, "-c", sleeper])
print("orphaned", flush=True)
time.sleep(600)
"""


def test_the_keeper_ends_all_descendants_and_nothing_else(tmp_path):
    command = [sys.executable, "-m", "enfilade.parallel.ray.keeper", str(tmp_path), sys.executable, "-c", SPAWN]
    with subprocess.Popen(["sleep", "600"]) as bystander:
        try:
            with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as keeper:
                orphan = psutil.Process(int(keeper.stdout.readline()))
                keeper.stdout.readline()
                assert orphan.is_running()
            assert not orphan.is_running()
            assert not tmp_path.exists()
            assert bystander.poll() is None
        finally:
            bystander.kill()
