"""A cache that outlives one call: across a chat's turns, across blocks, and after it has lost tokens."""

import copy
import gc
import weakref

import numpy as np
import pytest
import reference
import torch
from edit_reference import assert_close
from models import bridge, tiny, token_lists
from transformers import DynamicCache

import headwalk as hw

IDS = torch.tensor(token_lists(26))
NEXT = torch.tensor([[5]])
KEPT = [*range(4), *range(16, 27)]
STEP = {"input_ids": NEXT, "position_ids": torch.tensor([[26]])}


@pytest.fixture(autouse=True)
def without_gradients():
    with torch.no_grad():
        yield


def evict(cache, layers=slice(None)):
    """As StreamingLLM: the first four tokens stay, and the last ten."""
    for layer in cache.layers[layers]:
        layer.keys, layer.values = (
            torch.cat([t[:, :, :4], t[:, :, -10:]], 2) for t in (layer.keys, layer.values)
        )
    return cache


def step_after_eviction(model, layers=slice(None)):
    model(IDS, past_key_values=(cache := DynamicCache()))
    output = model(NEXT, position_ids=STEP["position_ids"], past_key_values=evict(cache, layers))
    return getattr(output, "logits", output)


@pytest.mark.parametrize("family", ["llama", "gptj", "bridge"])
def test_an_evicted_cache_keeps_its_positions(family):
    model = bridge(tiny("llama")) if family == "bridge" else tiny(family)
    with hw.capture(model) as run:
        plain = step_after_eviction(model)
    assert run.calls[1][1].key_positions.tolist() == [KEPT]
    with hw.intervene(model, hw.Knockout(26, 20)), hw.capture(model) as run:
        step_after_eviction(model)
    assert (run.calls[1][0].pattern()[0, :, 0].amax(0) == 0).nonzero()[:, 0].tolist() == [KEPT.index(20)]
    with hw.intervene(model, hw.Knockout(26, 14)):
        assert_close(step_after_eviction(model), plain)


def test_each_layer_has_its_own_keys():
    model = tiny("llama")
    with hw.capture(model) as run:
        step_after_eviction(model, slice(1, None))
    assert [run.calls[1][layer].key_positions[0].tolist() for layer in (0, 1)] == [list(range(27)), KEPT]


def test_a_cache_evicted_where_no_block_saw_it_serves_only_what_needs_no_positions():
    model, ids = tiny("llama"), IDS.flip(1)
    with pytest.raises(hw.UnsupportedModelError, match="Run the prompt inside a block"):
        cache = evict(model(ids).past_key_values)
        with hw.intervene(model, hw.Knockout(None, 14)):
            model(**STEP, past_key_values=cache)
    cache = evict(model(ids).past_key_values)
    with hw.intervene(model, hw.Temperature(2.0)), hw.capture(model) as run:
        model(**STEP, past_key_values=cache)
    assert run[0].pattern().shape[3] == len(KEPT)

    with hw.watch(model):
        cache = model(ids).past_key_values
    with hw.capture(model) as run:
        model(**STEP, past_key_values=evict(cache))
    assert run[0].key_positions.tolist() == [KEPT]


def test_what_is_known_of_a_cache_keeps_neither_it_nor_the_model_alive():
    model = copy.deepcopy(tiny("llama"))
    with hw.watch(model, stats=hw.Sinks(queries=hw.matching(5))):
        cache = model(IDS).past_key_values
        model(NEXT, past_key_values=cache)
    parts = [weakref.ref(part) for part in (model.model, cache.layers[0].keys)]
    del model
    gc.collect()
    assert parts[0]() is None
    del cache
    assert parts[1]() is None


def test_a_cropped_or_copied_cache_is_still_edited():
    model = tiny("llama")
    with hw.intervene(model, hw.Knockout(None, 14)):
        expected, cache = model(IDS[:, :21]).logits[:, -1:], model(IDS).past_key_values
        cache.crop(-6)
        copied = copy.deepcopy(cache)
        for own in (cache, copied):
            assert_close(model(IDS[:, 20:21], past_key_values=own).logits, expected)


def test_a_knockout_of_the_evicted_tokens_gives_the_same_logits():
    model = tiny("llama")
    expected = model(**STEP, past_key_values=evict(model(IDS).past_key_values)).logits
    with hw.intervene(model, hw.Knockout("generated", slice(4, 16))):
        assert_close(model(**STEP, past_key_values=model(IDS).past_key_values).logits, expected)


def chat(model, cache, turns=(IDS[:, :8], IDS[:, 8:17])):
    """Four tokens answer each turn. The model reads three of them before the next turn."""
    text = IDS[:, :0]
    for turn in turns:
        text = model.generate(
            torch.cat([text, turn], 1), past_key_values=cache, max_new_tokens=4, do_sample=False
        )
    return text[0, :-1].tolist()


GENERATED = [8, 9, 10, 11, 21, 22, 23]


