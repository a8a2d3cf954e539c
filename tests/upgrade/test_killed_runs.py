"""The release is killed at every point of a workflow. Today's code finishes those runs as the release itself does."""

import json
import shutil
from collections import defaultdict
from pathlib import Path

import pytest

import surefoot
from surefoot.store import is_url
from tests.support.programs import Programs

DRIVER = Path(__file__).with_name("driver.py")


class World:
    """A store, and the ledger of what its runs did outside."""

    def __init__(self, folder, cluster=None):
        folder.mkdir()
        self.folder, self.cluster = folder, cluster
        self.database = cluster and cluster.new_name()
        self.store = cluster.url(database=self.database) if cluster else str(folder / "store.db")

    def copy(self, name):
        other = World(self.folder.with_name(name), self.cluster)
        shutil.copytree(self.folder, other.folder, dirs_exist_ok=True)
        if self.cluster:
            self.cluster.sql(f"CREATE DATABASE {other.database} TEMPLATE {self.database}")
        return other

    def drive(self, *arguments, release=None):
        environment = {"SUREFOOT_STORE": self.store, "LEDGER": str(self.folder / "ledger")} | (release or {})
        with Programs(self.folder, environment) as programs:
            process = programs.start(DRIVER, *arguments)
            out, err = process.communicate(timeout=240)
        assert process.returncode == 0, err
        report = json.loads(out)
        assert report["code"].startswith(release["PYTHONPATH"]) if release else report["code"] == surefoot.__file__
        return report

    def ledger(self):
        by_tenant = defaultdict(list)
        for line in map(json.loads, (self.folder / "ledger").read_text().splitlines()):
            by_tenant[line.pop("tenant")].append(line)
        return by_tenant


def comparable(lines, runs_of_the_release):
    """A child that starts after the upgrade follows today's rules, so its keys may be others."""
    lines = [line | ({} if line.get("run") in runs_of_the_release else {"key": None}) for line in lines]
    return sorted(lines, key=json.dumps)


def applied(lines):
    return sorted(json.dumps([line["name"], line["arguments"]]) for line in lines if line["what"] == "applied")


@pytest.mark.timeout(600)
@pytest.mark.parametrize("style", ["def", "async def"])
def test_runs_that_the_release_left_at_any_point_finish_as_under_the_release(style, store, release, tmp_path, request):
    killed = World(tmp_path / "killed", request.getfixturevalue("cluster") if is_url(store) else None)
    if killed.cluster:
        killed.cluster.sql(f"CREATE DATABASE {killed.database}")
    kills = killed.drive("kill", style, release=release)
    tenants, before = kills["tenants"], killed.ledger()
    points = {line["at"] for lines in before.values() for line in lines if line["what"] == "killed"}
    effects = {"pay", "book", "email", *(["ship", "charge"] if style == "def" else ["courier"])}
    places = ["commit", *(f"effect {name}" for name in effects)]
    assert points == {f"{side} {place}" for side in ("before", "after") for place in places}

    reference = killed.copy("release")
    expected = reference.drive("finish", style, *tenants, release=release)

    report = killed.drive("finish", style, *tenants)
    ledger, expected_ledger = killed.ledger(), reference.ledger()
    for tenant in tenants:
        runs = expected["found"][tenant]
        assert expected["results"][tenant] == kills["result"], f"{tenant}, under the release itself"
        assert report["found"][tenant] == runs, tenant
        assert report["results"][tenant] == kills["result"], tenant
        assert report["left"][tenant] == expected["left"][tenant], tenant
        assert applied(ledger[tenant]) == applied(before["whole"]), tenant
        assert comparable(ledger[tenant], runs) == comparable(expected_ledger[tenant], runs), tenant
