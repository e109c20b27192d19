"""The manual's code runs as written, and its links and reference are current."""

import os
import re
import runpy
import shlex
import sys
from pathlib import Path

import matplotlib
import nbformat
import pytest
from nbclient import NotebookClient

import headwalk as hw
from headwalk.cli import main

ROOT = Path(__file__).parents[1]
PAGES = {
    str(path.relative_to(ROOT)): path.read_text(encoding="utf-8")
    for path in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))
}


def blocks(page, language):
    return re.findall(rf"(?ms)^```{language}\n(.*?)^```", PAGES[page])


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python")])
def test_python_blocks_run_in_order(page, tmp_path, monkeypatch):
    matplotlib.use("Agg")
    monkeypatch.chdir(tmp_path)
    # In a file, since nnsight reads the source of a trace.
    (tmp_path / "page.py").write_text("\n".join(blocks(page, "python")), encoding="utf-8")
    assert runpy.run_path(str(tmp_path / "page.py"))["hw"] is hw


def test_commands_run_in_order(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    commands = [
        line
        for page in PAGES
        for block in blocks(page, "sh")
        for line in block.splitlines()
        if line.startswith("headwalk ")
    ]
    for command in commands:
        monkeypatch.setattr(sys, "argv", shlex.split(command, comments=True))
        with pytest.raises(SystemExit) as stop:
            main()
        assert stop.value.code == 0, command
    assert {path.name for path in tmp_path.iterdir()} == {
        "examples",
        "report.json",
        "report.html",
        "explorer.html",
    }


@pytest.fixture
def run_notebook(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.delenv("MPLBACKEND", raising=False)

    def run(name, checks=""):
        notebook = nbformat.read(ROOT / "examples" / name, 4)
        notebook.cells.append(nbformat.v4.new_code_cell(checks))
        NotebookClient(notebook, timeout=600, resources={"metadata": {"path": tmp_path}}).execute()
        return [output.get("data", {}) for cell in notebook.cells for output in cell.get("outputs", [])]

    return run


def test_the_circuits_notebook_shows_what_its_text_says(run_notebook):
    checks = """
assert len({len(ids) for ids in tokenizer(clean).input_ids}) > 2
movers, inhibitors = restored.loc[roles["name mover"]].abs(), restored.loc[roles["S-inhibition"]]
assert (movers["pattern"] > 3 * movers["v"]).all()
assert (inhibitors["v"] > 0.15).all() and (inhibitors["pattern"].abs() < 0.05).all()
assert restored.loc[(9, 6), "pattern"] < 0 < direct[9, 6]
assert {(9, 9), (10, 7), (8, 6)} <= set(heads["exact"].sel(site="z").to_series().dropna().index)
assert raised["token"][0] == " Anna"
checked = found.edges.dropna()
agrees = checked["effect"] * checked["exact"] > 0
assert agrees[checked["key_token"].isin(right)].all() and not agrees[checked["key"] == 0].all()
low, high = sink.interval("excess").sel(mode="drop").values
assert low < 0 < high and sink["sink_effect"].sel(mode="renormalize") < -found["baseline"]
"""
    assert sum("image/png" in data for data in run_notebook("circuits.ipynb", checks)) == 2


def test_the_tutorial_runs(run_notebook):
    shown = run_notebook("tutorial.ipynb")
    assert sum("image/png" in data for data in shown) >= 3
    assert any("<iframe" in data.get("text/html", "") for data in shown)


def test_links_lead_somewhere():
    for page, text in PAGES.items():
        for target, anchor in re.findall(r"\]\(([^)#:]+)(?:#([^)]+))?\)", text):
            path = (ROOT / page).parent / target
            assert path.exists(), (page, target)
            assert not anchor or re.search(
                rf"(?im)^#+ {anchor.replace('-', '[ -]')}\??$", path.read_text(encoding="utf-8")
            ), (page, anchor)


def test_the_api_reference_and_the_key_tables_are_current_and_whole():
    writer = runpy.run_path(str(ROOT / "docs" / "write_reference.py"))
    for path, text in writer["pages"]().items():
        assert text == PAGES[f"docs/{path.name}"], "run: python dev.py api"
    assert set(" ".join(writer["SECTIONS"].values()).split()) == set(hw.__all__) - {"__version__"}
