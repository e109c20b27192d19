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
import torch
from folders import ROOT
from nbclient import NotebookClient

import headwalk as hw
from headwalk.cli import main

PAGES = {
    str(path.relative_to(ROOT)): path.read_text(encoding="utf-8")
    for path in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))
}


def blocks(page, language):
    return re.findall(rf"(?ms)^```{language}\n(.*?)^```", PAGES[page])


def within_rounding(decimal):
    """At most 0.011. That would let any small figure pass, so those get two in the last digit, or 5%."""
    last_digit = 10 ** -len(decimal.partition(".")[2])
    slack = max(2.01 * last_digit, 0.05 * abs(float(decimal)))
    return pytest.approx(float(decimal), abs=min(0.011, slack))


def is_quoted_from(quote, printed):
    """White space may differ, and decimals by what another processor's rounding could do."""
    pattern = "(-?[0-9.e-]+)".join(map(re.escape, DECIMAL.split(" ".join(quote.split()))))
    quoted = [within_rounding(decimal) for decimal in DECIMAL.findall(quote)]
    return any(
        [float(number) for number in found.groups()] == quoted
        for found in re.finditer(pattern, " ".join(printed.split()))
    )


def check_start(names):
    layer, x, report = names["run"][0], names["x"][0], names["report"]
    walk, patterns = layer.walk()[0], layer.pattern()[0]
    kinds = {"copy": names["copy"], "swap": names["swap"], "average": (names["copy"] + names["swap"]) / 2}

    def shown(value):
        numbers = [f"{round(number, 3):g}" for number in torch.as_tensor(value).flatten().tolist()]
        return numbers[0] if len(numbers) == 1 else f"({', '.join(numbers)})"

    expected, total, terms, deviations = [], 0, [], {}
    for i, j in torch.tril_indices(3, 3).T.tolist():
        transport = layer.transport(i, j).AB
        (kind,) = (name for name, matrix in kinds.items() if torch.allclose(matrix, transport))
        arrives, gram = x[j] @ transport, transport.T @ transport
        gap = (x[i] - arrives).square().sum()
        total += walk[i, j] * gap
        deviations[kind] = shown((gram / gram.diag().mean() - torch.eye(2)).norm() / 2)
        terms += [f"{shown(walk[i, j])} * {shown(arrives)}"] * (i == 2)
        for row in (
            map(shown, (*patterns[:, i, j], walk[i, j])),
            (shown(layer.mixing_weights(i, j)[0]), kind, shown(x[j]), shown(arrives)),
            map(shown, (x[i], arrives, gap, walk[i, j] * gap)),
        ):
            expected.append(f"| {i} ← {j} | {' | '.join(row)} |")

    traded = names["Layer"](names["head_1"], names["head_0"])
    with hw.capture(traded) as other:
        traded(x[None])
    assert torch.equal(other[0].walk()[0], walk) and deviations["copy"] == deviations["swap"]
    assert all(torch.allclose(x[j] @ other[0].transport(1, j).AB, x[1]) for j in (0, 1))
    writes = layer.head_outputs()[0, 2]
    expected += [
        f"x₀ = {shown(x[0])}, x₁ = {shown(x[1])}, x₂ = {shown(x[2])}",
        f"/ 3 = {shown(report['first_token_score'].values[0, 0])}.",
        f"2 * [{' + '.join(terms)}] = {shown(names['y'][0, 2])}",
        f"head 0 writes {shown(writes[0])} and head 1 writes {shown(writes[1])}",
        f"It is {deviations['copy']} for a copy or a swap, and {deviations['average']} for the average",
        f"deviation is {shown(report['isometry_deviation'].item())}.",
        f"{shown(total)} / {shown(2 * x.square().sum())} = {shown(report['connection_energy'].item())}.",
        f"energy falls to {shown(other[0].energy().sum())}.",
    ]
    prose = " ".join(PAGES["docs/start.md"].replace("\N{MULTIPLICATION SIGN}", "*").split())
    assert [claim for claim in expected if claim not in prose] == []


