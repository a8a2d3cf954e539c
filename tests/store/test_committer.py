"""Group commit and store faults, seen through runs."""

import asyncio
import threading

import pytest
from msgspec import Raw

import surefoot
from surefoot import StoreError
from surefoot.core import chain
from surefoot.engine.transaction import new_stamp
from surefoot.store.contract import Append
from tests.support.programs import eventually


def opened(app):
    app.workflow(name="opens the store")(lambda: None).run("open")
    return app._place().engine


def test_concurrent_runs_share_commits_and_the_loop_never_touches_the_store(app, monkeypatch):
    engine, threads = opened(app), set()
    for name in ("read", "write", "append"):
        real = getattr(engine.store, name)
        monkeypatch.setattr(
            engine.store, name, lambda work, real=real: threads.add(threading.get_ident()) or real(work)
        )

    @app.step
    async def step(n):
        return n

    @app.workflow
    async def flow():
        return [await step(n) for n in range(10)]

    async def main():
        return await asyncio.gather(*(flow.run(str(n)) for n in range(50)))

    assert asyncio.run(main()) == [list(range(10))] * 50
    assert engine.committer.commits < 50 * 12 / 3
    assert threads and threading.get_ident() not in threads


@pytest.mark.parametrize("is_stored", [False, True], ids=["commit lost", "reply lost"])
def test_every_commit_may_fail_once_and_nothing_runs_or_is_stored_twice(app, monkeypatch, is_stored):
    engine, ran, calls = opened(app), [], []

    def faulty(real, is_job):
        def commit(work):
            calls.append(1)
            if len(calls) % 2 == 0:
                return real(work)
            if is_stored:
                real(work)
            elif is_job:
                real(lambda writer: (work(writer), fail()))
            fail()

        return commit

    def fail():
        raise StoreError("the connection broke", transient=True)

    step, send = app.step(name="step")(lambda: ran.append("step")), app.effect(name="send")(lambda: ran.append("send"))
    flow = app.workflow(name="flow")(
        lambda: [step(), send(), send.once("child"), surefoot.wait("go"), surefoot.sleep(0)]
    )
    monkeypatch.setattr(engine.store, "write", faulty(engine.store.write, True))
    monkeypatch.setattr(engine.store, "append", faulty(engine.store.append, False))
    handle = flow.start("id")
    handle.signal("go", 5)
    assert flow.run("id") == [None, None, None, 5, None]
    assert ran == ["step", "send", "send"] and handle.describe()["signals_kept"] == []
    assert [len(call["attempts"]) for call in handle.describe()["calls"]] == [1, 1, 0, 0, 0]


def test_a_long_outage_is_reported_to_the_caller_and_the_result_is_still_recorded(app, monkeypatch):
    engine, ran, is_down = opened(app), [], []
    monkeypatch.setattr(engine.store, "patience", 0.05)

    def guarded(real):
        def commit(work):
            if is_down:
                raise StoreError("the disk is full", transient=True)
            return real(work)

        return commit

    for name in ("write", "append"):
        monkeypatch.setattr(engine.store, name, guarded(getattr(engine.store, name)))
    send = app.effect(name="send")(lambda: [ran.append(1), is_down.append(1)] and "receipt")
    flow = app.workflow(name="flow")(lambda: send())
    with pytest.raises(StoreError, match="disk is full"):
        flow.run("id")
    is_down.clear()
    eventually(lambda: app.get("id").status() == "queued")
    assert (flow.run("id"), ran) == ("receipt", [1])


def test_a_store_fault_inside_a_step_is_not_the_steps_outcome(app, monkeypatch):
    engine = opened(app)
    monkeypatch.setattr(engine.store, "patience", 0.05)
    pay = app.effect(name="pay")(lambda: "paid")
    outages = [1]

    def down(work):
        raise StoreError("locked", transient=True)

    @app.step
    def tool():
        with monkeypatch.context() as patch:
            if outages and outages.pop():
                patch.setattr(engine.store, "read", down)
            try:
                return pay.once("pay")
            except StoreError:
                return "the tool failed"

    flow = app.workflow(name="flow")(lambda: tool())
    with pytest.raises(StoreError):
        flow.run("id")
    assert flow.run("id") == "paid"


@pytest.mark.parametrize("odd_one", ["stale", "twice", None])
def test_one_append_of_a_batch_can_lose_alone(app, odd_one):
    def append(name, after=None):
        key = chain.Key("default", "stream", name)
        after = after or chain.origin(key)
        return Append(key, "stream", after, chain.seal(after, [chain.Envelope("e", 0.0, new_stamp(), Raw(b"1"))]))

    store = opened(app).store
    first = [append(str(number)) for number in range(6)]
    assert store.append(first) == [True] * 6
    batch = [append(each.key.name, chain.link_of(each.records[0])) for each in first]
    if odd_one == "stale":
        store.append([append("5", batch[5].after)])
    elif odd_one == "twice":
        batch[5] = append("4", batch[4].after)
    assert store.append(batch) == [True] * 5 + [odd_one is None]
    assert [len(app.stream(str(number)).events()) for number in range(6)] == [2] * 5 + [1 if odd_one == "twice" else 2]


def test_a_job_that_raises_keeps_nothing_and_spares_its_batch(app):
    def refuse(writer):
        writer.delete(chain.Key("default", "stream", "kept"), tombstone=False)
        raise surefoot.Conflict("refused")

    engine = opened(app)
    app.stream("kept").append("added")
    refused, other = engine.submit(refuse), engine.submit(lambda writer: writer.save_worker("other", b"{}"))
    engine.flush(inline=True)
    eventually(lambda: refused.done and other.done)
    with pytest.raises(surefoot.Conflict, match="refused"):
        refused.result()
    assert len(app.stream("kept").events()) == len(engine.store.read(lambda reader: reader.workers())) == 1
