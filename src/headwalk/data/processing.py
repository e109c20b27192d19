"""Puts images, sound and a holder's texts through the model's own code, one at a time, and batches them."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from datetime import datetime
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from headwalk.data.audio import Listening
from headwalk.data.conversations import Conversation
from headwalk.data.encoding import Encoder, rendered
from headwalk.data.image_modes import plain_image
from headwalk.data.media import Media, Recognizer, in_parts
from headwalk.data.tensor_batches import UNSCORED
from headwalk.errors import FileError, HeadwalkError, InputError
from headwalk.hosts import Host
from headwalk.hosts.image_layout import placeholder_ids
from headwalk.hosts.processors import Processor
from headwalk.hosts.transformers.pipelines import HolderHost
from headwalk.record import GivenLayout
from headwalk.record.fingerprints import digest, fingerprint
from headwalk.tap.introspection import parameter_names

# Guesses, for filling a batch.
TOKENS_PER_IMAGE = 128
_TOKENS_PER_CLIP = 512


@dataclass(frozen=True, eq=False)
class Processed:
    """One input's tensors. Those that run along its text are apart from the rest, since only they are padded."""

    tokens: dict[str, Tensor]
    others: dict[str, Tensor] = field(default_factory=dict)
    extras: dict[str, Any] = field(default_factory=dict)
    # About how many tokens it adds to a batch.
    length: int = 0
    # Whether tokens were dropped from its end, and whether it is a conversation whose last turn is closed.
    is_cut: bool = False
    is_closed: bool = False
    # For a row of a padded table: where its tokens were.
    layout: GivenLayout | None = None

    @property
    def kind(self) -> Any:
        """Padding would change what a model makes of sound or pixels, so only equal shapes share a batch."""
        return (*self.tokens, *self.extras, *((name, v.shape[1:]) for name, v in self.others.items()))


def _column(cells: list[Any]) -> Any:
    """A tensor if they are numbers of one shape."""
    try:
        table = np.array([cell.tolist() if isinstance(cell, Tensor) else cell for cell in cells])
    except ValueError:
        return cells
    return torch.from_numpy(table) if table.dtype.kind in "bif" else cells


def collated(rows: list[Processed], pad_id: int) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """The rows' tensors, and their extras."""
    fillers = {"input_ids": pad_id, "labels": UNSCORED}
    fields = {
        name: pad_sequence(
            [row.tokens[name] for row in rows], batch_first=True, padding_value=fillers.get(name, 0)
        )
        for name in rows[0].tokens
    }
    fields |= {name: torch.cat([row.others[name] for row in rows]) for name in rows[0].others}
    return fields, {name: _column([row.extras[name] for row in rows]) for name in rows[0].extras}


def closes_last_turn(template_options: Mapping[str, bool]) -> bool:
    return not any(template_options.values())


