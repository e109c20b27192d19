import pytest
import reference
import torch
from models import DECODERS, bridge, padded, tiny, token_lists

import headwalk as hw


def prompt_batch(prompts):
    batch = padded(prompts, "left")
    return {"input_ids": batch["input_ids"], "attention_mask": batch["attention_mask"]}


def generated(model, prompts, **options):
    """The report, and the tokens that the model read for each prompt."""
    with hw.watch(model, per_input=True) as probe:
        output = model.generate(**prompt_batch(prompts), max_new_tokens=4, do_sample=False, **options)
    width = max(map(len, prompts))
    return probe.report(), [
        prompt + row[width:-1].tolist() for prompt, row in zip(prompts, output, strict=True)
    ]


@pytest.mark.parametrize("family", DECODERS)
def test_cached_decoding_equals_one_pass(family):
    model = tiny(family)
    report, texts = generated(model, token_lists(6, 3))
    assert report.protocol["lengths"] == {"min": 6, "max": 9, "total": 15}
    reference.assert_matches(report, reference.statistics(model, texts))


@pytest.mark.parametrize("family", ["llama", "gemma3", "mistral"])
@pytest.mark.parametrize("lengths", [(12,), (2, 5)])
@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_sliding_and_static_caches(family, lengths, cache):
    model = tiny(family)
    report, texts = generated(model, token_lists(*lengths), cache_implementation=cache)
    reference.assert_matches(report, reference.statistics(model, texts))


@pytest.mark.parametrize("family", ["gpt2", "neox", "gemma2", "opt"])
def test_the_bridges_generate(family):
    model = tiny(family)
    lens = bridge(model)
    with hw.watch(lens, per_input=True) as probe:
        output = lens.generate(
            torch.tensor(token_lists(6, 6)), max_new_tokens=4, stop_at_eos=False, verbose=False
        )
    reference.assert_matches(probe.report(), reference.statistics(model, output[:, :-1].tolist()))


@pytest.mark.parametrize("host", ["transformers", "bridge"])
def test_a_row_stops_counting_at_its_eos(host):
    model, prompts = tiny("llama"), token_lists(6, 6)
    _, texts = generated(model, prompts)
    eos = texts[0][7]
    assert eos not in texts[1][6:] and eos != texts[0][6]
    runner = model if host == "transformers" else bridge(model)
    with hw.watch(runner, per_input=True) as probe:
        runner.generate(torch.tensor(prompts), max_new_tokens=4, do_sample=False, eos_token_id=eos)
    reference.assert_matches(probe.report(), reference.statistics(model, [texts[0][:7], texts[1]]))


def test_hand_written_loops_may_interleave_and_feed_chunks():
    model, texts = tiny("gemma2"), token_lists(11, 11)
    ids = torch.tensor(texts)
    with hw.watch(model, per_input=True) as probe:
        caches = [model(ids[row : row + 1, :5]).past_key_values for row in (0, 1)]
        for span in (slice(5, 8), slice(8, 9), slice(9, 11)):
            for row, cache in enumerate(caches):
                model(ids[row : row + 1, span], past_key_values=cache)
            probe.report()
    reference.assert_matches(probe.report(), reference.statistics(model, texts))


@pytest.mark.parametrize(
    "options, cause",
    [
        ({"use_cache": False}, "uncached"),
        ({"prompt_lookup_num_tokens": 2}, "assisted"),
        ({"stopping_criteria": [lambda ids, scores, **_: ids[:, -1] == 5]}, "stopping"),
    ],
)
def test_decoding_that_cannot_be_counted_is_refused(options, cause):
    prompts = token_lists(6) if cause == "assisted" else token_lists(6, 6)
    with pytest.raises(hw.UnsupportedModelError, match=cause):
        generated(tiny("llama"), prompts, **options)


def test_states_for_an_unasked_cache_are_bounded(monkeypatch):
    monkeypatch.setattr("headwalk.api.meter._UNASKED_HISTORY_BYTES", 0)
    model, ids = tiny("llama"), torch.tensor(token_lists(6))
    with hw.watch(model) as probe:
        model(ids[:, :1], past_key_values=model(ids, use_cache=True).past_key_values)
        with pytest.warns(hw.HeadwalkWarning, match="Energy is left out.*use_cache=True"):
            model(ids[:, :1], past_key_values=model(ids).past_key_values)
    report = probe.report()
    assert (report.count("dirichlet_energy") == 1).all() and (report.count("entropy") == 2).all()


def test_capture_keeps_each_step_of_a_static_cache():
    model = tiny("mistral")
    with hw.capture(model, layers=[1]) as run:
        output = model.generate(
            torch.tensor(token_lists(6)), max_new_tokens=4, do_sample=False, cache_implementation="static"
        )
    dense = reference.dense_layers(model, output[0, :-1].tolist())[1]
    step = run.calls[1][1]
    assert step.key_positions.tolist() == [[3, 4, 5, 6]]
    torch.testing.assert_close(step.pattern()[0, :, 0].double(), dense.A[:, 6, 3:7], rtol=1e-4, atol=1e-6)
    with pytest.raises(hw.InputError, match=r"run.calls\[i\]"):
        run[1]
