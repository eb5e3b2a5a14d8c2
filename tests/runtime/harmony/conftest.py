import pytest

from enfilade.runtime.chat.tokenizer import Tokenizer
from tests.runtime.harmony.gpt_oss import write_gpt_oss_tokenizer


@pytest.fixture(scope="session")
def tokenizer(tmp_path_factory):
    return Tokenizer(write_gpt_oss_tokenizer(tmp_path_factory.mktemp("gpt-oss")))
