"""Writes into a store what an older or a newer release would have written there."""

import contextlib

import msgspec

from surefoot.core import chain
from surefoot.store import open_store
from surefoot.store.contract import Append


def _edit(address, run_id, edit):
    key = chain.Key("default", "run", run_id)
    with contextlib.closing(open_store(address, create=False)) as store:
        return store.write(lambda writer: edit(writer, key, writer.lock(key)))


def head_of(address, run_id):
    return _edit(address, run_id, lambda writer, key, head: head)


def add_unknown_event(address, run_id):
    def add(writer, key, head):
        event = chain.Envelope("run.from_the_future", head.summary.changed, 1, msgspec.Raw(b"{}"))
        writer.append([Append(key, "run", head.link, chain.seal(head.link, [event]))])

    _edit(address, run_id, add)


def copy_as_first_release(address, run_id, new_id):
    """Copy a run that has only been started. The first release wrote no `rules`."""

    def copy(writer, key, head):
        [(_, body, _)] = writer.events(key, 0, 10)
        started, new_key = chain.decode_envelope(body), key._replace(name=new_id)
        fields = msgspec.json.decode(started.data)
        fields.pop("rules", None)
        started.data = msgspec.Raw(msgspec.json.encode(fields))
        writer.append([Append(new_key, "run", chain.origin(new_key), chain.seal(chain.origin(new_key), [started]))])
        writer.summarize(new_key, head.summary)

    _edit(address, run_id, copy)
