"""`Distance` and `Coverage` on text, against the dense reference."""

import numpy as np
import pytest
import reach_reference as dense
import reference
import torch
from edit_cases import CASES
from edit_reference import edited_run
from hypothesis import given
from hypothesis import strategies as st
from measuring import streamed
from models import in_host, logits_of, packed, padded, tiny, token_lists
from synthetic import LargestTensor, random_call
from transformers import DynamicCache

import headwalk as hw
from headwalk.engine import row_parts, tiles

INPUTS = token_lists(41, 5, 19)
BUDGETS, SINKS = [2, 3, 8, 36, 100], 2


def stats(keys=None, **options):
    return [hw.Distance(keys=keys, **options), hw.Coverage(BUDGETS, SINKS, **options)]


def of_pattern(A, mask, rows=None, keys=None):
    return dense.distance(A, mask, rows=rows, keys=keys) | dense.coverage(A, mask, BUDGETS, SINKS, rows)


def expected(model, inputs=INPUTS, rows=lambda number, ids: None, keys=None):
    return [
        [of_pattern(layer.A, layer.A > 0, rows(n, ids), keys) for layer in reference.dense_layers(model, ids)]
        for n, ids in enumerate(inputs)
    ]


def profile(model, inputs=INPUTS, chosen=None, **options):
    return hw.profile(model, inputs, stats=chosen or stats(), per_input=True, progress=False, **options)


@pytest.mark.parametrize(
    "family, host",
    [(family, "transformers") for family in ("gpt2", "llama", "gemma2", "gpt_oss", "bert")]
    + [("gpt2", "bridge")],
)
@pytest.mark.parametrize("side", ["left", "right"])
def test_every_key_matches_the_dense_reference(monkeypatch, family, host, side):
    monkeypatch.setattr(tiles, "MAX_CPU_TILE_ROWS", 7)
    model = tiny(family)
    hosted = in_host(model, host)
    with hw.watch(hosted, stats=stats(), per_input=True) as probe:
        logits_of(hosted, padded(INPUTS, side))
    dense.assert_matches(probe.report(), expected(model))
    assert probe.report()["budget"].values.tolist() == BUDGETS


@given(
    lengths=st.lists(st.integers(1, 70), min_size=1, max_size=3),
    before=st.none() | st.integers(0, 40),
    after=st.sampled_from([0, 3, None]),
    left=st.booleans(),
    sinks=st.booleans(),
    temperature=st.sampled_from([None, 0.3]),
)
def test_any_band_and_padding_match(lengths, before, after, left, sinks, temperature):
    call, layers = random_call(
        lengths, before=before, after=after, left=left, sinks=sinks, temperature=temperature
    )
    values, _ = streamed([call], "torch", stats())
    for row, layer in enumerate(layers):
        for key, wanted in of_pattern(layer.A, layer.A > 0).items():
            found = values[key][row][..., : wanted.shape[-1]]
            np.testing.assert_allclose(found, wanted, rtol=1e-4, atol=1e-6, err_msg=key)


@pytest.mark.parametrize("form", ["one by one", "packed"])
def test_rows_and_keys_can_be_chosen_however_the_inputs_are_split(form):
    model = tiny("llama")
    chosen = stats(keys=slice(1, None), queries=hw.each([slice(30, None), -1, [0, 5]]))
    inputs, size = (packed([INPUTS])[0], None) if form == "packed" else (INPUTS, 1)
    report = profile(model, inputs, chosen, batch_size=size)
    rows = [range(30, 41), [4], [0, 5]]
    dense.assert_matches(report, expected(model, rows=lambda n, ids: rows[n], keys=range(1, 41)))
    np.testing.assert_allclose(report["attention_by_distance"].sum("distance"), 1, rtol=1e-6)


def test_the_window_is_the_one_that_recent_chooses():
    window = hw.recent(6) | slice(0, 2)
    chosen = [hw.Coverage(8, sinks=2), hw.AttentionTo({"window": window}), hw.Distance(keys=~window)]
    report = profile(tiny("llama"), chosen=chosen)
    np.testing.assert_allclose(report["window_mass"], report["attention_to"], rtol=1e-5)
    np.testing.assert_allclose(report["far_mass"].sel(budget=8), report["counted_attention"], rtol=1e-5)
    assert not report["attention_by_distance"].sel(distance=[0, 1, 2]).any()


