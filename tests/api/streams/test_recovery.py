"""Recovery after two writers reached 6 in four revisions, and the process was then killed."""

import signal

import pytest
from msgspec import Raw

from surefoot import Blocked, Conflict, Snapshot
from surefoot.api.streams import recovery
from surefoot.core import chain, state
from surefoot.core.chain import Key
from surefoot.engine.flow import block
from surefoot.store import paging

KEY = Key("default", "stream", "counter")
WRITERS = """
    app = surefoot.App()
    a, b = (app.state("counter", checkpoint_every=int(sys.argv[1])) for _ in "ab")
    for _ in range(2):
        seen = b.read()
        a.update(lambda value: {"n": value.get("n", 0) + 1})
        try:
            b.set({"n": seen.value.get("n", 0) + 2}, expect=seen.revision)
        except surefoot.Conflict:
            b.update(lambda value: {"n": value["n"] + 2})
    print(a.read().value["n"], flush=True)
    die()
"""


def stored(app):
    def read(reader):
        return (
            list(recovery.checkpoints(reader, KEY, "")),
            list(paging.records(reader, KEY)),
            recovery.find(reader, KEY),
        )

    return block(app._place().engine.read(read))


@pytest.fixture
def crashed(app, programs):
    def crash(every):
        ended = programs.run(programs.write(WRITERS), every)
        assert (ended.returncode, ended.stdout) == (-signal.SIGKILL, "6\n")
        return stored(app)

    return crash


@pytest.mark.parametrize(
    ("every", "loaded", "applied"), [(3, ({"n": 4}, 3), 1), (4, ({"n": 6}, 4), 0), (5, ({}, 0), 4)]
)
def test_recovery_loads_the_checkpoint_and_applies_the_tail(app, crashed, monkeypatch, every, loaded, applied):
    checkpoints, _, _ = crashed(every)
    start = state.restore(KEY, checkpoints)
    assert (start.value, start.link.revision) == loaded
    seen, apply = [], state.apply
    monkeypatch.setattr(
        state, "apply", lambda draft, revision, event: seen.append(revision) or apply(draft, revision, event)
    )
    assert app.state("counter").read() == Snapshot({"n": 6}, 4)
    assert len(seen) == applied


def test_a_badly_delivered_history_is_blocked_and_the_log_stays_whole(app, crashed):
    _, log, head = crashed(5)
    other = chain.seal(chain.origin(KEY), [state.setting({}, {"n": 9}).envelope(0.0, 0)])

    def deliver(records):
        fold = state.Fold(KEY)
        try:
            fold.validator.feed(records)
            fold.validator.finish(head.link)
        except Blocked as blocked:
            return fold.position.value.get("n", 0), fold.validator.applied, chain.fault_of(blocked)
        return fold.position.value["n"], fold.validator.applied, fold.validator.skipped

    assert deliver(log[1:]) == (0, 0, "expected revision 1, got 2")
    assert deliver(log[::-1]) == (0, 0, "expected revision 1, got 4")
    assert deliver([log[0], *log]) == (6, 4, [1])
    assert deliver([log[0], *other, *log[1:]]) == (1, 1, "revision 1 was delivered twice with different content")
    assert deliver(log[:-1]) == (4, 3, "it ends at revision 3, short of the known head, revision 4")
    assert app.state("counter").read() == Snapshot({"n": 6}, 4)


def test_a_value_that_does_not_follow_from_its_delta_is_blocked_even_with_a_good_hash(app, raw):
    app.state("counter").add("n", 1)
    app.state("counter").add("n", 2)
    _, log, _ = stored(app)
    envelope = chain.decode_envelope(log[1][1])
    envelope.data = Raw(bytes(envelope.data).replace(b'"value":3', b'"value":4'))
    [(_, body, digest)] = chain.seal(chain.link_of(log[0]), [envelope])
    raw.sql("UPDATE events SET body = ?, hash = ? WHERE revision = 2", body, digest)
    raw.sql("UPDATE streams SET hash = ?", digest)
    with pytest.raises(Blocked, match="recorded value 4 is not 1 plus its delta, 2"):
        app.state("counter").read()


def test_compensation_after_recovery_is_a_new_revision(app, crashed):
    checkpoints, _, head = crashed(3)
    behind = state.restore(KEY, checkpoints)
    with pytest.raises(Conflict, match="behind, at revision 3 of 4"):
        state.compensating(KEY, behind, state.empty(KEY), head.link.revision)
    counter = app.state("counter")
    counter.compensate()
    assert (counter.read(), counter.read(at=4).value) == (Snapshot({"n": 4}, 5), {"n": 6})
    assert [event.type for event in counter.events()] == ["state.set"] * 4 + ["state.compensate"]
