"""The desk's own files, and the headers that keep stored text from ever running as code."""

import base64
import functools
import hashlib
import re
from pathlib import Path

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

_FOLDER = Path(__file__).with_name("static")
_TYPES = {".html": "text/html", ".js": "text/javascript", ".css": "text/css", ".svg": "image/svg+xml"}


@functools.cache
def _files() -> dict[str, tuple[bytes, str]]:
    """Read once, so that no request names a path on disk."""
    paths = (path for path in _FOLDER.rglob("*") if path.suffix in _TYPES)
    return {path.relative_to(_FOLDER).as_posix(): (path.read_bytes(), _TYPES[path.suffix]) for path in paths}


@functools.cache
def safety_headers() -> dict[str, str]:
    [import_map] = re.findall(rb'<script type="importmap">(.*?)</script>', _files()["index.html"][0])
    digest = base64.b64encode(hashlib.sha256(import_map).digest()).decode()
    return {
        "content-security-policy": (
            f"default-src 'none'; script-src 'self' 'sha256-{digest}'; style-src 'self'; img-src 'self'; "
            "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
            "require-trusted-types-for 'script'"
        ),
        "x-content-type-options": "nosniff",
        "referrer-policy": "same-origin",
        "cross-origin-resource-policy": "same-origin",
        "cross-origin-opener-policy": "same-origin",
    }


async def serve_file(request: Request) -> Response:
    found = _files().get(request.path_params.get("name", "index.html"))
    if found is None:
        raise HTTPException(404, "The desk has no such file.")
    headers = {"etag": f'"{hashlib.sha256(found[0]).hexdigest()[:20]}"', "cache-control": "no-cache"}
    if request.headers.get("if-none-match") == headers["etag"]:
        return Response(status_code=304, headers=headers)
    return Response(found[0], media_type=found[1], headers=headers)