class Processing:
    """A `Batcher`'s way with whatever is not token ids or a plain text. It keeps what the protocol must say of that."""

    def __init__(
        self, host: Host, given: Any, encoder: Callable[[], Encoder], max_length: int | None, bos: bool | None
    ) -> None:
        self._host, self._encoder, self._max_length, self._bos = host, encoder, max_length, bos
        self.processor = Processor(host, given)
        # A tokenizer of the user's overrules the holder's way with texts.
        self.holder = host if isinstance(host, HolderHost) and given is None else None
        self.notes: dict[str, None] = {}
        self.template: str | None = None
        self.starts_with_bos: set[bool] = set()
        self.limit: int | None = None
        # What a chat template takes the time to be.
        self.started = datetime.now()
        self._used: dict[int, Any] = {}
        self._listening = Listening(self.processor, self.notes.setdefault)

    @cached_property
    def recognizer(self) -> Recognizer:
        takes, processor = self.processor.takes, self.processor
        if takes is None and processor.is_given:
            parts = {"text": processor.bundle, "image": processor.for_images, "audio": processor.for_audio}
            takes = {kind for kind, part in parts.items() if part is not None}
            # Any function might be a tokenizer, so strings stay texts.
            takes |= {"other"}
        return Recognizer(
            None if takes is None else frozenset(takes),
            prompts_audio={"text", "audio"} <= (takes or set()) and not self._host.has_decoder,
            reads_pairs=self.holder is not None and self.holder.reads_pairs,
            reads_text_pair=self.holder is not None,
            arguments=parameter_names(self._host.module),
        )

    @property
    def has_run(self) -> bool:
        return bool(self._used)

    def protocol(self) -> dict[str, str]:
        used = ", ".join(map(self.processor.describe, self._used.values()))
        return {"processor": used} if used else {}

    def of_conversation(self, talk: Conversation) -> Media | None:
        """A model that also reads images keeps its template in its processor, and that wants each message in parts."""
        return in_parts(talk) if self._has_own_template else None

    @cached_property
    def _has_own_template(self) -> bool:
        takes = self.processor.takes or set()
        if self.processor.has_tokenizer or "text" not in takes or len(takes) == 1:
            return False
        try:
            return bool(getattr(self.processor.bundle, "chat_template", None))
        except FileError:
            # Text alone needs none of the packages that the processor lacks.
            return False

    def template_options(self, talk: Conversation) -> dict[str, bool]:
        return self._host.template_options(talk.messages) if isinstance(self._host, HolderHost) else {}

    def require_agreement(self, other: Host, media: Media, single: Processed, number: int) -> None:
        """Another model is to be given the same tensors, so its own processor should make them too."""
        theirs = Processing(other, None, self._encoder, self._max_length, self._bos)
        if self.processor.is_given or (theirs.processor.for_images or theirs.processor.for_audio) is None:
            return
        if fingerprint(theirs(media, number).others) != fingerprint(single.others):
            raise InputError(
                f"The two models' processors make different tensors of input {number}, and both models must get the "
                "same. Pass the processor to use as tokenizer=."
            )

    def __call__(self, media: Media, number: int) -> Processed:
        try:
            fields = self._fields(media, number)
        except (HeadwalkError, MemoryError, Warning):
            raise
        except Exception as error:
            # A processor may raise anything, and so may its template.
            raise InputError(f"The model's processor refuses input {number}: {error}") from error
        if not fields:
            return Processed({})
        if odd := [
            name for name, v in fields.items() if name.startswith("pixel") and not isinstance(v, Tensor)
        ]:
            raise InputError(
                f"The processor made a {type(fields[odd[0]]).__name__} of input {number}, not a tensor."
            )
        tensors = {
            name: v.to(self._dtype) if v.is_floating_point() else v
            for name, v in fields.items()
            if isinstance(v, Tensor) and name != "labels"
        }
        shape = tensors["input_ids"].shape if "input_ids" in tensors else None
        tokens = {name: v[0] for name, v in tensors.items() if v.shape == shape and not v.is_floating_point()}
        others = {name: v for name, v in tensors.items() if name not in tokens}
        tokens = self._framed(tokens) if tokens else {}
        length = len(tokens.get("input_ids", ()))
        is_cut = length > (self._max_length or length)
        tokens = self._shortened(tokens, number) if is_cut else tokens
        guess = TOKENS_PER_IMAGE * len(media.images) + _TOKENS_PER_CLIP * len(media.audio)
        return Processed(
            tokens,
            others,
            media.extras,
            max(guess, len(tokens.get("input_ids", ()))),
            is_cut=is_cut or fields.get("is_cut", False),
            is_closed=fields.get("is_closed", False),
        )

    @cached_property
    def _dtype(self) -> torch.dtype:
        return next((p.dtype for p in self._host.module.parameters() if p.is_floating_point()), torch.float32)

    def _part(self, kind: str, number: int) -> Any:
        name, takes = self._host.name, self.processor.takes
        what = f"Input {number} has {'an image' if kind == 'image' else 'sound'}"
        if takes is not None and kind not in takes:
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
        self._used[id(part)] = part
        return part

    def _fields(self, media: Media, number: int) -> Mapping[str, Any]:
        processor, images, audio = self.processor, [], []
        for source in media.images:
            self._part("image", number)
            white = media.extras.get("white_level")
            image = plain_image(source, number, white, processor.drops_alpha, self.notes.setdefault)
            images.append(image.convert("L") if processor.wants_grey else image)
        for clip in media.audio:
            self._part("audio", number)
            audio.append(self._listening.samples(clip, number))
        if not all(map(len, audio)):
            return {}
        if not images and not audio and isinstance(media.text, str):
            return self._holders_tokens(media.text, media.pair)
        in_prompt = bool(images and "text" in (processor.takes or {"text"}) and processor.image_marks)
        if len(images) + len(audio) > 1 and not in_prompt and not isinstance(media.text, Conversation):
            raise InputError(
                f"Input {number} has several images or clips, but the model reads one at a time."
            )
        if media.text or in_prompt:
            return self._with_text(media.text or "", images, audio, number)
        if images:
            return processor.image(images[0])
        self._listening.note_padding(fields := processor.audio(audio[0]))
        return fields

    def _holders_tokens(self, text: str, pair: str | None) -> Mapping[str, Any]:
        assert self.holder is not None
        if not self._encoder().encode(text + (pair or ""), 4):
            return {}
        fields, self.limit = self.holder.tokenize(text, pair), self.holder.text_limit
        is_cut = fields["input_ids"].shape[1] == self.limit
        if is_cut and self.limit != self._max_length:
            self.notes.setdefault(
                f"Some inputs reach the {type(self.holder.model).__name__}'s own limit of {self.limit} tokens, where "
                "it cuts them."
            )
        # Segments that are all the first are the model's default.
        return {**(fields if pair is not None else {"input_ids": fields["input_ids"]}), "is_cut": is_cut}

    def _with_text(
        self, text: str | Conversation, images: list, audio: list, number: int
    ) -> Mapping[str, Any]:
        bundle, marks = self.processor.bundle, self.processor.image_marks
        if bundle is None:
            raise InputError(
                f"Input {number} also has text, which needs the model's whole processor. Pass an AutoProcessor as "
                "tokenizer=."
            )
        self._used = {id(bundle): bundle, **self._used}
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
            options = self.template_options(text)
            text, is_closed = rendered(bundle, text, self.started, **options), closes_last_turn(options)
        if (bos := bundle.tokenizer.bos_token) and str(text).startswith(bos):
            given["add_special_tokens"] = False
        return {**bundle(text=[text], return_tensors="pt", **given), "is_closed": is_closed}

    @cached_property
    def _marks(self) -> Tensor:
        """The ids that the model replaces by features."""
        ids = placeholder_ids(self.processor.whole, ("image", "audio"))
        return torch.tensor(ids, dtype=torch.long, device="cpu")

    def _places_images(self, images: list) -> bool:
        """Whether the processor adds the images' tokens by itself, as BLIP-2's does."""
        try:
            ids = self.processor.bundle(text=["a"], images=images, return_tensors="pt")["input_ids"]
        except ValueError:
            return False
        return bool(torch.isin(ids, self._marks).any())

    def _framed(self, tokens: dict[str, Tensor]) -> dict[str, Tensor]:
        """Without padding, and under the user's `bos`."""
        real = tokens.get("attention_mask", torch.ones_like(tokens["input_ids"])) != 0
        tokens = {name: v[real] for name, v in {**tokens, "attention_mask": real.long()}.items()}
        ids, encoder = tokens["input_ids"], self._encoder()
        has_bos = ids[:1].tolist() == [encoder.bos_id]
        if self._bos and not has_bos:
            first = {"input_ids": encoder.bos_id, "attention_mask": 1}
            tokens = {name: torch.cat([v.new_tensor([first.get(name, 0)]), v]) for name, v in tokens.items()}
        elif self._bos is False and has_bos:
            tokens = {name: v[1:] for name, v in tokens.items()}
        self.starts_with_bos.add(has_bos if self._bos is None else self._bos)
        return tokens

    def _shortened(self, tokens: dict[str, Tensor], number: int) -> dict[str, Tensor]:
        """To `max_length`, with any special tokens that close the text."""
        ids, limit, closing = tokens["input_ids"], self._max_length or 0, self._encoder().tail
        tail = min(limit - 1, len(closing)) if ids[len(ids) - len(closing) :].tolist() == closing else 0
        kept = [*range(limit - tail), *range(len(ids) - tail, len(ids))]
        if len(marked := torch.isin(ids, self._marks).nonzero()) and marked[-1] >= limit - tail:
            raise InputError(
                f"max_length={limit} would cut into the image or sound of input {number}, which ends at token "
                f"{int(marked[-1]) + 1}. Raise it."
            )
        return {name: v[kept] for name, v in tokens.items()}
