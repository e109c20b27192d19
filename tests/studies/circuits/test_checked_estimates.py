"""By default an estimate is checked before it is reported, and nothing is claimed for a placebo."""

import copy
import re
from functools import partial

import numpy as np
import pytest
import torch
from circuit_cases import INPUTS, METRIC, QUIET, SOURCES, dense_metric, dense_patches
from circuit_reference import SITES, assert_near
from edit_cases import spec
from edit_reference import edited_run
from models import padded, tiny, token_lists

import headwalk as hw

pytestmark = pytest.mark.filterwarnings("ignore:.*restored (has no interval|is not defined)")
MODEL = tiny("llama")
by_gradient = partial(hw.patch_heads, metric=METRIC, method="gradient", **QUIET)


def test_every_listed_edge_is_dropped_for_real_and_ranked_by_that():
    result = hw.edge_effects(MODEL, INPUTS, metric=METRIC, **QUIET)
    edges, expected = result.edges, []
    for edge in edges.itertuples():
        knockout = spec("drop", layers=[edge.layer], heads=[edge.head], queries=[edge.query], keys=[edge.key])
        after, before = (edited_run(MODEL, INPUTS[edge.input], edits)[0] for edits in ([knockout], []))
        expected.append((dense_metric(edge.input)(after) - dense_metric(edge.input)(before)).item())
    assert len(edges) == 40
    assert_near(edges["exact"], expected)
    for _, own in edges.groupby("input"):
        assert own["exact"].abs().is_monotonic_decreasing and not own["effect"].abs().is_monotonic_decreasing
    top = edges.loc[np.abs(expected).argmax()]
    assert f"is {top['exact']:.3f}, in input {top['input']}, where in head" in result.findings()[0]
    weights = [weight for *_, weight in result.to_networkx(input=1).edges(data="weight")]
    assert_near(sorted(weights), sorted(np.abs(expected[20:])))
    assert repr(result.knockouts(1)) == repr(result.knockouts(edges.iloc[[0, 20]]))


def test_the_ten_largest_patches_are_run_and_their_exact_values_used():
    result = by_gradient(MODEL, INPUTS, SOURCES, sites=SITES)
    estimates, exact = (dense_patches("llama", method) for method in ("gradient", "exact"))
    sizes = np.abs(estimates.mean(0))
    is_run = sizes >= np.sort(sizes.ravel())[-10]
    np.testing.assert_array_equal(result["exact"].notnull(), is_run)
    assert_near(result.per_input("effect"), estimates)
    best = np.where(is_run, exact.mean(0), estimates.mean(0))
    assert_near(result["restored"], best / (result["source"] - result["baseline"]).item())
    orders = [[divmod(n, 4) for n in np.argsort(-v, axis=None)] for v in (*best, *estimates.mean(0))]
    assert [result.top("effect", 8, site=site) for site in SITES] == orders[:5] != orders[5:]
    for index, line in enumerate(result.findings()[1:6]):
        for layer, head, label, value in re.findall(r"(\d)\.(\d) \((estimated at )?(-?[\d.]+)", line):
            place = index, int(layer), int(head)
            assert float(value) == pytest.approx(best[place], abs=1e-3) and bool(label) != is_run[place]


def changed_last(inputs):
    return [[*ids[:-1], 3 + (ids[-1] + 7) % 50] for ids in inputs]


@pytest.mark.parametrize("method", ["exact", "gradient"])
@pytest.mark.parametrize("source", [list, changed_last])
@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_a_source_that_cannot_matter_has_no_effect(family, source, method):
    """No earlier token of a causal model can see the last one."""
    inputs = token_lists(9, 7, 12, 8, 9, 10)
    metric = hw.logit_diff(7, 11, position=-2)
    result = hw.patch_heads(
        tiny(family), inputs, source(inputs), metric=metric, sites=SITES, method=method, **QUIET
    )
    assert [line.endswith("zero in every head, to within rounding.") for line in result.findings()[1:6]] == [
        True
    ] * 5
    assert not re.search("largest|clear of zero|wrong sign", " ".join(result.findings()))
    assert result["restored"].isnull().all()


def test_edges_that_cannot_matter_have_no_effect():
    metric = hw.logit_diff(7, 11, position=2)
    result = hw.edge_effects(MODEL, INPUTS, metric=metric, queries=slice(3, None), **QUIET)
    assert result.edges.empty and result.findings()[0] == "No edge has an estimated effect on the metric."


def divergence_from(inputs):
    with torch.no_grad():
        clean = torch.stack([MODEL(torch.tensor([ids])).logits[0, 4] for ids in inputs]).log_softmax(-1)

    def divergence(logits, batch):
        own = clean[batch["input_index"]]
        return (own.exp() * (own - logits[:, 4].log_softmax(-1))).sum(-1)

    return divergence


