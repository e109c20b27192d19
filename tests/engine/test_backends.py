import dataclasses
import sys
import types

import pytest
import reference
import torch
from hypothesis import given
from hypothesis import strategies as st
from models import tiny, token_lists
from synthetic import assert_backend_matches, random_call, streamed

import headwalk as hw
from headwalk.engine import fused as comparing
from headwalk.engine import reductions, sweep
from headwalk.engine.edge_means import EdgeMeans
from headwalk.record import Attention
from headwalk.transport.ov import message_grams

FILL_BY_TILES = sweep.fill_by_tiles
# Kernels that are right until a test spoils them, and need no GPU. They show how "auto" checks Triton's.
kernel = types.ModuleType("spare_kernels")
kernel.fill = FILL_BY_TILES
kernel.message_grams = lambda values, bias, weights: message_grams(values, weights, bias)
with_kernels = pytest.mark.usefixtures("spare_kernels")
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


@pytest.fixture
def spare_kernels(monkeypatch):
    support = dataclasses.replace(sweep.TRITON_KERNELS, name="spare", module=kernel.__name__)
    monkeypatch.setitem(sys.modules, kernel.__name__, kernel)
    monkeypatch.setattr(sweep, "_automatic", lambda device: support)


@given(CALLS, st.booleans())
def test_the_pytorch_path_matches_the_dense_reference(options, keeps_walk):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(reductions, "KEPT_WALK_ELEMENTS", 2**20 * keeps_walk)
        assert_backend_matches("torch", "torch", **options)


def wrong(fill, attention, wanted):
    fill(attention, wanted)
    for reduction in wanted:
        getattr(reduction, reduction.outputs[0]).mul_(1.001)


def broken(fill, attention, wanted):
    fill(attention, wanted)
    raise RuntimeError("out of resources")


@with_kernels
@pytest.mark.parametrize(("fault", "message"), [(wrong, "disagreed"), (broken, "out of resources")])
def test_auto_falls_back_with_a_warning(monkeypatch, fault, message):
    monkeypatch.setattr(sweep, "_VERDICTS", {})
    monkeypatch.setattr(kernel, "fill", lambda *arguments, fill=kernel.fill: fault(fill, *arguments))
    model, inputs = tiny("llama"), token_lists(12, 10)
    with pytest.warns(hw.HeadwalkWarning, match=message):
        report = hw.profile(model, inputs, progress=False)
    assert report.protocol["backend"] == "torch"
    reference.assert_matches(report, reference.statistics(model, inputs))


KINDS = [
    reductions.ColumnSums,
    reductions.RowEntropy,
    reductions.RowMass,
    reductions.WalkProducts,
    reductions.MessageGain,
    reductions.Spread,
    EdgeMeans,
]


@pytest.fixture
def on_pytorch(monkeypatch):
    """With no verdicts yet, the kinds of reduction that PyTorch fills, and the rows of each call that it is given."""
    seen = []

    def fill_by_tiles(attention, wanted, real=sweep.fill_by_tiles):
        seen.extend((type(reduction), attention.shape[2]) for reduction in wanted)
        real(attention, wanted)

    monkeypatch.setattr(sweep, "_VERDICTS", {})
    for module in (sweep, comparing):
        monkeypatch.setattr(module, "fill_by_tiles", fill_by_tiles)
    return seen


def patch_fill(monkeypatch, after):
    def fill(attention, wanted, real=kernel.fill):
        real(attention, wanted)
        after(wanted)

    monkeypatch.setattr(kernel, "fill", fill)


def assert_right(lengths=(21, 9)):
    """Two layers give what PyTorch gives. Returns the paths that ran."""
    calls = [random_call(lengths, sinks=True, left=True, seed=seed)[0] for seed in (0, 1)]
    stats = [hw.Sinks(), hw.Walk(), hw.Energy(), hw.Transport(max_edges=2000)]
    values, ran = streamed(calls, "auto", stats)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sweep, "fill_by_tiles", FILL_BY_TILES)
        torch.testing.assert_close(values, streamed(calls, "torch", stats)[0], rtol=1e-4, atol=1e-6)
    return ran


