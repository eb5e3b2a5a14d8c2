from functools import cache
from types import SimpleNamespace

import pytest

from enfilade import LLM
from enfilade.runtime.chat.tokenizer import Tokenizer
from tests.probes import ORACLE, PROBE
from tests.runtime.chat_models import write_family
from tests.runtime.published_models import load_published


@pytest.fixture(scope="session")
def plain(tiny_qwen3):
    """One rank, float32, no drafts, no prefix cache, no padding."""
    with LLM(tiny_qwen3, dtype="float32", enable_prefix_caching=False, enforce_eager=True, **PROBE) as llm:
        yield llm


@pytest.fixture(scope="session")
def oracle(tiny_qwen3):
    """One rank with the oracle drafter."""
    with LLM(tiny_qwen3, dtype="float32", **ORACLE, **PROBE) as llm:
        yield llm


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    """Loads the tokenizer of a chat family."""

    @cache
    def load(family, markers="ordinary"):
        folder = write_family(tmp_path_factory.mktemp("family"), family, markers)
        architecture = "DeepseekV4ForCausalLM" if family == "deepseek" else "LlamaForCausalLM"
        return Tokenizer(folder, SimpleNamespace(folder=folder, architecture=architecture, eos_token_ids=(257,)))

    return load


@pytest.fixture(scope="session")
def published(tmp_path_factory):
    """Loads the tokenizer of a family with its published template."""
    return cache(lambda name: load_published(tmp_path_factory.mktemp("published"), name))