def check_training(names):
    slow, fast = names["slow"].series(), names["fast"].series().data.sel(step=40)
    assert slow["max_logit"].max() < 1 and abs(slow["entropy"] - 2.5).max() < 0.1
    assert fast["max_logit"].max() > 50 and fast["entropy"].mean() < 0.5


def check_graphs(names):
    enrichment, ablation = names["table"].set_index("type")["enrichment"], names["ablation"]
    assert enrichment.loc[[0, 1]].min() > 10 and enrichment.loc[[2, 3]].max() < 0.5
    assert ablation["clean"].item() > 0.95 and 0.3 < ablation["sink"].item() < 0.7
    assert all(ablation[control].item() > 0.85 for control in names["controls"])


def check_circuits(names):
    earlier = names["recall"].interval("effect").isel(condition=slice(6))
    assert (earlier.prod("bound") < 0).all()
    outside = [head for head in names["every_head"] if head not in names["circuit"]]
    edits = {"mean": hw.AblateHeads(outside, mode="mean", reference=names["reference"])}
    overall = hw.evaluate(names["model"], names["prompts"], edits, metric=names["lead"], progress=False)
    assert len(names["circuit"]) == 26 and overall.share()["high"].item() < 0.05
    paths = names["graph"].paths
    assert len(paths) == 32491 and paths.query("receiver == 'logits'")["sender"].iloc[0] == "9.9"
    assert (names["senders"][["7.9", "8.6", "8.10"]] < -0.1).all()


def check_sinks(names):
    assert len(names["sinks"].table) == 9


DECIMAL = re.compile(r"-?\d+\.\d+")
# What a page says in its prose, beyond the output that it quotes.
CLAIMS = {
    "docs/start.md": check_start,
    "docs/sinks.md": check_sinks,
    "docs/circuits.md": check_circuits,
    "docs/training.md": check_training,
    "docs/graphs.md": check_graphs,
}
# tests/studies/graphons/test_graphon_checks.py runs that page.
RUN_HERE = [page for page in PAGES if blocks(page, "python") and page != "docs/graphons.md"]


def slow_if_on_real_weights(page):
    if re.search("from_pretrained|boot_transformers|gpt2", "".join(blocks(page, "python"))):
        return pytest.param(page, marks=pytest.mark.slow)
    return page


@pytest.mark.parametrize("page", [slow_if_on_real_weights(page) for page in RUN_HERE])
def test_python_blocks_run_in_order_and_give_what_the_page_says(page, tmp_path, monkeypatch, capsys):
    matplotlib.use("Agg")
    monkeypatch.chdir(tmp_path)
    # A narrower terminal would split the quoted tables.
    monkeypatch.setenv("COLUMNS", "110")
    # In a file, since nnsight reads the source of a trace.
    (tmp_path / "page.py").write_text("\n".join(blocks(page, "python")), encoding="utf-8")
    names = runpy.run_path(str(tmp_path / "page.py"))
    assert names["hw"] is hw

    printed = capsys.readouterr().out
    for quote in (part for block in blocks(page, "text") for part in re.split(r"(?m)^\.\.\.$", block)):
        assert is_quoted_from(quote, printed), f"{page} quotes:\n{quote}\nbut prints:\n{printed}"
    if page in CLAIMS:
        CLAIMS[page](names)


def test_the_first_page_has_a_script_that_draws_its_picture():
    figure = runpy.run_path(str(ROOT / "docs" / "draw_start.py"))["draw"]()
    assert any("12 / 32 = 0.375" in ax.get_title() for ax in figure.axes)


@pytest.mark.slow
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
ratios = found.edges["exact"] / found.edges["effect"]
assert len(ratios) == 40 and (ratios > 0).all() and 1.8 < ratios.max() < 2.5
assert found.edges["key_token"].isin(right).mean() > 0.5
assert -0.4 < sink["sink_effect"].sel(mode="drop") / found["baseline"] < -0.25
assert sink["sink_effect"].sel(mode="renormalize") < -found["baseline"]

from pytest import approx

