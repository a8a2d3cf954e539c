import asyncio

import pytest

import surefoot
from surefoot import Blocked, Invalid
from surefoot.core.machine import CALLS_WORTH_A_THREAD
from surefoot.proof.check.runs import check_runs
from tests.support.programs import eventually, is_suspended


class Pause(BaseException):
    """Leaves the run unfinished, as a deploy does."""


def deploy(store, prompt, match, turns, asked):
    app = surefoot.App(store)

    @app.step(name="think", match=match)
    def think(system: str, text: str) -> str:
        asked.append(system)
        return f"{system} {text}"

    @app.workflow(name="chat")
    def chat() -> list[str]:
        said = [think(prompt, text) for text in "xxyx"[:turns]]
        if turns < 4:
            raise Pause
        return said

    return app, chat


def test_old_calls_keep_their_results_through_several_deploys(store):
    asked = []
    for turns, prompt, match in [(1, "old", "arguments"), (3, "new", "name")]:
        with pytest.raises(Pause):
            deploy(store, prompt, match, turns, asked)[1].run("id")
    assert deploy(store, "old", "name", 4, asked)[1].run("id") == ["old x", "new x", "new y", "old x"]
    assert asked == ["old", "new", "new", "old"]


def test_the_block_and_the_check_suggest_it_and_it_can_be_added_afterwards(sqlite_store):
    asked = []
    with pytest.raises(Pause):
        deploy(sqlite_store, "old", "arguments", 2, asked)[1].run("id")
    [strict], [lenient] = (
        check_runs(deploy(sqlite_store, "new", match, 4, asked)[0], sqlite_store) for match in ("arguments", "name")
    )
    assert (strict.verdict, 'match="name"' in strict.reason, lenient.verdict) == ("blocked", True, "fits")
    with pytest.raises(Blocked, match='give the step match="name"'):
        deploy(sqlite_store, "new", "arguments", 4, asked)[1].run("id")
    app, chat = deploy(sqlite_store, "new", "name", 4, asked)
    app.get("id").retry()
    assert chat.run("id") == ["old x", "old x", "new y", "new x"]


def asking(store, *groups, pauses=False):
    """Each group of texts is asked at once, and answered last first."""
    app, open_calls = surefoot.App(store, replay_timeout=10), []

    @app.step(name="think", match="name")
    async def think(text: str) -> str:
        open_calls.append(text)
        await asyncio.sleep(0.002)
        while open_calls[-1] != text or not any(open_calls[0] == group[0] and group[-1] in seen for group in groups):
            seen.update(open_calls)
            await asyncio.sleep(0.002)
        return open_calls.pop()

    @app.workflow(name="flow")
    async def flow() -> str:
        said = [await asyncio.gather(*map(think, group)) for group in groups]
        if pauses:
            raise Pause
        return " ".join(map("".join, said))

    seen = set()
    return asyncio.run(flow.run("id"))


@pytest.mark.parametrize(
    ("before", "after", "expected"),
    [
        (["a", "b"], ["A", "B", "C"], "a b C"),
        (["ab"], ["Ba"], "ba"),
        (["ab", "c"], ["aB", "C"], "ab c"),
        (["ab"], ["AB"], None),
        (["ab"], ["B", "A"], None),
        (["a"], ["AB"], None),
    ],
)
def test_equal_arguments_match_first_and_results_are_never_swapped(sqlite_store, before, after, expected):
    with pytest.raises(Pause):
        asking(sqlite_store, *before, pauses=True)
    if expected is None:
        with pytest.raises(Blocked, match="open together"):
            asking(sqlite_store, *after)
    else:
        assert asking(sqlite_store, *after) == expected


def interrupted_in_the_step(app):
    eventually(lambda: any(call["state"] == "running" for call in app.get("id").describe()["calls"]))
    raise Pause


