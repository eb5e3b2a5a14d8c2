"""Runs Codex's CLI against a scripted server. `test_codex.py` starts it in a network namespace of its own."""

import json
import os
import socket
import subprocess
import sys
from contextlib import closing
from pathlib import Path

from tests.launch.clients import make_engine
from tests.launch.scripted import scripted, thought, xml_call

CALL = thought("I should run it.", xml_call("exec_command", cmd="echo $((6 * 7))pears"))
FINAL = thought("It ran.", "The loop is done.")
CONFIG = """
model = "tiny"
model_provider = "local"
check_for_update_on_startup = false

[analytics]
enabled = false

[feedback]
enabled = false

[model_providers.local]
name = "Enfilade"
base_url = "{url}/v1"
wire_api = "responses"
request_max_retries = 0
stream_max_retries = 0
"""


def main(codex, model, tokenizer, home):
    assert [name for _, name in socket.if_nameindex()] == ["lo"], "Codex must have no way out"
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    with closing(make_engine(model, max_num_seqs=1)) as engine, scripted(engine, tokenizer) as server:
        server.script.say(CALL)
        server.script.say(FINAL)
        (home / ".codex").mkdir()
        (home / ".codex/config.toml").write_text(CONFIG.format(url=server.url))
        command = [codex, "exec", "--skip-git-repo-check", "Run the command."]
        environment = {"HOME": str(home), "PATH": os.environ["PATH"]}
        ran = subprocess.run(
            command, cwd=home, env=environment, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, text=True, timeout=60
        )
        print(json.dumps({"status": ran.returncode, "output": ran.stdout, "prompts": server.script.prompts}))


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
