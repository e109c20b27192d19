"""Which tests run when. conftest.py loads this as a plugin.

A plain run is the core: everything that is not marked `slow`. `--all` adds the slow tests, and checks annotations
on every call. A test is slow if it needs a browser, a notebook, Triton, real weights, the data folder or a further
Python process. Where a file or a fixture says so, it is marked here; any other test carries the mark itself.
"""

import math

import pytest
import typechecker

SLOW_FILES = {"engine/test_triton.py", "api/test_real_models.py"}
SLOW_FIXTURES = {"browser", "run_notebook", "gpt2", "data_folder"}
# The skips that CI cannot avoid. It has no GPU, torchvision (which timm needs) is not among its packages, and
# `python dev.py versions` runs what the pinned transformers refuses.
ALLOWED_SKIPS = ("CUDA device", "'torchvision'", "this release of transformers")


def pytest_addoption(parser):
    parser.addoption("--all", action="store_true", help="add the slow tests, and type-check every call")
    parser.addoption(
        "--no-skips", action="store_true", help="fail a test that lacks a browser, data or a package"
    )


def pytest_configure(config):
    if config.getoption("all"):
        typechecker.limit = math.inf
        # pyproject.toml's default, which leaves the core.
        if config.option.markexpr == "not slow":
            config.option.markexpr = ""


def pytest_itemcollected(item):
    if any(item.path.match(file) for file in SLOW_FILES) or SLOW_FIXTURES.intersection(item.fixturenames):
        item.add_marker(pytest.mark.slow)


def pytest_terminal_summary(terminalreporter, config):
    if config.option.markexpr == "not slow":
        terminalreporter.write_line("This was the core. Add --all for the slow tests too.")


def refuse_skip(report, config):
    """Under --no-skips, turns the report of a skipped test or file into a failure."""
    if not config.getoption("no_skips") or not report.skipped or hasattr(report, "wasxfail"):
        return
    _, _, reason = report.longrepr
    if not any(allowed in reason for allowed in ALLOWED_SKIPS):
        report.outcome = "failed"
        report.longrepr = f"{reason}, but --no-skips was given."


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    refuse_skip(report, item.config)
    return report


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    report = yield
    refuse_skip(report, collector.config)
    return report
