"""Hand-written, gated, latent and cross-attention."""

import head_reference
import numpy as np
import operator_reference
import pytest
import reference
import torch
from edit_cases import MATRIX, random_routing
from edit_reference import assert_close
from models import HOSTS, attachments, in_host, logits_of, padded, tiny, token_lists

import headwalk as hw

INPUTS, TARGETS = token_lists(9, 5), token_lists(4, 9, seed=1)
BY_HAND = ["bloom", "falcon", "falcon_alibi", "falcon_grouped", "gptj"]
NOT_ENERGY = reference.SINKS + reference.WALK + reference.TRANSPORT
# What the plain reference describes. tests/stats/test_gates.py has the rest.
APPLICABLE = {"deepseek": NOT_ENERGY, "qwen3_5": reference.SINKS + reference.WALK}
pytestmark = pytest.mark.filterwarnings("ignore:.*was skipped")


def batch_of(inputs, side="right"):
    return {name: part for name, part in padded(inputs, side).items() if name != "position_ids"}


@pytest.mark.parametrize("family", [*BY_HAND, *APPLICABLE])
@pytest.mark.parametrize("host", HOSTS)
def test_statistics_match_or_are_marked(family, host):
    # Falcon's two kernels disagree about ALiBi, and the reference is eager.
    model = tiny(family, "eager" if family == "falcon_alibi" else None)
    hosted, batch = in_host(model, host), batch_of(INPUTS)
    logits, before = logits_of(hosted, batch), attachments(model)
    with hw.watch(hosted, per_input=True) as probe:
        assert torch.equal(logits_of(hosted, batch), logits)
    report = probe.report()
    reference.assert_matches(report, reference.statistics(model, INPUTS), APPLICABLE.get(family))
    assert not report.protocol["skipped"]
    assert report.data["layer"].values.tolist() == ([1, 3] if family == "qwen3_5" else [0, 1])
    assert attachments(model) == before


@pytest.mark.parametrize("family", ["bloom", "falcon_grouped", "gptj", *APPLICABLE])
def test_cached_decoding(family):
    model = tiny(family)
    with hw.watch(model) as probe:
        tokens = model.generate(**batch_of(INPUTS, "left"), max_new_tokens=3, do_sample=False)
    whole = [ids + row[9:-1].tolist() for ids, row in zip(INPUTS, tokens, strict=True)]
    reference.assert_matches(probe.report(), reference.statistics(model, whole), APPLICABLE.get(family))


def with_first_value_zeroed(model):
    def zero(columns):
        return lambda module, args, output: output.index_fill(-1, columns, 0).where(
            torch.arange(output.shape[-2])[:, None] == 0, output
        )

    for value, columns, _ in reference.projections(model):
        value.register_forward_hook(zero(columns))
    return model


@pytest.mark.parametrize("family", [*BY_HAND, *APPLICABLE])
@pytest.mark.parametrize("host", HOSTS)
def test_edits(family, host):
    model = tiny(family, "eager" if family == "falcon_alibi" else None)
    hosted, batch = in_host(model, host), batch_of(INPUTS[:1])
    with hw.intervene(hosted, hw.AblateSink()):
        assert_close(
            logits_of(hosted, batch), with_first_value_zeroed(reference.in_float64(model))(**batch).logits
        )
    with hw.intervene(hosted, hw.Temperature(0.5), hw.Knockout(None, 1)), hw.capture(hosted) as run:
        logits_of(hosted, batch)
    sharpened = reference.dense_layers(model, INPUTS[0])[0].A.square().index_fill(2, torch.tensor([1]), 0)
    assert_close(run[run.layers[0]].pattern()[0], sharpened / sharpened.sum(-1, keepdim=True))
    edits = [
        hw.ScaleToken(1, 2.0),
        hw.AblateHeads([1]),
        hw.LowRankOV(2),
        hw.RouteHeads(MATRIX),
        random_routing(model)[0],
    ]
    for edit in edits:
        with (
            hw.intervene(hosted, edit),
            hw.intervene(model, edit) if hosted is not model else torch.no_grad(),
        ):
            logits = logits_of(hosted, batch)
            assert_close(logits, model(**batch).logits)
        assert (logits - model(**batch).logits).abs().max() > 0.01


