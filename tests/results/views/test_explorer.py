"""The explorer, driven in Chromium, against dense float64 references."""

import json
import os
import re
import secrets
import subprocess
import sys
import time
from dataclasses import replace

import media
import nbformat
import numpy as np
import operator_reference
import pytest
import reference
import torch
from edit_cases import spec
from edit_reference import edited_run
from graph_models import Net, dense_run, random_graphs
from models import bridge, in_host, logits_of, packed, padded, tiny, token_lists
from playwright.sync_api import expect
from results.views.awkward import AWKWARD

import headwalk as hw
from headwalk.results.views import explorer as explorer_page

OPENED = "#view=head"
# Long enough that q and k take less room than the scores.
LONG = token_lists(40, 33)
INPUTS = token_lists(12, 9)
SHOWN = [*AWKWARD[:2], "a\\nb", *AWKWARD[3:8], '\\u202e"']


def explorer_of(model, *edits, **options):
    with hw.intervene(model, hw.Temperature(1), *edits), hw.capture(model) as run:
        model(**padded(INPUTS, "left"))
    return run.explore(batch=1, **options), run


def click_cell(page, query, key):
    canvas = page.locator("#map canvas")
    cell = canvas.bounding_box()["width"] / page.locator("#queries button").count()
    canvas.click(position={"x": (key + 0.5) * cell, "y": (query + 0.5) * cell})


def assert_shows(page, layer, query, key):
    click_cell(page, query, key)
    weights = layer.A[:, query, key]
    assert float(page.locator("#attention").inner_text()) == pytest.approx(weights.mean().item(), abs=6e-5)
    assert float(page.locator("#contribution").inner_text()) == pytest.approx(
        operator_reference.contributions(layer)[query, key].item(), abs=1e-4
    )
    shares = list(map(float, page.locator("#mixture .number").all_inner_texts()))
    assert shares == pytest.approx((weights / weights.sum()).tolist() if weights.any() else [], abs=6e-5)


@pytest.mark.parametrize("family", ["gpt2", "gpt_oss"])
@torch.no_grad()
def test_the_explorer_matches_the_dense_reference_as_its_controls_move(visit, family):
    model, dropped = tiny(family), spec("drop", keys=[5], heads=[1])
    page = visit(explorer_of(model, hw.AblateSink(5, heads=[1]))[0].to_html(), OPENED)
    captured = [layer.dense() for layer in edited_run(model, INPUTS[1], [dropped])[1]]
    assert_shows(page, captured[0], 7, 5)
    assert_shows(page, captured[0], 8, 0)
    page.select_option("#layer", label="1")
    assert_shows(page, captured[1], 6, 2)
    assert page.inner_text("#state").endswith("This is what the edited model computed.")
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
    page.select_option("#head", label="1.2")
    assert float(page.inner_text("#attention")) == pytest.approx(captured[1].A[2, 8, 5].item(), abs=6e-5)
    page.select_option("#head", label="all")
    page.select_option("#quantity", "contribution")
    assert float(page.inner_text("#top")) == pytest.approx(
        operator_reference.contributions(captured[1]).max().item(), rel=5e-3
    )


def test_the_causal_mask_is_a_what_if_in_both_directions(visit):
    for family, query, key in (("gpt2", 2, 6), ("bert", 6, 2)):
        explorer, run = explorer_of(tiny(family))
        page, scores = (
            visit(explorer.to_html(), OPENED),
            (run[0].q @ run[0].k.mT)[1, :, 3 + query, 3:] / 8**0.5,
        )
        page.click("#causal")
        click_cell(page, query, key)
        expected = (scores if family == "gpt2" else scores[:, : query + 1]).softmax(-1)[:, key].mean()
        assert float(page.inner_text("#attention")) == pytest.approx(expected.item(), abs=6e-5)
        assert "causal mask" in page.inner_text("#state")


