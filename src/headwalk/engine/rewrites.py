"""Runs an edit's `scores` or `pattern` method on sparse layers, and notices one that does not repeat itself."""

from dataclasses import replace
from functools import partial

import torch
from jaxtyping import Float
from torch import Tensor

from headwalk.engine.sparse import edge_weights, is_scored, scaled_scores
from headwalk.engine.tiles import Tile
from headwalk.errors import InputError
from headwalk.record import Attention, EditTile, Rewrite
from headwalk.transport.precision import no_autocast


def rewritten_edges(attention: Attention, rewrite: Rewrite, at_scores: bool) -> Attention:
    """Each receiver is shown as an input of one row. Those of like degree share a tile, so cost follows the edges."""
    edges = attention.edges
    weights = edge_weights(attention)
    device = attention.device
    assert edges is not None and rewrite.function is not None
    if at_scores:
        mask = weights.allowed
        values = scaled_scores(attention).masked_fill(~mask, torch.finfo(attention.dtype).min)
    else:
        mask = weights.kept
        values = weights.pattern
    chosen = (
        rewrite.edges.rows.to(device)[edges.inputs, :, edges.receivers]
        & rewrite.edges.keys.to(device)[edges.inputs, edges.senders, None]
    )
    positions, key_positions = rewrite.query_positions.to(device), rewrite.key_positions.to(device)
    receivers, order = (edges.inputs * edges.slots + edges.receivers).sort(stable=True)
    rows, degrees = receivers.unique_consecutive(return_counts=True)
    starts = degrees.cumsum(0) - degrees
    levels = degrees.float().log2().ceil()
    for level in levels.unique().tolist():
        group = levels == level
        columns = torch.arange(2 ** int(level), device=device)
        inside = columns < degrees[group, None]
        index = order[starts[group, None] + columns * inside]
        old, present, wanted = (part[index].mT[:, :, None] for part in (values, mask, chosen))
        senders = key_positions[edges.inputs[index], edges.senders[index]].where(inside, -1)
        tile = EditTile(
            rewrite.layer, positions.flatten()[rows[group], None], senders, present & inside[:, None, None]
        )
        old = old.masked_fill(~inside[:, None, None], torch.finfo(old.dtype).min if at_scores else 0)
        values = values.index_put((index[inside],), rewrite.function(old, wanted, tile)[:, :, 0].mT[inside])
    if at_scores:
        return replace(attention, edge_scores=values.where(is_scored(values), -torch.inf), row_scale=None)
    return replace(attention, edge_pattern=values)


@torch.no_grad()
def edited_samples(attention: Attention) -> list[Float[Tensor, "..."]]:
    """For each rewrite, the last row of the pattern that it changes."""
    places = [
        place for rewrite in attention.rewrites for place in rewrite.edges.rows.any(1).nonzero()[-1:].tolist()
    ]
    with no_autocast(attention.device):
        return [Tile(attention, slice(b, b + 1), slice(i, i + 1)).pattern for b, i in places]


def require_repeatable(attention: Attention, samples: list[Tensor]) -> None:
    """Tiles are computed again for every use, so a rewrite must go on giving what the model ran with."""
    if attention.rewrites and not all(
        map(partial(torch.allclose, equal_nan=True), edited_samples(attention), samples)
    ):
        names = " or ".join(rewrite.name for rewrite in attention.rewrites)
        raise InputError(
            f"{names} no longer gives what it gave the model in layer {attention.rewrites[0].layer}: it is random, "
            "or it has changed since. To measure under it, derive any noise from the tile's positions, and make a "
            "new edit for each setting."
        )


def changed_before_backward(name: str, what: str) -> InputError:
    return InputError(
        f"{name} runs again in the backward pass, but {what} has changed since the forward pass, so the gradient "
        "would be wrong. Make a new edit for each setting, or call backward() before you change it."
    )
