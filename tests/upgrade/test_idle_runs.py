"""An upgrade alone sends nothing and blocks nothing: what the release left for a person or a signal stays so."""

import json

from tests.support.programs import Programs

PROGRAM = """
    import contextlib, inspect

    is_release = sys.argv[1] == "release"
    if is_release:  # long enough ago for any backoff to have passed, and well inside the key's window
        time.time = lambda now=time.time: now() - 3600
    app = surefoot.App()
    asked = []

    def provider(name):
        asked.append(name)
        if is_release:
            raise TimeoutError("the provider is down")
        return "receipt"

    # Where today's code can heal, the upgraded program asks for it.
    heal = {"heal": True} if "heal" in inspect.signature(app.effect).parameters else {}
    plain = app.effect(name="plain")(lambda: provider("plain"))
    keyed = app.effect(name="keyed", dedupe_window=86400, backoff=0, **heal)(lambda: provider("keyed"))
    looked_up = app.effect(name="looked up", **heal)(lambda: provider("looked up"))
    looked_up.lookup(settle=0)(lambda: provider("lookup"))
    inner = app.workflow(name="inner")(lambda: keyed())
    outer = app.workflow(name="outer")(lambda: inner.run("child"))
    waits = app.workflow(name="waits")(lambda: [surefoot.wait("go"), plain()])
    sleeps = app.workflow(name="sleeps")(lambda: [surefoot.sleep(30 * 86400), plain()])
    fails = app.workflow(name="fails")(lambda: 1 / 0 if is_release else plain())
    marker = app.workflow(name="marker")(lambda: None)

    if is_release:
        for id, effect in {"plain": plain, "keyed": keyed, "looked up": looked_up}.items():
            with contextlib.suppress(surefoot.OutcomeUnknown):
                effect.once(id)
        for id, workflow in {"parent": outer, "waiting": waits, "sleeping": sleeps, "failed": fails}.items():
            workflow.start(id)
        waits.start("cancelled").cancel()

    def is_idle():
        return all(run.status() != "queued" and not run.describe()["owner"] for run in app.runs())

    with app.worker():
        for turn in range(3):  # the worker takes what is longest due first, so it has had its chance
            marker.start(f"marker {is_release} {turn}").result(timeout=60)
            while not is_idle():
                time.sleep(0.01)
    runs = [run for run in app.runs() if not run.id.startswith("marker")]
    seen = {run.id: [run.status(), run.describe()["revision"], [each.key for each in run.pending()]] for run in runs}
    print(json.dumps({"runs": seen, "asked": asked}))
"""


def test_a_worker_leaves_alone_what_the_release_left_idle(store, release, tmp_path):
    with Programs(tmp_path, {"SUREFOOT_STORE": store}) as programs:
        program = programs.write(PROGRAM)
        ended = [programs.run(program, "release", **release), programs.run(program, "today")]
    assert [each.returncode for each in ended] == [0, 0], [each.stderr for each in ended]
    before, after = (json.loads(each.stdout) for each in ended)
    assert {id: seen[0] for id, seen in before["runs"].items()} == {
        **dict.fromkeys(["plain", "keyed", "looked up", "parent", "child"], "unknown"),
        **dict.fromkeys(["waiting", "sleeping"], "waiting"),
        "failed": "failed",
        "cancelled": "cancelled",
    }
    assert after == {"runs": before["runs"], "asked": []}
