"""Says what to install, or that a framework's version is not one that was tested."""

import re
import warnings
from importlib import metadata

# The first version that works, and the first that is not tested. They match the extras in pyproject.toml.
TESTED = {
    "pydantic-ai-slim": ("2.82", "3"),
    "langgraph": ("1.3", "2"),
    "langchain": ("1.7", "2"),
    "google-adk": ("2.17", "3"),
    "openai-agents": ("0.28", "0.29"),
    "sqlalchemy": ("2.0.43", "3"),
    "httpx2": ("2.18", "3"),
    "httpx": ("0.27", "1"),
    "opentelemetry-api": ("1.30", "2"),
}


def require(*distributions: str) -> None:
    """Call before importing a framework. One that is missing or too old is an `ImportError`; a newer one warns."""
    # It names the packages and not the extra, because Surefoot is not on PyPI.
    install = "pip install " + " ".join(f"'{_requirement(name)}'" for name in distributions)
    for name in distributions:
        try:
            found = metadata.version(name)
        except metadata.PackageNotFoundError:
            raise ModuleNotFoundError(f"This integration needs {name}. Install it with: {install}") from None
        first, beyond = TESTED[name]
        message = f"Surefoot is tested with {_requirement(name)}, but {found} is installed. Run: {install}"
        if _release(found) < _release(first):
            raise ImportError(message)
        if _release(found) >= _release(beyond):
            warnings.warn(message, RuntimeWarning, stacklevel=2)


def _requirement(name: str) -> str:
    first, beyond = TESTED[name]
    return f"{name}>={first},<{beyond}"


def _release(version: str) -> tuple[int, ...]:
    return tuple(int(part) for part in re.findall(r"\d+", version)[:3])
