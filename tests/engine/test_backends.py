import dataclasses

import pytest
import reference
import torch
from hypothesis import given
from hypothesis import strategies as st
from models import tiny, token_lists
from synthetic import assert_backend_matches, random_call, streamed

import headwalk as hw
from headwalk.engine import backends, reductions
from headwalk.engine.cpu import build, kernel
from headwalk.record import Attention

needs_compiler = pytest.mark.skipif(
    not build.compiler(), reason="the fused loop needs Linux and a C compiler"
)
CALLS = st.fixed_dictionaries(
    dict(
        lengths=st.lists(st.integers(1, 70), min_size=1, max_size=3).map(tuple),
        heads=st.sampled_from([2, 6]),
        size=st.sampled_from([1, 7, 16]),
        before=st.none() | st.integers(0, 20),
        after=st.sampled_from([0, 3, None]),
        softcap=st.sampled_from([None, 2.0, 50.0]),
        sinks=st.booleans(),
        temperature=st.sampled_from([None, 0.2]),
        left=st.booleans(),
        dtype=st.sampled_from([torch.float32, torch.bfloat16]),
    )
)


@given(CALLS)
def test_the_pytorch_path_matches_the_dense_reference(options):
    assert_backend_matches("torch", "torch", **options)


@needs_compiler
@given(CALLS, st.booleans())
def test_the_fused_loop_matches_the_dense_reference(options, keeps_walk):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(reductions, "KEPT_WALK_ELEMENTS", 2**20 * keeps_walk)
        assert_backend_matches("auto", "c", **options)


@needs_compiler
def test_the_fused_loop_draws_pytorchs_sample():
    call, _ = random_call(lengths=(90, 5, 23), sinks=True, left=True)
    stats = [hw.Transport(max_edges=200), hw.Transport(max_edges=20, queries=[-1, 2], prefix="few_")]
    torch.testing.assert_close(
        *(streamed([call], name, stats)[0] for name in ("auto", "torch")), rtol=1e-4, atol=1e-9
    )


@needs_compiler
@pytest.mark.parametrize("lanes", [4, 16])
def test_other_processors_vector_widths(monkeypatch, tmp_path, lanes):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(build, "FLAGS", (*build.FLAGS, "-O1", f"-DLANES={lanes}"))
    built = build.library.__wrapped__()
    monkeypatch.setattr(kernel, "library", lambda: built)
    assert_backend_matches("auto", "c", lengths=(70, 9), before=40, softcap=3.0, left=True)


def wrong(fill, attention, wanted):
    fill(attention, wanted)
    for reduction in wanted:
        getattr(reduction, reduction.outputs[0]).mul_(1.001)


def broken(fill, attention, wanted):
    fill(attention, wanted)
    raise RuntimeError("out of resources")


@needs_compiler
@pytest.mark.parametrize(("fault", "message"), [(wrong, "disagreed"), (broken, "out of resources")])
def test_auto_falls_back_with_a_warning(monkeypatch, fault, message):
    monkeypatch.setattr(backends, "_VERDICTS", {})
    monkeypatch.setattr(kernel, "fill", lambda *arguments, fill=kernel.fill: fault(fill, *arguments))
    model, inputs = tiny("llama"), token_lists(12, 10)
    with pytest.warns(hw.HeadwalkWarning, match=message):
        report = hw.profile(model, inputs, progress=False)
    assert report.protocol["backend"] == "torch"
    reference.assert_matches(report, reference.statistics(model, inputs))


@needs_compiler
def test_the_loop_builds_without_a_writable_cache(monkeypatch, tmp_path):
    (tmp_path / "file").touch()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "file"))
    assert build.library.__wrapped__().sweep


def test_a_backend_that_cannot_run_is_refused(monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    with pytest.raises(hw.UnsupportedModelError, match=r"CUDA device|needs Triton"):
        hw.profile(tiny("llama"), token_lists(12), backend="triton", progress=False)
    with pytest.raises(hw.InputError, match="backend is"):
        hw.watch(tiny("llama"), backend="cuda")


@pytest.mark.parametrize(
    "options", [{}, {"before": 4, "sinks": True, "softcap": 2.0, "dtype": torch.float16}]
)
def test_the_engine_never_reads_a_value_back(monkeypatch, options):
    """A tensor on the meta device has no values, so reading one, or mixing in a CPU tensor, raises."""
    monkeypatch.setattr(reductions, "KEPT_WALK_ELEMENTS", 2**20 * bool(options))
    call, _ = random_call(device="meta", **options)
    stats = [
        hw.Sinks(queries=slice(2, None)),
        hw.Walk(),
        hw.Energy(),
        hw.Transport(max_edges=50),
        hw.Transport(edges="uniform", prefix="u"),
    ]
    values, ran = streamed([call, call], "auto", stats)
    assert ran == {"torch"} and all(value.is_meta and len(value) == 2 for value in values.values())


@pytest.mark.parametrize("backend", ["auto", "triton"])
def test_what_a_backend_has_not_declared_goes_to_pytorch(backend, monkeypatch):
    @dataclasses.dataclass(frozen=True, eq=False)
    class Extended(Attention):
        novelty: float | None = None

    class Doubled(reductions.RowMass):
        def add(self, tile):
            tile.add_to_rows(self.mass.mT, 2 * tile.pattern.sum(-1).mT)

    plain, fused = random_call(lengths=(5,))[0].attention, {"auto": "c", "triton": "triton"}[backend]
    known = {field.name: getattr(plain, field.name) for field in dataclasses.fields(plain)}

    def filled(attention, kind=reductions.RowMass):
        reduction = kind(attention)
        return backends.Backend(backend).fill(attention, [reduction]), round(float(reduction.mass.mean()), 4)

    assert filled(Extended(**known)) == ({fused}, 1)
    assert filled(Extended(**known, novelty=0.0)) == ({"torch"}, 1)
    assert filled(plain, Doubled) == ({"torch"}, 2)
    monkeypatch.setattr(reductions.RowMass, "features", lambda self: {"a new option"})
    assert filled(plain) == ({"torch"}, 1)
