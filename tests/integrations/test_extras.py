import runpy
import tomllib
from importlib import metadata
from pathlib import Path

import pytest

from surefoot.integrations import _extras

FOLDER = Path(_extras.__file__).parent


def pretend(monkeypatch, version):
    def find(name):
        if version is None:
            raise metadata.PackageNotFoundError(name)
        return version

    monkeypatch.setattr(metadata, "version", find)


@pytest.mark.parametrize(
    ("module", "packages"),
    [
        ("pydantic_ai/__init__.py", "'pydantic-ai-slim>=2.82,<3'"),
        ("langgraph.py", "'langgraph>=1.3,<2' 'langchain>=1.7,<2'"),
        ("adk/__init__.py", "'google-adk>=2.17,<3'"),
        ("openai_agents/__init__.py", "'openai-agents>=0.28,<0.29'"),
    ],
)
@pytest.mark.parametrize(("version", "problem"), [(None, "needs"), ("0.9.12", "tested with .* but 0.9.12")])
def test_importing_an_integration_says_what_to_install(monkeypatch, module, packages, version, problem):
    pretend(monkeypatch, version)
    with pytest.raises(ImportError, match=f"{problem}.*pip install {packages}$"):
        runpy.run_path(str(FOLDER / module))


@pytest.mark.parametrize("version", ["3.0.0", "3.0.0rc1", "10.1"])
def test_a_newer_version_than_was_tested_is_a_warning(monkeypatch, version):
    pretend(monkeypatch, version)
    with pytest.warns(RuntimeWarning, match=f"google-adk>=2.17,<3, but {version} is installed"):
        _extras.require("google-adk")


def test_the_tested_ranges_are_those_of_the_extras():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    for extra in ("pydantic-ai", "langgraph", "adk", "openai-agents"):
        for requirement in project["optional-dependencies"][extra]:
            name = requirement.partition(">")[0]
            assert requirement == "{}>={},<{}".format(name, *_extras.TESTED[name])
