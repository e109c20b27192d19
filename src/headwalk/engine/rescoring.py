"""A recipe with other queries or keys, and the checks that it then means what it should."""

from dataclasses import replace

import torch
from torch import Tensor

from headwalk.engine.sparse import is_scored
from headwalk.engine.tiles import Tile, tiles, whole_tile
from headwalk.errors import NotApplicableError
from headwalk.record import Attention
from headwalk.transport.precision import no_autocast

# In units of the rounding of the host's scores.
_SLACK = 8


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
