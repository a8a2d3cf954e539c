from surefoot.core import events, permits
from surefoot.core.events import Seat, Use
from tests.support.histories import LOST, ME, RECLAIM, began, intent, owned, raised, returned


def admitted(attempt):
    uses, seats = (Use("one", None, 1, None, 1.0, None),), (Seat("one", None, f"token {attempt}", 0),)
    return [intent(attempt), events.Admitted(call=1, attempt=attempt, uses=uses, seats=seats, at=0.0)]


def test_a_late_receipt_that_ends_a_lone_effect_frees_the_seat_of_its_resend():
    story = [*admitted(1), LOST, RECLAIM, *admitted(2)]
    assert [row.token for row in permits.all_rows(owned(*story, once=True))] == ["token 2"]
    assert [row.token for row in permits.all_rows(owned(*story, returned(1)))] == ["token 2"]
    assert permits.all_rows(owned(*story, returned(1), once=True)) == []


def test_a_thread_that_outlives_its_attempt_may_borrow_from_the_next_one():
    assert permits.lineage(owned(began()), 1) == []
    assert permits.lineage(owned(began(), raised("failed")), 1) == [permits.holder_id(ME.tenant, ME.id, 1)]
