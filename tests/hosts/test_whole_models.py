"""Models with several towers, other ways in, or layers that cannot be measured: each is measured or named."""

import copy
import math

import numpy as np
import pytest
import reference
import torch
import transformers as tf
from models import _COMMON, VOCAB, attachments, build, padded, tiny, token_lists
from torch import nn
from torch_geometric.data import Data
from torch_geometric.nn import AGNNConv, GATConv

import headwalk as hw

INPUTS = token_lists(13, 11)
IDS = torch.tensor(INPUTS[:1])
_VISION = dict(
    hidden_size=16,
    num_hidden_layers=2,
    num_attention_heads=2,
    intermediate_size=20,
    image_size=16,
    patch_size=4,
)
PIXELS = torch.randn(3, 3, 16, 16, generator=torch.Generator().manual_seed(0))


def first_scores(attentions):
    return torch.stack([A[..., 0].mean((0, 2)) for A in attentions]).detach()


@pytest.fixture(scope="module")
def clip():
    return build(
        "CLIPModel",
        "eager",
        text_config=dict(_COMMON, num_attention_heads=2, eos_token_id=2),
        vision_config=_VISION,
    )


def test_a_whole_clip_has_both_towers_with_the_text_first(clip):
    report = hw.profile(clip, [{"input_ids": IDS, "pixel_values": PIXELS[:1]}], progress=False)
    text = clip.text_model(IDS, output_attentions=True).attentions
    vision = clip.vision_model(PIXELS[:1], output_attentions=True).attentions
    np.testing.assert_allclose(report["first_token_score"], first_scores([*text, *vision]), rtol=1e-4)
    assert report.protocol["unmeasured"] == {} and report.protocol["notes"] == []
    assert (report.protocol["inputs"], report.protocol["lengths"]["total"]) == (1, 13)
    with hw.capture(clip) as run:
        clip(IDS, PIXELS)
    assert [len(run[layer].pattern()) for layer in run] == [1, 1, 3, 3]


def test_one_tower_of_clip_is_measured_and_edited(clip):
    with hw.watch(clip) as probe:
        plain = clip.get_image_features(PIXELS, output_attentions=True)
    with pytest.warns(hw.HeadwalkWarning, match=r"Layers \[0, 1\] never ran"):
        report = probe.report()
    np.testing.assert_allclose(report["first_token_score"][2:], first_scores(plain.attentions), rtol=1e-4)
    assert report.protocol["inputs"] == 3 and len(report.protocol["unmeasured"]) == 2
    with hw.intervene(clip, hw.AblateSink()):
        assert not first_scores(clip.get_image_features(PIXELS, output_attentions=True).attentions).any()


def test_an_experiment_on_clip_studies_its_text(clip):
    pair = {"input_ids": IDS, "pixel_values": PIXELS[:1]}
    whole, alone = (
        hw.norm_sweep(model, inputs, target=3, factors=[4], progress=False)
        for model, inputs in ((clip, [pair]), (clip.text_model, IDS))
    )
    np.testing.assert_allclose(whole["token_score"], alone["token_score"], rtol=1e-5)
    assert list(whole.protocol["unmeasured"]) == ["vision_model"]
    with pytest.raises(hw.InputError, match=r"model\.vision_model"):
        hw.norm_sweep(clip, PIXELS, progress=False)
    assert hw.norm_sweep(clip.vision_model, PIXELS, factors=[4], progress=False).protocol["inputs"] == 3


def llava():
    return build(
        "LlavaForConditionalGeneration",
        "eager",
        text_config=dict(_COMMON, model_type="llama"),
        vision_config=dict(_VISION, model_type="clip_vision_model"),
        image_token_id=VOCAB - 1,
    )


def test_llava_generates_in_a_batch_up_to_each_rows_end():
    model = llava()
    ids = torch.tensor([[5, *[VOCAB - 1] * 16, last] for last in (7, 9)])
    options = dict(max_new_tokens=6, do_sample=False, suppress_tokens=[VOCAB - 1])
    eos = int(model.generate(ids, pixel_values=PIXELS[:2], **options)[0, -4])
    with hw.watch(model, per_input=True) as together:
        model.generate(ids, pixel_values=PIXELS[:2], eos_token_id=eos, **options)
    with hw.watch(model, per_input=True) as apart:
        for row in range(2):
            model.generate(ids[row, None], pixel_values=PIXELS[row, None], eos_token_id=eos, **options)
    with pytest.warns(hw.HeadwalkWarning, match="vision_tower"):
        together, apart = together.report(), apart.report()
    assert together.protocol["lengths"]["min"] < together.protocol["lengths"]["max"]
    reference.assert_same(together, apart)


