"""Which keys each row can see, and how high it scores them.

These questions need no softmax, and most of them need only the mask. They give, for example, what each key would
receive if every row spread its attention evenly, which is the chance level for a sink.
"""

from dataclasses import replace

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from headwalk.engine.reductions import zeros
from headwalk.engine.sparse import edge_weights, scaled_scores
from headwalk.engine.tiles import tile_slices, tiles
from headwalk.errors import NotApplicableError
from headwalk.record import Attention, upload


def mask_sums(
    attention: Attention, weights: Float[Tensor, "batch set query"], is_spread: bool
) -> Float[Tensor, "batch set mask_head key"]:
    """For each key, the total weight of the rows that the model's own mask lets see it. `weights` is on the CPU.

    With `is_spread`, each row divides its weight evenly among its edges. No score is read. Under a band or on an edge
    list the cost is linear, and only an irregular mask is visited.
    """
    batch, _, queries, keys = attention.shape
    visibility, device = attention.visibility, attention.device
    sets = weights.shape[1]
    if (edges := attention.edges) is not None:
        # Parallel edges each take a share, but a row sees their key only once.
        every = edges.inputs, edges.receivers, edges.senders
        inputs, receivers, senders = every if is_spread else edges.pairs.triples
        rows = inputs * queries + receivers
        shares = upload(weights.to(attention.dtype), device).mT.flatten(0, 1)[rows]
        if is_spread:
            degrees = zeros(attention, batch * queries).index_add(0, rows, shares.new_ones(len(rows)))
            shares = shares / degrees[rows, None]
        sums = zeros(attention, batch * keys, sets).index_add(0, inputs * keys + senders, shares)
        return sums.view(batch, keys, sets).mT[:, :, None]
    if visibility.irregular is None:
        # Each row adds the same amount to a range of keys, so its two ends are marked and then summed along.
        shares = weights.double()
        if is_spread:
            shares = shares / visibility.edge_counts.clamp(min=1)[:, None]
        start, stop = (ends[:, None].expand_as(shares) for ends in visibility.key_ranges)
        changes = torch.zeros(batch, sets, keys + 1, dtype=torch.float64, device="cpu")
        changes.scatter_add_(2, start, shares).scatter_add_(2, stop, -shares)
        sums = changes.cumsum(2)[..., :-1].clamp(min=0) * visibility.key_real[:, None]
        return upload(sums[:, :, None].to(attention.dtype), device)
    weights = upload(weights.to(attention.dtype), device)
    sums = zeros(attention, batch, visibility.irregular.shape[1], sets, keys)
    for some, part in tile_slices(attention):
        seen = visibility.allowed(some, part, slice(0, keys), device).to(attention.dtype)
        if is_spread:
            seen = seen / seen.sum(-1, keepdim=True).clamp(min=1)
        sums[some] += weights[some, None, :, part] @ seen
    return sums.transpose(1, 2)


def uniform_sums(
    attention: Attention, weights: Float[Tensor, "batch set query"]
) -> Float[Tensor, "batch set mask_head key"]:
    """`ColumnSums` for uniform attention under the model's own mask."""
    return mask_sums(attention, weights, is_spread=True)


def rows_seeing(
    attention: Attention, rows: Bool[Tensor, "batch query"]
) -> Float[Tensor, "batch mask_head key"]:
    """How many of these rows the model's own mask lets see each key. `rows` is on the CPU."""
    return mask_sums(attention, rows[:, None].float(), is_spread=False)[:, 0]


def highest_scores(attention: Attention) -> Float[Tensor, "batch head query"]:
    """Each row's largest visible score, before any soft cap. A row with no key has the lowest finite number."""
    batch, heads, queries, _ = attention.shape
    lowest = torch.finfo(attention.dtype).min
    highest = zeros(attention, batch, queries, heads).fill_(lowest)
    if (edges := attention.edges) is not None:
        scores = scaled_scores(attention)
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
