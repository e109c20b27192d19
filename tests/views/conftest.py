import os
import shutil

import matplotlib
import pytest

matplotlib.use("Agg")


@pytest.fixture(scope="session")
def browser():
    path = os.environ.get("HEADWALK_CHROMIUM") or next(
        filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None
    )
    if path is None:
        pytest.skip("install Chromium, or set HEADWALK_CHROMIUM to its path")
    return path


@pytest.fixture
def visit(browser, tmp_path):
    """Opens a page, and fails the test on any console error, dialog or request for something else."""
    from playwright.sync_api import sync_playwright

    faults, path = [], tmp_path / "page.html"
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=browser).new_page(
            viewport={"width": 1280, "height": 900}
        )
        page.on(
            "console", lambda message: message.type in ("error", "warning") and faults.append(message.text)
        )
        page.on("pageerror", lambda error: faults.append(error))
        page.on("dialog", lambda dialog: (faults.append(dialog.message), dialog.dismiss()))
        page.on(
            "request",
            lambda request: request.url.startswith((path.as_uri(), "data:")) or faults.append(request.url),
        )

        def open_page(content):
            path.write_text(content, encoding="utf-8")
            page.goto(path.as_uri())
            return page

        yield open_page
    assert not faults
