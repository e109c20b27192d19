"""Facts about a layer's mask and scores that need no softmax."""

from dataclasses import replace

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from headwalk.engine.reductions import zeros
from headwalk.engine.sparse import edge_weights
from headwalk.engine.tiles import tile_slices, tiles
from headwalk.errors import NotApplicableError
from headwalk.record import Attention, upload


def rows_seeing(
    attention: Attention, rows: Bool[Tensor, "batch query"]
) -> Float[Tensor, "batch mask_head key"]:
    """How many of these rows the model's own mask lets see each key. `rows` is on the CPU."""
    visibility, (batch, _, _, keys), device = attention.visibility, attention.shape, attention.device
    if attention.edges is not None:
        inputs, receivers, senders = attention.edges.pairs.triples
        counted = upload(rows, device)[inputs, receivers].to(attention.dtype)
        return zeros(attention, batch, keys).index_put((inputs, senders), counted, accumulate=True)[:, None]
    if visibility.irregular is None:
        start, stop = visibility.key_ranges
        changes = torch.zeros(batch, keys + 1, dtype=torch.long, device="cpu")
        changes.scatter_add_(1, start, rows.long()).scatter_add_(1, stop, -rows.long())
        return upload(
            (changes.cumsum(1)[:, None, :-1] * visibility.key_real[:, None]).to(attention.dtype), device
        )
    counts, rows = zeros(attention, batch, visibility.irregular.shape[1], keys), upload(rows, device)
    for some, part in tile_slices(attention):
        seen = visibility.allowed(some, part, slice(0, keys), device)
        counts[some] += (seen & rows[some, None, part, None]).sum(2)
    return counts


def highest_scores(attention: Attention) -> Float[Tensor, "batch head query"]:
    """Each row's largest visible score, before any soft cap. A row with no key has the lowest finite number."""
    batch, heads, queries, _ = attention.shape
    lowest = torch.finfo(attention.dtype).min
    highest = zeros(attention, batch, queries, heads).fill_(lowest)
    if (edges := attention.edges) is not None:
        assert attention.edge_scores is not None
        scores = attention.edge_scores.to(attention.dtype)
        if attention.row_scale is not None:
            scores = scores * attention.row_scale[edges.inputs, :, edges.receivers]
        rows = (edges.inputs * queries + edges.receivers)[:, None].expand_as(scores)
        highest.view(-1, heads).scatter_reduce_(
            0, rows, scores.where(edge_weights(attention).allowed, lowest), "amax"
        )
        return highest.mT
    if attention.softcap is not None:
        # Edits and hooks change the scores after the cap.
        attention = replace(
            attention, softcap=None, given_scores=None, row_scale=None, block_scores=None, score_rewrites=()
        )
    if attention.q is None and attention.given_scores is None:
        raise NotApplicableError("its host shows the scores only after a soft cap or the softmax")
    for tile in tiles(attention):
        tile.raise_rows(highest, tile.scores.amax(-1).mT)
    return highest.mT
