import math
from dataclasses import replace

import numpy as np
import pytest
import reference
import torch
from hypothesis import given
from hypothesis import strategies as st
from models import padded, tiny, token_lists
from synthetic import LargestTensor, random_call
from torch.utils._python_dispatch import TorchDispatchMode

import headwalk as hw
from headwalk.engine import reductions, tiles
from headwalk.engine.attending import full_pattern
from headwalk.engine.sweep import Backend
from headwalk.record import Attention, Visibility
from headwalk.tap.masks import read_pairwise
from headwalk.transport import forms, ov, products


@pytest.mark.parametrize("family", ["gemma2", "gpt_oss", "bert"])
@pytest.mark.parametrize("rows", [1, 7, 100])
@pytest.mark.parametrize("keeps_walk", [False, True])
@pytest.mark.parametrize("lengths", [(16, 16), (16, 3, 9)])
def test_tile_size_changes_nothing(monkeypatch, family, rows, keeps_walk, lengths):
    monkeypatch.setattr(tiles, "CPU_TILE_ELEMENTS", 4 * 16 * rows)
    monkeypatch.setattr(tiles, "MAX_BUDGETS", 1)
    monkeypatch.setattr(reductions, "KEPT_WALK_ELEMENTS", 2**20 * keeps_walk)
    model, inputs = tiny(family), token_lists(*lengths)
    with hw.watch(model, per_input=True, backend="torch") as probe:
        model(**padded(inputs, "left"))
    reference.assert_matches(probe.report(), reference.statistics(model, inputs))


def scaled_queries(factor):
    model = tiny("llama")
    for layer in model.model.layers:
        layer.self_attn.q_proj.weight.data *= factor
    return model


def test_uniform_rows_have_entropy_ln_keys():
    report = hw.profile(scaled_queries(0), token_lists(12), progress=False)
    np.testing.assert_allclose(report["entropy"], math.lgamma(13) / 12, rtol=1e-6)


def test_one_hot_rows_have_no_entropy_and_underflowed_edges_keep_their_transport():
    model, inputs = scaled_queries(1e5), token_lists(12)
    with hw.capture(model) as run:
        report = hw.profile(
            model, inputs, stats=[hw.Sinks(), hw.Transport(edges="uniform"), hw.Energy()], progress=False
        )
    np.testing.assert_allclose(report["entropy"], 0, atol=1e-12)
    assert all(np.isfinite(report[key]).all() for key in report)
    layer = run[0]
    logs = (
        (layer.q.double() @ layer.k.double().repeat_interleave(2, 1).mT)[0, :, 11]
        .mul(6**-0.5)
        .log_softmax(-1)
    )
    key = int(layer.walk()[0, 11].argmin())
    assert layer.walk()[0, 11, key] == 0
    torch.testing.assert_close(layer.mixing_weights(11, key).double(), logs[:, key].softmax(0))


@given(
    st.integers(1, 9),
    st.integers(0, 4),
    st.none() | st.integers(0, 5),
    st.none() | st.integers(0, 5),
    st.booleans(),
    st.integers(0, 99),
)
def test_any_mask_gives_the_dense_softmax(queries, past, before, after, holes, seed):
    torch.manual_seed(seed)
    keys = queries + past
    key_real = torch.rand(2, keys) < 0.8
    distance = torch.arange(keys) - torch.arange(past, keys)[:, None]
    mask = (distance >= -(99 if before is None else before)) & (distance <= (99 if after is None else after))
    mask = mask & key_real[:, None, None] & ((torch.rand(2, 4, queries, keys) < 0.7) | (not holes))
    q, k = torch.randn(2, 4, queries, 3), torch.randn(2, 2, keys, 3)
    visibility, _ = read_pairwise(mask, key_real[:, past:], key_real)
    dense = (q @ k.repeat_interleave(2, 1).mT).masked_fill(~mask, -torch.inf).softmax(-1).nan_to_num()
    torch.testing.assert_close(
        full_pattern(Attention(visibility, q, k)), dense * key_real[:, None, past:, None]
    )
    assert holes or visibility.irregular is None


