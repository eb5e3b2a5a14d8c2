"""Command lines, variables and YAML files that were written for vLLM or SGLang."""

import codecs
import json
import re
from pathlib import Path

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from enfilade import LLM, ConfigError, SamplingParams
from enfilade.launch import cli
from enfilade.launch.cli.config_file import read_config
from enfilade.launch.cli.foreign_flags import INSTEAD
from enfilade.launch.tools.bench.suite.figures import Sizes
from enfilade.runtime.config.options import EngineOptions
from enfilade.runtime.config.resolve import resolve, stage_layers
from tests import oracle
from tests.deepseek.tiny import write_deepseek
from tests.launch.parsing import commands, documented, parse
from tests.runtime.drafters.tiny import save, tiny_config

PAGE = (Path(__file__).parents[2] / "docs/switching.md").read_text()
EXAMPLE = re.search(r"```yaml\n(.*?)```", PAGE, re.DOTALL)[1]
SECRET = "s3cr3t"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(cli, "_commands", commands)
    Path("serve.yaml").write_text(EXAMPLE)


def with_file(text, line=""):
    Path("c.yaml").write_bytes(text if isinstance(text, bytes) else text.encode())
    return parse(f"serve --config c.yaml {line}")


def drafts(found):
    return json.loads(found["speculative_config"])


@pytest.mark.parametrize("page", ["switching", "launch", "bench-serve"])
def test_the_manuals_commands_parse(page):
    lines = documented(f"docs/{page}.md")
    assert lines and all(map(parse, lines))


def test_the_pages_flags_do_what_it_says():
    vllm, sglang, stored = map(parse, documented("docs/switching.md"))
    assert (vllm["tensor_parallel_size"], drafts(vllm)) == (2, {"method": "ngram", "num_speculative_tokens": 4})
    assert drafts(sglang) == {"method": "dflash", "model": "z-lab/Qwen3-4B-DFlash-b16", "num_speculative_tokens": 15}
    assert (stored["model_flag"], stored["tensor_parallel_size"]) == ("Qwen/Qwen3-4B", 4)
    assert drafts(stored) == {"method": "ngram", "num_speculative_tokens": 2} and not stored["enable_prefix_caching"]
    harmless = re.findall("`(--.*?)`", PAGE.partition("are accepted:")[2].partition("##")[0])
    found = parse(f"serve m {' '.join(harmless)}")
    assert len(found["no_effect"]) == len(harmless) > 10
    assert found | {"no_effect": None} == parse("serve m") | {"no_effect": None}
    pairs = re.findall(r"^\| `(\S+)` \| `(\S+)` \|", PAGE.partition("## From SGLang")[2], re.MULTILINE)
    assert len(pairs) > 10
    for theirs, ours in pairs:
        with pytest.raises(ConfigError, match=rf"^{theirs} is not supported; use {ours}\b"):
            parse(f"serve m {theirs} 1")


def test_advice_names_only_flags_that_exist():
    ours = {flag for each in commands().commands.values() for p in each.params for flag in p.opts + p.secondary_opts}
    advised = {flag for advice in INSTEAD.values() for flag in re.findall(r"--[\w-]+", advice)}
    assert advised - ours <= {"--spec-method", "--spec-model", "--spec-tokens", "--grpc"}
    with pytest.raises(ConfigError, match=r"^--tp-size is not supported$"):
        parse("status --tp-size 2")


def test_the_flags_of_vllm_scripts_are_taken():
    found = parse(
        "serve --model m --served-model-name n --tokenizer t --revision r --dtype half --max-model-len 8k --seed 1 "
        "--load-format dummy --trust-remote-code -tp 2 -pp 3 -dp 1 --enable-expert-parallel --block-size 32 "
        "--distributed-executor-backend ray --gpu-memory-utilization .8 --kv-cache-memory-bytes 1G --max-num-seqs 9 "
        "--kv-cache-dtype auto --no-enable-prefix-caching --max-num-batched-tokens 64 --enable-chunked-prefill "
        "--enforce-eager --host ::1 --port 9 --api-key a b --chat-template t.jinja --enable-auto-tool-choice "
        "--tool-call-parser hermes --reasoning-parser qwen3"
    )
    assert (found["pipeline_parallel_size"], found["port"], list(found["api_key"])) == (3, 9, ["a", "b"])


@pytest.mark.parametrize(
    ("line", "ports"),
    [("--grpc", (None, 8000)), ("--port 7 --grpc", (None, 7)), ("--grpc --port 7 --grpc-port 8", (7, 8))],
)
def test_grpc_takes_the_one_port(line, ports):
    found = parse(f"serve m {line}")
    assert (found["port"], found["grpc_port"]) == ports


