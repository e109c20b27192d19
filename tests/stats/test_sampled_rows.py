import warnings

import numpy as np
import pytest
import reference
import torch
from edit_cases import CASES
from hypothesis import given
from hypothesis import strategies as st
from models import bridge, packed, padded, tiny, token_lists
from torch.utils.flop_counter import FlopCounterMode

import headwalk as hw
from headwalk.stats.rows import RowChoice, sampled_weights

QUIET = {"progress": False}
FURTHER = [hw.Contribution(), hw.HeadRoles(), hw.Bounds(), hw.Laplacian(), hw.Norms()]


def long_model(family="llama"):
    return tiny(family, **{"n_positions" if family == "gpt2" else "max_position_embeddings": 4096})


def watched(model, batch, **options):
    with torch.no_grad(), hw.watch(model, per_input=True, **options) as probe:
        model(**batch)
    return probe.report()


def misses(sample, exact):
    """How many sampling errors each value lies from the exact one."""
    gaps = {key: (abs(sample[key] - exact[key]), sample.sampling_error(key)) for key in exact}
    ratios = [(gap / error).where(gap > 1e-9, 0).values.ravel() for gap, error in gaps.values()]
    return np.concatenate(ratios)


@given(st.integers(2, 40), st.integers(1, 300), st.integers(0, 2**32))
def test_a_sample_has_as_many_rows_as_asked_and_stands_for_all(most, rows, seed):
    chosen = torch.rand(1, rows, generator=torch.Generator().manual_seed(seed)) < 0.8
    weights = sampled_weights(chosen, most, np.full((1, rows), seed, dtype=np.uint64))[0]
    assert (weights[0] > 0).sum() == min(most, chosen.sum()) and not weights[:, ~chosen[0]].any()
    torch.testing.assert_close(weights.sum(1), chosen.sum().double().expand(9))


def test_every_row_has_a_mean_weight_of_one():
    seeds = np.arange(20000, dtype=np.uint64)[:, None].repeat(50, 1)
    means = sampled_weights(torch.ones(seeds.shape, dtype=torch.bool), 9, seeds)[:, 0].mean(0)
    assert (means - 1).abs().max() < 0.07


def scored_on_other_half(sums):
    """`sums` is [head, set, key], with the estimate first. Its mirror image of a replicate leans on the other rows."""
    halves, others = sums[:, 1:], 2 * sums[:, :1] - sums[:, 1:]
    scores = [b.gather(-1, a.argmax(-1, keepdim=True)) for a, b in ((halves, others), (others, halves))]
    return torch.cat(scores, -1).mean((1, 2)).maximum(sums[:, 0, 0])


@pytest.mark.parametrize("backend", ["auto", "torch"])
@pytest.mark.parametrize("family", ["gpt2", "gpt_oss", "bert", "bloom"])
def test_the_estimate_is_the_dense_sum_under_the_samples_weights(family, backend, monkeypatch):
    drawn = []
    monkeypatch.setattr(
        "headwalk.stats.measurement.sampled_weights",
        lambda *given: drawn.append(sampled_weights(*given)) or drawn[-1],
    )
    model, inputs = tiny(family), token_lists(40, 23, 7)
    report = watched(model, padded(inputs), max_rows=10, backend=backend)
    for row, ids in enumerate(inputs):
        weights = drawn[0][row, 0, : len(ids)]
        for number, layer in enumerate(reference.dense_layers(model, ids)):
            layer = layer.in_basis()
            A, x, O, walk = layer.A, layer.x, layer.O, layer.A.mean(0) * weights[:, None]  # noqa: E741
            moved, square = torch.einsum("jd,ijde->ije", x, O), weights @ x.square().sum(-1)
            expected = {
                "sink_score": scored_on_other_half(drawn[0][row, :, : len(ids)] @ A) / len(ids),
                "entropy": -torch.xlogy(A, A).sum(-1) @ weights / len(ids),
                "walk_norm": (walk * A.mean(0)).sum().sqrt(),
                "gram_diagonal": (walk * O.square().sum((-1, -2))).sum() / walk.sum() / x.shape[1],
                "connection_energy": (walk * (x[:, None] - moved).square().sum(-1)).sum() / (2 * square),
                "dirichlet_energy": (walk * torch.cdist(x, x).square()).sum() / (2 * square),
            }
            for key, value in expected.items():
                np.testing.assert_allclose(report.per_input(key)[row, number], value, rtol=1e-4, err_msg=key)


def test_the_error_is_neither_too_small_nor_idle():
    model, stats = (
        long_model(),
        [hw.Sinks(), hw.Walk(), hw.Transport(max_edges=None), hw.Energy(), *FURTHER[:3]],
    )
    found = np.concatenate(
        [
            misses(*(hw.profile(model, [ids], stats=stats, max_rows=most, **QUIET) for most in (64, None)))
            for ids in token_lists(*[500] * 8)
        ]
    )
    assert (found <= 3).mean() > 0.93 and 0.4 < np.median(found[found > 0]) < 1


