"""What the result of `patch_paths` says and gives: its table, circuits, curve, findings, pictures and file."""

import random
import re
from functools import cache

import networkx as nx
import numpy as np
import pandas as pd
import pytest
import torch
import xarray as xr
from folders import FIXTURES
from matplotlib import pyplot
from models import tiny, token_lists
from path_cases import patched_paths

import headwalk as hw
from headwalk.captures.stream.names import LayerShape, PathNames
from headwalk.studies.paths.circuits import Wiring, node_of
from headwalk.studies.paths.moments import are_held_out

MODEL = tiny("llama")
LENGTHS = 6, 8, 5, 7, 6, 6
INPUTS, SOURCES = token_lists(*LENGTHS), token_lists(*LENGTHS, seed=1)
SIZES = [1, 25, 60]


@cache
def saved_kind():
    return patched_paths(MODEL, INPUTS, SOURCES, metric="kl", steps=2, verify=4, curve=SIZES, random_orders=2)


def joined(pairs):
    graph = nx.DiGraph((sender, node_of(receiver)) for sender, receiver in pairs)
    graph.add_nodes_from(["embed", "logits"])
    fed, heard = {"embed", *nx.descendants(graph, "embed")}, {"logits", *nx.ancestors(graph, "logits")}
    return [(sender, receiver) for sender, receiver in pairs if sender in fed and node_of(receiver) in heard]


def pairs_of(table):
    return list(zip(table["sender"], table["receiver"], strict=True))


def test_the_table_has_every_path_in_the_order_of_its_best_value():
    result = saved_kind()
    table, effects = result.paths, result["path_effect"].to_series().dropna()
    assert list(table) == ["sender", "receiver", "effect", "exact"]
    assert table.set_index(["sender", "receiver"])["effect"].to_dict() == effects.to_dict()
    assert table["exact"].fillna(table["effect"]).abs().is_monotonic_decreasing
    assert not table["effect"].abs().is_monotonic_decreasing
    verified = table.dropna()
    assert set(pairs_of(verified)) == set(effects.abs().nlargest(4).index)
    for sender, receiver, _, exact in verified.itertuples(index=False):
        assert result["exact"].sel(path=f"{sender} -> {receiver}") == exact
    assert np.isnan(result["path_effect"].sel(sender="1.0", receiver="0.0 q"))


def test_a_circuit_is_the_largest_paths_that_join_both_ends():
    result = saved_kind()
    for size in (0, 3, 12, 40, 10**6):
        assert pairs_of(result.circuit(size)) == joined(pairs_of(result.paths.head(size)))
    graph = result.to_networkx(40)
    assert nx.is_directed_acyclic_graph(graph) and graph.number_of_edges() == len(result.circuit(40))
    first = result.circuit(40).dropna().iloc[0]
    assert graph.edges[first["sender"], node_of(first["receiver"]), first["receiver"]] == {
        "weight": abs(first["exact"]),
        "effect": first["effect"],
        "exact": first["exact"],
    }
    assert result.to_networkx().number_of_edges() == len(result.paths)
    with pytest.raises(hw.InputError, match="at least 0"):
        result.circuit(-1)
    with pytest.raises(hw.InputError, match="no column 'effect'"):
        result.to_networkx(result.paths[["sender", "receiver"]])


@pytest.mark.parametrize("seed", range(5))
def test_a_random_circuit_is_joined_and_as_large_as_asked(seed):
    names = PathNames([LayerShape(layer, 5, layer != 2, layer == 1) for layer in range(4)])
    wiring = Wiring(names.senders, names.receivers)
    order = np.random.default_rng(seed).permutation(names.is_path.nonzero().numpy())
    named = [(names.senders[sender], names.receivers[receiver]) for sender, receiver in order]
    assert [named[place] for place in wiring.circuit(order, 90)] == joined(named[:90])
    for size in (0, 1, 30, 200, len(order)):
        kept = [named[place] for place in wiring.circuit_of_size(order, size)]
        assert joined(kept) == kept and size <= len(kept) <= size + (8 if 0 < size < 200 else 0)


def test_the_curve_runs_circuits_that_the_other_inputs_chose():
    result, is_held_out = saved_kind(), are_held_out(torch.arange(len(INPUTS)), 0).tolist()
    assert sum(is_held_out) == 3

    def half(held_out):
        return [
            [ids for ids, own in zip(side, is_held_out, strict=True) if own == held_out]
            for side in (INPUTS, SOURCES)
        ]

    ranking, (inputs, sources) = patched_paths(MODEL, *half(False), metric="kl", steps=2), half(True)
    edits = {size: hw.KeepOnly(ranking.circuit(size)) for size in (0, *SIZES)}
    values = (
        hw.evaluate(MODEL, inputs, edits, metric="kl", sources=sources, progress=False)
        .per_input("value")
        .values
    )
    np.testing.assert_allclose(
        result.per_input("kept").values[is_held_out], values[:, 1:], rtol=1e-4, atol=1e-6
    )
    assert result["paths_kept"].values.tolist() == [len(ranking.circuit(size)) for size in SIZES]
    assert (result.count("kept") == 3).all() and (result.count("faithfulness") == 3).all()
    np.testing.assert_allclose(
        result["faithfulness"], 1 - values[:, 1:].mean(0) / values[:, 0].mean(), atol=1e-4
    )
    xr.testing.assert_allclose(result["excess"], result["faithfulness"] - result["random_faithfulness"])
    assert (result["excess"][1:] > 0).all()
    with pytest.raises(KeyError, match="ratio of two means"):
        result.per_input("faithfulness")


