"""The core leaves out the slow tests and no others, and CI cannot skip a test in silence."""

from pathlib import Path

import pytest
import tiers
import typechecker

SUITE = """
import pytest

@pytest.fixture
def browser():
    pytest.skip("install Chromium")

@pytest.fixture
def visit(browser):
    pass

def test_core():
    pass

@pytest.mark.slow
def test_marked():
    pass

def test_page(visit):
    pass

@pytest.mark.skipif(True, reason="needs a CUDA device")
def test_gpu():
    pass
"""


@pytest.fixture
def outcomes(pytester, monkeypatch):
    """Runs a small suite under the project's options."""
    # The inner run shares this process, and --all sets the limit.
    monkeypatch.setattr(typechecker, "limit", typechecker.limit)
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    pytester.makeini("[pytest]\naddopts = -m 'not slow'\nmarkers = slow")
    pytester.makepyfile(test_suite=SUITE)
    return lambda *options: pytester.runpytest_inprocess(*options, plugins=[tiers]).parseoutcomes()


def test_the_core_leaves_out_what_a_mark_or_a_fixture_makes_slow(outcomes):
    assert outcomes() == {"passed": 1, "skipped": 1, "deselected": 2}
    assert outcomes("--all") == {"passed": 2, "skipped": 2}


def test_no_skips_lets_only_the_gpu_test_skip(outcomes):
    assert outcomes("--all", "--no-skips") == {"passed": 2, "skipped": 1, "errors": 1}


def test_no_skips_refuses_a_whole_file_that_lacks_a_package(outcomes, pytester):
    pytester.makepyfile(test_suite="import pytest; pytest.importorskip('a_package_that_is_missing')")
    assert outcomes("--no-skips") == {"errors": 1}


def test_the_slow_files_exist():
    assert [file for file in tiers.SLOW_FILES if not Path(__file__).parent.joinpath(file).exists()] == []
