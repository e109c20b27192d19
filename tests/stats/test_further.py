import numpy as np
import operator_reference as dense
import pytest
import reference
import torch
from edit_cases import spec
from edit_reference import assert_close, edited_run
from hypothesis import given
from hypothesis import strategies as st
from models import HOSTS, in_host, logits_of, padded, tiny, tiny_tokenizer, token_lists
from synthetic import random_call, streamed

import headwalk as hw
from headwalk.engine import reversibility, tiles

INPUTS = [[5, 9, 7, 5, 9, 9, 3, 5, 7, 11], [8, 4, 8, 4, 6]]
FURTHER = [hw.Contribution(), hw.Norms(), hw.Bounds(), hw.Laplacian(), hw.HeadRoles()]
pytestmark = pytest.mark.filterwarnings("ignore:.*NaN defect")


def expected_for(model, inputs):
    runs = [reference.dense_layers(model, ids) for ids in inputs]
    table = [
        [dense.further(one) | dense.laplacian(one) | dense.roles(one.A, ids) for one in run]
        for run, ids in zip(runs, inputs, strict=True)
    ]
    return {
        key: np.array([[np.asarray(values[key]) for values in row] for row in table]) for key in table[0][0]
    }


@pytest.mark.parametrize("family", ["gpt2", "llama", "gemma2", "gpt_oss", "bert"])
@pytest.mark.parametrize("host", HOSTS)
def test_every_key_matches_the_dense_reference(monkeypatch, family, host):
    monkeypatch.setattr(tiles, "MAX_CPU_TILE_ROWS", 3)
    model = tiny(family)
    hosted = in_host(model, host)
    with hw.watch(hosted, stats=FURTHER, per_input=True) as probe:
        logits_of(hosted, padded(INPUTS, "left"))
    reference.assert_matches(probe.report(), expected_for(model, INPUTS))


def test_they_follow_cached_decoding_past_a_sliding_window():
    model = tiny("gemma2")
    with hw.watch(model, stats=FURTHER) as probe:
        tokens = model.generate(torch.tensor(INPUTS[:1]), max_new_tokens=4, do_sample=False)
    reference.assert_matches(probe.report(), expected_for(model, [tokens[0, :-1].tolist()]))


@pytest.mark.parametrize("direct", [True, False])
@pytest.mark.parametrize("reach", [None, 3])
def test_the_stationary_measure_by_either_solver(monkeypatch, direct, reach):
    monkeypatch.setattr(reversibility, "MAX_DIRECT_TOKENS", 99 * direct)
    call, layers = random_call(before=reach, after=reach, left=True)
    values, _ = streamed([call], "torch", [hw.Laplacian()])
    for row, layer in enumerate(layers):
        for key, expected in dense.laplacian(layer).items():
            assert values[key][row].item() == pytest.approx(expected.item(), rel=1e-4), key


@given(st.integers(0, 99), st.sampled_from([0, None]), st.sampled_from([None, 0.1, 20.0]), st.booleans())
def test_no_score_exceeds_its_spread_bound(seed, after, temperature, sinks):
    values, _ = streamed(
        [random_call(seed=seed, after=after, temperature=temperature, sinks=sinks)[0]],
        "torch",
        [hw.Sinks(), hw.Bounds()],
    )
    assert (values["sink_score"] <= values["spread_bound"] + 1e-6).all()
    assert not (values["spread_rules_out"] * (values["sink_score"] > 0.3 + 1e-6)).any()


def test_one_pass_sweeps_the_threshold():
    model, thresholds = tiny("gpt2"), [0.1, 0.25, 0.4]
    report = hw.profile(model, INPUTS, stats=[hw.Sinks(threshold=thresholds)], progress=False)
    assert report["first_token_sink_rate"].dims == ("layer", "head", "threshold")
    for threshold in thresholds:
        expected = reference.statistics(model, INPUTS, threshold=threshold)
        for key in ("sink_rate", "first_token_sink_rate"):
            np.testing.assert_allclose(report[key].sel(threshold=threshold), expected[key].mean(0))
    assert "Not shown" in str(report.merge(report, allow_shared_inputs=True))


def test_head_roles_equal_transformer_lens_on_gpt2(gpt2, gpt2_tokenizer):
    from models import bridge
    from transformer_lens.head_detector import detect_head

    hosted, text = bridge(gpt2, tokenizer=gpt2_tokenizer), "red fox, blue hen, red fox, blue hen, red fox"
    report = hw.profile(hosted, [text], stats=[hw.HeadRoles()], progress=False)
    for role in ("previous_token", "duplicate_token", "induction"):
        np.testing.assert_allclose(
            report[f"{role}_score"], detect_head(hosted, text, f"{role}_head"), rtol=1e-4, atol=1e-6
        )


