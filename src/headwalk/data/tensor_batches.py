"""Inputs as tensors, laid out as headwalk runs them: one input in each row, padded on the right.

A `Prepared` is one input, and `collated` pads several into a batch. A `TokenBatch` is a batch that the user made.
Both can gain or lose BOS and be cut to a length. Whatever runs along the tokens, such as labels, moves with them, and
a `GivenLayout` remembers where each token was, since a selector's mask refers to the batch as it was given.
"""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from jaxtyping import Bool, Int
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from headwalk.errors import InputError
from headwalk.hosts.arguments import PACKING_ARGUMENTS, boundaries_among
from headwalk.record import GivenLayout, Packing
from headwalk.tap import masks

Fields = dict[str, Any]
# The label of a token that no loss scores.
UNSCORED = -100


@dataclass(frozen=True, eq=False)
class Prepared:
    """One input's tensors. Those that run along its text are apart from the rest, since only they are padded."""

    tokens: dict[str, Tensor] = field(default_factory=dict)
    others: dict[str, Tensor] = field(default_factory=dict)
    extras: dict[str, Any] = field(default_factory=dict)
    graph: Any = None
    # About how many tokens the model makes of its pixels, its sound or its graph.
    other_length: int = 0
    # Whether tokens were dropped from its end, and whether it is a conversation whose last turn is closed.
    is_cut: bool = False
    is_closed: bool = False
    # For a row of a padded table: where its tokens were.
    layout: GivenLayout | None = None

    @classmethod
    def of_ids(cls, ids: Int[Tensor, "token"], **labels: Int[Tensor, "token"]) -> "Prepared":
        return cls({"input_ids": ids, "attention_mask": torch.ones_like(ids), **labels})

    @cached_property
    def length(self) -> int:
        """About how many tokens it adds to a batch."""
        return max(self.other_length, len(self.tokens.get("input_ids", ())))

    @cached_property
    def kind(self) -> tuple:
        """Padding would change what a model makes of sound or pixels, so only equal shapes share a batch."""
        shapes = ((name, v.shape[1:], v.device) for name, v in self.others.items())
        return (self.graph is None, *self.tokens, *self.extras, *shapes)

    def _taken(self, places: slice | list[int]) -> "Prepared":
        tokens = {name: values[places] for name, values in self.tokens.items()}
        layout = None if self.layout is None else self.layout._replace(slots=self.layout.slots[:, places])
        return replace(self, tokens=tokens, layout=layout)

    def with_bos(self, bos: int | None, is_wanted: bool) -> "Prepared":
        """An empty input stays empty."""
        ids = self.tokens["input_ids"]
        if not len(ids) or (int(ids[0]) == bos) == is_wanted:
            return self
        if not is_wanted:
            return self._taken(slice(1, None))
        first = {"input_ids": bos, "attention_mask": 1, "labels": UNSCORED}
        tokens = {name: torch.cat([v.new_tensor([first.get(name, 0)]), v]) for name, v in self.tokens.items()}
        return replace(self, tokens=tokens, layout=None)

    def shortened(self, max_length: int | None, tail: int = 0) -> "Prepared":
        """The last `tail` tokens are special ones that close a text, and stay."""
        count = len(self.tokens["input_ids"])
        if max_length is None or count <= max_length:
            return self
        places = [*range(max(1, max_length - tail)), *range(count - tail, count)]
        return replace(self._taken(places[:max_length]), is_cut=True)


def _column(cells: list[Any]) -> Any:
    """A tensor if they are numbers of one shape."""
    try:
        table = np.array([cell.tolist() if isinstance(cell, Tensor) else cell for cell in cells])
    except ValueError:
        return cells
    return torch.from_numpy(table) if table.dtype.kind in "bif" else cells


