"""No error or signal loses what had finished."""

import os
import signal
import subprocess
import sys
from itertools import count

import numpy as np
import pytest
import reference
import torch
from folders import TESTS
from models import attachments, tiny, token_lists

import headwalk as hw
from headwalk.api import watch
from headwalk.studies.comparisons import length_sweep as lengths

MODEL, INPUTS = tiny("llama"), token_lists(12, 14, 11, 13)
ONE_BY_ONE = {"batch_size": 1, "progress": False}
RUNS = {
    "profile": lambda inputs, **more: hw.profile(MODEL, inputs, per_input=True, **ONE_BY_ONE, **more),
    "sink_ablation": lambda inputs, **more: hw.sink_ablation(
        MODEL, inputs, modes="drop", **ONE_BY_ONE, **more
    ),
    "norm_sweep": lambda inputs, **more: hw.norm_sweep(MODEL, inputs, factors=[2], **ONE_BY_ONE, **more),
    "compare": lambda inputs, **more: hw.compare(MODEL, hw.AblateSink(), inputs, **ONE_BY_ONE, **more),
    "length_sweep": lambda inputs, **more: hw.length_sweep(MODEL, inputs, lengths=[11], **ONE_BY_ONE, **more),
    "sink_tokens": lambda inputs, **more: hw.sink_tokens(MODEL, inputs, threshold=0.3, **ONE_BY_ONE, **more),
}


def failing_on(ids, fail):
    def forward(model, batch):
        if batch["input_ids"][0, :5].tolist() == ids[:5]:
            fail()
        return model(**batch)

    return forward


def raising(error):
    def fail():
        raise error

    return fail


def assert_covers(result, name, inputs):
    whole = RUNS[name](inputs)
    if name == "sink_tokens":
        assert len(whole) and result.equals(whole) and result.attrs["interrupted"]
        return
    assert (
        result.protocol["interrupted"]
        and result.protocol["inputs"] == len(inputs)
        and result.kind == whole.kind
    )
    reference.assert_same(result, whole)


@pytest.mark.parametrize("name", RUNS)
def test_any_error_carries_what_had_finished(name):
    for error in (torch.OutOfMemoryError("CUDA out of memory"), SystemExit(3)):
        with pytest.raises(type(error)) as caught:
            RUNS[name](INPUTS, forward=failing_on(INPUTS[2], raising(error)))
        assert_covers(caught.value.partial_report, name, INPUTS[:2])

    def stream():
        yield from INPUTS[:3]
        raise ConnectionError("the stream broke")

    with pytest.raises(ConnectionError) as caught:
        RUNS[name](stream())
    assert_covers(caught.value.partial_report, name, INPUTS[:3])


@pytest.mark.parametrize("name", RUNS)
@pytest.mark.parametrize("number, kind", [(signal.SIGINT, KeyboardInterrupt), (signal.SIGTERM, SystemExit)])
def test_a_signal_ends_a_loop_of_runs_and_carries_what_had_finished(name, number, kind):
    before, handler, results = attachments(MODEL), signal.getsignal(number), []
    stopping = failing_on(INPUTS[2], lambda: signal.raise_signal(number))
    with pytest.raises(kind) as caught:
        for _ in range(2):
            results.append(RUNS[name](INPUTS, forward=stopping))
    assert not results and (kind is KeyboardInterrupt or caught.value.code == 143)
    assert_covers(caught.value.partial_report, name, INPUTS[:2])
    assert attachments(MODEL) == before and signal.getsignal(number) == handler


def test_graphons_keeps_the_inputs_that_had_both_their_runs():
    calls = count(1)

    def forward(model, batch):
        return 1 / 0 if next(calls) == 7 else model(**batch)

    with pytest.raises(ZeroDivisionError) as caught:
        hw.graphons(MODEL, INPUTS, forward=forward, resolution=3, **ONE_BY_ONE)
    assert caught.value.partial_report.data["input"].values.tolist() == [0, 1]


def kept_by(run, *args, **options):
    with pytest.raises(KeyboardInterrupt) as caught:
        run(*args, **options)
    return caught.value.partial_report


def test_with_nothing_finished_ctrl_c_carries_nothing():
    assert kept_by(RUNS["profile"], INPUTS, forward=failing_on(INPUTS[0], raising(KeyboardInterrupt))) is None


def test_a_users_own_handler_keeps_its_signal():
    seen = []
    previous = signal.signal(signal.SIGTERM, lambda *_: seen.append(1))
    try:
        report = RUNS["profile"](
            INPUTS, forward=failing_on(INPUTS[2], lambda: signal.raise_signal(signal.SIGTERM))
        )
    finally:
        signal.signal(signal.SIGTERM, previous)
    assert seen == [1] and report.protocol["inputs"] == 4


