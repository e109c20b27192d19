"""Positions, heads and layers mean what they seem to, or are refused, in every function that takes them."""

import numpy as np
import pandas as pd
import pytest
import torch
from edit_cases import INPUTS, assert_edits_match, spec
from edit_reference import edited_run
from models import padded, tiny, token_lists

import headwalk as hw

MODEL, QUIET = tiny("llama"), {"progress": False}
THREE, METRIC = token_lists(9, 7, 8), hw.logit_diff(5, 6)


def edited(*edits):
    with hw.intervene(MODEL, *edits):
        return MODEL(**padded(THREE)).logits


TAKE_POSITIONS = {
    "edit": lambda given: edited(hw.Knockout(None, given)),
    "target": lambda given: edited(hw.AblateSink(given)),
    "statistic": lambda given: hw.profile(MODEL, THREE, stats=hw.Walk(queries=given), batch_size=2, **QUIET),
    "stream": lambda given: hw.profile(
        MODEL, iter(THREE), stats=hw.AttentionTo({"a": given}), batch_size=1, **QUIET
    ),
    "experiment": lambda given: hw.edge_effects(MODEL, THREE, metric=METRIC, queries=given, top=1, **QUIET),
}


@pytest.mark.parametrize("run", TAKE_POSITIONS.values(), ids=TAKE_POSITIONS)
def test_positions_that_may_be_one_for_each_input_are_refused(run):
    own = torch.tensor([1, 4, 2])
    for given in (own, own.numpy(), list(own), pd.Series([1, 4, 2]), [3, 3, 5], torch.tensor([1, 40, 2])):
        with pytest.raises(hw.InputError, match=r"hw\.each"):
            run(given)


def test_both_meanings_can_be_said():
    def attention(span, inputs=THREE):
        report = hw.profile(MODEL, inputs, stats=hw.AttentionTo({"a": span}), per_input=True, **QUIET)
        return report.per_input("attention_to").values

    own = torch.tensor([1, 4, 2])
    alone = [attention(int(place), [ids]) for place, ids in zip(own, THREE, strict=True)]
    np.testing.assert_allclose(attention(hw.each(own)), np.concatenate(alone), rtol=1e-4)
    np.testing.assert_allclose(attention(own.tolist()), sum(attention(place) for place in own), rtol=1e-4)
    np.testing.assert_allclose(attention(hw.each([own, own, [1, 4, 4, 2]])), attention([1, 2, 4]))
    np.testing.assert_allclose(attention(torch.arange(2)), attention([0, 1]))
    np.testing.assert_allclose(attention([1, 1, 2], THREE[:1]), attention([1, 2], THREE[:1]))
    np.testing.assert_allclose(attention([2, 2, 2]), attention(2))
    with pytest.raises(hw.InputError, match=r"hw\.each"):
        attention([3, 3, 5, 4, 3, 5])


@pytest.mark.parametrize(
    "heads", [{0: [2, 3], 1: 0}, {0: torch.tensor([2, 3]), -1: [0]}, ["0.2", "L0H3", (1, 0)]]
)
def test_a_dict_or_names_choose_those_pairs(heads):
    specs = [spec("drop", keys=[0], layers=[0], heads=[2, 3]), spec("drop", keys=[0], layers=[1], heads=[0])]
    assert_edits_match(MODEL, MODEL, [hw.AblateSink(heads=heads)], specs)


def test_experiments_take_the_same_forms():
    for heads in ({1: [2]}, "1.2"):
        effect = hw.patch_heads(
            MODEL, THREE, token_lists(9, 7, 8, seed=1), metric=METRIC, heads=heads, **QUIET
        )
        assert effect["effect"].to_series().dropna().index.tolist() == [("z", 1, 2)]
    with pytest.raises(hw.InputError, match="nothing to measure"):
        hw.edge_effects(MODEL, THREE, metric=METRIC, heads=[], **QUIET)
    assert hw.AblateHeads("1.10") == hw.AblateHeads([(1, 10)])


@pytest.mark.parametrize("heads", [["5"], {"movers": [(1, 2)]}, {1: None}, [1, (0, 1)], [True]])
def test_other_forms_of_heads_are_refused(heads):
    with pytest.raises(hw.InputError, match="heads takes"):
        hw.AblateHeads(heads)


def test_no_head_leaves_the_model_as_it_is():
    clean = MODEL(**padded(THREE)).logits
    for edit in (
        hw.AblateHeads([]),
        hw.AblateHeads({}, mode="mean", reference=THREE),
        hw.Temperature(2, heads=()),
    ):
        assert torch.equal(edited(edit), clean)
        assert torch.equal(edited(edit, hw.AblateSink()), edited(hw.AblateSink()))
        with hw.attach(MODEL, edit):
            assert torch.equal(MODEL(**padded(THREE)).logits, clean)
    assert hw.compare(MODEL, hw.AblateHeads([]), THREE, **QUIET)["walk_distance"].max() < 1e-6


