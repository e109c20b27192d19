"""Each finding, on constructed results where it must appear and where it must not."""

import re

import numpy as np
import pytest
import torch
import xarray as xr
from folders import FIXTURES
from graph_models import Net, random_graphs
from hypothesis import given, settings
from hypothesis import strategies as st
from models import tiny, token_lists

import headwalk as hw
from headwalk.results.arrays import summarised
from headwalk.results.series import Series
from headwalk.studies.circuits.edge_effects_result import EdgeEffects
from headwalk.studies.circuits.patching_result import Patching
from headwalk.studies.comparisons.results import Comparison, LengthSweep
from headwalk.studies.graphons.result import Graphon
from headwalk.studies.sinks.ablation_result import Ablation, bootstrapped
from headwalk.studies.sinks.norm_sweep_result import NormSweep

SAVED = sorted(FIXTURES.glob("*-v?.json"))
HEADS = {"layer": [0, 1, 2, 5], "head": [0, 1, 2]}
LAYERS = {"layer": HEADS["layer"]}
MODES = {"mode": ["drop", "renormalize"]}
# Student's t for 16 inputs: at 95%, and with that chance shared among 12 comparisons.
T, T_AMONG_12 = 2.1314, 3.3752
QUIET = {"progress": False}
ABLATED = {
    "metric": "loss",
    "target": "'sink'",
    "target_rule": "sink",
    "layers": [0, 1, 2],
    "only": None,
    "unit": "token",
    "controls": ["random"],
    "control_rule": "uniform",
}


def noisy(means, labels, stderr=0.001, inputs=16):
    """Per-input values with exactly these means and standard errors."""
    signs = np.resize([1.0, -1.0], inputs) * (inputs - 1) ** 0.5
    shape = [len(part) for part in labels.values()]
    values = np.broadcast_to(means, shape) + np.multiply.outer(signs, np.broadcast_to(stderr, shape))
    return xr.DataArray(values, {"input": range(inputs), **labels}, ["input", *labels])


def built(kind, arrays, plain=None, **protocol):
    inputs = next(iter(arrays.values())).sizes["input"]
    usual = {"inputs": inputs, "notes": [], "skipped": {}, "edits": [], "thresholds": {"sink_rate": 0.3}}
    return kind(summarised(arrays).assign(plain or {}).assign_attrs(usual | protocol))


def text(result):
    return "\n".join(result.findings())


def heads_with(usual, **special):
    """`h5_1=0.9` sets head 5.1."""
    values = np.full((4, 3), float(usual))
    for name, value in special.items():
        layer, head = map(int, name[1:].split("_"))
        values[HEADS["layer"].index(layer), head] = value
    return values


def sinks(first, top=None, stderr=0.001, inputs=16, **protocol):
    scores = {"first_token_score": first, "sink_score": first if top is None else top}
    arrays = {key: noisy(part, HEADS, stderr, inputs) for key, part in scores.items() if part is not None}
    return text(built(hw.Report, arrays, **protocol))


def test_sinks_are_counted_placed_and_ranked_by_the_models_own_numbers():
    found = sinks(heads_with(0.1, h5_1=0.9, h1_0=0.5, h2_2=0.7, h0_0=0.4), stderr=0.01)
    assert "The first token is a sink in 4 of 12 heads, in layers 0 to 2 and 5" in found
    assert "heads 5.1 (0.900 [0.877, 0.919]), 2.2 (0.700) and 1.0 (0.500)." in found
    assert "hw.sink_ablation(model, inputs, target='first')" in found
    assert "most-attended" not in found and "short" not in found and "edits" not in found


@pytest.mark.parametrize(("reach", "is_sink"), [(0.99, True), (1.01, False)])
def test_a_sink_needs_its_whole_interval_above_the_threshold(reach, is_sink):
    # Wilson's interval ends where the gap is T times the standard error that a share of 0.3 would have.
    found = sinks(heads_with(0.1, h5_1=0.4), stderr=reach * 0.1 / T * (0.4 * 0.6 / (0.3 * 0.7)) ** 0.5)
    assert ("is a sink in 1 of 12 heads, in layer 5" in found) == is_sink == ("sink_ablation" in found)
    assert ("No head clearly has a sink" in found) != is_sink


