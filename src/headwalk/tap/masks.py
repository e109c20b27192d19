"""Reads a host's attention mask, in whichever form it comes, into a `Visibility`.

A pairwise mask has an entry for each query and key. Most are only a band and some padding, and a `Visibility` says so
in a few numbers. A mask is read some rows at a time, so that no second n x n tensor is made.
"""

from dataclasses import replace
from typing import Any

import torch
from jaxtyping import Bool, Float, Int, Shaped
from torch import Tensor
from torch.nn.functional import pad

from headwalk.errors import UnsupportedModelError
from headwalk.record import Packing, Visibility, upload
from headwalk.tap.verdicts import read_together

# Additive masks use the dtype's minimum, -inf, -1e9 or -1e4, which bf16 rounds to this.
_MASKED = -9984.0
_CHUNK_ELEMENTS = 2**22


def is_pairwise(mask: Any) -> bool:
    return hasattr(mask, "mask_mod") or (isinstance(mask, Tensor) and mask.ndim == 4)


def _rows(mask: Any, rows: slice, keys: int) -> Shaped[Tensor, "b h r key"]:
    if isinstance(mask, Tensor):
        part = mask[:, :, rows, :keys] if mask.shape[2] > 1 else mask[..., :keys]
        return part.expand(-1, -1, rows.stop - rows.start, -1)
    from torch.nn.attention.flex_attention import create_mask

    batch, heads = mask.shape[:2]
    return create_mask(
        lambda b, h, q, k: mask.mask_mod(b, h, q + rows.start, k),
        batch,
        heads,
        rows.stop - rows.start,
        keys,
        device=mask.kv_indices.device,
    )


def _visible(part: Shaped[Tensor, "*shape"]) -> Bool[Tensor, "*shape"]:
    return part > _MASKED if part.is_floating_point() else part.bool()


def hides(additive: Float[Tensor, "*shape"]) -> Bool[Tensor, "*shape"]:
    return ~_visible(additive)


