"""Puts one input through the model's own code, where a tokenizer's plain call is not enough.

Images and sound go through the model's processor, with any text or conversation that belongs to them. Texts for a
pipeline or a sentence model go through its own tokenizing, so that they become what it would make of them. Each
processor that is used is remembered, for the result's protocol.
"""

from collections.abc import Mapping
from dataclasses import replace
from datetime import datetime
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from headwalk.data.audio import ClipReader
from headwalk.data.conversations import Conversation
from headwalk.data.encoding import rendered
from headwalk.data.images import plain_image
from headwalk.data.inputs import Input
from headwalk.data.media import in_parts
from headwalk.data.tensor_batches import Prepared
from headwalk.errors import FileError, HeadwalkError, InputError
from headwalk.hosts import Host
from headwalk.hosts.image_layout import placeholder_ids
from headwalk.hosts.processors import Processor
from headwalk.hosts.transformers.wrappers import TokenizingHost
from headwalk.record.fingerprints import digest, fingerprint

# Guesses, for filling a batch.
TOKENS_PER_IMAGE = 128
_TOKENS_PER_CLIP = 512


class ModelProcessor:
    """`given` is what the user passed as `tokenizer=`. Nothing is loaded until an input needs it."""

    def __init__(self, host: Host, given: Any, max_length: int | None) -> None:
        self._host = host
        self._max_length = max_length
        self.processor = Processor(host, given)
        # A tokenizer of the user's overrules the pipeline's way with texts.
        self.pipeline = host if isinstance(host, TokenizingHost) and given is None else None
        self.notes: dict[str, None] = {}
        # A digest of the chat template, and the pipeline's own limit on tokens, once they have been used.
        self.template: str | None = None
        self.limit: int | None = None
        self.used: dict[int, Any] = {}
        self._clips = ClipReader(self.processor, self.notes.setdefault)

    def is_needed_for(self, item: Input) -> bool:
        if item.images or item.audio:
            return True
        if isinstance(item.content, str):
            return self.pipeline is not None
        return isinstance(item.content, Conversation) and self._has_own_template

    @cached_property
    def _has_own_template(self) -> bool:
        """A model that also reads images keeps its chat template in its processor."""
        takes = self.processor.takes
        if self.processor.has_tokenizer or "text" not in takes or len(takes) == 1:
            return False
        try:
            return bool(getattr(self.processor.bundle, "chat_template", None))
        except FileError:
            # Text alone needs none of the packages that the processor lacks.
            return False

    def require_agreement(
        self, other: Host, item: Input, single: Prepared, number: int, moment: datetime
    ) -> None:
        """Another model is to be given the same tensors, so its own processor should make them too."""
        theirs = ModelProcessor(other, None, self._max_length)
        if self.processor.is_given or (theirs.processor.for_images or theirs.processor.for_audio) is None:
            return
        if fingerprint(theirs.prepare(item, number, moment).others) != fingerprint(single.others):
            raise InputError(
                f"The two models' processors make different tensors of input {number}, and both models must get the "
                "same. Pass the processor to use as tokenizer=."
            )

    def prepare(self, item: Input, number: int, moment: datetime) -> Prepared:
        """`moment` is what a chat template takes the time to be."""
        if isinstance(item.content, Conversation) and not (item.images or item.audio):
            item = in_parts(item.content, {}, item.extras)
        try:
            single = self._processed(item, number, moment)
        except (HeadwalkError, MemoryError, Warning):
            raise
        except Exception as error:
            # A processor may raise anything, and so may its template.
            raise InputError(f"The model's processor refuses input {number}: {error}") from error
        if single is None:
            return Prepared()
        guess = TOKENS_PER_IMAGE * len(item.images) + _TOKENS_PER_CLIP * len(item.audio)
        return replace(single, extras=item.extras, other_length=guess)

    def _sorted(self, fields: Mapping[str, Any], number: int) -> Prepared:
        """What a processor returned, in the model's dtype and without padding."""
        tensors = {}
        for name, value in fields.items():
            if isinstance(value, Tensor) and name != "labels":
                tensors[name] = value.to(self._dtype) if value.is_floating_point() else value
            elif name.startswith("pixel"):
                raise InputError(
                    f"The processor made a {type(value).__name__} of input {number}, not a tensor."
                )
        if "input_ids" not in tensors:
            return Prepared(others=tensors)
        shape = tensors["input_ids"].shape
        tokens = {name: v[0] for name, v in tensors.items() if v.shape == shape and not v.is_floating_point()}
        others = {name: v for name, v in tensors.items() if name not in tokens}
        real = tokens.get("attention_mask", torch.ones_like(tokens["input_ids"])) != 0
        tokens["attention_mask"] = real.long()
        return Prepared({name: v[real] for name, v in tokens.items()}, others)

    @cached_property
    def _dtype(self) -> torch.dtype:
        return next((p.dtype for p in self._host.module.parameters() if p.is_floating_point()), torch.float32)

    def _use_part(self, kind: str, number: int) -> None:
        name, takes = self._host.name, self.processor.takes
        what = f"Input {number} has {'an image' if kind == 'image' else 'sound'}"
        if takes and kind not in takes:
            raise InputError(f"{what}, but {name} reads only {' and '.join(sorted(takes))}.")
        part = self.processor.for_images if kind == "image" else self.processor.for_audio
        if part is None:
            owner = "tokenizer= is no" if self.processor.is_given else f"{name} has no"
            other_way = ", or a function from a PIL image to a tensor" if kind == "image" else ""
            raise InputError(f"{what}, but {owner} processor for that. Pass one as tokenizer={other_way}.")
        if unused := self.processor.unused_settings:
            self.notes.setdefault(
                f"The pipeline's {', '.join(unused)} did not apply, since each input went straight to its processor. "
                "To measure the pipeline's own run, call it inside hw.watch."
            )
        self.used[id(part)] = part

    def _processed(self, item: Input, number: int, moment: datetime) -> Prepared | None:
        """None for an empty clip."""
        processor = self.processor
        images = []
        for source in item.images:
            self._use_part("image", number)
            white = item.extras.get("white_level")
            image = plain_image(source, number, white, processor.drops_alpha, self.notes.setdefault)
            images.append(image.convert("L") if processor.wants_grey else image)
        audio = []
        for clip in item.audio:
            self._use_part("audio", number)
            audio.append(self._clips.samples(clip, number))
        if not all(map(len, audio)):
            return None
        if not images and not audio and isinstance(item.content, str):
            return self._by_pipeline(item.content, item.pair, number)
        in_prompt = bool(images and "text" in (processor.takes or {"text"}) and processor.image_marks)
        if len(images) + len(audio) > 1 and not in_prompt and not isinstance(item.content, Conversation):
            raise InputError(
                f"Input {number} has several images or clips, but the model reads one at a time."
            )
        if item.content or in_prompt:
            return self._with_text(item.content or "", images, audio, number, moment)
        if images:
            return self._sorted(processor.image(images[0]), number)
        fields = processor.audio(audio[0])
        self._clips.note_padding(fields)
        return self._sorted(fields, number)

    def _by_pipeline(self, text: str, pair: str | None, number: int) -> Prepared:
        assert self.pipeline is not None
        fields = self.pipeline.tokenize(text, pair)
        self.limit = self.pipeline.text_limit
        is_cut = fields["input_ids"].shape[1] == self.limit
        if is_cut and self.limit != self._max_length:
            self.notes.setdefault(
                f"Some inputs reach the {type(self.pipeline.model).__name__}'s own limit of {self.limit} tokens, "
                "where it cuts them."
            )
        if pair is None:
            # Segments that are all the first are the model's default.
            fields = {"input_ids": fields["input_ids"]}
        return replace(self._sorted(fields, number), is_cut=is_cut)

    def _with_text(
        self, text: str | Conversation, images: list, audio: list, number: int, moment: datetime
    ) -> Prepared:
        bundle, marks = self.processor.bundle, self.processor.image_marks
        if bundle is None:
            raise InputError(
                f"Input {number} also has text, which needs the model's whole processor. Pass an AutoProcessor as "
                "tokenizer=."
            )
        self.used = {id(bundle): bundle, **self.used}
        given: dict[str, Any] = {"images": images} if images else {}
        if audio:
            given |= {"audio": audio, "sampling_rate": self.processor.for_audio.sampling_rate}
            marks = [*marks, *filter(None, [getattr(bundle, "audio_token", None)])]
        is_unmarked = isinstance(text, str) and marks and not any(mark in text for mark in marks)
        if is_unmarked and getattr(bundle, "chat_template", None):
            content = [*[{"type": "image"}] * len(images), *[{"type": "audio"}] * len(audio)]
            text = Conversation([{"role": "user", "content": [*content, {"type": "text", "text": text}]}])
        elif is_unmarked and not self._places_images(images):
            text = f"{marks[0] * len(images)}\n{text}".rstrip("\n")
        is_closed = False
        if isinstance(text, Conversation):
            if not getattr(bundle, "chat_template", None):
                raise InputError(
                    f"Input {number} is a conversation, but the processor has no chat template. Pass a dict with a "
                    "text and an image."
                )
            self.template = digest(repr(bundle.chat_template))
            options = self._host.template_options(text.messages)
            text = rendered(bundle, text, moment, **options)
            is_closed = not any(options.values())
        if (bos := bundle.tokenizer.bos_token) and str(text).startswith(bos):
            given["add_special_tokens"] = False
        fields = bundle(text=[text], return_tensors="pt", **given)
        return replace(self._sorted(fields, number), is_closed=is_closed)

    @cached_property
    def placeholders(self) -> Tensor:
        """The ids that the model replaces by features."""
        ids = placeholder_ids(self.processor.whole, ("image", "audio"))
        return torch.tensor(ids, dtype=torch.long, device="cpu")

    def _places_images(self, images: list) -> bool:
        """Whether the processor adds the images' tokens by itself, as BLIP-2's does."""
        try:
            ids = self.processor.bundle(text=["a"], images=images, return_tensors="pt")["input_ids"]
        except ValueError:
            return False
        return bool(torch.isin(ids, self.placeholders).any())
