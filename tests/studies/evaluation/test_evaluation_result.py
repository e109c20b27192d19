"""An evaluation's names, contrasts, shares and findings, and that a placebo gets no more than its share of alarms."""

import io
import re

import matplotlib
import numpy as np
import pandas as pd
import pytest
import torch
import xarray as xr
from edit_cases import INPUTS
from evaluation_cases import QUIET, SOURCES
from folders import FIXTURES
from hypothesis import given
from hypothesis import strategies as st
from matplotlib import pyplot
from models import tiny, token_lists
from scipy import stats

import headwalk as hw
from headwalk.results.arrays import summarised
from headwalk.studies.evaluation.names import label_among, labels_of
from headwalk.studies.evaluation.result import Evaluation, paired

matplotlib.use("Agg")
MODEL = tiny("llama")


@pytest.fixture(autouse=True)
def _close_figures():
    yield
    pyplot.close("all")


def cooled(names, inputs=INPUTS, **options):
    edits = {name: hw.Temperature(2.0 + number) for number, name in enumerate(names)}
    return hw.evaluate(MODEL, inputs, edits, **QUIET, **options)


def built(baseline, **values):
    arrays = {
        "baseline": xr.DataArray(baseline, dims="input"),
        "value": xr.DataArray(
            np.stack(list(values.values()), 1), {"condition": list(values)}, ["input", "condition"]
        ),
    }
    protocol = {"inputs": len(baseline), "metric": "loss", "rounding": 1e-6, "is_divergence": False}
    protocol["has_true_zero"] = True
    return Evaluation(paired(summarised(arrays)).assign_attrs(protocol))


def text(result):
    return " ".join(result.findings())


@pytest.mark.parametrize(
    ("names", "labels"),
    [
        ([4, np.int64(0), 2], [4, 0, 2]),
        ([1, torch.tensor(-0.5), np.float32(2)], [1.0, -0.5, 2.0]),
        ([(10, np.int64(12)), (2, 4)], ["(10, 12)", "(2, 4)"]),
        (["9.10", "9.1", "007"], ["9.10", "9.1", "007"]),
        ([None, 3, True, float("inf")], ["None", "3", "True", "inf"]),
    ],
)
def test_names_keep_their_order_and_kind_in_arrays_files_and_frames(names, labels, tmp_path):
    result = cooled(names)
    result.save(tmp_path / "result.json")
    loaded = hw.Result.load(tmp_path / "result.json")
    assert loaded.data.identical(result.data) and str(loaded) == str(result)
    for found in (
        loaded["effect"]["condition"].values,
        loaded.to_frame().query("key == 'value'")["condition"],
    ):
        assert found.tolist() == labels and type(found.tolist()[0]) is type(labels[0])
    assert loaded.against(names[0])["baseline"] == result["value"].sel(condition=labels[0])


@given(st.lists(st.one_of(st.integers(), st.floats(allow_nan=False), st.tuples(st.integers())), unique=True))
def test_every_name_finds_its_own_label(names):
    labels = labels_of(names)
    assert len({type(label) for label in labels}) <= 1
    assert [label_among(labels, name) for name in names] == labels


def test_names_stay_text_in_pages_plots_and_csv():
    names = ["<script>alert(1)</script>", r"$\nosuch{$", 'a, "b"', "9.10"]
    result = cooled(names)
    page = result.to_html()
    assert names[0] not in page + result._repr_html_() and "&lt;script&gt;alert(1)" in page
    assert '<td data-value="9.10">9.10</td>' in page and page.count("<img") == 2
    table = pd.read_csv(io.StringIO(result.to_frame().to_csv()), dtype={"condition": str})
    assert table.query("key == 'effect'")["condition"].tolist() == names


def test_numbers_plot_in_order_and_other_names_as_given():
    result = cooled([4, -1.5, 2])
    values, effects = result.plot()
    assert effects.lines[0].get_xdata().tolist() == [-1.5, 2, 4]
    assert effects.lines[0].get_ydata().tolist() == result["effect"].values[[1, 2, 0]].tolist()
    assert set(values.lines[1].get_ydata()) == {result["baseline"].item()}

    windows = [(start, start + 2) for start in range(6, 12)]
    ticks = cooled(windows).plot("effect").get_xticklabels()
    assert [tick.get_text() for tick in ticks] == list(map(str, windows))

    ax = cooled("ab").plot("effect", others=[cooled("cba")])
    assert [tick.get_text() for tick in ax.get_xticklabels()] == ["a", "b", "c"]
    assert ax.lines[1].get_xdata().round().tolist() == [2, 1, 0]


