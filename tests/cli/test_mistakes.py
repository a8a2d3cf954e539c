"""No mistake of the user's, in any command, ends in a traceback or passes for a finding."""

import subprocess
import sys
from pathlib import Path

import pytest
import typer

from surefoot.cli import build
from tests.support.programs import PATIENCE


@pytest.fixture
def store(sqlite_store):
    return sqlite_store


WRONG_CALLS = {
    "resolve ticket": "exactly one of",
    "resolve ticket --applied --fail": "exactly one of",
    "resolve ticket --fail --result 1": "only with --applied",
    "resolve ticket --applied --result {oops": "not JSON",
    "resolve ticket --applied --result NaN": "not JSON",
    "resolve ticket --applied --result " + "[" * 5000: "not JSON",
    'resolve ticket --applied --result {"$bytes":5}': "not JSON",
    'resolve ticket --applied --result "\udcff"': "not JSON",
    "resolve ticket --applied --result 5": "must be a JSON object",
    "resolve ticket --applied --call 9": "no call 9",
    "resolve ticket --applied --call 1": "not unknown",
    "resolve ticket --applied --call x": "--call",
    "resolve ticket --applied --attempt 2": "found 1",
    "resolve ticket --applied --by=": "non-empty",
    "resolve": "RUN",
    "cancel": "RUN",
    "retry ticket --workflow support": "one RUN, or else",
    "cancel --workflow= --yes": "non-empty",
    "cancel --status= --yes": "no status",
    "retry --status unknown --yes": "blocked, failed",
    "resolve --status unknown --applied --call 2 --yes": "only with a RUN",
    "resolve --from nope.csv": "Cannot read nope.csv",
    "signal ticket": "WAIT",
    "signal ticket name yes": "quotes",
    "desk --tenant " + "x" * 200: "limit is 128",
    "cancel ticket --wait nan": "--wait must be",
    "watch ticket --updates some": "milestones, final, all",
    "watch ticket --after -1": "--after",
    "show " + "x" * 600: "limit is 512",
    "show \udcff": "surrogate",
    "retry \udcff": "surrogate",
    "show ticket --tenant other": "check the tenant",
    "runs --tenant=": "non-empty",
    "runs --status stuck": "Use one of",
    "runs --limit -1": "--limit",
    "runs --store mysql://x": "no mysql:// store",
    "demo --port 1": "only with --desk",
}
ON_A_RUN = [
    ("show",),
    ("watch",),
    ("resolve", "--applied"),
    ("cancel",),
    ("retry",),
    ("approve",),
    ("reject",),
    ("signal", "x"),
]
ON_A_STORE = [
    ("status",),
    ("runs",),
    ("streams",),
    ("state", "budget"),
    ("export",),
    ("verify",),
    ("prune", "--older-than", "1d"),
]


def test_a_wrong_call_exits_2_with_its_cause_and_changes_nothing(cli, shop, app):
    shop.park()
    before = app.get("ticket").describe()
    missing = {" ".join((verb, "nope", *rest)): "no run 'nope'" for verb, *rest in ON_A_RUN}
    for call, cause in (WRONG_CALLS | missing).items():
        said = cli(*call.split())
        assert (said.code, said.out) == (2, "") and cause in said.err, (call[:80], said)
    assert app.get("ticket").describe() == before


@pytest.mark.parametrize("kind", ["missing", "no folder", "folder", "text", "cut short"])
def test_a_store_that_cannot_be_read_gives_one_error_and_is_left_as_it_was(cli, shop, app, store, tmp_path, kind):
    shop.park()
    app.close()
    contents = {"text": b"not a database\n" * 100, "cut short": Path(store).read_bytes()[:5000]}.get(kind)
    path = {"no folder": tmp_path / "no" / "such.db", "folder": tmp_path}.get(kind, tmp_path / "other.db")
    if contents:
        path.write_bytes(contents)
    for command in [*ON_A_STORE, ("desk",), *((verb, "ticket", *rest) for verb, *rest in ON_A_RUN)]:
        said = cli(*command, "--store", path)
        if (kind, command) == ("cut short", ("verify",)):  # damage is what it is there to find
            assert said.code == 1 and str(path) in said.out, said
        else:
            assert (said.code, said.out, said.err.count("\n")) == (2, "", 1) and str(path) in said.err, (command, said)
    assert (path.read_bytes() if path.is_file() else None) == contents


ODD_TEXTS = ["", "not utf-8 \udcff", "\x1b[2J\n[/b]", "x" * 600]
# Each of these ends at once, whatever is added to it.
CALLS = [
    *ON_A_STORE,
    *((verb, "nope", *rest) for verb, *rest in ON_A_RUN),
    ("import", "nope.csv"),
    ("check", "nope.toml"),
    ("worker", "nope:app"),
    ("desk", "nope:app"),
    ("crashtest", "--", "./nope"),
]


@pytest.mark.parametrize("call", CALLS, ids=lambda call: call[0])
def test_odd_text_in_any_argument_is_refused_or_shown_as_text(cli, shop, call):
    shop.park()
    verb, *rest = call
    parameters = typer.main.get_command(build(verb)).commands[verb].params
    options = [each.opts[0] for each in parameters if each.opts[0].startswith("--") and not each.is_flag]
    for text in ODD_TEXTS:
        for words in ([text, *rest[1:]], *([f"{option}={text}", *rest] for option in options)):
            said = cli(verb, *words)
            assert said.code in (0, 2) and "\x1b" not in said.out + said.err, (words, said)
            assert said.code == 0 or said.err, words


def test_each_command_has_help_and_says_what_a_bare_call_lacks(cli):
    for name in typer.main.get_command(build()).commands:
        helped = cli(name, "--help")
        assert helped.code == 0 and f"surefoot {name}" in helped.out and "<bool>" not in helped.out
        if name != "demo":  # the one that needs neither an argument nor a store
            said = cli(name)
            assert said.code == 2 and said.err, (name, said)


@pytest.mark.parametrize("call", [("worker",), ("desk",), ("check", "--runs")], ids=lambda call: call[0])
def test_a_module_that_fails_to_import_is_named_with_its_line(cli, tmp_path, monkeypatch, call):
    monkeypatch.setattr(sys, "path", sys.path[:])
    (tmp_path / "broken.py").write_text("import os\nos.environ['NO_SUCH_KEY']\n")
    said = cli(*call, "broken:app")
    assert said.code == 2 and "KeyError: 'NO_SUCH_KEY' (broken.py, line 2)" in said.err


def test_a_current_folder_that_was_removed_is_a_wrong_call(cli, tmp_path, monkeypatch):
    (tmp_path / "gone").mkdir()
    monkeypatch.chdir("gone")
    (tmp_path / "gone").rmdir()
    said = cli("runs", "--store", "agent.db")
    assert said.code == 2 and "current folder" in said.err


@pytest.mark.parametrize(
    ("line", "code", "says"),
    [("runs >/dev/full", 2, "No space left"), ("runs <&- >&-", 0, ""), ("show nope 2>/dev/full", 2, "")],
)
def test_output_that_is_full_or_closed_keeps_the_exit_status_true(cli, shop, line, code, says):
    shop.park()
    script = ["bash", "-c", f'"$0" -m surefoot {line}', sys.executable]
    ended = subprocess.run(script, capture_output=True, text=True, timeout=PATIENCE)
    assert (ended.returncode, ended.stderr.count("\n")) == (code, bool(says)) and says in ended.stderr
