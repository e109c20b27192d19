import numpy as np
import pytest
import reference
import torch
from models import (
    FAMILIES,
    HOSTS,
    TEXT_FAMILIES,
    VOCAB,
    bridge,
    build,
    in_host,
    logits_of,
    padded,
    tiny,
    token_lists,
)

import headwalk as hw

SMALL = dict(
    vocab_size=VOCAB,
    hidden_size=32,
    num_hidden_layers=2,
    num_attention_heads=4,
    intermediate_size=40,
    pad_token_id=0,
)


def ragged_batch(family, side="right"):
    if family == "vit":
        images = torch.randn(3, 3, 12, 12, generator=torch.Generator().manual_seed(0))
        return list(images), {"pixel_values": images}
    sequences = token_lists(12, 3, 9, 1)
    return sequences, padded(sequences, side)


@pytest.mark.parametrize("host", HOSTS)
@pytest.mark.parametrize("family", FAMILIES)
def test_statistics_match_the_reference_and_logits_are_untouched(family, host):
    model = tiny(family)
    inputs, batch = ragged_batch(family)
    wrapped = in_host(model, host)
    before = logits_of(wrapped, batch)
    with hw.watch(wrapped, per_input=True) as probe:
        during = logits_of(wrapped, batch)
    assert torch.equal(before, during)
    reference.assert_matches(probe.report(), reference.statistics(model, inputs))
    reference.assert_same(hw.profile(wrapped, inputs, batch_size=2, progress=False), probe.report())


@pytest.mark.parametrize("family", TEXT_FAMILIES)
def test_left_padding_under_eager_attention(family):
    model = tiny(family, "eager")
    inputs, batch = ragged_batch(family, "left")
    with hw.watch(model, per_input=True) as probe:
        model(**batch)
    reference.assert_matches(probe.report(), reference.statistics(model, inputs))


@pytest.mark.parametrize("family", TEXT_FAMILIES)
def test_compatibility_mode_has_the_raw_models_report_and_its_own_stored_weights(family):
    model = tiny(family)
    folded = bridge(model, compatibility=True)
    inputs = token_lists(11, 6)
    report = hw.profile(folded, inputs, per_input=True, progress=False)
    # With no pre-norm, BERT is measured as stored, and TransformerLens centres its W_O.
    keys = reference.SINKS + reference.WALK if family == "bert" else None
    reference.assert_matches(report, reference.statistics(model, inputs), keys)
    stats = [hw.Sinks(), hw.Walk(), hw.Transport(basis="stored"), hw.Energy(basis="stored")]
    report = hw.profile(folded, inputs, stats=stats, per_input=True, progress=False)

    def from_cache(ids):
        _, cache = folded.run_with_cache(torch.tensor([ids]))
        for index, block in enumerate(folded.blocks):
            A = cache[f"blocks.{index}.attn.hook_pattern"][0].double()
            V = block.attn.W_V.detach().double()
            x = cache[f"blocks.{index}.attn.v.hook_in"][0].double()
            yield reference.DenseLayer(
                A, x, V.repeat_interleave(4 // len(V), 0), block.attn.W_O.detach().double(), None, None
            )

    reference.assert_matches(report, reference.stack_statistics([list(from_cache(ids)) for ids in inputs]))


@pytest.mark.parametrize(
    "name", ["GraniteForCausalLM", "Starcoder2ForCausalLM", "CohereForCausalLM", "RobertaForMaskedLM"]
)
def test_an_unlisted_family_that_is_built_the_same_way_works(name):
    model = build(name, **SMALL, **({} if "Roberta" in name else {"num_key_value_heads": 2}))
    inputs = token_lists(10, 5)
    reference.assert_matches(hw.profile(model, inputs, progress=False), reference.statistics(model, inputs))


def test_a_family_that_clamps_its_values_gets_no_transports():
    model = build("OlmoForCausalLM", **SMALL, clip_qkv=0.5)
    inputs = token_lists(10)
    with pytest.warns(hw.HeadwalkWarning, match="was skipped"):
        report = hw.profile(model, inputs, progress=False)
    reference.assert_matches(report, reference.statistics(model, inputs), reference.SINKS)
    assert set(report.protocol["skipped"]) == {"Transport", "Energy"}
    with pytest.raises(hw.HeadwalkError, match="clamp"):
        report["gram_diagonal"]
    with pytest.raises(hw.NotApplicableError, match="Transport does not apply to layer 0"):
        hw.profile(model, inputs, stats=[hw.Transport()], progress=False)


def test_learned_sinks_show_as_row_mass_below_one():
    report = hw.profile(tiny("gpt_oss"), token_lists(10), progress=False)
    assert np.all(report["row_mass"] < 0.99)


@pytest.mark.parametrize("host", ["transformers", "bridge"])
@pytest.mark.parametrize("family", FAMILIES)
def test_heads_rebuild_the_output(family, host):
    model = tiny(family)
    inputs, batch = ragged_batch(family)
    wrapped = in_host(model, host)
    with hw.capture(wrapped, layers=[1]) as run:
        logits_of(wrapped, batch)
    dense = reference.dense_layers(model, inputs[2])[1]
    n = len(dense.x)
    torch.testing.assert_close(run[1].output()[2, :n].double(), dense.output, rtol=1e-4, atol=1e-4)
    torch.testing.assert_close(run[1].pattern()[2, :, :n, :n].double(), dense.A, rtol=1e-4, atol=1e-5)
    assert run[1].q.shape[:2] == (len(inputs), 4)
