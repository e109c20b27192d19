"""Notices a user's `scores` or `pattern` method whose result depends on how the inputs were tiled, padded or packed."""

from collections.abc import Callable
from contextlib import suppress

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from headwalk.errors import InputError
from headwalk.record import EditTile

Pairwise = Float[Tensor, "batch head row key"]


def has_foreign_keys(tile: EditTile) -> bool:
    """Whether some keys are padding, or another document's."""
    keys = tile.key_positions
    return bool((keys < 0).any() | ((keys == 0).sum(-1) > 1).any())


def _own_keys(tile: EditTile) -> Bool[Tensor, "batch row key"]:
    assert tile.mask is not None
    visible, documents = tile.mask.any(1), (tile.key_positions == 0).cumsum(-1)
    of_rows = documents.gather(1, visible.byte().argmax(-1))
    return visible | ((of_rows[..., None] == documents[:, None]) & (tile.key_positions >= 0)[:, None])


@torch.no_grad()
def require_any_tiling(
    name: str,
    method: Callable[[Tensor, EditTile], Tensor],
    old: Pairwise,
    new: Pairwise,
    chosen: Bool[Tensor, "batch head row key"],
    tile: EditTile,
) -> None:
    """Give the method a few rows alone, then with only their own input's keys. Each must come out as in `new`."""
    places, own = chosen.any(3).any(1).nonzero(), _own_keys(tile)
    if not len(places):
        return
    in_shortest_input = places.flip(0)[own.sum(-1)[places[:, 0], places[:, 1]].flip(0).argmin()]

    def differs(batch: slice, rows: slice, keys: slice | Tensor) -> bool:
        assert tile.mask is not None
        given, mask, wanted, counts = (t[batch, :, rows, keys] for t in (old, tile.mask, new, chosen))
        part = EditTile(tile.layer, tile.query_positions[batch, rows], tile.key_positions[batch, keys], mask)
        close = torch.isclose(method(given, part), wanted, rtol=1e-3, atol=1e-4, equal_nan=True)
        return bool((counts & ~close).any())

    def fault(b: int, i: int) -> str | None:
        row = slice(b, b + 1), slice(i, i + 1)
        if differs(*row, slice(None)):
            return (
                "when it is given that row alone. A tile holds only some rows of some inputs, so choose them with "
                "queries= or tile.query_positions, not by index"
            )
        # A method such as topk(8) may need more keys than a short input has.
        with suppress(RuntimeError, IndexError):
            if not own[b, i].all() and differs(*row, own[b, i]):
                return (
                    "without the keys that are padding or another document's. Choose keys by tile.key_positions and "
                    "tile.mask, not by their index or their number"
                )
        return None

    with torch.random.fork_rng([old.device] * old.is_cuda):
        sampled = {tuple(place.tolist()) for place in (places[0], places[-1], in_shortest_input)}
        found = next(filter(None, (fault(*place) for place in sorted(sampled))), None)
        # A random method differs from itself, which shows nothing.
        if found and not differs(slice(None), slice(None), slice(None)):
            raise InputError(f"{name} edits a row differently {found}.")
