"""Batches that arrive as tensors, laid out as headwalk runs them: one input in each row, padded on the right."""

from collections.abc import Callable
from typing import Any

import torch
from jaxtyping import Bool, Int
from torch import Tensor

from headwalk.errors import InputError
from headwalk.record import GivenLayout, Packing
from headwalk.tap import masks
from headwalk.tap.packed_rows import PACKING_ARGUMENTS, Boundaries

Fields = dict[str, Any]
# The label of a token that no loss scores.
UNSCORED = -100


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


def _gathered(
    fields: Fields, layout: GivenLayout | None, order: Int[Tensor, "batch slot"], stays: Callable[[str], bool]
) -> tuple[Fields, GivenLayout | None]:
    ids = fields["input_ids"]
    moved = {
        name: value.expand(ids.shape).gather(1, order.to(value.device))
        for name, value in fields.items()
        if _is_per_token(value, ids) and not stays(name)
    }
    return fields | moved, layout and layout._replace(slots=layout.slots.gather(1, order))


def padded_right(
    fields: Fields, layout: GivenLayout | None, max_length: int | None, stays: Callable[[str], bool]
) -> tuple[Fields, GivenLayout | None]:
    """A plain forward numbers positions from the left edge, so left padding would shift them."""
    ids, mask = fields["input_ids"], fields.get("attention_mask")
    if isinstance(mask, list | tuple):
        fields = {**fields, "attention_mask": (mask := torch.tensor(mask, device="cpu"))}
    order = torch.arange(ids.shape[1], device="cpu").expand(ids.shape)
    if isinstance(mask, Tensor) and mask.shape == ids.shape:
        padding = mask.cpu() == 0
        order = padding.argsort(dim=-1, stable=True)[:, : max(1, int((~padding).sum(-1).max()))]
    if isinstance(mask, Tensor) and mask.ndim == 4:
        fields = {**fields, "attention_mask": mask[..., :max_length, :max_length]}
    return _gathered(fields, layout, order[:, :max_length], stays)


def with_bos(
    fields: Fields, layout: GivenLayout | None, bos: int, is_wanted: bool, stays: Callable[[str], bool]
) -> tuple[Fields, GivenLayout | None]:
    """A batch in which every row begins with BOS, or none does. It comes and goes padded on the right."""
    ids, mask = fields["input_ids"], fields.get("attention_mask")
    real = real_slots(ids, mask)
    changes = ((ids[:, 0].cpu() == bos) != is_wanted) & real[:, 0]
    if not changes.any():
        return fields, layout
    if masks.is_pairwise(mask) or Boundaries.among(fields).intended(real) is not None:
        raise InputError(
            f"bos={is_wanted} cannot change a batch whose mask or packing was made for the tokens as they are. Leave "
            "out bos=, and make the batch with the tokens that you want."
        )
    # The rows that change move one slot to the right, or to the left.
    shift = changes.long()[:, None] * (1 if is_wanted else -1)
    slots = torch.arange(ids.shape[1] + 1, device="cpu")
    order = (slots - shift).clamp(0, ids.shape[1] - 1)
    fields, layout = _gathered(fields, None if is_wanted else layout, order, stays)
    fields["attention_mask"] = (slots < real.sum(1, keepdim=True) + shift).long()
    if _is_per_token(fields.get("position_ids"), order):
        # No later position may pass the end of the model's table, so padding stays where it was.
        moved = (slots - order) * fields["attention_mask"]
        fields["position_ids"] += moved.to(fields["position_ids"].device)
    if is_wanted:
        fields["input_ids"][changes, 0] = bos
        if _is_per_token(fields.get("labels"), order) and not stays("labels"):
            fields["labels"][changes, 0] = UNSCORED
    return padded_right(fields, layout, None, stays)
