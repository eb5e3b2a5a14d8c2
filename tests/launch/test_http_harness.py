"""lm-evaluation-harness scores a small task through the endpoint, and through its own transformers backend."""

import json
import os
import subprocess
import sys
from contextlib import closing

import pytest

from tests import oracle
from tests.checkpoints import SMOL
from tests.launch.clients import NGRAM, make_engine
from tests.launch.web import COMPLETIONS, attached

PYTHON = os.environ.get("LM_EVAL_PYTHON", sys.executable)
PREAMBLE = "These are questions about the world, each followed by its answer. Every answer is short and true.\n"
QUESTIONS = {
    "What is the capital of France?": ["Paris", "Lyon", "The capital of France is Paris."],
    "Which animal says moo?": ["A cow", "The common house cat", "None"],
    "What is 12 times 12?": ["144", "124", "1,440"],
    "How do you write Tokyo in Japanese?": ["東京", "大阪", "🙂"],
    "Which gas do plants take in?": ["Carbon dioxide", "Helium", "Neon, naïvely"],
    "Continue: red green blue, red green blue, red": ["green blue, red green blue", "blue green", "red"],
}


def evaluate(folder, backend, arguments):
    """The log-likelihood of each choice, and whether it is the greedy answer."""
    command = [PYTHON, "-m", "lm_eval", "--model", backend, "--model_args", arguments, "--tasks", "local", "--device"]
    command += [
        "cpu",
        "--include_path",
        folder,
        "--batch_size",
        "4",
        "--log_samples",
        "--output_path",
        folder / backend,
    ]
    offline = {"HF_HUB_OFFLINE": "1", "HF_DATASETS_CACHE": str(folder / "cache"), "NO_PROXY": "127.0.0.1"}
    done = subprocess.run(command, env=os.environ | offline, cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    (samples,) = (folder / backend).rglob("samples_*.jsonl")
    rows = sorted(map(json.loads, samples.read_text().splitlines()), key=lambda row: row["doc_id"])
    return [(float(value), str(greedy)) for row in rows for value, greedy in row["filtered_resps"]]


@pytest.mark.full
def test_log_likelihoods_equal_those_of_the_transformers_backend(tmp_path):
    if subprocess.run([PYTHON, "-c", "import lm_eval, tenacity"], capture_output=True).returncode:
        pytest.skip("needs lm_eval[api], here or in the Python that LM_EVAL_PYTHON names")
    from transformers import AutoTokenizer

    rows = [{"text": f"{PREAMBLE}Q: {question}\nA:", "choices": choices} for question, choices in QUESTIONS.items()]
    hf = AutoTokenizer.from_pretrained(SMOL)
    for row in rows[:2]:  # So that some choices are the greedy answer.
        row["choices"] = [*row["choices"], hf.decode(oracle.greedy(SMOL, hf.encode(row["text"]), 2)).strip()]
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    task = {"task": "local", "dataset_path": "json", "dataset_kwargs": {"data_files": {"test": "rows.jsonl"}}}
    task |= {"test_split": "test", "output_type": "multiple_choice", "metric_list": [{"metric": "acc"}]}
    task |= {"doc_to_text": "text", "doc_to_choice": "choices", "doc_to_target": 0}
    (tmp_path / "local.yaml").write_text(json.dumps(task))

    options = {"pp": 2, "speculative_config": NGRAM, "max_num_seqs": 4, "max_num_batched_tokens": 64}
    with closing(make_engine(SMOL, max_model_len=2048, **options)) as engine, attached(engine, "smol") as server:
        tokenizer, endpoint = engine.tokenizer, f"model=smol,base_url={server.url}{COMPLETIONS}"
        ours = evaluate(tmp_path, "local-completions", f"{endpoint},tokenizer={tokenizer.folder}")
    theirs = evaluate(tmp_path, "hf", f"pretrained={tokenizer.folder},dtype=float32")

    lengths = [len(tokenizer.encode(f" {choice}")) for row in rows for choice in row["choices"]]
    worst = max(abs(a - b) / length for (a, _), (b, _), length in zip(ours, theirs, lengths, strict=True))
    print(f"{len(lengths)} choices of {sum(lengths)} tokens differ by {worst:.1e} a token at most")
    assert worst < 1e-3
    assert [greedy for _, greedy in ours] == [greedy for _, greedy in theirs]
    assert {greedy for _, greedy in ours} == {"True", "False"}