def test_a_token_a_node_and_a_row_choose_each_other_and_text_stays_text(visit):
    explorer, _ = explorer_of(tiny("gpt2"), tokens=AWKWARD)
    page = visit(explorer.to_html(), OPENED)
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
    notebook.locator("#to-head").click()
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
    page = visit(run.explore().to_html(), OPENED)
    assert_shows(page, edited_run(model, INPUTS[1], [spec("drop", keys=[0], layers=[0])])[1][0].dense(), 5, 3)
    assert page.is_disabled("#causal")
    with hw.capture(net) as run:
        net(graph.x, graph.edge_index, graph.edge_attr)
    page = visit(run.explore().to_html(), OPENED)
    for key in range(9):
        assert_shows(page, dense_run(net, graph)[1][0].dense(), 4, key)


def captured(model, batch):
    with torch.no_grad(), hw.capture(model) as run:
        logits_of(model, batch)
    return run


def at(layer=0, head=-1, query=0, key=0, **more):
    return OPENED + "".join(
        f"&{n}={v}" for n, v in dict(layer=layer, head=head, query=query, key=key, **more).items()
    )


def stored_layers(explorer):
    return list(
        map(json.loads, re.findall(r'class="layer" type="application/json">([^<]*)', explorer.to_html()))
    )


def whole_pattern(page, layer):
    """Every head's attention as the page works it out, what-ifs included."""
    script = f"""() => {{
        choose({{ view: "head", layer: {layer} }});
        const patterns = chosenHeads().map((head) => currentLayer().matrix([head], "attention", whatIf()));
        return patterns.flatMap((pattern) => [...pattern].map((weight) => weight || 0));
    }}"""
    return np.array(page.evaluate(script))


def assert_pattern(page, layer, expected):
    np.testing.assert_allclose(whole_pattern(page, layer), expected.detach().flatten(), atol=2e-5)


def chosen(page):
    return int(page.inner_text("#query-place")), int(page.inner_text("#key-place"))


@pytest.mark.parametrize("family", ["gpt2", "gemma2", "gpt_oss", "bert"])
@torch.no_grad()
def test_long_inputs_are_worked_out_from_q_and_k_under_edits_and_what_ifs(visit, family):
    model = tiny(family)
    edits = [
        hw.AblateSink(5, heads=[1]),
        hw.AblateSink(3, mode="renormalize", heads=[2]),
        hw.Temperature(2, layers=0),
    ]
    specs = [
        spec("drop", keys=[5], heads=[1]),
        spec("renormalize", keys=[3], heads=[2]),
        spec("temperature", t=2, layers=[0]),
    ]
    with hw.intervene(model, *edits):
        explorer = captured(model, padded(LONG, "left")).explore(batch=1)
    assert all("q" in layer and "scores" not in layer for layer in stored_layers(explorer))
    page, layers = (
        visit(explorer.to_html()),
        [layer.dense() for layer in edited_run(model, LONG[1], specs)[1]],
    )
    for number, layer in enumerate(layers):
        assert_pattern(page, number, layer.A)
    assert_shows(page, layers[1], 30, 28)
    page.fill("#temperature", "-1")
    assert_pattern(
        page, 1, edited_run(model, LONG[1], [*specs, spec("temperature", t=0.5, layers=[1])])[1][1].dense().A
    )


@pytest.mark.parametrize("host", ["bridge", "nnsight", "packed", "saved", "biased"])
def test_other_hosts_and_layouts(visit, host, tmp_path):
    model = tiny("bloom" if host == "biased" else "llama")
    hosted = in_host(model, host) if host in ("bridge", "nnsight") else model
    run = captured(hosted, packed([LONG])[0] if host == "packed" else padded(LONG))
    if host == "saved":
        run.save(tmp_path / "run")
        run = hw.load_capture(tmp_path / "run")
    explorer = run.explore(batch=1)
    assert ("q" in stored_layers(explorer)[1]) == (host != "biased")
    page = visit(explorer.to_html())
    assert_pattern(page, 1, reference.dense_layers(model, LONG[1])[1].A)
    assert page.locator("#writes bdi").count() == (0 if host == "saved" else 5)
    assert ("hw.load_capture(path, model)" in page.inner_text("#writes-note")) == (host == "saved")


