"""Checks are read when a forward call ends, and on a CPU a short prompt's are run several layers at a time."""

import pytest
import reference
import torch
from models import tiny, token_lists

import headwalk as hw
from headwalk.record import stacks

INPUTS = token_lists(12, 12)
IDS = torch.tensor(INPUTS)


def seen(family="llama", **options):
    """A model whose weights headwalk has met, so that it can fingerprint them ahead."""
    model = tiny(family, **options)
    hw.profile(model, INPUTS, progress=False)
    return model


def scaling(weight, factor):
    def hook(*_):
        weight.mul_(factor)

    return hook


@torch.no_grad()
@pytest.mark.parametrize("budget", [0, 1500, 2**19])
def test_tensors_that_the_model_overwrites_later_do_not_change_the_result(budget, monkeypatch):
    monkeypatch.setattr(stacks, "STACK_BUDGET", budget)
    model, used = seen(num_hidden_layers=5), []
    expected, stats = (
        reference.statistics(model, INPUTS),
        [hw.Sinks(), hw.Walk(), hw.Transport(), hw.Energy()],
    )
    norms = hw.profile(model, INPUTS, stats=hw.Norms(), progress=False)
    for block in model.model.layers:
        block.register_forward_pre_hook(lambda _, args: used.append(args[0]))
        block.self_attn.v_proj.register_forward_pre_hook(lambda _, args: used.append(args[0]))
        block.self_attn.o_proj.register_forward_hook(lambda _, args, output: used.extend([args[0], output]))
        block.register_forward_hook(lambda *_: [used.pop().zero_() for _ in range(4)] and None)
    with hw.watch(model, stats=[*stats, hw.Norms()]) as probe:
        model(IDS)
    reference.assert_matches(probe.report(), expected)
    reference.assert_same(norms, probe.report(), norms.keys())


@torch.no_grad()
def test_weights_that_a_hook_changes_for_one_layer_are_the_ones_described():
    model, changed = seen(), tiny("llama")
    changed.model.layers[0].self_attn.o_proj.weight.mul_(2)
    block = model.model.layers[0]
    block.register_forward_pre_hook(scaling(block.self_attn.o_proj.weight, 2))
    block.register_forward_hook(scaling(block.self_attn.o_proj.weight, 0.5))
    reference.assert_matches(hw.profile(model, INPUTS, progress=False), reference.statistics(changed, INPUTS))


@torch.no_grad()
def test_weights_changed_after_their_layer_give_no_number():
    model = seen()
    first, second = model.model.layers
    second.register_forward_pre_hook(scaling(first.self_attn.o_proj.weight, 2))
    with pytest.raises(hw.NotApplicableError, match="layer 0: a hook changed its weights"):
        hw.profile(model, INPUTS, stats=hw.Transport(), progress=False)


def test_a_layer_found_late_to_have_no_transport_loses_only_those_statistics():
    model = seen()
    model.model.layers[0].self_attn.o_proj.register_forward_hook(lambda *call: call[2].tanh())
    with (
        pytest.warns(hw.HeadwalkWarning, match=r"skipped in layers \[0\]"),
        hw.watch(model) as probe,
        hw.capture(model) as run,
    ):
        model(IDS)
    report = probe.report()
    assert (
        report["gram_diagonal"].isnull().values.tolist() == [True, False]
        and report["entropy"].notnull().all()
    )
    with pytest.raises(hw.NotApplicableError, match="its output is not z W_O"):
        run[0].transport(3, 1)


def test_a_call_that_is_stopped_early_still_has_its_checks_read():
    model = seen()
    model.model.layers[0].self_attn.v_proj.register_forward_hook(lambda *call: call[2] * torch.nan)
    model.model.layers[1].register_forward_pre_hook(lambda *_: 1 / 0)
    with (
        pytest.raises(hw.InputError, match="Layer 0 has a non-finite"),
        hw.watch(model, layers=0) as probe,
        pytest.raises(ZeroDivisionError),
    ):
        model(IDS)
    with pytest.raises(hw.InputError, match="stopped early or it failed"):
        probe.report()


@torch.no_grad()
@pytest.mark.parametrize("budget", [0, 2**19])
def test_a_z_that_is_changed_in_place_before_its_projection_gives_no_transport(budget, monkeypatch):
    monkeypatch.setattr(stacks, "STACK_BUDGET", budget)
    model = seen()
    model.model.layers[0].self_attn.o_proj.register_forward_pre_hook(lambda _, args: args[0].mul_(2))
    with pytest.raises(hw.NotApplicableError, match="layer 0: its output is not z W_O"):
        hw.profile(model, INPUTS, stats=hw.Transport(), progress=False)


@torch.no_grad()
@pytest.mark.parametrize("stats", [hw.Sinks(), hw.Transport()], ids=repr)
def test_a_z_that_is_not_finite_is_refused_even_if_the_output_is(stats):
    model = seen()
    attention = model.model.layers[0].self_attn
    attention.v_proj.register_forward_hook(lambda *call: call[2] * torch.nan)
    attention.o_proj.register_forward_pre_hook(lambda _, args: args[0].nan_to_num())
    with pytest.raises(hw.InputError, match="Layer 0 has a non-finite"):
        hw.profile(model, INPUTS, stats=stats, progress=False)