def _chunks(batch: int, queries: int, keys: int) -> list[slice]:
    step = max(1, _CHUNK_ELEMENTS // (batch * keys))
    return [slice(start, min(start + step, queries)) for start in range(0, queries, step)]


def attended_slots(mask: Any, batch: int, past: int, new: int) -> Bool[Tensor, "batch new"]:
    """The new tokens that some query can see, which is all that a pairwise mask says about padding."""
    keys = min(mask.shape[-1], past + new)
    seen = torch.zeros(batch, new, dtype=torch.bool, device="cpu")
    for rows in _chunks(batch, new, keys):
        seen |= _visible(_rows(mask, rows, keys))[..., -new:].flatten(1, 2).any(1).cpu()
    return seen


def attended_keys(mask: Any, query_real: Bool[Tensor, "batch query"], keys: int) -> Bool[Tensor, "batch key"]:
    seen = torch.zeros(len(query_real), keys, dtype=torch.bool, device="cpu")
    for rows in _chunks(len(query_real), query_real.shape[1], keys):
        seen |= (_visible(_rows(mask, rows, keys)).any(1).cpu() & query_real[:, rows, None]).any(1)
    return seen


def filled_keys(mask: Any, queries: int, keys: int) -> int:
    """How many keys there are before the slots that a cache has made ready, which a causal mask hides."""
    if mask is None:
        return keys
    first, last = (
        _visible(_rows(mask, slice(row, row + 1), keys)).flatten(0, 2).any(0) for row in (0, queries - 1)
    )
    if not last.any():
        return keys
    filled = max(queries, int(last.nonzero().max()) + 1)
    return keys if first[filled - queries + 1 :].any() else filled


def cuts(mask: Any, real: Bool[Tensor, "batch slot"]) -> Bool[Tensor, "batch slot"]:
    """The slots that no edge between real tokens passes in front of, in either direction."""
    batch, slots = real.shape
    own = torch.arange(slots, device="cpu")
    lowest, highest = [], []
    for rows in _chunks(batch, slots, slots):
        seen = _visible(_rows(mask, rows, slots)).any(1)
        there = real.to(seen.device)
        seen = (seen & there[:, rows, None] & there[:, None]).to(torch.uint8)
        is_empty = seen.amax(-1).cpu() == 0
        lowest.append(seen.argmax(-1).cpu().masked_fill(is_empty, slots))
        highest.append((slots - 1 - seen.flip(-1).argmax(-1).cpu()).masked_fill(is_empty, -1))
    reach_back = torch.cat(lowest, 1).flip(1).cummin(1).values.flip(1)
    reach_ahead = pad(torch.cat(highest, 1).cummax(1).values, (1, -1), value=-1)
    return (reach_back >= own) & (reach_ahead < own)


def readers(
    mask: Any, real: Bool[Tensor, "batch slot"]
) -> tuple[Int[Tensor, "batch slot"], Int[Tensor, "batch slot"]]:
    """For each slot, the first and the last other real token that reads it. With none, they are `slots` and -1."""
    batch, slots = real.shape
    first, last = (torch.full((batch, slots), none, device="cpu") for none in (slots, -1))
    for rows in _chunks(batch, slots, slots):
        seen = _visible(_rows(mask, rows, slots)).any(1)
        own = torch.arange(slots, device=seen.device)
        seen = (seen & real.to(seen.device)[:, rows, None] & (own[rows, None] != own)).to(torch.uint8)
        is_read = seen.amax(1).cpu() != 0
        first = first.minimum(torch.where(is_read, rows.start + seen.argmax(1).cpu(), slots))
        last = torch.where(is_read, rows.stop - 1 - seen.flip(1).argmax(1).cpu(), last)
    return first, last


def require_kept_apart(mask: Any, real: Bool[Tensor, "batch slot"], packing: Packing | None) -> None:
    if packing is not None and not cuts(mask, real)[packing.rows, packing.starts].all():
        raise UnsupportedModelError(
            "A row is packed with several documents, but in one layer they attend to each other, so they are neither "
            "separate inputs nor one. Run them as rows of their own."
        )


def read_pairwise(
    mask: Any,
    query_real: Bool[Tensor, "batch query"],
    key_real: Bool[Tensor, "batch key"],
    packing: Packing | None = None,
    copy: Any = None,
) -> tuple[Visibility, Float[Tensor, "..."] | None]:
    """The tightest band that holds the mask, and the mask again if it also shifts the scores.

    Given a `copy` of the mask on the CPU, it asks the device nothing.
    """
    batch, queries = query_real.shape
    keys = key_real.shape[1]
    read = mask if copy is None else copy
    require_kept_apart(read, key_real, packing)
    counts, by_chunk = [], []
    for rows in _chunks(batch, queries, keys):
        part = _rows(read, rows, keys)
        visible = _visible(part) & upload(query_real[:, None, rows, None], part.device)
        union = visible.any(1) if visible.shape[1] > 1 else visible[:, 0]
        counts.append(union.sum(-1))
        anywhere = union.any(0).to(torch.uint8)
        no = union.new_zeros(())
        own = torch.arange(rows.start, rows.stop, device=part.device) + keys - queries
        occupied = anywhere.amax(-1)
        found = (
            ((part != 0) & visible).any() if part.is_floating_point() else no,
            (visible != union[:, None]).any() if visible.shape[1] > 1 else no,
            (union & upload(~key_real[:, None], part.device)).any(),
            ((own - anywhere.argmax(-1)) * occupied).max(),
            ((keys - 1 - anywhere.flip(-1).argmax(-1) - own) * occupied).max(),
        )
        by_chunk.append(torch.stack(found))
    edge_counts, worst = read_together([torch.cat(counts, 1), torch.stack(by_chunk).amax(0).clamp(min=0)])
    edge_counts = edge_counts.view(batch, queries)
    has_bias, differs_by_head, sees_padding, before, after = worst.tolist()
    if sees_padding:
        raise UnsupportedModelError(
            "A real token attends to one that attention_mask marks as padding, so its row cannot be "
            "described without that token. Run such inputs one at a time, unpadded."
        )
    # Padding can make the band look narrower than it is; prefer the simplest one that fits.
    for back, ahead in ((None, 0 if after == 0 else None), (before, after)):
        visibility = Visibility(query_real, key_real, back, ahead, packing=packing)
        if not differs_by_head and torch.equal(visibility.edge_counts, edge_counts):
            break
    else:
        irregular = _visible(_rows(mask, slice(0, queries), keys)).expand(batch, -1, -1, -1)
        visibility = replace(visibility, irregular=irregular, irregular_counts=edge_counts)
    return visibility, _rows(mask, slice(0, queries), keys) if has_bias else None
