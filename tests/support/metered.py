"""A virtual clock that also counts what the engine asks of its stores, and can cut one off."""

import contextlib

from surefoot import StoreError
from surefoot.engine import system
from surefoot.testing import VirtualClock


class MeteredStore:
    """`commits` leaves out those that append no event, such as heartbeats."""

    def __init__(self, store):
        self._store = store
        self.commits = self.events_written = self.events_read = 0
        self.is_down = False

    def __getattr__(self, name):
        return getattr(self._store, name)

    def read(self, work):
        self._refuse_if_down()
        return self._store.read(lambda reader: work(_Session(reader, self, [])))

    def write(self, work):
        self._refuse_if_down()
        appends = []
        result = self._store.write(lambda writer: work(_Session(writer, self, appends)))
        self._count(appends)
        return result

    def append(self, appends):
        self._refuse_if_down()
        result = self._store.append(appends)
        self._count(appends)
        return result

    def _count(self, appends):
        self.commits += bool(appends)
        self.events_written += sum(len(each.records) for each in appends)

    def _refuse_if_down(self):
        if self.is_down:
            raise StoreError("The store is down.", transient=True)


class _Session:
    def __init__(self, session, meter, appends):
        self._session, self._meter, self._appends = session, meter, appends

    def __getattr__(self, name):
        return getattr(self._session, name)

    def events(self, *args, **kwargs):
        records = self._session.events(*args, **kwargs)
        self._meter.events_read += len(records)
        return records

    def append(self, appends):
        self._appends += appends
        return self._session.append(appends)


class MeteredClock(VirtualClock):
    def __init__(self):
        super().__init__()
        self.stores = []  # one for each app, in the order of their first use

    def open_store(self, address, **options):
        self.stores.append(MeteredStore(super().open_store(address, **options)))
        return self.stores[-1]

    def total(self, counter):
        return sum(getattr(store, counter) for store in self.stores)

    def cost(self, counter, act):
        before = self.total(counter)
        act()
        return self.total(counter) - before

    def advance_until(self, condition, step=0.1, limit=600):
        for _ in range(limit):
            if condition():
                return
            self.advance(step)
        raise AssertionError("the condition never came true")


@contextlib.contextmanager
def metered_clock():
    clock = MeteredClock()
    with system.installed(clock):
        yield clock
