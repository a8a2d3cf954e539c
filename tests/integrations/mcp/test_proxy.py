"""The proxy as a real process, with the test playing both the client and the server, a line at a time."""

import contextlib
import json
import os
import select
import signal
import socket
import sys
from pathlib import Path

import pytest

from tests.support.programs import PATIENCE, eventually

DONE = {"content": [{"type": "text", "text": "done"}]}
FAILED = {"content": [{"type": "text", "text": "no"}], "isError": True}


class End:
    """The client's or the server's end of the proxy."""

    def __init__(self, reader, writer):
        self.reader, self.writer = reader, writer

    def write(self, line):
        self.writer.write(line)
        self.writer.flush()

    def send(self, **fields):
        self.write(json.dumps({"jsonrpc": "2.0", **fields}).encode() + b"\n")

    def hear(self):
        return json.loads(self.reader.readline())


class Rig:
    def __init__(self, programs, stack):
        self.programs, self.stack = programs, stack
        self.listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        self.listener.settimeout(PATIENCE)

    def start(self, *options):
        puppet = [sys.executable, "-S", Path(__file__).with_name("puppet.py"), self.listener.getsockname()[1]]
        self.proxy = self.programs.start("-m", "surefoot", "mcp", *options, "--", *puppet)
        self.client = End(self.proxy.stdout.buffer, self.proxy.stdin.buffer)
        self.accept()

    def accept(self):
        link = self.link = self.stack.enter_context(self.listener.accept()[0])
        link.settimeout(PATIENCE)
        self.server = End(*(self.stack.enter_context(link.makefile(mode)) for mode in ("rb", "wb")))
        self.server_pid = self.server.hear()

    def end_server(self):
        self.link.shutdown(socket.SHUT_RDWR)

    def call(self, id, tool="pay", arguments=None, **params):
        self.client.send(id=id, method="tools/call", params={"name": tool, "arguments": arguments or {}, **params})

    def sent(self, id, *what, **params):
        """Make a call that must reach the server."""
        self.call(id, *what, **params)
        readable = select.select([self.link, self.proxy.stdout], [], [], PATIENCE)[0]
        assert self.link in readable, readable and self.client.hear()
        request = self.server.hear()
        assert request["id"] == id
        return request

    def served(self, id, *what, **reply):
        self.sent(id, *what)
        self.server.send(id=id, **reply or {"result": DONE})
        return self.client.hear()

    def outcome(self):
        return self.client.hear()["result"]["_meta"]["surefoot/outcome"]

    def held(self, id, *what):
        self.call(id, *what)
        return self.outcome() == "unknown"

    def cancel(self, id):
        self.client.send(method="notifications/cancelled", params={"requestId": id})

    def is_quiet(self):
        """The proxy is up, and had nothing else on its way to either end."""
        self.client.send(id="probe", method="ping")
        assert self.server.hear()["id"] == "probe"
        self.server.send(id="probe", result={})
        return self.client.hear()["id"] == "probe"

    def list_tools(self, *tools):
        self.client.send(id="list", method="tools/list")
        self.server.send(id=self.server.hear()["id"], result={"tools": tools})
        self.client.hear()


@pytest.fixture
def store(sqlite_store):
    return sqlite_store


@pytest.fixture
def rig(programs):
    with contextlib.ExitStack() as stack:
        yield Rig(programs, stack)


def run_that_is(app, status):
    return eventually(lambda: app.runs(status=status))[0]


def test_everything_else_passes_byte_for_byte(rig):
    rig.start()
    for line in [
        b'{ "id":1,  "method":"future/method", "params":{"n":1.10,"s":"\\ud800 \xc3\xa9"}, "jsonrpc":"2.0" }\r\n',
        b'{"jsonrpc":"2.0","id":1,"result":{"n":1E400}}\n',
        b'[{"jsonrpc":"2.0","id":2,"method":"ping"}, {"jsonrpc":"2.0","method":"notifications/x"}]\n',
    ]:
        for sender, receiver in ((rig.client, rig.server), (rig.server, rig.client)):
            sender.write(line)
            assert receiver.reader.readline() == line