@pytest.mark.parametrize("scale", [1e-6, 1, 1e6])
def test_a_metric_at_its_minimum_is_refused_at_any_scale(scale):
    def scaled(metric):
        return lambda logits, batch: scale * metric(logits, batch)

    flat = scaled(divergence_from(INPUTS))
    for run in (partial(by_gradient, MODEL, INPUTS, SOURCES), partial(hw.edge_effects, MODEL, INPUTS, top=2)):
        with pytest.raises(hw.InputError, match="gradient vanishes"):
            run(metric=flat, progress=False)
    # The way out, and the same metric away from its minimum.
    assert (hw.patch_heads(MODEL, INPUTS, SOURCES, metric=flat, layers=0, **QUIET)["effect"] > 0).all()
    for metric in (divergence_from(SOURCES), lambda logits, batch: logits[:, 4].softmax(-1)[:, 7]):
        result = by_gradient(MODEL, INPUTS, SOURCES, metric=scaled(metric), verify=1)
        assert "is largest in" in result.findings()[1]


def test_a_metric_of_probabilities_is_given_only_probabilities():
    def loss(probabilities, batch):
        own = probabilities[:, 4]
        return torch.nn.functional.binary_cross_entropy(own, torch.ones_like(own), reduction="none")[:, 7]

    def forward(model, batch):
        return model(**batch).logits.softmax(-1)

    result = hw.edge_effects(MODEL, INPUTS, metric=loss, forward=forward, top=1, **QUIET)
    expected = [-edited_run(MODEL, ids, [])[0][4].log_softmax(-1)[7].item() for ids in INPUTS]
    assert_near(result.per_input("baseline"), expected)


def test_half_precision_says_how_large_its_rounding_is():
    result = hw.edge_effects(copy.deepcopy(MODEL).bfloat16(), INPUTS, metric=METRIC, top=3, **QUIET)
    assert 0.01 < result.protocol["rounding"] < 0.3 and "rounding alone" in " ".join(result.findings())
    assert "rounding" not in " ".join(
        hw.edge_effects(MODEL, INPUTS, metric=METRIC, top=3, **QUIET).findings()
    )


def test_inputs_with_nothing_chosen_are_left_out():
    alone = dict(metric=hw.logit_diff(7, 11), **QUIET)
    expected = by_gradient(MODEL, INPUTS[1:], SOURCES[1:], queries=-1, **alone)
    with pytest.warns(hw.HeadwalkWarning, match="no token in 1 inputs, which are left out"):
        found = by_gradient(MODEL, INPUTS, SOURCES, queries=hw.each([None, -1]), **alone)
    for key in ("baseline", "source", "effect", "exact", "restored"):
        assert_near(found[key], expected[key])
    spans = hw.edge_effects(MODEL, INPUTS, spans={"late": slice(6, None)}, top=1, **alone)
    expected = hw.edge_effects(MODEL, INPUTS[:1], spans={"late": slice(6, None)}, top=1, **alone)
    assert_near(spans["span_effect"], expected["span_effect"])
    assert (spans.count("span_effect") == 1).all()


def test_a_gap_that_may_be_zero_gives_restored_no_interval():
    with pytest.warns(hw.HeadwalkWarning, match="restored has no interval"):
        result = by_gradient(
            MODEL, [*INPUTS, SOURCES[0]], [*SOURCES, INPUTS[0]], metric=hw.logit_diff(7, 11), verify=1
        )
    assert result["restored"].notnull().all() and result.interval("restored").isnull().all()


def test_the_inputs_labels_ask_the_question_of_the_sources_too():
    inputs, sources = (
        {**padded(side), "label": torch.tensor([n, n])} for side, n in ((INPUTS, 7), (SOURCES, 9))
    )
    result = by_gradient(
        MODEL, inputs, sources, metric=lambda logits, batch: logits[[0, 1], 4, batch["label"]], verify=0
    )
    assert_near(result.per_input("source"), [edited_run(MODEL, ids, [])[0][4, 7].item() for ids in SOURCES])


def recommended(result):
    """The keyword arguments that the findings say to pass."""
    return [eval(f"dict({text})") for text in re.findall(r"pass (\w+=[\w']+)", " ".join(result.findings()))]


def test_the_calls_that_the_findings_recommend_run_and_do_what_they_say():
    patches = partial(by_gradient, MODEL, INPUTS, SOURCES, sites=("z", "v"))
    (advice,) = recommended(patches(verify=0))
    assert patches(**advice)["exact"].count() == 10 and not recommended(patches(**advice))
    # The second token's only other key is itself, so most of its edges lead to the first.
    edges = partial(hw.edge_effects, MODEL, INPUTS, metric=METRIC, queries=1, heads=[0], top=1, **QUIET)
    with hw.intervene(MODEL, hw.ScaleAttention(1e5, 0)):
        advice = recommended(edges(mode="renormalize", verify=0))
        assert advice == [{"mode": "drop"}, {"verify": None}]
        followed = edges(**advice[0], **advice[1])
    assert followed.edges["exact"].notna().all() and not recommended(followed)


@pytest.mark.parametrize("experiment", ["patch_heads", "edge_effects", "sink_ablation"])
def test_a_metric_that_is_no_metric_is_named_in_one_line(experiment):
    sources = [SOURCES] if experiment == "patch_heads" else []
    with pytest.raises(hw.InputError, match=r"metric.* not 'nonsense'\.$") as error:
        getattr(hw, experiment)(MODEL, INPUTS, *sources, metric="nonsense")
    assert len(str(error.value)) < 120
