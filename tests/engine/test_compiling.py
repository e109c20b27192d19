"""When the tiles' functions are compiled, and that they then give the same numbers."""

import os
import subprocess
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from threading import Event

import pytest
import reference
import torch
from jaxtyping import Float
from models import tiny, token_lists
from synthetic import assert_backend_matches, random_call, streamed
from torch import Tensor

import headwalk as hw
from headwalk.engine import compiling

# Between them, these reach every function of a tile that can be compiled.
EVERY_PART = dict(softcap=3.0, sinks=True, left=True)


@pytest.fixture
def compilations(monkeypatch):
    """The names of the functions that go to the compiler."""
    names = []

    def compile_and_note(function, layouts, real=compiling._compile):
        names.append(function.__name__)
        return real(function, layouts)

    monkeypatch.setattr(compiling, "_compile", compile_and_note)
    monkeypatch.setattr(compiling, "_COMPILED", {})
    return names


@pytest.fixture
def attempts(monkeypatch):
    """The same in a fresh process, where every compilation fails."""
    names = []

    def fail(function, layouts):
        names.append(function.__name__)
        raise RuntimeError("no room for the object file")

    monkeypatch.setattr(compiling, "_compile", fail)
    monkeypatch.setattr(compiling, "_COMPILED", {})
    monkeypatch.setattr(compiling, "_ENTRIES", Counter())
    return names


def repay_at(monkeypatch, inputs):
    """Returns a model, for which compiling is repaid by that many inputs of 12 tokens."""
    model = tiny("llama")
    entries = inputs * model.config.num_hidden_layers * model.config.num_attention_heads * 12 * 12
    monkeypatch.setitem(compiling.REPAYING_ENTRIES, "cpu", entries)
    return model


def test_work_already_done_counts(monkeypatch, attempts):
    model, ids = repay_at(monkeypatch, 10), torch.tensor(token_lists(12))
    for count in range(1, 11):
        with hw.watch(model, stats=hw.Sinks()):
            model(ids)
        assert count > 7 or not attempts
    assert attempts == ["softmax_entropy"]


@pytest.mark.parametrize(("inputs", "is_repaid"), [(4, False), (11, True)])
def test_a_profile_knows_at_its_first_batch(monkeypatch, attempts, inputs, is_repaid):
    seen = []

    def forward(model, batch):
        seen.append(list(attempts))
        return model(**batch)

    options = dict(stats=hw.Sinks(), batch_size=1, forward=forward, progress=False)
    hw.profile(repay_at(monkeypatch, 10), token_lists(*[12] * inputs), **options)
    assert seen[1] == attempts == (["softmax_entropy"] if is_repaid else [])


def test_torch_never_compiles(monkeypatch, attempts):
    hw.profile(repay_at(monkeypatch, 0), token_lists(12), backend="torch", progress=False)
    assert not attempts


@pytest.mark.parametrize("backend", ["auto", "compiled"])
def test_a_compilation_that_fails_is_not_tried_again(monkeypatch, attempts, backend):
    model, inputs = repay_at(monkeypatch, 0), token_lists(12, 10, 12)
    warns = pytest.warns(hw.HeadwalkWarning, match="no room") if backend == "compiled" else nullcontext()
    with warns:
        report = hw.profile(model, inputs, backend=backend, batch_size=1, progress=False)
    assert report.protocol["backend"] == "torch"
    assert attempts and len(attempts) == len(set(attempts))
    reference.assert_matches(report, reference.statistics(model, inputs))


@pytest.mark.slow
def test_one_compilation_serves_every_size_mode_and_thread(compilations):
    assert_backend_matches("compiled", "compiled", **EVERY_PART)
    assert {"capped", "_filled", "softmax_beside_sinks", "softmax_entropy", "_mixed_squares"} <= set(
        compilations
    )
    compilations.clear()

    def check(lengths, mode=nullcontext):
        with mode():
            assert_backend_matches("compiled", "compiled", lengths=lengths, **EVERY_PART)

    # Sizes of 1, sizes equal to each other and to the heads', a last tile of one row, and those planned for.
    for lengths in [(1,), (1, 1), (2, 1), (4, 4, 4, 3), (16,), (129, 7), (67, 67, 5)]:
        check(lengths)
    for mode in (torch.no_grad, torch.inference_mode, lambda: torch.device("cpu")):
        check((9, 5), mode)
    calls = [random_call((40 + extra, 9), **EVERY_PART)[0] for extra in range(8)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda call: streamed([call], "compiled"), calls))
    for call, (values, ran) in zip(calls, results, strict=True):
        assert ran == {"compiled"}
        torch.testing.assert_close(values, streamed([call], "torch")[0], rtol=1e-4, atol=1e-6, equal_nan=True)
    assert not compilations
    # What one caller has forced does not change what "auto" runs for another.
    assert streamed(calls[:1], "auto")[1] == {"torch"}


