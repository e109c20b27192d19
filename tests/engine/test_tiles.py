import math

import numpy as np
import pytest
import reference
import torch
from hypothesis import given
from hypothesis import strategies as st
from models import padded, tiny, token_lists
from synthetic import LargestTensor

import headwalk as hw
from headwalk.engine import reductions, tiles
from headwalk.engine.attending import full_pattern
from headwalk.record import Attention
from headwalk.tap.masks import read_pairwise
from headwalk.transport import forms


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