@pytest.mark.parametrize(("inputs", "clear"), [(1, None), (2, "none"), (3, "1"), (10, "2"), (200, None)])
def test_the_count_of_sinks_does_not_depend_on_how_often_a_prompt_was_repeated(inputs, clear):
    scores = heads_with(0.1, h5_1=0.84, h2_2=0.7, h0_0=0.4)
    first = sinks(scores, stderr=0, inputs=inputs).splitlines()[0]
    assert "a sink in 3 of 12 heads, in layers 0, 2 and 5" in first
    elsewhere = sinks(heads_with(0.1), scores, stderr=0, inputs=inputs).splitlines()[0]
    assert elsewhere.startswith("In 3 heads, in layers 0, 2 and 5")
    for line in (first, elsewhere):
        assert ("is a sink" in line) == (clear is None) != ("gave the same scores" in line)
        assert clear is None or f"From {inputs} inputs, that is clear in {clear} of those heads." in line
    assert "same scores" not in sinks(scores, stderr=0.1)


def test_a_layer_is_not_passed_over_because_its_alignment_lacks_evidence():
    def alignment(stderr):
        arrays = {
            "transport_gain": noisy(1, LAYERS),
            "transport_alignment": noisy([0.5, 0.6, 0.01, 0], LAYERS, stderr),
        }
        return text(built(hw.Report, arrays, widths=dict.fromkeys("0125", 400)))

    found = alignment([0.001, 0.5, 0.001, 0.5])
    assert "In layer 0 the messages point partly along" in found
    assert "In layer 1 that cosine is 0.600, which would count as aligned, but" in found
    found = alignment(0.001)
    assert "In layers 0 and 1 the messages point partly along" in found and "would count" not in found


def test_a_sink_that_is_clear_only_later_in_training_is_not_said_to_begin_there():
    def training(stderr):
        scores = np.stack([heads_with(0.1, h1_2=score) for score in (0.1, 0.35, 0.9)])
        arrays = {"first_token_score": noisy(scores, {"step": [0, 10, 20]} | HEADS, stderr)}
        return text(built(Series, arrays))

    assert re.search(r"clearly a sink earliest at step 20, .* as early as step 10\.", training(0.04))
    assert "earliest at step 10" in training(0.001) and "as early as" not in training(0.001)


def test_no_sink_and_the_threshold_that_was_asked_for():
    scores = heads_with(0.1, h2_0=0.25)
    assert re.match(r"No head has a sink on average\. .* 0\.250 .* in head 2\.0", sinks(scores))
    assert "is a sink in 1 of 12 heads" in sinks(scores, thresholds={"sink_rate": [0.05, 0.2, 0.5]})


def test_a_sink_elsewhere_is_not_called_the_first_token():
    first, top = heads_with(0.1), heads_with(0.1, h2_1=0.8)
    found = sinks(first, top)
    assert (
        "In 1 head, in layer 2, each input's most-attended token is a sink" in found
        and "clearly no sink" in found
    )
    assert (
        "The first token is a" not in found
        and "hw.sink_tokens" in found
        and "(model, inputs)\nBrackets" in found
    )
    assert "most-attended node" in sinks(None, top)
    # A first token that is near the threshold may be that very token, but the head is not passed over.
    mixed = sinks(heads_with(0.1, h2_1=0.3, h5_0=0.9), heads_with(0.1, h2_1=0.8, h5_0=0.9))
    assert "is a sink in 1 of 12 heads, in layer 5" in mixed and "In 1 other head, in layer 2" in mixed
    assert "clearly" not in mixed


