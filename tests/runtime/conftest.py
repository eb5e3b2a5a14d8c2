import pytest

from enfilade import LLM
from tests.probes import ORACLE, PROBE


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
