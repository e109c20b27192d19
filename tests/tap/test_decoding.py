"""Decoding steps are measured many at a time, and give what they gave one by one."""

import copy
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress

import numpy as np
import pytest
import reference
import torch
import transformers as tf
from hypothesis import given
from hypothesis import strategies as st
from models import DECODERS, bridge, padded, tiny, token_lists

import headwalk as hw
from headwalk.hosts.finding.linears import Projections

ALL = [
    hw.Sinks(),
    hw.Walk(),
    hw.Transport(),
    hw.Energy(),
    hw.Contribution(),
    hw.Norms(),
    hw.HeadRoles(),
    hw.Bounds(),
]


class EveryStep(hw.Statistic):
    """A user's statistic is shown each step as it runs, so beside it nothing is put off."""

    averages_rows = True

    def update(self, connection):
        return {"one": torch.ones(len(connection.v))}


def both_ways(model, run, stats=ALL):
    reports = []
    for more in ([], [EveryStep()]):
        with torch.no_grad(), hw.watch(model, stats=[*stats, *more], per_input=True) as probe:
            run(probe)
        reports.append(probe.report())
    reference.assert_same(*reports, keys=reports[0].keys())
    assert reports[0].protocol["lengths"] == reports[1].protocol["lengths"]
    return reports


def generator(model, lengths, steps=9, **options):
    batch = padded(token_lists(*lengths), "left")
    given = batch["input_ids"], batch["attention_mask"]
    return lambda probe: model.generate(
        given[0], attention_mask=given[1], max_new_tokens=steps, do_sample=False, **options
    )


@given(
    st.sampled_from(DECODERS),
    st.lists(st.integers(1, 9), min_size=1, max_size=3),
    st.sampled_from(["dynamic", "static"]),
    st.sampled_from([1, 3, 64]),
    st.sampled_from([None, 5, 17]),
)
def test_blocks_of_any_size_equal_single_steps(family, lengths, cache, size, eos):
    model = tiny(family)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("headwalk.tap.steps.MAX_STEPS", size)
        both_ways(model, generator(model, lengths, cache_implementation=cache, eos_token_id=eos))


@pytest.mark.parametrize("family", ["bloom", "falcon", "gptj", "deepseek", "t5"])
def test_other_architectures(family):
    model = tiny(family)
    both_ways(model, generator(model, (7, 7)), [hw.Sinks(), hw.Walk(), hw.Transport()])


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_under_autocast(attention):
    model = tiny("llama", attention)
    both_ways(model, torch.autocast("cpu", torch.bfloat16)(generator(model, (7, 7))))


def test_a_step_keeps_its_own_budget_of_edges():
    model, stats = tiny("llama"), [hw.Transport(max_edges=8), hw.Sinks(queries=[2, 7, 8], prefix="few_")]
    reports = both_ways(model, generator(model, (3, 6)), stats)
    np.testing.assert_allclose(*(report.sampling_error("gram_diagonal") for report in reports), rtol=1e-3)


def test_many_blocks_through_a_window_match_the_dense_reference():
    model = tiny("gemma3", max_position_embeddings=128)
    with hw.watch(model) as probe:
        output = model.generate(torch.tensor(token_lists(3)), max_new_tokens=70, do_sample=False)
    reference.assert_matches(probe.report(), reference.statistics(model, output[:, :-1].tolist()))


@pytest.mark.parametrize("host", [lambda model: model, bridge])
def test_generate_reads_each_weight_for_the_prompt_and_for_the_block(host, monkeypatch):
    model, reads, original = host(tiny("llama")), [], Projections.read
    monkeypatch.setattr(Projections, "read", lambda *given: reads.append(1) or original(*given))
    with hw.watch(model):
        model.generate(torch.tensor(token_lists(5)), max_new_tokens=20, do_sample=False, eos_token_id=1)
    assert len(reads) == 2 * 2


def nudge_keys(model, cache):
    cache.layers[1].keys.data[:, :, 0] *= 1.02


def nudge_weights(model, cache):
    model.model.layers[0].self_attn.o_proj.weight.data.mul_(1.02)


