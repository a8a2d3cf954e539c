"""How soon the desk's screens arrive. The release's desk, and an empty one, are visited in turns with today's.

`surefoot desk` serves a large SQLite store that also has one long run. A first screen is timed by Chromium's own clock,
up to the frame after its first row is drawn. A first visit loads the whole page with an empty cache, a return visit
loads it again, and "within the desk" follows a link from another view. "API" is the JSON behind the screen alone. Every
view of the long run reads and verifies all its events again. The empty desk is the overview of a store with no run.
"""

import contextlib
import os
import shutil
import subprocess
import sys
from collections import defaultdict

import httpx
from playwright.sync_api import sync_playwright

from benchmarks import own_rows, stores
from benchmarks.figures import Comparison, Figure, Row, Target, scaled, timed
from benchmarks.release import Sides

RUNS, EVENTS, ROUNDS = scaled(100_000), scaled(10_000), scaled(4)
AIM_MS = 300
AIM_TIMES_EMPTY = 2
SETTLE_MS = 300
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--no-first-run"]
EMPTY = "the empty desk"
SCREENS = {
    f"the overview of {RUNS:,} runs": ("", ".counts", "view/overview"),
    f"a list of {RUNS:,} runs": ("#/runs", ".row", "api/runs?attention=1"),
    f"a run of {EVENTS:,} events": ("#/run?id=long", ".call .bar", "view/run?id=long"),
}
OVERVIEW, *IN_THE_RELEASE = SCREENS
WHEN_DRAWN = """
window.whenDrawn = () => new Promise((resolve) => new MutationObserver((_, observer) => {
  if (!document.querySelector(%r)) return;
  observer.disconnect();
  requestAnimationFrame(() => setTimeout(() => resolve(performance.now())));
}).observe(document, { childList: true, subtree: true }));
window.drawn = whenDrawn();
"""
FOLLOW_LINK = """async (view) => {
  const [began, drawn] = [performance.now(), whenDrawn()];
  location.hash = view;
  return (await drawn) - began;
}"""


@contextlib.contextmanager
def serving(side, store):
    command = [sys.executable, "-m", "surefoot", "desk", "--store", store, "--port", "0"]
    environment = os.environ | {"PYTHONPATH": str(side.tree / "src")}
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process.stdout.readline().split()[-1]
        finally:
            process.terminate()


def visit(context, url, view, selector):
    """Milliseconds for each way of arriving at the view."""
    with context.new_page() as page:
        page.add_init_script(WHEN_DRAWN % selector)
        context.new_cdp_session(page).send("Network.clearBrowserCache")
        for way in ("first visit", "return visit"):
            page.goto(url + "view/desk")  # another document, so that the next is a whole load
            page.wait_for_timeout(SETTLE_MS)
            page.goto(url + view, wait_until="commit")
            yield way, page.evaluate("() => window.drawn")
        page.get_by_role("link", name="State").click()
        page.get_by_text("No state yet").wait_for()
        yield "within the desk", page.evaluate(FOLLOW_LINK, view or "#/")


def first_screens(places):
    """A figure for each place and each way of arriving. A place is a side and a screen's name."""
    samples = defaultdict(list)
    with (
        sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=shutil.which("chromium"), args=QUIET) as browser,
        browser.new_context() as context,
    ):
        for _ in range(ROUNDS):
            for (side, name), url in places.items():
                for way, time in visit(context, url, *SCREENS.get(name, SCREENS[OVERVIEW])[:2]):
                    samples[side, name, way].append(time)
    return {key: Figure(f"First screen, {key[1]}, {key[2]}", times, "ms") for key, times in samples.items()}


def api(name, url, path):
    with httpx.Client(base_url=url, timeout=60, trust_env=False) as client:
        times = [1000 * timed(lambda: client.get(path).raise_for_status()) for _ in range(ROUNDS)]
    return Figure(f"API, {name}", times, "ms")


def requests(release_url, url):
    yield api(OVERVIEW, url, SCREENS[OVERVIEW][2])
    paths = {name: SCREENS[name][2] for name in IN_THE_RELEASE}
    for name, path in (paths | {f"a search of {RUNS:,} runs that finds one": "api/runs?search=ticket-000001"}).items():
        yield Comparison(api(name, release_url, path), api(name, url, path))
    key = httpx.get(f"{url}api/run?id={stores.run_id(0)}", trust_env=False).json()["calls"][-1]["key"]
    yield api(f"a search of {RUNS:,} runs for an effect's key", url, f"api/runs?search={key}")


def measure(folder):
    sides = Sides(folder.parent)
    sides.at_once(own_rows.desk_store, RUNS, EVENTS)
    stores.build(folder / "empty.db", 0)
    with (
        serving(sides.then, sides.then.folder / "desk" / "store.db") as release_url,
        serving(sides.now, sides.now.folder / "desk" / "store.db") as url,
        serving(sides.now, folder / "empty.db") as empty_url,
    ):
        places = {("today", EMPTY): empty_url} | {("today", name): url for name in SCREENS}
        screens = first_screens(places | {("release", name): release_url for name in IN_THE_RELEASE})
        yield from requests(release_url, url)
    for (side, name, way), screen in screens.items():
        if side == "today":
            yield Comparison(screens["release", name, way], screen) if name in IN_THE_RELEASE else screen
    empty, *others = (screens["today", name, "first visit"] for name in (EMPTY, *SCREENS))
    yield Row.of(f"The desk's first screen in Chromium, uncached: {' / '.join([EMPTY, *SCREENS])}", empty, *others)
    for screen in others:
        yield Target(screen.name, screen.median, "ms", at_most=AIM_MS)
        yield Target(f"{screen.name}, against the empty desk's", screen.median / empty.median, at_most=AIM_TIMES_EMPTY)