def test_what_the_sink_supplies_is_given_only_where_there_is_one():
    def with_contribution(scores):
        arrays = dict.fromkeys(("first_token_score", "sink_score"), noisy(scores, HEADS))
        return text(
            built(hw.Report, arrays | {"first_token_contribution": noisy([0.1, 0.2, 0.05, 0.4], LAYERS)})
        )

    assert "In layer 2 it gets 0.300 of the attention, and supplies 0.050" in with_contribution(
        heads_with(0.1, h2_0=0.7)
    )
    assert "supplies" not in with_contribution(heads_with(0.1))


def test_findings_carry_the_conditions_that_change_their_meaning():
    scores, limited = heads_with(0.5), hw.Sinks(threshold=0.3, queries=-1)
    options = [limited._as_data(), hw.Walk()._as_data()]
    found = sinks(scores, edits=["Temperature(2.0)"], interrupted=True, statistic_options=options)
    assert (
        "under edits: Temperature(2.0)." in found
        and "Interrupted" in found
        and "Sinks covers only the rows" in found
    )
    assert "95% intervals" in found and "only one input" not in found
    alone = sinks(scores, inputs=1)
    assert (
        "only one input" in alone and "[" not in alone and "95%" not in alone and "Interrupted" not in alone
    )


def transports(values, stderr=0.001, inputs=16, labels=LAYERS, **others):
    return text(built(hw.Report, {"isometry_deviation": noisy(values, labels, stderr, inputs), **others}))


def test_a_transport_stands_out_against_the_median_layer():
    found = transports([0.10, 0.11, 0.12, 0.30])
    assert "Layer 5's transport stands out" in found and "median of 0.115 over the 4 layers" in found
    assert "reference=inputs, layers=[5])" in found and "sink's edge" not in found and "also" not in found
    assert "Layer 1's transport stands out" in transports([0.10, 0.02, 0.12, 0.11])
    assert "It is also unusual in layer 0." in transports(
        [0.2, 0.1, 0.1, 0.1, 0.9], labels={"layer": range(5)}
    )
    split = transports([0.1, 0.11, 0.8, 0.9])
    assert re.search(r"runs from 0\.100 .* layer 0 to 0\.900 .* layer 5", split) and "stands out" not in split
    scores = dict.fromkeys(("first_token_score", "sink_score"), noisy(heads_with(0.1, h5_0=0.8), HEADS))
    assert "sink's edge" in transports([0.1, 0.1, 0.1, 0.3], **scores)
    assert "sink's edge" not in transports([0.3, 0.1, 0.1, 0.1], **scores)


def test_a_transport_does_not_stand_out_by_a_little_or_by_chance_or_among_two():
    for found in (transports([0.10, 0.11, 0.12, 0.15]), transports([0.10, 0.11, 0.12, 0.30], stderr=0.03)):
        assert "runs from 0.100" in found and "stands out" not in found and "To test" not in found
    alone = transports([0.10, 0.11, 0.12, 0.30], inputs=1)
    assert "stands out" not in alone and "to 0.300 in layer 5" in alone
    assert "stands out" not in transports([0.1, 0.9], labels={"layer": [0, 1]})


def test_roles_spans_and_users_keys_name_their_leading_heads():
    spans = np.stack([heads_with(0.1, h1_2=0.6), heads_with(0)], -1)
    arrays = {
        "induction_score": noisy(heads_with(0.1, h5_1=0.8), HEADS),
        "attention_to": noisy(spans, HEADS | {"span": ["needle", "hay"]}, 0),
        "look_back": noisy([1, 9, 2, 3], LAYERS),
        "walk_norm": noisy([1, 2, 3, 4], LAYERS),
    }
    found = text(built(hw.Report, arrays))
    assert (
        "induction_score is highest in heads 5.1 (0.800" in found
        and "look_back is highest in layers 1 (" in found
    )
    assert "attention_to 'needle' is highest in heads 1.2 (" in found and "'hay' is 0 in every head" in found
    assert "walk_norm" not in found
    by_step = np.stack([heads_with(0.1), heads_with(0.1, h2_1=0.7)], -1)
    steps = text(built(hw.Report, {"attention_to": noisy(by_step, HEADS | {"query": [61, 62]})}))
    assert re.search(r"attention_to peaks at 0\.700 .*, in head 2\.1 at query 62", steps)
    assert "walk_norm is highest in layers 5 (" in text(built(hw.Report, {"walk_norm": arrays["walk_norm"]}))