@pytest.mark.parametrize("window", [range(-1, 2), range(-1, 1), [-1, 0], np.arange(-2, 2), range(1, -2, -1)])
def test_a_window_that_slid_past_the_start_is_refused(window):
    for run in (
        lambda: hw.AblateSink(layers=window),
        lambda: hw.Knockout(None, window),
        lambda: hw.watch(MODEL, layers=window),
        lambda: hw.capture(MODEL, layers=window),
        lambda: hw.sink_ablation(MODEL, THREE, layers=window, **QUIET),
    ):
        with pytest.raises(hw.InputError, match=r"max\(0, start\)"):
            run()


def test_so_is_such_a_slice_of_positions():
    with pytest.raises(hw.InputError, match=r"max\(0, start\)"):
        hw.each([slice(place - 2, place + 3) for place in (4, 1)])
    with pytest.raises(hw.InputError, match="whole numbers"):
        hw.Knockout(None, slice(9 / 2, None))
    assert hw.Knockout(None, slice(torch.tensor(4), None)) == hw.Knockout(None, slice(4, None))


def test_both_ends_can_still_be_named():
    assert torch.equal(edited(hw.AblateSink(layers=[0, -1])), edited(hw.AblateSink(layers=range(-2, 0))))
    assert torch.equal(
        edited(hw.Knockout(None, [0, 1, -2, -1])),
        edited(hw.Knockout(None, hw.each([[0, 1]] * 3) | slice(-2, None))),
    )


@pytest.mark.parametrize(
    "options, averaged, rows",
    [
        (dict(queries=-1), [[-1], [-1]], [-1]),
        (dict(queries=slice(2, None)), [slice(2, None)] * 2, slice(2, None)),
        (dict(queries=hw.each([3, 3])), [[3], [3]], [3]),
        (dict(queries=-1, reference_queries=slice(None)), [slice(None)] * 2, [-1]),
        (dict(reference_queries=hw.each([1, 9])), [[1], [9]], slice(None)),
    ],
)
def test_mean_ablation_averages_the_rows_that_it_replaces(options, averaged, rows):
    reference = token_lists(4, 11, seed=3)
    with torch.no_grad():
        z = [edited_run(MODEL, ids, [])[1][1].z[:, own] for ids, own in zip(reference, averaged, strict=True)]
    edit = hw.AblateHeads([(1, 2)], mode="mean", reference=reference, **options)
    specs = [spec("heads", layers=[1], heads=[2], queries=rows, mean=torch.cat(z, 1).mean(1))]
    assert_edits_match(MODEL, MODEL, [edit], specs)


def test_mean_ablation_towards_the_input_itself_changes_nothing_and_is_refused():
    ids = torch.tensor(INPUTS[:1])
    edit = hw.AblateHeads(None, mode="mean", reference=ids, queries=-1)
    with pytest.raises(hw.InputError, match="only the very row"), hw.intervene(MODEL, edit):
        logits = MODEL(ids).logits
    torch.testing.assert_close(logits, MODEL(ids).logits, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("queries", ["generated", hw.each([1, 2, 3]), 8, hw.matching(2)])
def test_rows_that_the_reference_lacks_are_refused(queries):
    with pytest.raises(hw.InputError, match="reference_queries="):
        hw.intervene(MODEL, hw.AblateHeads([1], mode="mean", reference=INPUTS, queries=queries))


@pytest.mark.parametrize(
    "run, message",
    [
        (lambda: hw.Sinks(prefix=2), "In Sinks, prefix takes a string, not 2."),
        (lambda: hw.watch(MODEL, per_input="yes"), "In watch, per_input takes True or False, not 'yes'."),
        (
            lambda: hw.profile(MODEL, THREE, layers=1.5),
            "In profile, layers takes a whole number, a list of whole numbers or None, not 1.5.",
        ),
        (
            lambda: hw.AttentionTo([0]),
            "In AttentionTo, spans takes a dict from names to positions or selectors, not [0].",
        ),
        (
            lambda: hw.profile(MODEL, THREE, batch_size=MODEL),
            "In profile, batch_size takes a whole number or None, not a LlamaForCausalLM.",
        ),
    ],
)
def test_a_wrong_type_is_one_plain_line(run, message):
    with pytest.raises(hw.InputError) as caught:
        run()
    assert str(caught.value) == message


def test_numpys_numbers_pass_as_pythons():
    report = hw.profile(MODEL, THREE, stats=hw.Walk(), max_length=np.int64(4), per_input=np.True_, **QUIET)
    assert report.protocol["lengths"]["max"] == 4 and len(report.per_input("walk_norm")) == 3