def test_a_call_and_its_reply_keep_their_spelling(rig):
    rig.start()
    arguments = b'{"cents": 0.1000000000000000000001, "id":123456789012345678901234567890}'
    rig.client.write(b'{"id":1,"method":"tools/call","params":{"name":"pay","arguments":%b}}\n' % arguments)
    assert arguments in rig.server.reader.readline()
    reply = b'{"result": {"content": [], "n": 1.10}, "id": 1}\n'
    rig.server.write(reply)
    assert rig.client.reader.readline() == reply


def test_each_deliberate_repeat_is_sent_however_soon_it_comes(rig, app):
    rig.start()
    for id in range(20):
        assert rig.served(id)["result"] == DONE
    assert len(app.runs(status="succeeded")) == 20


def test_the_stored_names_stay_as_they_are(programs, app):
    """Holds are found by these, so a change would let an unknown call be sent again."""
    proxy = programs.start("-m", "surefoot", "mcp", "--read-only", "look", "--", "cat")
    client = End(proxy.stdout.buffer, proxy.stdin.buffer)
    for tool in ("pay", "look"):
        client.send(id=tool, method="tools/call", params={"name": tool, "arguments": {"cents": 5}})
        client.hear()  # `cat` echoes the request, and then the reply
        client.send(id=tool, result=DONE)
        assert client.hear()["result"] == DONE
    runs = {run.describe()["workflow"]: run for run in app.runs()}
    assert (runs["pay"].id, runs["pay"].result()) == ("mcp-77af778b/pay/a1b1ca5eb6a2f9be/1", DONE)
    assert runs["look (repeatable)"].id.startswith("mcp-77af778b/look/")


def test_a_repeat_is_sent_after_the_first_was_pruned(rig, programs):
    rig.start()
    rig.served(1)
    assert json.loads(programs.surefoot("prune", "--older-than", "0", "--json").stdout)["pruned"] == 1
    assert rig.served(2)["result"] == DONE


def test_an_identical_call_waits_for_the_one_in_flight(rig):
    rig.start()
    rig.sent(1, "pay", {"a": 1, "b": 2})
    rig.call("1", "pay", {"b": 2.0, "a": 1})
    assert rig.served(2, "other")["id"] == 2
    rig.server.send(id=1, result=DONE)
    replies = {reply["id"]: reply["result"]["content"] for reply in (rig.client.hear(), rig.client.hear())}
    assert replies == {1: DONE["content"], "1": DONE["content"]}
    assert rig.is_quiet()


def test_a_call_is_held_after_the_proxy_itself_is_killed(rig, app):
    rig.start()
    rig.sent(1)
    rig.proxy.kill()
    rig.proxy.wait()
    rig.start()
    assert rig.held(1)
    run_that_is(app, "unknown").resolve("not_applied")
    assert rig.served(2)["result"] == DONE


def test_another_name_has_holds_of_its_own(rig):
    rig.start("--name", "first")
    assert rig.served(1, error={"code": -32603, "message": "boom"})["result"]["isError"]
    rig.start("--name", "second")
    assert rig.served(1)["result"] == DONE


def test_what_a_person_settles_is_told_once_and_then_a_repeat_goes_through(rig, app):
    rig.start()
    rig.list_tools({"name": "plain"}, {"name": "typed", "outputSchema": {"type": "object"}})
    for id, (tool, outcome, given, expected) in enumerate(
        [
            ("plain", "applied", {}, {"isError": False}),
            ("typed", "applied", {}, {"isError": True}),
            ("plain", "applied", {"result": {"id": 7}}, {"structuredContent": {"id": 7}}),
            ("plain", "applied", {"result": DONE}, DONE),
            ("plain", "fail", {}, {"isError": True}),
        ]
    ):
        held = rig.served(f"first {id}", tool, error={"code": -32603, "message": "boom"})["result"]
        assert held["content"][0]["text"].startswith("Do not retry") and "boom" in held["content"][0]["text"]
        app.get(held["_meta"]["surefoot/run"]).resolve(outcome, **given)
        rig.call(f"again {id}", tool)
        told = rig.client.hear()["result"]
        assert told["_meta"]["surefoot/outcome"] == {"applied": "applied", "fail": "failed"}[outcome]
        assert told.items() >= expected.items()


