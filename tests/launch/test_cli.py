"""The command line: flags, errors and `generate --prompt`."""

import json
import logging
import re
import socket
import subprocess
import sys
from importlib.metadata import version

import pytest
from transformers import AutoTokenizer

from enfilade.launch.cli.command_flags import CommandFlags
from enfilade.launch.cli.vllm_flags import translate
from tests import oracle
from tests.launch.clients import NGRAM


def test_a_note_waits_for_the_end_of_a_streamed_answer(launch, tiny_qwen3, monkeypatch):
    def write_and_log(text):
        logging.getLogger("enfilade").info("note")
        logging.getLogger("enfilade").warning("urgent")

    monkeypatch.setattr("enfilade.launch.batch.command.write_now", write_and_log)
    code, _, err = launch("generate", tiny_qwen3, "--prompt", "a", "--max-tokens", "3", "--ignore-eos")
    lines = [line[20:] for line in err.splitlines() if line[20:] in ("note", "warning: urgent")]
    assert code == 0 and (pieces := len(lines) // 2) and lines == ["warning: urgent"] * pieces + ["note"] * pieces


def test_help_and_version_import_nothing_heavy():
    def run(*arguments):
        command = [sys.executable, "-X", "importtime", "-m", "enfilade.launch", *arguments]
        done = subprocess.run(command, capture_output=True, text=True, check=True)
        imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
        assert "typer" in imported and not imported & {"torch", "ray", "transformers", "grpc"}
        return done.stdout

    assert run("--version") == f"enfilade {version('enfilade')}\n"
    assert "generate" in run("--help")


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("sevre", "No such command 'sevre'"),
        ("serve --grpc-port 0", "give one model"),
        ("serve ./absent --grpc-port 70000", "--grpc-port"),
        ("serve ./absent --grpc-port 0 --enable-lora", "--enable-lora is not supported"),
        ("serve ./absent --grpc-port 0 --hf-token=secret", "--hf-token is not supported; set HF_TOKEN\n"),
        ("serve ./absent --grpc-port 0 --api-key=", "--api-key must be 1 to 1024"),
        ("serve ./absent --grpc-port 0 --drain-timeout nan", "--drain-timeout must be"),
        ("status --address nowhere", "the address must be HOST:PORT"),
        ("chat --temperature -1", "temperature must be"),
        ("serve ./absent --grpc-port 0 -dpl 2", "-dpl is not supported; use --dp alone"),
        ("serve ./absent --grpc-port 0 --no-enable-chunked-prefill", "--no-enable-chunked-prefill is not supported"),
        ("generate ./absent", "either --prompt"),
        ("generate ./absent --prompt a --input b", "either --prompt"),
        ("generate ./absent --prompt", "--prompt needs a value"),
        ("generate ./absent --prompt a --chat=no", "--chat takes no value"),
        ("generate ./absent --prompt a --no-thinking", "--no-thinking needs --chat"),
        ("generate ./absent --prompt a --chat --reasoning-effort max", "needs --chat and --thinking"),
        ("generate ./absent --prompt a --max-token 3", "did you mean --max-tokens?"),
        ("generate ./absent --prompt a --top-p 2", "top_p must be"),
        ("generate ./absent --prompt a --pp two", "--pp"),
        ("generate ./absent --prompt a --log-level loud", "--log-level must be"),
        ("generate ./absent --prompt a -sc {", "speculative_config is not JSON"),
        ("generate --model ./absent --prompt a", "there is no folder ./absent"),
        ("generate ./ab\nsent\x1b[2J --prompt a", r"./ab\nsent\x1b[2J"),
    ],
)
def test_a_mistake_is_one_line_that_names_it(launch, line, cause):
    code, out, err = launch(*line.split(" "))
    assert (code, out) == (2, "")
    assert err.startswith("error: ") and err.count("\n") == 1 and cause in err


def test_debug_shows_the_traceback(launch):
    assert "Traceback" in launch("generate", "./absent", "--prompt", "a", "--log-level", "DEBUG")[2]


def test_a_port_in_use_is_found_before_the_model(launch):
    with socket.create_server(("127.0.0.1", 0), reuse_port=True) as taken:
        port = taken.getsockname()[1]
        code, _, err = launch("serve", "./absent", "--grpc-port", port)
    assert (code, err) == (2, f"error: cannot listen on 127.0.0.1 port {port}: Address already in use\n")


def test_vllm_spellings_are_translated_and_values_are_left_alone():
    flags = {"--max-model-len": True, "--prompt": True, "--enforce-eager": False, "--grpc-port": True, "-tp": True}
    line = "my_model --max_model_len=9 --prompt --not_a_flag --enable-chunked-prefill --enforce_eager -tp 2"
    line += " --distributed-executor-backend ray --data_parallel_backend=ray --port 7 --grpc -- -odd_name"
    expected = "my_model --max-model-len 9 --prompt --not_a_flag --enforce-eager -tp 2 --grpc-port 7 -- -odd_name"
    assert translate(line.split(), CommandFlags(flags, {}, ())) == expected.split()


@pytest.mark.parametrize("chat", [False, True])
def test_a_prompt_gives_transformers_text_and_nothing_else_on_stdout(launch, tiny_qwen3, chat):
    tokenizer = AutoTokenizer.from_pretrained(tiny_qwen3)
    turn = [{"role": "user", "content": "héllo"}]
    text = tokenizer.apply_chat_template(turn, add_generation_prompt=True, tokenize=False) if chat else "héllo"
    expected = oracle.greedy(tiny_qwen3, tokenizer.encode(text), 24)
    flags = "--temperature", 0, "--max_tokens", 24, "-sc", json.dumps(NGRAM), *["--chat"] * chat
    code, out, err = launch("generate", tiny_qwen3, "--prompt", "héllo", *flags)
    assert (code, out) == (0, tokenizer.decode(expected, skip_special_tokens=True) + "\n")
    assert re.search(rf"^\S+ \S+ {len(expected)} tokens in .* tokens/s, \d+ of \d+ drafts accepted$", err, re.MULTILINE)


def test_only_a_given_seed_makes_sampling_repeat(launch, tiny_qwen3):
    def sample(*flags):
        quiet = "--log-level", "error", "--no-show-progress"
        code, out, err = launch("generate", tiny_qwen3, "--prompt", "a", "--max-tokens", 40, *quiet, *flags)
        assert (code, err) == (0, "")
        return out

    assert sample("--seed", 0) == sample("--seed", 0) != sample("--seed", 1)
    assert sample("--ignore-eos") != sample("--ignore-eos")
