"""What the findings say of `Distance` and `Coverage`: of planted heads, and of attention with no structure."""

import pytest
import torch
from models import padded, tiny, token_lists

import headwalk as hw

LONG = token_lists(120, 100, 110)


class Planted(hw.Edit):
    """Head 0 reads the token before, 1 the first token and a little of that, 2 the tenth token, and 3 all alike."""

    def scores(self, scores, tile):
        keys = tile.key_positions[:, None].expand_as(scores[:, 0])
        is_previous = keys == tile.query_positions[:, :, None] - 1
        heads = [60.0 * is_previous, 60.0 * (keys == 0) + 57.0 * is_previous, 60.0 * (keys == 9), 0.0 * keys]
        return torch.stack(heads, 1).masked_fill(~tile.mask, torch.finfo(scores.dtype).min)


def long_model(family="llama"):
    return tiny(family, max_position_embeddings=256)


def findings(model, inputs, *stats, **options):
    return " ".join(hw.profile(model, inputs, stats=list(stats), progress=False, **options).findings())


def planted(inputs, *stats):
    model = long_model()
    with hw.intervene(model, Planted()):
        return findings(model, inputs, *stats, layers=0)


def without_structure(scale):
    """Uniform attention at a scale of 0, and random attention otherwise."""
    model = long_model()
    for layer in model.model.layers:
        layer.self_attn.q_proj.weight.data *= scale
    return model


def sentence(text, words):
    return next(part for part in text.split(". ") if words in part)


@pytest.mark.parametrize("inputs", [LONG, LONG[:1]])
def test_planted_heads_are_named_as_streaming_or_as_needing_the_far_context(inputs):
    text = planted(inputs, hw.Coverage([16, 24, 64]))
    assert "2 of 4 heads are streaming heads: a window of the first 4 and the last 12 keys" in text
    assert "heads 0.0 (" in sentence(text, "The least falls") and "and 0.1 (" in sentence(
        text, "The least falls"
    )
    assert "1 of 4 heads needs the far context" in text and "in head 0.2 (" in sentence(
        text, "The most falls"
    )
    assert "1 of 4 heads spreads attention so evenly" in text and "in head 0.3 (" in text
    assert (
        "At a budget of 24, 2 of 4 heads are streaming heads, and 1 of 4 heads needs the far context" in text
    )
    assert "too few keys to judge budget 64" in text


def test_a_sink_is_not_called_far_reaching():
    text = planted(LONG, hw.Distance())
    assert "2 of 4 heads are local" in text and "0.1 (1.000" in sentence(text, "shortest")
    assert "1 of 4 heads is far-reaching" in text and "head 0.2 (" in sentence(text, "longest")
    assert "1 of 4 heads has a mean_distance that attention on the first token inflates: head 0.1 has" in text
    recommended = planted(LONG, hw.Distance(keys=slice(1, None)))
    assert "With keys=slice(1, None" in recommended and "inflates" not in recommended


@pytest.mark.parametrize("scale", [0, 0.1, 1])
@pytest.mark.parametrize("length", [1, 2, 5, 9, 17, 45, 200])
def test_attention_with_no_structure_has_no_streaming_local_or_far_reaching_head(scale, length):
    text = findings(
        without_structure(scale), token_lists(*[length] * 4), hw.Distance(), hw.Coverage([16, 64])
    )
    for claim in ("local, with", "far-reaching, with", "streaming head:", "streaming heads:", "inflates"):
        assert claim not in text
    assert ("too few keys to judge budgets 16 and 64" in text) == (length < 45)
    if scale < 1:
        assert "the far context:" not in text


def test_short_inputs_are_covered_but_show_no_streaming_head():
    model = long_model()
    with hw.intervene(model, Planted()):
        report = hw.profile(model, token_lists(18, 12), stats=hw.Coverage(16), progress=False)
    assert report["window_mass"].min() > 0.95
    assert "streaming" not in " ".join(report.findings()) and "too few keys" in report.findings()[0]


def test_a_sliding_layers_mask_makes_no_head_local_or_streaming():
    text = findings(long_model("gemma3"), LONG, hw.Distance(), hw.Coverage(16))
    assert "The rows in layer 0 see too few keys to judge budget 16" in text
    assert "local, with" not in text and "No head is a streaming head" in text


def test_an_encoder_is_not_judged_by_a_window():
    text = findings(tiny("bert"), token_lists(60, 60), hw.Coverage(8))
    assert "not causal in layers 0 and 1" in text and "far context" not in text


def test_generated_rows_are_judged_though_their_prompt_is_not_counted():
    model, batch = long_model(), padded(LONG[:1])
    stats = [hw.Coverage(64, queries=slice(115, None)), hw.Coverage(8, sinks=0, prefix="bare_")]
    with hw.intervene(model, Planted()), hw.watch(model, stats=stats, layers=0) as probe:
        model.generate(batch["input_ids"], attention_mask=batch["attention_mask"], max_new_tokens=4)
    text = " ".join(probe.report().findings())
    assert "2 of 4 heads are streaming heads: a window of the first 4 and the last 60 keys" in text
    assert "begin 'bare_': On these inputs, 1 of 4 heads is a streaming head: a window of the last 8" in text