def test_a_refusal_or_a_request_for_input_is_passed_on_and_holds_nothing(rig, app):
    rig.start()
    refusal = {"code": -32602, "message": "Unknown tool"}
    assert rig.served(1, error=refusal)["error"] == refusal
    interim = {"resultType": "input_required", "requestState": "abc"}
    assert rig.served(2, result=interim)["result"] == interim
    assert rig.sent(3, requestState="abc")["params"]["requestState"] == "abc"
    rig.server.send(id=3, result=DONE)
    assert rig.client.hear()["result"] == DONE
    assert [run.status() for run in app.runs()] == ["succeeded"]


def test_an_error_result_is_held_only_when_asked(rig):
    rig.start()
    assert rig.served(1, result=FAILED)["result"] == rig.served(2, result=FAILED)["result"] == FAILED
    rig.start("--hold-errors")
    assert rig.served(1, result=FAILED)["result"]["_meta"]["surefoot/outcome"] == "unknown"
    assert rig.held(2)


@pytest.mark.parametrize("options", [[], ["--trust-hints"]])
def test_hints_count_only_when_trusted(rig, options):
    rig.start("--read-only", "declared", *options)
    hints = {"reads": {"readOnlyHint": True}, "sets": {"idempotentHint": True}, "pays": {"readOnlyHint": "true"}}
    rig.list_tools(*({"name": name, "annotations": hint} for name, hint in hints.items()))
    tools = ["declared", *hints]
    for tool in tools:
        rig.sent(tool, tool)
    rig.end_server()
    outcomes = {each["id"]: each["result"]["_meta"]["surefoot/outcome"] for each in (rig.client.hear() for _ in tools)}
    repeatable = ["declared", "reads", "sets"] if options else ["declared"]
    assert outcomes == {tool: "no_result" if tool in repeatable else "unknown" for tool in tools}
    rig.call(1, repeatable[-1])
    rig.accept()
    rig.server.send(id=rig.server.hear()["id"], result=DONE)
    assert rig.client.hear()["result"] == DONE


def test_hints_lapse_when_the_tools_change(rig):
    rig.start("--trust-hints")
    rig.list_tools({"name": "pay", "annotations": {"readOnlyHint": True}})
    rig.server.send(method="notifications/tools/list_changed")
    rig.client.hear()
    rig.sent(1)
    rig.end_server()
    assert rig.outcome() == "unknown"


def test_a_stall_is_shown_and_only_rising_progress_ends_it(rig, app):
    rig.start("--deadline", "0.2")
    token = rig.sent(1)["params"]["_meta"]["progressToken"]
    updates = run_that_is(app, "stalled").watch()
    assert "is stalled" in rig.proxy.stderr.readline()
    for progress in (5, 5, 4, "many", None, 6):
        rig.server.send(method="notifications/progress", params={"progressToken": token, "progress": progress})
    seen = []
    while 6 not in seen:
        update = next(updates)
        seen += [update.done] if update.kind == "progress" else []
    assert seen == [5, 6]
    rig.server.send(id=1, result=DONE)
    assert rig.client.hear()["result"] == DONE  # and none of the progress that it did not ask for


def test_a_stall_can_cancel_the_call(rig):
    rig.start("--deadline", "0.1", "--on-stall", "cancel")
    rig.sent(1)
    assert rig.server.hear()["method"] == "notifications/cancelled"
    assert rig.outcome() == "unknown"