@pytest.mark.parametrize("is_async", [False, True], ids=["def", "async def"])
@pytest.mark.parametrize("deploys", ["old! new old", "old! new! old new"], ids=["rolled back", "and forward"])
def test_a_rollback_gets_the_result_that_replaced_its_interrupted_step(sqlite_store, is_async, deploys):
    def run(prompt, is_last):
        app = surefoot.App(sqlite_store, replay_timeout=1)

        @app.step(name="think", match="name")
        def think(prompt: str) -> str:
            asked.append(prompt)
            return interrupted_in_the_step(app) if is_interrupted else prompt

        def end(said):
            if not is_last:
                raise Pause
            return said

        async def awaiting():
            return end(await think.aio(prompt))

        prompt, is_interrupted = prompt.rstrip("!"), prompt.endswith("!")
        ended = app.workflow(name="chat")(awaiting if is_async else lambda: end(think(prompt))).run("id")
        return asyncio.run(ended) if is_async else ended

    *earlier, last = deploys.split()
    asked = []
    for prompt in earlier:
        with pytest.raises(Pause):
            run(prompt, False)
    assert run(last, True) == earlier[-1]
    assert asked == [prompt.rstrip("!") for prompt in earlier]


@pytest.mark.parametrize("store", ["sqlite"], indirect=True)
@pytest.mark.parametrize("begun_earlier", [False, True])
def test_a_step_that_was_running_at_a_kill_never_gets_its_siblings_result(programs, begun_earlier):
    """The second branch starts late on a replay, so that only the history can tell whose result that is."""
    source = """
        app, life = surefoot.App(lease=1), sys.argv[1]

        @app.step(match="name")
        async def think(text: str) -> str:
            while life == "first" and not (await (await app.aio.get("id")).aio.describe())["calls"]:
                await asyncio.sleep(0.01)
            if life == "first":
                die()
            await asyncio.sleep(60 if (life, text) == ("second", "a") else 0)
            return text

        async def branch() -> str:
            loop, read = asyncio.get_running_loop(), asyncio.Event()
            if life != "first":  # I/O outside any step
                threading.Timer(0.2 * (life == "third"), loop.call_soon_threadsafe, [read.set]).start()
            await read.wait()
            said = await think("b")
            return die() if life == "second" else said

        @app.workflow
        async def both() -> list[str]:
            return await asyncio.gather(think("a"), branch())

        print(asyncio.run(both.run("id")))
    """
    agent = programs.write(source)
    for life in ["first"] * begun_earlier + ["second"]:
        assert programs.run(agent, life).returncode == -9
    assert programs.run(agent, "third").stdout == "['a', 'b']\n"


def test_only_a_step_takes_it(sqlite_app):
    with pytest.raises(Invalid, match="'arguments' or 'name', but ask has 'names'"):
        sqlite_app.step(name="ask", match="names")(lambda: 1)
    with pytest.raises(TypeError, match="match"):
        sqlite_app.effect(match="name")


def test_a_cached_workflow_is_replayed_if_another_deploy_has_replaced_its_step(sqlite_store):
    def deploy(prompt):
        app = surefoot.App(sqlite_store, replay_timeout=1)
        one = app.limit("one", concurrency=1)
        think = app.step(name="think", match="name", limit=one)(lambda prompt: prompt)

        @app.workflow(name="chat")
        def chat():
            for _ in range(CALLS_WORTH_A_THREAD):
                surefoot.uuid()
            return [think(prompt), surefoot.wait("go")]

        return app, chat, app.workflow(name="hog", limit=one)(lambda: surefoot.wait("go"))

    (old, chat, hog), (_, new_chat, _) = deploy("old"), deploy("new")

    async def replace_the_step():
        caller = asyncio.create_task(new_chat.aio.run("id"))
        await asyncio.to_thread(eventually, lambda: '"new"' in handle.describe()["calls"][-1]["preview"])
        await holder.aio.cancel()
        await asyncio.to_thread(eventually, lambda: handle.describe()["reason"] == "for 'go'")
        caller.cancel()

    with old.worker():
        holder = hog.start("hog")
        eventually(lambda: is_suspended(holder))
        handle = chat.start("id")
        eventually(lambda: is_suspended(handle))
        asyncio.run(replace_the_step())
        handle.signal("go", 1)
        assert handle.result(30) == ["new", 1]
