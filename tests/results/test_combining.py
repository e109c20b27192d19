"""`merge` and `series` take only reports that belong together, and a trend in their findings passes a placebo."""

import json
import re

import numpy as np
import pytest
import torch
import xarray as xr
from folders import FIXTURES
from graph_models import Net, random_graphs
from models import tiny, token_lists

import headwalk as hw
from headwalk.results.arrays import summarised
from headwalk.results.merging import KEPT
from headwalk.results.series import Series
from headwalk.studies.comparisons.results import LengthSweep

MODEL, INPUTS = tiny("llama"), token_lists(12, 30, 10, 25, 11, 14)
CLAIM = re.compile(r"\b(rose|fell|clear change|earliest)\b")


def profile(inputs=INPUTS, model=MODEL, **options):
    return hw.profile(model, inputs, **{"stats": hw.Sinks(), "progress": False, **options})


def in_series(a, b, **options):
    return hw.series({0: a, 1: b}, **options)


def windowed(inputs, window):
    report = profile(inputs)
    report.data.attrs["window"] = window
    return report


@pytest.mark.parametrize("join", [hw.Report.merge, in_series])
def test_reports_that_were_cut_or_measured_in_other_ways_are_refused(join):
    first, second = INPUTS[:3], INPUTS[3:]
    with pytest.raises(hw.InputError, match=r"max_length \(None and 8\)"):
        join(profile(first), profile(second, max_length=8))
    with pytest.raises(hw.InputError, match=r"window \(16 and 32\)"):
        join(windowed(first, 16), windowed(second, 32))
    with pytest.raises(hw.InputError, match=r"basis \('residual' and 'stored'\)"):
        join(profile(first, stats=hw.Energy()), profile(second, stats=hw.Energy(basis="stored")))
    assert join(profile(first, max_length=8), profile(second, max_length=8)).protocol["max_length"] == 8


def test_merging_models_needs_an_opt_in_and_then_averages_them():
    a, b = profile(), profile(model=tiny("llama", seed=1))
    with pytest.raises(hw.InputError, match=r"its weights differed.*allow_different_models=True"):
        a.merge(b)
    merged = a.merge(b, allow_different_models=True)
    np.testing.assert_allclose(merged["entropy"], (a["entropy"] + b["entropy"]) / 2)
    assert "mix several models" in str(merged)
    with pytest.raises(hw.InputError, match="100% of the inputs"):
        a.merge(b, a, allow_different_models=True)


def test_a_series_takes_checkpoints_but_other_architectures_only_with_an_opt_in():
    later = tiny("llama", seed=1)
    later.name_or_path, later.config.pad_token_id = "checkpoint-500", 3
    start, checkpoint = profile(), profile(model=later)
    np.testing.assert_array_equal(in_series(start, checkpoint)["entropy"][1], checkpoint["entropy"])
    for model in (tiny("gpt2"), tiny("llama", hidden_size=64)):
        other = profile(model=model)
        with pytest.raises(hw.InputError, match=r"different models.*allow_different_models=True"):
            in_series(start, other)
        joined = in_series(start, other, allow_different_models=True)
        np.testing.assert_array_equal(joined["entropy"][1], other["entropy"])


def test_a_series_says_at_which_steps_an_edit_was_in_force():
    with hw.intervene(MODEL, hw.Temperature(2.0)):
        edited = profile()
    assert in_series(edited, profile()).protocol["edits"] == [f"{edited.protocol['edits'][0]} at step 0"]


def test_inputs_are_not_counted_twice(tmp_path):
    first = profile(INPUTS[:4])
    first.save(tmp_path / "first.json")
    with pytest.raises(hw.InputError, match=r"100% of the inputs.*allow_shared_inputs=True"):
        first.merge(first)
    with pytest.raises(hw.InputError, match="33% of the inputs"):
        hw.Report.load(tmp_path / "first.json").merge(profile(INPUTS[:2:-1], batch_size=1))
    with pytest.raises(hw.InputError, match="100% of the inputs"):
        first.merge(profile(INPUTS[4:])).merge(profile(INPUTS[5:]))
    twice, whole = first.merge(first, allow_shared_inputs=True), profile(INPUTS[:4] * 2)
    np.testing.assert_allclose(twice.stderr("entropy"), whole.stderr("entropy"), rtol=1e-4)


def test_graphs_and_released_files_are_not_counted_twice():
    model, graphs = Net("gps"), random_graphs(6, 8, 7, 9)
    with pytest.raises(hw.InputError, match="50% of the inputs"):
        profile(graphs[:2], model).merge(profile(graphs[1:], model))
    assert profile(graphs[:2], model).merge(profile(graphs[2:], model)).protocol["inputs"] == 4
    with pytest.raises(hw.InputError, match="100% of the inputs"):
        hw.Report.merge(*(hw.Report.load(FIXTURES / "report-v1.json") for _ in range(2)))


