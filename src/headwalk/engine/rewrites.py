"""Changes a call's recipe, and checks that the new one means what it should.

A record holds a recipe for its pattern rather than the pattern. So running an edit's own method, swapping in other
queries or keys, or keeping only some keys each makes a new recipe. Tiles are computed from it again at every use, and
so it must give the same each time.
"""

from dataclasses import replace
from functools import partial

import torch
from jaxtyping import Float
from torch import Tensor

from headwalk.engine.sparse import edge_weights, is_scored, scaled_scores
from headwalk.engine.tiles import Tile, tile_slices, tiles, whole_tile
from headwalk.errors import InputError, NotApplicableError
from headwalk.record import Attention, AttentionCall, EdgeSet, EditTile, Rewrite, upload
from headwalk.record.key_sets import KeySet, keys_on
from headwalk.transport.precision import no_autocast

# In units of the rounding of the host's scores.
_SLACK = 8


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
        & rewrite.edges.shared_keys.to(device)[edges.inputs, edges.senders, None]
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
    """For each edit's method, the last row of the pattern that it changes.

    Every row goes through all the rewrites, so rows that lie in one tile are computed together.
    """
    methods = [rewrite for rewrite in attention.rewrites if rewrite.function is not None]
    if not methods:
        return []
    wanted = torch.zeros_like(attention.visibility.query_real)
    for rewrite in methods:
        wanted[rewrite.edges.rows.any(1).nonzero()[-1:].unbind(1)] = True
    samples = []
    for batch, rows in tile_slices(attention):
        if len(places := wanted[batch, rows].nonzero()):
            first, last = places.aminmax(dim=0)
            (b, i), (height, width) = first.tolist(), (last + 1 - first).tolist()
            b, i = batch.start + b, rows.start + i
            with no_autocast(attention.device):
                pattern = Tile(attention, slice(b, b + height), slice(i, i + width)).pattern
            samples.append(pattern.transpose(1, 2)[upload(places - first, pattern.device).unbind(1)])
    return samples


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


@torch.no_grad()
def require_product(attention: Attention, eps: float) -> None:
    """Where the host built the scores, all that it added to q.k must be a term for each key and one for each row."""
    if attention.q is None or attention.k is None:
        raise NotApplicableError("its scores are not a product of q and k")
    if attention.given_scores is None:
        return
    visibility = attention.visibility
    row, query = divmod(int(visibility.edge_counts.argmax()), attention.shape[2])
    bare = Attention(visibility, attention.q, attention.k, attention.scale, attention.softcap)
    at = slice(row, row + 1), slice(max(0, query - 2), query + 1)
    with no_autocast(attention.device):
        given = Tile(replace(bare, given_scores=attention.given_scores), *at).scores
        tile = Tile(bare, *at)
        products = tile.products(attention.softcap)
        seen = is_scored(given) & is_scored(given[:, :, -1:])
        rest = given - products
        if attention.bias is not None:
            rest = rest - attention.bias[tile.batch, :, tile.rows, tile.keys]
        gaps = rest - rest[:, :, -1:]
        spread = gaps.where(seen, -torch.inf).amax(-1) - gaps.where(seen, torch.inf).amin(-1)
        size = (given.abs() + products.abs()).where(seen, 0).amax((2, 3))[..., None]
        if (spread > _SLACK * eps * size + 1e-4).any():
            raise NotApplicableError(
                "its scores depend on q or k in another way than by their scaled product"
            )


def rescored(attention: Attention, q: Tensor | None = None, k: Tensor | None = None) -> Attention:
    """For a recipe that has passed `require_product`."""
    new = replace(attention, q=attention.q if q is None else q, k=attention.k if k is None else k)
    if attention.given_scores is None:
        return new
    with no_autocast(attention.device):
        change = whole_tile(new).products(new.softcap) - whole_tile(attention).products(attention.softcap)
    return replace(new, given_scores=attention.given_scores + change)


@torch.no_grad()
def from_scores(attention: Attention, eps: float) -> Attention:
    """The same pattern by way of its scores, where the host's own pattern had been standing in for them."""
    if attention.given_pattern is None:
        return attention
    if attention.given_scores is not None or attention.q is not None:
        scored = replace(attention, given_pattern=None)
        with no_autocast(attention.device):
            gaps = [
                (t.pattern - Tile(attention, t.batch, t.rows).pattern).abs().amax() for t in tiles(scored)
            ]
        if torch.stack(gaps).amax() <= _SLACK * eps + 1e-5:
            return scored
    raise NotApplicableError("a hook or an edit changes its pattern after the softmax")


def only_keys(call: AttentionCall, keys: KeySet, layer: int) -> AttentionCall:
    """The record of what these keys alone contribute. Nothing is renormalised."""
    attention = call.attention
    rows = call.attention.visibility.query_real[:, None]
    if attention.pattern_rewrites:
        # Those must go on seeing whole rows, and `dropped` would act before them.
        last = Rewrite(
            "keys=",
            layer,
            lambda pattern, chosen, tile: pattern.masked_fill(chosen, 0),
            EdgeSet(rows, ~keys),
            call.query_positions,
            call.key_positions,
        )
        attention = replace(attention, pattern_rewrites=(*attention.pattern_rewrites, last))
    else:
        others = EdgeSet(upload(rows, attention.device), keys_on(~keys, attention.device))
        attention = replace(attention, dropped=(*attention.dropped, others))
    return replace(call, attention=attention, output=None, z=None)