def test_a_hooked_pattern_is_stored_however_long(visit):
    model, hook = tiny("gpt2"), lambda pattern, hook: pattern.index_fill(-1, torch.tensor([0]), 0)
    with hw.capture(hosted := bridge(model)) as run:
        hosted.run_with_hooks(torch.tensor(LONG[1:]), fwd_hooks=[("blocks.0.attn.hook_pattern", hook)])
    expected = edited_run(model, LONG[1], [spec("drop", keys=[0], layers=[0])])[1][0].dense()
    assert_pattern(visit(run.explore().to_html()), 0, expected.A)


def test_half_precision_loses_nothing_more(visit):
    model, batch = tiny("llama"), padded(LONG[:1])
    with torch.autocast("cpu", torch.bfloat16):
        mixed = captured(model, batch)
        explorers = [mixed.explore()]
    half = captured(model.bfloat16(), batch)
    explorers.append(half.explore())
    assert stored_layers(explorers[1])[0]["q"]["kind"] == "bfloat16"
    for run, explorer in zip((mixed, half), explorers, strict=True):
        scores = run[1].q[0].double() @ run[1].k[0].double().repeat_interleave(2, 0).mT / 6**0.5
        page = visit(explorer.to_html())
        assert_pattern(page, 1, scores.masked_fill(torch.ones(40, 40).triu(1) > 0, -torch.inf).softmax(-1))
        assert page.locator("#writes bdi").count() == 5


def test_it_opens_on_an_overview_that_is_coloured_and_clicked(visit):
    model, ids = tiny("gpt2"), INPUTS[1] * 2
    page = visit(captured(model, padded([INPUTS[0], ids])).explore(batch=1).to_html())
    assert page.is_visible("#heads") and not page.is_visible("#map")
    assert page.inner_text("#state") == "This is what the model computed."
    A, token, place = (
        torch.stack([layer.A for layer in reference.dense_layers(model, ids)]),
        torch.tensor(ids),
        torch.arange(18),
    )
    same = token[:, None] == token
    masks = [place[:, None] - 1 == place, same.tril(-1), torch.nn.functional.pad(same, (1, -1)).tril()]
    roles = torch.stack([(A * mask).sum((2, 3)) / 18 for mask in masks])
    expected = {
        "sink score": A.mean(2).amax(-1),
        "entropy": -torch.xlogy(A, A).sum(-1).mean(-1),
        "head role": roles.amax(0),
    }
    cells, colours = page.locator("#heads .cell"), {}
    for label, values in expected.items():
        page.select_option("#colouring", label=label)
        names, shown = zip(*map(str.split, cells.all_inner_texts()), strict=True)
        assert list(names) == [f"{layer}.{head}" for layer in range(2) for head in range(4)]
        np.testing.assert_allclose(list(map(float, shown)), values.flatten(), atol=5.1e-3)
        colours[label] = cells.evaluate_all("(cells) => cells.map((cell) => cell.style.background)")
    assert len(set(map(tuple, colours.values()))) == 3
    swatches = page.locator("#roles i").evaluate_all("(keys) => keys.map((key) => key.style.background)")
    hues = ["#" + bytes(map(int, re.findall(r"\d+", swatch))).hex() for swatch in swatches]
    assert all(
        hues[role] in own for role, own in zip(roles.argmax(0).flatten(), colours["head role"], strict=True)
    )
    cells.nth(6).hover()
    assert page.inner_text("#preview-name") == "Head 1.2"
    cells.nth(6).click()
    assert page.inner_text("#to-head") == "Head 1.2" and not page.is_visible("#heads")
    assert float(page.inner_text("#attention")) == pytest.approx(A[1, 2, 17, 0].item(), abs=6e-5)
    assert "Contribution is the length of the vector" in page.inner_text("#definition")


@pytest.fixture(scope="module")
def at_length():
    model, (ids,) = tiny("llama", max_position_embeddings=512), token_lists(512)
    explorer = captured(model, padded([ids])).explore(tokens=[f"t{place}" for place in range(512)])
    return explorer, reference.dense_layers(model, ids)[1].A