def test_output_attentions_shows_an_edit_in_hand_written_attention():
    model = tiny("bloom")
    with hw.intervene(model, hw.AblateSink()):
        assert not model(**batch_of(INPUTS), output_attentions=True).attentions[1][..., 0].any()


def encoder_inputs(family):
    torch.manual_seed(0)
    return [
        {"input_ids": torch.tensor([ids])} if family == "t5" else {"input_features": torch.randn(1, 5, 14)}
        for ids in INPUTS
    ]


def whole_batch(family, sources):
    batch = (
        batch_of(INPUTS)
        if family == "t5"
        else {"input_features": torch.cat([one["input_features"] for one in sources])}
    )
    labels = padded(TARGETS)
    return {**batch, "labels": labels["input_ids"].masked_fill(labels["attention_mask"] == 0, -100)}


@torch.no_grad()
def dense_sites(model, source, target):
    """Encoder layers, then each decoder layer's self- and cross-attention."""
    model, seen = reference.in_float64(model), {}
    ends = reference.follow_norms(model)
    order = sorted(
        reference.projections(model),
        key=lambda p: [m for m in model.modules() if hasattr(m, "weight")].index(p[0]),
    )
    for value, _, out in order:
        value.register_forward_hook(lambda m, args, _: seen.update({m: args[0][0]}))
        out.register_forward_hook(lambda m, _, result: seen.update({m: result[0]}))
    source = {name: part.double() if part.is_floating_point() else part for name, part in source.items()}
    result = model(**source, labels=torch.tensor([target]), output_attentions=True)
    patterns = [
        *result.encoder_attentions,
        *(A for pair in zip(result.decoder_attentions, result.cross_attentions, strict=True) for A in pair),
    ]
    return [
        reference.DenseLayer(
            A[0].double(),
            seen[value],
            *reference.head_weights(value, columns, out, A.shape[1]),
            seen[out],
            is_cross=n in (3, 5),
            ends=ends(value),
        )
        for n, ((value, columns, out), A) in enumerate(zip(order, patterns, strict=True))
    ]


def assert_sites_match(report, model, sources, targets):
    for row, (source, target) in enumerate(zip(sources, targets, strict=True)):
        sites = dense_sites(model, source, target)
        for number, (site, previous) in enumerate(
            zip(sites, [None, sites[0], None, None, sites[2], sites[3]], strict=True)
        ):
            expected = reference.layer_statistics(site, previous)
            seen = (site.A > 0).any(0).double()
            uniform = (seen / seen.sum(1, keepdim=True)).mean(0)
            expected |= {
                "first_token_chance": uniform[0].numpy(),
                "sink_chance": uniform[site.A.mean(1).argmax(1)].numpy(),
            }
            for key in report:
                actual = np.atleast_1d(report.per_input(key)[row, number])
                wanted = np.full(actual.shape, np.nan)
                wanted[: np.size(expected.get(key, 0))] = expected.get(key, np.nan)
                np.testing.assert_allclose(actual, wanted, rtol=1e-4, atol=1e-6, err_msg=f"{key} {number}")


@pytest.mark.parametrize("family", ["t5", "whisper"])
@pytest.mark.parametrize("host", HOSTS)
def test_encoder_decoders(family, host):
    # The bridge cannot wrap a Whisper whose two halves have different numbers of heads.
    options = {"encoder_attention_heads": 4} if (family, host) == ("whisper", "bridge") else {}
    model, sources = tiny(family, **options), encoder_inputs(family)
    report = hw.profile(in_host(model, host), [whole_batch(family, sources)], per_input=True, progress=False)
    assert "layers [3, 5]: it is cross-attention" in report.protocol["skipped"]["Energy"]
    assert len(set(report.data["module"].values)) == 6
    assert_sites_match(report, model, sources, TARGETS)