def test_a_cancel_from_outside_reaches_the_server(rig, app):
    rig.start()
    rig.sent(1)
    run_that_is(app, "running").cancel()
    assert rig.server.hear()["params"]["requestId"] == 1
    rig.server.send(id=1, error={"code": -32602, "message": "Cancelled"})
    assert rig.outcome() == "unknown"
    assert rig.held(2)


def test_a_late_result_settles_the_call_and_answers_the_next(rig, app):
    rig.start("--timeout", "1")
    rig.sent(1)
    assert rig.server.hear()["method"] == "notifications/cancelled"
    assert rig.outcome() == "unknown"
    assert rig.held(2)
    rig.server.send(id=1, result=DONE)
    run_that_is(app, "succeeded")
    rig.call(3)
    reply = rig.client.hear()
    assert (reply["id"], reply["result"]["content"]) == (3, DONE["content"])
    assert rig.is_quiet()


def test_a_result_that_comes_after_the_client_cancelled_answers_its_next_call(rig, app):
    long = {"content": [{"type": "text", "text": "x" * 5000}]}
    rig.start()
    rig.sent(1)
    rig.cancel(1)
    assert rig.server.hear()["method"] == "notifications/cancelled"
    eventually(lambda: app.runs()[0].describe()["cancel"])
    rig.server.send(id=1, result=long)
    rig.call(2)
    reply = rig.client.hear()
    assert (reply["id"], reply["result"]["content"]) == (2, long["content"])
    assert rig.served(3)["result"] == DONE


@pytest.mark.parametrize(
    ("how", "outcome", "finding"),
    [
        ("timeout", "not_applied", "duplicate"),
        ("timeout", "fail", "contradiction"),
        ("cancel", "not_applied", "contra"),
    ],
)
def test_a_late_result_after_a_person_has_spoken_is_stored_and_reported(rig, app, how, outcome, finding):
    rig.start(*["--timeout", "1"] * (how == "timeout"))
    rig.sent(1)
    if how == "cancel":
        rig.cancel(1)
    rig.server.hear()
    assert how == "cancel" or rig.outcome() == "unknown"
    assert rig.held(2)
    run = run_that_is(app, "unknown")
    run.resolve(outcome)
    if outcome == "not_applied":
        assert rig.served(3, result=FAILED)["result"] == FAILED
    rig.server.send(id=1, result=DONE)
    rig.end_server()
    rig.proxy.stdin.close()
    assert rig.proxy.wait() == 0
    described = run.describe()
    assert described["calls"][0]["attempts"][0]["result"] == DONE
    assert described["attention"] and finding in described["findings"][-1]
    assert finding in rig.proxy.stderr.read()


def test_an_error_after_a_cancel_settles_nothing(rig):
    rig.start()
    rig.sent(1)
    rig.cancel(1)
    rig.server.hear()
    rig.server.send(id=1, result=FAILED)
    assert rig.is_quiet()
    assert rig.held(2)


def test_an_error_that_shows_that_the_tool_had_begun_is_unknown(rig):
    rig.start()
    rejected = {"code": -32602, "message": "MCP error -32602: Invalid tools/call result: expected text"}
    unfit = {"content": [{"type": "text", "text": "MCP error -32602: Output validation error: …"}], "isError": True}
    for id, reply in enumerate([{"error": rejected}, {"result": unfit}]):
        assert rig.served(id, f"tool {id}", **reply)["result"]["_meta"]["surefoot/outcome"] == "unknown"


def test_an_error_that_a_bridge_may_have_made_up_or_that_answers_a_task_is_unknown(rig):
    rig.start()
    for id, (code, params) in enumerate([(-32600, {}), (-32700, {}), (-32602, {"task": {}})]):
        rig.sent(id, f"tool {id}", **params)
        rig.server.send(id=id, error={"code": code, "message": "no"})
        assert rig.outcome() == "unknown"