def test_a_strong_sink_costs_the_other_keys_no_digits():
    class Sink(hw.Edit):
        def scores(self, scores, tile):
            return scores + 25.0 * (tile.key_positions == 0)[:, None, None]

    model = tiny("llama")
    (layer, _) = reference.dense_layers(model, INPUTS[0])
    with hw.intervene(model, Sink()):
        report = profile(model, INPUTS[:1], layers=0)
    A = (layer.A.log() + 25.0 * (torch.arange(41) == 0)).softmax(-1)
    dense.assert_matches(report, [[of_pattern(A, layer.A > 0)]])


@pytest.mark.parametrize("family, cache", [("llama", None), ("gemma2", None), ("llama", "static")])
@pytest.mark.parametrize("queries", [None, "generated"])
def test_they_follow_generation(family, cache, queries):
    """The second input's distances reach a new bin on the way."""
    model, prompts = tiny(family), token_lists(5, 14)
    batch = padded(prompts, "left")
    del batch["position_ids"]
    with hw.watch(model, stats=stats(queries=queries), per_input=True) as probe:
        tokens = model.generate(**batch, max_new_tokens=6, do_sample=False, cache_implementation=cache)
    texts = [ids + new[-6:-1].tolist() for ids, new in zip(prompts, tokens, strict=True)]
    rows = lambda n, ids: queries and range(len(prompts[n]), len(ids))  # noqa: E731
    dense.assert_matches(probe.report(), expected(model, texts, rows))


@torch.no_grad()
@pytest.mark.parametrize("new", [1, 3])
@pytest.mark.parametrize(
    "held",
    [[[0, 1, 9, 17, 18, 19]] * 2, [[0, 3, 4, 12, 17, 19], [1, 2, 4, 15, 18, 19]]],
    ids=["alike", "by head"],
)
def test_an_evicted_cache_goes_by_position(held, new):
    model, held = tiny("llama", "eager"), torch.tensor(held)
    ids, cache = torch.tensor(token_lists(20 + new)), DynamicCache()
    with hw.watch(model, stats=stats(queries=hw.each([range(20, 20 + new)])), per_input=True) as probe:
        model(ids[:, :20], past_key_values=cache)
        for layer in cache.layers:
            index = held[None, :, :, None].expand(-1, -1, -1, layer.keys.shape[3])
            layer.keys, layer.values = layer.keys.gather(2, index), layer.values.gather(2, index)
        positions = torch.arange(20, 20 + new)[None]
        output = model(ids[:, 20:], past_key_values=cache, position_ids=positions, output_attentions=True)
    keys = torch.cat([held.repeat_interleave(2, 0), positions.expand(4, -1)], 1)
    layers = []
    for pattern in output.attentions:
        A = torch.zeros(4, 20 + new, 20 + new, dtype=torch.float64)
        A[:, 20:].scatter_(2, keys[:, None].expand(-1, new, -1), pattern[0].double())
        layers.append(of_pattern(A, A > 0, rows=range(20, 20 + new)))
    dense.assert_matches(probe.report(), [layers])


@pytest.mark.parametrize("case", ["own pattern and states", "drop a whole row", "temperature"])
def test_they_describe_the_edited_run_beside_the_models_own_mask(case):
    model, (edits, specs) = tiny("llama"), CASES[case]
    inputs = token_lists(14, 9)
    with hw.intervene(model, *edits):
        report = profile(model, inputs)
    by_input = [
        [of_pattern(layer.A.detach(), np.tri(len(ids))) for layer in edited_run(model, ids, specs)[1]]
        for ids in inputs
    ]
    dense.assert_matches(report, by_input)


def test_a_long_input_is_split_by_kv_group_and_never_held_whole(monkeypatch):
    monkeypatch.setattr(tiles, "CPU_TILE_ELEMENTS", 2**13)
    monkeypatch.setattr(row_parts, "_CACHED_ENTRIES", 2**10)
    call, (layer,) = random_call([400])
    assert len(tiles.head_groups(call.attention)) == 2
    with LargestTensor() as largest:
        streamed([call], "torch", stats())
    assert largest.size < 400 * 400 * 4
    values, _ = streamed([call], "torch", stats())
    for key, wanted in of_pattern(layer.A, layer.A > 0).items():
        np.testing.assert_allclose(values[key][0][..., : wanted.shape[-1]], wanted, rtol=1e-4, atol=1e-6)


@given(
    st.lists(st.sampled_from([0.0, 1e-42, 0.25, -0.5]) | st.floats(0, 1, width=32), min_size=1, max_size=80),
    st.sets(st.integers(1, 90), min_size=1, max_size=4).map(sorted),
    st.sampled_from([torch.float32, torch.float64]),
    st.booleans(),
)
def test_the_largest_entries_are_exact_among_ties_by_numpy_and_by_torch(row, counts, dtype, by_torch):
    pattern = torch.tensor(row, dtype=dtype).view(1, 1, 1, -1).requires_grad_(by_torch)
    before = pattern.detach().clone()
    wanted = [sum(sorted(max(entry, 0) for entry in row)[-count:]) for count in counts]
    np.testing.assert_allclose(row_parts.largest_sums(pattern, counts).detach()[0, 0, 0], wanted, 1e-6, 1e-30)
    assert torch.equal(pattern, before)