@with_kernels
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("fault", "length"), [("failed", 21), ("disagreed", 21), ("disagreed", 150)])
def test_a_fault_bans_only_its_own_kernel(monkeypatch, on_pytorch, kind, fault, length):
    def spoil(wanted):
        for reduction in (r for r in wanted if type(r) is kind):
            if fault == "failed":
                raise RuntimeError("out of resources")
            getattr(reduction, reduction.outputs[0]).mul_(1.001)

    monkeypatch.setattr(comparing, "COMPARED_ROWS", 16)
    patch_fill(monkeypatch, spoil)
    with pytest.warns(hw.HeadwalkWarning, match=f"kernel for {kind.__name__} {fault}"):
        assert_right((length, 9))
    on_pytorch.clear()
    assert assert_right((length, 9)) == {"spare", "torch"}
    assert set(on_pytorch) == {(kind, length)}


@with_kernels
def test_kernels_that_fail_only_together_run_apart(monkeypatch, on_pytorch):
    failures = []

    def spoil(wanted):
        if len(wanted) > 1:
            failures.append(wanted)
            raise RuntimeError("out of resources")

    patch_fill(monkeypatch, spoil)
    assert assert_right() == {"spare"} and failures
    failures.clear()
    assert assert_right() == {"spare"} and not failures


@with_kernels
@pytest.mark.parametrize("length", [21, 150])
def test_a_wrong_kept_walk_is_caught(monkeypatch, on_pytorch, length):
    def spoil(wanted):
        for reduction in (r for r in wanted if isinstance(r, reductions.WalkProducts) and r.kept is not None):
            reduction.kept.copy_(reduction.kept.roll(1, 2))

    monkeypatch.setattr(comparing, "COMPARED_ROWS", 16)
    patch_fill(monkeypatch, spoil)
    with pytest.warns(hw.HeadwalkWarning, match="WalkProducts disagreed"):
        assert_right((length, 9))


@with_kernels
@pytest.mark.parametrize("keeps_walk", [False, True])
def test_a_long_input_is_compared_on_a_few_rows(monkeypatch, on_pytorch, keeps_walk):
    monkeypatch.setattr(comparing, "COMPARED_ROWS", 16)
    monkeypatch.setattr(reductions, "KEPT_WALK_ELEMENTS", 2**20 * keeps_walk)
    assert assert_right((150, 40, 9)) == {"spare"}
    assert {kind for kind, _ in on_pytorch} == set(KINDS)
    assert max(rows for _, rows in on_pytorch) <= 18


@with_kernels
@pytest.mark.parametrize("place", ["fill", "message_grams"])
@pytest.mark.parametrize(
    "error",
    [torch.OutOfMemoryError(), MemoryError(), RuntimeError("Triton Error [CUDA]: out of memory")],
    ids=repr,
)
def test_running_out_of_memory_bans_nothing(monkeypatch, on_pytorch, place, error):
    calls, real = [], getattr(kernel, place)

    def short_of_memory(*arguments):
        calls.append(real(*arguments))
        if is_short:
            raise error
        return calls[-1]

    monkeypatch.setattr(kernel, place, short_of_memory)
    is_short = True
    assert assert_right() == {"torch" if place == "fill" else "spare"}
    is_short = False
    calls.clear()
    assert assert_right() == {"spare"} and calls and all(sweep._VERDICTS.values())


