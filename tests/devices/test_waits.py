"""What watching would make a GPU wait for and launch, counted on the simulated device."""

import copy
from contextlib import contextmanager

import pytest
import reference
import torch
from devices import fake_device
from devices.counting import LAYERS, added, put, waits
from models import bridge, packed, padded, tiny, token_lists

import headwalk as hw

STEPS = 48


def on_device(family, attention=None):
    model = copy.deepcopy(tiny(family))
    if attention:
        model.set_attn_implementation(attention)
    return fake_device.move(model, "gpu:0")


BATCHES = {
    "plain": {"input_ids": torch.tensor(token_lists(14, 14))},
    "padded": padded(token_lists(14, 9), "left"),
    "packed": packed([token_lists(8, 6)])[0],
}
FURTHER = [hw.Contribution(), hw.Norms(), hw.HeadRoles(), hw.Bounds(), hw.Laplacian()]
BLOCKS = {
    "defaults": hw.watch,
    "sampled": lambda model: hw.watch(
        model, max_rows=4, stats=[hw.Sinks(), hw.Transport(max_edges=9), hw.Energy()]
    ),
    "queries": lambda model: hw.watch(model, stats=[hw.Walk(queries=-1), hw.Transport(edges="uniform")]),
    "further": lambda model: hw.watch(model, stats=FURTHER),
    "heads": lambda model: hw.watch(
        model,
        stats=[
            hw.AttentionTo({"first": 0, "ends": [1, 13]}),
            hw.AttentionTo({"first": 0}, per_query=True, prefix="row_"),
            *(hw.Distance(keys=slice(1, None)), hw.Coverage([3, 6], sinks=1)),
            *(hw.HeadWrites(), hw.Received(), hw.MaxLogit(), hw.Energy(keys=slice(1, None))),
        ],
        examples=2,
    ),
    "capture": hw.capture,
}


@pytest.mark.parametrize(
    ("wait", "expected"),
    [(lambda x: x.sum().item(), (1, 0)), (lambda x: torch.ones(3).to(x.device), (0, 1))],
    ids=["read", "upload"],
)
def test_a_wait_inside_a_layer_is_counted(wait, expected):
    """The control for the tests below, which a count that saw nothing would pass."""
    model, given = on_device("llama", "sdpa"), put(BATCHES["plain"])

    def hook(module, arguments):
        wait(arguments[0])

    mlp = model.model.layers[0].mlp
    _, inside = added(model, lambda: model(**given), lambda: mlp.register_forward_pre_hook(hook))
    assert waits(inside) == expected


@pytest.mark.parametrize("block", BLOCKS)
@pytest.mark.parametrize("batch", BATCHES)
def test_no_layer_waits_for_the_device(block, batch):
    model, given = on_device("llama", "sdpa"), put(BATCHES[batch])
    assert waits(added(model, lambda: model(**given), lambda: BLOCKS[block](model))[1]) == (0, 0)


@pytest.mark.parametrize(
    ("family", "attention"), [("gpt2", "sdpa"), ("gpt_oss", "eager"), ("gemma3", "sdpa"), ("bert", "sdpa")]
)
def test_no_layer_waits_in_other_families(family, attention):
    model, given = on_device(family, attention), put(padded(token_lists(14, 9)))
    assert waits(added(model, lambda: model(**given), lambda: hw.watch(model))[1]) == (0, 0)


def test_no_layer_of_a_bridge_waits():
    lens, ids = fake_device.move(bridge(tiny("llama")), "gpu:0"), put(BATCHES["plain"])["input_ids"]
    assert waits(added(lens, lambda: lens(ids), lambda: hw.watch(lens))[1]) == (0, 0)


@pytest.mark.parametrize(
    "edit",
    [
        hw.AblateSink(),
        hw.Knockout(-1, 2),
        hw.Temperature(2),
        hw.AblateHeads([0]),
        hw.ScaleAttention(2, 0),
        hw.Knockout(None, ~(hw.recent(3) | 0)),
    ],
    ids=repr,
)
def test_no_layer_waits_under_a_built_in_edit(edit):
    model, given = on_device("llama", "sdpa"), put(BATCHES["plain"])

    @contextmanager
    def both():
        with hw.intervene(model, edit), hw.watch(model, stats=hw.Sinks()):
            yield

    assert waits(added(model, lambda: model(**given), both)[1]) == (0, 0)


def generate(model, batch):
    given = put({name: batch[name] for name in ("input_ids", "attention_mask") if name in batch})
    return lambda steps: model.generate(**given, max_new_tokens=steps + 1, do_sample=False, eos_token_id=None)


def own_loop(model, batch):
    ids = put(batch)["input_ids"]

    def run(steps):
        cache = model(ids, use_cache=True).past_key_values
        for _ in range(steps):
            model(ids[:, :1], past_key_values=cache)

    return run


def require_few_launches_and_no_waits(model, run, attach=None):
    attach = attach or (lambda: hw.watch(model))
    (prompt, _), (whole, inside) = (
        added(model, lambda steps=steps: run(steps), attach) for steps in (0, STEPS)
    )
    each = (whole["launches"] - prompt["launches"]) / STEPS / LAYERS
    print(f"{each:.1f} launches a layer for each token; {prompt['launches'] / LAYERS:.0f} for the prompt")
    assert waits(inside) == (0, 0) and 0 < each <= 20


@pytest.mark.parametrize(("family", "batch"), [("llama", "plain"), ("llama", "padded"), ("mistral", "plain")])
def test_a_decoded_token_adds_at_most_twenty_launches_a_layer(family, batch):
    model = on_device(family, "sdpa")
    require_few_launches_and_no_waits(model, generate(model, BATCHES[batch]))


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_so_does_a_token_of_a_loop_of_the_users_own(family):
    model = on_device(family, "sdpa")
    require_few_launches_and_no_waits(model, own_loop(model, BATCHES["plain"]))


@pytest.mark.parametrize("edit", [hw.AblateSink(), hw.Temperature(2)], ids=repr)
def test_so_does_a_token_under_an_edit(edit):
    model = on_device("llama", "sdpa")
    run = generate(model, BATCHES["plain"])

    @contextmanager
    def both():
        with hw.intervene(model, edit), hw.watch(model):
            yield

    require_few_launches_and_no_waits(model, run, both)


def test_copies_that_are_too_large_for_the_device_give_the_same_numbers(monkeypatch):
    model, reports = on_device("llama", "sdpa"), []
    for budget in (2**28, 0):
        monkeypatch.setattr("headwalk.tap.steps.MAX_COPY_BYTES", budget)
        with torch.no_grad(), hw.watch(model) as probe:
            own_loop(model, BATCHES["plain"])(6)
        reports.append(probe.report())
    reference.assert_same(*reports)


def test_a_late_error_names_its_layer_and_leaves_no_numbers():
    model, given = on_device("llama", "sdpa"), put(BATCHES["plain"])
    with torch.no_grad(), hw.watch(model) as probe:
        model(**given)
        model.model.layers[1].self_attn.q_proj.register_forward_hook(lambda *call: call[2] * torch.nan)
        with pytest.raises(hw.InputError, match="Layer 1 has a non-finite"):
            model(**given)
    assert probe.report().protocol["inputs"] == 2
