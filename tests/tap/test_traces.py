"""A block leaves no trace, in the model or in a copy, and removes nobody else's patch."""

import copy
import io
import pickle
from concurrent.futures import ThreadPoolExecutor
from threading import Event

import pytest
import reference
import torch
from edit_cases import random_routing
from graph_models import Net, random_graphs
from models import attachments, bridge, tiny, token_lists
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

import headwalk as hw

IDS = torch.tensor(token_lists(12))
(GRAPH,) = random_graphs(7)


def output(model):
    result = model(GRAPH.x, GRAPH.edge_index, GRAPH.edge_attr) if isinstance(model, Net) else model(IDS)
    return getattr(result, "logits", result)


@pytest.mark.parametrize(
    "make", [lambda: tiny("llama"), lambda: tiny("bloom"), lambda: Net("gat"), lambda: Net("gps")]
)
def test_a_copy_or_a_file_made_inside_a_block_holds_nothing_of_headwalks(make):
    model, file = make(), io.BytesIO()
    clean, before = output(model), attachments(model)
    with hw.watch(model), hw.intervene(model, hw.AblateSink(1)):
        twin = copy.deepcopy(model)
        torch.save(model, file)
        assert torch.equal(output(twin), clean) and not torch.equal(output(model), clean)
    assert attachments(twin) == before == attachments(model)
    assert b"headwalk" not in file.getvalue() and b"headwalk" not in pickle.dumps(twin)
    assert torch.equal(output(torch.load(io.BytesIO(file.getvalue()), weights_only=False)), clean)


def test_a_copy_of_a_bridge_runs_unedited():
    model = bridge(tiny("llama"))
    clean = output(model)
    with hw.intervene(model, hw.AblateSink()):
        output(model)
        twin = copy.deepcopy(model)
    assert attachments(twin) == attachments(model) and torch.equal(output(twin), clean)


def test_a_routing_can_be_pickled_and_copied_with_its_model():
    model = tiny("llama")
    model.routing = random_routing(model)[0]
    twin, outputs = copy.deepcopy(model), []
    for host, routing in (
        (model, model.routing),
        (model, pickle.loads(pickle.dumps(model.routing))),
        (twin, twin.routing),
    ):
        with hw.intervene(host, routing):
            outputs.append(output(host))
    assert torch.equal(outputs[0], outputs[1]) and torch.equal(outputs[0], outputs[2])
    twin.model.embed_tokens.weight.data *= 2
    with hw.intervene(twin, twin.routing):
        assert not torch.equal(output(twin), outputs[0])
    with pytest.raises(hw.InputError, match="another model"):
        hw.intervene(twin, pickle.loads(pickle.dumps(model.routing)))


def test_a_patch_made_inside_a_block_stays():
    model, calls = tiny("bloom"), []
    layer, clean = model.transformer.h[0].self_attention, output(model)
    with hw.intervene(model, hw.AblateSink()):
        inner = layer.forward
        layer.forward = patch = lambda *args, **kwargs: calls.append(1) or inner(*args, **kwargs)
        edited = output(model)
    assert layer.forward is patch and torch.equal(output(model), clean) and len(calls) == 2
    with hw.intervene(model, hw.AblateSink()):
        assert torch.equal(output(model), edited)
    assert layer.forward is patch


def test_a_patch_of_the_attention_registry_stays():
    model = tiny("llama")
    with hw.watch(model):
        inner = ALL_ATTENTION_FUNCTIONS.get_interface
        ALL_ATTENTION_FUNCTIONS.get_interface = patch = lambda *args: inner(*args)
    assert vars(ALL_ATTENTION_FUNCTIONS).pop("get_interface") is patch


def test_two_threads_profile_one_model_in_train_mode():
    model, inputs = tiny("gpt2").train(), token_lists(12, 14)
    both_started, first_ended = Event(), Event()

    def run(wait_for, then):
        def stream():
            yield inputs[0]
            then.set()
            assert wait_for.wait(60)
            yield inputs[1]

        return hw.profile(model, stream(), batch_size=1, progress=False)

    first_started = Event()
    with ThreadPoolExecutor(2) as pool:
        first = pool.submit(run, both_started, first_started)
        assert first_started.wait(60)
        second = pool.submit(run, first_ended, both_started)
        first.add_done_callback(lambda _: first_ended.set())
        for report in (first.result(), second.result()):
            reference.assert_matches(report, reference.statistics(model, inputs))
    assert all(module.training for module in model.modules())


def test_an_edit_whose_model_ran_only_in_another_thread_is_an_error():
    model = tiny("llama")

    def edited():
        with hw.intervene(model, hw.AblateSink()):
            return output(model)

    with ThreadPoolExecutor(1) as pool:
        with (
            pytest.raises(hw.InputError, match="another thread"),
            hw.intervene(model, hw.AblateSink()),
        ):
            pool.submit(output, model).result()
        assert torch.equal(pool.submit(edited).result(), edited())
