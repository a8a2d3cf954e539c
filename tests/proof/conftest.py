import pytest

from tests.support.victims import Victims


@pytest.fixture
def victims(tmp_path):
    return Victims(tmp_path)
