"""Attention written by hand is found by what it calls, however the model is entered."""

import copy
import warnings

import numpy as np
import pytest
import reference
import torch
import written_models as written
from models import attachments, padded, token_lists
from torch import nn
from torch.nn import functional as F
from written_models import WIDTH, Cell, InlineCell, Mixer, Small

import headwalk as hw

INPUTS = token_lists(13, 11, 13)
IDS = torch.tensor(INPUTS[::2])


@pytest.mark.parametrize(
    "options",
    [*({"style": style} for style in written.STYLES), {"cell": Mixer}, {"cell": InlineCell}, {"groups": 2}],
    ids=str,
)
def test_profile_works_out_how_to_call_it(options):
    model = Small(**options)
    before = attachments(model)
    report = hw.profile(model, INPUTS, per_input=True, progress=False)
    reference.assert_matches(report, written.statistics(model, INPUTS))
    assert report.protocol["unmeasured"] == {} and attachments(model) == before
    with hw.watch(model):
        watched = model(IDS)
    assert torch.equal(watched, model(IDS))


@pytest.mark.parametrize("style", ["fused", "spelled_out"])
def test_padding_never_counts(style):
    model, batch = Small(style), padded(INPUTS)
    expected = written.statistics(model, INPUTS)
    for inputs in (INPUTS, [batch]):
        run = hw.profile(
            model, inputs, forward=lambda m, b: m(b["input_ids"]), per_input=True, progress=False
        )
        reference.assert_matches(run, expected)
    for side in ("right", "left"):
        batch = padded(INPUTS, side)
        with hw.watch(model, per_input=True) as probe:
            model(batch["input_ids"], batch["attention_mask"].bool())
        reference.assert_matches(probe.report(), expected)


@pytest.mark.parametrize("style", written.STYLES)
def test_a_head_is_ablated_as_by_zeroing_its_weights(style):
    model = Small(style)
    changed = copy.deepcopy(model)
    changed.cells[1].mixer.d.weight.data[:, 8:12] = 0
    with hw.intervene(model, hw.AblateHeads([(1, 2)])):
        edited = model(IDS)
    torch.testing.assert_close(edited, changed(IDS))
    with pytest.raises(hw.InputError, match="heads 0 to 3"):
        hw.intervene(model, hw.AblateHeads(4))


@pytest.mark.parametrize("style", written.STYLES)
def test_a_masked_key_is_as_if_the_model_had_masked_it(style):
    keep = torch.ones_like(IDS).bool()
    keep[:, 3] = False
    with hw.intervene(model := Small(style), hw.AblateSink(3, mode="renormalize")):
        edited = model(IDS)
    torch.testing.assert_close(edited, Small()(IDS, keep), atol=1e-4, rtol=1e-4)


def test_heads_that_nothing_counts_are_counted_by_a_run():
    def uncounted():
        model = Small(style="spelled_out")
        for cell in model.cells:
            del cell.mixer.n_head
        return model

    with (
        hw.intervene(model := uncounted(), hw.AblateHeads(-1)),
        hw.intervene(twin := Small(), hw.AblateHeads(3)),
    ):
        torch.testing.assert_close(model(IDS), twin(IDS), atol=1e-4, rtol=1e-4)
    with (
        pytest.raises(hw.InputError, match="heads 0 to 3"),
        hw.intervene(model := uncounted(), hw.AblateHeads(4)),
    ):
        model(IDS)
    options = dict(metric=hw.logit_diff(5, 6), progress=False)
    with pytest.raises(hw.UnsupportedModelError, match="run the model once"):
        hw.patch_heads(model := uncounted(), IDS, IDS.flip(1), **options)
    with hw.watch(model):
        model(IDS)
    assert hw.patch_heads(model, IDS, IDS.flip(1), **options)["effect"].sizes["head"] == 4


def test_experiments_run():
    model = Small()
    result = hw.sink_ablation(model, INPUTS, target="first", by="head", modes="drop", progress=False)
    with hw.intervene(model, hw.AblateSink(heads=[(1, 2)])):
        logits = [model(torch.tensor([ids]))[0] for ids in INPUTS]
    losses = [
        F.cross_entropy(own[:-1], torch.tensor(ids[1:])).item()
        for own, ids in zip(logits, INPUTS, strict=True)
    ]
    assert result["sink"].sel(layer=1, head=2).item() == pytest.approx(np.mean(losses), rel=1e-5)


@pytest.mark.parametrize("way", ["forward", "encode"])
def test_any_way_in_is_measured_and_edited(way):
    model = Small()
    with hw.watch(model, per_input=True) as probe:
        getattr(model, way)(IDS)
    reference.assert_matches(probe.report(), written.statistics(model, IDS.tolist()))
    with hw.intervene(model, hw.AblateSink()):
        edited, called = getattr(model, way)(IDS), model(IDS)
    assert torch.equal(edited if way == "forward" else model.out(edited), called)
    assert not torch.allclose(called, model(IDS))