def test_llava_names_its_tower():
    model = llava()
    with pytest.warns(hw.HeadwalkWarning, match="Not measured: model.vision_tower"):
        report = hw.profile(model, [[5] * 12], progress=False)
    assert list(report.protocol["unmeasured"]) == ["model.vision_tower"]
    with hw.watch(model) as probe, hw.watch(model.model.vision_tower) as tower:
        model.get_image_features(PIXELS)
    with pytest.raises(hw.InputError, match=r"To measure model\.vision_tower, pass that part"):
        probe.report()
    assert tower.report().protocol["inputs"] == 3


def test_a_direct_forward_counts_once():
    model = tiny("bert").bert
    before, batch = attachments(model), padded(INPUTS)
    with hw.watch(model) as direct:
        model.forward(**batch)
    assert direct.report().protocol["inputs"] == 2 and attachments(model) == before
    reference.assert_matches(direct.report(), reference.statistics(tiny("bert"), INPUTS))
    with hw.intervene(model, hw.AblateSink()):
        edited = model.forward(**batch)[0]
        assert torch.equal(edited, model(**batch)[0])
    assert not torch.allclose(edited, model(**batch)[0])


class OnTop(nn.Module):
    def __init__(self):
        super().__init__()
        self.bert, self.top = tiny("bert").bert, nn.MultiheadAttention(32, 2, batch_first=True)

    def forward(self, input_ids, attention_mask):
        states = self.bert(input_ids, attention_mask)[0]
        return self.top(states, states, states)[0]


def test_a_layer_on_top_of_bert_is_named():
    model = OnTop()
    with pytest.warns(hw.HeadwalkWarning, match="Not measured: top"):
        report = hw.profile(model, INPUTS, progress=False)
    assert list(report.protocol["unmeasured"]) == ["top"] and "Not measured: top" in str(report)
    with hw.watch(model.top) as probe:
        model(IDS, torch.ones_like(IDS))
    assert probe.report().protocol["lengths"]["total"] == 13


class Renamed(OnTop):
    def forward(self, words):
        return self.bert(words)[0]


def test_profile_calls_a_wrapper_by_its_own_signature():
    with pytest.warns(hw.HeadwalkWarning, match="Not measured: top"):
        report = hw.profile(Renamed(), INPUTS, per_input=True, progress=False)
    reference.assert_matches(report, reference.statistics(tiny("bert"), INPUTS))


class TwoKinds(nn.Module):
    def __init__(self):
        super().__init__()
        self.known, self.other = GATConv(4, 2, heads=2), AGNNConv()

    def forward(self, x, edge_index):
        return self.other(self.known(x, edge_index), edge_index)


def test_an_unknown_graph_layer_is_named():
    graph = Data(torch.randn(12, 4), torch.ones(12, 12).nonzero().T)
    with pytest.warns(hw.HeadwalkWarning, match="Not measured: other.*EdgeAttention"):
        assert list(hw.profile(TwoKinds(), [graph], progress=False).protocol["unmeasured"]) == ["other"]


def test_a_decoder_that_is_not_given_its_mask_by_name():
    sizes = {
        f"{half}_{name}": 2
        for half in ("encoder", "decoder")
        for name in ("layers", "attention_heads", "ffn_dim")
    }
    model = build(
        "FSMTModel",
        "eager",
        d_model=8,
        src_vocab_size=VOCAB,
        tgt_vocab_size=VOCAB,
        langs=["a", "b"],
        pad_token_id=0,
        **sizes,
    )

    def batch(inputs):
        own = {name: padded(inputs)[name] for name in ("input_ids", "attention_mask")}
        return own | {f"decoder_{name}": part for name, part in own.items()}

    with hw.watch(model, stats=hw.Sinks()) as together:
        model(**batch(INPUTS), use_cache=False)
    with hw.watch(model, stats=hw.Sinks()) as apart:
        for ids in INPUTS:
            model(**batch([ids]), use_cache=False)
    reference.assert_same(together.report(), apart.report())
    # With its cache on, FSMT drops the decoder's mask.
    with (
        pytest.raises(hw.UnsupportedModelError, match="attends to one that attention_mask marks"),
        hw.watch(model, stats=hw.Sinks()),
    ):
        model(**batch(INPUTS), use_cache=True)


def test_a_hybrids_other_blocks_are_named():
    report = hw.profile(tiny("qwen3_5"), INPUTS, stats=[hw.Sinks()], progress=False)
    assert list(report.protocol["unmeasured"]) == ["model.layers.0", "model.layers.2"]


@pytest.mark.parametrize("layers", [None, 0])
def test_swins_windows_are_not_inputs(layers):
    model = build(
        "SwinModel",
        "eager",
        image_size=16,
        patch_size=2,
        embed_dim=8,
        depths=[1, 1],
        num_heads=[2, 2],
        window_size=4,
    )
    with pytest.raises(hw.UnsupportedModelError, match="12 separate rows where the model was given 3 inputs"):
        hw.profile(model, PIXELS, layers=layers, progress=False)
    report = hw.profile(model, PIXELS, layers=1, progress=False)
    expected = first_scores(model(PIXELS, output_attentions=True).attentions[1:])
    np.testing.assert_allclose(report["first_token_score"], expected, rtol=1e-4)
    assert report.protocol["inputs"] == 3