def test_the_keyboard_and_the_pointer_reach_every_key_at_512_tokens(visit, at_length):
    explorer, A = at_length
    page = visit(explorer.to_html())
    for key in ("Down", "Right", "Right", "Right", "Left"):
        page.keyboard.press(f"Arrow{key}")
    page.keyboard.press("Enter")
    assert page.inner_text("#to-head") == "Head 1.1"
    for key in ("ArrowDown", "ArrowLeft", "ArrowUp", "Shift+ArrowUp", "Shift+ArrowRight", "ArrowRight"):
        page.keyboard.press(key)
    assert chosen(page) == (500, 11)
    assert float(page.inner_text("#attention")) == pytest.approx(A[1, 500, 11].item(), abs=6e-5)
    assert page.inner_text("#keys [aria-pressed=true]") == "t11"
    cell = page.locator("#map canvas").bounding_box()["width"] / 512
    page.hover("#map canvas", position={"x": 200.5 * cell, "y": 300.5 * cell})
    query, key, value = re.fullmatch(
        r"Query \d+ t(\d+) reads key \d+ t(\d+)\nattention (.*)", page.inner_text("#readout")
    ).groups()
    assert (int(query), int(key)) == pytest.approx((300, 200), abs=1)
    assert float(value) == pytest.approx(A[1, int(query), int(key)].item(), abs=6e-5)
    page.select_option("#form", "zoomed")
    assert page.locator("#keys button:not([hidden])").count() == 512
    expect(page.locator("#chosen-cell")).to_be_in_viewport()
    page.select_option("#form", "text")
    page.locator("#text button").nth(400).click()
    page.locator("#text button").nth(390).click(modifiers=["Shift"])
    assert chosen(page) == (400, 390)
    page.keyboard.press("Escape")
    assert page.evaluate("document.activeElement.ariaLabel") == "Head 1.1"


def test_controls_and_values_stay_in_view_in_a_narrow_frame(visit, at_length):
    page = visit(f'<meta charset="utf-8"><body style="margin: 0">{at_length[0]._repr_html_()}')
    page.set_viewport_size({"width": 700, "height": 700})
    frame = page.frames[1]
    frame.click("#to-head")
    for form in ("map", "zoomed", "text"):
        frame.select_option("#form", form)
        boxes = frame.evaluate("""() => {
            for (const part of document.querySelectorAll("*")) part.scrollTo(1e5, 1e5);
            const parts = document.querySelectorAll("#layer, #head, #quantity, #temperature, #causal, #edge, #detail");
            return [...parts].map((part) => part.getBoundingClientRect().toJSON());
        }""")
        assert len(boxes) == 7
        assert all(
            0 <= box["left"] < box["right"] <= 700 and 0 <= box["top"] < box["bottom"] <= 700 for box in boxes
        )
        assert boxes[-2]["width"] > 400 and boxes[-2]["height"] > 450


def test_back_keeps_the_controls_and_the_numbers_together(visit):
    model = tiny("gpt2")
    page, A = (
        visit(captured(model, padded(INPUTS[1:])).explore().to_html()),
        reference.dense_layers(model, INPUTS[1])[1].A,
    )
    page.click("#to-head")
    page.select_option("#layer", label="1")
    page.select_option("#head", label="1.2")
    click_cell(page, 6, 3)
    page.wait_for_url(re.compile("key=3"))
    visit("<p>Another page</p>").go_back()
    assert [page.inner_text(f"#{name} option:checked") for name in ("layer", "head")] == ["1", "1.2"]
    assert float(page.inner_text("#attention")) == pytest.approx(A[2, 6, 3].item(), abs=6e-5)
    page.go_back()
    expect(page.locator("#heads")).to_be_visible()
    page.goto(page.url.partition("#")[0] + at(layer=99, head="x", query=-4, form="other", temperature=50))
    expect(page.locator("#to-head")).to_have_text("Layer 1")
    assert chosen(page) == (0, 0) and page.inner_text("#temperature-value") == "8.00"


def test_the_edits_are_named_even_after_a_file(visit, tmp_path):
    model, edits = tiny("gpt2"), [hw.AblateSink(layers=0), hw.Temperature(2.0)]
    with hw.intervene(model, *edits):
        captured(model, padded(INPUTS)).select(layers=1, batch=1).to("cpu").save(tmp_path / "run")
    text = visit(hw.load_capture(tmp_path / "run").explore().to_html()).inner_text("#state")
    assert all(repr(edit) in text for edit in edits) and "what the model computed" not in text


