"""The explorer, driven in Chromium."""

import operator_reference
import pytest
import torch
from edit_cases import spec
from edit_reference import edited_run
from graph_models import Net, dense_run, random_graphs
from models import bridge, padded, tiny, token_lists

import headwalk as hw

INPUTS = token_lists(12, 9)
AWKWARD = [
    "</script><script>alert(1)</script>",
    "<img src=x onerror=alert(1)>",
    "a\nb",
    "🦉",
    "שלום",
    "&amp;",
    "<!--",
    " {{ x }}",
    '\u202e"',
]
SHOWN = [*AWKWARD[:2], "a\\nb", *AWKWARD[3:8], '\\u202e"']


def explorer_of(model, *edits, **options):
    with hw.intervene(model, hw.Temperature(1), *edits), hw.capture(model) as run:
        model(**padded(INPUTS, "left"))
    return run.explore(batch=1, **options), run


def click_cell(page, query, key):
    canvas = page.locator("canvas")
    cell = canvas.bounding_box()["width"] / page.locator("#queries button").count()
    canvas.click(position={"x": (key + 0.5) * cell, "y": (query + 0.5) * cell})


def assert_shows(page, layer, query, key):
    click_cell(page, query, key)
    weights = layer.A[:, query, key]
    assert float(page.locator("#attention").inner_text()) == pytest.approx(weights.mean().item(), abs=6e-5)
    assert float(page.locator("#contribution").inner_text()) == pytest.approx(
        operator_reference.contributions(layer)[query, key].item(), abs=1e-4
    )
    shares = list(map(float, page.locator("#mixture .share").all_inner_texts()))
    assert shares == pytest.approx((weights / weights.sum()).tolist() if weights.any() else [], abs=6e-5)


@pytest.mark.parametrize("family", ["gpt2", "gpt_oss"])
@torch.no_grad()
def test_the_explorer_matches_the_dense_reference_as_its_controls_move(visit, family):
    model, dropped = tiny(family), spec("drop", keys=[5], heads=[1])
    page = visit(explorer_of(model, hw.AblateSink(5, heads=[1]))[0].to_html())
    captured = [layer.dense() for layer in edited_run(model, INPUTS[1], [dropped])[1]]
    assert_shows(page, captured[0], 7, 5)
    assert_shows(page, captured[0], 8, 0)
    page.select_option("#layer", "1")
    assert_shows(page, captured[1], 6, 2)
    assert page.inner_text("#state") == "This is what the model computed."
    page.focus("#temperature")
    for _ in range(4):
        page.keyboard.press("ArrowLeft")
    assert "What-if: temperature 0.50" in page.inner_text("#state")
    assert_shows(
        page,
        edited_run(model, INPUTS[1], [dropped, spec("temperature", t=0.5, layers=[1])])[1][1].dense(),
        8,
        5,
    )
    page.click("#reset")
    page.select_option("#head", "2")
    assert float(page.inner_text("#attention")) == pytest.approx(captured[1].A[2, 8, 5].item(), abs=6e-5)
    page.select_option("#head", "all")
    page.select_option("#quantity", "contribution")
    assert float(page.inner_text("#top")) == pytest.approx(
        operator_reference.contributions(captured[1]).max().item(), rel=5e-3
    )


def test_the_causal_mask_is_a_what_if_in_both_directions(visit):
    for family, query, key in (("gpt2", 2, 6), ("bert", 6, 2)):
        explorer, run = explorer_of(tiny(family))
        page, scores = visit(explorer.to_html()), (run[0].q @ run[0].k.mT)[1, :, 3 + query, 3:] / 8**0.5
        page.click("#causal")
        click_cell(page, query, key)
        expected = (scores if family == "gpt2" else scores[:, : query + 1]).softmax(-1)[:, key].mean()
        assert float(page.inner_text("#attention")) == pytest.approx(expected.item(), abs=6e-5)
        assert "causal mask" in page.inner_text("#state")


def test_a_token_a_node_and_a_row_choose_each_other_and_text_stays_text(visit):
    explorer, _ = explorer_of(tiny("gpt2"), tokens=AWKWARD)
    page = visit(explorer.to_html())
    assert (
        page.locator("#queries button").all_text_contents()
        == page.locator("#keys button").all_text_contents()
        == SHOWN
    )
    for query, choose in (
        (3, page.locator("#queries button").nth(3).click),
        (4, page.locator("#graph circle").nth(4).click),
        (1, lambda: click_cell(page, 1, 0)),
    ):
        choose()
        button = page.locator("#queries [aria-pressed=true]")
        assert button.text_content() == page.text_content("#query-text") == SHOWN[query]
        assert page.locator("#chosen-row").bounding_box()["y"] == pytest.approx(
            button.bounding_box()["y"], abs=1
        )
        assert (
            page.locator("#graph path.chosen").count()
            == page.locator(f"#graph path[data-query='{query}']").count()
            == query + 1
        )
    notebook = visit(f'<meta charset="utf-8">{explorer._repr_html_()}').frame_locator("iframe")
    notebook.locator("#queries button").nth(0).click()
    assert notebook.locator("#query-text").text_content() == SHOWN[0]


def test_hooked_and_sparse_layers(visit):
    model, graph, net = tiny("gpt2"), random_graphs(9)[0], Net("gatv2")
    hosted = bridge(model)
    with hw.capture(hosted) as run:
        hosted.run_with_hooks(
            torch.tensor(INPUTS[1:]),
            fwd_hooks=[
                ("blocks.0.attn.hook_pattern", lambda p, hook: p.index_fill(-1, torch.tensor([0]), 0))
            ],
        )
    page = visit(run.explore().to_html())
    assert_shows(page, edited_run(model, INPUTS[1], [spec("drop", keys=[0], layers=[0])])[1][0].dense(), 5, 3)
    assert page.is_disabled("#causal")
    with hw.capture(net) as run:
        net(graph.x, graph.edge_index, graph.edge_attr)
    page = visit(run.explore().to_html())
    for key in range(9):
        assert_shows(page, dense_run(net, graph)[1][0].dense(), 4, key)


def test_the_explorer_refuses_beyond_its_limit():
    model = tiny("llama", max_position_embeddings=200)
    with hw.capture(model) as run:
        model(torch.tensor(token_lists(129)))
    with pytest.raises(hw.InputError, match="up to 128 tokens"):
        run.explore()
    with pytest.raises(hw.InputError, match="2 labels"):
        run.explore(tokens=["a", "b"])
