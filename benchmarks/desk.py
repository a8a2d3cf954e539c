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
`surefoot desk` serves a SQLite store of 100,000 runs, and one more run of 10,000 events. A first screen is timed by
Chromium's own clock, up to the frame after its first row is drawn. A first visit loads the whole page with an empty
cache, a return visit loads it again, and "within the desk" follows a link from another view. "API" is the JSON behind
the screen alone. Every view of the long run reads and verifies all its events again.
"""

RUNS = 100_000
EVENTS = 10_000
ROUNDS = 7
AIM_MS = 300
SETTLE_MS = 300
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--no-first-run"]
SCREENS = {
    f"{RUNS:,} runs": ("#/runs", ".row", "api/runs?attention=1"),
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


def first_screens(browser, url, view, selector):
    """Milliseconds for each way of arriving at the view."""
    samples = {"first visit": [], "return visit": [], "within the desk": []}
    with browser.new_context() as context:
        page = context.new_page()
        devtools = context.new_cdp_session(page)
        page.add_init_script(WHEN_DRAWN % selector)
        for _ in range(ROUNDS):
            devtools.send("Network.clearBrowserCache")
            for visit in ("first visit", "return visit"):
                page.goto(url + "view/desk")  # another document, so that the next is a whole load
                page.wait_for_timeout(SETTLE_MS)
                page.goto(url + view, wait_until="commit")
                samples[visit].append(page.evaluate("() => window.drawn"))
            page.get_by_role("link", name="State").click()
            page.get_by_text("No state yet").wait_for()
            samples["within the desk"].append(page.evaluate(FOLLOW_LINK, view))
    return samples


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
            for way, samples in first_screens(browser, url, view, selector).items():
                yield (screen := Figure(f"First screen, {name}, {way}", samples, "ms"))
                yield Target(screen.name, screen.median, "ms", at_most=AIM_MS)
            yield Figure(f"API, {name}", api_ms(path), "ms")
        yield Figure(f"API, a search of {RUNS:,} runs that finds one", api_ms("api/runs?search=ticket-000001"), "ms")
