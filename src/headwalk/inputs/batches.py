"""Groups inputs into right-padded batches, in order, and refuses those that the model cannot take."""

import copy
import zlib
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from jaxtyping import Int
from torch import Tensor

from headwalk.errors import InputError
from headwalk.hosts import Host
from headwalk.hosts.graph_inputs import is_graph
from headwalk.inputs.encoding import Encoder
from headwalk.inputs.items import as_ids, is_ids, items
from headwalk.record.tokens import GivenLayout

# Padded tokens in a batch when no batch_size is given. A CPU gains nothing from more.
_CPU_TOKENS = 1024
_ACCELERATOR_TOKENS = 8192
_TOKENS_PER_IMAGE = 128
# Graph models are narrow.
_NODES_PER_TOKEN = 4
_NOT_FOR_THE_MODEL = ("labels", "label", "offset_mapping", "special_tokens_mask", "length", "idx")


@dataclass(frozen=True, eq=False)
class Batch:
    payload: Any
    # Each row's place in `inputs`. None for a batch that only `forward=` understands.
    numbers: Int[Tensor, "batch"] | None
    # Fields that the model does not take, such as labels.
    extras: dict[str, Any] = field(default_factory=dict)
    layout: GivenLayout | None = None

    @property
    def size(self) -> int:
        return 1 if self.numbers is None else len(self.numbers)

    def checksum(self, earlier: int) -> int:
        for tensor in _tensors(self.payload):
            earlier = zlib.crc32(
                tensor.detach().cpu().flatten().contiguous().view(torch.uint8).numpy().data, earlier
            )
        return zlib.crc32(repr(self.size).encode(), earlier)

    def on(self, device: torch.device) -> Any:
        if is_graph(self.payload):
            # Many graph models write their states into the batch.
            return copy.copy(self.payload).to(device)
        if not isinstance(self.payload, Mapping):
            return self.payload
        return {name: v.to(device) if isinstance(v, Tensor) else v for name, v in self.payload.items()}


