import warnings

import numpy as np
import pytest
import reference
import torch
from hypothesis import given
from hypothesis import strategies as st
from models import padded, tiny, token_lists

import headwalk as hw
from headwalk.transport.tally import Tally

MODEL = tiny("llama")


def run(inputs, *stats, **options):
    return hw.profile(MODEL, inputs, stats=stats or None, per_input=True, progress=False, **options)


@pytest.mark.parametrize("queries, rows", [([2, 5], [2, 5]), (-1, [-1]), (slice(1, None), None)])
def test_queries_limit_the_rows(queries, rows):
    inputs = token_lists(11, 7)
    stats = [kind(queries=queries) for kind in (hw.Sinks, hw.Walk, hw.Transport, hw.Energy)]
    with hw.watch(MODEL, stats=stats, per_input=True) as probe:
        MODEL(**padded(inputs, "left"))
    parts = [reference.statistics(MODEL, [ids], rows=rows or list(range(1, len(ids)))) for ids in inputs]
    reference.assert_matches(
        probe.report(), {key: np.concatenate([part[key] for part in parts]) for key in parts[0]}
    )


def test_an_input_without_the_chosen_rows_is_left_out():
    inputs = token_lists(11, 4)
    stats = [kind(queries=8) for kind in (hw.Sinks, hw.Walk, hw.Transport, hw.Energy)]
    report = run(inputs, *stats)
    reference.assert_same(report, run(inputs[:1], *stats))
    assert all(report.count(key).max() == 1 for key in report)
    with pytest.raises(hw.InputError, match="no row"):
        run(inputs, hw.Sinks(queries=40))


def test_two_settings_share_a_run_through_prefixes():
    inputs = token_lists(12, 10)
    report = run(
        inputs,
        hw.Sinks(),
        hw.Sinks(threshold=0.15, prefix="low_"),
        hw.Transport(edges="uniform", prefix="u_"),
    )
    reference.assert_matches(
        report, reference.statistics(MODEL, inputs, threshold=0.15), reference.SINKS, "low_"
    )
    reference.assert_matches(
        report, reference.statistics(MODEL, inputs, uniform=True), reference.TRANSPORT, "u_"
    )
    with pytest.raises(hw.InputError, match="prefix"):
        run(inputs, hw.Sinks(), hw.Sinks(threshold=0.2))


def test_short_inputs_warn():
    with pytest.warns(hw.HeadwalkWarning, match=r"1 of 2 inputs are short \(9 tokens"):
        run(token_lists(9, 10), hw.Sinks(threshold=0.3))
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        run(token_lists(10), hw.Sinks(threshold=0.3))
        run(token_lists(9, 10))


@pytest.mark.parametrize("edges", ["attention", "uniform"])
def test_sampling_is_unbiased_and_knows_its_error(edges):
    inputs = token_lists(40)
    exact = run(inputs, hw.Transport(edges=edges, max_edges=820))
    assert exact.protocol["edges"] == "exact" and not exact.sampling_error("gram_diagonal").any()
    report = run(
        inputs, *(hw.Transport(edges=edges, max_edges=200, seed=s, prefix=f"{s}_") for s in range(100))
    )
    assert report.protocol["edges"] == "sampled"
    for key in reference.TRANSPORT:
        values = np.array([report[f"{seed}_{key}"] for seed in range(100)])
        stated = np.mean([report.sampling_error(f"{seed}_{key}") for seed in range(100)], 0)
        assert np.all(abs(values.mean(0) - exact[key]) < 4 * stated / 10)
        np.testing.assert_allclose(values.std(0), stated, rtol=0.25)


def test_sampling_does_not_depend_on_batching():
    inputs, stat = token_lists(40, 8, 25), hw.Transport(max_edges=100)
    alone = run(inputs[::-1], stat, batch_size=1)
    with hw.watch(MODEL, stats=[stat], per_input=True) as probe:
        MODEL(**padded(inputs, "left"))
    for key in reference.TRANSPORT:
        np.testing.assert_allclose(probe.report().per_input(key), alone.per_input(key)[::-1], rtol=1e-5)
        np.testing.assert_allclose(
            alone.per_input(key)[1], reference.statistics(MODEL, inputs[1:2])[key][0], rtol=1e-4
        )


