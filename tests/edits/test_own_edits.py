"""Edits that users write. tests/edit_cases.py runs some of them in every host, family and layout."""

import copy
import dataclasses
import pickle
import re
from dataclasses import dataclass
from functools import partial

import numpy as np
import pytest
import reference
import torch
from edit_cases import (
    CASES,
    INPUTS,
    MATRIX,
    Boost,
    Flatten,
    Hide,
    assert_edits_match,
    boosted,
    flattened,
    spec,
)
from edit_reference import assert_close, edited_run
from graph_models import Net, dense_run, random_graphs
from models import HOSTS, attachments, in_host, logits_of, packed, padded, tiny, token_lists
from synthetic import LargestTensor
from torch_geometric.data import Batch

import headwalk as hw
from headwalk.engine import tiles

IDS, QUIET = torch.tensor(INPUTS[:1]), {"progress": False}


def own(point, function, **where):
    return type("Mine", (hw.Edit,), {point: lambda self, tensor, tile: function(tensor, tile)})(**where)


@pytest.fixture
def thin_tiles(monkeypatch):
    monkeypatch.setattr(tiles, "MAX_CPU_TILE_ROWS", 2)


@pytest.mark.parametrize("host", HOSTS)
def test_values_and_z_change_only_what_was_chosen(host):
    model, steps = tiny("llama"), lambda t: t.tanh() * torch.arange(t.shape[1])[:, None]
    edits = [
        own(
            "z",
            lambda z, tile: z.tanh() * tile.query_positions[..., None, None],
            heads=[0, 1],
            queries=[2, 4],
        ),
        own(
            "values", lambda v, tile: v.tanh() * tile.key_positions[:, None, :, None], heads=[(0, 1), (1, 2)]
        ),
    ]
    specs = [spec("values", function=steps, heads=[n + 1], layers=[n]) for n in (0, 1)]
    hosted = in_host(model, host)
    assert_edits_match(
        model, hosted, edits, [*specs, spec("z", function=steps, heads=[0, 1], queries=[2, 4])]
    )
    for edit in edits:
        with pytest.raises(hw.NotApplicableError, match=r"Mine.*no OV map"), hw.intervene(hosted, edit):
            hw.profile(hosted, INPUTS, stats=hw.Energy(), **QUIET)


@pytest.mark.parametrize("family", ["llama", "gemma2", "bert", "gpt_oss"])
@pytest.mark.parametrize("host", ["transformers", "bridge"])
def test_the_tiling_does_not_show(family, host, thin_tiles):
    model = tiny(family)
    for name in ("own scores", "own pattern and states"):
        assert_edits_match(model, in_host(copy.deepcopy(model), host), *CASES[name])


def test_statistics_that_read_parts_of_rows_see_the_edit_of_whole_rows(thin_tiles):
    model, edit = tiny("bert"), own("pattern", lambda A, tile: A.sqrt() / A.sqrt().sum(-1, keepdim=True))
    # The root of a softmax, normalised, is the softmax at twice the temperature.
    reports = []
    for each in (
        edit,
        hw.Temperature(2.0),
        own("scores", lambda s, tile: (s - s.amax(-1, keepdim=True)) / 2),
    ):
        with hw.intervene(model, each):
            stats = [hw.Laplacian(), hw.Bounds(), hw.Transport(edges="uniform"), hw.Contribution()]
            reports.append(hw.profile(model, INPUTS, stats=stats, **QUIET))
    reference.assert_same(reports[0], reports[1])
    reference.assert_same(reports[2], reports[1])


def test_an_edge_that_an_edit_removes_is_no_edge():
    model, reports = tiny("llama"), []
    zeroed = own("pattern", lambda A, tile: A * (tile.key_positions != 0)[:, None, None])
    for edit in (Hide(), hw.Knockout(None, 0), zeroed, hw.AblateSink()):
        with hw.intervene(model, edit):
            reports.append(
                hw.profile(model, INPUTS, stats=[hw.Transport(edges="uniform"), hw.Sinks()], **QUIET)
            )
    reference.assert_same(*reports[:2])
    reference.assert_same(*reports[2:])


