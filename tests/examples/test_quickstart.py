from pathlib import Path

import pytest

from tests.support.tools import HOST

QUICKSTART = Path(__file__).parents[2] / "examples" / "quickstart.py"


@pytest.mark.parametrize("store", ["sqlite"], indirect=True)
def test_the_quickstart_refunds_once_with_or_without_a_provider(programs, provider):
    first, second = (programs.run(QUICKSTART, no_proxy=HOST).stdout for _ in range(2))
    assert (first, second) == ("Refunding 1200 cents on order-7\n" + second, "Done: receipt for order-7\n")
    assert programs.run(QUICKSTART, SUREFOOT_STORE="", SUREFOOT_PROVIDER_URL="").stdout == first
    assert [each.body for each in provider.effects] == ["order-7 1200"]