class SelfAttention(hw.Statistic):
    averages_rows = True

    def update(self, connection):
        rows = connection.query_mask
        own = connection.pattern()[..., -rows.shape[1] :].diagonal(dim1=-2, dim2=-1)
        return {"self": (own * rows[:, None]).sum(-1) / rows.sum(-1, keepdim=True)}


def test_a_users_statistic_gets_labels_errors_and_decoding():
    with hw.watch(
        MODEL, stats=[SelfAttention(prefix="my_", queries=slice(1, None))], per_input=True
    ) as probe:
        output = MODEL.generate(torch.tensor(token_lists(6, 6)), max_new_tokens=4)
    dense = [
        [layer.A.diagonal(dim1=1, dim2=2)[:, 1:].mean(-1) for layer in reference.dense_layers(MODEL, ids)]
        for ids in output[:, :-1].tolist()
    ]
    reference.assert_matches(probe.report(), {"self": np.array(dense)}, prefix="my_")
    assert probe.report()["my_self"].dims == ("layer", "head")
    np.testing.assert_allclose(probe.report().stderr("my_self"), np.std(dense, 0, ddof=1) / 2**0.5, atol=1e-6)


def statistic(update, **options):
    return type("Mine", (hw.Statistic,), {"update": lambda self, connection: update(connection)})(**options)


def test_misbehaving_statistics_are_told_why():
    inputs = token_lists(10, 12)
    cases = {
        "one value per input": statistic(lambda c: {"a": torch.tensor(1.0)}),
        "dict of tensors": statistic(lambda c: c.walk()),
        "changed between batches": statistic(lambda c: {"a": c.energy()}),
        "never reads": statistic(lambda c: {"a": c.energy().sum(-1)}, queries=0),
        "non-finite": statistic(lambda c: {"a": c.energy().sum(-1) / 0}),
        "must define update": hw.Statistic(),
        "instances": hw.Sinks,
    }
    for cause, stat in cases.items():
        with pytest.raises(hw.InputError, match=cause):
            run(inputs, stat, batch_size=1)
    with (
        pytest.raises(hw.UnsupportedModelError, match="averages_rows"),
        hw.watch(MODEL, stats=[cases["changed between batches"]]),
    ):
        MODEL.generate(torch.tensor(inputs[:1]), max_new_tokens=2)


def test_built_in_statistics_also_take_a_connection():
    inputs = token_lists(10, 6)
    with hw.capture(MODEL) as captured:
        MODEL(**padded(inputs))
    values = hw.Energy().update(captured[1])
    np.testing.assert_allclose(
        values["transport_gain"], reference.statistics(MODEL, inputs)["transport_gain"][:, 1], rtol=1e-4
    )


@pytest.mark.parametrize(
    "make",
    [
        lambda: hw.Sinks(threshold=30),
        lambda: hw.Transport(edges="all"),
        lambda: hw.Walk(queries=[]),
        lambda: hw.Transport(max_edges=0),
        lambda: hw.Energy(queries=torch.tensor([0.5])),
    ],
)
def test_bad_settings_are_refused(make):
    with pytest.raises(hw.InputError):
        make()


@given(st.lists(st.floats(-1e3, 1e3), min_size=3, max_size=30), st.integers(0, 30))
def test_tallies_merge_to_the_plain_mean_and_error(values, cut):
    data = torch.tensor(values, dtype=torch.float64) + 1e6
    count, mean, stderr = Tally.of(data[:cut]).plus(Tally.of(data[cut:]), None).summary()
    assert count == len(values)
    np.testing.assert_allclose(
        [mean, stderr], [data.mean(), data.std() / len(values) ** 0.5], rtol=1e-9, atol=1e-8
    )
