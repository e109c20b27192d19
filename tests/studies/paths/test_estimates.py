"""`patch_paths` beside the dense reference, which has a separate input for each receiver."""

import numpy as np
import pytest
import torch
import xarray as xr
from edit_reference import assert_close
from models import (
    HOSTS,
    OTHERS,
    TEXT_FAMILIES,
    attachments,
    bridge,
    in_host,
    packed,
    padded,
    tiny,
    token_lists,
)
from path_cases import (
    FAMILIES,
    INPUTS,
    SOURCES,
    assert_effects_are,
    assert_paths_match,
    lead,
    patched_paths,
)
from path_reference import Split
from work import Work

import headwalk as hw
from headwalk.captures.stream import stream_of
from headwalk.hosts import find_host
from headwalk.studies.paths import estimates, moments, slopes

PAIRS = list(zip(INPUTS, SOURCES, strict=True))
MODEL = tiny("llama")


def effects(*arguments, **options):
    return torch.tensor(patched_paths(*arguments, **options)["path_effect"].values).nan_to_num()


@pytest.mark.parametrize("host", HOSTS)
@pytest.mark.parametrize("family", FAMILIES)
def test_gradients_and_exact_values_match_the_reference(family, host):
    model = tiny(family)
    assert_paths_match(model, in_host(model, host), None, verify=2)


@pytest.mark.parametrize(
    ("family", "host"),
    [*((family, "transformers") for family in FAMILIES), *(("neox", host) for host in HOSTS[1:])],
)
def test_integrated_gradients_match_the_reference(family, host):
    model = tiny(family)
    assert_paths_match(model, in_host(model, host), 2, padded(INPUTS, "left"), padded(SOURCES), verify=0)


@pytest.mark.parametrize("seed", range(3))
def test_drawn_inputs_in_three_layers_and_in_chunks(seed, monkeypatch):
    monkeypatch.setattr(slopes, "_CPU_ENTRIES", 2**11)
    monkeypatch.setattr(estimates, "_RUNS_AT_ONCE", 2)
    monkeypatch.setattr(moments, "_ENTRIES", 1)
    model = tiny(["gpt2", "qwen3", "neox"][seed], "eager" if seed else None, seed, num_hidden_layers=3)
    inputs, sources = token_lists(7, 4, 6, seed=seed), token_lists(7, 4, 6, seed=seed + 9)
    # A shared prefix is skipped, and so is a whole input that is its own source.
    sources[0][:3], sources[1] = inputs[0][:3], inputs[1]
    result, split = patched_paths(model, inputs, sources, steps=3, per_input=True), Split(model)
    assert_effects_are(
        result, [split.estimates(*pair, lead, 3) for pair in zip(inputs, sources, strict=True)]
    )
    each = result.per_input("path_effect")
    xr.testing.assert_allclose(result["path_effect"], each.mean("input"))
    xr.testing.assert_allclose(result.stderr("path_effect"), each.std("input", ddof=1) / 3**0.5)


def test_every_path_is_verified_exactly_though_the_runs_take_shortcuts():
    model = tiny("gpt2", n_head=1, n_layer=3)
    assert_paths_match(model, model, None, verify=1000)


@pytest.mark.parametrize(
    "family", [*TEXT_FAMILIES, *(name for name in OTHERS if name not in ("t5", "whisper"))]
)
def test_estimates_are_the_slopes_of_exact_patches_in_every_family(family):
    model = tiny(family).double()
    # Its grouped products have no float64.
    model.set_experts_implementation("eager")
    try:
        stream_of(find_host(model))
    except hw.NotApplicableError:
        with pytest.raises(hw.NotApplicableError, match="cannot be split into senders"):
            patched_paths(model)
        return
    # The source differs so little that first order is all there is.
    table = model.get_input_embeddings().weight.data
    nudge = torch.randn(table.shape[1], generator=torch.Generator().manual_seed(0))
    table[9] = table[8] + 3e-4 * table[8].std() * nudge
    result = patched_paths(model, [[3, 8, 4, 7, 8]], [[3, 9, 4, 7, 9]], method="gradient", verify=12)
    verified = result.paths.dropna()
    assert_close(torch.tensor(verified["effect"].values), verified["exact"].values.copy(), 2e-2)


def test_kl_is_from_the_inputs_own_predictions():
    split, wanted = Split(MODEL), []
    for pair in PAIRS:
        before = split.run(pair[0]).logits.log_softmax(-1)

        def divergence(logits, before=before):
            return (before.exp() * (before - logits.log_softmax(-1))).sum(-1).mean()

        wanted.append(split.estimates(*pair, divergence, 2))
    assert_effects_are(patched_paths(MODEL, metric="kl", steps=2, per_input=True), wanted)


@pytest.mark.parametrize("steps", [None, 2])
def test_log_prob_counts_the_paths_at_its_answers_tokens(steps):
    split, answers, wanted = Split(MODEL), [[7, 8], [20, 21, 22]], []
    for (ids, source), answer in zip(PAIRS, answers, strict=True):

        def log_prob(logits, answer=answer):
            return logits[-len(answer) - 1 : -1].log_softmax(-1)[range(len(answer)), answer].sum()

        wanted.append(split.estimates(ids + answer, source + answer, log_prob, steps))
    options = {"steps": steps} if steps else {"method": "gradient"}
    result = patched_paths(MODEL, metric=hw.log_prob(answers), per_input=True, verify=1, **options)
    assert_effects_are(result, wanted)
    path = result["path_sender"].item(), result["path_receiver"].item()
    both = ids + answer, source + answer
    exact = log_prob(split.patching(*both, path)) - log_prob(split.run(both[0]).logits)
    assert_close(torch.tensor(result.per_input("exact").values[-1, 0]), exact)


