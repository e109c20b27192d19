"""nn.MultiheadAttention in torch's own transformers."""

import copy
from functools import partial

import pytest
import reference
import torch
from edit_reference import assert_close
from models import padded, tiny, token_lists
from torch import nn

import headwalk as hw

LENGTHS = (9, 5)
PADDING = torch.arange(9) >= torch.tensor(LENGTHS)[:, None]


def encoder(**options):
    torch.manual_seed(0)
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 4, 20, **options), 2)
    for parameter in model.parameters():
        parameter.data += 0.2 * torch.randn_like(parameter)
    return model.eval(), torch.randn(2, 9, 16)


@torch.no_grad()
def dense_layers(model, x, mask):
    """From the module's own returned weights, in float64, on one unbatched input."""
    x, layers = x.double(), []
    for layer in copy.deepcopy(model).double().requires_grad_(False).layers:
        attn, state = layer.self_attn, layer.norm1(x) if layer.norm_first else x
        output, A = attn(state, state, state, attn_mask=mask, average_attn_weights=False)
        V = attn.in_proj_weight[32:].view(4, 4, 16).mT
        norm = reference.DenseNorm(layer.norm1, x) if layer.norm_first else None
        layers.append(
            reference.DenseLayer(
                A,
                state,
                V,
                attn.out_proj.weight.T.reshape(4, 4, 16),
                None,
                output,
                ends=reference.Ends(norm, norm),
            )
        )
        x = layer(x, mask)
    return layers


@pytest.mark.parametrize(
    "options", [{"batch_first": True}, {"batch_first": False, "norm_first": True}], ids=str
)
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("grad", [False, True])
def test_an_encoder_on_its_fast_and_slow_paths(options, causal, grad):
    model, x = encoder(**options)
    mask = torch.ones(9, 9).triu(1).bool() if causal else None
    flip = (lambda t: t) if options["batch_first"] else (lambda t: t.transpose(0, 1))
    with torch.set_grad_enabled(grad):
        clean = model(flip(x), mask, PADDING)
        with hw.watch(model, per_input=True) as probe:
            assert_close(model(flip(x), mask, PADDING), clean, rtol=1e-5)
        with hw.intervene(model, hw.ScaleToken(-1, 2.0, layers=0), hw.Knockout(None, 1)):
            edited = flip(model(flip(x), mask, PADDING))
    masks = [None if mask is None else mask[:n, :n] for n in LENGTHS]
    reference.assert_matches(
        probe.report(),
        reference.stack_statistics(
            [dense_layers(model, x[row, :n], masks[row]) for row, n in enumerate(LENGTHS)]
        ),
    )
    short, hidden = x[1, :5].clone(), (torch.arange(5) == 1).expand(5, 5)
    short[-1] *= 2
    assert_close(edited[1, :5], model(short, hidden | masks[1] if causal else hidden))


def test_a_whole_transformer_has_cross_attention():
    torch.manual_seed(0)
    model, source, target = (
        nn.Transformer(16, 4, 1, 1, 20, batch_first=True).eval(),
        torch.randn(2, 9, 16),
        torch.randn(2, 4, 16),
    )
    cross, seen = model.decoder.layers[0].multihead_attn, []
    cross.register_forward_pre_hook(lambda module, args: seen.append(args))
    with hw.capture(model) as run:
        model(source, target, src_key_padding_mask=PADDING, memory_key_padding_mask=PADDING)
    output, A = cross(*seen[0], key_padding_mask=PADDING, average_attn_weights=False)
    assert_close(run[2].pattern(), A)
    assert_close(run[2].output(), output)


def test_training_keeps_its_dropout_and_gradients():
    model, x = encoder(batch_first=True, dropout=0.3)
    gradients = []
    for block in (torch.enable_grad(), hw.watch(model.train())):
        torch.manual_seed(1)
        with block:
            gradients += torch.autograd.grad(model(x).sin().sum(), model.layers[0].self_attn.in_proj_weight)
    assert torch.equal(*gradients)


