"""Options that only tune vLLM are accepted and listed. All that are refused share one message."""

import json
import logging
import random
import re
import shlex
from dataclasses import fields
from pathlib import Path

import pytest
import yaml

from enfilade import ConfigError
from enfilade.launch import cli
from enfilade.launch.cli.foreign_flags import INSTEAD
from enfilade.launch.tools.shapes import SHAPES
from enfilade.runtime.config.options import EngineOptions
from enfilade.runtime.config.vllm_options import HARMLESS, TUNING
from tests.launch.parsing import commands, parse

SECRET = "s3cr3t"
TUNING_FLAGS = [
    "-O3",
    "-O 2",
    "-O=1",
    "-O.mode=3",
    "-cc.cudagraph_mode=NONE",
    "-cc.custom_ops+ all",
    """-cc '{"mode": 3}'""",
    "--compilation_config.pass_config.fuse_norm_quant true",
    "--attention-config.use_fp4_indexer_cache=True",
    "--cudagraph-capture-sizes 1 2 4",
    "--no-enable-flashinfer-autotune",
    "--no-async-scheduling",
    "--swap-space 16",
    "--limit-mm-per-prompt.image 0",
    "--structured-outputs-config.backend xgrammar",
    "--cpu-offload-gb 0.0",
]
OWN_FLAGS = ["m", "--tp 2", "--enforce-eager", f"--api-key={SECRET} --port 9", "--spec-tokens 3"]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(cli, "_commands", commands)


def test_tuning_flags_in_any_order_change_no_other():
    expected = parse(f"serve {' '.join(OWN_FLAGS)}")
    generator = random.Random(0)
    for _ in range(30):
        tuning = generator.sample(TUNING_FLAGS, 6)
        line = generator.sample(tuning + OWN_FLAGS, len(tuning) + len(OWN_FLAGS))
        found = parse(f"serve {' '.join(line)}")
        assert len(found["no_effect"]) == len(tuning)
        assert found | {"no_effect": None} == expected | {"no_effect": None}


def test_no_option_is_both_ignored_and_ours_or_refused():
    assert not TUNING & {*HARMLESS, *(option.name for option in fields(EngineOptions))}
    assert not {f"--{name.replace('_', '-')}" for name in TUNING} & INSTEAD.keys()


def test_one_line_lists_what_has_no_effect(launch):
    Path("c.yaml").write_text("compilation-config: {mode: 3}\ncudagraph-capture-sizes: [1, 2]\nnuma-bind: false\n")
    drafter = json.dumps({"method": "ngram", "attention_backend": "FLASH_ATTN"})
    line = "generate", "./absent", "--prompt", "a", "--config", "c.yaml", "-O3", "-sc", drafter
    err = launch(*line, "--load-format", "fastsafetensors")[2]
    assert re.findall("options of vLLM have no effect here: (.*)", err) == [
        "--compilation-config, --cudagraph-capture-sizes, --no-numa-bind, -O3, --load-format fastsafetensors, "
        "--speculative-config.attention_backend"
    ]
    assert launch(*line, "--log-level", "error")[2] == "error: there is no folder ./absent\n"


def test_all_refusals_are_one_message_with_no_secret_in_it(launch):
    Path("c.yaml").write_text(f"apikey: {SECRET}\nenable-sleep-mode: true\n")
    line = f"serve m --config c.yaml --enable-lora --hf-token -{SECRET} -dcp 2 -O3 --kv-cache-dtype fp8_e5m2 --tp 0"
    code, _, err = launch(*line.split())
    assert code == 2 and err.startswith("error: 7 options are refused: ") and err.count("\n") == 1
    causes = "--enable-lora", "--hf-token", "-dcp 2", "line 1: --apikey", "line 2: --enable-sleep-mode"
    assert all(cause in err for cause in (*causes, "kv_cache_dtype", "tensor_parallel_size"))
    assert SECRET not in err and "-O3" not in err
    assert launch("serve", "m", "--dtype", "int3", "--pp", 0)[2].startswith("error: 2 options are refused: ")


@pytest.mark.parametrize("other", ["--enable-lora", "--dtype=int3"])
def test_refused_parsers_are_in_that_message_too(launch, other):
    chat = "--tool-call-parser", "absent", "--reasoning-parser", "absent", "--default-chat-template-kwargs", "[]"
    code, _, err = launch("serve", "./absent", other, *chat)
    assert code == 2 and err.startswith("error: 4 options are refused: ") and all(flag in err for flag in chat[::2])