def test_hold_tool_holds_other_arguments_until_the_client_has_heard_what_was_applied(rig, app):
    rig.start("--hold-tool")
    for id in (1, 2):
        assert rig.served(id, "pay", {"n": id})["result"] == DONE
    rig.served(3, "pay", {"n": 3}, error={"code": -32603, "message": "boom"})
    rig.call(4, "pay", {"n": 4})
    assert rig.client.hear()["result"]["content"][0]["text"].startswith("Do not retry")
    assert rig.served(5, "other")["result"] == DONE
    run_that_is(app, "unknown").resolve("applied", result="paid")
    rig.call(6, "pay", {"n": 4})
    assert '{"n": 3}, its result was "paid"' in rig.client.hear()["result"]["content"][0]["text"]
    assert rig.served(7, "pay", {"n": 4})["result"] == DONE


@pytest.mark.parametrize("restarts", [False, True])
def test_a_cancel_that_crosses_the_answer_makes_the_next_call_no_repeat(rig, restarts):
    rig.start()
    rig.served(1)
    rig.cancel(1)
    rig.server.hear()
    if restarts:
        rig.proxy.terminate()
        rig.proxy.wait()
        rig.start()
    rig.call(2)
    assert rig.outcome() == "applied"
    assert rig.served(3)["result"] == DONE


def test_a_result_that_the_client_left_before_is_given_to_its_next_call(rig):
    rig.start()
    rig.call(1)
    rig.proxy.stdin.close()
    assert rig.server.hear()["id"] == 1
    assert rig.server.reader.readline() == b""
    rig.server.send(id=1, result=DONE)
    rig.end_server()
    assert rig.client.hear()["result"] == DONE
    assert rig.proxy.wait() == 0
    rig.start()
    rig.call(1)
    assert rig.outcome() == "applied"


def test_a_dead_server_fails_other_requests_and_its_successor_gets_the_handshake(rig):
    rig.start()
    rig.client.send(id=0, method="initialize", params={"protocolVersion": "2024-11-05"})
    rig.client.send(method="notifications/initialized")
    rig.server.send(id=rig.server.hear()["id"], result={})
    rig.client.hear(), rig.server.hear()
    rig.client.send(id=1, method="resources/list")
    rig.server.hear()
    rig.end_server()
    assert "exited with code 3" in rig.client.hear()["error"]["message"]
    rig.call(2)
    rig.accept()
    opening = rig.server.hear()
    assert (opening["method"], opening["params"]) == ("initialize", {"protocolVersion": "2024-11-05"})
    rig.server.send(id=opening["id"], result={})
    assert [rig.server.hear()["method"] for _ in range(2)] == ["notifications/initialized", "tools/call"]
    rig.server.send(id=2, result=DONE)
    assert rig.client.hear()["id"] == 2


def test_a_call_in_a_batch_is_guarded_too(rig):
    rig.start()
    batch = [{"id": 1, "method": "tools/call", "params": {"name": "pay"}}, {"id": 2, "method": "ping"}]
    rig.client.write(json.dumps(batch).encode() + b"\n")
    assert [rig.server.hear()["id"] for _ in batch] == [2, 1]
    rig.server.write(b'[{"id":1,"error":{"code":-32603,"message":"boom"}},{"id":2,"result":{}}]\n')
    assert rig.client.hear() == {"id": 2, "result": {}}
    assert rig.outcome() == "unknown"


