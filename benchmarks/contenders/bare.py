"""The ceiling for one run: a synced one-row commit for each step, and nothing else."""

import apsw
import msgspec

from benchmarks.workload import require_full_sync, work


class Contender:
    def __init__(self, address):
        self.connection = apsw.Connection(address)
        for name, value in [("journal_mode", "wal"), ("synchronous", "full"), ("fullfsync", "on")]:
            self.connection.pragma(name, value)
        require_full_sync("The bare loop", self.connection.pragma("synchronous"))
        self.connection.execute("CREATE TABLE results (body BLOB)")

    def run(self, id, steps):
        for number in range(steps):
            self.connection.execute("INSERT INTO results VALUES (?)", (msgspec.json.encode(work(id, number)),))

    def close(self):
        self.connection.close()