def test_generated_leaves_out_a_chats_later_turns():
    model = tiny("llama")
    for word, rows in (("generated", GENERATED), ("prompt", [n for n in range(24) if n not in GENERATED])):
        with hw.watch(model, stats=hw.Sinks(queries=word), per_input=True) as probe:
            text = chat(model, DynamicCache())
        expected = reference.statistics(model, [text], rows=rows)
        np.testing.assert_allclose(probe.report()["entropy"], expected["entropy"][0], rtol=1e-4)


def test_an_edit_of_generated_tokens_spares_a_chats_later_turns():
    model, later = tiny("llama"), int(IDS[0, 12])
    edits = hw.Knockout("generated", 0), hw.Knockout("generated", hw.matching(later) & "prompt", mode="drop")
    with hw.intervene(model, *edits), hw.capture(model, layers=[1]) as run:
        chat(model, DynamicCache())
    on_first = torch.cat([call[1].pattern()[0, :, :, 0].amax(0) for call in run.calls])
    assert (on_first == 0).nonzero()[:, 0].tolist() == GENERATED
    assert not run.calls[-1][1].pattern()[..., 16].any()


def test_generate_may_start_on_the_last_token_of_a_cached_prompt():
    model = tiny("llama")
    with hw.watch(model, stats=hw.Sinks(queries="generated"), per_input=True) as probe:
        text = chat(model, model(IDS[:, :7]).past_key_values, [IDS[:, :8]])
    expected = reference.statistics(model, [text], rows=[8, 9, 10])
    np.testing.assert_allclose(probe.report()["entropy"], expected["entropy"][0], rtol=1e-4)


def test_a_later_turn_counts_after_an_answer_that_ended():
    model, ids, eos = tiny("llama", eos_token_id=2), IDS[:, :8], torch.tensor([[2]])
    with hw.watch(model) as probe:
        cache = model(ids).past_key_values
        for part in (NEXT, eos, eos, eos, ids, NEXT):
            model(part, past_key_values=cache)
    assert probe.report().protocol["lengths"]["total"] == 8 + 2 + 8 + 1


def test_a_loop_that_feeds_a_text_goes_on_after_an_eos():
    model, ids = tiny("llama", eos_token_id=2), torch.tensor(token_lists(12, 12))
    ids[0, 5] = 2
    with hw.watch(model) as probe:
        cache = DynamicCache()
        for part in ids.split(1, 1):
            model(part, past_key_values=cache)
    reference.assert_matches(probe.report(), reference.statistics(model, ids.tolist()))


@pytest.mark.parametrize("options", [{"num_beams": 4}, {"do_sample": True}], ids=["beams", "samples"])
@pytest.mark.parametrize("family", ["llama", "t5"])
def test_more_sequences_from_the_same_prompts_do_not_narrow_an_interval(family, options):
    model, ids = tiny(family), torch.tensor(token_lists(7, 7))
    torch.manual_seed(0)
    with hw.watch(model, stats=hw.Sinks(), per_input=True) as probe:
        model.generate(ids, max_new_tokens=4, num_return_sequences=4, eos_token_id=None, **options)
    report = probe.report()
    by_prompt = report.per_input("entropy").values.reshape(2, 4, *report["entropy"].shape).mean(1)
    assert report.protocol["inputs"] == 8 and (report.count("entropy") == 2).all()
    np.testing.assert_allclose(report["entropy"], by_prompt.mean(0))
    np.testing.assert_allclose(report.stderr("entropy"), abs(by_prompt[0] - by_prompt[1]) / 2, atol=1e-12)
    assert "over prompts" in " ".join(str(report).split())


def test_a_probe_entered_again_goes_on_with_its_own_cache():
    model = tiny("llama")
    probe, cache = hw.watch(model, per_input=True), DynamicCache()
    for span in (slice(0, 12), slice(12, 13), slice(13, 26)):
        with probe:
            model(IDS[:, span], past_key_values=cache)
        reference.assert_matches(probe.report(), reference.statistics(model, IDS[:, : span.stop].tolist()))
    model(NEXT, past_key_values=cache)
    with pytest.warns(hw.HeadwalkWarning, match="Energy is left out"), probe:
        model(NEXT, past_key_values=cache)
        assert probe.report().per_input("entropy")["input_size"].values.tolist() == [26, 1]


def test_an_edit_entered_again_knows_where_its_prompt_ended():
    model = tiny("llama")
    block, cache = hw.intervene(model, hw.Knockout("generated", 0), hw.Temperature(1.5)), DynamicCache()
    with block:
        model(IDS[:, :12], past_key_values=cache), model(IDS[:, 12:13], past_key_values=cache)
    with block:
        logits = model(IDS[:, 13:14], past_key_values=cache).logits
    with hw.intervene(model, hw.Knockout([12, 13], 0), hw.Temperature(1.5)):
        assert_close(logits, model(IDS[:, :14]).logits[:, -1:])
