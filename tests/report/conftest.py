import contextlib
import io

import pytest

from fastev.__main__ import main
from tests import chromium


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
    with chromium.launch() as launched:
        yield launched


@pytest.fixture
def window(browser):
    """Tall enough for every chart to be drawn. An error in it fails the test."""
    errors = []
    with browser.new_page(viewport={"width": 1440, "height": 5000}) as page:
        page.set_default_timeout(60_000)
        page.on("pageerror", lambda error: errors.append(error))
        yield page
    assert errors == []
