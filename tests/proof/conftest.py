import pytest

from tests.support.victims import Victims


@pytest.fixture
def victims(tmp_path, tmp_path_factory):
    return Victims.sharing_bytecode(tmp_path, tmp_path_factory)
