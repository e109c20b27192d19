"""The parts of the chosen edge's score, read from the page in Chromium, against `explain_score`."""

import pytest
import torch
from models import in_host, logits_of, padded, tiny, token_lists
from results.views.test_explorer import INPUTS, LONG, at, captured, click_cell, stored_layers

import headwalk as hw
from headwalk.results.views import explorer as explorer_page


def assert_parts_shown(page, explained):
    def near(value):
        # The page gives three digits, or two with an exponent.
        return pytest.approx(float(value), rel=5e-3 if abs(value) >= 1e-3 else 5e-2, abs=2e-6)

    assert float(page.inner_text("#lead")) == near(explained.sum())
    for side, other in (("query", "key_part"), ("key", "query_part")):
        sums = explained.sum(other).to_series().sort_values(ascending=False)
        names = page.locator(f"#{side}-parts > * > :first-child").all_inner_texts()
        shown = dict(
            zip(names, map(float, page.locator(f"#{side}-parts .number").all_inner_texts()), strict=True)
        )
        if len(sums) > 6:
            assert shown.pop("the rest") == near(sums.iloc[3:-3].sum())
        extremes = sums if len(sums) <= 6 else sums.iloc[[0, 1, 2, -3, -2, -1]]
        assert list(shown.values()) == list(map(near, extremes))
        assert shown == {name: near(sums[name]) for name in shown}


def reasons(explorer):
    return [layer.get("noParts") for layer in stored_layers(explorer)]


@pytest.mark.parametrize("family", ["gpt2", "neox", "mistral", "qwen3", "gemma2", "bloom"])
def test_an_edge_shows_the_parts_that_make_its_key_stand_out(visit, family):
    run = captured(tiny(family), padded(INPUTS, "left"))
    page = visit(run.explore(batch=1).to_html(), at())
    for layer, head, query, key in ((0, 1, 3, 2), (1, 0, 8, 7), (1, 3, 5, 5)):
        page.select_option("#layer", label=str(layer))
        page.select_option("#head", label=f"{layer}.{head}")
        click_cell(page, query, key)
        assert_parts_shown(page, run.explain_score(layer, head, 3 + query, 3 + key, batch=1, against="mean"))
    note = page.inner_text("#parts-note")
    assert "less its mean over the keys" in note and ("soft cap" in note) == (family == "gemma2")

    page.select_option("#head", label="all")
    head = int(page.inner_text("#writes-name")[-1])
    assert page.inner_text("#parts-name") == f"What sets its score in 1.{head}"
    page.focus("#temperature")
    page.keyboard.press("ArrowLeft")
    head = int(page.inner_text("#writes-name")[-1])
    assert_parts_shown(page, run.explain_score(1, head, 8, 8, batch=1, against="mean"))
    assert "What-ifs do not change them" in page.inner_text("#parts-note")
    for query, key, reason in ((2, 6, "masks this edge"), (0, 0, "only key")):
        click_cell(page, query, key)
        assert reason in page.inner_text("#parts-note") and not page.is_visible("#parts")


@pytest.mark.parametrize("host", ["transformers", "bridge"])
def test_a_long_input_holds_each_querys_strongest_keys_and_names_the_call_for_the_rest(visit, host):
    run = captured(in_host(tiny("llama"), host), padded(LONG, "left"))
    page = visit(run.explore(batch=1).to_html(), at(layer=1, head=2))
    ranked = run[1].scores()[1, 2, -1, 7:].argsort(descending=True).tolist()
    for key in (ranked[0], ranked[17]):
        click_cell(page, 32, key)
        assert_parts_shown(page, run.explain_score(1, 2, 39, 7 + key, batch=1, against="mean"))
    click_cell(page, 32, ranked[18])
    note = page.inner_text("#parts-note")
    assert "18 highest-scoring keys" in note and not page.is_visible("#parts")
    assert f'run.explain_score(1, 2, 39, {7 + ranked[18]}, batch=1, against="mean")' in note


def test_a_window_has_its_own_rows_mean(visit):
    run = captured(tiny("mistral"), padded(LONG))
    page = visit(run.explore().to_html(), at(layer=1, head=1, query=39, key=38))
    assert_parts_shown(page, run.explain_score(1, 1, 39, 38, against="mean"))
    click_cell(page, 39, 0)
    assert "masks this edge" in page.inner_text("#parts-note")


@torch.no_grad()
def test_only_the_rows_that_an_edit_changed_have_no_parts(visit):
    model = tiny("gpt2")
    with hw.intervene(model, hw.Temperature(2, layers=[1], heads=[0], queries=[5])), hw.capture(model) as run:
        logits_of(model, padded(INPUTS))
    page = visit(run.explore().to_html(), at(layer=1, head=0, query=5, key=2))
    assert "An edit or a hook" in page.inner_text("#parts-note") and not page.is_visible("#parts")
    click_cell(page, 6, 2)
    assert_parts_shown(page, run.explain_score(1, 0, 6, 2, against="mean"))


def test_the_reason_takes_the_parts_place_as_text(visit):
    model = tiny("gpt2")
    run = captured(model, padded(INPUTS))

    def refuse(*_):
        raise ValueError("</script><img src=x onerror=alert(1)>")

    model.transformer.h[0].register_forward_pre_hook(refuse)
    page = visit(run.explore().to_html(), at(layer=1, head=0, query=5, key=2))
    assert "</script><img src=x onerror=alert(1)>" in page.inner_text("#parts-note")
    assert not page.is_visible("#parts") and float(page.inner_text("#attention")) > 0


def test_missing_parts_are_explained(monkeypatch, tmp_path):
    model, batch = tiny("gpt2", n_layer=3), padded(INPUTS)
    run = captured(model, batch)
    assert reasons(run.explore()) == [None] * 3
    assert "as asked" in reasons(run.explore(parts=False))[0]
    assert "cannot be split" in reasons(captured(tiny("bert"), batch).explore())[1]
    first, last = reasons(run[[0, 2]].explore())
    assert first is None and "lacks layers [1]" in last
    run.save(path := tmp_path / "run.safetensors")
    assert "hw.load_capture(path, model)" in reasons(hw.load_capture(path).explore())[1]
    assert stored_layers(hw.load_capture(path, model).explore()) == stored_layers(run.explore())
    for limit in ("_MOST_WORK_UNASKED", "_MOST_HELD_UNASKED"):
        with monkeypatch.context() as patch:
            patch.setattr(f"headwalk.captures.edge_parts.{limit}", 1000)
            assert "parts=True" in reasons(run.explore())[1]
            assert reasons(run.explore(parts=True)) == [None] * 3
    monkeypatch.setattr(explorer_page, "MAX_BYTES", 100_000)
    assert "too large" in reasons(run.explore())[1]


def test_the_parts_grow_in_step_with_the_length_and_within_their_plan():
    model = tiny("llama", max_position_embeddings=512)
    sizes = []
    for length in (200, 400):
        run = captured(model, padded(token_lists(length)))
        with_parts, without = (
            len(run.explore(writes=False, parts=parts).to_html()) for parts in (True, False)
        )
        sizes.append(with_parts - without)
        assert sizes[-1] <= explorer_page.parts_size(2 * 4, length) * 4 / 3
    assert sizes[1] < 2.1 * sizes[0]