def test_a_sampling_loop_is_refused():
    model = Small()
    with pytest.raises(hw.UnsupportedModelError, match="loop with no cache"), hw.watch(model):
        model.sample(IDS[:1], 4)
    text = model.sample(IDS[:1], 4)
    with warnings.catch_warnings(action="error"), hw.watch(model):
        model(text), model(text), model(IDS)


def test_a_layer_called_on_its_own_is_named():
    model, x = Small(), torch.randn(1, 12, WIDTH)
    with hw.watch(model) as probe:
        model.cells[1](x)
        with pytest.raises(hw.InputError, match=r"cells\.1\.mixer outside a call"):
            probe.report()
        model(IDS)
    with pytest.warns(hw.HeadwalkWarning, match=r"cells\.1\.mixer outside a call"):
        assert probe.report().protocol["inputs"] == 2
    with hw.watch(model.cells[1]) as probe:
        model.cells[1](x)
    assert probe.report().protocol["lengths"]["total"] == 12


def test_what_cannot_be_found_is_refused():
    with pytest.raises(hw.NotApplicableError, match="residual stream"):
        hw.profile(Small(cell=Mixer), INPUTS, stats=[hw.Norms()], progress=False)
    for cell, wrong, right in (
        (Mixer, "residual", "attention_input"),
        (InlineCell, "attention_input", "residual"),
    ):
        model = Small(cell=cell)
        block = hw.intervene(model, hw.ScaleToken(1, 3.0, site=wrong))
        with pytest.raises(hw.UnsupportedModelError, match=f"site='{right}'"), block:
            model(IDS)
        with hw.intervene(model, hw.ScaleToken(1, 3.0, site=right)):
            edited = model(IDS)
        assert not torch.allclose(edited, model(IDS))