def ablation(sink, random, stderr=0.01, labels=MODES, inputs=16, positions=0, flags=None, **protocol):
    effects = {"sink_effect": sink, "random_effect": random, "excess": np.subtract(sink, random)}
    arrays = {key: noisy(value, labels, stderr, inputs) for key, value in effects.items()}
    arrays |= {"clean": noisy(4, {}, 0, inputs)} | (flags or {})
    places = {
        "sink_position": ("input", np.resize(positions, inputs)),
        "random_position": ("input", [3] * inputs),
    }
    return built(Ablation, arrays, places, **ABLATED | protocol).findings()


def test_an_ablation_names_its_token_its_modes_and_what_each_did():
    drop, renormalize, removed, modes, _ = ablation(
        [0.01, 2], 0.02, positions=[0, 0, 0, 7], target_texts=[[" a", 9]]
    )
    assert "layers 0 to 2" in removed and "position 0 in 12 of 16 inputs" in removed and "' a' (9)" in removed
    assert "threshold" not in removed
    assert (
        "drop sets the attention on the target to zero" in modes
        and "renormalize hides the target before the softmax" in modes
    )
    assert "not clearly different" in drop and "mattered" not in drop
    assert "the target changed loss by 2.000 [1.979, 2.021] from 4.000" in renormalize
    assert re.match(r"Under renormalize, the target's excess .* is 1\.980 .* mattered more", renormalize)
    assert "renormalize" not in " ".join(ablation(1, 0, labels={"mode": ["drop"]}))
    nodes = " ".join(ablation(1, 0, unit="node"))
    assert (
        "most-attended node" in nodes
        and "random node" in nodes
        and "token" not in nodes
        and "position" not in nodes
    )
    assert "the tokens that find_sinks found." in ablation(1, 0, target_rule="found")[2]
    weak = xr.DataArray([1.0] * 3 + [0.0] * 13, {"input": range(16)})
    seldom, often = (ablation(1, 0, flags={"target_is_sink": flags}) for flags in (weak, 1 - weak))
    assert seldom[0].startswith("The target is a sink in only 3 of 16") and "mattered" not in " ".join(seldom)
    assert "mattered more" in often[0] and "The target is a sink in 13 of 16 inputs." in often[2]


@pytest.mark.parametrize(
    ("sink", "random", "verdict"),
    [
        (-1, -0.2, "mattered more"),
        (1, -0.2, "mattered more"),
        (0.2, 1, "mattered less"),
        (-0.2, -1, "mattered less"),
        (1, -0.99, "are clearly different"),
        (1, 0.99, "not clearly different"),
    ],
)
def test_the_target_matters_more_only_if_it_clearly_moves_the_metric_farther(sink, random, verdict):
    line = ablation(sink, random)[0]
    assert verdict in line and ("mattered more" in line) == (verdict == "mattered more")


def test_an_ablation_of_one_input_gives_no_verdict():
    found = " ".join(ablation(2, 0.1, inputs=1))
    assert "changed loss by 2.000 from 4.000" in found and "mattered" not in found and "clear" not in found


@pytest.mark.parametrize(("errors", "is_clear"), [(1.01 * T_AMONG_12, True), (0.99 * T_AMONG_12, False)])
def test_the_best_of_many_heads_must_allow_for_their_number(errors, is_clear):
    effects = heads_with(0, h5_1=errors * 0.1)
    for line in (ablation(effects, 0, 0.1, MODES | HEADS)[0], patching(effects, 0.1)):
        assert re.search(r"is largest in heads? 5\.1 \(", line) and "Allowing for 12 comparisons" in line
        assert ("it is clear of zero in head 5.1." in line) == is_clear != ("none is clear of zero" in line)


