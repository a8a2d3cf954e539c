"""Reads whole listings and histories a page at a time, so that memory stays bounded."""

from collections.abc import Callable, Iterator

from msgspec.structs import replace

from surefoot.core.chain import Key, Record, Validator
from surefoot.core.listing import Head
from surefoot.store.contract import Query, Reader

PAGE = 2000


def records(reader: Reader, key: Key, after: int = 0, upto: int | None = None) -> Iterator[Record]:
    while upto is None or after < upto:
        page = reader.events(key, after, PAGE if upto is None else min(PAGE, upto - after))
        if not page:
            return
        yield from page
        after = page[-1][0]


def catch_up(reader: Reader, validator: Validator, head: Head) -> None:
    """Feed the validator every stored event past its position, and check that they end at the head."""
    if validator.position != head.link:
        validator.feed(records(reader, head.key, validator.position.revision))
    validator.finish(head.link)


def all_heads(search: Callable[[Query], list[Head]], query: Query) -> Iterator[Head]:
    """Every head that matches. The query's `limit` is the size of a page."""
    while page := search(query):
        yield from page
        if len(page) < query.limit:
            return
        query = replace(query, before=page[-1].serial)