@pytest.mark.parametrize("host", HOSTS)
def test_heads_and_spans_in_an_encoder_decoder(host):
    model, sources = tiny("t5"), encoder_inputs("t5")
    stats = [hw.AttentionTo({"early": [1, 2]}), hw.HeadWrites(), hw.Received()]
    report = hw.profile(
        in_host(model, host), [whole_batch("t5", sources)], stats=stats, per_input=True, progress=False
    )
    for row, (source, target) in enumerate(zip(sources, TARGETS, strict=True)):
        for number, site in enumerate(dense_sites(model, source, target)):
            rows = list(range(site.A.shape[1]))
            expected = {key: part.mean(-1) for key, part in head_reference.span_rows(site, [[1, 2]]).items()}
            expected |= head_reference.writes(site, rows) | head_reference.received(site.A, site.A > 0, rows)
            for key in report:
                found = report.per_input(key)[row, number]
                found = found.dropna("position") if "position" in found.dims else found
                np.testing.assert_allclose(found, expected.get(key, np.nan), 1e-4, 1e-6, err_msg=key)


@pytest.mark.parametrize("family", BY_HAND)
def test_heads_and_spans_in_hand_written_attention(family):
    model, stats = tiny(family, "eager"), [hw.AttentionTo({"early": [1, 2]}), hw.HeadWrites()]
    report = hw.profile(model, INPUTS, stats=stats, per_input=True, progress=False)
    for row, ids in enumerate(INPUTS):
        for number, layer in enumerate(reference.dense_layers(model, ids)):
            expected = {key: part.mean(-1) for key, part in head_reference.span_rows(layer, [[1, 2]]).items()}
            for key, value in (expected | head_reference.writes(layer, list(range(len(ids))))).items():
                np.testing.assert_allclose(report.per_input(key)[row, number], value, 1e-4, 1e-6, err_msg=key)


def test_t5_generation_and_text_alone():
    model = tiny("t5")
    with hw.watch(model, per_input=True) as probe:
        tokens = model.generate(**batch_of(INPUTS), max_new_tokens=4, do_sample=False)
    assert_sites_match(probe.report(), model, encoder_inputs("t5"), tokens[:, 1:].tolist())
    with pytest.warns(hw.HeadwalkWarning, match="decoder needs"):
        report = hw.profile(model, INPUTS, progress=False)
    np.testing.assert_allclose(report["entropy"][:2], probe.report()["entropy"][:2], rtol=1e-4)
    with pytest.raises(hw.InputError, match="decoder needs"):
        hw.profile(model, INPUTS, layers=[3], progress=False)


@pytest.mark.parametrize("family", ["t5", "whisper"])
def test_cross_attention_is_captured_and_edited(family):
    model, source = tiny(family), encoder_inputs(family)[0]
    batch, site = {**source, "labels": torch.tensor(TARGETS[:1])}, dense_sites(model, source, TARGETS[0])[3]
    with hw.capture(model) as run:
        model(**batch)
    assert_close(run[3].output()[0], site.output)
    assert_close(run[3].contributions()[0], operator_reference.contributions(site))
    with pytest.raises(hw.NotApplicableError, match="cross-attention"):
        _ = run[3].generator
    with hw.intervene(model, hw.AblateSink(), hw.CrossHeadRouting(model)):
        assert_close(model(**batch).logits, with_first_value_zeroed(tiny(family))(**batch).logits)
    with hw.intervene(model, hw.Knockout(-1, -1, layers=3)), hw.capture(model, layers=3) as run:
        model(**batch)
    assert_close(
        run[3].pattern()[0, :, -1, :-1], site.A[:, -1, :-1] / site.A[:, -1, :-1].sum(-1, keepdim=True)
    )
    result = hw.compare(model, hw.Temperature(2, layers=5), [batch], progress=False)
    assert (result["walk_distance"] > 0).values.tolist() == [False] * 5 + [True]