@pytest.mark.parametrize(
    "flag",
    [
        "--structured-outputs-config.enable_in_reasoning true",
        """--structured-outputs-config '{"backend": "xgrammar", "disable_any_whitespace": true}'""",
        "--attention-config.use_non_causal True",
        "--chat-template-content-format string",
        "--disable-sliding-window",
        "--logits-processors a:B",
        "--masked-token-ids 1 2",
        "--tokenizer-revision old",
        "--middleware auth.Check",
        "--ssl-ciphers HIGH",
        "--swap-space.size 1",
    ],
)
def test_a_flag_that_would_change_answers_or_safety_is_refused(flag):
    with pytest.raises(ConfigError, match="not supported"):
        parse(f"serve m {flag}")


def test_a_tuning_flag_with_no_value_does_not_swallow_the_key():
    with pytest.raises(ConfigError, match=r"^--attention-backend needs a value$"):
        parse(f"serve m --attention-backend --api-key={SECRET}")


def test_the_same_options_are_keywords(caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("enfilade"), "propagate", True)
    drafter = {"method": "dflash", "model": "d"}
    tuned = drafter | {"draft_sample_method": "greedy", "rejection_sample_method": "standard"}
    with caplog.at_level("INFO", "enfilade"):
        options = EngineOptions.from_keywords("m", swap_space=4, compilation_config=3, speculative_config=tuned)
    assert options == EngineOptions("m", speculative_config=drafter)
    assert "swap_space, compilation_config, speculative_config.draft_sample_method, speculative_" in caplog.text
    for kept in {"method": "mtp", "draft_sample_method": "greedy"}, drafter | {"rejection_sample_method": "synthetic"}:
        assert EngineOptions.from_keywords("m", speculative_config=kept).speculative_config == kept
    with pytest.raises(ConfigError, match=r"^3 options .*hf_config_path.*enable_lora must be False.*dtype must be"):
        EngineOptions.from_keywords("m", hf_config_path="c", enable_lora=True, dtype="int3")


def test_json_flags_can_come_a_key_at_a_time(launch):
    found = parse(
        """serve m --default-chat-template-kwargs '{"a": 1}' --default_chat_template_kwargs.enable_thinking False """
        "--override-generation-config.top_p=0.5"
    )
    assert json.loads(found["default_chat_template_kwargs"]) == {"a": 1, "enable_thinking": False}
    assert json.loads(found["override_generation_config"]) == {"top_p": 0.5}
    code, _, err = launch("serve", "./absent", "--default-chat-template-kwargs", "[]")
    assert code == 2 and "--default-chat-template-kwargs must be a JSON object" in err


def test_hf_overrides_come_whole_dotted_or_from_a_file_and_are_planned(launch, tmp_path):
    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768}
    (tmp_path / "flags.yaml").write_text(yaml.safe_dump({"hf_overrides": {"rope_parameters": yarn}}))
    dotted = " ".join(f"--hf-overrides.rope_parameters.{key} {value}" for key, value in yarn.items())
    for flags in f"--config {tmp_path / 'flags.yaml'}", dotted:
        assert json.loads(parse(f"serve m {flags}")["hf_overrides"]) == {"rope_parameters": yarn}
    line = "plan", SHAPES / "qwen3-4b", "--gpu", "h100-80gb", "--max-model-len", "128K"
    code, out, _ = launch(*line, *dotted.split())
    (printed,) = re.findall(r"^launch (.*)", out, re.MULTILINE)
    assert code == 0 and json.loads(parse(printed)["hf_overrides"]) == {"rope_parameters": yarn}
    assert "the model has 40960 positions" in launch(*line)[2]


def test_default_template_kwargs_reach_the_template(launch, tiny_qwen3):
    flags = "generate", tiny_qwen3, "--temperature", 0, "--max-tokens", 8
    chat = "--chat", "--chat-template", "{{ greeting }}{{ messages[0].content }}"
    code, out, _ = launch(*flags, *chat, "--prompt", "b", "--default-chat-template-kwargs", '{"greeting": "why a "}')
    assert code == 0 and out == launch(*flags, "--prompt", "why a b")[1]


def test_plan_takes_serves_flags_and_repeats_them_without_the_key(launch):
    serve, plan = (commands().commands[name].params for name in ("serve", "plan"))
    assert {flag for each in serve for flag in each.opts} <= {flag for each in plan for flag in each.opts}
    line = f"{SHAPES / 'qwen3-4b'} -tp 2 --grpc --port 7 --served-model-name a 'b c' --disable-log-stats"
    code, out, _ = launch("plan", *shlex.split(line), "--api-key", SECRET, "--gpu", "l4-24gb")
    (printed,) = re.findall(r"^launch (.*)", out, re.MULTILINE)
    assert code == 0 and parse(printed) == parse(f"serve {line} --api-key $ENFILADE_API_KEY") and SECRET not in out
    assert launch("plan", *shlex.split(line), "--gpu", "l4-24gb", "--tool-call-parser", "absent")[0] == 2