def test_a_large_corpus_keeps_a_bounded_sample_and_may_repeat_a_few_inputs():
    ids = torch.randint(3, 50, (2000, 6), generator=torch.Generator().manual_seed(0)).tolist()
    first = profile(ids[:1000], layers=0)
    assert len(first._input_digests) == KEPT
    assert first.merge(profile(ids[990:], layers=0)).protocol["inputs"] == 2010
    with pytest.raises(hw.InputError, match=r"[23]\d% of the inputs"):
        first.merge(profile(ids[700:], layers=0))


def test_continuations_of_one_prompt_are_different_inputs():
    reports = []
    for seed in (0, 1):
        torch.manual_seed(seed)
        with hw.watch(MODEL, stats=hw.Sinks()) as probe:
            MODEL.generate(torch.tensor(INPUTS[:1]), do_sample=True, max_new_tokens=4, min_new_tokens=4)
        reports.append(probe.report())
    assert hw.Report.merge(*reports).protocol["inputs"] == 2


def test_a_released_report_merges_only_with_the_stored_basis():
    old = hw.Report.load(FIXTURES / "report-v1.json")
    with pytest.raises(hw.InputError, match=r"basis \('stored' and 'residual'\)"):
        old.merge(profile(stats=None))
    stored = [hw.Sinks(threshold=0.3), hw.Walk(), hw.Transport(basis="stored"), hw.Energy(basis="stored")]
    new = profile(stats=stored, per_input=True)
    merged = old.merge(new)
    assert merged.keys() == old.keys()
    np.testing.assert_allclose(
        merged["connection_energy"], (2 * old["connection_energy"] + 6 * new["connection_energy"]) / 8
    )


def test_a_released_report_of_a_users_subclass_merges_only_with_the_stored_basis(tmp_path):
    class Mine(hw.Transport):
        pass

    class Own(hw.Energy):
        pass

    document = json.loads((FIXTURES / "report-v1.json").read_text())
    labels = document["protocol"]["statistics"]
    labels[2:] = labels[2].replace("Transport", "Mine"), labels[3].replace("Energy", "Own")
    (tmp_path / "old.json").write_text(json.dumps(document))
    old = hw.Report.load(tmp_path / "old.json")

    def new(basis):
        stats = [hw.Sinks(threshold=0.3), hw.Walk(), Mine(basis=basis), Own(basis=basis)]
        return profile(stats=stats, per_input=True)

    assert old.merge(new("stored")).protocol["inputs"] == 8
    with pytest.raises(hw.InputError, match="differ in their statistics"):
        old.merge(new("residual"))


def test_a_released_report_does_not_merge_across_a_change_of_definition():
    old = hw.Report.load(FIXTURES / "report-v2.json")
    spans = hw.AttentionTo(spans={"start": [0, 1], "later": slice(4, None, 1)})
    stats = [spans, hw.Sinks(threshold=0.3), hw.HeadWrites(basis="stored"), hw.MaxLogit(), hw.HeadRoles()]
    with pytest.raises(hw.InputError, match="definition of AttentionTo"):
        old.merge(profile(stats=stats))


def trend(kind, dim, values, template):
    """`values` is `[input, step or length, layer, head]`."""
    labels = {dim: [8, 16, 32, 64], "layer": range(3), "head": range(4)}
    scores = xr.DataArray(values, labels, ["input", *labels])
    data = summarised({"first_token_score": scores, "entropy": 5 * scores})
    return " ".join(kind(data.assign_attrs(template.protocol, inputs=len(values))).findings())


@pytest.mark.parametrize(
    ("kind", "dim", "inputs"), [(Series, "step", 3), (Series, "step", 30), (LengthSweep, "length", 8)]
)
def test_no_trend_is_claimed_where_only_the_inputs_differ(kind, dim, inputs):
    random, template = np.random.default_rng(0), profile(stats=hw.Sinks(threshold=0.3))
    # Every head sits at the sink threshold, where chance most often takes one over it.
    draws = random.beta(6, 14, (20, inputs, 4, 3, 4))
    assert sum(bool(CLAIM.search(trend(kind, dim, values, template))) for values in draws) <= 1
    grown = random.beta(60, 540, (inputs, 4, 3, 4))
    grown[:, 2:, 1, 2] += 0.7
    found = trend(kind, dim, grown, template)
    assert "moved most in head 1.2" in found and f"earliest at {dim} 32, in head 1.2" in found


def test_rounding_is_no_trend_and_a_change_of_length_is_named():
    with hw.intervene(MODEL, hw.Temperature(1e6)):
        a, b, longer = (
            profile(token_lists(*[length] * 6)[start::2]) for length, start in ((9, 0), (9, 1), (20, 0))
        )
    same = " ".join(in_series(a, b).findings())
    assert "entropy stayed at" in same and not CLAIM.search(same) and "length" not in same
    assert "mean length also went from 9 to 20" in " ".join(in_series(a, longer).findings())
