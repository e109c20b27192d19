"""Results' pages, driven in Chromium."""

import numpy as np
from models import tiny, token_lists
from results.views.awkward import AWKWARD

import headwalk as hw

INPUTS = token_lists(12, 9)


def test_the_report_sorts_its_heads_and_shows_pythons_numbers(visit):
    model = tiny("gpt2")
    model.name_or_path = AWKWARD[0]
    report = hw.profile(
        model, INPUTS, stats=[hw.Sinks(), hw.Energy(), hw.Bounds(prefix="<b>$_$")], progress=False
    )
    page = visit(report.to_html())
    headings = page.locator("#heads th").all_inner_texts()
    column, expected = headings.index("entropy"), report["entropy"].to_series().sort_values(ascending=False)
    for order in (expected, expected[::-1]):
        page.locator("#heads th").nth(column).click()
        rows = np.array(
            [row.split("\t") for row in page.locator("#heads tbody tr").all_inner_texts()], dtype=float
        )
        assert rows[:, :2].tolist() == list(map(list, order.index))
        np.testing.assert_allclose(rows[:, column], order, atol=5e-4)
    assert AWKWARD[0] in page.inner_text("#protocol") and "<b>$ $spread bound" in headings
    assert page.locator("#glossary dt").count() == len(report.keys()) == page.locator(".plots img").count()
    assert page.evaluate("[...document.images].every((image) => image.naturalWidth > 100)")


def test_the_page_leads_with_findings_groups_its_plots_and_folds_the_constant_ones(visit):
    model = tiny("gpt2")
    stats = [hw.Sinks(), hw.Walk(), hw.AttentionTo({AWKWARD[1]: 0})]
    report = hw.profile(model, INPUTS, stats=stats, progress=False)
    page = visit(report.to_html())
    assert page.locator(".findings li").all_inner_texts() == report.findings()
    assert AWKWARD[1] in page.inner_text(".findings")
    assert page.locator(".findings").bounding_box()["y"] < page.locator("table").first.bounding_box()["y"]
    questions = page.locator(".question")
    assert questions.locator("h2").all_inner_texts() == [
        "Where does attention gather?",
        "How does the walk change with depth?",
        "What does each head read?",
    ]
    assert questions.nth(1).locator("strong").all_inner_texts() == [
        "Norm of the walk.",
        "Drift from the layer before.",
    ]
    folded = page.locator("#constant figure", has_text="Attention row sum")
    assert "row_mass is 1 everywhere" in page.inner_text("#constant summary") and not folded.is_visible()
    page.click("#constant summary")
    assert folded.is_visible()
    with hw.intervene(model, hw.AblateSink(heads=[0])):
        page = visit(hw.profile(model, INPUTS, stats=[hw.Sinks()], progress=False).to_html())
    assert page.locator(".question figure", has_text="Attention row sum").is_visible()


def test_the_page_of_edges_shows_tokens_as_text_and_sorts_each_table_apart(visit):
    options = dict(metric=hw.logit_diff(7, 11), spans={AWKWARD[1]: 0}, progress=False)
    result = hw.edge_effects(tiny("gpt2"), INPUTS, top=len(AWKWARD), **options)
    result.data["edge_key_token"] = "edge", AWKWARD * 2
    page = visit(result.to_html())
    headings, heads = page.locator("#edges th").all_inner_texts(), page.inner_text("#heads")
    page.locator("#edges th").nth(headings.index("effect")).click()
    rows = [row.split("\t") for row in page.locator("#edges tbody tr").all_inner_texts()]
    expected = result.edges.sort_values("effect", ascending=False)
    assert [row[-1] for row in rows] == list(map(repr, expected["key_token"]))
    np.testing.assert_allclose([float(row[5]) for row in rows], expected["effect"], atol=5e-4)
    assert page.inner_text("#heads") == heads and AWKWARD[1] in heads
