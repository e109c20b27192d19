"""A new study's result needs only a kind. Nothing in the package knows of the ones defined here."""

import matplotlib
import numpy as np
import pytest
import xarray as xr
from matplotlib import pyplot

import headwalk as hw
from headwalk.results.arrays import summarised
from headwalk.results.result import Entry
from headwalk.results.views.panels import Dimension, Heatmap
from headwalk.stats.keys import SHARE

matplotlib.use("Agg")


class Bare(hw.Result, kind="bare-study"):
    pass


class Described(hw.Result, kind="described-study"):
    _question = "How deep does it go?"
    _glossary = {"found": Entry("Inputs that were found", "Higher is more.", "It is not why.", SHARE)}  # noqa: RUF012
    _dimensions = {"depth": Dimension("Depth of the needle", is_logarithmic=True)}  # noqa: RUF012

    def _findings(self):
        return [f"The total is {self['total'].item():g}."]

    def _overview(self, keys, is_overlaid):
        mine = Heatmap(self["score"].T, key="score", label="Turned round")
        return [mine, *self._panels("found", is_overlaid)]


@pytest.fixture(autouse=True)
def close_figures():
    yield
    pyplot.close("all")


def measured():
    inputs = xr.DataArray([1.0, 2.0, 3.0], dims="input")
    heads = xr.DataArray([[0.0, 1.0], [5.0, 2.0]], {"layer": [3, 7], "head": [0, 1]})
    found = xr.DataArray([[1.0, 1.0, 0.0], [1.0, 0.0, 0.0], [1.0, 1.0, 0.0]], dims=("input", "depth"))
    return summarised(
        {
            "total": inputs,
            "score": inputs + heads,
            "found": found.assign_coords(depth=[1, 10, 100]),
            "gain": inputs * xr.DataArray([2.0, 1.0], {"side": ["right", "left"]}),
        }
    )


def test_a_kind_is_enough_to_save_load_print_plot_and_make_a_page(tmp_path):
    Bare(measured()).save(tmp_path / "r.json")
    result = hw.Result.load(tmp_path / "r.json")
    assert type(result) is Bare
    xr.testing.assert_identical(result.data, measured())
    with pytest.raises(hw.FileError, match="holds a headwalk bare-study, not a report"):
        hw.Report.load(tmp_path / "r.json")

    printed = " ".join(str(result).split())
    assert "total is 2.000 [-0.484, 4.484]." in printed
    assert "score is highest at layer 7, head 0: 7.000" in printed
    assert "layer score 3 2.500 7 5.500" in printed and "side gain right 4.000 left 2.000" in printed
    assert result.top("score", 1) == [(7, 0)]

    score, found, gain = result.plot()
    np.testing.assert_array_equal(score.images[0].get_array(), result["score"])
    np.testing.assert_array_equal(found.lines[0].get_ydata(), result["found"])
    assert (gain.get_xlabel(), gain.get_ylabel()) == ("Side", "Gain")
    overlaid = result.plot("found", others=[result], labels=["a", "b"])
    assert [text.get_text() for text in overlaid.get_legend().texts] == ["a", "b"]

    page = result.to_html()
    assert page.count("data:image/png") == 3 and 'id="heads"' in page and "headwalk bare study" in page
    assert "<table>" in result._repr_html_()


def test_a_result_of_single_numbers_has_a_page_but_no_plot():
    result = Bare(summarised({"total": xr.DataArray([1.0, 2.0, 3.0], dims="input")}))
    assert "2.000 [-0.484, 4.484]" in result.to_html() and "too many" not in result.to_html()
    with pytest.raises(hw.InputError, match="nothing to plot"):
        result.plot()


def test_what_a_result_says_of_itself_reaches_its_intervals_plots_and_page():
    result = Described(measured())
    assert result.findings() == ["The total is 2."]
    assert result.interval("found").max() == 1 < Bare(measured()).interval("found").max()
    turned, found = result.plot()
    assert turned.get_xlabel() == "Layer"
    assert (found.get_xlabel(), found.get_xscale()) == ("Depth of the needle", "log")
    page = result.to_html()
    assert all(words in page for words in ("How deep does it go?", "Turned round", "It is not why."))
