import os
import shutil

import matplotlib
import pytest

matplotlib.use("Agg")


# Not for the whole session: Playwright keeps an event loop running, which other tests should not meet.
@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    path = os.environ.get("HEADWALK_CHROMIUM") or next(
        filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None
    )
    if path is None:
        pytest.skip("install Chromium, or set HEADWALK_CHROMIUM to its path")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path)


@pytest.fixture
def visit(browser, tmp_path):
    """Opens a page, and fails the test on any console error, dialog or request for something else."""
    faults, paths = [], []
    page = browser.new_page(viewport={"width": 1280, "height": 900})
    page.on("console", lambda message: message.type in ("error", "warning") and faults.append(message.text))
    page.on("pageerror", lambda error: faults.append(error))
    page.on("dialog", lambda dialog: (faults.append(dialog.message), dialog.dismiss()))
    page.on(
        "request", lambda request: request.url.startswith((*paths, "data:")) or faults.append(request.url)
    )

    def open_page(content, fragment=""):
        path = tmp_path / f"page{len(paths)}.html"
        path.write_text(content, encoding="utf-8")
        paths.append(path.as_uri())
        page.goto(path.as_uri() + fragment)
        return page

    yield open_page
    page.close()
    assert not faults