@pytest.mark.parametrize("kind", ["gat", "transformer_edges", "gps", "own_dense", "own_sparse"])
def test_graph_layers_show_an_edit_whole_rows(kind):
    net, graphs = Net(kind), random_graphs(6, 11)
    specs = [spec("scores", function=boosted), spec("pattern", function=flattened, heads=[1])]
    with torch.no_grad(), hw.intervene(net, Boost(2.0), Flatten(heads=[1])):
        batch = Batch.from_data_list(graphs)
        states = net(batch.x, batch.edge_index, batch.edge_attr, batch.batch)
    assert_close(states, torch.cat([dense_run(net, graph, specs)[0] for graph in graphs]))


class Learned(torch.nn.Module, hw.Edit):
    def __init__(self):
        super().__init__()
        hw.Edit.__init__(self, heads=[0, 3])
        self.heat, self.gain = torch.nn.Parameter(torch.tensor(0.5)), torch.nn.Parameter(torch.tensor(1.0))

    def scores(self, scores, tile):
        return scores / self.heat

    def pattern(self, pattern, tile):
        return pattern * self.gain


@pytest.mark.parametrize("host", ["transformers", "bridge"])
def test_gradients_reach_an_edits_parameters_in_a_frozen_model(host, thin_tiles):
    model, edit, twin = tiny("llama").requires_grad_(False), Learned(), Learned().double()
    specs = [spec("scores", function=lambda s: s.clamp(min=-1e9) / twin.heat, heads=[0, 3])]
    specs += [spec("pattern", function=lambda A: A * twin.gain, heads=[0, 3])]
    sum(edited_run(model, ids, specs)[0][-1].square().sum() for ids in INPUTS).backward()
    hosted = in_host(model, host)
    with hw.intervene(hosted, edit):
        logits_of(hosted, padded(INPUTS, "left"))[:, -1].square().sum().backward()
    assert_close(torch.stack([edit.heat.grad, edit.gain.grad]), [twin.heat.grad, twin.gain.grad], 1e-3)


def test_neither_pass_holds_the_whole_pattern():
    model, ids = tiny("llama", max_position_embeddings=2048), torch.tensor(token_lists(2048))
    kept = []
    with LargestTensor() as largest, hw.intervene(model, Boost(1.0, layers=0), Flatten(layers=0)):
        with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t.numel()) or t, lambda t: t):
            loss = model(ids, use_cache=False).logits.sum()
        loss.backward()
    whole = 4 * 2048**2
    assert largest.size <= 4 * whole / 8 and sum(kept) < whole / 4


@pytest.mark.parametrize("host", HOSTS)
@pytest.mark.parametrize("point", ["residual", "x", "scores", "pattern", "values", "z"])
def test_a_bad_result_names_the_edit(point, host):
    model = in_host(tiny("llama"), host)
    before = attachments(model)
    faults = {
        "shape": lambda t, _: t[..., :1],
        "NoneType": lambda t, _: None,
        "NaN": lambda t, _: t * torch.nan,
        "inf": lambda t, _: t + torch.inf,
        "torch.bool": lambda t, _: t > 0,
    }
    for word, function in faults.items():
        with (
            pytest.raises(hw.InputError, match=rf"Mine\.{point} returned .*{word}.* in layer 1"),
            hw.intervene(model, own(point, function, layers=1)),
            hw.watch(model, stats=hw.Sinks()),
        ):
            logits_of(model, padded(INPUTS))
    assert attachments(model) == before


def test_only_chosen_entries_must_be_sound_and_a_models_own_nan_is_not_blamed_on_the_edit():
    model = tiny("llama")
    with hw.intervene(model, own("pattern", lambda A, tile: A * A / A)):
        logits = model(**padded(INPUTS)).logits
    assert_close(logits[0], model(IDS).logits[0])
    with (
        pytest.raises(hw.InputError, match="negative"),
        hw.intervene(model, own("pattern", lambda A, _: A - 1)),
    ):
        model(IDS)
    model.model.layers[0].self_attn.q_proj.weight.data[0] = torch.nan
    with pytest.raises(hw.InputError, match="Layer 0 has a non-finite"), hw.intervene(model, Boost(1.0)):
        hw.profile(model, INPUTS, stats=hw.Sinks(), **QUIET)


