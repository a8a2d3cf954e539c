import contextlib
import shutil
import subprocess
import sys

import httpx
from playwright.sync_api import sync_playwright

import surefoot
from benchmarks import stores
from benchmarks.figures import Figure, Target, timed

TITLE = "The desk"
METHOD = """
`surefoot desk` serves a SQLite store of 100,000 runs, and one more run of 10,000 events. "First screen" is the
browser's own clock in a new Chromium tab with an empty cache, from the start of navigation to the frame after the
first row was drawn. "API" is the JSON behind that screen alone. Each view of the long run reads and verifies all its
events again.
"""

RUNS = 100_000
EVENTS = 10_000
ROUNDS = 7
AIM_MS = 300
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--no-first-run"]
SCREENS = {
    f"{RUNS:,} runs": ("#/runs", ".row", "api/runs?attention=1"),
    f"a run of {EVENTS:,} events": ("#/run?id=long", ".call .bar", "api/run?id=long"),
}
WHEN_DRAWN = """
window.drawn = new Promise((resolve) => new MutationObserver((_, observer) => {
  if (!document.querySelector(%r)) return;
  observer.disconnect();
  requestAnimationFrame(() => setTimeout(() => resolve(performance.now())));
}).observe(document, { childList: true, subtree: true }));
"""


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


def first_screen_ms(browser, url, selector):
    with browser.new_context() as context:
        page = context.new_page()
        page.add_init_script(WHEN_DRAWN % selector)
        page.goto(url)
        page.wait_for_selector(selector, state="attached")
        return page.evaluate("() => window.drawn")


def measure(folder):
    store = str(folder / "desk.db")
    stores.build(store, RUNS)
    add_long_run(store)
    with (
        serving(store) as url,
        httpx.Client(base_url=url, timeout=60, trust_env=False) as client,
        sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=shutil.which("chromium"), args=QUIET) as browser,
    ):

        def api_ms(path):
            return [1000 * timed(lambda: client.get(path).raise_for_status()) for _ in range(ROUNDS)]

        for name, (view, selector, path) in SCREENS.items():
            samples = [first_screen_ms(browser, url + view, selector) for _ in range(ROUNDS)]
            yield (screen := Figure(f"First screen, {name}", samples, "ms"))
            yield Figure(f"API, {name}", api_ms(path), "ms")
            yield Target(screen.name, screen.median, "ms", at_most=AIM_MS)
        yield Figure(f"API, a search of {RUNS:,} runs that finds one", api_ms("api/runs?search=ticket-000001"), "ms")
