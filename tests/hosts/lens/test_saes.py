"""sae-lens splices an SAE in by replacing a HookPoint. headwalk must see what a hook that did the same would show."""

from contextlib import ExitStack

import pytest
import torch
from models import attachments, bridge, tiny, token_lists
from reference import assert_same
from sae_lens import StandardSAE, StandardSAEConfig
from sae_lens.analysis.sae_transformer_bridge import SAETransformerBridge

import headwalk as hw

IDS = torch.tensor(token_lists(8, 8))
POINTS = ["hook_resid_pre", "hook_resid_mid", "hook_attn_out", "hook_mlp_out", "attn.hook_z", "attn.hook_v"]


@pytest.fixture
def model():
    return SAETransformerBridge._from_bridge(bridge(tiny("gpt2"))).requires_grad_(False)


def sae_at(model, point):
    torch.manual_seed(0)
    sae = StandardSAE(StandardSAEConfig(d_in=model.cfg.d_model, d_sae=48))
    sae.cfg.metadata.hook_name = f"blocks.0.{point}"
    return sae.requires_grad_(False)


def as_a_hook(model, sae):
    name = model._resolve_hook_name(sae.cfg.metadata.hook_name)
    return model.hooks([(name, lambda value, hook: sae(value.flatten(2)).view(value.shape))])


@pytest.mark.filterwarnings("ignore::headwalk.HeadwalkWarning")
@pytest.mark.parametrize("is_spliced_first", [True, False])
@pytest.mark.parametrize("point", POINTS)
def test_statistics_and_edits_follow_a_spliced_sae(model, point, is_spliced_first):
    sae, edits = sae_at(model, point), (hw.AblateHeads([1]), hw.Temperature(0.5))
    with as_a_hook(model, sae), hw.intervene(model, *edits), hw.watch(model) as hooked:
        expected = model(IDS)
    with hw.intervene(model, *edits):
        assert not torch.allclose(model(IDS), expected, atol=1e-3)
    before = attachments(model)
    with ExitStack() as stack:
        if is_spliced_first:
            stack.enter_context(model.saes([sae]))
        stack.enter_context(hw.intervene(model, *edits))
        spliced = stack.enter_context(hw.watch(model))
        found = model(IDS) if is_spliced_first else model.run_with_saes(IDS, saes=[sae])
    torch.testing.assert_close(found, expected)
    assert spliced.report().keys() == hooked.report().keys()
    assert_same(spliced.report(), hooked.report())
    assert attachments(model) == before


def test_watching_goes_on_once_the_sae_is_taken_out(model):
    with hw.watch(model) as plain:
        model(IDS)
    model.add_sae(sae_at(model, "attn.hook_z"))
    with hw.watch(model) as probe:
        model.reset_saes()
        model(IDS)
    assert_same(probe.report(), plain.report())


def test_a_direct_effect_is_refused_where_an_sae_rewrites_the_stream(model):
    with model.saes([sae_at(model, "hook_resid_post")]), hw.capture(model) as run:
        model(IDS)
        with pytest.raises(hw.NotApplicableError, match="layer 0"):
            run.logit_attribution(3)
