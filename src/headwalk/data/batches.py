"""Groups inputs into right-padded batches, in order, and refuses those that the model cannot take."""

import copy
import zlib
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from datetime import datetime
from functools import cached_property
from itertools import chain
from typing import Any

import torch
from jaxtyping import Int
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from headwalk.data.conversations import Conversation
from headwalk.data.encoding import Encoder
from headwalk.data.items import Row, Sorter, as_ids, is_ids, is_per_token
from headwalk.data.media import Media
from headwalk.data.processing import TOKENS_PER_IMAGE, Processed, Processing, closes_last_turn, collated
from headwalk.data.tensor_batches import (
    UNSCORED,
    Fields,
    can_be_split,
    documents_of,
    padded_right,
    real_slots,
    with_bos,
)
from headwalk.data.token_ids import TokenIds
from headwalk.errors import InputError
from headwalk.hosts import Host
from headwalk.hosts.processors import tokenizer_in
from headwalk.hosts.pyg.graph_inputs import is_graph, is_graph_batch
from headwalk.hosts.pyg.node_types import node_count
from headwalk.record import GivenLayout
from headwalk.record.fingerprints import bytes_of, digest, fingerprint
from headwalk.record.run_inputs import Roster
from headwalk.tap.masks import is_pairwise
from headwalk.tap.packed_rows import Boundaries

# Padded tokens in a batch when no batch_size is given. A CPU gains nothing from more.
_CPU_TOKENS = 1024
_ACCELERATOR_TOKENS = 8192
# Pixels and sound are far larger than the files or the text that they were made from.
_BYTES_AHEAD = 2**28
_HUGE_TEXT = 2**20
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
    roster: Roster = field(default_factory=Roster)
    # The numbers of the inputs that `max_length` shortened, and of the conversations whose last turn is closed.
    cut: frozenset[int] = frozenset()
    closed: frozenset[int] = frozenset()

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
            return [row for value in _tensors(payload) if value.ndim for row in value]
        real = real_slots(payload["input_ids"], payload.get("attention_mask"))
        texts = [ids[kept] for ids, kept in zip(payload["input_ids"].cpu().long(), real, strict=True)]
        return [*texts, *payload.get("pixel_values", ())]

    def checksum(self, earlier: int) -> int:
        for tensor in _tensors(self.payload):
            earlier = zlib.crc32(bytes_of(tensor), earlier)
        return zlib.crc32(repr(self.size).encode(), earlier)

    def description(self) -> str:
        """Equal only for equal batches, whatever they hold."""
        return fingerprint(self.payload.to_dict() if is_graph(self.payload) else self.payload)

    def content_hash(self) -> int:
        """A sum over the inputs, so that it does not depend on their order, padding or batching."""
        return sum(int(digest(fingerprint(row)), 16) for row in self.inputs())

    def on(self, device: torch.device) -> Any:
        if is_graph(self.payload):
            # Many graph models write their states into the batch.
            return copy.copy(self.payload).to(device)
        if not isinstance(self.payload, Mapping):
            return self.payload
        return {name: v.to(device) if isinstance(v, Tensor) else v for name, v in self.payload.items()}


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


def _tensors(value: Any) -> list[Tensor]:
    return [leaf for leaf in _leaves(value) if isinstance(leaf, Tensor)]


def _length(single: Any) -> int:
    if isinstance(single, Processed):
        return single.length
    return node_count(single) if is_graph(single) else single.numel()


def _lengths(fields: Fields) -> list[int]:
    """Of the inputs in a ready batch."""
    real = real_slots(fields["input_ids"], fields.get("attention_mask"))
    packing = Boundaries.among(fields).intended(real)
    return (real.sum(-1) if packing is None else packing.widths).tolist()


def _kind(single: Any) -> Any:
    """Only inputs of one kind share a batch."""
    if isinstance(single, Processed):
        return single.kind
    return "graph" if is_graph(single) else single.shape if single.ndim > 1 else "tokens"


