import pytest

from tests.deepseek.tiny import write_deepseek


@pytest.fixture(scope="session")
def first_release(tmp_path_factory):
    """Unquantised, with an MTP head."""
    return write_deepseek(tmp_path_factory.mktemp("deepseek-mtp"))


@pytest.fixture(scope="session")
def second_release(tmp_path_factory):
    """Unquantised, with DSpark."""
    return write_deepseek(tmp_path_factory.mktemp("deepseek-dspark"), "dspark")
