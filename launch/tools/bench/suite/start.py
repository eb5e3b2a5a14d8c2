"""The part that times a new process, from its command to its first token."""

import subprocess
import sys
import tempfile
import time

from enfilade.launch.tools.bench.suite.figures import Figure, Measured, Sizes
from enfilade.launch.tools.bench.suite.text import stand_in_tokenizer
from enfilade.launch.tools.device import release_memory
from enfilade.runtime.errors import EnfiladeError
from enfilade.runtime.llm import LLM


def start(sizes: Sizes) -> Measured:
    with stand_in_tokenizer(sizes.dense) as tokenizer:
        with LLM(**vars(sizes.dense.options(tokenizer=tokenizer))) as llm:  # Warms the caches on disk.
            llm.generate("Hello", llm.default_params(max_tokens=1))
        release_memory(llm.engine.config.device)
        flags = "--load-format dummy --ray-address local --prompt Hello --max-tokens 1 --tokenizer"
        seconds = _first_output("generate", *flags.split(), tokenizer, "--", str(sizes.dense.folder))
    return [Figure(f"{sizes.dense.name}, from the command to the first token", seconds, "s", 15)], {}


def _first_output(*arguments: str) -> float:
    with tempfile.TemporaryFile() as log:
        began, command = time.perf_counter(), [sys.executable, "-m", "enfilade.launch", *arguments]
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=log) as child:
            assert child.stdout
            child.stdout.read(1)
            seconds = time.perf_counter() - began
            child.stdout.read()
        if child.returncode:
            log.seek(0)
            raise EnfiladeError(f"`launch generate` failed: {log.read()[-500:].decode(errors='replace').strip()}")
    return seconds