def test_a_bare_module_returns_the_edited_weights():
    attn, x = nn.MultiheadAttention(16, 4), torch.randn(7, 16)
    with hw.intervene(attn, hw.ScaleToken(2, 3.0), hw.AblateSink()):
        weights = attn(x, x, x)[1]
    x[2] *= 3
    assert_close(weights, attn(x, x, x)[1] * (torch.arange(7) > 0))


def test_a_module_that_computes_something_else_is_refused():
    class Doubled(nn.MultiheadAttention):
        def forward(self, query, key, value):
            return super().forward(2 * query, key, value)

    x = torch.randn(7, 16)
    for attn, message in (
        (Doubled(16, 4), "subclass"),
        (nn.MultiheadAttention(16, 4, add_zero_attn=True), "add_zero_attn"),
    ):
        with pytest.raises(hw.UnsupportedModelError, match=message), hw.watch(attn):
            attn(x, x, x)


class LanguageModel(nn.Module):
    def __init__(self, batch_first=True):
        super().__init__()
        self.body, self.embed, self.head = (
            encoder(batch_first=batch_first)[0],
            nn.Embedding(61, 16),
            nn.Linear(16, 61),
        )
        self.position_axis = int(batch_first)

    def forward(self, input_ids):
        length = input_ids.shape[self.position_axis]
        return self.head(self.body(self.embed(input_ids), torch.ones(length, length).triu(1).bool()))


def test_a_model_that_takes_no_mask_is_never_shown_padding():
    model, inputs = LanguageModel().eval(), token_lists(14, 4, 4, 10)
    expected = reference.stack_statistics(
        [
            dense_layers(model.body, model.embed.weight[ids], torch.ones(len(ids), len(ids)).triu(1).bool())
            for ids in inputs
        ]
    )
    reference.assert_matches(hw.profile(model, inputs, progress=False), expected)
    # At this threshold no token is a sink, so even four tokens hold a control.
    result = hw.sink_ablation(model, inputs, threshold=0.99, progress=False)
    losses = [
        nn.functional.cross_entropy(model(torch.tensor([ids]))[0, :-1], torch.tensor(ids[1:])).item()
        for ids in inputs
    ]
    assert result.per_input("clean").values == pytest.approx(losses, rel=1e-4)
    assert (result.per_input("random_position") < list(map(len, inputs))).all()
    for unmasked in (model, tiny("llama")):
        with pytest.raises(hw.InputError, match="not given its attention_mask"):
            hw.profile(
                unmasked, [padded(inputs)], forward=lambda m, batch: m(batch["input_ids"]), progress=False
            )


def test_a_sequence_first_model_needs_its_batch_transposed():
    model, inputs = LanguageModel(batch_first=False).eval(), token_lists(14, 14)
    with pytest.raises(hw.InputError, match=r"as \[pos, batch\]"):
        hw.profile(model, inputs, progress=False)

    def transposed(model, batch):
        return model(batch["input_ids"].T).transpose(0, 1)

    for experiment in (hw.sink_ablation, partial(hw.length_sweep, lengths=[12])):
        reference.assert_same(
            experiment(model, inputs, forward=transposed), experiment(LanguageModel().eval(), inputs)
        )
    assert hw.sink_tokens(model, inputs, forward=transposed).equals(
        hw.sink_tokens(LanguageModel().eval(), inputs)
    )


def test_no_drift_between_self_and_cross_attention():
    class Reader(nn.Module):
        def __init__(self):
            super().__init__()
            self.own, self.other = nn.MultiheadAttention(16, 4), nn.MultiheadAttention(16, 4)

        def forward(self, x, memory):
            return self.other(self.own(x, x, x)[0], memory, memory)

    model = Reader()
    with hw.watch(model, stats=hw.Walk()) as probe:
        model(torch.randn(7, 16), torch.randn(7, 16))
    assert probe.report()["walk_drift"].isnull().all() and (probe.report()["walk_norm"] > 0).all()