def _tensors(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif is_graph(value):
        yield from _tensors(value.to_dict())
    elif isinstance(value, Mapping | list | tuple):
        for part in value.values() if isinstance(value, Mapping) else value:
            yield from _tensors(part)


def _length(single: Any) -> int:
    return single.num_nodes or 0 if is_graph(single) else single.numel()


def _kind(single: Any) -> Any:
    """Only inputs of one kind share a batch."""
    return "graph" if is_graph(single) else single.shape if single.ndim > 1 else "tokens"


class Batcher:
    def __init__(
        self,
        host: Host,
        inputs: Any,
        tokenizer: Any = None,
        batch_size: int | None = None,
        max_length: int | None = None,
        bos: bool | None = None,
        opaque_allowed: bool = False,
        also: Host | None = None,
    ) -> None:
        for name, value in (("batch_size", batch_size), ("max_length", max_length)):
            if value is not None and value < 1:
                raise InputError(f"{name} must be at least 1, not {value}.")
        self._host, self._inputs, self._tokenizer = host, inputs, tokenizer
        self._batch_size, self._max_length, self._bos = batch_size, max_length, bos
        self._opaque_allowed = opaque_allowed
        # Every model that will run these batches.
        self._readers = [host, also or host]
        self._budget = _CPU_TOKENS if host.device.type == "cpu" else _ACCELERATOR_TOKENS
        self._empty = 0
        self._saw_strings = self._saw_ids = False

    @cached_property
    def encoder(self) -> Encoder:
        tokenizer = self._host.tokenizer() if self._tokenizer is None else self._tokenizer
        return Encoder(tokenizer, self._bos, self._host.adds_bos)

    @property
    def bos_rule(self) -> bool | str:
        return self.encoder.adds_bos if self._saw_strings else "as given"

    def notes(self) -> list[str]:
        notes = [f"{self._empty} empty inputs were left out."] if self._empty else []
        return notes + ["bos=True applies to strings only; token ids were used as given."] * bool(
            self._bos and self._saw_ids
        )

    def batches(self) -> Iterable[Batch]:
        """A list where the inputs are in memory, so that a bad one fails before the model runs."""
        stream = self._stream()
        return list(stream) if isinstance(self._inputs, list | tuple | Tensor) else stream

    def _stream(self) -> Iterator[Batch]:
        waiting: dict[int, Any] = {}
        number = self._empty = 0
        for item in items(self._inputs, self._opaque_allowed):
            single = self._single(item, number)
            if single is not None and not _length(single):
                self._empty, number = self._empty + 1, number + 1
                continue
            if waiting and (single is None or not self._has_room(list(waiting.values()), single)):
                yield self._collate(waiting)
                waiting = {}
            if single is None:
                batch = self._ready(item, number)
                number += batch.size
                yield batch
            else:
                waiting[number], number = single, number + 1
                if len(waiting) == self._batch_size:
                    yield self._collate(waiting)
                    waiting = {}
        if waiting:
            yield self._collate(waiting)
        if number == self._empty:
            raise InputError(f"There are no inputs to run{': every one is empty' if number else ''}.")

    def _single(self, item: Any, number: int) -> Any:
        """One input's tokens, pixels or graph; None for a ready batch."""
        if is_graph(item):
            return None if "ptr" in item else item
        if isinstance(item, str):
            self._saw_strings = True
            ids = self.encoder.encode(item, self._max_length)
        elif is_ids(item):
            self._saw_ids = True
            ids = as_ids(item[: self._max_length], number)
        else:
            is_image = isinstance(item, Tensor) and item.ndim == 3 and not self._opaque_allowed
            return item if is_image else None
        tokens = torch.tensor(ids, dtype=torch.long, device="cpu")
        self._check_tokens(tokens, len(ids), f"Input {number}")
        return tokens

    def _check_tokens(self, ids: Tensor, length: int, label: str) -> None:
        limit = min(filter(None, (host.context_length for host in self._readers)), default=None)
        vocabulary = min(filter(None, (host.vocabulary_size for host in self._readers)), default=None)
        if limit is not None and length > limit:
            raise InputError(
                f"{label} has {length} tokens, more than the model's context of {limit}. Set max_length to cut it."
            )
        if vocabulary is not None and (outside := ids[(ids < 0) | (ids >= vocabulary)]).numel():
            raise InputError(
                f"{label} has token id {int(outside[0])}, outside the model's vocabulary of {vocabulary}. "
                "Is the tokenizer the model's own?"
            )

    def _has_room(self, waiting: list[Any], new: Any) -> bool:
        if _kind(new) != _kind(waiting[0]):
            return False
        if _kind(new) == "tokens" and not self._host.takes_padding and len(new) != len(waiting[0]):
            return False
        width = (
            _TOKENS_PER_IMAGE if isinstance(_kind(new), torch.Size) else max(map(_length, [*waiting, new]))
        )
        return self._batch_size is not None or (len(waiting) + 1) * width <= self._budget * (
            _NODES_PER_TOKEN if is_graph(new) else 1
        )

    def _collate(self, waiting: dict[int, Any]) -> Batch:
        rows, numbers = list(waiting.values()), torch.tensor(list(waiting), device="cpu")
        if is_graph(rows[0]):
            return Batch(self._host.collate(rows), numbers)
        if rows[0].ndim > 1:
            return Batch({"pixel_values": torch.stack(rows)}, numbers)
        ids = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=self._host.pad_id)
        mask = (
            torch.arange(ids.shape[1], device="cpu")
            < torch.tensor([len(row) for row in rows], device="cpu")[:, None]
        )
        return Batch({"input_ids": ids, "attention_mask": mask.long()}, numbers)

    def _ready(self, item: Any, number: int) -> Batch:
        if is_graph(item):
            return Batch(item, torch.arange(number, number + item.num_graphs, device="cpu"))
        if not isinstance(item, Mapping):
            return Batch(item, None)
        sizes = [len(value) for value in item.values() if isinstance(value, Tensor) and value.ndim > 1]
        if not sizes:
            return Batch(item, None)
        fields, layout = dict(item), None
        if isinstance(fields.get("input_ids"), Tensor):
            self._saw_ids = True
            fields, layout = self._padded_right(fields)
            ids, mask = fields["input_ids"], fields.get("attention_mask")
            length = (
                int(mask.count_nonzero(-1).max()) if mask is not None and mask.ndim == 2 else ids.shape[1]
            )
            self._check_tokens(ids, length, f"The batch that starts at input {number}")
        unused = [
            name
            for name, v in fields.items()
            if not isinstance(v, Tensor) or (name in _NOT_FOR_THE_MODEL and not self._is_for_decoder(name))
        ]
        extras = {} if self._opaque_allowed else {name: fields.pop(name) for name in unused}
        return Batch(fields, torch.arange(number, number + max(sizes), device="cpu"), extras, layout)

    def _is_for_decoder(self, name: str) -> bool:
        return self._host.has_decoder and (name == "labels" or name.startswith("decoder_"))

    def _padded_right(self, fields: dict[str, Any]) -> tuple[dict[str, Any], GivenLayout]:
        """A plain forward numbers positions from the left edge, so left padding would shift them."""
        ids, mask = fields["input_ids"], fields.get("attention_mask")
        if mask is not None and not isinstance(mask, Tensor):
            mask = fields["attention_mask"] = torch.as_tensor(mask, device="cpu")
        order = torch.arange(ids.shape[1], device="cpu").expand(ids.shape)
        if mask is not None and mask.shape == ids.shape:
            order = (mask == 0).argsort(dim=-1, stable=True)[:, : max(1, int(mask.count_nonzero(-1).max()))]
        order = order[:, : self._max_length]
        per_token = {
            name: v
            for name, v in fields.items()
            if isinstance(v, Tensor)
            and v.shape in (ids.shape, (1, ids.shape[1]))
            and not self._is_for_decoder(name)
        }
        moved = {name: v.expand(ids.shape).gather(1, order.to(v.device)) for name, v in per_token.items()}
        return fields | moved, GivenLayout(order.cpu(), ids.shape[1])