def test_an_error_inside_a_method_is_kept_and_says_where():
    model = tiny("llama")
    with pytest.raises(ZeroDivisionError) as raised, hw.intervene(model, own("scores", lambda s, _: 1 / 0)):
        model(IDS)
    assert "Mine.scores" in raised.value.__notes__[0]


@pytest.mark.parametrize("index", [np.s_[:, :, -1], np.s_[:, :, 0], np.s_[0]], ids=str)
def test_a_method_that_depends_on_the_tiling_is_refused(index):
    def by_index(scores, tile):
        scores[index] *= 2
        return scores

    model = tiny("llama")
    with pytest.raises(hw.InputError, match="queries="), hw.intervene(model, own("scores", by_index)):
        model(**padded(INPUTS))
    assert_edits_match(
        model,
        model,
        [own("scores", lambda s, _: 2 * s, queries=-1)],
        [spec("temperature", t=0.5, queries=[-1])],
    )


def last_two(scores, tile):
    keys = tile.key_positions
    return scores + 2 * (keys > keys.amax(-1, keepdim=True) - 2)[:, None, None]


@pytest.mark.parametrize("host", HOSTS)
@pytest.mark.parametrize("family", ["llama", "gemma2"])
@pytest.mark.parametrize("side", ["left", "right"])
def test_a_method_is_shown_the_keys_that_its_rows_cannot_see(host, family, side, thin_tiles):
    model = tiny(family)
    dense = spec("scores", function=lambda s: s + 2 * (torch.arange(s.shape[-1]) >= s.shape[-1] - 2))
    assert_edits_match(model, in_host(copy.deepcopy(model), host), [own("scores", last_two)], [dense], side)


def at_keys(index):
    def function(scores, tile):
        scores[..., index] += 2
        return scores

    return function


@pytest.mark.parametrize("host", ["transformers", "bridge"])
@pytest.mark.parametrize(
    "function, batch",
    [
        (at_keys(slice(1, 3)), padded(INPUTS, "left")),
        (at_keys(-1), padded(INPUTS, "right")),
        (at_keys(0), packed([INPUTS])[0]),
        (last_two, packed([INPUTS[::-1]])[0]),
        (lambda s, _: s * s.shape[-1] / 9, padded(INPUTS, "right")),
    ],
)
def test_a_method_that_depends_on_padding_or_packing_is_refused(host, function, batch, thin_tiles):
    model = in_host(tiny("llama"), host)
    with hw.intervene(model, own("scores", function)):
        logits_of(model, padded(INPUTS[:1]))
        with pytest.raises(hw.InputError, match="padding or another document"):
            logits_of(model, batch)


def test_a_method_that_needs_more_keys_than_a_short_input_has_still_runs_in_a_batch():
    model = tiny("llama")
    edit = own("pattern", lambda A, _: A * (A.topk(7).values[..., -1:] <= A))
    with hw.intervene(model, edit):
        logits = model(**padded(INPUTS, "right")).logits
    assert_close(logits[1, :5], model(torch.tensor(INPUTS[1:])).logits[0])


def test_each_input_can_have_an_edit_of_its_own():
    model, batch, amounts = tiny("llama"), padded(INPUTS, "right"), torch.tensor([1.0, 3.0])
    with (
        pytest.raises(hw.InputError, match="make an edit for each, with queries="),
        hw.intervene(model, own("scores", lambda s, _: s * amounts[:, None, None, None])),
    ):
        model(**batch)
    rows = torch.eye(2, dtype=torch.bool)[:, :, None].expand(-1, -1, 9)
    with hw.intervene(model, [Boost(a, queries=row) for a, row in zip(amounts.tolist(), rows, strict=True)]):
        logits = model(**batch).logits
    for n, ids in enumerate(INPUTS):
        dense = spec("scores", function=partial(boosted, amount=amounts[n].item()))
        assert_close(logits[n, : len(ids)], edited_run(model, ids, [dense])[0])


