import numpy as np
import pytest
import reference
import torch
from graph_models import Net, dense_run, random_graphs
from models import HOSTS, in_host, logits_of, packed, padded, tiny, token_lists
from synthetic import LargestTensor

import headwalk as hw
from headwalk.engine import tiles

INPUTS = token_lists(13, 6, 10)


class Distance(hw.Statistic):
    averages_rows = True

    def update(self, connection):
        rows = connection.query_mask
        total = torch.zeros(len(rows), connection.n_heads)
        for tile in connection.tiles():
            gap = (tile.query_positions[:, :, None] - tile.key_positions[:, None]).abs()
            total[tile.batch] += (
                tile.pattern.mul_(gap[:, None]).sum(-1) * rows[tile.batch, None, tile.rows]
            ).sum(-1)
        return {"distance": total / rows.sum(-1, keepdim=True)}


def dense_distances(layers):
    own = torch.arange(layers[0].A.shape[-1])
    return [(layer.A * (own[:, None] - own).abs()).sum(-1).mean(-1).tolist() for layer in layers]


@pytest.fixture
def thin_tiles(monkeypatch):
    monkeypatch.setattr(tiles, "MAX_CPU_TILE_ROWS", 3)
    monkeypatch.setattr(tiles, "CPU_TILE_ELEMENTS", 128)


@pytest.mark.parametrize("family", ["gemma2", "bert"])
@pytest.mark.parametrize("host", HOSTS)
def test_a_streamed_statistic_matches_the_dense_reference(family, host, thin_tiles):
    model = tiny(family)
    expected = [dense_distances(reference.dense_layers(model, ids)) for ids in INPUTS]
    hosted = in_host(model, host)
    for batch in (padded(INPUTS), *([packed([INPUTS])[0]] if family == "gemma2" else [])):
        with hw.watch(hosted, stats=Distance(), per_input=True) as probe:
            logits_of(hosted, batch)
        np.testing.assert_allclose(probe.report().per_input("distance"), expected, rtol=1e-4)


def test_it_follows_decoding_past_a_sliding_window():
    model = tiny("gemma2")
    with hw.watch(model, stats=Distance()) as probe:
        tokens = model.generate(torch.tensor(INPUTS[1:2]), max_new_tokens=5, do_sample=False)
    expected = dense_distances(reference.dense_layers(model, tokens[0, :-1].tolist()))
    np.testing.assert_allclose(probe.report()["distance"], expected, rtol=1e-4)


def test_sparse_layers_give_whole_rows_too(thin_tiles):
    net, graphs = Net("gat"), random_graphs(6, 11)
    report = hw.profile(net, graphs, stats=Distance(), per_input=True, progress=False)
    expected = [dense_distances(dense_run(net, graph)[1]) for graph in graphs]
    np.testing.assert_allclose(report.per_input("distance"), expected, rtol=1e-4)


def test_the_tiles_make_up_the_pattern_once_and_are_the_users_to_change(thin_tiles):
    model = in_host(tiny("gemma2"), "bridge")
    with torch.no_grad(), hw.capture(model) as run:
        model.run_with_hooks(
            torch.tensor(INPUTS[:1]), fwd_hooks=[("blocks.0.attn.hook_pattern", lambda A, hook: A / 2)]
        )
    for connection in (run[0], run[1]):
        whole = torch.zeros_like(connection.pattern())
        for tile in connection.tiles():
            whole[tile.batch, :, tile.rows, tile.keys] += tile.pattern
            tile.pattern.zero_()
        assert torch.equal(whole, connection.pattern()) and whole.any()


def test_no_tensor_grows_with_the_square_of_the_length():
    model = tiny("llama", max_position_embeddings=4096)
    with LargestTensor() as largest:
        hw.profile(model, token_lists(4096), stats=Distance(), layers=0, progress=False)
    assert largest.size <= 2**23