def test_a_contrast_is_the_paired_t_interval():
    generator = np.random.default_rng(0)
    baseline, a, b = generator.normal(size=(3, 10)) + 100 * generator.normal(size=10)
    result = built(baseline, a=a, b=b)
    contrast = result.against("b")
    expected = stats.ttest_rel(a, b).confidence_interval()
    np.testing.assert_allclose(contrast.interval("effect").sel(condition="a"), expected)
    assert "which is the value in condition 'b'" in text(contrast) and "against" not in result.protocol
    with pytest.raises(KeyError, match=r"no condition 'c'\. There are 'a' and 'b'"):
        result.against("c")
    with pytest.raises(hw.InputError, match="only condition"):
        contrast.against("a")


def test_a_share_is_a_ratio_of_means_whose_interval_covers():
    generator = np.random.default_rng(0)
    covered = []
    for _ in range(120):
        # Some inputs' own baselines are near zero, where a mean of ratios would be wild.
        baseline, floor = generator.normal(3, 2, 20), generator.normal(-1, 0.3, 20)
        value = 0.8 * baseline + generator.normal(0, 0.5, 20)
        result = built(baseline, kept=value, none=floor)
        plain, above = result.share().loc["kept"], result.share(above="none").loc["kept"]
        covered.append([plain["low"] < 0.8 < plain["high"], above["low"] < 3.4 / 4 < above["high"]])
    assert plain["share"] == pytest.approx(value.mean() / baseline.mean())
    assert above["share"] == pytest.approx((value - floor).mean() / (baseline - floor).mean())
    assert (np.mean(covered, 0) > 0.89).all()
    # An interval that ignored the pairing would be three times as wide.
    assert plain["high"] - plain["low"] < 0.25
    assert result.share(above="none").loc["none"].tolist() == [0, 0, 0]


def test_a_share_of_nothing_is_refused_and_of_perhaps_nothing_has_no_interval():
    divergences = cooled("ab", metric="kl")
    with pytest.raises(hw.InputError, match="The baseline is zero"):
        divergences.share()
    assert (divergences.interval("effect") >= 0).all()
    with pytest.warns(hw.HeadwalkWarning, match="not clear of zero"):
        table = built(np.array([1, -0.5, 0.1]), a=np.ones(3)).share()
    assert table["share"].item() == pytest.approx(5) and table["low"].isna().all()


@pytest.mark.filterwarnings("ignore:.*not clear of zero")
def test_a_share_needs_a_floor_unless_zero_is_one(tmp_path):
    def saved(metric):
        cooled("ab", metric=metric).save(tmp_path / "result.json")
        return hw.Result.load(tmp_path / "result.json")

    def loss(logits, batch):
        return logits[:, 1, 7].exp()

    behind, ahead = sorted(
        map(saved, [hw.logit_diff(7, 8), hw.logit_diff(8, 7)]), key=lambda r: r["baseline"]
    )
    for result in (ahead, saved(hw.prob_diff(7)), saved(loss)):
        np.testing.assert_allclose(result.share()["share"], result["value"] / result["baseline"])
    refused = {
        "zero does not mean no performance": [
            *map(saved, ["loss", hw.log_prob(7), hw.logit_diff(7)]),
            saved("kl").against("b"),
        ],
        "baseline is negative": [behind, saved(lambda *both: -loss(*both))],
    }
    for cause, results in refused.items():
        for result in results:
            with pytest.raises(hw.InputError, match=f"{cause}.* above="):
                result.share()
            value = result["value"].values
            expected = (value - value[0]) / (result["baseline"].item() - value[0])
            np.testing.assert_allclose(result.share(above="a")["share"], expected)


def test_among_many_placebos_none_is_clear_and_among_equals_none_leads():
    generator = np.random.default_rng(0)
    alarms, leads = 0, 0
    for _ in range(30):
        baseline = generator.normal(3, 1, 12)
        noise = {f"c{number}": baseline + generator.normal(size=12) for number in range(40)}
        alarms += "none is clear of zero" not in text(built(baseline, **noise))
        found = text(built(baseline, **{name: noise[name] + 5 for name in ("c0", "c1", "c2")}))
        leads += "not clearly larger" not in found
    # At a true rate of 5%, over four of 30 has a chance of 1.6%. Without the allowance, 26 would be alarms.
    assert alarms <= 4 and leads <= 4
    found = text(built(baseline, **noise | {"c7": noise["c7"] - 9, "c8": noise["c8"] + 3}))
    assert re.search(r"largest in conditions 'c7' \(-\d\S+ \[.*\]\), 'c8' ", found)
    assert "Allowing for 40 comparisons, it is clear of zero in conditions 'c7' and 'c8'." in found
    assert "the change in condition 'c7' is clearly the largest in size" in found


