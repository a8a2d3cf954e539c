"""The credentials that requests carried. A program may print one or repeat it in a body, and no report may show it."""

import re

from surefoot.proof.loopback import Request

_HEADER = re.compile("authorization|cookie|api-?key|(auth|access|security)-token", re.IGNORECASE)
_SHORTEST = 6  # a shorter one is a placeholder, and hiding it would garble the report


class Credentials:
    def __init__(self) -> None:
        self._values: set[str] = set()

    def note(self, request: Request) -> None:
        for name, value in request.headers.items():
            if _HEADER.search(name):
                self._values.update(each for each in (value, value.rpartition(" ")[2]) if len(each) >= _SHORTEST)

    def hidden_in(self, text: str) -> str:
        for value in sorted(self._values.copy(), key=len, reverse=True):
            text = text.replace(value, "<hidden>")
        return text