@pytest.fixture(scope="module")
def qwen_tower():
    from transformers.models.qwen2_5_vl import modeling_qwen2_5_vl as qwen

    config = tf.Qwen2_5_VLVisionConfig(
        depth=2,
        hidden_size=16,
        intermediate_size=20,
        num_heads=2,
        patch_size=2,
        temporal_patch_size=1,
        window_size=8,
        out_hidden_size=8,
        fullatt_block_indexes=[1],
    )
    torch.manual_seed(0)
    model = qwen.Qwen2_5_VisionTransformerPretrainedModel(config).eval()
    for parameter in model.parameters():
        parameter.data += 0.25 * torch.randn_like(parameter)
    return model, qwen


@torch.no_grad()
def qwen_layers(model, qwen, patches, grid):
    """One image's dense layers, with the windows as a mask."""
    layers, model = [], copy.deepcopy(model)
    ends = reference.follow_norms(model)

    def note(module, args, kwargs, output):
        x = args[0].double()
        q, k, _ = module.qkv(args[0]).view(len(x), 3, 2, -1).unbind(1)
        q, k = (
            t.double().transpose(0, 1)
            for t in qwen.apply_rotary_pos_emb_vision(q, k, *kwargs["position_embeddings"])
        )
        window = torch.repeat_interleave(kwargs["cu_seqlens"].diff())
        A = (q @ k.mT / math.sqrt(8)).masked_fill(window[:, None] != window, -math.inf).softmax(-1)
        weights = reference.head_weights(module.qkv, torch.arange(32, 48), module.proj, 2)
        layers.append(
            reference.DenseLayer(A, x, *(w.double() for w in weights), output, ends=ends(module.qkv))
        )

    for block in model.blocks:
        block.attn.register_forward_hook(note, with_kwargs=True)
    model(patches, grid)
    return layers


def test_qwens_vision_tower_is_measured_by_image(qwen_tower):
    model, qwen = qwen_tower
    grid, patches = torch.tensor([[1, 4, 8], [1, 6, 4]]), torch.randn(56, 12)
    plain = model(patches, grid).pooler_output
    with hw.watch(model, per_input=True) as probe:
        assert torch.equal(model(patches, grid).pooler_output, plain)
    images = zip(patches.split([32, 24]), grid[:, None], strict=True)
    expected = reference.stack_statistics([qwen_layers(model, qwen, *image) for image in images])
    reference.assert_matches(probe.report(), expected)
    batch = {"pixel_values": patches, "image_grid_thw": grid}
    reference.assert_matches(hw.profile(model, [batch], per_input=True, progress=False), expected)
    for edit in (hw.AblateSink(mode="renormalize"), hw.ScaleToken("random", 4.0), hw.Temperature(0.5)):
        with hw.intervene(model, edit):
            together = model(patches, grid).pooler_output
            alone = model(patches[32:], grid[1:]).pooler_output
        torch.testing.assert_close(together[8:], alone, atol=1e-4, rtol=1e-4)
        assert not torch.allclose(together, plain, atol=1e-3)


class ByHead(nn.Module):
    """With a weight for each head, as interpretability courses write it."""

    def __init__(self):
        super().__init__()
        for name, shape in dict(
            W_Q=(2, 8, 3), W_K=(2, 8, 3), W_V=(2, 8, 3), W_O=(2, 3, 8), b_V=(2, 3), b_O=(8,)
        ).items():
            setattr(self, name, nn.Parameter(torch.randn(shape) / 2))

    def forward(self, x):
        q, k, v = (torch.einsum("bpd,hdk->bphk", x, W) for W in (self.W_Q, self.W_K, self.W_V))
        self.pattern = torch.einsum("bqhk,bphk->bhqp", q, k).softmax(-1)
        z = torch.einsum("bhqp,bphk->bqhk", self.pattern, v + self.b_V)
        return torch.einsum("bqhk,hkd->bqd", z, self.W_O) + self.b_O


def test_projections_written_as_einsums():
    torch.manual_seed(0)
    model, x = ByHead(), torch.randn(1, 12, 8)
    with hw.watch(model) as probe, hw.capture(model) as run:
        output = model(x)
    parts = (model.pattern[0], x[0], model.W_V, model.W_O, model.b_V, output[0])
    layer = reference.DenseLayer(*(part.detach().double() for part in parts))
    reference.assert_matches(probe.report(), reference.stack_statistics([[layer]]))
    torch.testing.assert_close(run[0].output(), output, atol=1e-5, rtol=1e-4)