def test_the_chosen_edge_is_drawn_at_its_own_weight_and_spaces_show(visit):
    model, labels = tiny("gpt2"), [" ", "  ", "", "\n ", "\xa0", "\u200b", " a", "b", "c"]
    page = visit(captured(model, padded(INPUTS[1:])).explore(tokens=labels).to_html(), at(head=1, query=8))
    assert page.locator("#keys button").all_text_contents() == [
        "␣",
        "␣␣",
        "∅",
        "\\n␣",
        "\\xa0",
        "\\u200b",
        *labels[6:],
    ]
    row = reference.dense_layers(model, INPUTS[1])[0].A[1, 8]
    for key in (int(row.argmin()), int(row.argmax())):
        click_cell(page, 8, key)
        widths = page.locator("#graph path.chosen").evaluate_all(
            "(arcs) => arcs.map((arc) => [parseFloat(getComputedStyle(arc).strokeWidth), +arc.dataset.key])"
        )
        assert [own for _, own in sorted(widths)] == row.argsort().tolist()
        assert page.get_attribute("#graph path.edge", "data-key") == str(key)


def brightness(page):
    colours = page.evaluate(
        "['backgroundColor', 'color'].map((part) => getComputedStyle(document.body)[part])"
    )
    return [np.mean(list(map(int, re.findall(r"\d+", colour)))) for colour in colours]


def is_dark(page):
    background, text = brightness(page)
    assert abs(background - text) > 150
    return background < text


def test_the_theme_follows_the_system_and_a_button(visit):
    page = visit(explorer_of(tiny("gpt2"))[0].to_html())
    assert not is_dark(page)
    page.emulate_media(color_scheme="dark")
    assert is_dark(page)
    page.click("#theme")
    assert not is_dark(page)


def direct_effects(model, ids, number):
    """Every edge's effect on every logit, `[head, query, key, token]`, with the norms held at their scale."""
    model, seen = reference.in_float64(model), {}
    final = model.transformer.ln_f if hasattr(model, "transformer") else model.model.norm
    final.register_forward_pre_hook(lambda _, args: seen.update(stream=args[0][0]))
    layer, is_gemma = (
        reference.dense_layers(model, ids, converted=True)[number],
        "Gemma" in type(model).__name__,
    )

    def held(norm, vectors, state):
        if isinstance(norm, torch.nn.LayerNorm):
            vectors, state = (part - part.mean(-1, keepdim=True) for part in (vectors, state))
        eps = norm.eps if hasattr(norm, "eps") else norm.variance_epsilon
        return vectors * (norm.weight + is_gemma) / (state.square().mean(-1) + eps).sqrt()[:, None, None]

    written = layer.A[..., None] * ((layer.x @ layer.V + layer.b_V[:, None]) @ layer.U)[:, None]
    sizes = written.norm(dim=-1)
    if is_gemma:
        written = held(model.model.layers[number].post_attention_layernorm, written, layer.output)
    return (held(final, written, seen["stream"]) @ model.lm_head.weight.T).detach(), sizes


# Nine tokens are unembedded one by one, and for 33 the output weights are. 333 logits are ranked by blocks.
@pytest.mark.parametrize(("family", "inputs"), [("gpt2", INPUTS), ("llama", LONG), ("gemma2", LONG)])
@pytest.mark.filterwarnings("error")
def test_an_edge_shows_the_tokens_that_it_writes(visit, family, inputs):
    model = tiny(family, vocab_size=333)
    page = visit(captured(model, padded(inputs, "left")).explore(batch=1).to_html(), at(layer=1))
    effects, sizes = direct_effects(model, inputs[1], 1)
    for head, query, key in ((0, 8, 0), (3, 5, 5), (2, 7, 2), (None, 6, 4)):
        page.select_option("#head", label="all" if head is None else f"1.{head}")
        click_cell(page, query, key)
        head = int(sizes[:, query, key].argmax()) if head is None else head
        values, ids = effects[head, query, key].topk(5)
        assert page.inner_text("#writes-name") == f"What it writes in 1.{head}"
        assert page.locator("#writes bdi").all_inner_texts() == list(map(str, ids.tolist()))
        for shown, value in zip(
            page.locator("#writes .number").all_inner_texts(), values.tolist(), strict=True
        ):
            assert float(shown) == pytest.approx(value, rel=5e-2 if "e" in shown else 5e-3)
    assert ("soft cap" in page.inner_text("#writes-note")) == (family == "gemma2")
    click_cell(page, 2, 6)
    assert "writes nothing" in page.inner_text("#writes-note") and not page.locator("#writes bdi").count()


