import asyncio

import pytest

import surefoot
from surefoot import Blocked, Invalid
from surefoot.proof.check.runs import check_runs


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


def test_only_a_step_takes_it(sqlite_app):
    with pytest.raises(Invalid, match="'arguments' or 'name', but ask has 'names'"):
        sqlite_app.step(name="ask", match="names")(lambda: 1)
    with pytest.raises(TypeError, match="match"):
        sqlite_app.effect(match="name")
