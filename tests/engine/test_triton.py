"""On a CUDA device if there is one, and otherwise in Triton's interpreter."""

import json
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import reference
import torch
from models import padded, tiny, token_lists
from synthetic import assert_backend_matches, random_call, streamed

import headwalk as hw
from headwalk.engine import fused, reductions, sweep
from headwalk.engine.edge_means import EdgeMeans, EdgePlan
from headwalk.record import Attention, EdgeSet, Visibility
from headwalk.transport.forms import transport_forms
from headwalk.transport.ov import OVWeights

pytest.importorskip("triton")
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
CUDA = "headwalk.engine.triton"
# The interpreter multiplies the NaN that padding holds before it masks it.
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning:triton")


@pytest.fixture(autouse=True)
def language_patched_once_a_launch(monkeypatch):
    """The interpreter patches triton.language anew at every call of a helper, which is a third of its time."""
    from triton.runtime import interpreter

    patch, launch, patched = interpreter._patch_lang, interpreter.GridExecutor.__call__, set()

    def patch_once(function):
        if function.__module__ not in patched:
            patched.add(function.__module__)
            return patch(function)

    def launch_afresh(*arguments, **keywords):
        patched.clear()
        return launch(*arguments, **keywords)

    monkeypatch.setattr(interpreter, "_patch_lang", patch_once)
    monkeypatch.setattr(interpreter.GridExecutor, "__call__", launch_afresh)


@pytest.mark.parametrize(
    "options",
    [
        dict(lengths=(70, 9), heads=2, groups=1, size=64),
        dict(left=True, before=5, softcap=2.0, sinks=True, size=80),
        dict(after=None, heads=9, groups=3, lengths=(7, 1)),
        dict(lengths=(37,), before=3, after=3, heads=2, size=256, temperature=0.3),
        dict(lengths=(19,), dtype=torch.float16, size=128),
        dict(lengths=(19,), dtype=torch.bfloat16, size=96),
    ],
    ids=str,
)
def test_every_kernel_matches_the_dense_reference(options):
    assert_backend_matches("triton", "triton", device=DEVICE, **options)


def test_the_sample_is_pytorchs_own():
    call, _ = random_call(lengths=(40, 5, 23), heads=2, size=256, sinks=True, device=DEVICE)
    stats = [hw.Transport(max_edges=100)]
    torch.testing.assert_close(
        *(streamed([call], name, stats)[0] for name in ("triton", "torch")), rtol=1e-4, atol=1e-9
    )


def test_a_model_through_cached_decoding_with_a_sliding_layer():
    model, prompt = tiny("gpt_oss").to(DEVICE), token_lists(6)
    with hw.watch(model, backend="triton") as probe:
        tokens = model.generate(torch.tensor(prompt, device=DEVICE), max_new_tokens=3, do_sample=False)
    assert probe.report().protocol["backend"] == "triton"
    reference.assert_matches(probe.report(), reference.statistics(model.cpu(), [tokens[0, :-1].tolist()]))


def test_what_no_kernel_covers_takes_the_pytorch_path():
    model, inputs = tiny("llama").to(DEVICE), token_lists(7, 4)
    with hw.watch(model, stats=[hw.Sinks(), hw.Transport(edges="uniform")], backend="triton") as probe:
        model(**{name: part.to(DEVICE) for name, part in padded(inputs).items()})
    assert probe.report().protocol["backend"] == "torch, triton"
    expected = reference.statistics(model.cpu(), inputs, uniform=True)
    reference.assert_matches(probe.report(), expected, reference.SINKS + reference.TRANSPORT)