def test_a_gate_for_each_head_scales_what_an_edge_writes(visit):
    run = captured(tiny("llama"), padded(INPUTS, "left"))
    ungated = run.unembed(run[1].write(3 + 7, 3 + 2, head=3, batch=1), position=7, batch=1, top=5)
    gate = torch.linspace(0.1, 0.9, 2 * 12 * 4).view(2, 12, 4, 1)
    run[1]._call = replace(run[1]._call, gate=gate)
    page = visit(run.explore(batch=1).to_html(), at(layer=1, head=3, query=7, key=2))
    assert page.locator("#writes bdi").all_inner_texts() == ungated["token"].tolist()
    shown = list(map(float, page.locator("#writes .number").all_inner_texts()))
    np.testing.assert_allclose(shown, ungated["logit"] * gate[1, 3 + 7, 3].item(), rtol=5e-3)


def test_missing_top_tokens_are_explained(monkeypatch):
    def reason(run, **options):
        return stored_layers(run.explore(**options))[1].get("noWrites")

    run = captured(model := tiny("gpt2"), batch := padded(INPUTS))
    assert "as asked" in reason(run, writes=False)
    assert "final norm" in reason(captured(tiny("bert"), batch))
    assert "gate" in reason(captured(tiny("qwen3_5"), batch))
    monkeypatch.setattr("headwalk.captures.top_tokens._MOST_WORK_UNASKED", 1000)
    assert "writes=True" in reason(run) and reason(run, writes=True) is None
    model.transformer.h[0].register_forward_pre_hook(
        lambda _, args: (args[0] + 0 * args[0][:, 10:11], *args[1:])
    )
    assert "few tokens, which failed" in reason(captured(model, batch), writes=True)


def test_edge_effects_are_drawn_and_open_their_edges(visit):
    model = tiny("gpt2")
    result = hw.edge_effects(model, INPUTS, metric=hw.logit_diff(7, 11), top=8, progress=False)
    edges = result.edges.query("input == 1")
    # The input is row 0 of this capture, and number 1 of the result.
    page = visit(captured(model, padded(INPUTS[1:])).explore(effects=result).to_html())
    arrows, in_order = page.locator("#circuit-edges g"), edges.sort_values(["layer", "head"], kind="stable")
    assert arrows.locator("title").all_text_contents() == [
        f"{e.layer}.{e.head}: query {e.query} {e.query_token} reads key {e.key} {e.key_token}"
        for e in in_order.itertuples()
    ]
    assert page.locator("#circuit-edges g.lowers").count() == (edges["exact"] < 0).sum()
    (edge,) = edges.head(1).itertuples()
    arrows.nth(in_order.index.get_loc(edge.Index)).click()
    assert page.inner_text("#to-head") == f"Head {edge.layer}.{edge.head}" and chosen(page) == (
        edge.query,
        edge.key,
    )
    shown = re.findall(r"[-+][\d.e-]+", page.inner_text("#edge-effects strong"))
    assert list(map(float, shown)) == pytest.approx([edge.exact], rel=5e-3)
    own = ((edges["layer"] == edge.layer) & (edges["head"] == edge.head)).sum()
    assert page.locator("#marks div").count() == page.locator("#graph path.effect").count() == own


