"""Pins every public name, parameter, flag and route. A line of surface.txt may be added, but never changed or removed.

After a deliberate addition, run `python -m tests.test_surface > tests/surface.txt`.
"""

import contextlib
import enum
import importlib
import inspect
import re
import tempfile
from pathlib import Path

import typer

import surefoot
from surefoot import _pytest_plugin as pytest_plugin
from surefoot import cli, testing
from surefoot.desk import Desk
from surefoot.integrations._tools import ToolOptions
from surefoot.proof.crashtest.results import Trial
from surefoot.proof.provider import ProviderCall

ROOT = Path(__file__).parent.parent
INTEGRATIONS = ("adk", "generic", "http", "langgraph", "openai_agents", "otel", "pydantic_ai", "sqlalchemy")
MODULES = ("surefoot", "surefoot.testing", "surefoot.desk", *(f"surefoot.integrations.{name}" for name in INTEGRATIONS))


def signature(function):
    def plain(parameter):
        is_literal = parameter.default is parameter.empty or isinstance(
            parameter.default, str | int | float | tuple | None
        )
        return parameter.replace(annotation=parameter.empty, default=parameter.default if is_literal else ...)

    parameters = inspect.signature(function).parameters.values()
    return str(inspect.Signature([plain(each) for each in parameters if each.name != "self"]))


def declared(kind):
    return {*vars(kind), *inspect.get_annotations(kind)}


def members(label, owner):
    """Only what Surefoot itself defines, not what it inherits from a framework or from its own private system."""
    kind = owner if isinstance(owner, type) else type(owner)
    ours = [each for each in kind.__mro__ if each.__module__.startswith("surefoot")]
    inherited = {name for each in kind.__mro__ if each not in ours for name in declared(each)}
    system = (
        set(dir(surefoot.engine.system.System)) - {"now", "monotonic"} if kind.__name__ == "VirtualClock" else set()
    )
    names = {name for each in ours for name in declared(each)} | set(getattr(owner, "__dict__", ()))
    for name in sorted(name for name in names - inherited - system if not name.startswith("_")):
        member = inspect.getattr_static(kind, name, None)
        yield f"{label}.{name}" + (signature(getattr(kind, name)) if inspect.isroutine(member) else "")


def python_names():
    for module in map(importlib.import_module, MODULES):
        for name in module.__all__:
            label, value = f"{module.__name__}.{name}", getattr(module, name)
            is_made_by_users = inspect.isfunction(value) or (
                isinstance(value, type) and "__init__" in vars(value) and module is not surefoot
            )
            yield label + (signature(value) if is_made_by_users or value is surefoot.App else "")
            if isinstance(value, enum.EnumType):
                yield from (f"{label}.{member.name}" for member in value)
            elif not inspect.isfunction(value):
                yield from members(label, value)


def reached_names():
    """What is not imported, but handed out."""
    with (
        tempfile.TemporaryDirectory() as folder,
        contextlib.closing(surefoot.App(Path(folder, "store.db"))) as app,
        testing.MockProvider() as provider,
    ):
        seen = []
        look = app.effect(name="look")(lambda: seen.append(surefoot.current()))
        look.once("id")
        handle, state, stream = app.get("id"), app.state("name"), app.stream("name")
        for label, value in {"app": app, "handle": handle, "state": state, "stream": stream}.items():
            yield from (f"{label}.{name}" for name in vars(value) if not name.startswith("_"))
            yield from members(f"{label}.aio", value.aio)
        yield from members("current()", seen[0])
        yield from members("projection", app.projection(initial=0, name="sum")(lambda value, event: value))
        yield from members("limit", app.limit("name", rate=1))
        yield from members("clock.aio", testing.VirtualClock().aio)
        yield from members("trial", Trial)
        yield from members("provider call", ProviderCall)
        yield from (f"provider.{name}" for name in sorted(vars(provider)) if not name.startswith("_"))
        described = handle.describe()
    call = described["calls"][0]
    for label, fields in {"run": described, "call": call, "attempt": call["attempts"][0]}.items():
        yield from (f"described {label} {name}" for name in sorted(fields))
    for kind in ("workflow", "step", "effect"):
        function = getattr(app, kind)(name=kind)(lambda: None)
        yield from (f"{kind}.{name}" for name in sorted(vars(function)) if not name.startswith("_"))
        yield from (f"{kind}.aio.{name}" for name in sorted(vars(function.aio)))
    yield from (f"tool option {name}" for name in ToolOptions.__annotations__)
    yield from (f"fixture {name}" for name in vars(pytest_plugin) if name.startswith("surefoot_"))


def flags():
    for name, command in typer.main.get_command(cli.build()).commands.items():
        yield f"command {name}"
        for parameter in command.params:
            yield from (f"command {name} {spelling}" for spelling in (*parameter.opts, *parameter.secondary_opts))


def routes():
    for route in Desk(surefoot.App())._router.routes:
        if route.path.startswith("/api"):
            yield f"route {' '.join(sorted(route.methods - {'HEAD'}))} {route.path}"


def surface():
    return [*python_names(), *reached_names(), *flags(), *routes()]


def test_the_public_surface_is_the_pinned_one():
    assert surface() == (ROOT / "tests" / "surface.txt").read_text().splitlines()


def test_the_manual_mentions_all_of_it():
    manual = " ".join(page.read_text() for page in (ROOT / "docs").glob("*.md"))
    lines = [line for line in surface() if not re.fullmatch(r"command \w+ \w+|surefoot\.Status\..*|described .*", line)]
    last_words = {re.split(r"[. ]|/api/", re.sub(r"(\(.*\)|/\{.*)$", "", line))[-1] for line in lines}
    assert sorted(word for word in last_words if word not in manual) == []


if __name__ == "__main__":
    print(*surface(), sep="\n")
