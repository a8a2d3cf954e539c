"""Text for a value that cannot be stored, in bounded time. `repr` takes far longer on a value with shared parts."""

import collections
import itertools
from collections.abc import Iterable, Iterator
from typing import Any

from surefoot.core import records

_MAX_PARTS = 20_000
_CONTAINERS = (list, tuple, set, frozenset, collections.deque)


def text(value: object, length: int) -> str:
    """The start of something like its `repr`: at least `length` characters, if there are so many."""
    found = ""
    try:
        for piece in _pieces(value, length):
            found += piece
            if len(found) > length:
                break
    except Exception:
        return found or f"a {type(value).__qualname__}"
    return found


def is_small(value: object) -> bool:
    """Whether `repr` would visit few parts. Of an object that is not data, only its own attributes are counted."""
    queue = collections.deque([value, getattr(value, "__dict__", None)])
    for count in range(_MAX_PARTS):
        if not queue:
            return True
        queue.extend(itertools.islice(_parts(queue.popleft()), max(_MAX_PARTS - count - len(queue), 1)))
    return False


def _parts(value: Any) -> Iterable[Any]:
    if isinstance(value, dict):
        return value.values()
    if isinstance(value, _CONTAINERS):
        return value
    return records.fields(value).values() if records.is_record(value) else ()


def _pieces(value: Any, length: int) -> Iterator[str]:
    if isinstance(value, str | bytes | bytearray):
        yield repr(value[:length])
    elif isinstance(value, _CONTAINERS):
        yield "["
        for index, item in enumerate(value):
            yield ", " if index else ""
            yield from _pieces(item, length)
        yield "]"
    elif isinstance(value, dict):
        yield "{"
        for index, (key, item) in enumerate(value.items()):
            yield from itertools.chain([", " if index else ""], _pieces(key, length), [": "], _pieces(item, length))
        yield "}"
    elif is_small(value):
        yield repr(value)
    else:  # its own `repr` may hide fields on purpose, so they are not listed
        yield f"<a large {type(value).__qualname__}>"
