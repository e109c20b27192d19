"""A sink must stand above what uniform attention would give it, under the same mask and over the same rows."""

import networkx as nx
import numpy as np
import pytest
import reference
import torch
from graph_models import Net, as_data
from models import packed, padded, tiny, token_lists

import headwalk as hw

QUIET = {"progress": False}
INPUTS = token_lists(3, 9, 6, 14)


def by_the_rule(model, ids, rows):
    """Each key as [layer, ...], with the mask read off the dense pattern."""
    values = []
    for layer in reference.dense_layers(model, ids):
        seen = (layer.A > 0).double()
        scores, chance = (part[:, rows].mean(1) for part in (layer.A, seen / seen.sum(-1, keepdim=True)))
        passed = ((scores > 0.3) & (scores > 1.5 * chance)).double()
        values.append(
            {
                "first_token_chance": chance[0, 0],
                "sink_chance": chance.gather(1, scores.argmax(1, keepdim=True))[:, 0],
                "first_token_sink_rate": passed[:, 0],
                "sink_rate": passed.mean(0).max(),
            }
        )
    return {key: np.array([layer[key].numpy() for layer in values]) for key in values[0]}


def expected(model, inputs, rows=slice(None)):
    each = [by_the_rule(model, ids, rows) for ids in inputs]
    return {key: np.array([one[key] for one in each]) for key in each[0]}


def watched(model, run, **options):
    with torch.no_grad(), hw.watch(model, stats=hw.Sinks(**options), per_input=True) as probe:
        run()
    return probe.report()


@pytest.mark.parametrize("family", ["gpt2", "gemma3", "bert"])
@pytest.mark.parametrize("rows", [None, [-1], [1, 2]], ids=str)
def test_the_default_rule_matches_the_dense_one(family, rows):
    model = tiny(family)
    want = expected(model, INPUTS, rows or slice(None))
    assert 0 < want["sink_rate"].mean() < 1
    reference.assert_matches(watched(model, lambda: model(**padded(INPUTS, "left")), queries=rows), want)


@pytest.mark.parametrize("by", ["positions", "mask"])
def test_each_document_of_a_packed_row_has_its_own_chance_level(by):
    model = tiny("llama")
    report = watched(model, lambda: model(**packed([INPUTS], by)[0]))
    reference.assert_matches(report, expected(model, INPUTS))


def test_the_chance_level_follows_decoding_through_a_sliding_cache():
    model, outputs = tiny("gemma3"), []
    report = watched(
        model,
        lambda: outputs.append(model.generate(torch.tensor(INPUTS[:1]), max_new_tokens=7, do_sample=False)),
    )
    reference.assert_matches(report, expected(model, outputs[0][:, :-1].tolist()))


def test_an_irregular_mask_sets_the_chance_level():
    model, seen = tiny("llama"), torch.rand(9, 9, generator=torch.Generator().manual_seed(0)) < 0.4
    seen = (seen | torch.eye(9, dtype=torch.bool)).tril()
    seen[:, 0] = True
    mask = torch.zeros(1, 1, 9, 9).masked_fill(~seen, torch.finfo(torch.float32).min)
    report = watched(model, lambda: model(torch.tensor(INPUTS[1:2]), attention_mask=mask))
    np.testing.assert_allclose(report["first_token_chance"], (1 / seen.sum(1)).mean(), rtol=1e-6)


def untrained(family):
    """With the library's own initial weights, under which attention is nearly uniform."""
    model = tiny(family)
    torch.manual_seed(0)
    return type(model)(model.config).eval()


def assert_no_sink(report):
    assert not report["sink_rate"].any()
    found = " ".join(report.findings())
    assert "is a sink" not in found and "sink_ablation" not in found and not report.protocol["notes"]


@pytest.mark.parametrize("family", ["gpt2", "llama", "mistral", "bert"])
def test_an_untrained_model_has_no_sink_at_any_length(family):
    model = untrained(family)
    for lengths in ([1] * 3, [2] * 3, [5] * 3, [9] * 3, [1, 3, 18, 60]):
        assert_no_sink(hw.profile(model, token_lists(*lengths), stats=hw.Sinks(), **QUIET))


@pytest.mark.parametrize("kind", ["gps", "gat"])
def test_uniform_attention_on_a_graph_has_no_sink(kind):
    net, graphs = Net(kind), [as_data(nx.star_graph(n), n) for n in (1, 2, 7)]
    with hw.intervene(net, hw.Temperature(1e9)):
        report = hw.profile(net, graphs, stats=hw.Sinks(), **QUIET)
    assert report["sink_score"].max() > 0.3 and not report["sink_rate"].any()
    np.testing.assert_allclose(report["sink_chance"], report["sink_score"], rtol=1e-4)
    assert "is a sink" not in " ".join(report.findings())


def test_a_number_is_used_as_given_and_the_rules_agree_from_18_tokens():
    model = untrained("gpt2")
    with pytest.warns(hw.HeadwalkWarning, match="Leave out threshold="):
        short = hw.profile(model, token_lists(9, 9), stats=hw.Sinks(threshold=0.3), **QUIET)
    assert short["first_token_sink_rate"].all() and "uniform attention can pass" in " ".join(short.findings())
    stats = [hw.Sinks(), hw.Sinks(threshold=0.3, prefix="given_")]
    long = hw.profile(tiny("gpt2"), token_lists(*[18] * 16), stats=stats, per_input=True, **QUIET)
    assert long["first_token_sink_rate"].any()
    for key in ("first_token_sink_rate", "sink_rate"):
        np.testing.assert_array_equal(long.per_input(key), long.per_input(f"given_{key}"))


@pytest.mark.parametrize("family", ["llama", "bert"])
def test_a_sample_does_not_inflate_the_top_score_and_its_interval_covers(family):
    model, inputs = tiny(family, max_position_embeddings=256), token_lists(*[256] * 32)
    estimates, covered, within_error = [], [], []
    for start in range(0, 32, 4):
        exact, sampled = (
            hw.profile(model, inputs[start : start + 4], stats=hw.Sinks(), max_rows=most, **QUIET)
            for most in (None, 32)
        )
        truth, bounds = exact["sink_score"], sampled.interval("sink_score")
        estimates.append(sampled["sink_score"].sum() / truth.sum())
        covered.append((bounds.sel(bound="low") <= truth) & (truth <= bounds.sel(bound="high")))
        within_error.append(abs(sampled["sink_score"] - truth) <= 2 * sampled.sampling_error("sink_score"))
        assert (sampled["sink_score"] >= sampled["first_token_score"] - 1e-9).all()
    assert 0.85 < np.mean(estimates) < 1.05 and np.mean(covered) > 0.9 and np.mean(within_error) > 0.9


def test_the_default_rule_runs_on_the_same_kernels_as_a_number():
    model, inputs = tiny("llama"), token_lists(40, 33)
    reports = [hw.profile(model, inputs, stats=hw.Sinks(threshold=t), **QUIET) for t in (None, 0.3)]
    assert reports[0].protocol["backend"] == reports[1].protocol["backend"]