assert len(graph.paths) == 32491
largest = set(graph.paths.head(60)[["sender", "receiver"]].itertuples(index=False, name=None))
assert {("mlp 0", "5.5 q"), ("mlp 0", "3.0 q"), ("8.6", "9.9 q"), ("9.9", "logits")} <= largest
assert {("5.5", "7.9 v"), ("5.5", "8.6 v"), ("5.5", "8.10 v")} <= largest
assert (effects.sel(sender=["10.7", "11.10"], receiver="logits") > 0).all()
assert set(name_movers) == {"9.9", "9.6", "10.0"} and set(s_inhibition) == {"7.3", "7.9", "8.6", "8.10"}
assert (into_queries.loc[s_inhibition, "9.6 q"] > 0).all()
assert (into_queries.loc[s_inhibition, ["9.9 q", "10.0 q"]] < 0).all(axis=None)
assert [by_site["baseline"].item(), by_site["value"].sel(condition="q").item()] == approx([2.19, 0.88], abs=0.02)
assert abs(by_site["effect"].sel(condition=["k", "v"])).max() < 0.015
assert graph["faithfulness"].values == approx([0.58, 0.79, 1.03], abs=0.02)
assert graph["paths_kept"].values == approx([75, 271, 942], abs=3)
assert abs(graph["random_faithfulness"]).max() < 0.01

assert len(induction.paths) == 3580 and induction["paths_kept"][0].item() == approx(87, abs=3)
assert induction["faithfulness"].values == approx([0.54, 0.64], abs=0.02)
assert induction.paths.query("receiver == '2.1 v'")["sender"].iloc[0] == "mlp 0"
assert set(into_keys["sender"]) == {"2.1"} and (into_keys["sender_on_previous"] > 0.8).all()
readers = into_keys.set_index("receiver")["receiver_on_answer"]
assert readers.index[0] == "3.1 k"
assert readers.to_dict() == approx({"3.1 k": 0.71, "3.3 k": 0.15, "3.5 k": 0.81, "3.6 k": 0.93}, abs=0.02)
assert [parts.sum().item(), from_keys["2.1"]] == approx([16.3, 13.0], abs=0.1)
assert parts.to_series().idxmax() == ("mlp 0", "2.1") and len(into_key) == 28
assert on_answer == approx({"nothing": 0.93, "2.1": 0.05, "all but 2.1": 0.74}, abs=0.02)

assert by_features.sum().item() == approx(explained[0].sum().item(), abs=0.01)
assert list(map(meaning, by_features.to_series().idxmax())) == ["is ' Steve'", "follows ' Steve'"]
assert tally["is_induction"].sum() >= 27 and 0.1 < tally["error_share"].mean() < 0.25
"""
    assert sum("image/png" in data for data in run_notebook("circuits.ipynb", checks)) == 5


def test_the_tutorial_runs(run_notebook):
    shown = run_notebook("tutorial.ipynb")
    assert sum("image/png" in data for data in shown) >= 3
    assert any("<iframe" in data.get("text/html", "") for data in shown)


def without_code(text):
    return re.sub(r"(?ms)^```.*?^```", "", text)


def test_links_lead_somewhere():
    broken = []
    for page, text in PAGES.items():
        for target, anchor in re.findall(r"\]\(([^)#:]*)(?:#([^)]+))?\)", without_code(text)):
            path = (ROOT / page).parent / target if target else ROOT / page
            if not path.exists():
                broken.append((page, target))
            elif anchor:
                headings = re.findall(r"(?m)^#+ (.+)$", without_code(path.read_text(encoding="utf-8")))
                if anchor not in {
                    re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings
                }:
                    broken.append((page, target, anchor))
    assert not broken


def test_the_readme_lists_every_page():
    assert set(re.findall(r"(?m)^\| \[.+?\]\((docs/\w+\.md)\)", PAGES["README.md"])) == set(PAGES) - {
        "README.md"
    }


def test_the_api_reference_and_the_key_tables_are_current_and_whole():
    writer = runpy.run_path(str(ROOT / "docs" / "write_reference.py"))
    for path, text in writer["pages"]().items():
        assert text == PAGES[f"docs/{path.name}"], "run: python dev.py api"
    assert set(" ".join(writer["SECTIONS"].values()).split()) == set(hw.__all__) - {"__version__"}
