import pytest
from msgspec import Raw

from surefoot import Blocked
from surefoot.core import chain

KEY = chain.Key("tenant", "stream", "name")


def sealed(*values, key=KEY):
    return chain.seal(chain.origin(key), [chain.Envelope("set", 0.0, 0, Raw(b"%d" % value)) for value in values])


A, B, C = sealed(1, 2, 3)


def deliver(*records):
    validator = chain.Validator(KEY, lambda revision, envelope: None)
    try:
        validator.feed(records)
        validator.finish(chain.link_of(C))
    except Blocked as error:
        return validator, error
    return validator, None


def test_an_identical_duplicate_is_skipped():
    validator, error = deliver(A, A, B, C, B)
    assert (error, validator.applied, validator.skipped) == (None, 3, [1, 2])


@pytest.mark.parametrize(
    ("records", "applied", "message"),
    [
        ([B, C], 0, "expected revision 1, got 2"),
        ([C, B, A], 0, "expected revision 1, got 3"),
        ([A, B], 2, "ends at revision 2, short of the known head, revision 3"),
        ([A, B, sealed(1, 9)[1], C], 2, "revision 2 was delivered twice with different content"),
        ([A, (1, A[1] + b" ", A[2])], 1, "revision 1 was delivered twice with different content"),
        ([A, (2, B[1].replace(b":2", b":7"), B[2]), C], 1, "revision 2 was altered"),
        (sealed(1, 2, 4), 3, "does not match the hash of the known head"),
        (sealed(1, 2, 3, 4), 4, "past the known head"),
        (sealed(1, 2, 3, key=KEY._replace(name="other")), 0, "revision 1 was altered"),
    ],
)
def test_any_other_fault_blocks_and_says_where(records, applied, message):
    validator, error = deliver(*records)
    assert message in str(error) and validator.applied == validator.position.revision == applied
