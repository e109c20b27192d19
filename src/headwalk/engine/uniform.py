"""What each key would receive if every row spread its attention evenly over the keys that it can see."""

import torch
from jaxtyping import Float
from torch import Tensor

from headwalk.engine.reductions import zeros
from headwalk.engine.tiles import tile_slices
from headwalk.record import Attention, upload


def uniform_sums(
    attention: Attention, weights: Float[Tensor, "batch set query"]
) -> Float[Tensor, "batch set mask_head key"]:
    """`ColumnSums` for uniform attention under the model's own mask. `weights` is on the CPU.

    No score is read. Under a band or on an edge list the cost is linear, and only an irregular mask is visited.
    """
    visibility, (batch, _, queries, keys), device = attention.visibility, attention.shape, attention.device
    sets = weights.shape[1]
    if (edges := attention.edges) is not None:
        rows = edges.inputs * queries + edges.receivers
        ones = zeros(attention, len(edges)) + 1
        degrees = zeros(attention, batch * queries).index_add(0, rows, ones)
        shares = upload(weights.to(attention.dtype), device).mT.flatten(0, 1)[rows] / degrees[rows, None]
        sums = zeros(attention, batch * keys, sets).index_add(0, edges.inputs * keys + edges.senders, shares)
        return sums.view(batch, keys, sets).mT[:, :, None]
    if visibility.irregular is None:
        # Each row adds the same amount to a range of keys, so its two ends are marked and then summed along.
        shares = weights.double() / visibility.edge_counts.clamp(min=1)[:, None]
        start, stop = (ends[:, None].expand_as(shares) for ends in visibility.key_ranges)
        changes = torch.zeros(batch, sets, keys + 1, dtype=torch.float64, device="cpu")
        changes.scatter_add_(2, start, shares).scatter_add_(2, stop, -shares)
        sums = changes.cumsum(2)[..., :-1].clamp(min=0) * visibility.key_real[:, None]
        return upload(sums[:, :, None].to(attention.dtype), device)
    weights = upload(weights.to(attention.dtype), device)
    sums = zeros(attention, batch, visibility.irregular.shape[1], sets, keys)
    for some, part in tile_slices(attention):
        seen = visibility.allowed(some, part, slice(0, keys), device).to(attention.dtype)
        sums[some] += weights[some, None, :, part] @ (seen / seen.sum(-1, keepdim=True).clamp(min=1))
    return sums.transpose(1, 2)