def stopped_at_call(number):
    calls = count(1)
    return lambda model, batch: (
        signal.raise_signal(signal.SIGINT) if next(calls) == number else model(**batch)
    )


def test_a_sweep_keeps_the_lengths_that_ran_on_the_same_inputs(monkeypatch):
    def sweep(inputs, stop, **options):
        result = kept_by(
            hw.length_sweep,
            MODEL,
            inputs,
            lengths=[5, 8, 11],
            forward=stopped_at_call(stop),
            progress=False,
            **options,
        )
        for length in result.data["length"].values:
            expected = reference.statistics(
                MODEL, [ids[:length] for ids in INPUTS[: result.protocol["inputs"]]]
            )
            np.testing.assert_allclose(
                result["entropy"].sel(length=length), expected["entropy"].mean(0), rtol=1e-4
            )
        return result.data["length"].values.tolist(), result.protocol["inputs"]

    assert sweep(INPUTS, 2, batch_size=1) == ([5], 1)
    assert sweep(INPUTS, 5, batch_size=1) == ([5, 8, 11], 1)
    assert sweep(INPUTS, 2) == ([5], 4)
    assert sweep(INPUTS, 3) == ([5, 8], 4)
    monkeypatch.setattr(lengths, "_CHUNK_TOKENS", 22)
    assert sweep(iter(INPUTS), 6) == ([5, 8, 11], 2)


def test_ctrl_c_while_the_result_is_built_loses_nothing(monkeypatch):
    build = watch.report_of
    monkeypatch.setattr(watch, "report_of", lambda *args: signal.raise_signal(signal.SIGINT) or build(*args))
    report = kept_by(RUNS["profile"], INPUTS)
    assert not report.protocol["interrupted"]
    reference.assert_matches(report, reference.statistics(MODEL, INPUTS))


def test_sigterm_while_a_failed_run_is_salvaged_still_ends_the_program(monkeypatch):
    build = watch.report_of
    monkeypatch.setattr(watch, "report_of", lambda *args: signal.raise_signal(signal.SIGTERM) or build(*args))
    with pytest.raises(SystemExit) as caught:
        RUNS["profile"](INPUTS, forward=failing_on(INPUTS[2], raising(MemoryError)))
    reference.assert_matches(caught.value.partial_report, reference.statistics(MODEL, INPUTS[:2]))


def test_a_partial_result_never_replaces_a_whole_or_a_larger_one(tmp_path):
    whole, (one, two) = (
        RUNS["profile"](INPUTS),
        (kept_by(RUNS["profile"], INPUTS, forward=stopped_at_call(n)) for n in (2, 3)),
    )

    def inputs_in(name):
        return hw.Report.load(tmp_path / name).protocol["inputs"]

    for result in (one, two):
        result.save(tmp_path / "r.json")
    with pytest.warns(hw.HeadwalkWarning, match="r.partial.json"):
        one.save(tmp_path / "r.json")
    assert (inputs_in("r.json"), inputs_in("r.partial.json")) == (2, 1)
    page = whole.to_html(tmp_path / "r.html")
    whole.save(tmp_path / "r.json")
    with pytest.warns(hw.HeadwalkWarning, match="left as it was"):
        two.save(tmp_path / "r.json")
        two.to_html(tmp_path / "r.html")
    assert (inputs_in("r.json"), inputs_in("r.partial.json")) == (4, 2)
    assert (tmp_path / "r.html").read_text() == page and (tmp_path / "r.partial.html").exists()


RANDOM_INTERRUPTS = """
import random, signal, time, torch
import headwalk as hw
from models import attachments, tiny

model, ids = tiny("llama"), torch.tensor([[5, 6, 7]])
before, logits = attachments(model), model(ids).logits
signal.signal(signal.SIGALRM, lambda *_: signal.raise_signal(signal.SIGINT))
blocks = hw.watch(model), hw.capture(model)


def open_and_close():
    with blocks[0], blocks[1]:
        pass


open_and_close()
start = time.perf_counter()
open_and_close()
seconds, caught = time.perf_counter() - start, 0
random.seed(0)
for _ in range(400):
    try:
        signal.setitimer(signal.ITIMER_REAL, 1e-6 + random.random() * seconds)
        open_and_close()
        time.sleep(0.2)
    except KeyboardInterrupt:
        caught += 1
    assert attachments(model) == before and signal.getsignal(signal.SIGINT) is signal.default_int_handler
assert caught > 380 and torch.equal(model(ids).logits, logits), caught
"""


@pytest.mark.slow
def test_ctrl_c_at_any_moment_of_opening_or_closing_leaves_the_model_clean():
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join([str(TESTS), *sys.path])}
    subprocess.run([sys.executable, "-c", RANDOM_INTERRUPTS], env=environment, check=True, timeout=240)