def test_the_sample_does_not_depend_on_batching_packing_or_the_host():
    model, inputs = tiny("llama"), token_lists(30, 9, 21)
    options = {
        "max_rows": 12,
        "stats": [hw.Sinks(), hw.Walk(), hw.Transport(max_edges=50), hw.Energy(), *FURTHER],
    }
    alone = hw.profile(model, inputs, batch_size=1, per_input=True, **options, **QUIET)
    others = [
        watched(model, padded(inputs, "left"), **options),
        watched(model, packed([inputs])[0], **options),
        hw.profile(bridge(model), inputs, per_input=True, **options, **QUIET),
    ]
    for other in others:
        reference.assert_same(alone, other)
        for key in alone:
            np.testing.assert_allclose(
                alone.sampling_error(key), other.sampling_error(key), rtol=1e-2, atol=2e-6
            )


def test_short_inputs_stay_exact_and_the_protocol_says_which():
    model, inputs = tiny("llama"), token_lists(12, 10)
    whole, sampled = (hw.profile(model, inputs, max_rows=most, **QUIET) for most in (12, 11))
    reference.assert_matches(whole, reference.statistics(model, inputs))
    assert (whole.protocol["rows"], sampled.protocol["rows"], sampled.protocol["max_rows"]) == (
        "exact",
        "sampled",
        11,
    )
    assert not whole.sampling_error("entropy").any() and sampled.sampling_error("entropy").all()
    assert "Rows sampled (max_rows=11)" in str(sampled)
    with pytest.raises(hw.InputError, match="max_rows"):
        whole.merge(sampled)
    for bad in (1, 0, -3):
        with pytest.raises(hw.InputError, match="max_rows"):
            hw.watch(model, max_rows=bad)


def test_errors_survive_merging_saving_and_resuming(tmp_path):
    model, inputs = tiny("llama"), token_lists(30, 25)
    options = {"max_rows": 8, "stats": hw.Sinks(threshold=[0.1, 0.3]), **QUIET}
    both = hw.profile(model, inputs, checkpoint=tmp_path / "run", **options)
    hw.profile(model, inputs[:1], **options).merge(hw.profile(model, inputs[1:], **options)).save(
        tmp_path / "r.json"
    )
    for other in (
        hw.Report.load(tmp_path / "r.json"),
        hw.profile(model, inputs, checkpoint=tmp_path / "run", **options),
    ):
        assert other.protocol["rows"] == "sampled"
        for key in both:
            np.testing.assert_allclose(
                other.sampling_error(key), both.sampling_error(key), rtol=1e-3, atol=2e-6
            )
    with pytest.raises(hw.HeadwalkError, match="max_rows"):
        hw.profile(model, inputs, checkpoint=tmp_path / "run", **{**options, "max_rows": None})


@pytest.mark.parametrize("batch_size", [1, 3])
def test_repeating_an_input_does_not_shrink_its_error(batch_size):
    model, inputs = tiny("llama"), token_lists(40)
    options = {"max_rows": 16, "stats": [hw.Sinks(), hw.Transport(max_edges=50)]}
    with hw.attach(model, **options) as handle:
        model(torch.tensor(inputs))
    once, often = handle.report(), hw.profile(model, inputs * 5, batch_size=batch_size, **options, **QUIET)
    for key in once:
        np.testing.assert_allclose(often.sampling_error(key), once.sampling_error(key), rtol=1e-3, atol=2e-6)


def test_generated_rows_join_a_sampled_prompt():
    model = long_model()
    with hw.watch(model, max_rows=64) as probe:
        output = model.generate(torch.tensor(token_lists(300)), max_new_tokens=80, do_sample=False)
    found = misses(probe.report(), hw.profile(model, output[:, :-1].tolist(), **QUIET))
    assert probe.report().protocol["lengths"]["total"] == 379 and (found <= 3).mean() > 0.9


@pytest.mark.parametrize("backend", ["auto", "torch"])
@pytest.mark.parametrize("case", CASES)
def test_a_few_rows_alone_equal_the_same_rows_of_a_whole_sweep(case, backend, monkeypatch):
    model, batch = tiny("llama"), padded(token_lists(9, 5), "left")
    kinds = (hw.Sinks, hw.Walk, hw.HeadRoles, hw.Bounds)

    def measure():
        with hw.intervene(model, *CASES[case][0]):
            return watched(model, batch, stats=[kind(queries=[1, 2, -1]) for kind in kinds], backend=backend)

    alone = measure()
    monkeypatch.setattr(
        hw.Statistic, "_row_choice", lambda stat, *_: RowChoice(stat.queries, visits_all=True)
    )
    reference.assert_same(alone, measure())


@pytest.mark.parametrize(
    "options", [{"max_rows": 32}, {"stats": [hw.Energy(queries=slice(-8, None))]}], ids=str
)
def test_the_work_is_linear_in_the_length(options):
    model = long_model()

    def added(length):
        counts, batch = [], {"input_ids": torch.tensor(token_lists(length))}
        for run in (lambda: watched(model, batch, backend="torch", **options),) * 2 + (
            lambda: model(**batch),
        ):
            with torch.no_grad(), FlopCounterMode(display=False) as counter:
                run()
            counts.append(counter.get_total_flops())
        return counts[1] - counts[2]

    assert 0 < added(2048) <= 4.2 * added(512)


def test_a_long_exact_run_mentions_the_option_once():
    model, inputs = long_model(), token_lists(4096, 4096)
    for most, expected in ((None, 1), (64, 0)):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            hw.profile(model, inputs, stats=hw.Sinks(), batch_size=1, max_rows=most, **QUIET)
        assert sum("max_rows=256" in str(warning.message) for warning in caught) == expected
