"""What each key would receive if every row spread its attention evenly over the keys that it can see."""

import torch
from jaxtyping import Float
from torch import Tensor

from headwalk.engine.reductions import zeros
from headwalk.engine.tiles import tile_slices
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
