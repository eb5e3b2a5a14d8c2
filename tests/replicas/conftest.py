from contextlib import closing

import pytest

from enfilade.runtime.driver.engine import Engine
from tests.checkpoints import write_tiny
from tests.replicas.streams import options_for
from tests.runtime.chat_models import write_family


@pytest.fixture(scope="session")
def thinker(tmp_path_factory):
    """A tiny model whose chats have reasoning and tool calls."""
    return write_family(write_tiny(tmp_path_factory.mktemp("thinker"), num_hidden_layers=2), "qwen3.5")


@pytest.fixture(scope="session")
def alone(thinker):
    """One engine in this process, which nothing disturbs."""
    with closing(Engine(options_for(thinker))) as engine:
        yield engine