def random_attention(
    own, keys, heads=2, size=16, before=None, edited=False, dtype=torch.float32, chosen=False
):
    """Two inputs whose rows sit at `own`, and their float64 pattern. The second is padded on the left."""
    key_real = torch.arange(keys) >= torch.tensor([[0], [keys // 3]])
    real, queries = key_real.gather(1, own), own.shape[1]
    q, k = (torch.randn(2, h, n, size).mul(1.5).to(dtype) for h, n in ((heads, queries), (1, keys)))
    behind = own[..., None] - torch.arange(keys)
    seen = ((behind >= 0) & (behind <= (before or keys)) & real[..., None] & key_real[:, None])[:, None]
    masked, dropped = [], []
    if edited:
        for sets in (masked, dropped):
            sets.append(EdgeSet(torch.rand(2, heads, queries) < 0.5, torch.rand(2, keys) < 0.3))
            # Some rows lose every key.
            sets.append(EdgeSet(torch.rand(2, 1, queries) < 0.1, torch.ones(2, keys, dtype=torch.bool)))
    for edges in masked:
        seen = seen & ~(edges.rows[..., None] & edges.keys[:, None, None])
    scores = q.double() @ k.double().mT / size**0.5
    pattern = scores.masked_fill(~seen, -torch.inf).softmax(-1).nan_to_num()
    for edges in dropped:
        pattern = pattern * ~(edges.rows[..., None] & edges.keys[:, None, None])
    q, k = (
        q.masked_fill(~real[:, None, :, None], torch.nan),
        k.masked_fill(~key_real[:, None, :, None], torch.nan),
    )
    visibility = Visibility(real, key_real, before, 0, own_keys=own if chosen else None)
    attention = Attention(visibility, q.to(DEVICE), k.to(DEVICE), size**-0.5)
    return replace(attention, masked=tuple(masked), dropped=tuple(dropped)), pattern


def newest(queries, keys):
    return torch.arange(keys - queries, keys).expand(2, -1)


def filled(attention, *wanted):
    assert sweep.Backend("triton").fill(attention, list(wanted)) == {"triton"}


def assert_close(actual, expected):
    torch.testing.assert_close(actual.cpu().double(), expected, rtol=1e-4, atol=1e-6)


@pytest.fixture(params=[1, 40], ids="{} processors".format)
def processors(request, monkeypatch):
    """With one, a program takes several blocks of rows. With many, a block is split between programs."""
    torch.manual_seed(0)
    for module in ("layers", "walk_sums", "grams"):
        monkeypatch.setattr(f"{CUDA}.{module}.processors", lambda device: request.param)


SHAPES = {
    "prompt": dict(queries=130, keys=130, before=70, sets=1),
    "one step": dict(queries=1, keys=600, sets=1, dtype=torch.float16),
    "decoded block": dict(queries=5, keys=150, before=40, sets=17, edited=True),
    "chosen rows": dict(queries=70, keys=200, sets=9, chosen=True, edited=True, size=24),
    "many heads": dict(queries=3, keys=9, sets=1, heads=33),
}


@pytest.mark.usefixtures("processors")
@pytest.mark.parametrize("shape", SHAPES)
def test_sums_over_rows_and_columns(shape):
    options = dict(SHAPES[shape])
    queries, keys, sets = (options.pop(name) for name in ("queries", "keys", "sets"))
    own = (
        torch.rand(2, keys).argsort()[:, :queries].sort().values
        if "chosen" in options
        else newest(queries, keys)
    )
    attention, pattern = random_attention(own, keys, **options)
    heads, walk = pattern.shape[1], pattern.mean(1)
    weights, messages = torch.rand(2, sets, queries), torch.randn(2, keys, heads, 5)
    # A slice of a longer history, as in decoding.
    x = (torch.randn(2, keys + 2, 264 if queries == 3 else 40) + 1).to(attention.q.dtype)
    wanted = (
        columns := reductions.ColumnSums(attention, weights),
        entropy := reductions.RowEntropy(attention),
        mass := reductions.RowMass(attention),
        gain := reductions.MessageGain(attention, (messages @ messages.mT).to(DEVICE)),
        spread := reductions.Spread(attention, x.to(DEVICE)[:, 2:]),
    )
    filled(attention, *wanted)
    assert_close(columns.sums, torch.einsum("bsi,bhij->bshj", weights.double(), pattern))
    assert_close(entropy.entropy, -torch.xlogy(pattern, pattern).sum(-1))
    assert_close(mass.mass, pattern.sum(-1))
    moved = torch.einsum("bhij,bjhd->bijd", (pattern / pattern.sum(1, True)).nan_to_num(), messages.double())
    assert_close(gain.gain, (walk * moved.square().sum(-1)).sum(-1))
    x = x[:, 2:].double()
    gaps = x[torch.arange(2)[:, None], own][:, :, None] - x[:, None]
    assert_close(spread.spread, (walk * gaps.square().sum(-1)).sum(-1))


@pytest.mark.parametrize("way", ["kept walk", "recomputed walk"])
@pytest.mark.parametrize(
    ("earlier_keys", "keys", "chosen"), [(75, 140, False), (140, 75, False), (90, 90, True)]
)
def test_the_walk_against_a_layer_with_other_keys(monkeypatch, way, earlier_keys, keys, chosen):
    torch.manual_seed(0)
    monkeypatch.setattr(reductions, "KEPT_WALK_ELEMENTS", 2**20 * (way == "kept walk"))
    monkeypatch.setattr(f"{CUDA}.walk_sums.STORED_ELEMENTS", 3 * 64 * 96)
    back = (
        torch.rand(2, 75).argsort()[:, :66].sort(descending=True).values + 1
        if chosen
        else 66 - newest(66, 66)
    )
    first, earlier = random_attention(earlier_keys - back, earlier_keys, 3, 32, edited=True, chosen=chosen)
    second, pattern = random_attention(keys - back, keys, chosen=chosen)
    filled(first, before := reductions.WalkProducts(first, None, keep=True))
    filled(second, after := reductions.WalkProducts(second, before, keep=False))
    assert after.features() == {way}
    shared, walk = min(keys, earlier_keys), pattern.mean(1)
    assert_close(after.square, walk.square().sum(-1))
    assert_close(after.overlap, (walk[..., -shared:] * earlier.mean(1)[..., -shared:]).sum(-1))


@pytest.mark.parametrize(
    ("queries", "keys", "heads", "draws"), [(70, 80, 2, (3, 0)), (2, 700, 3, (150, 9)), (3, 12, 9, (0, 0))]
)
def test_edge_means_in_chunks(monkeypatch, queries, keys, heads, draws):
    torch.manual_seed(1)
    monkeypatch.setattr(f"{CUDA}.walk_sums.STORED_ELEMENTS", 1)
    monkeypatch.setattr(f"{CUDA}.edge_means.SHARE_ELEMENTS", 8 * 140)
    attention, pattern = random_attention(newest(queries, keys), keys, heads, edited=True)
    W_V, W_O = torch.randn(heads, 6, 3), torch.randn(heads, 3, 6)
    weights = OVWeights(*(t.to(DEVICE) for t in (W_V, torch.zeros(heads, 3), W_O, torch.zeros(6))))
    rows = attention.visibility.query_real & (torch.arange(queries) % 5 < 2)
    plan = EdgePlan(rows, torch.tensor(draws), np.arange(2 * queries, dtype=np.uint64).reshape(2, -1), True)
    filled(attention, means := EdgeMeans(attention, transport_forms(weights), plan))

    walk, eye = pattern.mean(1), torch.eye(6)
    O = torch.einsum("bhij,hde->bijde", (pattern / pattern.sum(1, True)).nan_to_num(), (W_V @ W_O).double())  # noqa: E741
    G = O.mT @ O
    c = G.diagonal(0, -1, -2).mean(-1)
    deviation = ((G / c[..., None, None] - eye).square().sum((-1, -2)).sqrt() / 6).nan_to_num()
    squares = (pattern * torch.linalg.matrix_norm(W_V @ W_O)[:, None, None]).square()
    chance = (1 / 6 + (squares / squares.sum(1, True)).square().sum(1) / 3).sqrt().nan_to_num()
    off_diagonal = ((G * (1 - eye)).square().sum((-1, -2)) / 30).sqrt()
    values = torch.stack([deviation, c, off_diagonal, c > 0, chance], -1)
    assert_close(means.weight, walk.sum(-1))
    for b, i in rows.nonzero().tolist():
        total, variance = walk[b, i] @ values[b, i], torch.zeros(5).double()
        if draws[b]:
            running, quantiles = walk[b, i].cumsum(0), plan.quantiles(torch.tensor([b]))[0, i]
            drawn = values[b, i, torch.searchsorted(running, quantiles * running[-1])] * running[-1]
            total, variance = drawn.mean(0), drawn.var(0) / draws[b]
        assert_close(means.sums[b, i], total)
        assert_close(means.variances[b, i], variance)


@pytest.mark.parametrize(
    ("dtype", "weight_dtype", "heads", "groups", "size", "scale", "biased"),
    [
        (torch.float32, torch.float32, 3, 3, 80, 1.0, True),
        (torch.float16, torch.float16, 4, 2, 128, 100.0, True),
        (torch.float16, torch.float16, 2, 1, 136, 1e-4, False),
        (torch.float16, torch.float32, 5, 1, 7, 1.0, True),
        (torch.bfloat16, torch.bfloat16, 2, 2, 64, 1.0, True),
    ],
    ids=str,
)
@pytest.mark.usefixtures("processors")
def test_message_grams(dtype, weight_dtype, heads, groups, size, scale, biased):
    bias = torch.randn(groups, size).mul(3 * biased).to(dtype)
    values = (torch.randn(2, 45, groups, size) + bias).to(dtype).transpose(1, 2)
    # As a Linear holds it. The scales put W_O W_O^T outside fp16's range.
    W_O = (torch.randn(40, heads * size) * scale).to(weight_dtype).T.unflatten(0, (heads, size))
    parts = torch.zeros(groups, 40, size), bias, W_O, torch.zeros(40)
    weights = OVWeights(*(part.to(DEVICE) for part in parts))
    grams = sweep.Backend("triton").message_grams(values.to(DEVICE), weights.b_V if biased else None, weights)
    by_head = (values.double() - bias.double()[:, None]).repeat_interleave(heads // groups, 1)
    messages = (by_head @ W_O.double()).transpose(1, 2)
    lengths = messages.norm(dim=-1, keepdim=True)
    cosines = grams.cpu() / lengths / lengths.mT
    torch.testing.assert_close(cosines, (messages / lengths) @ (messages / lengths).mT, rtol=0, atol=1e-5)
    assert not weights.memo


def test_auto_compares_each_kernel_once(monkeypatch):
    monkeypatch.setattr(sweep, "_automatic", lambda kind: sweep.TRITON_KERNELS)
    monkeypatch.setattr(sweep, "_VERDICTS", {})
    monkeypatch.setattr(fused, "COMPARED_ROWS", 4)
    assert_backend_matches("auto", "triton", device=DEVICE, lengths=(13, 6), heads=2)
    assert len(sweep._VERDICTS) >= 7 and all(sweep._VERDICTS.values())
    monkeypatch.delattr(sweep, "nearly_equal")
    monkeypatch.delattr(sweep, "compare")
    assert_backend_matches("auto", "triton", device=DEVICE, lengths=(12, 5), heads=2)


def test_a_score_that_is_not_finite_reaches_the_results():
    attention, _ = random_attention(newest(4, 9), 9)
    attention.k[0, :, 2] = torch.nan
    wanted = reductions.RowEntropy(attention), reductions.WalkProducts(attention, None, keep=False)
    filled(attention, *wanted)
    for result in (wanted[0].entropy, wanted[1].square):
        assert result[0].isnan().all() and result[1].isfinite().all()


def inspected(*arguments):
    script = Path(__file__).with_name("compile_kernels.py")
    environment = {**os.environ, "TRITON_INTERPRET": "0"}
    done = subprocess.run(
        [sys.executable, script, *arguments], env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr[-3000:]
    return json.loads(done.stdout)


PRODUCTS = {
    "row_parts",
    "column_sums",
    "walk_tiles",
    "walk_products",
    "walk_spread",
    "edge_forms",
    "pair_grams",
}
KERNELS = PRODUCTS | {"row_totals", "walk_totals", "draw_keys", "edge_shares", "edge_totals"}
# The most that one block may use. sm_86 and sm_89 have 99 KiB, which the tiles are sized for.
SHARED_LIMITS = {"80": 99 * 1024, "90": 227 * 1024}
USUAL = [
    f"{kind}-{size}{edits}"
    for kind in ("bf16", "fp16", "fp32")
    for size in (64, 128)
    for edits in ("", "-edited")
]
USUAL += ["12-heads", "9-heads", "128-heads"]
OTHERS = ["bf16-256-edited", "fp32-256", "size-80"]


@pytest.mark.parametrize("case", USUAL + OTHERS)
@pytest.mark.parametrize("architecture", SHARED_LIMITS)
def test_every_kernel_compiles_within_registers_and_shared_memory(architecture, case):
    used = inspected("resources", architecture, case)
    assert {one["kernel"] for one in used} == KERNELS
    assert {one["kernel"] for one in used if one["tensor_cores"]} == PRODUCTS
    assert [one for one in used if one["shared"] > SHARED_LIMITS[architecture]] == []
    assert [one for one in used if one["spilled"] and case in USUAL] == []


def test_no_shape_compiles_a_kernel_again_or_reads_from_the_device():
    found = inspected("variants")
    assert list(found["variants"].values()) == [dict.fromkeys(KERNELS, 1)] * 3
    assert found["launches"] == [len(KERNELS)] * 3
