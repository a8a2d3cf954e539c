"""Finds and works the parts of the desk's pages."""

from pathlib import Path

from playwright.sync_api import expect


def button(scope, name):
    return scope.get_by_role("button", name=name, exact=True)


def region(page, name):
    return page.get_by_role("region", name=name, exact=True)


def fact(page, name, panel="Current snapshot"):
    return region(page, panel).locator(f"dt:text-is('{name}') + dd")


def position(page):
    return page.get_by_label("Position")


def scrub(page, to):
    scrubber = page.get_by_role("slider", name="Time")
    expect(scrubber).not_to_have_attribute("max", "0")
    scrubber.fill(scrubber.get_attribute("max") if to == "end" else str(to))


def choose(page, label, value):
    page.get_by_label(label, exact=True).select_option(value)


def downloaded(page, name):
    with page.expect_download() as download:
        button(page, name).click()
    return Path(download.value.path()).read_text()
