"""A module that runs several times is several layers."""

import copy

import numpy as np
import pytest
import reference
import torch
import written_models as written
from models import _COMMON, build, token_lists
from torch import nn
from torch_geometric.data import Data
from torch_geometric.nn import GATConv
from written_models import Small

import headwalk as hw

INPUTS = token_lists(13, 11)
IDS = torch.tensor(INPUTS[:1])
# The order in which the cells run, and the number that each run then has.
LOOPS = [((0, 0, 0), [0, 1, 2]), ((0, 1, 0, 1), [0, 1, 2, 3]), ((0, 1, 1, 2), [0, 1, 4, 2])]


def unrolled(model):
    twin = copy.deepcopy(model)
    twin.cells = nn.ModuleList(copy.deepcopy(model.cells[number]) for number in model.order)
    twin.order = range(len(model.order))
    return twin


@pytest.mark.parametrize("order, numbers", LOOPS)
def test_each_run_is_a_layer(order, numbers):
    model = Small(order=order)
    expected, report = written.statistics(model, INPUTS), hw.profile(model, INPUTS, progress=False)
    assert report.data.layer.values.tolist() == sorted(numbers)
    assert report.data.module.sel(layer=numbers[2]).item().endswith(("(run 2)", "(run 3)"))
    chosen = hw.profile(model, INPUTS, layers=numbers[1:3], progress=False)
    for key, values in expected.items():
        np.testing.assert_allclose(report[key].sel(layer=numbers), values.mean(0), rtol=1e-4, atol=1e-6)
        np.testing.assert_allclose(chosen[key].sel(layer=numbers[2]), values.mean(0)[2], rtol=1e-4, atol=1e-6)
    with hw.capture(model) as run:
        model(IDS)
    for number, layer in zip(numbers, written.dense_layers(model, INPUTS[0]), strict=True):
        torch.testing.assert_close(run[number].output()[0], layer.output.float(), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("order, numbers", LOOPS)
def test_edits_act_as_on_the_unrolled_model(order, numbers):
    model = Small(order=order)
    twin = unrolled(model)
    for edit, same in (
        (hw.AblateSink(heads=1), hw.AblateSink(heads=1)),
        (hw.AblateHeads([(numbers[2], 1)]), hw.AblateHeads([(2, 1)])),
        (hw.ScaleToken(2, 3.0, layers=numbers[2]), hw.ScaleToken(2, 3.0, layers=2)),
        (hw.Temperature(0.5, layers=numbers[1]), hw.Temperature(0.5, layers=1)),
    ):
        with hw.intervene(model, edit), hw.intervene(twin, same):
            torch.testing.assert_close(model(IDS), twin(IDS))


def test_an_edit_with_a_value_for_each_layer_asks_for_their_numbers():
    model, options = Small(order=(0, 0)), dict(mode="mean", reference=INPUTS)
    block = hw.intervene(model, hw.AblateHeads(1, **options))
    with pytest.raises(hw.UnsupportedModelError, match="Give it layers="), block:
        model(IDS)
    with hw.intervene(model, hw.AblateHeads(1, layers=[0, 1], **options)):
        edited = model(IDS)
    with hw.intervene(twin := unrolled(model), hw.AblateHeads(1, **options)):
        torch.testing.assert_close(edited, twin(IDS))


@pytest.mark.parametrize("method", ["exact", "gradient"])
def test_patching_asks_for_the_runs_numbers(method):
    model = Small(order=(0, 0))
    options = dict(metric=hw.logit_diff(5, 6), method=method, progress=False)
    with pytest.raises(hw.InputError, match="Pass layers="):
        hw.patch_heads(model, IDS, IDS.flip(1), **options)
    looped, plain = (
        hw.patch_heads(m, IDS, IDS.flip(1), layers=[0, 1], **options) for m in (model, unrolled(model))
    )
    np.testing.assert_allclose(looped["effect"], plain["effect"], rtol=1e-4, atol=1e-6)


def test_a_run_that_never_comes_is_an_error():
    model = Small(order=(0, 0))
    for block in (hw.watch(model, layers=2), hw.intervene(model, hw.AblateSink(layers=2))):
        with pytest.raises(hw.InputError, match=r"Layer 2 is out of range.*2 times"), block:
            model(IDS)


def test_calls_may_loop_for_longer_or_shorter():
    model = Small(order=(0, 0, 0))
    with hw.watch(model) as probe:
        model(IDS)
        model.order = (0, 0)
        model(IDS)
    assert probe.report().data["entropy_count"][:, 0].values.tolist() == [2, 2, 1]


def test_a_resumed_run_has_the_later_runs(tmp_path):
    model = Small(order=(0, 0))
    first, second = (hw.profile(model, INPUTS, checkpoint=tmp_path / "run", progress=False) for _ in range(2))
    reference.assert_same(first, second)


def test_albert():
    model = build("AlbertForMaskedLM", "eager", **dict(_COMMON, num_hidden_layers=3, embedding_size=8))
    report = hw.profile(model, INPUTS, per_input=True, progress=False)
    for number, ids in enumerate(INPUTS):
        A = torch.cat(model(torch.tensor([ids]), output_attentions=True).attentions).double().detach()
        np.testing.assert_allclose(
            report.per_input("first_token_score")[number], A[..., 0].mean(-1), rtol=1e-4
        )
    assert not report.protocol["skipped"] and report["connection_energy"].notnull().all()
    with hw.intervene(model, hw.AblateSink(layers=-1)):
        A = model(IDS, output_attentions=True).attentions
    assert [bool(layer[..., 0].any()) for layer in A] == [True, True, False]
    effects = hw.sink_ablation(model, INPUTS, metric=lambda out, _: out[:, 1, 5], by="layer", progress=False)
    assert effects["sink_effect"].sizes["layer"] == 3


def test_a_layer_that_attends_twice():
    model = build("DiffLlamaForCausalLM", "eager", **dict(_COMMON, num_key_value_heads=2))
    with pytest.warns(hw.HeadwalkWarning), hw.watch(model) as probe:
        text = model.generate(IDS, max_new_tokens=4, do_sample=False)[:, :-1]
    A = torch.cat(model(text, output_attentions=True).attentions).detach()
    np.testing.assert_allclose(
        probe.report()["first_token_score"], A[..., 0].mean(-1).repeat(2, 1), rtol=1e-4
    )
    assert "attends more than once" in probe.report().protocol["skipped"]["Transport"]
    with hw.intervene(model, hw.AblateHeads(None, layers=[1, 3])):
        ablated = model(IDS).logits
    model.model.layers[1].self_attn.o_proj.weight.data.zero_()
    torch.testing.assert_close(ablated, model(IDS).logits)


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.patterns = GATConv(8, 4, heads=2), []

    def forward(self, x, edge_index):
        for _ in range(3):
            x, (_, pattern) = self.conv(x.tanh(), edge_index, return_attention_weights=True)
            self.patterns.append(pattern.detach())
        return x


def test_a_recurrent_graph_layer():
    torch.manual_seed(0)
    model, graph = Recurrent(), Data(3 * torch.randn(12, 8), torch.rand(12, 12).lt(0.4).nonzero().T)
    report = hw.profile(model, [graph], progress=False)
    expected = [-torch.xlogy(A, A).sum(0) / 12 for A in model.patterns]
    np.testing.assert_allclose(report["entropy"], torch.stack(expected), rtol=1e-4)