def test_effects_of_other_inputs_or_models_are_refused():
    model, options = tiny("gpt2"), dict(metric=hw.logit_diff(7, 11), progress=False)
    result = hw.edge_effects(model, INPUTS, layers=1, **options)
    for ids, cause in (
        (token_lists(12, seed=1), "none has this one's tokens"),
        *(([[*INPUTS[0][:n], INPUTS[0][n] + 1, *INPUTS[0][n + 1 :]]], "other inputs") for n in (0, 5, 11)),
        (LONG, "9 to 12 tokens"),
    ):
        with pytest.raises(hw.InputError, match=cause):
            captured(model, padded(ids)).explore(effects=result)
    run = captured(model, padded(INPUTS))
    with pytest.raises(hw.InputError, match=r"edges in layers \[1\]"):
        run[:1].explore(effects=result)
    with pytest.raises(hw.InputError, match="another model"):
        captured(tiny("llama"), padded(INPUTS)).explore(effects=result)
    with pytest.raises(hw.InputError, match=r"any of \[0, 1\]"):
        run.select(batch=0).explore(effects=hw.edge_effects(model, INPUTS[:1] * 2, **options))
    with hw.intervene(model, hw.Temperature(2.0)):
        assert "other edits" in captured(model, padded(INPUTS)).explore(effects=result).to_html()


def test_an_image_shows_the_querys_attention_over_its_patches(visit, tmp_path):
    model, pixels = tiny("vit"), torch.stack(list(map(media.pixels, media.pictures(2))))
    captured(model, {"pixel_values": pixels}).select(batch=[1, 0]).save(tmp_path / "run")
    page = visit(hw.load_capture(tmp_path / "run", model).explore().to_html(), at(layer=1, head=2))
    A = reference.dense_layers(model, pixels[1])[1].A[2]
    grey = page.evaluate("""() => {
        const context = new OffscreenCanvas(12, 12).getContext("2d");
        context.drawImage(document.querySelector(".of-key img"), 0, 0);
        return [...context.getImageData(0, 0, 12, 12).data].filter((_, at) => at % 4 === 0);
    }""")
    assert np.corrcoef(grey, pixels[1].mean(0).flatten())[0, 1] > 0.999
    assert page.inner_text("#query-text") == "cls" and "no unembedding" in page.inner_text("#writes-note")
    assert "No parts. The stream of" in page.inner_text("#parts-note")
    side = page.locator(".of-query .picture").bounding_box()["width"]
    page.click(".of-query .picture", position={"x": side * 5 / 6, "y": side / 2})
    assert page.inner_text("#query-text") == "patch 1,2"
    name, value = page.inner_text(".of-key .added").split()
    assert name == "cls" and float(value) == pytest.approx(A[6, 0].item(), abs=6e-5)
    greens = page.locator(".of-key .picture div").evaluate_all(
        "(cells) => cells.map((cell) => +cell.style.background.split(',')[1])"
    )
    assert (np.diff(np.array(greens)[A[6, 1:].argsort()]) >= 0).all() and max(greens) > min(greens)
    for key in ("ArrowDown", "ArrowDown", "ArrowRight", "Shift+ArrowUp"):
        page.keyboard.press(key)
    assert chosen(page) == (3, 5)
    assert float(page.inner_text("#attention")) == pytest.approx(A[3, 5].item(), abs=6e-5)


def test_an_image_among_text_has_its_own_tokens(visit):
    model, processor = media.llava()
    texts = ["w7 <image> w8", "w7 w9 w9 <image> w8"]
    run = captured(
        model, dict(processor(text=texts, images=media.pictures(2), padding=True, return_tensors="pt"))
    )
    page = visit(run.explore(batch=1).to_html(), at(query=8))
    page.locator(".of-key .picture div").nth(3).click()
    assert chosen(page) == (8, 7) and page.inner_text("#key-text") == "patch 1,1"
    assert float(page.inner_text("#attention")) == pytest.approx(run[0].walk()[1, 8, 7].item(), abs=6e-5)