@with_kernels
@pytest.mark.parametrize("fault", ["failed", "disagreed"])
def test_a_fault_in_the_grams_bans_only_them(monkeypatch, on_pytorch, fault):
    calls = []

    def spoilt(*arguments, real=kernel.message_grams):
        calls.append(arguments)
        if fault == "failed":
            raise RuntimeError("out of resources")
        return real(*arguments) * 1.001

    monkeypatch.setattr(comparing, "COMPARED_ROWS", 4)
    monkeypatch.setattr(kernel, "message_grams", spoilt)
    with pytest.warns(hw.HeadwalkWarning, match=f"message Grams {fault}"):
        assert assert_right() == {"spare"}
    assert len(calls) == 1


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


@with_kernels
@pytest.mark.parametrize("backend", ["auto", "triton"])
def test_what_a_backend_has_not_declared_goes_to_pytorch(backend, monkeypatch):
    @dataclasses.dataclass(frozen=True, eq=False)
    class Extended(Attention):
        novelty: float | None = None

    class Doubled(reductions.RowMass):
        def add(self, tile):
            tile.add_to_rows(self.mass.mT, 2 * tile.pattern.sum(-1).mT)

    plain, fused = random_call(lengths=(5,))[0].attention, {"auto": "spare", "triton": "triton"}[backend]
    known = {field.name: getattr(plain, field.name) for field in dataclasses.fields(plain)}

    def filled(attention, kind=reductions.RowMass):
        reduction = kind(attention)
        return sweep.Backend(backend).fill(attention, [reduction]), round(float(reduction.mass.mean()), 4)

    assert filled(Extended(**known)) == ({fused}, 1)
    assert filled(Extended(**known, novelty=0.0)) == ({"torch"}, 1)
    assert filled(plain, Doubled) == ({"torch"}, 2)
    monkeypatch.setattr(reductions.RowMass, "features", lambda self: {"a new option"})
    assert filled(plain) == ({"torch"}, 1)


@pytest.mark.parametrize(
    ("message", "is_so"),
    [
        ("CUDA error: out of memory", True),
        ("DefaultCPUAllocator: can't allocate memory", True),
        ("unable to mmap 64 bytes from file: Cannot allocate memory (12)", True),
        ("shapes cannot be multiplied", False),
    ],
)
def test_a_lack_of_memory_is_known_in_each_wording(message, is_so):
    assert sweep.is_out_of_memory(RuntimeError(message)) == is_so


@with_kernels
@pytest.mark.parametrize("is_inherited", [False, True])
def test_kernels_are_compared_with_exact_products_in_any_matmul_mode(monkeypatch, is_inherited):
    products, modes = torch.backends.mkldnn.matmul, set()

    def fill_by_tiles(attention, wanted):
        modes.add(products.fp32_precision)
        FILL_BY_TILES(attention, wanted)

    call, _ = random_call(lengths=(90, 70), size=64)
    monkeypatch.setattr(sweep, "_VERDICTS", {})
    monkeypatch.setattr(comparing, "fill_by_tiles", fill_by_tiles)
    settings = torch.backends.mkldnn if is_inherited else products
    settings.fp32_precision = "bf16"
    try:
        assert streamed([call], "auto", [hw.Sinks(), hw.Walk(), hw.Transport()])[1] == {"spare"}
        assert products.fp32_precision == "bf16"
    finally:
        settings.fp32_precision = "none"
    assert modes == {"ieee"} and products.fp32_precision == "none"


@pytest.mark.parametrize(
    ("version", "card", "lacking"),
    [("3.6.0", (8, 0), None), ("3.5.1", (9, 0), "Triton 3.6"), ("3.9.0", (7, 5), "capability 8.0")],
)
def test_triton_is_chosen_only_where_its_kernels_can_run(monkeypatch, version, card, lacking):
    monkeypatch.setattr(pytest.importorskip("triton"), "__version__", version)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: card)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "a card")
    device = torch.device("cuda", 0)
    assert sweep._automatic.__wrapped__(device) is (None if lacking else sweep.TRITON_KERNELS)
    if lacking:
        with pytest.raises(hw.UnsupportedModelError, match=lacking):
            sweep.Backend("triton")._kernels(device)