@pytest.mark.parametrize("host", ["transformers", "bridge"])
@pytest.mark.parametrize("side", ["left", "right"])
def test_renormalising_has_the_right_gradient_beside_padding(host, side):
    model, gradients = tiny("llama"), []

    def renormalised(A, is_chosen):
        A = (A * (1 + amount * is_chosen)) ** 1.5
        return A / A.sum(-1, keepdim=True)

    amount, batch = torch.tensor(0.5, requires_grad=True), padded(INPUTS, side)
    dense = spec("pattern", function=lambda A: renormalised(A, torch.arange(A.shape[-1]) == 2))
    gradients += torch.autograd.grad(
        sum(edited_run(model, i, [dense])[0].square().sum() for i in INPUTS), amount
    )
    hosted = in_host(model, host)
    edit = own("pattern", lambda A, tile: renormalised(A, (tile.key_positions == 2)[:, None, None]))
    with hw.intervene(hosted, edit):
        loss = logits_of(hosted, batch)[batch["attention_mask"] == 1].square().sum()
    gradients += torch.autograd.grad(loss, amount)
    assert_close(gradients[1], gradients[0], 1e-3)


class AtKey(hw.Edit):
    def __init__(self, key, amount):
        super().__init__()
        self.key, self.amount = key, amount

    def scores(self, scores, tile):
        return scores + self.amount * (tile.key_positions == self.key)[:, None, None]


def test_an_edit_that_changes_before_backward_is_refused():
    # At an amount of 0 the key changes the gradient, but nothing that the model computes.
    model, amount, place = tiny("llama"), torch.tensor(0.0, requires_grad=True), [2]

    def loss(edit):
        with hw.intervene(model, edit):
            return model(IDS).logits.square().sum()

    for key, change in (
        (2, lambda edit: setattr(edit, "key", 5)),
        (torch.tensor(2), lambda edit: edit.key.fill_(5)),
    ):
        earlier = loss(edit := AtKey(key, amount))
        change(edit)
        with pytest.raises(hw.InputError, match=r"AtKey\.scores runs again.*'key' has changed"):
            earlier.backward()
    earlier = loss(own("scores", lambda s, tile: s + (tile.key_positions == place[0])[:, None, None]))
    place[0] = 5
    with pytest.raises(hw.InputError, match="what it returns has changed"):
        earlier.backward()

    specs = [spec("scores", function=lambda s, k=k: s + amount * (torch.arange(9) == k)) for k in (2, 5)]
    expected = sum(edited_run(model, INPUTS[0], [each])[0].square().sum() for each in specs)
    found = loss(AtKey(2, amount)) + loss(AtKey(5, amount))
    assert_close(*(torch.autograd.grad(total, amount)[0] for total in (found, expected)), 1e-3)


def test_a_random_edit_runs_with_the_right_gradient_but_cannot_be_measured(thin_tiles):
    model, size = tiny("llama").double(), torch.tensor(0.5, dtype=torch.float64, requires_grad=True)

    def loss(size):
        torch.manual_seed(0)
        with hw.intervene(model, own("scores", lambda s, _: s + size * torch.randn_like(s))):
            return model(IDS).logits.square().mean()

    loss(size).backward()
    assert size.grad.item() == pytest.approx((loss(0.51) - loss(0.49)).item() / 0.02, rel=0.01)
    with pytest.raises(hw.InputError, match=r"Mine\.scores.*random"), hw.watch(model):
        loss(1.0)


def test_a_capture_refuses_once_its_edit_has_changed():
    model, edit = tiny("llama"), Learned()
    with torch.no_grad(), hw.intervene(model, edit), hw.capture(model) as run:
        model(IDS)
    pattern, operator = run[0].pattern(), run[0].propagator
    edit.heat.data += 0.1
    for use in (run[0].pattern, lambda: next(run[0].tiles()), lambda: operator(torch.ones(1, 9, 32))):
        with pytest.raises(hw.InputError, match="changed since"):
            use()
    edit.heat.data.fill_(0.5)
    assert torch.equal(run[0].pattern(), pattern)


