"""Splits whatever was passed as `inputs` into single inputs.

Users pass lists, data sets, data loaders and dicts of columns, nested in each other. One recursive walk takes them
apart until it reaches an `Input`, a graph, an image's tensor, or a batch of tensors that is to be run as it is.
"""

import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from headwalk.data.conversations import (
    CONVERSATION_FIELDS,
    TEXT_FIELDS,
    Conversation,
    conversation,
    conversation_in,
    is_conversation,
    rival_of,
    with_messages_gathered,
)
from headwalk.data.tensor_batches import real_slots
from headwalk.errors import InputError
from headwalk.hosts.arguments import boundaries_among
from headwalk.hosts.pyg.graph_inputs import is_graph

# With the ways in which a data set marks the documents of a packed row.
ROW_FIELDS = ("input_ids", "attention_mask", "position_ids", "seq_lengths", "seq_idx", "labels")
# The fields that go with a row's input, whatever that is.
_CARRIED = ("labels", "label", "white_level")


@dataclass(frozen=True, eq=False)
class Input:
    """One input with what came beside it. Nothing in it has been tokenized or decoded yet."""

    # A string, a `Conversation` or token ids. None for an image or a clip alone.
    content: Any = None
    # Such as its label.
    extras: dict[str, Any] = field(default_factory=dict)
    images: tuple[Any, ...] = ()
    audio: tuple[Any, ...] = ()
    # The second of two texts that the model reads together.
    pair: str | None = None
    # For ids: which of them are not padding.
    real: Any = None
    # For a row of a padded table: its number there, and how many rows that has.
    place: tuple[int, int] | None = None


def _is_whole_number(value: Any) -> bool:
    if isinstance(value, Tensor):
        return value.ndim == 0 and not value.is_floating_point()
    return isinstance(value, int | np.integer) and not isinstance(value, bool)


def is_ids(value: Any) -> bool:
    if isinstance(value, Tensor):
        return value.ndim == 1 and not value.is_floating_point()
    return isinstance(value, list | tuple | range) and (not value or _is_whole_number(value[0]))


def as_ids(value: Any) -> Tensor:
    if isinstance(value, Tensor):
        return value.cpu().long()
    try:
        return torch.tensor([operator.index(token) for token in value], dtype=torch.long, device="cpu")
    except (TypeError, ValueError, OverflowError, RuntimeError):
        raise InputError(f"An input mixes token ids with other things: {str(value)[:60]}") from None


def _as_tensor(value: Any) -> Any:
    if not isinstance(value, np.ndarray) or value.dtype.kind not in "iuf":
        return value
    return torch.tensor(value.astype(np.int64) if value.dtype.kind == "u" else value, device="cpu")


def _as_table(rows: Any) -> Tensor | None:
    """Sequences of ids that have one length, as they do once they are padded."""
    if isinstance(rows, Tensor):
        return rows if rows.ndim == 2 and rows.numel() and not rows.is_floating_point() else None
    if not isinstance(rows, list | tuple) or not all(is_ids(_as_tensor(row)) for row in rows):
        return None
    lengths = set(map(len, rows))
    if len(lengths) != 1 or 0 in lengths:
        return None
    return torch.stack([as_ids(_as_tensor(row)) for row in rows])


def rows_in(columns: Mapping[str, Any], size: int) -> Iterator[dict[str, Any]]:
    """The rows of whole columns, as a slice of a data set or a DataLoader's batch has them."""
    whole = {
        name: list(cells)
        for name, cells in columns.items()
        if getattr(cells, "ndim", 0) or (isinstance(cells, Sequence) and not isinstance(cells, str))
    }
    for name in whole.keys() & {*ROW_FIELDS, *_CARRIED}:
        if len(whole[name]) != size:
            raise InputError(f"There are {size} inputs in one dict, but {len(whole[name])} in its {name!r}.")
    # One list of tools serves every row.
    if not all(isinstance(cell, list | np.ndarray | str | None) for cell in whole.get("tools", ())):
        del whole["tools"]
    for index in range(size):
        yield {**columns, **{name: cells[index] for name, cells in whole.items() if len(cells) == size}}


def _packed_row(fields: dict[str, Any]) -> dict[str, Tensor] | None:
    """A data set's row as a batch of one, if it holds several documents."""
    names = [name for name in ROW_FIELDS if is_ids(fields.get(name))]
    row = {name: torch.as_tensor(fields[name], device="cpu")[None] for name in names}
    if "seq_lengths" in row:
        row["cu_seq_lens"] = row.pop("seq_lengths").cumsum(1)
    ids = row["input_ids"]
    return None if boundaries_among(row).intended(real_slots(ids, row.get("attention_mask"))) is None else row


