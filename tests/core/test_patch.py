import pytest
from hypothesis import given
from hypothesis import strategies as st

from surefoot.core import codec, patch
from surefoot.core.chain import Inconsistent

KEYS = st.sampled_from(["a", "b", "c", "$bytes", "set"])
VALUES = st.recursive(
    st.sampled_from([0, 1, 1.0, True, False, None, -0.0, 0.0, float("nan"), "", "x", b"x", 2**70]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS | st.just(7), inner, max_size=3),
    max_leaves=8,
)
MAPPINGS = st.dictionaries(KEYS, VALUES)


def applied(start, changes):
    draft = patch.Draft(start)
    draft.apply(changes)
    return draft.value


def spelled(value):
    return {key: repr(item) for key, item in value.items()}


@given(MAPPINGS, MAPPINGS)
def test_a_stored_patch_turns_the_old_value_into_exactly_the_new(old, new):
    before = repr(old)
    stored = codec.decode(codec.encode(patch.between(old, new), "a patch"))
    assert spelled(applied(old, stored)) == spelled(new)
    assert repr(old) == before


def test_a_patch_holds_only_what_changed():
    old = {"same": "x" * 100, "list": [1, 2], "deep": {"kept": 1, "gone": 2, "log": ["a"]}}
    new = {"same": "x" * 100, "list": [1, 2, 3], "deep": {"kept": 1, "log": ["a", "b"]}}
    assert patch.between(old, new) == {
        "extend": {"list": [3]},
        "within": {"deep": {"unset": ["gone"], "extend": {"log": ["b"]}}},
    }


def test_values_that_python_calls_equal_are_still_a_change():
    assert repr(applied({"a": [1]}, patch.between({"a": [1]}, {"a": [True, 2]}))) == "{'a': [True, 2]}"


@pytest.mark.parametrize("bad", [{"extend": {"n": [1]}}, {"within": {"n": {}}}, {"unset": ["x"]}, {"other": {}}])
def test_a_patch_that_does_not_fit_changes_nothing(bad):
    draft = patch.Draft({"n": 1})
    with pytest.raises(Inconsistent):
        draft.apply({"set": {"m": 2}} | bad)
    assert draft.value == {"n": 1}
