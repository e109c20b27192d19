"""Groups a run's inputs into batches, in order.

Single inputs wait until their batch is full, or until one comes that cannot join them. A batch that the user made is
run as it is, unless its rows are packed with several documents, each of which then gets a row of its own. Inputs are
numbered as they come, and an empty one is left out but keeps its number.
"""

import copy
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import Any

import torch
from jaxtyping import Bool, Int
from torch import Tensor

from headwalk.data.inputs import Input, Splitter
from headwalk.data.media import MediaFinder
from headwalk.data.model_processor import TOKENS_PER_IMAGE
from headwalk.data.processing import Preprocessor
from headwalk.data.tensor_batches import (
    Fields,
    Prepared,
    TokenBatch,
    can_be_split,
    collated,
    is_for_decoder,
    real_slots,
)
from headwalk.errors import InputError
from headwalk.hosts import Host
from headwalk.hosts.arguments import boundaries_among
from headwalk.hosts.pyg.graph_inputs import is_graph, is_graph_batch
from headwalk.hosts.pyg.node_types import node_count
from headwalk.record import GivenLayout
from headwalk.record.fingerprints import digest, fingerprint
from headwalk.record.inputs import RunInputs
from headwalk.tap.masks import is_pairwise

# Padded tokens in a batch when no batch_size is given. A CPU gains nothing from more.
_CPU_TOKENS = 1024
_ACCELERATOR_TOKENS = 8192
# Pixels and sound are far larger than the files or the text that they were made from.
_BYTES_AHEAD = 2**28
# Graph models are narrow.
_NODES_PER_TOKEN = 4
_NOT_FOR_THE_MODEL = ("labels", "label", "offset_mapping", "special_tokens_mask", "length", "idx")


@dataclass(frozen=True, eq=False)
class Batch:
    """What one forward call is given, with its inputs' numbers. A `Batcher` makes it, and `run_batch` runs it."""

    payload: Any
    # Each row's place in `inputs`. None for a batch that only `forward=` understands.
    numbers: Int[Tensor, "batch"] | None
    # Fields that the model does not take, such as labels.
    extras: dict[str, Any] = field(default_factory=dict)
    layout: GivenLayout | None = None
    run_inputs: RunInputs = field(default_factory=RunInputs)
    # The numbers of the inputs that `max_length` shortened, and of the conversations whose last turn is closed.
    cut: frozenset[int] = frozenset()
    closed: frozenset[int] = frozenset()
    # The slots of the answers that a metric has put after the inputs, or after a decoder's start.
    appended: Bool[Tensor, "batch slot"] | None = None

    @property
    def size(self) -> int:
        return 1 if self.numbers is None else len(self.numbers)

    def number_of(self, row: int) -> int:
        return row if self.numbers is None else int(self.numbers[row])

    def digest(self) -> str:
        """Equal only for batches that hold the same, in any process."""
        leaves = _leaves([self.payload, self.numbers, self.extras])
        return digest(" ".join(map(fingerprint, leaves)))

    def inputs(self) -> list[Any]:
        """What the inputs are made of, in parts that do not depend on how they were padded or batched."""
        payload: Any = self.payload
        if is_graph(payload):
            graphs = payload.to_data_list() if is_graph_batch(payload) else [payload]
            return [graph.to_dict() for graph in graphs]
        if "input_ids" not in payload:
            return [row for value in tensors_in(payload) if value.ndim for row in value]
        real = real_slots(payload["input_ids"], payload.get("attention_mask"))
        texts = [ids[kept] for ids, kept in zip(payload["input_ids"].cpu().long(), real, strict=True)]
        return [*texts, *payload.get("pixel_values", ())]

    def on(self, device: torch.device) -> Any:
        if is_graph(self.payload):
            # Many graph models write their states into the batch.
            return copy.copy(self.payload).to(device)
        if not isinstance(self.payload, Mapping):
            return self.payload
        return {name: v.to(device) if isinstance(v, Tensor) else v for name, v in self.payload.items()}


def size_at(sizes: list[tuple[int, int | None]], batch: int) -> int | None:
    """The batch size that holds for the batch at this place in a run. `sizes` are as `Batcher.sizes`."""
    return next(size for first, size in reversed(sizes) if first <= batch)