@pytest.mark.parametrize(
    "line",
    [
        "--spec-method dflash --spec_model 123 --spec-tokens=7",
        "--speculative_config.method dflash -sc.model=123 --speculative-config.num_speculative_tokens 7",
        """--spec-tokens 7 -sc '{"method": "dflash", "model": "123"}' --spec-method dflash""",
    ],
)
def test_the_speculative_config_can_come_in_parts(line):
    assert drafts(parse(f"gate m {line}")) == {"method": "dflash", "model": "123", "num_speculative_tokens": 7}


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("""m -sc '{"method": "mtp"}' --spec-method ngram""", "--spec-method sets .* another value"),
        ("m -sc [] --spec-tokens 2", "must be a JSON object"),
        ("m --rope-scaling.factor 3", "--rope-scaling.factor is not supported; use --hf-overrides"),
        ("m -dp 2 --data-parallel-external-lb", "start separate servers"),
        ("m --config serve.yaml --config serve.yaml", "once"),
        ("m --config absent.yaml", "cannot read --config absent.yaml: No such file"),
        (f"--api-key a {SECRET} m", "give the model first$"),
        (f"--config serve.yaml --api-key a {SECRET}", "give the model first$"),
    ],
)
def test_refusals(line, cause):
    with pytest.raises(ConfigError, match=cause):
        parse(f"serve {line}")


def test_the_model_may_still_follow_one_key():
    found = parse("serve --api-key a m")
    assert (found["model"], list(found["api_key"])) == ("m", ["a"])


def test_the_command_line_wins_wherever_the_file_is_named():
    text = EXAMPLE + "api_key: [a, 0123]\nenforce-eager: yes\nrevision: 1.10\ntokenizer:\ntrust-remote-code: false\n"
    alone = with_file(text)
    assert (list(alone["api_key"]), alone["revision"], alone["tokenizer"]) == (["a", "0123"], "1.10", None)
    line = """other --tp 1 --enable-prefix-caching --no-enforce-eager --api-key c -sc '{"method": "mtp"}'"""
    plain = parse(f"serve {line} --revision 1.10 --no-trust-remote-code")
    assert with_file(text, line) == parse(f"serve {line} --config=c.yaml") == plain


@pytest.mark.parametrize("command", ["serve", "generate", "gate", "bench", "bench shard", "plan --gpus 2 --gpu h100"])
def test_every_engine_command_reads_a_file(command):
    flags = """--model Qwen/Qwen3-4B -tp 2 --no-enable-prefix-caching"""
    flags += """ -sc '{"method": "ngram", "num_speculative_tokens": 4}'"""
    assert parse(f"{command} --config serve.yaml") == parse(f"{command} {flags}")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r\n\r\n", "  \r"])
def test_a_file_as_people_save_it_reads_as_a_clean_one(encoding, ending):
    for text in EXAMPLE, EXAMPLE.rstrip(), f"\n# Ünïcode\n---\n{EXAMPLE}\n":
        assert with_file(text.replace("\n", ending).encode(encoding)) == parse("serve --config serve.yaml")


def test_an_empty_file_sets_nothing():
    assert with_file(codecs.BOM_UTF8 + b"# Nothing.\n", "m") == parse("serve m")


_SCALARS = st.none() | st.booleans() | st.integers() | st.text(st.characters(exclude_categories=["C"]), max_size=8)
_KEYS = st.text("abc_", min_size=1, max_size=3).map("k{}".format)


@settings(max_examples=30, derandomize=True, deadline=None, database=None)
@given(st.dictionaries(_KEYS, _SCALARS | st.lists(_SCALARS, max_size=2) | st.floats(0.01, 100)), st.booleans())
def test_a_mapping_means_what_it_means_to_pyyaml(tmp_path_factory, mapping, flow):
    path = tmp_path_factory.getbasetemp() / "mapping.yaml"
    path.write_text(yaml.safe_dump({"key": mapping}, default_flow_style=flow))
    assert json.loads(read_config(path)[0].values[0]) == yaml.safe_load(path.read_text())["key"]


_BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{i + 1}: &a{i + 1} [{f'*a{i}, ' * 30}]\n" for i in range(6))
BAD_FILES = {
    "tp: 1\n\ntp: 2": "line 3: tp is given twice",
    "tp: 1\ntensor_parallel_size: 2": "line 2: tensor_parallel_size is given twice",
    "speculative-config: {method: a, method: b}": "method is given twice",
    "port: 1\ncontext-length: 9": "line 2: --context-length is not supported; use --max-model-len",
    "enable-prefix-cachng: false": "did you mean --enable-prefix-caching",
    "enable-chunked-prefill: false": "--no-enable-chunked-prefill is not supported",
    "enable-lora: true": "--enable-lora is not supported",
    "enforce-eager: 2": "must be true or false",
    "dtype: [a, b]": "takes one value",
    "config: c.yaml": "belongs on the command line",
    "- tp": "expected lines of",
    "tp: 1\n\tpp: 2": "line 2: not valid YAML: use spaces",
    "tp: \xe9".encode("latin-1"): "not UTF-8",
    'model: "\\0"': "NUL",
    "model: !!python/name:os.system": "tags are not supported",
    "#" * 2**18 + "\n": "larger than 256 KiB",
    "a: " + "[" * 1000: "nested more than 8",
    "a: &a [*a]": "aliases nest it",
    _BOMB: "with its aliases written out",
    f"api-key:{SECRET}": "with a space after the colon",
    f"tp: 1\napi-key:{SECRET}\npp: 1": "line 2: .*with a space after the colon",
    f"{{api-key:{SECRET}}}": "with a space after the colon",
    f"api-key: *{SECRET}": "undefined alias",
    f"api-key: !{SECRET}": "in quotes",
    f"api-key: !{SECRET}!x": "tag handle",
    f"api-key: '{SECRET}": "not valid YAML",
    f"api-key: {SECRET} {SECRET}": "--api-key must be",
    f"api-key: {SECRET}\napi-key: {SECRET}": "given twice",
    f"apikey: {SECRET}": "did you mean --api-key",
}