def test_sampled_rows_estimate_every_key_within_its_error():
    model, inputs = tiny("llama"), token_lists(60, 50, 55)
    exact, sampled = (profile(model, inputs, max_rows=most) for most in (None, 24))
    assert sampled.protocol["rows"] == "sampled"
    for key in exact:
        gaps = abs(sampled[key] - exact[key])
        assert gaps.max() > 0 and (gaps <= 4 * sampled.sampling_error(key) + 1e-5).mean() > 0.95, key


def test_bins_merge_save_resume_and_sweep(tmp_path):
    """An input has a share of 0 in a bin that it is too short for, so every mean is over all the inputs."""
    model = tiny("gpt2")
    whole = profile(model)
    parts = [profile(model, [ids]) for ids in INPUTS]
    assert [part["distance"].values[-1] for part in parts] == [32, 4, 16]
    hw.Report.merge(*parts).save(tmp_path / "merged.json")

    def interrupted():
        yield from INPUTS[:2]
        raise KeyboardInterrupt

    options = {"batch_size": 1, "checkpoint": tmp_path / "run"}
    with pytest.raises(KeyboardInterrupt):
        profile(model, interrupted(), **options)
    for report in (hw.Report.load(tmp_path / "merged.json"), profile(model, iter(INPUTS), **options)):
        for name in whole.data:
            np.testing.assert_allclose(
                report.data[name], whole.data[name], rtol=1e-4, atol=1e-6, err_msg=name
            )
        assert report.findings() == whole.findings()
    sweep = hw.length_sweep(model, INPUTS[::2], lengths=[3, 12], stats=stats(), progress=False)
    for result in (sweep, hw.series({0: parts[1], 1: parts[0]})):
        np.testing.assert_allclose(
            result["attention_by_distance"].sum("distance", skipna=False), 1, rtol=1e-6
        )


def test_examples_name_the_rows_that_read_furthest():
    model = tiny("llama")
    report = profile(model, INPUTS[:1], examples=1)
    A = reference.dense_layers(model, INPUTS[0])[1].A
    by_row = (A[2].numpy() * dense.text_distances(41)).sum(-1)
    assert report.top_tokens("mean_distance", (1, 2))["position"].tolist() == [by_row.argmax()]
    far = [dense.coverage(A, A > 0, [8], SINKS, [row])["far_mass"][2, 0] for row in range(41)]
    assert report.top_tokens("far_mass", (1, 2), budget=8)["position"].tolist() == [np.argmax(far)]


def test_cross_attention_has_coverage_but_no_distance():
    model = tiny("t5", "eager")
    batch = {"input_ids": torch.tensor(INPUTS[2:]), "decoder_input_ids": torch.tensor(INPUTS[1:2])}
    with hw.watch(model, stats=stats()[1:], layers=3, per_input=True) as probe:
        A = model(**batch, output_attentions=True).cross_attentions[0][0].detach().double()
    dense.assert_matches(probe.report(), [[dense.coverage(A, A > 0, BUDGETS, SINKS)]])
    with pytest.raises(hw.NotApplicableError, match="cross-attention"), hw.watch(model, stats=hw.Distance()):
        model(**batch)


@pytest.mark.parametrize(
    "arguments, words",
    [
        (([],), "is empty"),
        ((0, 0), "at least 1"),
        (([2, 64],), "cannot hold sinks=4"),
        ((8, -1), "at least 0"),
    ],
)
def test_a_budget_must_hold_its_sinks(arguments, words):
    with pytest.raises(hw.InputError, match=words):
        hw.Coverage(*arguments)


@pytest.mark.parametrize("budgets", [0.5, [0.1, 0.25], "64", True, [True]])
def test_a_budget_is_a_whole_number(budgets):
    with pytest.raises(hw.InputError, match="budgets"):
        hw.Coverage(budgets, sinks=0)


def test_budgets_may_come_from_numpy_or_torch():
    for budgets in (np.array([16, 8, 8]), torch.tensor([8, 16]), range(8, 17, 8)):
        assert repr(hw.Coverage(budgets)) == "Coverage(budgets=[8, 16], sinks=4)"
    assert hw.Coverage(torch.tensor(8)).budgets == [8]