def test_it_refuses_beyond_its_limits_with_a_way_out(monkeypatch):
    model = tiny("llama", max_position_embeddings=2100, num_hidden_layers=3)
    run = captured(model, padded(token_lists(2049, 100)))
    with pytest.raises(hw.InputError, match="up to 2,048 tokens"):
        run.explore()
    with pytest.raises(hw.InputError, match="2 labels"):
        run.explore(tokens=["a", "b"])
    monkeypatch.setattr(explorer_page, "MAX_BYTES", 100_000)
    with pytest.raises(hw.InputError, match=r"run\[0:2\].explore\(\) fits"):
        run.explore(batch=1)
    assert sum(len(json.dumps(layer)) for layer in stored_layers(run[0:2].explore(batch=1))) < 100_000
    monkeypatch.setattr(explorer_page, "_LARGE_OUTPUT", 1000)
    assert "MB to the notebook" in run[0:2].explore(batch=1)._repr_html_()


@pytest.fixture
def jupyterlab(tmp_path):
    """A server on loopback, in its dark theme. Gives a function that waits for a notebook's address."""
    settings = tmp_path / "settings" / "@jupyterlab" / "apputils-extension"
    settings.mkdir(parents=True)
    (settings / "themes.jupyterlab-settings").write_text('{"theme": "JupyterLab Dark"}')
    (settings / "notification.jupyterlab-settings").write_text(
        '{"fetchNews": "false", "checkForUpdates": false}'
    )
    folders = dict.fromkeys(
        ["JUPYTER_CONFIG_DIR", "JUPYTER_DATA_DIR", "JUPYTER_RUNTIME_DIR", "IPYTHONDIR"], str(tmp_path)
    )
    folders |= {f"JUPYTERLAB_{name.upper()}_DIR": str(tmp_path / name) for name in ("settings", "workspaces")}
    options = [
        "--no-browser",
        "--allow-root",
        "--ip=127.0.0.1",
        "--port=0",
        "--LabApp.extension_manager=readonly",
    ]
    options += ["--LabApp.expose_app_in_browser=True", "--ServerApp.jpserver_extensions=jupyter_lsp=False"]
    server = subprocess.Popen(
        [sys.executable, "-m", "jupyterlab", *options],
        cwd=tmp_path,
        env=os.environ | folders | {"JUPYTER_TOKEN": (token := secrets.token_hex())},
    )

    def address():
        deadline = time.monotonic() + 120
        while not (
            found := [text for path in tmp_path.glob("jpserver-*.json") if (text := path.read_text())]
        ):
            assert server.poll() is None and time.monotonic() < deadline, "JupyterLab did not start"
            time.sleep(0.1)
        return f"{json.loads(found[0])['url']}lab/tree/explorer.ipynb?token={token}"

    yield address
    server.terminate()
    server.wait(60)


def test_inside_jupyterlab(browser, jupyterlab, at_length, tmp_path):
    explorer, A = at_length
    # The kernel shows what the explorer gave here, which spares it the import of torch.
    (tmp_path / "output.html").write_text(explorer._repr_html_(), encoding="utf-8")
    source = "import IPython, pathlib\nIPython.display.HTML(pathlib.Path('output.html').read_text('utf-8'))"
    kernel = {"kernelspec": {"name": "python3", "display_name": "Python 3"}}
    nbformat.write(
        nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(source)], metadata=kernel),
        tmp_path / "explorer.ipynb",
    )
    # Playwright's own colour scheme would overrule the one that the notebook gives its frame.
    with browser.new_page(viewport={"width": 1100, "height": 1000}, color_scheme="null") as page:
        page.set_default_timeout(120_000)
        page.goto(jupyterlab())
        page.wait_for_function(
            "window.jupyterapp?.shell.currentWidget?.sessionContext?.session?.kernel?.connectionStatus === 'connected'"
        )
        page.click(".jp-Cell .cm-content")
        page.keyboard.press("Control+Enter")
        frame, address = page.wait_for_selector("iframe.headwalk-explorer").content_frame(), page.url
        frame.get_by_label("Head 1.2").click()
        for key in ("ArrowUp", "ArrowRight", "ArrowRight"):
            page.keyboard.press(key)
        assert chosen(frame) == (510, 2) and page.url == address
        assert float(frame.inner_text("#attention")) == pytest.approx(A[2, 510, 2].item(), abs=6e-5)
        for part in ("#layer", "#attention", "#writes"):
            expect(frame.locator(part)).to_be_in_viewport(ratio=0.99)
        assert is_dark(frame)
