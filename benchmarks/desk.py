import contextlib
import shutil
import subprocess
import sys
from collections import defaultdict

import httpx
from playwright.sync_api import sync_playwright

import surefoot
from benchmarks import stores
from benchmarks.figures import Figure, Target, timed

TITLE = "The desk"
METHOD = """
`surefoot desk` serves a SQLite store of 100,000 runs, and one more run of 10,000 events. A first screen is timed by
Chromium's own clock, up to the frame after its first row is drawn. A first visit loads the whole page with an empty
cache, a return visit loads it again, and "within the desk" follows a link from another view. "API" is the JSON behind
the screen alone. Every view of the long run reads and verifies all its events again. The empty desk is the
overview of a store with no run, visited in turn with the others.
"""

RUNS = 100_000
EVENTS = 10_000
ROUNDS = 7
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


def add_long_run(store):
    with contextlib.closing(surefoot.App(store)) as app:
        step = app.step(name="step")(lambda number: number)
        app.workflow(name="long")(lambda: sum(map(step, range(EVENTS)))).run("long")


@contextlib.contextmanager
def serving(store):
    command = [sys.executable, "-m", "surefoot", "desk", "--store", store, "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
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


def measure(folder):
    store, empty = str(folder / "desk.db"), str(folder / "empty.db")
    stores.build(store, RUNS)
    stores.build(empty, 0)
    add_long_run(store)
    with (
        serving(store) as url,
        serving(empty) as empty_url,
        httpx.Client(base_url=url, timeout=60, trust_env=False) as client,
        sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=shutil.which("chromium"), args=QUIET) as browser,
        browser.new_context() as context,
    ):

        def api_ms(path):
            return [1000 * timed(lambda: client.get(path).raise_for_status()) for _ in range(ROUNDS)]

        places = {EMPTY: (empty_url, "", ".counts")} | {name: (url, *screen[:2]) for name, screen in SCREENS.items()}
        samples = defaultdict(list)
        for _ in range(ROUNDS):
            for name, place in places.items():
                for way, time in visit(context, *place):
                    samples[name, way].append(time)
        screens = {key: Figure(f"First screen, {', '.join(key)}", times, "ms") for key, times in samples.items()}
        for (name, way), screen in screens.items():
            yield screen
            if name != EMPTY:
                yield Target(screen.name, screen.median, "ms", at_most=AIM_MS)
            if name != EMPTY and way == "first visit":
                times = screen.median / screens[EMPTY, way].median
                yield Target(f"{screen.name}, against the empty desk's", times, "×", at_most=AIM_TIMES_EMPTY)
        for name, (_, _, path) in SCREENS.items():
            yield Figure(f"API, {name}", api_ms(path), "ms")
        yield Figure(f"API, a search of {RUNS:,} runs that finds one", api_ms("api/runs?search=ticket-000001"), "ms")
        key = client.get(f"api/run?id={stores.run_id(0)}").json()["calls"][-1]["key"]
        yield Figure(f"API, a search of {RUNS:,} runs for an effect's key", api_ms(f"api/runs?search={key}"), "ms")