@pytest.mark.parametrize("on", ["attention", "contributions"])
def test_contributions_and_rollout(on):
    model = tiny("gpt2")
    with hw.capture(model) as run:
        model(**padded(INPUTS))
    rolled = torch.eye(5, dtype=torch.float64)
    for number, layer in enumerate(reference.dense_layers(model, INPUTS[1])):
        assert_close(run[number].contributions()[1, :5, :5], dense.contributions(layer))
        step = layer.A.mean(0) if on == "attention" else dense.contributions(layer)
        rolled = (0.3 * torch.eye(5) + 0.7 * step / step.sum(1, keepdim=True)) @ rolled
    assert_close(run.rollout(on=on, residual=0.3)[1], torch.nn.functional.pad(rolled, (0, 5, 0, 5)))


def test_rollout_refuses_a_gap_in_the_layers():
    model = tiny("gpt2", n_layer=3)
    with hw.capture(model, layers=[0, 2]) as run:
        model(**padded(INPUTS))
    with pytest.raises(hw.InputError, match="consecutive"):
        run.rollout()


def test_the_sink_table_counts_what_the_patterns_show():
    model, counts = tiny("gpt2"), {}
    for ids in INPUTS:
        passed = (
            (torch.cat([layer.A.mean(1) for layer in reference.dense_layers(model, ids)]) > 0.2)
            .double()
            .mean(0)
        )
        for position, token in enumerate(ids):
            counts.setdefault((f"w{token}", token, position == 0), []).append(passed[position].item())
    table = hw.sink_tokens(model, INPUTS, threshold=0.2, tokenizer=tiny_tokenizer(), progress=False)
    expected = {
        key: (len(v), np.count_nonzero(v), pytest.approx(np.mean(v))) for key, v in counts.items() if any(v)
    }
    assert {tuple(row[:3]): tuple(row[3:]) for row in table.values} == expected and len(expected) > 2


@pytest.mark.parametrize("host", ["transformers", "bridge"])
@pytest.mark.parametrize("penalty", ["entropy", "energy"])
def test_penalties_have_the_dense_gradients(monkeypatch, host, penalty):
    monkeypatch.setattr(tiles, "MAX_CPU_TILE_ROWS", 4)
    model, inputs = tiny("qwen2"), token_lists(9, 4)
    hosted, edits = in_host(model, host), [spec("drop", keys=[1])]
    with hw.intervene(hosted, hw.AblateSink(1)), hw.capture(hosted, grad=True) as run:
        logits_of(hosted, padded(inputs, "left"))
    loss = 100 * getattr(run[1], penalty)().sum()

    def dense_loss(model):
        layers = [edited_run(model, ids, edits)[1][1].dense() for ids in inputs]
        if penalty == "entropy":
            return -100 * sum(torch.xlogy(layer.A, layer.A).sum().item() for layer in layers)
        return 100 * sum(reference.layer_statistics(layer)["connection_energy"] for layer in layers)

    inner = getattr(hosted, "original_model", hosted).model.layers
    names = [(0, "k_proj"), (1, "q_proj")] + [(1, "v_proj"), (1, "o_proj")] * (penalty == "energy")
    gradients = torch.autograd.grad(loss, [getattr(inner[n].self_attn, name).weight for n, name in names])
    with torch.no_grad():
        assert loss.item() == pytest.approx(dense_loss(model), rel=1e-4)
        for (n, name), gradient in zip(names, gradients, strict=True):
            ends = []
            for step in (1e-3, -1e-3):
                moved = tiny("qwen2").double()
                getattr(moved.model.layers[n].self_attn, name).weight.add_(step * gradient / gradient.norm())
                ends.append(dense_loss(moved))
            assert gradient.norm().item() == pytest.approx((ends[0] - ends[1]) / 2e-3, rel=2e-3), name


def test_penalties_stay_finite_where_attention_underflows():
    model = tiny("llama")
    with hw.intervene(model, hw.Temperature(1e-3)), hw.capture(model, grad=True) as run:
        model(**padded(INPUTS))
    (gradient,) = torch.autograd.grad(
        1e3 * (run[1].entropy().sum() + run[1].energy().sum()), model.model.embed_tokens.weight
    )
    assert gradient.isfinite().all()
    with pytest.raises(hw.InputError, match="no_grad"), torch.no_grad(), hw.capture(model, grad=True):
        model(**padded(INPUTS))
