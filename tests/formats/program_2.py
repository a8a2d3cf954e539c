"""What the stores hold from format 2 on, in a tenant of its own. Its names and calls are frozen along with them."""

import contextlib

import surefoot
from tests.formats.program import app
from tests.support.programs import eventually

TENANT = "format 2"
BY = "operator"
sent, replies = [], []
one = app.limit("one", concurrency=1)


@app.effect(name="pay", dedupe_window=60, limit=app.limit("bank", concurrency=5, rate=100, max_unknown=5))
def pay(cents: int) -> str:
    sent.append(cents)
    if cents == 0:
        raise TimeoutError
    return f"paid {cents}"


@pay.undo(name="reverse")
def reverse(receipt: str, cents: int) -> None:
    sent.append(-cents)


@app.step(name="think")
def think() -> int:
    surefoot.spend(tokens=10)
    return replies.pop(0) if replies else 1


@app.step(name="tool")
def tool(id: str, cents: int) -> str:
    with contextlib.suppress(surefoot.NoRun):
        pay(cents)  # refused here, and flagged
    return pay.once(id, cents)


@app.workflow(name="thinker")
def thinker() -> list[int]:
    return [think(), think()]


@app.workflow(name="budgeted", budget={"tokens": 8})
def budgeted(child: str) -> list[int]:
    return thinker.run(child)


@app.workflow(name="chat", limit=one)
def chat(heard: list[str]) -> list[str]:
    heard = [*heard, surefoot.wait("message", str)]
    return heard if heard[-1] == "bye" else surefoot.continue_as_new(heard)


@app.workflow(name="failing")
def failing() -> None:
    raise LookupError


@app.workflow(name="agent")
def agent(child: str) -> list[str]:
    receipts = [pay(think()), pay(think())]
    if receipts[0] == "paid 1":
        failing.run(child)
    return receipts


@app.workflow(name="user")
def user(id: str, cents: int) -> str:
    return tool(id, cents)


def answer(handle, value):
    [asked] = eventually(handle.pending)
    handle.signal(asked.id, value, by=BY)


def is_resting(handle):
    described = handle.describe()
    return described["status"] in ("waiting", "unknown") and not described["owner"]


def make():
    for id in ("first user", "second user"):
        user.run(id, "shared", 7)
    user.run("undone", "reversed", 8)
    with app.worker():
        granted, held = budgeted.start("granted", "thinker 1"), budgeted.start("held", "thinker 2")
        answer(granted, True)
        granted.result(30)
        chats = [chat.start(id, []) for id in ("ended chat", "chat", "next chat")]
        answer(chats[0], "bye")
        answer(chats[1], "hello")
        eventually(lambda: chats[1].describe()["generation"] == 2)
        rewound = agent.start("rewound", "failing")
        eventually(lambda: rewound.status() == "failed")
        replies.extend((2, 3))
        rewound.rewind(1, by=BY)
        answer(rewound, True)
        eventually(lambda: 3 not in replies and rewound.pending())
        eventually(lambda: all(map(is_resting, (held, chats[1], rewound))))


def leave_work():
    """Call it once no worker will run any more."""
    with contextlib.suppress(surefoot.OutcomeUnknown):
        pay.once("rechecked", 0)
    app.get("rechecked").recheck(by=BY)
    app.get("undone").undo(by=BY)


def finish():
    """Under a worker."""
    assert app.get("undone").undo().result(30)["left"] == []
    answer(app.get("held"), True)
    assert app.get("held").result(30) == [1, 1]
    answer(app.get("chat"), "bye")
    answer(app.get("next chat"), "bye")
    assert [app.get(id).result(30) for id in ("chat", "next chat")] == [["hello", "bye"], ["bye"]]
    answer(app.get("rewound"), True)
    assert app.get("rewound").result(30) == ["paid 2", "paid 3"]
    assert len(app.get("rewound").describe()["unclaimed"]) == 2
    assert [each["run"] for each in app.get("first user").undo().result(30)["left"]] == ["shared"]
    assert (app.get("rechecked").status(), sent) == ("unknown", [-8, 3])  # its key's window is long over
