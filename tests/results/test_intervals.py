"""An interval stays in its key's range, and still covers the true mean."""

import numpy as np
import pytest
import xarray as xr
from folders import FIXTURES
from scipy import stats

import headwalk as hw
from headwalk.results.arrays import summarised
from headwalk.stats.keys import ANY, KEYS

RUNS = 4000


def report_of(key, values, **protocol):
    """`values` is `[input, layer]`."""
    array = xr.DataArray(np.array(values, dtype=float), dims=("input", "layer"))
    return hw.Report(summarised({key: array}).assign_attrs(protocol))


def ends(key, values, **protocol):
    return report_of(key, np.array(values)[:, None], **protocol).interval(key).values[0]


def test_every_built_in_key_has_a_range():
    signed = {"transport_alignment", "head_alignment", "max_logit"}
    signed |= {f"{kind}_route{by}" for kind in ("mean", "effective") for by in ("", "_by_type")}
    assert {name for name, key in KEYS.items() if key.within == ANY} == signed


@pytest.mark.parametrize("hits", [0, 7])
def test_a_rate_with_no_spread_has_wilsons_interval_at_its_count(hits):
    expected = stats.binomtest(hits, 7).proportion_ci(method="wilson")
    np.testing.assert_allclose(ends("first_token_sink_rate", [hits / 7] * 7), expected, atol=1e-12)


def test_a_shares_ends_are_where_the_score_test_just_rejects():
    values = np.array([0.97, 0.91, 0.95, 0.99])
    mean = values.mean()
    size = mean * (1 - mean) / stats.sem(values) ** 2
    low, high = ends("first_token_score", values)
    assert mean + stats.t.ppf(0.975, 3) * stats.sem(values) > 1 > high
    scores = [(end - mean) / np.sqrt(end * (1 - end) / size) for end in (low, high)]
    np.testing.assert_allclose(scores, stats.t.ppf([0.025, 0.975], 3))


def test_a_key_that_cannot_be_negative_is_on_the_log_scale():
    values = np.array([0.1, 0.2, 3.0])
    expected = stats.t.interval(0.95, 2, np.log(values.mean()), stats.sem(values) / values.mean())
    np.testing.assert_allclose(np.log(ends("connection_energy", values)), expected)
    assert ends("connection_energy", [0, 0, 0]).tolist() == [0, 0]


def test_other_keys_and_values_out_of_range_keep_students():
    values = np.array([0.1, 0.2, 3.9])
    student = stats.t.interval(0.95, 2, values.mean(), stats.sem(values))
    for key in ("transport_alignment", "change_in_entropy", "first_token_score"):
        np.testing.assert_allclose(ends(key, values), student)
    assert ends("late_entropy", values, statistic_options=[hw.Sinks(prefix="late_")._as_data()])[0] > 0
    assert np.isnan(ends("first_token_score", [1.0])).all()


@pytest.mark.parametrize("inputs", [3, 10, 50])
@pytest.mark.parametrize(
    "key, source",
    [
        ("first_token_sink_rate", stats.bernoulli(0.05)),
        ("first_token_sink_rate", stats.bernoulli(0.5)),
        ("first_token_sink_rate", stats.bernoulli(0.9)),
        ("first_token_score", stats.beta(30, 2)),
        ("first_token_score", stats.beta(2, 5)),
        ("first_token_score", stats.beta(0.5, 5)),
        ("connection_energy", stats.gamma(20)),
        ("connection_energy", stats.gamma(1)),
        ("connection_energy", stats.lognorm(0.5)),
    ],
)
def test_intervals_cover_the_true_mean_and_stay_in_range(key, source, inputs):
    low, high = report_of(key, source.rvs((inputs, RUNS), random_state=0)).interval(key).values.T
    covered = ((low <= source.mean()) & (source.mean() <= high)).mean()
    assert covered > 0.91
    assert inputs < 50 or covered < 0.98
    assert low.min() >= 0 and high.max() <= source.support()[1]


@pytest.mark.parametrize("name", ["report-v1", "report-v2", "series-v1", "norm-sweep-v1", "comparison-v1"])
def test_released_files_get_bounded_intervals(name):
    result = hw.Result.load(FIXTURES / f"{name}.json")
    for key in set(result) - {"transport_alignment", "head_alignment"}:
        assert not (result.interval(key) < 0).any(), key
        if key.endswith(("rate", "score", "_sink_share")):
            assert not (result.interval(key) > 1).any(), key