def collated(rows: list[Prepared], pad_id: int) -> tuple[Fields, dict[str, Any], GivenLayout | None]:
    """The rows' tensors, their extras, and their layout if they all come from one table."""
    first = rows[0]
    padding = {"input_ids": pad_id, "labels": UNSCORED}
    fields = {}
    for name in first.tokens:
        parts = [row.tokens[name] for row in rows]
        fields[name] = pad_sequence(parts, batch_first=True, padding_value=padding.get(name, 0))
    for name in first.others:
        fields[name] = torch.cat([row.others[name] for row in rows])
    extras = {name: _column([row.extras[name] for row in rows]) for name in first.extras}
    layouts = [row.layout for row in rows if row.layout is not None]
    if len(layouts) < len(rows) or any(layout.shape != layouts[0].shape for layout in layouts):
        return fields, extras, None
    slots = pad_sequence([layout.slots[0] for layout in layouts], batch_first=True)
    return fields, extras, layouts[0]._replace(slots=slots)


def is_for_decoder(name: str, has_decoder: bool) -> bool:
    """Such a field runs along the target's tokens, rather than the input's."""
    return has_decoder and (name == "labels" or name.startswith("decoder_"))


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


@dataclass(frozen=True, eq=False)
class TokenBatch:
    """A batch with `input_ids` that the user made."""

    fields: Fields
    layout: GivenLayout | None
    has_decoder: bool

    def lengths(self) -> list[int]:
        """Of each row, or of each document in packed rows."""
        real = real_slots(self.fields["input_ids"], self.fields.get("attention_mask"))
        packing = boundaries_among(self.fields).intended(real)
        return (real.sum(-1) if packing is None else packing.widths).tolist()

    def rows(self) -> list[list[int]]:
        """Each row's real ids."""
        ids = self.fields["input_ids"].cpu()
        real = real_slots(ids, self.fields.get("attention_mask"))
        return [own[kept].tolist() for own, kept in zip(ids, real, strict=True)]

    @property
    def _is_fixed(self) -> bool:
        """Whether its mask or packing was made for the tokens as they are."""
        mask = self.fields.get("attention_mask")
        real = real_slots(self.fields["input_ids"], mask)
        return masks.is_pairwise(mask) or boundaries_among(self.fields).intended(real) is not None

    def documents(self, packing: Packing, chosen: slice) -> "TokenBatch":
        """Some of a packed batch's documents as a padded batch."""
        ids, mask = self.fields["input_ids"], self.fields.get("attention_mask")
        documents = packing.only(chosen)
        real = documents.apart(real_slots(ids, mask)) & documents.inside

        def own_part(value: Any) -> Any:
            if _is_per_token(value, ids):
                return documents.apart(value)
            if not isinstance(value, Tensor | list) or not getattr(value, "ndim", 1):
                return value
            if len(value) == len(packing):
                return value[chosen]
            return value[documents.rows] if isinstance(value, Tensor) and len(value) == len(ids) else value

        outdated = ("attention_mask", *PACKING_ARGUMENTS)
        apart = {name: own_part(value) for name, value in self.fields.items() if name not in outdated}
        apart["attention_mask"] = real.long()
        if isinstance(mask, Tensor) and mask.ndim == 4:
            # The mask may say more than where the documents are.
            pairs = documents.pairs_apart(mask.expand(-1, -1, ids.shape[1], -1))
            hidden = torch.finfo(pairs.dtype).min if pairs.is_floating_point() else 0
            apart["attention_mask"] = pairs.masked_fill(~real[:, None, None].to(pairs.device), hidden)
        whole = GivenLayout.whole(ids)
        return replace(self, fields=apart, layout=whole._replace(slots=documents.apart(whole.slots)))

    def _taken(self, order: Int[Tensor, "batch slot"]) -> "TokenBatch":
        ids = self.fields["input_ids"]
        moved = {
            name: value.expand(ids.shape).gather(1, order.to(value.device))
            for name, value in self.fields.items()
            if _is_per_token(value, ids) and not is_for_decoder(name, self.has_decoder)
        }
        layout = self.layout
        if layout is not None:
            layout = layout._replace(slots=layout.slots.gather(1, order))
        return replace(self, fields=self.fields | moved, layout=layout)

    def padded_right(self, max_length: int | None = None) -> "TokenBatch":
        """A plain forward numbers positions from the left edge, so left padding would shift them."""
        fields = dict(self.fields)
        ids, mask = fields["input_ids"], fields.get("attention_mask")
        if isinstance(mask, list | tuple):
            mask = fields["attention_mask"] = torch.tensor(mask, device="cpu")
        order = torch.arange(ids.shape[1], device="cpu").expand(ids.shape)
        if isinstance(mask, Tensor) and mask.shape == ids.shape:
            padding = mask.cpu() == 0
            order = padding.argsort(dim=-1, stable=True)[:, : max(1, int((~padding).sum(-1).max()))]
        if isinstance(mask, Tensor) and mask.ndim == 4:
            fields["attention_mask"] = mask[..., :max_length, :max_length]
        return replace(self, fields=fields)._taken(order[:, :max_length])

    def with_bos(self, bos: int, is_wanted: bool) -> "TokenBatch":
        """A batch in which every row begins with BOS, or none does. It comes and goes padded on the right."""
        ids, mask = self.fields["input_ids"], self.fields.get("attention_mask")
        real = real_slots(ids, mask)
        changes = ((ids[:, 0].cpu() == bos) != is_wanted) & real[:, 0]
        if not changes.any():
            return self
        if self._is_fixed:
            raise InputError(
                f"bos={is_wanted} cannot change a batch whose mask or packing was made for the tokens as they are. "
                "Leave out bos=, and make the batch with the tokens that you want."
            )
        # The rows that change move one slot to the right, or to the left.
        shift = changes.long()[:, None] * (1 if is_wanted else -1)
        slots = torch.arange(ids.shape[1] + 1, device="cpu")
        order = (slots - shift).clamp(0, ids.shape[1] - 1)
        shifted = replace(self, layout=None if is_wanted else self.layout)._taken(order)
        fields = shifted.fields
        fields["attention_mask"] = (slots < real.sum(1, keepdim=True) + shift).long()
        if _is_per_token(fields.get("position_ids"), order):
            # No later position may pass the end of the model's table, so padding stays where it was.
            moved = (slots - order) * fields["attention_mask"]
            fields["position_ids"] += moved.to(fields["position_ids"].device)
        if is_wanted:
            fields["input_ids"][changes, 0] = bos
            if _is_per_token(fields.get("labels"), order) and not self.has_decoder:
                fields["labels"][changes, 0] = UNSCORED
        return shifted.padded_right()

    def followed_by(self, answers: list[list[int]]) -> tuple["TokenBatch", Bool[Tensor, "batch slot"]]:
        """With these ids after each row's last token, and their slots. It comes and goes padded on the right.

        As in `generate`, positions go on counting, and any other field repeats its last value.
        """
        if self._is_fixed:
            raise InputError(
                "No answer can be appended to a batch whose mask or packing was made for the tokens as they are. Pass "
                "one input in each row, with an attention_mask of shape [batch, pos]."
            )
        lengths = torch.tensor(self.lengths(), device="cpu")[:, None]
        ends = lengths + torch.tensor(list(map(len, answers)), device="cpu")[:, None]
        slots = torch.arange(int(ends.max()), device="cpu")
        real = slots < ends
        appended = real & (slots >= lengths)
        order = slots.minimum(lengths - 1)
        longer = self._taken(order)
        fields = longer.fields
        ids = fields["input_ids"]
        ids[appended.to(ids.device)] = ids.new_tensor([token for answer in answers for token in answer])
        if "attention_mask" in fields or not real.all():
            fields["attention_mask"] = real.long()
        if _is_per_token(fields.get("position_ids"), order):
            fields["position_ids"] += ((slots - order) * real).to(fields["position_ids"].device)
        if _is_per_token(fields.get("labels"), order):
            labels = fields["labels"]
            fields["labels"] = labels.masked_fill((slots >= lengths).to(labels.device), UNSCORED)
        return longer, appended
