import pytest

from tests.hybrid.tiny import write_hybrid


@pytest.fixture(scope="session")
def hybrid(tmp_path_factory):
    return write_hybrid(tmp_path_factory.mktemp("hybrid"))
