"""The web inspector. `Desk(app)` is an ASGI app; `surefoot desk` serves one."""

from importlib.util import find_spec

from surefoot.core.errors import Invalid

if find_spec("starlette") is None or find_spec("uvicorn") is None:
    raise Invalid("The desk needs Starlette and uvicorn. Install them with: pip install starlette uvicorn")

from surefoot.desk.web import Desk

__all__ = ["Desk"]