@pytest.mark.parametrize(
    "edit, words",
    [
        (type("Typo", (hw.Edit,), {"score": lambda *_: 0})(), "Typo edits nothing"),
        (own("residual", lambda t, _: t, heads=[0]), "heads= cannot"),
        (own("values", lambda t, _: t, queries=[0]), "queries= cannot"),
        (Boost(1.0, heads=[9]), "Head 9"),
    ],
)
def test_an_edit_that_cannot_mean_anything_is_refused(edit, words):
    with pytest.raises(hw.InputError, match=words):
        hw.intervene(tiny("llama"), edit)


def test_a_resumed_run_notices_another_setting_of_an_edit(tmp_path):
    @dataclass(frozen=True, slots=True)
    class Scaled(hw.Edit):
        x: float = 1.0

        def scores(self, scores, tile):
            return scores * self.x

    def run(edit):
        with hw.intervene(model, edit):
            return hw.profile(model, INPUTS, checkpoint=tmp_path / "kept", **QUIET)

    model = tiny("llama")
    assert run(Scaled(2.0, layers=1)).protocol["edits"] == ["Scaled(layers=[1], x=2.0)"]
    with pytest.raises(hw.FileError, match="its edits"):
        run(Scaled(3.0, layers=1))


def test_a_subclass_of_a_built_in_edit_is_run_by_its_own_method():
    class Sharper(hw.Temperature):
        def scores(self, scores, tile):
            return super().scores(scores, tile) * 4

    model = tiny("llama")
    assert_edits_match(model, model, [Sharper(2.0)], [spec("temperature", t=0.5)])


@pytest.mark.parametrize("kind", [hw.Patch, hw.CrossHeadRouting])
def test_a_subclass_cannot_override_an_edit_that_has_only_a_closed_form(kind):
    class Doubled(hw.Edit):
        def z(self, z, tile):
            return super().z(z, tile) * 2

    class Overriding(kind):
        z = Doubled.z

    model = tiny("llama")
    with hw.capture(model) as source:
        model(IDS.flip(1))
    given = source if kind is hw.Patch else model
    with pytest.raises(hw.InputError, match="its own edit would be lost"):
        hw.intervene(model, Overriding(given, layers=[1]))
    with hw.intervene(model, kind(given, layers=[1]), Doubled(layers=[1])):
        logits = model(IDS).logits
    # With no bias, doubling z is doubling W_O.
    model.model.layers[1].self_attn.o_proj.weight.data *= 2
    with hw.capture(model) as source:
        model(IDS.flip(1))
    with hw.intervene(model, kind(source if kind is hw.Patch else model, layers=[1])):
        assert_close(model(IDS).logits, logits)


def test_built_in_edits_are_frozen_dataclasses_that_print_as_they_are_written():
    graphon = hw.estimate_graphon([torch.zeros(4, 4)] * 2)
    written = {
        "AblateSink(2, mode='drop', seed=4, layers=[1], heads=[0], queries=3)": hw.AblateSink(
            2, layers=1, heads=0, queries=3, seed=4
        ),
        "Knockout(None, [1, 2], mode='renormalize', heads=[(0, 1)])": hw.Knockout(
            None, [1, 2], heads=[(0, 1)]
        ),
        "ScaleToken('first', 2.0, site='attention_input', layers=[0])": hw.ScaleToken(
            "first", 2, layers=0, site="attention_input"
        ),
        "AblateHeads([1], mode='mean', reference=<inputs>, layers=[0])": hw.AblateHeads(
            1, mode="mean", reference=[[3, 4]], layers=0
        ),
        "RouteHeads(<matrix 2x2 ...>)": hw.RouteHeads([[0, 1], [2, 0]]),
        "GraphonAttention(<kernel ...>, order=<order ...>, heads=[1])": hw.GraphonAttention(
            graphon, order=torch.arange(3), heads=1
        ),
        "LowRankOV(2, heads=[1])": hw.LowRankOV(2, heads=1),
    }
    for text, edit in written.items():
        assert re.sub(r"[0-9a-f]{16}", "...", repr(edit)) == text
        assert dataclasses.replace(edit) == edit == pickle.loads(pickle.dumps(edit))
        assert dataclasses.replace(edit, layers=5).layers == (5,)
    assert hw.RouteHeads(MATRIX) != hw.RouteHeads(-MATRIX)
    assert repr(hw.RouteHeads(MATRIX)) != repr(hw.RouteHeads(-MATRIX))