def _leaves(value: Any) -> Iterator[Any]:
    """Everything in nested containers, with the names and lengths that say how they nest."""
    if is_graph(value):
        value = value.to_dict()
    if isinstance(value, Mapping):
        value = list(value.items())
    if isinstance(value, list | tuple):
        yield len(value)
        for part in value:
            yield from _leaves(part)
    else:
        yield value


def tensors_in(value: Any) -> list[Tensor]:
    return [leaf for leaf in _leaves(value) if isinstance(leaf, Tensor)]


class Batcher(Preprocessor):
    """A run's inputs. The batch loop reads `batches`, and the result then takes its `protocol` and `notes`."""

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
        super().__init__(host, tokenizer, max_length, bos, also)
        self._inputs = inputs
        self._opaque_allowed = opaque_allowed
        # From which batch on each size holds. A resumed run begins with the sizes that it had before.
        self.sizes: list[tuple[int, int | None]] = [(0, batch_size)]
        self._budget = _CPU_TOKENS if host.device.type == "cpu" else _ACCELERATOR_TOKENS
        self._batches_made = 0
        self._empty_inputs = 0

    def protocol(self) -> dict[str, Any]:
        protocol = super().protocol()
        if self._empty_inputs:
            protocol["empty_inputs"] = self._empty_inputs
        return protocol

    def notes(self) -> list[str]:
        notes = list(self.model_processor.notes)
        if count := self._empty_inputs:
            notes.insert(0, f"{count} empty {'inputs were' if count > 1 else 'input was'} left out.")
        return notes

    def batches(self) -> Iterable[Batch]:
        """A list where the inputs are in memory, so that a bad one fails before the model runs."""
        stream = self._counted()
        if not isinstance(self._inputs, list | tuple | Tensor):
            return stream
        made = []
        size = 0
        for batch in stream:
            made.append(batch)
            if self.model_processor.used:
                size += sum(tensor.nbytes for tensor in tensors_in(batch.payload))
            if size > _BYTES_AHEAD:
                return chain(made, stream)
        return made

    @property
    def _batch_size(self) -> int | None:
        return size_at(self.sizes, self._batches_made)

    def _counted(self) -> Iterator[Batch]:
        self._batches_made = self._empty_inputs = 0
        for batch in self._stream():
            self._batches_made += 1
            yield replace(batch, run_inputs=self.run_inputs)

    def _stream(self) -> Iterator[Batch]:
        waiting: dict[int, Prepared] = {}
        number = 0
        is_counted = True
        processor = self.model_processor.processor
        media_in = MediaFinder(self._host, processor, self.model_processor.pipeline)
        # `forward=` gets images and sound as they are, unless it comes with a processor.
        is_raw = self._opaque_allowed and not processor.is_given
        splitter = Splitter(self._opaque_allowed, (lambda item: None) if is_raw else media_in, self.real_in)
        for item in splitter.split(self._inputs):
            single = self._single(item, number)
            if single is not None and not single.length:
                self._empty_inputs += 1
                number += 1
                continue
            if waiting and (single is None or not self._has_room(list(waiting.values()), single)):
                yield self._collate(waiting)
                waiting = {}
            if single is None:
                for batch in self._as_given(item, number):
                    number += batch.size
                    is_counted &= batch.numbers is not None
                    yield batch
                continue
            waiting[number] = single
            number += 1
            if len(waiting) == self._batch_size:
                yield self._collate(waiting)
                waiting = {}
        if waiting:
            yield self._collate(waiting)
        if number == self._empty_inputs:
            raise InputError(f"There are no inputs to run{': every one is empty' if number else ''}.")
        if is_counted:
            self.run_inputs.close(number)

    def _single(self, item: Any, number: int) -> Prepared | None:
        """None for what is a batch already."""
        if isinstance(item, Input):
            return self.prepare(item, number)
        if is_graph(item) and not is_graph_batch(item):
            return Prepared(graph=item, other_length=node_count(item))
        if isinstance(item, Tensor) and item.ndim == 3 and not self._opaque_allowed:
            length = TOKENS_PER_IMAGE if item.numel() else 0
            return Prepared(others={"pixel_values": item[None]}, other_length=length)
        return None

    def _has_room(self, waiting: list[Prepared], new: Prepared) -> bool:
        if new.kind != waiting[0].kind:
            return False
        if new.tokens and not self._host.takes_padding and new.length != waiting[0].length:
            return False
        if self._batch_size is not None:
            return True
        budget = self._budget if new.graph is None else self._budget * _NODES_PER_TOKEN
        return (len(waiting) + 1) * max(single.length for single in (*waiting, new)) <= budget

    def _collate(self, waiting: dict[int, Prepared]) -> Batch:
        rows = list(waiting.values())
        numbers = torch.tensor(list(waiting), device="cpu")
        if rows[0].graph is not None:
            return Batch(self._host.collate([row.graph for row in rows]), numbers)
        fields, extras, layout = collated(rows, self._host.pad_id)
        if "labels" in fields and not self._host.has_decoder:
            extras["labels"] = fields.pop("labels")
        cut = frozenset(number for number, row in waiting.items() if row.is_cut)
        closed = frozenset(number for number, row in waiting.items() if row.is_closed)
        return Batch(fields, numbers, extras, layout, cut=cut, closed=closed)

    def _as_given(self, item: Any, number: int) -> Iterator[Batch]:
        """The batches to run for one that the user made."""
        if is_graph(item):
            yield Batch(item, torch.arange(number, number + item.num_graphs, device="cpu"))
            return
        values = item.values() if isinstance(item, Mapping) else ()
        sizes = [len(value) for value in values if isinstance(value, Tensor) and value.ndim > 1]
        if not sizes:
            yield Batch(item, None)
        elif not isinstance(item.get("input_ids"), Tensor):
            yield self._batch_of(dict(item), number, max(sizes))
        else:
            for given in self._one_input_a_row(dict(item)):
                tokens, are_cut = self.prepare_batch(given, number)
                cut = frozenset(row for row, is_cut in enumerate(are_cut, number) if is_cut)
                batch = self._batch_of(tokens.fields, number, len(are_cut))
                yield replace(batch, layout=tokens.layout, cut=cut)
                number += batch.size

    def _one_input_a_row(self, fields: Fields) -> Iterator[TokenBatch]:
        """Whether a model keeps packed documents apart depends on how it is called, so each gets its own row."""
        ids, mask = fields["input_ids"], fields.get("attention_mask")
        boundaries = boundaries_among(fields)
        real = boundaries.without_filler(real_slots(ids, mask), ids, tuple(self._host.pad_tokens.pad_ids))
        if mask is None and real.all():
            # A packed row's last document may well end in EOS.
            is_packed = boundaries.intended(real) is not None
            if not is_packed or self.pad_tokens.surely_padded(ids.cpu()):
                real = self.real_in(ids)
        packing = boundaries.intended(real)
        if packing is None and mask is None and not real.all():
            fields["attention_mask"] = real.long()
        if packing is None or not can_be_split(fields):
            yield TokenBatch(fields, GivenLayout.whole(ids), self._host.has_decoder)
            return
        own = torch.arange(ids.shape[1], device="cpu") - packing.spans[0]
        positions = None if self._opaque_allowed else fields.get("position_ids")
        # Collators count from 0 whatever the model, and RoBERTa's own positions start at 2.
        if isinstance(positions, Tensor) and ((positions.cpu() == own) | ~real).all():
            del fields["position_ids"]
        packed = TokenBatch(fields, None, self._host.has_decoder)
        # Only their lengths decide which of them share a batch.
        documents = [Prepared({"input_ids": ids[0, :width]}) for width in packing.widths.tolist()]
        first = 0
        for stop in range(1, len(documents) + 1):
            is_last = stop == len(documents) or stop - first == self._batch_size
            if is_last or not self._has_room(documents[first:stop], documents[stop]):
                yield packed.documents(packing, slice(first, stop))
                first = stop

    def _batch_of(self, fields: Fields, number: int, size: int) -> Batch:
        numbers = torch.arange(number, number + size, device="cpu")
        if self._opaque_allowed:
            return Batch(fields, numbers)
        extras = {}
        for name, value in list(fields.items()):
            is_unused = name in _NOT_FOR_THE_MODEL and not is_for_decoder(name, self._host.has_decoder)
            if is_unused or not (isinstance(value, Tensor) or is_pairwise(value)):
                extras[name] = fields.pop(name)
        return Batch(fields, numbers, extras)