@pytest.mark.slow
def test_auto_goes_over_to_compiled_code_and_says_so(monkeypatch):
    monkeypatch.setattr(compiling, "_COMPILED", {})
    monkeypatch.setattr(compiling, "_ENTRIES", Counter())
    model, inputs = repay_at(monkeypatch, 4), token_lists(*[12] * 6)
    with hw.watch(model) as probe:
        for ids in inputs:
            model(torch.tensor([ids]))
    assert probe.report().protocol["backend"] == "compiled, torch"
    reference.assert_matches(probe.report(), reference.statistics(model, inputs))


@compiling.fusable
def doubled(rows: Float[Tensor, "r c"]) -> Tensor:
    return rows * 2


@compiling.fusable
def doubled_if_wide(rows: Float[Tensor, "r c"]) -> Tensor:
    return rows * 2 if rows.shape[1] > 100 else rows


@pytest.mark.slow
def test_a_users_own_compiling_is_left_alone():
    from torch._dynamo.testing import CompileCounter

    def state():
        configs = torch._dynamo.config, torch._inductor.config, torch._functorch.config
        return [config.get_config_copy() for config in configs], torch.get_rng_state().tolist()

    rows = torch.arange(6.0, requires_grad=True).view(2, 3)
    own = torch.compile(lambda x: x + 1, backend=(counter := CompileCounter()))
    own(rows)
    before = state()
    with torch.compiler.set_stance("fail_on_recompile"), compiling.fusing(True, 0) as outcome:
        assert doubled(rows).requires_grad and not outcome.has_fused
        for part in (rows.detach(), rows.detach().T, rows.detach()[:1, 1:], rows.detach()[:0]):
            assert torch.equal(doubled(part), part * 2)
        own(rows)
    assert outcome.has_fused and counter.frame_count == 1 and state() == before


@pytest.mark.slow
def test_a_function_that_branches_on_a_size_stays_as_it_is():
    with compiling.fusing(True, 0) as outcome:
        assert doubled_if_wide(torch.ones(2, 3)).sum() == 6
    assert not outcome.has_fused and "would be right only where" in str(outcome.failure)


WITHOUT_A_COMPILER = """
import sys, warnings, torch, headwalk as hw
model = torch.nn.TransformerEncoderLayer(16, 2, 16, batch_first=True).eval()
x = torch.randn(2, 9, 16)
def report(backend):
    with hw.watch(model, backend=backend) as probe:
        model(x)
    return probe.report()
plain = report("auto")
assert "torch._dynamo" not in sys.modules
with warnings.catch_warnings(record=True) as caught:
    forced = report("compiled")
assert any("Compiling failed" in str(each.message) and "compiler" in str(each.message) for each in caught), caught
assert forced.protocol["backend"] == "torch" and (forced["entropy"] == plain["entropy"]).all()
"""


@pytest.mark.slow
def test_a_short_call_imports_no_compiler_and_a_machine_needs_none(tmp_path):
    missing = {"PATH": str(tmp_path), "CXX": "g++", "TORCHINDUCTOR_CACHE_DIR": str(tmp_path)}
    subprocess.run([sys.executable, "-c", WITHOUT_A_COMPILER], env=os.environ | missing, check=True)


@pytest.mark.slow
def test_other_threads_run_on_while_a_function_is_compiled():
    model, ids = tiny("llama"), torch.tensor(token_lists(5))
    own = torch.compile(lambda x: x + 1, backend="eager")
    tracing, done = Event(), Event()

    @compiling.fusable
    def slow_to_trace(rows: Float[Tensor, "r c"]) -> Tensor:
        tracing.set()
        assert done.wait(60)
        return rows * 2

    def compile_it():
        with compiling.fusing(True, 0) as outcome:
            slow_to_trace(torch.ones(2, 3))
        return outcome.has_fused

    own(ids)
    with ThreadPoolExecutor(1) as pool:
        compiled = pool.submit(compile_it)
        try:
            assert tracing.wait(60)
            assert torch.equal(own(ids), ids + 1)
            with hw.watch(model) as probe:
                model(ids)
        finally:
            done.set()
        assert compiled.result()
    reference.assert_matches(probe.report(), reference.statistics(model, ids.tolist()))