def test_all_paths_are_faithful_and_the_usual_sizes_stop_short_of_them():
    paths = len(saved_kind().paths)
    options = {"metric": "loss", "method": "gradient", "random_orders": 1}
    whole = patched_paths(MODEL, INPUTS, SOURCES, curve=[paths], **options)
    assert whole["faithfulness"].item() == whole["random_faithfulness"].item() == pytest.approx(1)
    assert not any("Allowing" in line for line in whole.findings())
    assert patched_paths(MODEL, INPUTS, SOURCES, curve=True, **options)["size"].values.tolist() == [
        10,
        30,
        100,
    ]


def test_findings_use_exact_values_and_say_how_the_estimates_held():
    result = saved_kind()
    text, first = " ".join(result.findings()), result.paths.iloc[0]
    assert f"largest for {first['sender']} -> {first['receiver']} ({first['exact']:.3f} [" in text
    assert f"Allowing for all {len(result.paths)} paths" in text
    assert re.search(
        r"Of the 4 estimates checked for real, none had the wrong sign. An estimate was \d", text
    )
    assert "3 inputs ranked the paths" in text and "Their faithfulness is 0." in text
    unchecked = " ".join(patched_paths(MODEL, INPUTS[:1], SOURCES[:1], steps=1).findings())
    assert unchecked.count("estimated at") == 3 and "No estimate was checked" in unchecked
    assert "clear of zero" not in unchecked


def test_inputs_that_are_their_own_sources_have_no_effect():
    with pytest.warns(hw.HeadwalkWarning, match="faithfulness is not defined"):
        result = patched_paths(MODEL, INPUTS, INPUTS, steps=1, verify=1, curve=[20], random_orders=1)
    assert not result.paths["effect"].any() and "zero for every path" in repr(result)
    assert "clear of zero" not in repr(result) and "higher" not in repr(result)
    assert "headwalk path patching" in result.to_html()


@pytest.mark.filterwarnings("ignore:The metric does not clearly differ")
def test_no_finding_claims_an_effect_where_a_coin_picks_the_right_answer():
    inputs, sources = (token_lists(*[5] * 40, seed=seed) for seed in (0, 1))
    options = {"method": "gradient", "verify": 4, "curve": [30], "random_orders": 1, "batch_size": 40}

    def claims(right):
        metric = hw.logit_diff(right, [11 - token for token in right])
        text = " ".join(patched_paths(MODEL, inputs, sources, metric=metric, **options).findings())
        return bool(re.search(r"clear of zero:|faithfulness is (higher|lower)", text))

    # Each of the two claims may be made 5% of the time.
    assert sum(claims(random.Random(seed).choices([5, 6], k=40)) for seed in range(12)) <= 2
    real = patched_paths(
        MODEL, inputs, sources, metric="kl", **options | {"method": "integrated", "steps": 1}
    )
    assert re.search(r"4 of the 4 .* clear of zero: .*faithfulness is higher", " ".join(real.findings()))


def test_it_prints_plots_and_makes_a_page():
    result = saved_kind()
    first = result.paths.iloc[0]
    assert re.search(rf"{first['sender']} -> {first['receiver']} +{first['effect']:.3f} \[", repr(result))
    assert result.to_html().count("data:image/png") == 3
    assert "Showing" in " ".join(text.get_text() for text in result.plot().texts)
    assert len(result.plot("faithfulness").get_legend().get_texts()) == 2
    for ax in (result.plot("exact"), result.plot(receiver="1.0 v"), result.draw(25), result.draw()):
        assert ax.has_data()
    assert len(result.plot("faithfulness", others=[result]).get_legend().get_texts()) == 2
    pyplot.close("all")


def test_it_saves_and_the_first_format_still_opens(tmp_path):
    result = saved_kind()
    result.save(tmp_path / "paths.json")
    loaded = hw.Result.load(tmp_path / "paths.json")
    xr.testing.assert_identical(loaded.data, result.data)
    assert repr(loaded) == repr(result)
    first = hw.Result.load(FIXTURES / "path-patching-v3.json")
    xr.testing.assert_allclose(first.data, result.data, atol=1e-4)
    pd.testing.assert_frame_equal(first.circuit(25), result.circuit(25), atol=1e-4)