def test_a_bootstrap_too_thin_for_many_comparisons_makes_nothing_clear():
    def line(draws):
        labels = {"resample": range(21), "mode": ["drop"], **HEADS}
        clean = xr.DataArray(np.zeros(21), {"resample": range(21)})
        sink = clean.broadcast_like(xr.Dataset(coords=labels)).transpose(*labels).copy()
        sink[:, 0, 0, 0] = [1, *draws]
        arrays = {"clean": clean, "sink": sink, "random": sink * 0, "sink_effect": sink, "excess": sink}
        positions = dict.fromkeys(("sink_position", "random_position"), ("input", [1] * 16))
        data = bootstrapped(arrays, ["clean", "sink", "random"], 16).assign(positions)
        return Ablation(data.assign_attrs(ABLATED)).findings()[0]

    assert "none is clear" in line(np.linspace(0.1, 1.9, 20)) and "zero in head 0.0" in line(
        np.linspace(0.9, 1.1, 20)
    )


def patching(effects, stderr=0.01, method="exact", exact=None):
    labels = {"site": ["pattern"], **HEADS}
    arrays = {"effect": noisy(effects, labels, stderr), "baseline": noisy(-1, {}), "source": noisy(2, {})}
    if exact is not None:
        arrays["exact"] = noisy(exact, labels)
    return text(built(Patching, arrays, method=method, rounding=1e-5))


def test_patching_tells_estimates_from_real_effects():
    effects = heads_with(0, h5_1=-2, h2_0=1)
    real, estimated = patching(effects), patching(effects, method="gradient")
    assert "where a head reads (pattern) is largest in heads 5.1 (-2.000" in real and "stimate" not in real
    assert "The estimated change" in estimated and "verify=" in estimated
    checked = patching(effects, method="gradient", exact=heads_with(np.nan, h5_1=0.1, h2_0=0.9))
    assert "Of the 2 estimates checked for real, 1 had the wrong sign" in checked and "verify=" not in checked
    assert re.search(r"largest in heads 2\.0 \(0\.900 .*\) and 5\.1 \(0\.100\)", checked)
    assert "is zero in every head" in patching(heads_with(0), 0)
    assert "is zero in every head" in patching(heads_with(0, h5_1=1e-6), 1e-9)


def edges(mode="renormalize", **columns):
    columns = {
        "input": [0, 0, 1],
        "layer": [9, 8, 8],
        "head": [6, 1, 1],
        "query": [7, 7, 5],
        "key": [1, 0, 2],
    } | columns
    columns |= {"effect": [-3.0, 2.0, 2.0], "query_token": [" to"] * 3, "key_token": [" Anna", "A", "B"]}
    return built(
        EdgeEffects,
        {"baseline": noisy(1, {})},
        {f"edge_{name}": ("edge", v) for name, v in columns.items()},
        mode=mode,
        rounding=1e-5,
    )


def test_edges_are_named_by_their_tokens_and_their_real_effects_come_apart():
    found = text(edges())
    assert "-3.000, in input 0, where in head 9.6 query 7 ' to' reads key 1 ' Anna'" in found
    assert (
        "the most in heads 8.1 and 9.6" in found
        and "verify=" in found
        and "largest estimated change" in found
    )
    assert "mode='drop'" not in found and "mode='drop'" in text(edges(key=[0, 0, 2]))
    assert "mode='drop'" not in text(edges("drop", key=[0, 0, 2]))
    checked = text(edges(exact=[-0.5, 2.5, np.nan]))
    assert (
        "Of the 2 estimates checked for real, none had" in checked and "1 estimate went unchecked" in checked
    )
    assert "the largest change in the metric from knocking out one is 2.500, in input 0" in checked
    assert "by more than rounding does" in text(edges(exact=[1e-6, 0.0, -1e-6]))
    assert text(EdgeEffects(edges().data.isel(edge=[]))) == "No edge has an estimated effect on the metric."