@pytest.mark.parametrize("change", [nudge_keys, nudge_weights])
@pytest.mark.parametrize("where", ["loop", "hook", "processor"])
def test_the_users_code_may_change_the_cache_or_the_weights_between_steps(change, where):
    """In bf16 a change this small would pass the checks, were the steps measured together."""
    model, ids = tiny("llama").bfloat16(), torch.tensor(token_lists(12))
    weights = copy.deepcopy(model.state_dict())

    def between(cache):
        if cache.get_seq_length() == 8:
            change(model, cache)

    if where == "hook":
        model.model.register_forward_pre_hook(
            lambda _, a, named: between(named["past_key_values"]), with_kwargs=True
        )

    def run(probe):
        cache, options = tf.DynamicCache(config=model.config), {"max_new_tokens": 8, "do_sample": False}
        if where == "loop":
            for part in (ids[:, :5], *ids[:, 5:].split(1, 1)):
                model(part, past_key_values=cache)
                between(cache)
        elif where == "hook":
            model.generate(ids[:, :5], **options)
        else:
            processors = [lambda _, scores: between(cache) or scores]
            model.generate(ids[:, :5], past_key_values=cache, logits_processor=processors, **options)
        model.load_state_dict(weights)

    both_ways(model, run)


def test_another_thread_may_ask_for_reports_while_generate_runs():
    model, outputs = tiny("llama"), []
    with hw.attach(model) as handle, ThreadPoolExecutor(1) as pool:
        for _ in range(3):
            work = pool.submit(
                model.generate, torch.tensor(token_lists(10)), max_new_tokens=30, do_sample=False
            )
            while not wait([work], 0.005).done:
                with suppress(hw.InputError):
                    handle.report()
            outputs += work.result()[:, :-1].tolist()
    reference.assert_matches(handle.report(), reference.statistics(model, outputs))


def test_a_static_cache_may_be_reset_for_the_next_prompt():
    model, texts = tiny("llama"), token_lists(9, 9)
    cache = tf.StaticCache(model.config, max_cache_len=16)
    with torch.no_grad(), hw.watch(model, per_input=True) as probe:
        for ids in torch.tensor(texts)[:, None]:
            for part in (ids[:, :5], *ids[:, 5:].split(1, 1)):
                model(part, past_key_values=cache)
            cache.reset()
    reference.assert_matches(probe.report(), reference.statistics(model, texts))


def test_steps_before_an_error_still_count_and_a_nan_stops_generate():
    model, (ids,) = tiny("llama"), token_lists(6)

    def stop(tokens, scores):
        if tokens.shape[1] == 10:
            seen.append(tokens.tolist())
            raise KeyboardInterrupt
        return scores

    seen = []
    with pytest.raises(KeyboardInterrupt), hw.watch(model) as probe:
        model.generate(torch.tensor([ids]), max_new_tokens=9, do_sample=False, logits_processor=[stop])
    reference.assert_matches(probe.report(), reference.statistics(model, seen[0]))
    model.model.layers[1].self_attn.v_proj.register_forward_hook(
        lambda module, args, v: v * torch.nan if v.shape[1] == 1 else v
    )
    with hw.watch(model), pytest.raises(hw.InputError, match="Layer 1 has a non-finite"):
        model.generate(torch.tensor([ids]), max_new_tokens=9, do_sample=False)


@pytest.mark.parametrize(
    ("family", "cache"),
    [("gpt2", "dynamic"), ("gemma3", "dynamic"), ("gemma3", "static"), ("llama", "static")],
)
def test_capture_keeps_each_key_and_value_once(family, cache):
    model = tiny(family)
    with hw.capture(model) as run:
        output = model.generate(
            torch.tensor(token_lists(6)), max_new_tokens=45, do_sample=False, cache_implementation=cache
        )
    for number, dense in enumerate(reference.dense_layers(model, output[0, :-1].tolist())):
        steps = [call[number] for call in run.calls]
        assert len({part.untyped_storage().data_ptr() for step in steps for part in (step.k, step.v)}) == 2
        for slot, step in enumerate(steps, 5):
            expected = dense.A[:, slot, step.key_positions[0]]
            torch.testing.assert_close(step.pattern()[0, :, -1].double(), expected, rtol=1e-4, atol=1e-6)
            torch.testing.assert_close(
                step.output()[0, -1].double(), dense.output[slot], rtol=1e-4, atol=1e-4
            )


@torch.no_grad()
def test_capture_keeps_keys_as_each_step_saw_them():
    model, ids = tiny("llama"), torch.tensor(token_lists(7))
    with hw.capture(model, layers=1) as run:
        cache = model(ids[:, :5]).past_key_values
        model(ids[:, 5:6], past_key_values=cache)
        before = cache.layers[1].keys.clone()
        nudge_keys(model, cache)
        model(ids[:, 6:], past_key_values=cache)
    assert torch.equal(run.calls[1][1].k, before) and torch.equal(run.calls[2][1].k, cache.layers[1].keys)