def test_no_tensor_grows_with_the_square_of_the_length(monkeypatch):
    monkeypatch.setattr(tiles, "CPU_TILE_ELEMENTS", 2**15)
    monkeypatch.setattr(reductions, "KEPT_WALK_ELEMENTS", 2**16)
    monkeypatch.setattr(forms, "CPU_PRODUCTS", 2**15)
    model, sizes = tiny("llama", max_position_embeddings=2048), []
    for length in (512, 1024):
        with LargestTensor() as largest:
            hw.profile(model, token_lists(length), progress=False, backend="torch")
        sizes.append(largest.size)
    assert sizes[1] <= 2 * sizes[0] and sizes[1] < 1024 * 1024


class Operations(TorchDispatchMode):
    """The name and the arguments' shapes of each operation that is not a view."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if not function.is_view and "_unsafe_view" not in str(function):
            self.seen.append((str(function), *(each.shape for each in args if torch.is_tensor(each))))
        return function(*args, **(kwargs or {}))


@pytest.mark.parametrize(
    "options",
    [{}, {"groups": 4, "softcap": 5.0}, {"before": 300}, {"after": None, "lengths": (1088,)}, {"sinks": True}]
    + [{"lengths": (1100, 700), "left": left} for left in (False, True)],
    ids=str,
)
def test_a_long_input_in_head_groups_blocks_and_round_widths(monkeypatch, options):
    monkeypatch.setattr(tiles, "CPU_TILE_ELEMENTS", 2**16)
    monkeypatch.setattr(reductions, "KEPT_WALK_ELEMENTS", 0)
    monkeypatch.setattr(products, "_FEWEST_MULTIPLICATIONS", 0)
    (before, dense_before), (call, dense) = (
        random_call(**{"lengths": (1100,), **options}, seed=seed) for seed in (0, 1)
    )
    attention, real = call.attention, call.attention.visibility.query_real
    columns, entropy = (
        reductions.ColumnSums(attention, real[:, None].float()),
        reductions.RowEntropy(attention),
    )
    walks = reductions.WalkProducts(attention, reductions.WalkProducts(before.attention, None, True), False)
    spread = reductions.Spread(attention, call.x * real[..., None])
    with Operations() as operations:
        Backend("torch").fill(attention, [columns, entropy])
        Backend("torch").fill(attention, [walks, spread])
    assert any("convolution" in name for name, *_ in operations.seen) == products._HAS_ONEDNN
    for row, (own, layer, earlier) in enumerate(zip(real, dense, dense_before, strict=True)):
        A, walk = layer.A, layer.A.mean(0)
        for found, expected in [
            (columns.sums[row, 0][:, own], A.sum(1)),
            (entropy.entropy[row][:, own], torch.special.entr(A).sum(-1)),
            (walks.overlap[row, own], (walk * earlier.A.mean(0)).sum(-1)),
            (spread.spread[row, own], (walk * torch.cdist(layer.x, layer.x).square()).sum(-1)),
        ]:
            torch.testing.assert_close(found.double(), expected, rtol=1e-4, atol=1e-5)


def test_a_long_inputs_tiles_have_few_widths():
    real = torch.ones(1, 8192, dtype=torch.bool)
    attention = Attention(
        Visibility(real, real, after=0), torch.zeros(1, 9, 8192, 1), torch.zeros(1, 3, 8192, 1)
    )
    assert len({tile.keys.stop for tile in tiles.tiles(attention)}) == 32


def test_a_short_inputs_grams_take_few_launches():
    weights = ov.OVWeights(torch.randn(12, 8, 4), torch.randn(12, 4), torch.randn(12, 4, 8), torch.zeros(8))
    values = torch.randn(1, 12, 48, 4)
    ov.message_grams(values, weights)
    with Operations() as operations:
        ov.message_grams(values, weights)
    assert len(operations.seen) <= 6, operations.seen


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("options", [{}, {"softcap": 2.0, "sinks": True}])
def test_work_in_place_leaves_gradients_and_vmap_right(options):
    attention = random_call(lengths=(5, 3), size=2, dtype=torch.float64, **options)[0].attention
    q, k, grams = attention.q.nan_to_num(), attention.k.nan_to_num(), torch.randn(2, 5, 4, 4).double()

    def parts(q, grams):
        tile = next(tiles.tiles(replace(attention, q=q, k=k)))
        return tile.pattern, reductions.squared_messages(tile, grams + grams.mT, tile.pattern)

    assert torch.autograd.gradcheck(parts, (q.clone().requires_grad_(), grams.clone().requires_grad_()))
    mapped = torch.vmap(parts, (0, None))(torch.stack([2 * q, q]), grams)
    torch.testing.assert_close([part[1] for part in mapped], list(parts(q, grams)))