def test_real_patches_of_a_metric_that_they_cannot_move_on_average_are_a_placebo():
    alarms = 0
    for seed in range(8):
        texts = token_lists(*[6] * 24, seed=seed)
        # Each input's metric has a random sign.
        signs = torch.tensor(np.random.default_rng(seed).choice([-1.0, 1.0], len(texts)))
        result = hw.evaluate(
            MODEL,
            texts,
            {(layer, head): hw.Patch(heads=[(layer, head)]) for layer in range(2) for head in range(4)},
            metric=lambda logits, batch, signs=signs: logits[:, -1, 5] * signs[batch["input_index"]],
            sources=texts[1:] + texts[:1],
            batch_size=24,
            **QUIET,
        )
        alarms += "Allowing for 8 comparisons, none is clear of zero." not in text(result)
    assert alarms <= 2


@pytest.mark.parametrize("metric", ["loss", "kl", hw.logit_diff(7, 11)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_edits_that_change_nothing_but_the_rounding_have_no_effect(metric, dtype):
    class Same(hw.Edit):
        def pattern(self, pattern, tile):
            return pattern

    # Equal inputs round alike, so the rounding has no spread that an interval could show.
    inputs = [INPUTS[0]] * 3
    edits = {"control": [], "same": Same(), "own z": hw.Patch()}
    result = hw.evaluate(tiny("llama").to(dtype), inputs, edits, metric=metric, sources=inputs, **QUIET)
    found = text(result)
    assert "it is clear" not in found and "clearly" not in found
    if dtype == torch.float32:
        assert re.match(r"In conditions 'control', 'same' and 'own z', the mean .* zero, to within", found)
    else:
        assert "'control'" in found.partition("zero, to within rounding")[0]
        assert "largest" not in found or "rounding alone can change the metric" in found


def test_one_condition_and_one_input_are_worded_as_such():
    assert re.match(
        r"In condition 'a', .* is 2\.000 \[.*\], which is clear of zero\.", one_condition([1.9, 2, 2.1])
    )
    assert ", which is not clear of zero." in one_condition([-1.0, 2, 5])
    alone = one_condition([2.0])
    assert "is 2.000." in alone and "clear" not in alone and "only one input" in alone


def one_condition(effects):
    return text(built(np.ones(len(effects)), a=1 + np.array(effects)))


def test_a_long_table_shows_the_largest():
    baseline = np.array([1.0, 2.0])
    printed = str(built(baseline, **{f"c{number}": baseline + number for number in range(70)}))
    assert "32 largest of 70 conditions" in printed and " c69 " in printed and " c37 " not in printed


def test_a_stopped_run_says_so_and_speaks_only_of_what_ran():
    class Stops(hw.Edit):
        def z(self, z, tile):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt) as caught:
        hw.evaluate(MODEL, INPUTS, {"stop": Stops(), "early": hw.Temperature(3.0, layers=0)}, **QUIET)
    kept = caught.value.partial_report
    assert kept.count("effect").values.tolist() == [0, 2] and "stop" not in kept.findings()[0]
    assert "Not every condition" in text(kept) and "Interrupted" in kept.to_html()


def saved_kind():
    edits = {"control": [], "cool": hw.Temperature(3.0), (1, 2): hw.Patch(heads=[(1, 2)])}
    return hw.evaluate(MODEL, INPUTS, edits, sources=SOURCES, **QUIET)


def test_the_first_format_still_opens():
    loaded, result = hw.Result.load(FIXTURES / "evaluation-v3.json"), saved_kind()
    xr.testing.assert_allclose(loaded.data, result.data, atol=1e-5)
    shares = (each.against((1, 2)).share(above="cool") for each in (loaded, result))
    pd.testing.assert_frame_equal(*shares, atol=1e-3)
    with pytest.raises(hw.InputError, match=r"does not record .* above="):
        loaded.share()
