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
_PAGE = ""
_TYPES = {".html": "text/html", ".js": "text/javascript", ".css": "text/css", ".svg": "image/svg+xml"}


@functools.cache
def _files() -> dict[str, tuple[bytes, str]]:
    """Read once, so that no request names a path on disk."""
    paths = (path for path in _FOLDER.rglob("*") if path.suffix in _TYPES)
    found = {path.relative_to(_FOLDER).as_posix(): (path.read_bytes(), _TYPES[path.suffix]) for path in sorted(paths)}
    # Files are served under a digest of them all, so a browser may keep them for good and never mixes two versions.
    version = hashlib.sha256(b"".join(content for content, _ in found.values())).hexdigest()[:12]
    page, page_type = found.pop("index.html")
    page = page.replace(b"static/", f"static/{version}/".encode())
    return {f"{version}/{name}": file for name, file in found.items()} | {_PAGE: (page, page_type)}


@functools.cache
def safety_headers() -> dict[str, str]:
    [import_map] = re.findall(rb'<script type="importmap">(.*?)</script>', _files()[_PAGE][0])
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
    name = request.path_params.get("name", _PAGE)
    if name not in _files():
        raise HTTPException(404, "The desk has no such file. If it was upgraded, reload the page.")
    content, media_type = _files()[name]
    keeping = "no-cache" if name == _PAGE else "max-age=31536000, immutable"
    return Response(content, media_type=media_type, headers={"cache-control": keeping})
