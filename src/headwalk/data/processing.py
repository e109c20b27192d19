"""Turns one input into tensors, and records how that was done.

Every input takes the same path. It first becomes tokens, by the tokenizer, by the model's own processor, or as the
ids that it already is. It then gains or loses BOS as the user asked, is cut to `max_length`, and is checked against
the model's context and vocabulary. The tokenizer is loaded only when an input needs it.
"""

from dataclasses import replace
from datetime import datetime
from functools import cached_property
from typing import Any

import torch
from jaxtyping import Bool, Int
from torch import Tensor

from headwalk.data.conversations import Conversation
from headwalk.data.encoding import Encoder, bos_of
from headwalk.data.inputs import Input, as_ids, is_ids
from headwalk.data.model_processor import ModelProcessor
from headwalk.data.tensor_batches import Prepared, TokenBatch
from headwalk.errors import InputError
from headwalk.hosts import Host
from headwalk.hosts.processors import tokenizer_in
from headwalk.record import GivenLayout
from headwalk.record.fingerprints import digest
from headwalk.record.inputs import RunInputs
from headwalk.tap.padding import PadTokens

_HUGE_TEXT = 2**20


def _least(*limits: int | None) -> int | None:
    return min(filter(None, limits), default=None)


class Preprocessor:
    """`given` is what the user passed as `tokenizer=`, and `also` is a second model that will get the same tensors."""

    def __init__(
        self, host: Host, given: Any, max_length: int | None, bos: bool | None, also: Host | None
    ) -> None:
        self._host = host
        self._also = also or host
        self.hosts = host, self._also
        tokenizer = tokenizer_in(given)
        self.run_inputs = RunInputs(host.tokenizer if tokenizer is None else lambda: tokenizer)
        self._max_length = max_length
        self._bos = bos
        self._context = _least(host.context_length, self._also.context_length)
        self._vocabulary = _least(host.vocabulary_size, self._also.vocabulary_size)
        self.model_processor = ModelProcessor(host, given, max_length)
        # What a chat template takes the time to be.
        self.started = datetime.now()
        # What has been seen so far, for the protocol.
        self._saw_strings = self._saw_ids = False
        self._processed_with_bos: set[bool] = set()

    @cached_property
    def _tokenizer(self) -> Any:
        return self.run_inputs.tokenizer()

    @cached_property
    def encoder(self) -> Encoder:
        return Encoder(self._tokenizer, self._bos, self._host.adds_bos)

    @cached_property
    def pad_tokens(self) -> PadTokens:
        return self._host.pad_tokens.with_tokenizer(self._tokenizer)

    @cached_property
    def _bos_id(self) -> int | None:
        """For ids, which may come without a tokenizer."""
        found = bos_of(getattr(self._host, "config", None) if self._tokenizer is None else self._tokenizer)
        if found is None and self._bos:
            raise InputError(
                "bos=True, but no BOS token is known for this model. Pass a tokenizer= that has one, or put it before "
                "the ids yourself."
            )
        return found

    @cached_property
    def _usual_start(self) -> int | None:
        """BOS, if it doubles as the pad token and the host's texts begin with it."""
        if bos_of(self._tokenizer) not in self.pad_tokens.pad_ids:
            return None
        encoder = Encoder(self._tokenizer, None, self._host.adds_bos)
        return encoder.bos_id if encoder.adds_bos else None

    def real_in(self, ids: Int[Tensor, "batch slot"]) -> Bool[Tensor, "batch slot"]:
        """The slots that are not padding, in ids that came with no mask."""
        return self.pad_tokens.real(ids, self._usual_start)

    def protocol(self) -> dict[str, Any]:
        """How the inputs so far became tokens."""
        processor = self.model_processor
        template = processor.template
        bos: bool | str = "as given"
        if self._saw_strings:
            bos = self.encoder.adds_bos
        elif self._bos is not None and (self._saw_ids or template is not None):
            bos = self._bos
        elif template is not None:
            bos = "as in the template"
        elif len(self._processed_with_bos) == 1:
            (bos,) = self._processed_with_bos
        protocol = {
            "bos": bos,
            "chat_template": template,
            "max_length": _least(self._max_length, processor.limit),
        }
        if processor.used:
            protocol["processor"] = ", ".join(map(processor.processor.describe, processor.used.values()))
        return protocol

    def prepare(self, item: Input, number: int) -> Prepared:
        if self.model_processor.is_needed_for(item):
            single = self._by_processor(item, number)
        else:
            single = self._with_extras(self._tokenized(item, number), item.extras)
        if (ids := single.tokens.get("input_ids")) is not None:
            self._check(ids, len(ids), f"Input {number}", has_media=bool(item.images or item.audio))
        return single

    def prepare_batch(self, batch: TokenBatch, number: int) -> tuple[TokenBatch, list[bool]]:
        """The same for a batch that starts at input `number`. It also says of each input whether it was cut."""
        self._saw_ids = True
        batch = batch.padded_right()
        if self._bos is not None and self._bos_id is not None:
            batch = batch.with_bos(self._bos_id, self._bos)
        whole = lengths = batch.lengths()
        if self._max_length is not None:
            batch = batch.padded_right(self._max_length)
            lengths = batch.lengths()
        self._check(batch.fields["input_ids"], max(lengths), f"The batch that starts at input {number}")
        return batch, [length < whole[row] for row, length in enumerate(lengths)]

    def _tokenized(self, item: Input, number: int) -> Prepared:
        if isinstance(item.content, str):
            return self._of_text(item.content, number).shortened(self._max_length, len(self.encoder.tail))
        if isinstance(item.content, Conversation):
            single = self._of_conversation(item.content, number)
        else:
            single = self._of_ids(item)
        if self._bos is not None:
            single = single.with_bos(self._bos_id, self._bos)
        return single.shortened(self._max_length)

    def _of_text(self, text: str, number: int) -> Prepared:
        self._saw_strings = True
        # A huge text is refused as soon as it passes the context, rather than once it is all tokens.
        is_huge = self._max_length is None and len(text) > _HUGE_TEXT
        limit = self._context if is_huge else self._max_length
        # One token more shows whether the text goes on.
        ids = self.encoder.encode(text, None if limit is None else limit + 1)
        if is_huge and limit is not None and len(ids) > limit:
            raise InputError(
                f"Input {number} has {len(text):,} characters, far more than the model's context of "
                f"{self._context} tokens. Set max_length to cut it."
            )
        return Prepared.of_ids(as_ids(ids))

    def _of_conversation(self, talk: Conversation, number: int) -> Prepared:
        options = self._host.template_options(talk.messages)
        ids = self.encoder.encode_conversation(talk, number, self.started, **options)
        self.model_processor.template = digest(repr(self._tokenizer.chat_template))
        return replace(Prepared.of_ids(as_ids(ids)), is_closed=not any(options.values()))

    def _of_ids(self, item: Input) -> Prepared:
        """Without their padding. Labels for each token follow the tokens."""
        self._saw_ids = True
        given = as_ids(item.content)
        real = self.real_in(given[None])[0] if item.real is None else torch.as_tensor(item.real, device="cpu")
        slots = real.nonzero()[:, 0]
        labels: Any = item.extras.get("labels")
        if is_ids(labels) and len(labels) == len(given) and not self._host.has_decoder:
            single = Prepared.of_ids(given[slots], labels=as_ids(labels)[slots])
        else:
            single = Prepared.of_ids(given[slots])
        if item.place is None:
            return single
        row, rows = item.place
        return replace(single, layout=GivenLayout((row * len(given) + slots)[None], (rows, len(given))))

    def _with_extras(self, single: Prepared, given: dict[str, Any]) -> Prepared:
        """A decoder's labels are its target, so they go to the model whole."""
        tokens = single.tokens
        if self._host.has_decoder and is_ids(given.get("labels")):
            tokens = {**tokens, "labels": as_ids(given["labels"])}
        extras = {name: value for name, value in given.items() if name not in tokens}
        return replace(single, tokens=tokens, extras=extras)

    def _by_processor(self, item: Input, number: int) -> Prepared:
        processor = self.model_processor
        is_text = isinstance(item.content, str) and not (item.images or item.audio)
        if is_text and not self.encoder.encode(item.content + (item.pair or ""), 4):
            return Prepared()
        is_first = not processor.used
        single = processor.prepare(item, number, self.started)
        if is_first and single.others and self._also is not self._host:
            processor.require_agreement(self._also, item, single, number, self.started)
        if not single.tokens:
            return single
        bos_id = self.encoder.bos_id
        if self._bos is not None:
            single = single.with_bos(bos_id, self._bos)
        ids = single.tokens["input_ids"]
        self._processed_with_bos.add(ids[:1].tolist() == [bos_id] if self._bos is None else self._bos)
        if self._max_length is None or len(ids) <= self._max_length:
            return single
        closing = self.encoder.tail
        tail = len(closing) if ids[len(ids) - len(closing) :].tolist() == closing else 0
        marked = torch.isin(ids, processor.placeholders).nonzero()
        if len(marked) and marked[-1] >= max(1, self._max_length - tail):
            raise InputError(
                f"max_length={self._max_length} would cut into the image or sound of input {number}, which ends at "
                f"token {int(marked[-1]) + 1}. Raise it."
            )
        return single.shortened(self._max_length, tail)

    def _check(self, ids: Int[Tensor, "..."], length: int, label: str, has_media: bool = False) -> None:
        if self._context is not None and length > self._context:
            raise InputError(
                f"{label} has {length} tokens, more than the model's context of {self._context}. Set max_length to "
                "cut it."
            )
        # An image's token may lie beyond the vocabulary, since it is never embedded.
        if self._vocabulary is None or has_media:
            return
        outside = ids[(ids < 0) | (ids >= self._vocabulary)]
        if outside.numel():
            raise InputError(
                f"{label} has token id {int(outside[0])}, outside the model's vocabulary of {self._vocabulary}. "
                "Is the tokenizer the model's own?"
            )