class Batcher:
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
        self._host, self._inputs = host, inputs
        given = tokenizer_in(tokenizer)
        self.roster = Roster(host.tokenizer if given is None else lambda: given)
        self._processing = Processing(host, tokenizer, lambda: self.encoder, max_length, bos)
        self._max_length, self._bos, self._made = max_length, bos, 0
        # From which batch on each size holds. A resumed run begins with the sizes that it had before.
        self.sizes: list[tuple[int, int | None]] = [(0, batch_size)]
        self._opaque_allowed = opaque_allowed
        # Every model that will run these batches.
        self._readers = [host, also or host]
        self._context = min(filter(None, (host.context_length for host in self._readers)), default=None)
        self._budget = _CPU_TOKENS if host.device.type == "cpu" else _ACCELERATOR_TOKENS
        self._empty = 0
        self._saw_strings = self._saw_ids = False
        self._template: str | None = None
        self._ids = TokenIds(host, self.roster.tokenizer, bos)

    @property
    def started(self) -> datetime:
        """The time, to a chat template that prints it. A resumed run sets this to when the run began."""
        return self._processing.started

    @started.setter
    def started(self, moment: datetime) -> None:
        self._processing.started = moment

    @property
    def _batch_size(self) -> int | None:
        return next(size for first, size in reversed(self.sizes) if first <= self._made)

    @cached_property
    def encoder(self) -> Encoder:
        return Encoder(self.roster.tokenizer(), self._bos, self._host.adds_bos)

    def protocol(self) -> dict[str, Any]:
        """How the inputs so far became tokens."""
        bos: bool | str = "as given"
        processing = self._processing
        template = self._template or processing.template
        if self._saw_strings:
            bos = self.encoder.adds_bos
        elif self._saw_ids and self._bos is not None:
            bos = self._bos
        elif len(processing.starts_with_bos) == 1 and template is None:
            (bos,) = processing.starts_with_bos
        elif template is not None:
            bos = "as in the template" if self._bos is None else self._bos
        empty = {"empty_inputs": self._empty} if self._empty else {}
        limit = min(filter(None, (self._max_length, processing.limit)), default=None)
        return {"bos": bos, "chat_template": template, "max_length": limit, **processing.protocol(), **empty}

    @property
    def is_in_memory(self) -> bool:
        return isinstance(self._inputs, list | tuple | Tensor)

    def notes(self) -> list[str]:
        left_out = f"{self._empty} empty {'inputs were' if self._empty > 1 else 'input was'} left out."
        return [left_out, *self._processing.notes] if self._empty else list(self._processing.notes)

    def batches(self) -> Iterable[Batch]:
        """A list where the inputs are in memory, so that a bad one fails before the model runs."""
        stream = self._counted()
        if not self.is_in_memory:
            return stream
        made, size = [], 0
        for batch in stream:
            made.append(batch)
            size += (
                sum(tensor.nbytes for tensor in _tensors(batch.payload)) if self._processing.has_run else 0
            )
            if size > _BYTES_AHEAD:
                return chain(made, stream)
        return made

    def _counted(self) -> Iterator[Batch]:
        self._made = 0
        for batch in self._stream():
            self._made += 1
            yield replace(batch, roster=self.roster)

    def _stream(self) -> Iterator[Batch]:
        waiting: dict[int, Any] = {}
        number = self._empty = 0
        is_counted = True
        for item in Sorter(self._opaque_allowed, self._media_in, self._ids.real).items(self._inputs):
            single = self._single(item, number)
            if single is not None and not _length(single):
                self._empty, number = self._empty + 1, number + 1
                continue
            if waiting and (single is None or not self._has_room(list(waiting.values()), single)):
                yield self._collate(waiting)
                waiting = {}
            if single is None:
                for batch in self._ready(item, number):
                    number, is_counted = number + batch.size, is_counted and batch.numbers is not None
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
        if is_counted:
            self.roster.close(number)

    def _media_in(self, item: Any) -> list[Media] | None:
        """`forward=` gets images and sound as they are, unless it comes with a processor."""
        is_left = self._opaque_allowed and not self._processing.processor.is_given
        return None if is_left else self._processing.recognizer(item)

    def _processed(self, media: Media, number: int) -> Processed:
        is_first, single = not self._processing.has_run, self._processing(media, number)
        if is_first and single.others and self._readers[1] is not self._host:
            self._processing.require_agreement(self._readers[1], media, single, number)
        if (ids := single.tokens.get("input_ids")) is not None:
            self._check_tokens(ids, len(ids), f"Input {number}", bool(media.images or media.audio))
        return single

    def _single(self, item: Any, number: int) -> Any:
        """One input's processed fields, pixels or graph; None for a ready batch."""
        if is_graph(item):
            return None if is_graph_batch(item) else item
        if isinstance(item, Media):
            return self._processed(item, number)
        if not isinstance(item, Row):
            is_image = isinstance(item, Tensor) and item.ndim == 3 and not self._opaque_allowed
            return item if is_image else None
        content = item.content
        if isinstance(content, str) and self._processing.holder is not None:
            return self._processed(Media(content, extras=item.extras), number)
        if isinstance(content, Conversation) and (media := self._processing.of_conversation(content)):
            return self._processed(replace(media, extras=item.extras), number)
        if isinstance(content, str):
            single = self._of_text(content, number)
        elif isinstance(content, Conversation):
            single = self._of_conversation(content, number)
        else:
            single = self._of_ids(item)
        self._check_tokens(single.tokens["input_ids"], single.length, f"Input {number}")
        extras = {name: value for name, value in item.extras.items() if name not in single.tokens}
        if self._is_for_decoder("labels") and is_ids(extras.get("labels")):
            single = replace(single, tokens={**single.tokens, "labels": as_ids(extras.pop("labels"))})
        return replace(single, extras=extras)

    def _of_tokens(self, ids: Tensor, labels: Tensor | None = None) -> Processed:
        """Cut to `max_length`."""
        tokens = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
        tokens |= {} if labels is None else {"labels": labels}
        tokens = {name: values[: self._max_length] for name, values in tokens.items()}
        length = len(tokens["input_ids"])
        return Processed(tokens, length=length, is_cut=length < len(ids))

    def _of_text(self, text: str, number: int) -> Processed:
        self._saw_strings = True
        # A huge text is refused as soon as it passes the context, rather than once it is all tokens.
        limit = self._context if self._max_length is None and len(text) > _HUGE_TEXT else self._max_length
        ids = self.encoder.encode(text, None if limit is None else limit + 1)
        is_cut = limit is not None and len(ids) > limit
        if is_cut and self._max_length is None:
            raise InputError(
                f"Input {number} has {len(text):,} characters, far more than the model's context of "
                f"{self._context} tokens. Set max_length to cut it."
            )
        return replace(self._of_tokens(as_ids(self.encoder.shortened(ids, limit))), is_cut=is_cut)

    def _of_conversation(self, talk: Conversation, number: int) -> Processed:
        options = self._processing.template_options(talk)
        ids = self.encoder.encode_conversation(talk, number, self.started, **options)
        self._template = self.encoder.template
        return replace(self._of_tokens(as_ids(ids)), is_closed=closes_last_turn(options))

    def _of_ids(self, row: Row) -> Processed:
        """Without their padding, and under the user's `bos`. Labels for each token follow the tokens."""
        self._saw_ids = True
        given, labels = as_ids(row.content), row.extras.get("labels")
        real = self._ids.real(given[None])[0] if row.real is None else torch.as_tensor(row.real, device="cpu")
        slots = real.nonzero()[:, 0]
        has_bos = self._bos is not None and given[slots[:1]].tolist() == [self._ids.bos_id]
        slots = slots[1:] if has_bos and not self._bos else slots
        ids = given[slots]
        follows = is_per_token(labels, given) and not self._is_for_decoder("labels")
        labels = as_ids(labels)[slots] if follows else None
        if self._bos and not has_bos and len(ids):
            labels = None if labels is None else torch.cat([labels.new_tensor([UNSCORED]), labels])
            return self._of_tokens(torch.cat([ids.new_tensor([self._ids.bos_id]), ids]), labels)
        single = self._of_tokens(ids, labels)
        if row.place is None:
            return single
        number, rows = row.place
        layout = GivenLayout((number * len(given) + slots)[None, : single.length], (rows, len(given)))
        return replace(single, layout=layout)

    def _check_tokens(self, ids: Tensor, length: int, label: str, has_media: bool = False) -> None:
        limit = self._context
        vocabulary = min(filter(None, (host.vocabulary_size for host in self._readers)), default=None)
        if limit is not None and length > limit:
            raise InputError(
                f"{label} has {length} tokens, more than the model's context of {limit}. Set max_length to cut it."
            )
        # An image's token may lie beyond the vocabulary, since it is never embedded.
        if (
            vocabulary is not None
            and not has_media
            and (outside := ids[(ids < 0) | (ids >= vocabulary)]).numel()
        ):
            raise InputError(
                f"{label} has token id {int(outside[0])}, outside the model's vocabulary of {vocabulary}. "
                "Is the tokenizer the model's own?"
            )

    def _has_room(self, waiting: list[Any], new: Any) -> bool:
        if _kind(new) != _kind(waiting[0]):
            return False
        has_tokens = _kind(new) == "tokens" or (isinstance(new, Processed) and new.tokens)
        if has_tokens and not self._host.takes_padding and _length(new) != _length(waiting[0]):
            return False
        width = TOKENS_PER_IMAGE if isinstance(_kind(new), torch.Size) else max(map(_length, [*waiting, new]))
        return self._batch_size is not None or (len(waiting) + 1) * width <= self._budget * (
            _NODES_PER_TOKEN if is_graph(new) else 1
        )

    def _collate(self, waiting: dict[int, Any]) -> Batch:
        rows, numbers = list(waiting.values()), torch.tensor(list(waiting), device="cpu")
        if is_graph(rows[0]):
            return Batch(self._host.collate(rows), numbers)
        if isinstance(rows[0], Tensor):
            return Batch({"pixel_values": torch.stack(rows)}, numbers)
        fields, extras = collated(rows, self._host.pad_id)
        if "labels" in fields and not self._is_for_decoder("labels"):
            extras["labels"] = fields.pop("labels")
        layout = None
        if all(row.layout is not None and row.layout.shape == rows[0].layout.shape for row in rows):
            slots = pad_sequence([row.layout.slots[0] for row in rows], batch_first=True)
            layout = rows[0].layout._replace(slots=slots)
        cut = frozenset(number for number, row in waiting.items() if row.is_cut)
        closed = frozenset(number for number, row in waiting.items() if row.is_closed)
        return Batch(fields, numbers, extras, layout, cut=cut, closed=closed)

    def _ready(self, item: Any, number: int) -> Iterator[Batch]:
        if is_graph(item):
            yield Batch(item, torch.arange(number, number + item.num_graphs, device="cpu"))
        elif not isinstance(item, Mapping) or not any(
            isinstance(v, Tensor) and v.ndim > 1 for v in item.values()
        ):
            yield Batch(item, None)
        elif not isinstance(item.get("input_ids"), Tensor):
            sizes = [len(value) for value in item.values() if isinstance(value, Tensor) and value.ndim > 1]
            yield self._batch_of(dict(item), number, max(sizes), None)
        else:
            self._saw_ids = True
            for fields, layout in self._unpacked(dict(item)):
                batch = self._tidied(fields, layout, number)
                yield batch
                number += batch.size

    def _tidied(self, fields: Fields, layout: GivenLayout | None, number: int) -> Batch:
        """Padded on the right, and under the user's `bos` and `max_length`."""
        stays = self._is_for_decoder
        fields, layout = padded_right(fields, layout, None, stays)
        if self._bos is not None and self._ids.bos_id is not None:
            fields, layout = with_bos(fields, layout, self._ids.bos_id, self._bos, stays)
        whole = lengths = _lengths(fields)
        if self._max_length is not None:
            fields, layout = padded_right(fields, layout, self._max_length, stays)
            lengths = _lengths(fields)
        self._check_tokens(fields["input_ids"], max(lengths), f"The batch that starts at input {number}")
        cut = frozenset(number + row for row, length in enumerate(lengths) if length < whole[row])
        return replace(self._batch_of(fields, number, len(lengths), layout), cut=cut)

    def _unpacked(self, fields: Fields) -> Iterator[tuple[Fields, GivenLayout]]:
        """Whether a model keeps packed documents apart depends on how it is called, so each gets its own row."""
        ids = fields["input_ids"]
        boundaries, given = Boundaries.among(fields), real_slots(ids, mask := fields.get("attention_mask"))
        real = boundaries.without_filler(given, ids, self._host.fillers)
        if mask is None and real.all():
            # A packed row's last document may well end in EOS.
            is_packed = boundaries.intended(real) is not None
            if not is_packed or self._ids.pad_tokens.surely_padded(ids.cpu()):
                real = self._ids.real(ids)
        packing = boundaries.intended(real)
        if packing is None or not can_be_split(fields):
            is_newly_padded = packing is None and mask is None and not real.all()
            yield (
                fields | ({"attention_mask": real.long()} if is_newly_padded else {}),
                GivenLayout.whole(ids),
            )
            return
        own = torch.arange(ids.shape[1], device="cpu") - packing.spans[0]
        positions = None if self._opaque_allowed else fields.get("position_ids")
        # Collators count from 0 whatever the model, and RoBERTa's own positions start at 2.
        if isinstance(positions, Tensor) and ((positions.cpu() == own) | ~real).all():
            fields = {name: value for name, value in fields.items() if name != "position_ids"}
        first, sizes = 0, [ids[0, :width] for width in packing.widths.tolist()]
        for stop in range(1, len(sizes) + 1):
            is_last = stop == len(sizes) or stop - first == self._batch_size
            if is_last or not self._has_room(sizes[first:stop], sizes[stop]):
                yield documents_of(fields, packing, slice(first, stop))
                first = stop

    def _batch_of(self, fields: Fields, number: int, size: int, layout: GivenLayout | None) -> Batch:
        unused = [
            name
            for name, v in fields.items()
            if not (isinstance(v, Tensor) or is_pairwise(v))
            or (name in _NOT_FOR_THE_MODEL and not self._is_for_decoder(name))
        ]
        extras = {} if self._opaque_allowed else {name: fields.pop(name) for name in unused}
        return Batch(fields, torch.arange(number, number + size, device="cpu"), extras, layout)

    def _is_for_decoder(self, name: str) -> bool:
        return self._host.has_decoder and (name == "labels" or name.startswith("decoder_"))