def test_a_malformed_or_oversized_request_is_answered_and_not_sent(rig):
    rig.start("--max-message-bytes", "300000")
    call = b'{"jsonrpc":"2.0","id":7,"method":"tools/call","params":%b}'
    for line, id, code in [
        (b"not JSON", None, -32700),
        (b"\xff\xfe\x00", None, -32700),
        (b"7", None, -32700),
        (b"[]", None, -32700),
        (b"[" * 100_000, None, -32700),
        (call % b"{", 7, -32700),
        (call % b'{"name":"pay","arguments":{"n":%b}}' % (b"9" * 5000), 7, -32700),
        (call % b'{"name":"%b"}' % (b"x" * 3_000_000), 7, -32600),
        (b'{"method":"ping","params":{"id":1,"x":"%b"},"jsonrpc":"2.0","id":"z"}' % (b"x" * 300_000), "z", -32600),
        (call % b"null", 7, -32602),
        (call % b'{"name":"pay","arguments":[1]}', 7, -32602),
        (b'{"method":"tools/call","params":{"name":"pay"}}', None, -32600),
        (b'{"id":[1],"method":"tools/call","params":{"name":"pay"}}', None, -32600),
    ]:
        rig.client.write(b"\n" + line + b"\n")
        reply = rig.client.hear()
        assert (reply["id"], reply["error"]["code"]) == (id, code), line[:80]
    rig.call(8, "pay", {"deep": json.loads("[" * 300 + "]" * 300)})
    assert rig.outcome() == "not_sent"
    assert rig.is_quiet()


def test_odd_names_and_arguments_are_sent_and_told_apart(rig):
    rig.start()
    names = ["self", "id", "", "two words", "$type", "\ud800"]
    calls = [("pay", {name: value}) for name in names for value in (1, 2)]
    calls += [("", {}), ("\x1b[2J\n\ud800", {}), ("x" * 1000, {}), ("pay", {"n": float("nan")})]
    for id, (tool, arguments) in enumerate(calls):
        params = rig.sent(id, tool, arguments)["params"]
        assert repr((params["name"], params["arguments"])) == repr((tool, arguments))
    rig.end_server()
    assert [rig.outcome() for _ in calls] == ["unknown"] * len(calls)
    assert "\x1b" not in rig.programs.finish(rig.proxy).stderr


def test_an_id_in_use_is_refused_without_failing_its_owner(rig):
    rig.start()
    rig.sent(1)
    rig.call(1, "other")
    assert rig.client.hear()["id"] is None
    rig.server.send(id=1, result=DONE)
    assert rig.client.hear()["result"] == DONE


def test_a_malformed_or_oversized_reply_is_unknown_and_noise_is_passed_on(rig):
    rig.start("--max-message-bytes", "2000")
    rig.server.write(b"Listening on stdio \xff\n")
    assert rig.client.reader.readline() == b"Listening on stdio \xff\n"
    for id, reply in enumerate([b'"result":{"x":"%b"}' % (b"x" * 5000), b'"result":{', b'"result":7', b'"error":[]']):
        rig.sent(id, f"tool {id}")
        rig.server.write(b'{"jsonrpc":"2.0","id":%d,%b}\n' % (id, reply))
        assert rig.outcome() == "unknown"
    assert rig.is_quiet()


def test_a_result_that_cannot_be_stored_still_reaches_the_client(rig):
    rig.start()
    huge = {"content": [{"type": "text", "text": "x" * 17_000_000}]}
    assert rig.served(1, result=huge)["result"] == huge
    deep = {"content": [], "structuredContent": json.loads("[" * 300 + "]" * 300)}
    assert rig.served(2, result=deep)["result"] == deep


def test_sigterm_ends_the_server_and_leaves_its_call_unknown(rig, app):
    rig.start()
    rig.sent(1)
    rig.proxy.send_signal(signal.SIGTERM)
    assert rig.outcome() == "unknown"
    assert rig.proxy.wait() == 0
    with pytest.raises(ProcessLookupError):
        os.kill(rig.server_pid, 0)
    assert [run.status() for run in app.runs()] == ["unknown"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--", "./no-such-server"], "cannot be started"),
        (["--timeout", "-1", "--", sys.executable], "--timeout"),
        (["--store", "missing/mcp.db", "--", sys.executable], "folder that does not exist"),
    ],
)
def test_a_wrong_call_says_why_on_stderr_alone(programs, arguments, message):
    ran = programs.surefoot("mcp", *arguments)
    assert (ran.returncode, ran.stdout) == (2, "")
    assert message in ran.stderr and "Traceback" not in ran.stderr