class Reader(nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.k, self.v, self.o = (nn.Linear(WIDTH, WIDTH) for _ in range(4))

    def forward(self, x, memory):
        self.pattern = (self.q(x) @ self.k(memory).mT).softmax(-1)
        return self.o(self.pattern @ self.v(memory))


class Pooled(Small):
    def __init__(self):
        super().__init__()
        self.query, self.pool = nn.Parameter(torch.randn(1, 1, WIDTH)), Reader()

    def forward(self, idx):
        return self.pool(self.query.expand(len(idx), -1, -1), self.encode(idx))


def test_pooling_is_passed_over_and_named():
    model = Pooled()
    with pytest.warns(hw.HeadwalkWarning, match="Not measured: pool"):
        report = hw.profile(model, INPUTS, progress=False)
    assert list(report.protocol["unmeasured"]) == ["pool"]
    expected = written.statistics(model, INPUTS)["entropy"].mean(0)
    np.testing.assert_allclose(report["entropy"][:2], expected, rtol=1e-4)
    with pytest.warns(hw.HeadwalkWarning, match="Not measured: pool"):
        sweep = hw.norm_sweep(model, INPUTS, layers=0, factors=[4], progress=False)
    assert sweep["token_score"].layer.values.tolist() == [0, 1] and list(sweep.protocol["unmeasured"]) == [
        "pool"
    ]
    with pytest.raises(hw.UnsupportedModelError, match="1 x 1 tokens where an earlier one had 1 x 13"):
        hw.profile(model, INPUTS, layers=[1, 2], progress=False)


class Tower(nn.Module):
    def __init__(self, reads):
        super().__init__()
        self.cells = nn.ModuleList([Cell("fused")])
        self.readers = nn.ModuleList([Reader()] * reads)

    def forward(self, x, memory=None):
        x = self.cells[0](x)
        return x if memory is None else self.readers[0](x, memory)


class Translator(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder, self.decoder = Tower(False), Tower(True)

    def forward(self, source, target):
        return self.decoder(target, self.encoder(source))


@pytest.mark.parametrize("length", [12, 15])
def test_an_encoder_and_a_decoder_have_their_own_tokens(length):
    torch.manual_seed(0)
    model = Translator()
    with pytest.warns(hw.HeadwalkWarning, match="cross-attention"), hw.watch(model) as probe:
        model(torch.randn(2, length, WIDTH), torch.randn(2, 12, WIDTH))
    expected = model.decoder.readers[0].pattern[..., 0].mean().item()
    assert probe.report()["first_token_score"][2, 0] == pytest.approx(expected, rel=1e-5)
    assert probe.report().protocol["inputs"] == 2
    assert np.isnan(probe.report()["connection_energy"].values).tolist() == [False, False, True]


class NormsInAList(Cell):
    def __init__(self, *options):
        super().__init__(*options)
        self.norms = nn.ModuleList([self._modules.pop("norm")])

    def forward(self, x, real=None):
        return x + self.mixer(self.norms[0](x))


def test_the_residual_is_what_the_block_was_given():
    with hw.capture(model := Small(cell=NormsInAList)) as run:
        model(IDS)
    assert torch.equal(run[0].residual, model.words(IDS))


class NoSkip(InlineCell):
    def forward(self, x, real=None):
        return Mixer.forward(self, self.norm(x))


class Wrapped(Cell):
    def forward(self, x, real=None):
        return self.mixer(self.norm(x))


@pytest.mark.parametrize("cell", [NoSkip, Wrapped])
def test_a_residual_edit_that_would_miss_the_skip_is_refused(cell):
    model = Small(cell=cell)
    with (
        pytest.raises(hw.UnsupportedModelError, match="skip connection is outside"),
        hw.intervene(model, hw.ScaleToken(1, 3.0)),
    ):
        model(IDS)


class PositionFirst(Mixer):
    def forward(self, x, real=None):
        q, k, v = (part(x).unflatten(-1, (4, -1)).permute(1, 2, 0, 3) for part in (self.a, self.b, self.c))
        return self.d(self.mix(q, k, v, None).permute(2, 0, 1, 3).flatten(2))


class Turned(Small):
    def __init__(self):
        super().__init__()
        for cell in self.cells:
            cell.mixer.__class__ = PositionFirst

    def forward(self, idx):
        return self.out(self.encode(idx.T)).transpose(0, 1)


@pytest.mark.parametrize("lengths", [[12] * 12, [12] * 3])
def test_states_that_are_held_position_first(lengths):
    inputs = token_lists(*lengths)
    report = hw.profile(Turned(), inputs, stats=[hw.Energy(), hw.Norms()], progress=False)
    reference.assert_same(
        report, hw.profile(Small(), inputs, stats=[hw.Energy(), hw.Norms()], progress=False)
    )
    model, twin, ids, edit = Turned(), Small(), torch.tensor(inputs), hw.ScaleToken(2, 5.0)
    with hw.intervene(model, edit), hw.intervene(twin, edit):
        if len(ids) == 12:
            with pytest.raises(hw.UnsupportedModelError, match="run the call again"):
                model(ids)
        torch.testing.assert_close(model(ids), twin(ids), atol=1e-4, rtol=1e-4)


class GatedLate(Mixer):
    def forward(self, x, real=None):
        return super().forward(x) * x.sigmoid()


def test_a_gate_after_the_output_projection_is_noted():
    with pytest.warns(hw.HeadwalkWarning, match="before that gate"):
        hw.profile(Small(cell=GatedLate), INPUTS, progress=False)


class OwnBias(Mixer):
    def __init__(self, *options):
        super().__init__(*options)
        self.c.bias, self.v_bias = None, nn.Parameter(torch.zeros(WIDTH))

    def forward(self, x, real=None):
        parts = self.a(x), self.b(x), F.linear(x, self.c.weight, self.v_bias)
        return self.d(
            self.mix(*(p.unflatten(-1, (4, -1)).transpose(1, 2) for p in parts), None)
            .transpose(1, 2)
            .flatten(2)
        )


def test_a_weight_that_is_used_with_another_bias():
    model, twin = Small(cell=OwnBias), Small(cell=Mixer)
    twin.load_state_dict(
        {name.replace("v_bias", "c.bias"): part for name, part in model.state_dict().items()}
    )
    reference.assert_matches(hw.profile(model, INPUTS, progress=False), written.statistics(twin, INPUTS))


class Cached(Mixer):
    def forward(self, x, real=None):
        self.seen = torch.cat([getattr(self, "seen", x[:, :0]), x], 1)
        return self.d(F.scaled_dot_product_attention(self.a(x), self.b(self.seen), self.c(self.seen)))


@pytest.mark.parametrize("block", [hw.watch, lambda model: hw.intervene(model, hw.AblateSink())])
def test_steps_on_a_cache_of_the_models_own_that_no_block_saw_are_refused(block):
    model = Small(cell=Cached)
    model(IDS)
    with (
        warnings.catch_warnings(action="ignore"),
        pytest.raises(hw.UnsupportedModelError, match="cache of the model's own"),
        block(model),
    ):
        model(IDS[:, :1])


def test_logits_may_come_with_a_loss():
    model, options = Small(), dict(target="first", progress=False)
    paired = hw.sink_ablation(model, INPUTS, forward=lambda m, b: (m(b["input_ids"]), None), **options)
    np.testing.assert_array_equal(paired["sink"], hw.sink_ablation(model, INPUTS, **options)["sink"])
