"""Short layers of one kind are checked and measured together. Each must still get its own numbers and verdicts."""

import random
from contextlib import nullcontext

import numpy as np
import pytest
import reference
import torch
from models import HOSTS, TEXT_FAMILIES, in_host, packed, padded, tiny, token_lists

import headwalk as hw
from headwalk.api import meter
from headwalk.engine import tiles
from headwalk.record import stacks

LAYERS = 5
INPUTS = token_lists(12, 7, 9)


def deep(family="llama", attention=None):
    """Its first call, which surveys each layer on its own, is behind it."""
    depth = {"n_layer": LAYERS} if family == "gpt2" else {"num_hidden_layers": LAYERS}
    if family in ("gemma2", "gemma3", "gpt_oss"):
        depth["layer_types"] = ["sliding_attention"] * 3 + ["full_attention"] * 2
    model = tiny(family, attention, **depth)
    hw.profile(model, INPUTS[:1], progress=False)
    return model


@pytest.fixture
def heights(monkeypatch):
    """How many layers were measured each time."""
    seen = []

    def measure_layers(options, layers, skipped, real=meter.measure_layers):
        seen.append(len(layers))
        return real(options, layers, skipped)

    monkeypatch.setattr(meter, "measure_layers", measure_layers)
    return seen


@pytest.mark.parametrize("family", TEXT_FAMILIES)
def test_a_stack_matches_the_dense_reference(family, heights):
    model = deep(family)
    heights.clear()
    report = hw.profile(model, INPUTS, batch_size=3, progress=False)
    reference.assert_matches(report, reference.statistics(model, INPUTS))
    # Learned sinks are one number for each head of a layer, which a stack has no place for.
    assert max(heights) == {"gemma2": 3, "gemma3": 3, "gpt_oss": 1}.get(family, LAYERS)


@pytest.mark.parametrize("host", HOSTS)
def test_every_host_stacks(host, heights):
    model = deep("gpt2", "eager")
    expected = reference.statistics(model, INPUTS)
    loaded = in_host(model, host)
    for _ in range(2):
        heights.clear()
        report = hw.profile(loaded, INPUTS, batch_size=3, progress=False)
    reference.assert_matches(report, expected)
    assert heights == [LAYERS]


def drawn_statistics(draw):
    queries = draw.choice([None, None, -1, slice(1, None)])
    basis = draw.choice(["residual", "stored"])
    every = [
        hw.Sinks(queries=queries),
        hw.Walk(queries=queries),
        hw.Walk(prefix="all_"),
        hw.Transport(
            basis=basis,
            queries=queries,
            max_edges=draw.choice([None, 40]),
            edges=draw.choice(["attention", "uniform"]),
        ),
        hw.Energy(basis=basis, queries=queries),
        hw.Energy(basis=basis, keys=slice(1, None), prefix="rest_"),
        hw.Received(queries=queries),
        hw.MaxLogit(),
        hw.Norms(queries=queries),
        hw.HeadWrites(),
        hw.AttentionTo({"first": 0, "next": slice(1, 4)}),
    ]
    return draw.sample(every, 7)


@torch.no_grad()
@pytest.mark.parametrize("seed", range(24))
def test_stacking_changes_no_number(seed, heights, monkeypatch):
    draw = random.Random(seed)
    family = draw.choice(["gpt2", "llama", "mistral", "neox", "gemma3"])
    model = deep(family, draw.choice(["sdpa", "eager"]))
    inputs = token_lists(*[draw.randint(5, 14) for _ in range(draw.randint(1, 3))], seed=seed)
    way = draw.choice(["call", "generate", "packed" if family == "llama" else "call"])
    edit = draw.choice([None, None, hw.Knockout(-1, 1), hw.Temperature(2), hw.AblateHeads([1], layers=2)])
    options = {
        "stats": drawn_statistics(draw),
        "layers": draw.choice([None, None, [0, 1, 3, 4]]),
        "max_rows": draw.choice([None, None, 6]),
        "examples": 2,
        "per_input": True,
    }
    monkeypatch.setattr(tiles, "CPU_TILE_ELEMENTS", draw.choice([2**9, 2**12, 2**20]))

    def report(budget):
        monkeypatch.setattr(stacks, "STACK_BUDGET", budget)
        heights.clear()
        with (
            nullcontext() if edit is None else hw.intervene(model, edit),
            hw.watch(model, **options) as probe,
        ):
            if way == "generate":
                model.generate(**padded(inputs, "left"), max_new_tokens=4, do_sample=False)
            else:
                model(**(padded(inputs) if way == "call" else packed([inputs])[0]))
        return probe.report()

    alone = report(0)
    assert set(heights) == {1}
    together = report(draw.choice([2**13, 2**20]))
    assert max(heights) > 1
    reference.assert_same(alone, together, rtol=1e-5)
    for key in {"entropy", "max_logit"} & set(alone.keys()):
        first, second = (own.top_tokens(key, head=[3, 1]) for own in (alone, together))
        assert list(first["position"]) == list(second["position"])


@torch.no_grad()
@pytest.mark.parametrize("part", ["v_proj", "o_proj"])
def test_only_the_layer_that_fails_a_check_loses_its_transport(part, heights):
    model = deep()
    getattr(model.model.layers[2].self_attn, part).register_forward_hook(lambda *call: call[2].tanh())
    heights.clear()
    with pytest.warns(hw.HeadwalkWarning, match=r"skipped in layers \[2\]"), hw.watch(model) as probe:
        model(**padded(INPUTS))
    assert heights == [LAYERS]
    assert np.isnan(probe.report()["transport_gain"].values).tolist() == [False, False, True, False, False]


@torch.no_grad()
@pytest.mark.parametrize("stats", [None, hw.Sinks()], ids=repr)
def test_a_non_finite_activation_is_blamed_on_its_own_layer_and_row(stats):
    model = deep()
    spoil = torch.tensor([1, torch.nan, 1])[:, None, None]
    model.model.layers[3].self_attn.v_proj.register_forward_hook(lambda *call: call[2] * spoil)
    with (
        pytest.raises(hw.InputError, match=r"Layer 3 has a non-finite .* in row 1"),
        hw.watch(model, stats=stats),
    ):
        model(**padded(INPUTS))


@torch.no_grad()
@pytest.mark.parametrize("layer", [0, 3])
def test_a_kernel_that_goes_wrong_in_one_layer_is_caught_in_that_layer(layer):
    from transformers import AttentionInterface
    from transformers.integrations.sdpa_attention import sdpa_attention_forward

    broken = []

    def attention(module, q, k, v, *arguments, **options):
        return sdpa_attention_forward(
            module, q * (1 + (module.layer_idx in broken)), k, v, *arguments, **options
        )

    AttentionInterface.register("sometimes_wrong", attention)
    model = deep("llama", "sometimes_wrong")
    broken.append(layer)
    with pytest.raises(hw.UnsupportedModelError, match=f"[Ll]ayer {layer}"), hw.watch(model):
        model(torch.tensor(token_lists(12, 12)))


def test_a_users_statistic_is_given_one_layer_at_a_time():
    seen = []

    class Counting(hw.Walk):
        def plan_sums(self, at):
            seen.append((at.layer, len(at.query_positions)))
            return super().plan_sums(at)

    model = deep()
    report = hw.profile(
        model, INPUTS, stats=[hw.Walk(), Counting(prefix="own_")], batch_size=3, progress=False
    )
    assert seen == [(layer, 3) for layer in range(LAYERS)]
    np.testing.assert_allclose(report["own_walk_drift"], report["walk_drift"], rtol=1e-5)