def test_packed_rows_and_other_batch_sizes_give_the_same():
    wanted = effects(MODEL, metric="loss", steps=2)
    assert_close(effects(MODEL, metric="loss", steps=2, batch_size=1), wanted)
    assert_close(effects(MODEL, packed([INPUTS])[0], packed([SOURCES])[0], metric="loss", steps=2), wanted)


def test_processed_weights_give_the_same():
    model = tiny("gpt2")
    assert_close(effects(bridge(model, compatibility=True), steps=2), effects(model, steps=2))


def test_half_precision_is_near():
    assert_close(effects(tiny("llama").bfloat16(), steps=2), effects(MODEL, steps=2), 0.1)


def test_the_model_is_left_as_it_was_even_in_inference_mode():
    before = attachments(MODEL)
    with torch.inference_mode():
        found = effects(MODEL, steps=1), effects(MODEL, method="gradient")
    assert_close(found[0], effects(MODEL, steps=1))
    assert_close(found[1], effects(MODEL, method="gradient"))
    assert attachments(MODEL) == before
    assert all(weight.requires_grad and weight.grad is None for weight in MODEL.parameters())


def test_edits_to_the_scores_and_to_z_are_part_of_the_model():
    edited = tiny("llama")
    attention = edited.model.layers[1].self_attn
    attention.q_proj.weight.data /= 2
    attention.o_proj.weight.data[:, : attention.head_dim] = 0
    with hw.intervene(MODEL, hw.Temperature(2.0, layers=1), hw.AblateHeads([(1, 0)])):
        result = patched_paths(MODEL, steps=2, verify=2)
    wanted = patched_paths(edited, steps=2, verify=2)
    for key in ("path_effect", "exact"):
        assert_close(torch.tensor(result[key].values).nan_to_num(), np.nan_to_num(wanted[key].values))
    assert "Temperature" in result.protocol["edits"][0] and not wanted.protocol["edits"]


@pytest.mark.parametrize("method", ["gradient", "integrated"])
def test_changes_that_belong_to_no_path_are_refused(method):
    model = tiny("llama")
    with (
        hw.intervene(model, hw.ScaleToken(0, 2.0, layers=1)),
        pytest.raises(hw.InputError, match="to no path"),
    ):
        patched_paths(model, method=method)
    attention = model.model.layers[1].self_attn
    for module, what in ((attention.k_proj, "q, k or v"), (attention.o_proj, "input of mlp 1")):
        # It spares the few tokens from which the model's structure is found.
        handle = module.register_forward_hook(lambda _, args, out: out * (1 + (out.shape[1] == 9)))
        with pytest.raises(hw.UnsupportedModelError, match=what):
            patched_paths(model, method=method)
        handle.remove()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"metric": "kl", "method": "gradient"}, "vanishes.*method='integrated'"),
        ({"method": "exact"}, "integrated"),
        ({"steps": 0}, "at least 1"),
        ({"verify": -1}, "verify is how many"),
        ({"verify": True}, "verify is how many"),
        ({"sources": None}, "one source for each input"),
        ({"sources": "mean"}, "one source for each input"),
        ({"sources": SOURCES[::-1]}, "same length.$"),
        ({"curve": [0]}, "curve is True, or the numbers of paths"),
        ({"curve": [10**6]}, "this model has only 1"),
        ({"curve": True, "inputs": INPUTS[:1], "sources": SOURCES[:1]}, "at least two inputs"),
        ({"metric": lambda logits, batch: logits[:, 0].argmax(-1).float()}, "has no gradient"),
        ({"metric": lambda logits, batch: logits[:, 0, 0] * 0}, "gradient is zero"),
        ({"metric": lambda logits, batch: (logits[:, 0, 0] * 0).sqrt()}, "gradient is NaN or infinite"),
    ],
)
def test_refusals(options, message):
    with pytest.raises(hw.InputError, match=message):
        patched_paths(MODEL, **{"steps": 1} | options)


def test_a_divergence_of_the_users_own_is_refused_by_gradient():
    ids = torch.tensor(INPUTS[:1])
    before = MODEL(ids).logits.detach()[:, -1].softmax(-1)
    with pytest.raises(hw.InputError, match=r"vanishes.*method='integrated'"):
        patched_paths(
            MODEL,
            ids,
            ids.flip(1),
            method="gradient",
            metric=lambda logits, batch: -(before * logits[:, -1].log_softmax(-1)).sum(-1),
        )


def test_no_tensor_grows_with_the_square_of_the_length_or_holds_all_senders(monkeypatch):
    monkeypatch.setattr(slopes, "_CPU_ENTRIES", 2**15)
    model, length = tiny("llama", max_position_embeddings=1024), 1024
    ids = torch.randint(3, 40, (2, 1, length), generator=torch.Generator().manual_seed(0))
    with Work() as work:
        result = patched_paths(model, *ids, steps=1)
    assert work.largest < 4 * length * result["sender"].size * model.config.hidden_size < 4 * length**2


def test_a_checkpoint_keeps_no_inputs_own_effects(tmp_path):
    sizes = []
    for count in (4, 24):
        inputs, sources = (token_lists(*[5] * count, seed=seed) for seed in (0, 1))
        result = patched_paths(MODEL, inputs, sources, method="gradient", checkpoint=tmp_path / f"{count}")
        sizes.append((tmp_path / f"{count}").stat().st_size)
    # That is under a byte for each path of each further input.
    assert sizes[1] - sizes[0] < 20 * len(result.paths)
    with pytest.raises(KeyError, match="per_input=True"):
        result.per_input("path_effect")