@dataclass(frozen=True)
class Splitter:
    """With `opaque_allowed`, what it does not recognise is passed on, for the user's `forward=` to run."""

    opaque_allowed: bool
    # The inputs with images, sound or two texts that an item holds; None if it is of another kind.
    media_in: Callable[[Any], list[Input] | None]
    # Which slots of a table of ids with no mask are not padding.
    real_in: Callable[[Tensor], Tensor]

    def split(self, inputs: Any) -> Iterator[Any]:
        if isinstance(inputs, Path) and inputs.is_dir():
            raise InputError(
                "inputs is a folder. Pass a list of its images' paths, or use `headwalk profile`."
            )
        if (media := self.media_in(inputs)) is not None:
            yield from media
            return
        are_images = getattr(inputs, "ndim", 0) == 4 and self.media_in(inputs[0])
        inputs = inputs if are_images else _as_tensor(inputs)
        if isinstance(inputs, Path):
            raise InputError(
                f"inputs is a path. Read {inputs} into a list of strings, or use `headwalk profile`."
            )
        if isinstance(inputs, Mapping) and any(hasattr(split, "column_names") for split in inputs.values()):
            raise InputError(f"inputs holds several splits. Choose one of {list(inputs)}.")
        if (table := _as_table(inputs)) is not None:
            yield from self._unmasked(table)
            return
        is_one = (
            isinstance(inputs, str | Mapping | Conversation)
            or is_graph(inputs)
            or (is_ids(inputs) and len(inputs) > 0)
        )
        if not is_one and not isinstance(inputs, Iterable) and not hasattr(inputs, "__getitem__"):
            raise InputError(
                f"inputs must be an iterable of strings, token ids or batches, not {type(inputs).__name__}."
            )
        if not is_one and hasattr(inputs, "columns") and not hasattr(inputs, "column_names"):
            raise InputError(f"inputs is a table. Pass one of its columns: {list(inputs.columns)}.")
        for item in with_messages_gathered([inputs] if is_one else inputs):
            yield from self._unpack(item)

    def _unmasked(self, table: Tensor) -> Iterator[Input]:
        """The rows of a table show each other's padding."""
        real = self.real_in(table)
        is_padded = not real.all()
        for number, (ids, kept) in enumerate(zip(table, real, strict=True)):
            yield Input(ids, real=kept, place=(number, len(table)) if is_padded else None)

    def _holds_several(self, item: Any) -> bool:
        """As a DataLoader's batch of texts, conversations or images does."""
        if not isinstance(item, list | tuple):
            return False
        if all(isinstance(part, str) for part in item) or all(map(is_conversation, item)):
            return True
        return isinstance(item, list) and bool(self.media_in(item[0]))

    def _unpack(self, item: Any) -> Iterator[Any]:
        if (media := self.media_in(item)) is not None:
            yield from media
            return
        item = _as_tensor(item)
        if isinstance(item, str | Conversation) or is_ids(item):
            yield Input(item)
        elif is_graph(item):
            yield item
        elif is_conversation(item):
            yield Input(conversation(item))
        elif self._holds_several(item):
            for part in item:
                yield from self._unpack(part)
        elif (
            isinstance(item, list)
            and isinstance(item[0], Mapping)
            and item[0].keys() & {"role", "from"}
            and not self.opaque_allowed
        ):
            raise InputError(
                "A conversation is a list of messages that each have a role and content; rename from and value to "
                "those. If a DataLoader has transposed these, pass its data set, or give it collate_fn=list."
            )
        elif isinstance(item, Mapping):
            yield from self._unpack_mapping(item)
        elif self.opaque_allowed:
            yield item
        elif isinstance(item, Tensor) and item.is_floating_point() and item.ndim in (3, 4):
            yield from item[None] if item.ndim == 3 else item
        elif isinstance(item, Tensor) and _as_table(item) is not None:
            yield from self._unmasked(item)
        elif isinstance(item, list | tuple) and len(item) == 1:
            yield from self._unpack(item[0])
        else:
            shown = type(item).__name__
            if isinstance(item, Tensor):
                shown = f"{item.dtype} tensor of shape {list(item.shape)}"
            raise InputError(
                f"An input is a {shown}. Pass strings, integer token ids, PIL images or dicts of tensors; or pass "
                "forward=lambda model, batch: ... to say how to run it."
            )

    def _unpack_mapping(self, item: Mapping) -> Iterator[Any]:
        fields = {name: _as_tensor(value) for name, value in item.items()}
        ids, mask = fields.get("input_ids"), fields.get("attention_mask")
        extras = {name: fields[name] for name in _CARRIED if fields.get(name) is not None}
        if ids is not None and is_ids(ids):
            if mask is not None and len(mask) != len(ids):
                raise InputError(f"A row has {len(ids)} input_ids, but an attention_mask of {len(mask)}.")
            yield _packed_row(fields) or Input(ids, extras, real=mask)
        elif isinstance(ids, list) and not any(isinstance(row, Tensor) for row in ids):
            is_plain = not any(name in fields for name in ("position_ids", "seq_lengths", "seq_idx"))
            if mask is None and is_plain and (table := _as_table(ids)) is not None:
                fields["attention_mask"] = self.real_in(table).long()
            for row in rows_in(fields, len(ids)):
                yield from self._unpack_mapping(row)
        elif isinstance(ids, list):
            raise InputError(
                "This DataLoader has transposed input_ids into a list of columns. Use set_format('torch')."
            )
        elif any(isinstance(value, Tensor) and value.ndim > 1 for value in fields.values()):
            yield fields
        elif name := next((name for name in (*TEXT_FIELDS, *CONVERSATION_FIELDS) if name in fields), None):
            yield from self._unpack_field(fields, name, extras)
        elif self.opaque_allowed:
            yield item
        else:
            raise InputError(
                f"An input has the fields {list(fields)}, but no input_ids or text, nor messages, image or audio. "
                "Pass the column to use."
            )

    def _unpack_field(self, fields: dict[str, Any], name: str, extras: dict[str, Any]) -> Iterator[Any]:
        value = conversation_in(fields, name) or fields[name]
        is_column = isinstance(value, list | tuple) and not isinstance(value, Conversation) and len(value) > 0
        if is_column and all(isinstance(cell, str | None) or is_conversation(cell) for cell in value):
            for row in rows_in(fields, len(value)):
                yield from self._unpack_mapping(row)
            return
        if rival := rival_of(name, fields):
            raise InputError(
                f"The inputs have both {name!r} and {rival!r}, and either might be meant. Pass one column, as in "
                f"inputs[{rival!r}], or remove the other."
            )
        for part in self._unpack("" if value is None else value):
            yield replace(part, extras=extras) if isinstance(part, Input) else part