def norm_sweep(rise, stderr=0.001, factors=(1, 4, 16)):
    labels = {"scaled_layer": [1], "factor": list(map(float, factors)), "layer": [0, 1, 2]}
    means, errors = np.full((1, 3, 3), 0.2), np.zeros((1, 3, 3))
    means[0, 1:, 2] += rise
    # No scaling can reach an earlier layer.
    means[0, 2, 0], errors[0, 1:] = 0.99, stderr
    return text(built(NormSweep, {"sink_share": noisy(means, labels, errors)}, site="residual", target="2"))


def test_scaling_makes_a_sink_only_by_a_clear_rise_over_no_scaling():
    found = norm_sweep([0.1, 0.5])
    assert "Scaling made it a sink" in found and "smallest factor with a clear rise is 4." in found
    assert re.search(r"up by 0\.500 .* in layer 2, after a factor of 16 in layer 1", found)
    assert "clear rise is 16." in norm_sweep([0, 0.5])
    others = norm_sweep([0.1, 0.5], 0.3), norm_sweep([0, 0], 0), norm_sweep([0.1, 0.5], factors=(2, 4, 16))
    for found, says in zip(
        others, ("no rise is clear", "no factor made it a sink", "put 1 and"), strict=True
    ):
        assert says in found and "Scaling made" not in found


def test_a_comparison_singles_a_layer_out_only_if_its_interval_stands_apart():
    def found(distances, stderr=0.001, inputs=16):
        arrays = {"walk_distance": noisy(distances, LAYERS, stderr, inputs)}
        return text(built(Comparison, arrays, dtype="float32", other_dtype="float32"))

    apart, close = found([0, 0.1, 0.4, 0.35]), found([0.01, 0.1, 0.4, 0.35], 0.02)
    assert "farthest apart in layer 2" in apart and "clearly more" in apart and "0.0001 in layer 0." in apart
    assert "overlaps that of layer 5." in close and "clearly" not in close and "agree" not in close
    assert "clearly" not in found([0, 0.1, 0.4, 0.35], inputs=1)
    assert "in every layer" in found(0, 0) and "farthest" not in found(0, 0)


@pytest.mark.parametrize(("kind", "dim"), [(Series, "step"), (LengthSweep, "length")])
def test_a_trend_needs_intervals_that_do_not_overlap(kind, dim):
    def found(parts, stderr=0.001, key="first_token_score", **protocol):
        return text(
            built(kind, {key: noisy(np.stack(parts), {dim: [8, 16, 32], **HEADS}, stderr)}, **protocol)
        )

    growing, gap = [heads_with(0.1), heads_with(0.1, h1_1=0.4), heads_with(0.2, h5_1=0.8)], heads_with(np.nan)
    rose, unsure = found(growing), found(growing, 0.2)
    assert f"From {dim} 8 to 32, the mean first_token_score rose from 0.100" in rose
    assert "most in head 5.1, from 0.100 to 0.800" in rose and f"at {dim} 16, in head 1.1" in rose
    assert "the intervals overlap" in unsure and "rose" not in unsure and "no values" not in unsure
    assert "fell from 0.250" in found(growing[::-1]) and "is a sink" not in found(growing[::-1])
    assert "8 to 16, the mean first_token_score rose" in (cut := found([*growing[:2], gap]))
    assert f"no values for {dim} 32" in cut and f"Only {dim} 8 was measured" in found([growing[0], gap, gap])
    peak = found([growing[0], growing[2], growing[1]], 0, "max_logit", maxima=["max_logit"])
    assert f"Its peak is 0.800, in head 5.1 at {dim} 16" in peak and "rose" not in peak


