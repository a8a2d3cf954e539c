"""Drives `program`, under the release or today's code: `python driver.py kill|finish STYLE [TENANT...]`.

Each kill has a tenant of its own, named after its point. All of them share one store, which is upgraded once.
"""

import asyncio
import collections
import contextlib
import gc
import itertools
import json
import os
import signal
import sys
import threading
import time

from program import AWKWARD, ORDER, app, is_applied, observers, settle, settle_async, write

import surefoot

ROUNDS = 20


def call(style):
    if style == "def":
        return settle.run("run", ORDER, AWKWARD)
    return asyncio.run(settle_async.run("run", ORDER, AWKWARD))


def approve_when_asked(update):
    def approve():
        with app.using(tenant=update.tenant), contextlib.suppress(surefoot.Conflict):
            app.get("run").signal("approve", True)

    if update.kind == "waiting" and update.name == "approve":
        threading.Thread(target=approve).start()


def act_as_a_person(handle):
    """Answer what the run waits for, and settle each unknown effect by asking the provider."""
    status = handle.status()
    for each in handle.pending():
        if each.name == "approve":
            with contextlib.suppress(surefoot.Conflict):  # the observer was quicker
                handle.signal(each.id, True)
        elif each.kind == "effect" and status == "unknown" and each.name in ("email", "ship", "charge"):
            run = app.get(each.run_id)
            if is_applied(each.key):
                run.resolve("applied", call=each.call, result=f"{each.name} receipt")
            else:
                run.resolve("not_applied", call=each.call)
            write(handle.tenant, "resolved", name=each.name, run=each.run_id, key=each.key, arguments=[])


def at_each_point(act):
    """Call `act` with each point's name and how often that name has come. Racing calls do not shift such a count."""
    from surefoot.runtime import seam  # only the release has this module

    counters = collections.defaultdict(lambda: itertools.count(1))
    seam.current.point = lambda name: act((name, next(counters[name])))


def die_at(place, tenant):
    def act(reached):
        if reached == place:
            write(tenant, "killed", at=place[0])
            os.kill(os.getpid(), signal.SIGKILL)

    at_each_point(act)


def kill(style):
    """Run once undisturbed to learn the points, then fork a run to kill at each."""
    places = []
    at_each_point(places.append)
    with app.using(tenant="whole"):
        whole = call(style)
    app.close()
    tenants = {f"{name} {count}": (name, count) for name, count in places[1:]}  # before the first there is no run
    for tenant, place in tenants.items():
        if not (child := os.fork()):
            die_at(place, tenant)
            with app.using(tenant=tenant):
                call(style)
            os._exit(0)  # it shared more commits than the first run did
        if (code := os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])) not in (0, -signal.SIGKILL):
            sys.exit(f"the run to be killed {tenant} ended with {code}")
    return {"result": whole, "tenants": ["whole", *tenants]}


def in_each(tenants, work):
    def one(tenant):
        with app.using(tenant=tenant):
            try:
                return work()
            except (surefoot.Error, TimeoutError) as error:
                return f"{type(error).__name__}: {error}"

    return {tenant: one(tenant) for tenant in tenants}


def statuses():
    return {run.id: run.status() for run in app.runs()}


def by_calling(style, tenants):
    def one():
        for _ in range(ROUNDS):
            act_as_a_person(app.get("run"))
            try:
                return call(style)
            except surefoot.OutcomeUnknown as error:
                last = error
        raise last

    return in_each(tenants, one)


def by_worker(style, tenants):
    def one():
        handle = app.get("run")
        while handle.status() not in ("succeeded", "failed", "cancelled", "blocked") and time.monotonic() < deadline:
            act_as_a_person(handle)
            time.sleep(0.02)
        return handle.result(timeout=0)

    deadline = time.monotonic() + 120
    with app.worker():
        return in_each(tenants, one)


def finish(style, *tenants):
    """Neighbouring points, such as after one commit and before the next, leave the same history. So with every
    other run called and the rest left to a worker, each history is finished in both ways.
    """
    found = in_each(tenants, statuses)
    results = by_calling(style, tenants[::2]) | by_worker(style, tenants[1::2])
    return {"found": found, "results": results, "left": in_each(tenants, statuses)}


gc.freeze()  # or each fork would copy every page, when it first collects
observers.append(approve_when_asked)
report = {"kill": kill, "finish": finish}[sys.argv[1]](*sys.argv[2:])
print(json.dumps(report | {"code": surefoot.__file__}))
