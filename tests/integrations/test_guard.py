"""The guard alone, on both stores."""

import asyncio
import json
from contextlib import closing

import pytest

import surefoot
from surefoot.integrations._guard import Guard, ToolCall
from tests.support.programs import eventually

PROGRAM = """
    from surefoot.integrations._guard import Guard, ToolCall

    async def send():
        receipt = post("/jobs")["id"]
        if "in the tool" in sys.argv:
            die()
        return receipt

    async def main():
        call = ToolCall("chat", "create_job", {"name": "nightly"}, f"call-{os.getpid()}")
        print("ready", flush=True)
        if "together" in sys.argv:
            input()
        answer = await Guard(surefoot.App()).call(call, send)
        if "before delivery" in sys.argv:
            die()
        print(answer.value)

    asyncio.run(main())
"""


def job(id, name="nightly", conversation="chat"):
    return ToolCall(conversation, "create_job", {"name": name}, id)


def told(call_id, outcome):
    return True


def counting(sent):
    async def send():
        sent.append(None)
        return len(sent)

    return send


def test_processes_that_race_under_their_own_call_ids_send_once(programs, provider):
    program = programs.write(PROGRAM)
    racers = [programs.start(program, "together") for _ in range(4)]
    for racer in racers:
        assert racer.stdout.readline() == "ready\n"
    for racer in racers:
        print(file=racer.stdin, flush=True)
    assert [programs.finish(racer).stdout for racer in racers] == ["effect-1\n"] * 4
    assert len(provider.effects) == 1


def test_a_result_that_a_crash_kept_from_the_model_answers_its_next_call(programs, provider):
    program = programs.write(PROGRAM)
    assert programs.run(program, "before delivery").returncode == -9
    assert programs.run(program).stdout.split() == ["ready", "effect-1"]
    assert len(provider.effects) == 1


def test_a_call_that_a_crash_left_unknown_holds_the_next_process(programs, provider):
    program = programs.write(PROGRAM)
    assert programs.run(program, "in the tool").returncode == -9
    assert "OutcomeUnknown: Do not retry" in programs.run(program).stderr
    assert len(provider.effects) == 1


def test_a_repeat_that_comes_while_the_delivery_is_being_stored_goes_through(app):
    async def scene():
        guard, send = Guard(app), counting([])
        marking = guard.delivered((await guard.call(job(None), send)).run_id)
        answer = await guard.call(job(None), send)
        await marking
        return answer.value, (await guard.call(job(None), send)).value

    assert asyncio.run(scene()) == (2, 2)


def test_a_failed_call_that_became_unknown_on_a_later_try_holds_new_calls(app):
    def raising(error):
        async def send():
            raise error

        return send

    async def scene():
        guard, send = Guard(app), counting(sent)
        await guard.call(job("a"), raising(surefoot.NotApplied("paused")))
        await guard.call(job("b"), send, seen=told)
        for id, body in (("a", raising(TimeoutError())), ("c", send)):
            with pytest.raises(surefoot.OutcomeUnknown, match="/1'"):
                await guard.call(job(id), body, seen=told)

    sent = []
    asyncio.run(scene())
    assert len(sent) == 1


def test_a_cancel_that_came_too_late_is_not_told_as_a_failure(app):
    async def send():
        await (await app.aio.get(surefoot.current().run_id)).aio.cancel()
        await asyncio.sleep(0)
        return "job-1"

    answer = asyncio.run(Guard(app).call(job("a"), send, grace=60))
    assert (answer.value, answer.error) == ("job-1", None)
    assert eventually(lambda: app.get(answer.run_id).status() == "cancelled")


def test_a_pruned_result_that_the_model_never_got_is_not_sent_again_unasked(app, programs):
    async def ask():
        answer = await guard.call(job(None), send)
        await guard.delivered(answer.run_id)
        return answer

    guard, send = Guard(app), counting([])
    asyncio.run(guard.call(job(None), send))
    pruning = programs.surefoot("prune", "--older-than", "0")
    assert pruning.returncode == 0, pruning.stderr
    told = str(asyncio.run(ask()).error)
    assert "may have done the job" in told and told.endswith("Ask a person before you repeat it.")
    assert asyncio.run(ask()).value == 2


def test_any_text_can_name_a_conversation_a_tool_or_an_argument(app):
    odd = ["", "a/b", "\0", "\1", "\ud800", "x" * 5000, "x" * 5001]
    guard, send = Guard(app), counting([])
    calls = [ToolCall(text, text, {text: text, "id": 1, "self": 2}, "a") for text in odd]
    answers = [asyncio.run(guard.call(call, send)) for call in calls]
    assert [answer.value for answer in answers] == list(range(1, len(odd) + 1))
    assert all(json.dumps(app.get(answer.run_id).describe()) for answer in answers)


def test_a_tool_may_share_its_name_with_a_function_of_the_program(app):
    app.step(name="create_job")(lambda: None)
    answer = asyncio.run(Guard(app).call(job("a"), counting([])))
    assert app.get(answer.run_id).describe()["workflow"] == "create_job (tool)"
    with pytest.raises(surefoot.Invalid, match="already has the options"):
        asyncio.run(Guard(app).call(job("b"), counting([]), deadline=5))


def test_no_call_is_sent_again_however_many_identical_ones_a_crash_cut_off(sqlite_store):
    async def one_reply():
        return [(await guard.call(job(str(n)), send, seen=told)).value for n in range(60)]

    with closing(surefoot.App(sqlite_store)) as app:
        guard, send = Guard(app), counting([])
        assert asyncio.run(one_reply()) == asyncio.run(one_reply()) == list(range(1, 61))


def test_a_call_that_was_cancelled_and_not_applied_is_sent_when_asked_again(app):
    async def cancelled():
        await (await app.aio.get(surefoot.current().run_id)).aio.cancel()
        raise InterruptedError

    guard = Guard(app)
    with pytest.raises(surefoot.OutcomeUnknown) as held:
        asyncio.run(guard.call(job("a"), cancelled))
    app.get(held.value.run_id).resolve("not_applied")
    assert asyncio.run(guard.call(job("b"), counting([]))).value == 1