@pytest.mark.parametrize("text", BAD_FILES, ids=BAD_FILES.values())
def test_a_bad_file_is_one_line_with_no_key_in_it(launch, text):
    Path("c.yaml").write_bytes(text if isinstance(text, bytes) else text.encode())
    code, out, err = launch("serve", "./absent", "--config", "c.yaml", "--log-level", "debug")
    assert (code, out) == (2, "") and re.search(BAD_FILES[text], err.partition("\n")[0]) and SECRET not in err


def test_variables_with_no_effect_are_named(launch, monkeypatch):
    for name in "VLLM_HOST_IP", "VLLM_USE_V1", "VLLM_API_KEY":
        monkeypatch.setenv(name, SECRET)
    err = launch("generate", "./absent", "--prompt", "a")[2]
    assert "warning: VLLM_HOST_IP is not supported; " in err
    assert "VLLM_USE_V1" in err and "VLLM_API_KEY" not in err and SECRET not in err


def test_the_layer_partition(tiny_qwen3, monkeypatch):
    def stages(**options):
        config = resolve(EngineOptions.from_keywords(tiny_qwen3, device="cpu", **options))
        return [list(config.parallel_state(rank).layers(5)) for rank in range(config.num_ranks)]

    monkeypatch.setenv("VLLM_PP_LAYER_PARTITION", "1, 4")
    assert stages(pp=2) == [[0], [1, 2, 3, 4]] and stages() == [[0, 1, 2, 3, 4]]
    assert stages(pp=2, pp_layer_partition=[4, 1]) == [[0, 1, 2, 3], [4]]
    for options, cause in [
        ({"pp": 3}, "5 layers on 2 stages, but the model has 5 and PP is 3"),
        ({"pp": 2, "pp_layer_partition": "3,3"}, "6 layers on 2 stages"),
        ({"pp": 2, "pp_layer_partition": "5,0"}, "each stage's number of layers"),
    ]:
        with pytest.raises(ConfigError, match=cause):
            stages(**options)


def test_by_default_the_stage_with_a_separate_drafter_has_fewer_layers():
    def sizes(drafter, **options):
        options = Sizes().dense.options(device="cpu", speculative_config=drafter, **options)
        return stage_layers(resolve(options))

    dflash = {"model": str(Sizes().drafter.folder)}
    assert sizes(dflash, pp=2) == sizes(dflash, pp=2, tp=2) == [24, 12] and sizes(dflash, pp=4) == [12, 12, 11, 1]
    assert sizes({"method": "ngram"}, pp=2) == sizes(dflash, pp=2, pp_layer_partition="18,18") == [18, 18]


def test_deepseeks_layers_are_weighed_too(tmp_path):
    target = write_deepseek(tmp_path / "model")
    raw = json.loads((target / "config.json").read_text())
    like = {"hidden_size": raw["hidden_size"], "vocab_size": raw["vocab_size"]}
    drafter = save(tmp_path / "drafter", tiny_config("dflash", num_target_layers=raw["num_hidden_layers"], **like))
    options = {"device": "cpu", "pp": 2, "load_format": "dummy", "speculative_config": {"model": drafter}}
    assert 0 < resolve(EngineOptions.from_keywords(target, **options)).tail_layers < 2


def test_a_draft_head_inside_the_checkpoint_is_weighed_too(tmp_path):
    target = write_deepseek(tmp_path / "model")
    options = EngineOptions.from_keywords(target, device="cpu", pp=2, load_format="dummy", speculative_config={})
    config = resolve(options)
    assert config.speculative.has_weights and config.speculative.folder is None
    assert config.tail_layers > 0.5


@pytest.mark.full
def test_uneven_stages_give_transformers_tokens(tiny_qwen3):
    prompt = oracle.random_ids(0, 20)
    with LLM(tiny_qwen3, pp=2, pp_layer_partition="1,4", speculative_config={"method": "ngram"}) as llm:
        (result,) = llm.generate([prompt], SamplingParams(temperature=0, max_tokens=24))
    assert result.token_ids == oracle.greedy(tiny_qwen3, prompt, 24)
