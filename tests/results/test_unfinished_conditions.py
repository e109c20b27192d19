"""An interrupted experiment may lack some conditions. It still shows itself, and claims nothing of those."""

import re

import matplotlib
import numpy as np
import pytest
from folders import FIXTURES
from matplotlib import pyplot
from models import tiny, token_lists

import headwalk as hw
from headwalk.results.arrays import summarised
from headwalk.studies.circuits.patching_result import share_restored

matplotlib.use("Agg")
MODEL, INPUTS = tiny("gpt2"), token_lists(12, 10, 11, 12)
CAVEAT = "nothing here speaks for a condition that did not run"
CONTROL = ["random", "random_effect", "excess"]
ABLATED = ["sink", "sink_effect", *CONTROL]


def stopped(result, keys, **unfinished):
    """As if the run had stopped before these keys had a value at these labels."""
    arrays = {key: result.per_input(key).copy() for key in keys}
    for array in arrays.values():
        array.loc[unfinished] = np.nan
    data = result.data.assign(summarised(arrays).data_vars).assign_attrs(interrupted=True)
    if "restored" in data:
        data = data.assign(share_restored(data)[0])
    return type(result)(data)


@pytest.fixture
def shown(tmp_path):
    """Saves, loads, prints and draws a result, and gives its findings."""

    def show(result):
        result.save(tmp_path / "r.json")
        result = hw.Result.load(tmp_path / "r.json")
        (tmp_path / "r.json").unlink()
        assert str(result).count("Interrupted") == result.to_html().count("Interrupted:") == 1
        result.plot()
        pyplot.close("all")
        found = "\n".join(result.findings())
        assert not re.search(r"\bnan\b|[ (\[]-[ ,.)\]]", found)
        return found

    return show


@pytest.mark.parametrize("by", [None, "head"])
def test_an_ablation_compares_only_what_ran(by, shown):
    whole = hw.sink_ablation(MODEL, INPUTS, by=by, progress=False)
    assert CAVEAT not in " ".join(stopped(whole, []).findings())
    found = shown(stopped(whole, ABLATED, mode="renormalize"))
    assert "Under drop" in found and "Under renormalize" not in found and CAVEAT in found
    alone = stopped(whole, CONTROL)
    found = shown(alone)
    assert "No control has a value" in found and not re.search("excess over|mattered|clear", found)
    assert f"{alone['sink_effect'].values.flat[0]:.3g}"[:4] in str(alone).partition("Interrupted")[2]
    assert "nothing can be said" in shown(stopped(whole, ["clean", *ABLATED]))


def test_a_patch_is_set_beside_the_gap_of_the_inputs_that_it_ran_on(shown):
    sources = token_lists(12, 10, 11, 12, seed=1)
    options = {"metric": hw.logit_diff(7, 11), "progress": False}
    whole = hw.patch_heads(MODEL, INPUTS, sources, **options)
    fewer = hw.patch_heads(MODEL, INPUTS[:2], sources[:2], **options)
    partial = stopped(whole, ["effect"], input=[2, 3], layer=1)
    np.testing.assert_allclose(partial["restored"].sel(layer=0), whole["restored"].sel(layer=0))
    np.testing.assert_allclose(partial["restored"].sel(layer=1), fewer["restored"].sel(layer=1), atol=1e-4)
    assert CAVEAT in shown(partial)
    assert not re.search(r"\b1\.\d \(", shown(stopped(whole, ["effect"], layer=1)))
    assert not re.search("largest|zero|metric", shown(stopped(whole, ["effect", "source"])))


def test_a_norm_sweep_without_its_baseline_concludes_nothing(shown):
    whole = hw.norm_sweep(MODEL, INPUTS, factors=[1, 2, 64], progress=False)
    found = shown(stopped(whole, whole.keys(), factor=1))
    assert "stopped before there was anything to compare" in found and "Too few rows" not in found
    found = shown(stopped(whole, whole.keys(), factor=64))
    assert CAVEAT in found and "factor of 64" not in found and "no factor made" not in found


def test_a_length_that_never_ran_is_named_and_left_out(shown):
    whole = hw.length_sweep(
        MODEL, INPUTS, lengths=[4, 6, 10], stats=hw.Walk(), per_input=True, progress=False
    )
    found = shown(stopped(whole, whole.keys(), length=10))
    assert "From length 4 to 6" in found and "no values for length 10" in found


def test_a_comparison_with_no_distance_says_nothing_of_the_models(shown):
    whole = hw.Result.load(FIXTURES / "comparison-v1.json")
    assert not re.search("agree|apart", shown(stopped(whole, whole.keys())))
