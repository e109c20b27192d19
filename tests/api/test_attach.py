import asyncio
import contextvars
import copy
import gc
import signal
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import reference
import torch
from edit_cases import INPUTS, Boost, boosted, spec
from edit_reference import assert_close, edited_run
from models import HOSTS, attachments, in_host, logits_of, padded, tiny, tiny_tokenizer, token_lists

import headwalk as hw

BATCH = padded(INPUTS[:1])


@pytest.mark.parametrize("host", HOSTS)
def test_it_stays_on_until_it_is_removed_whoever_calls(host):
    model = tiny("llama")
    edited = edited_run(model, INPUTS[0], [spec("scores", function=boosted)])[0]
    hosted, handler = in_host(model, host), signal.getsignal(signal.SIGINT)
    before, clean = attachments(hosted), logits_of(hosted, BATCH)
    contextvars.Context().run(hw.attach, hosted, Boost(2.0))
    gc.collect()

    def run():
        return logits_of(hosted, BATCH)[0]

    async def in_a_task():
        return run()

    with ThreadPoolExecutor(1) as pool:
        for logits in (run(), asyncio.run(in_a_task()), pool.submit(run).result()):
            assert_close(logits, edited)
        (handle,) = hw.attached(hosted)
        assert "Boost(amount=2.0)" in repr(handle) and signal.getsignal(signal.SIGINT) is handler
        pool.submit(handle.remove).result()
    handle.remove()
    assert torch.equal(logits_of(hosted, BATCH), clean)
    assert attachments(hosted) == before and hw.attached(hosted) == []


def test_reports_cover_the_calls_since_the_last_reset():
    model = tiny("llama")
    handle = hw.attach(model)
    with pytest.raises(hw.InputError, match="has not run since"):
        handle.report()
    model(**padded(INPUTS, "left"))
    reference.assert_matches(handle.report(), reference.statistics(tiny("llama"), INPUTS))
    handle.reset()
    tokens = model.generate(torch.tensor(INPUTS[1:]), max_new_tokens=3, do_sample=False)
    handle.remove()
    model(**BATCH)
    reference.assert_matches(handle.report(), reference.statistics(model, [tokens[0, :-1].tolist()]))
    handle.reset()
    assert hw.attached(model) == []


def test_threads_that_run_at_once_all_count():
    model, inputs = tiny("llama"), token_lists(*range(10, 34))
    with hw.attach(model, stats=hw.Sinks(), layers=iter([0, 1])) as handle, ThreadPoolExecutor(4) as pool:
        handle.reset()
        list(pool.map(lambda ids: model(torch.tensor([ids])), inputs))
    reference.assert_matches(handle.report(), reference.statistics(model, inputs), reference.SINKS)


def test_it_composes_with_blocks_and_stays_out_of_side_runs_and_copies():
    model, mean = tiny("llama"), hw.AblateHeads([0], mode="mean", reference=INPUTS, layers=1)
    with hw.intervene(model, hw.Temperature(2.0), mean):
        expected = hw.profile(model, INPUTS, progress=False)
    handle = hw.attach(model, hw.Temperature(2.0), stats=hw.Sinks())
    with hw.intervene(model, mean):
        report = hw.profile(model, INPUTS, progress=False)
    reference.assert_same(report, expected)
    assert report.protocol["edits"] == expected.protocol["edits"] and handle.report().protocol["inputs"] == 2
    assert torch.equal(copy.deepcopy(model)(**BATCH).logits, tiny("llama")(**BATCH).logits)
    handle.remove()


def test_running_the_cell_again_is_refused_and_detach_removes_all():
    model = tiny("llama")
    before, first = attachments(model), hw.attach(model.model, hw.Temperature(2.0))
    for t in (2.0, 3.0):
        with pytest.raises(hw.InputError, match=r"Temperature\(2.0\) is on this model already"):
            hw.attach(model, hw.Temperature(t))
    assert_close(
        model(**BATCH).logits[0], edited_run(tiny("llama"), INPUTS[0], [spec("temperature", t=2.0)])[0]
    )
    second = hw.attach(model, hw.Temperature(3.0), compound=True)
    assert_close(
        model(**BATCH).logits[0], edited_run(tiny("llama"), INPUTS[0], [spec("temperature", t=6.0)])[0]
    )
    assert hw.attached(model) == [first, second]
    hw.detach(model)
    assert attachments(model) == before


@pytest.mark.parametrize("host", HOSTS)
def test_a_model_that_is_dropped_while_attached_is_freed(host):
    from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

    model = tiny("llama")
    alive, hosted = weakref.ref(model.model.layers[0].self_attn), in_host(model, host)
    hw.attach(hosted, Boost(1.0), stats=[hw.Sinks(), hw.Energy()])
    hw.profile(hosted, INPUTS, progress=False)
    del model, hosted
    for _ in range(3):
        gc.collect()
    assert alive() is None and "get_interface" not in vars(ALL_ATTENTION_FUNCTIONS)


def test_mistakes_are_named_and_leave_nothing_behind():
    model = tiny("llama")
    before = attachments(model)
    for edits, options, words in (
        ([hw.AblateSink()], dict(layers=0), "give layers= to the edit"),
        ([hw.AblateSink()], dict(stats=hw.Sinks(), layers=7), "Layer 7"),
        ([hw.AblateSink], {}, "attach takes edits"),
        ([hw.Sinks()], {}, "Statistics go in stats="),
    ):
        with pytest.raises(hw.InputError, match=words):
            hw.attach(model, *edits, **options)
    assert attachments(model) == before
    handle = hw.attach(model, hw.Temperature(2.0, queries=slice(50, None)))
    with pytest.raises(hw.InputError, match="stats="):
        handle.report()
    model(**BATCH)
    with pytest.raises(hw.InputError, match="selected nothing"):
        handle.remove()


def test_a_misspelt_string_is_an_error_from_report_and_from_every_way_of_removing():
    model, edit = tiny("llama"), hw.Knockout(None, hw.matching("x7", tokenizer=tiny_tokenizer()))
    before = attachments(model)
    for remove in (lambda handle: handle.remove(), lambda handle: hw.detach(model)):
        other, handle = hw.attach(model, hw.Temperature(2.0)), hw.attach(model, edit, stats=hw.Sinks())
        model(**BATCH)
        for call in (type(handle).report, remove, type(handle).report):
            with pytest.raises(hw.InputError, match=r"matching\('x7'\)"):
                call(handle)
        assert handle not in hw.attached(model)
        other.remove()
    with pytest.raises(ZeroDivisionError), hw.attach(model, edit):
        model(**BATCH).logits.sum().item() / 0
    assert attachments(model) == before


def test_a_forgotten_handle_is_named_when_it_refuses_a_call():
    model = tiny("llama")
    hw.attach(model, stats=hw.Sinks())
    with pytest.raises(hw.UnsupportedModelError, match=r"(?s)uncached generate.*Sinks.*hw\.detach\(model\)"):
        model.generate(**BATCH, use_cache=False, max_new_tokens=2)
    hw.detach(model)
    assert model.generate(**BATCH, use_cache=False, max_new_tokens=2).shape == (1, 11)
