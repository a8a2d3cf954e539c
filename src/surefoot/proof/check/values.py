"""Values as a check carries and compares them: JSON-ready, whichever store they came from."""

import json
from collections.abc import Iterator
from typing import Any

from surefoot.core import codec
from surefoot.core.limits import shorten

_LARGEST = 2**31


def plain(value: object) -> Any:
    return json.loads(codec.encode(value, "a value of the check", _LARGEST))


def shown(value: object, length: int = 200) -> str:
    return shorten(json.dumps(value, ensure_ascii=False), length)


def differences(expected: Any, found: Any, path: str = "") -> Iterator[str]:
    """Field by field. 8 equals 8.0, but true is not 1."""
    if isinstance(expected, dict) and isinstance(found, dict):
        for key in expected | found:
            field = f"{path}.{key}" if path else key
            if key in expected and key in found:
                yield from differences(expected[key], found[key], field)
            else:
                yield f"{field} is missing" if key in expected else f"{field} was not expected"
    elif isinstance(expected, list) and isinstance(found, list) and len(expected) == len(found):
        for index, pair in enumerate(zip(expected, found, strict=True)):
            yield from differences(pair[0], pair[1], f"{path}[{index}]")
    elif expected != found or isinstance(expected, bool) != isinstance(found, bool):
        yield f"{path + ': ' if path else ''}expected {shown(expected, 80)}, found {shown(found, 80)}"