def test_a_graphon_is_rejected_only_beyond_its_interval_and_never_accepted():
    def found(variance, p_value=0.5):
        variances = xr.DataArray(variance, HEADS).expand_dims(size_bin=["5-9"])
        arrays = {"variance": variances, "variance_low": variances - 0.05, "variance_bound": 0.2}
        return text(Graphon(xr.Dataset(arrays | {"slope_p_value": variances[0] * 0 + p_value})))

    mixed, passed = found(heads_with(0.1, h5_1=0.3, h2_0=0.22), 0.01), found(heads_with(0.1))
    assert "do not share one kernel in head 5.1:" in mixed and "bound in head 2.0, but its interval" in mixed
    assert (
        "in 10 of 12 heads. That does not show" in mixed and "In 12 of 12 heads the variance falls" in mixed
    )
    assert "do not share" not in passed and "above" not in passed and "In 0 of 12 heads" in passed
    assert "could not run" in found(heads_with(np.nan))


@pytest.mark.parametrize("path", SAVED, ids=lambda path: path.stem)
def test_findings_lead_every_form_of_every_kind_of_saved_result(path):
    result = hw.Result.load(path)
    found = result.findings()
    assert 1 < len(found) < 12 and not re.search(r"\b(good|bad|better|worse|healthy|nan)\b", " ".join(found))
    assert " ".join(str(result).split()).startswith(" ".join(f"- {line}" for line in found))
    notebook = result._repr_html_()
    assert notebook.count("<li") == len(found) and notebook.rindex("<li") < notebook.index("<table")


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.sampled_from(SAVED), st.sampled_from([0.3, 0.9, 1.0]), st.integers(0, 99))
def test_missing_values_never_reach_a_sentence(path, share, seed):
    result, random = hw.Result.load(path), np.random.default_rng(seed)
    for key in result:
        if "layer" in result[key].dims:
            is_kept = result[key].copy(data=random.random(result[key].shape) > share)
            result.data[key] = result[key].where(is_kept)
    assert not re.search(r"\bnan\b|[ (\[]-[ ,.)\]]", text(result))


def test_the_calls_that_a_report_suggests_run_as_written():
    model, inputs = tiny("llama", num_hidden_layers=3), token_lists(7, 8, 7, 8)
    with torch.no_grad():
        weight = model.model.layers[2].self_attn.o_proj.weight
        weight.copy_(torch.outer(weight[:, 0], weight[0]))
    stats = [hw.Sinks(threshold=0.3), hw.Transport(), hw.Energy()]
    with hw.intervene(model, hw.Temperature(1e6)):
        found = hw.profile(model, inputs, stats=stats, **QUIET).findings()
    assert any("length of 7, where uniform attention can pass 0.3" in line for line in found)
    calls = [line.partition(": hw.")[2] for line in found if ": hw." in line]
    ablated, rerun, block = (
        eval(f"hw.{call}", {"hw": hw, "model": model, "inputs": inputs}) for call in calls
    )
    assert "each input's first token" in text(ablated) and "Layer 2's transport stands out" in text(rerun)
    with block:
        assert "under edits: AblateHeads(" in text(hw.profile(model, inputs, **QUIET))


@pytest.mark.slow
def test_an_ablation_spells_the_tokens_that_it_removed():
    texts = [
        "The kettle boiled dry before anyone came down.",
        "The bus left.",
        "A gull stole the last of the chips.",
    ]
    result = hw.sink_ablation("distilbert/distilgpt2", texts, modes="drop", layers=[3], min_length=5, **QUIET)
    assert "position 0 in 2 of 2 inputs" in text(result) and "'The' (1) and 'A' (1)" in text(result)


def test_a_graph_models_findings_speak_of_nodes():
    result = hw.sink_ablation(
        Net("gps"), random_graphs(6, 8), metric=lambda out, batch: batch.ptr[1:] * out.sum(), **QUIET
    )
    assert "node with the most attention" in text(result) and "token" not in text(result)
