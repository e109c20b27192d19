"""Batches that arrive as tensors, laid out as headwalk runs them: one input in each row, padded on the right."""

from collections.abc import Callable
from typing import Any

import torch
from jaxtyping import Bool, Int
from torch import Tensor

from headwalk.hooks import masks
from headwalk.hooks.documents import PACKING_ARGUMENTS
from headwalk.record import GivenLayout, Packing

Fields = dict[str, Any]


def real_slots(ids: Int[Tensor, "batch slot"], mask: Any) -> Bool[Tensor, "batch slot"]:
    if masks.is_pairwise(mask):
        return masks.attended_slots(mask, len(ids), 0, ids.shape[1])
    if mask is not None and (mask := torch.as_tensor(mask, device="cpu")).shape == ids.shape:
        return mask != 0
    return torch.ones(ids.shape, dtype=torch.bool, device="cpu")


def _is_per_token(value: Any, ids: Tensor) -> bool:
    return isinstance(value, Tensor) and value.shape in (ids.shape, (1, ids.shape[1]))


def can_be_split(fields: Fields) -> bool:
    """Whether every tensor that might be the model's, unlike an image, runs along the tokens."""
    ids = fields["input_ids"]
    others = (v for name, v in fields.items() if name not in ("attention_mask", "labels", *PACKING_ARGUMENTS))
    return all(not isinstance(v, Tensor) or v.ndim < 2 or _is_per_token(v, ids) for v in others)


def documents_of(fields: Fields, packing: Packing, chosen: slice) -> tuple[Fields, GivenLayout]:
    """Some of a packed batch's documents as a padded batch."""
    ids, mask, documents = fields["input_ids"], fields.get("attention_mask"), packing.only(chosen)
    real = documents.apart(real_slots(ids, mask)) & documents.inside

    def own_part(value: Any) -> Any:
        if _is_per_token(value, ids):
            return documents.apart(value)
        if not isinstance(value, Tensor | list) or not getattr(value, "ndim", 1):
            return value
        if len(value) == len(packing):
            return value[chosen]
        return value[documents.rows] if isinstance(value, Tensor) and len(value) == len(ids) else value

    apart = {
        name: own_part(v) for name, v in fields.items() if name not in ("attention_mask", *PACKING_ARGUMENTS)
    }
    apart["attention_mask"] = real.long()
    if isinstance(mask, Tensor) and mask.ndim == 4:
        # The mask may say more than where the documents are.
        pairs = documents.pairs_apart(mask.expand(-1, -1, ids.shape[1], -1))
        hidden = torch.finfo(pairs.dtype).min if pairs.is_floating_point() else 0
        apart["attention_mask"] = pairs.masked_fill(~real[:, None, None].to(pairs.device), hidden)
    whole = GivenLayout.whole(ids)
    return apart, whole._replace(slots=documents.apart(whole.slots))


def padded_right(
    fields: Fields, layout: GivenLayout, max_length: int | None, stays: Callable[[str], bool]
) -> tuple[Fields, GivenLayout]:
    """A plain forward numbers positions from the left edge, so left padding would shift them."""
    ids, mask = fields["input_ids"], fields.get("attention_mask")
    if isinstance(mask, list | tuple):
        fields = {**fields, "attention_mask": (mask := torch.tensor(mask, device="cpu"))}
    order = torch.arange(ids.shape[1], device="cpu").expand(ids.shape)
    if isinstance(mask, Tensor) and mask.shape == ids.shape:
        padding = mask.cpu() == 0
        order = padding.argsort(dim=-1, stable=True)[:, : max(1, int((~padding).sum(-1).max()))]
    order = order[:, :max_length]
    moved = {
        name: value.expand(ids.shape).gather(1, order.to(value.device))
        for name, value in fields.items()
        if _is_per_token(value, ids) and not stays(name)
    }
    if isinstance(mask, Tensor) and mask.ndim == 4:
        moved["attention_mask"] = mask[..., :max_length, :max_length]
    return fields | moved, layout._replace(slots=layout.slots.gather(1, order))
