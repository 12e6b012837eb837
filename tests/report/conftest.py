import contextlib
import io
import shutil

import pytest
from playwright.sync_api import sync_playwright

from fastev.__main__ import main

FLAGS = (
    "--disable-quic",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
)


def report(*arguments):
    """The exit status and the output of `fastev report`."""
    with contextlib.redirect_stdout(io.StringIO()) as output:
        try:
            main(["report", *map(str, arguments)])
        except SystemExit as stop:
            return stop.code, output.getvalue()
    return 0, output.getvalue()


@pytest.fixture(scope="module")
def browser():
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    assert chromium, "The tests of the page need Chromium on the PATH."
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=FLAGS)


@pytest.fixture
def window(browser):
    """Tall enough for every chart to be drawn. An error in it fails the test."""
    errors = []
    with browser.new_page(viewport={"width": 1440, "height": 5000}) as page:
        page.set_default_timeout(15_000)
        page.on("pageerror", lambda error: errors.append(error))
        yield page
    assert errors == []
