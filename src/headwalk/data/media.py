"""Finds the inputs that hold images or sound, or two texts, in the forms in which people have them.

The same value can mean different things to different models: a string is a text to one and an image's path to
another. So a `MediaFinder` asks what the model reads. It decodes nothing.
"""

from collections.abc import Mapping
from numbers import Number
from os import PathLike
from typing import Any

import numpy as np
from PIL import Image
from torch import Tensor

from headwalk.data.audio import is_clip
from headwalk.data.conversations import (
    CONVERSATION_FIELDS,
    TEXT_FIELDS,
    Conversation,
    conversation,
    conversation_in,
    is_conversation,
)
from headwalk.data.images import has_image_suffix, is_grey_pixels, is_image
from headwalk.data.inputs import Input, rows_in
from headwalk.errors import InputError
from headwalk.hosts import Host
from headwalk.hosts.processors import Processor
from headwalk.hosts.transformers.wrappers import TokenizingHost
from headwalk.tap.introspection import parameter_names

_FIELDS = {"image": ("image", "images", "img"), "audio": ("audio", "audios")}
# Where a message's part may hold its image or its sound.
_SOURCES = ("image", "audio", "image_url", "url", "path")
_PARTS = {"image": "image", "image_url": "image", "audio": "audio"}


def _is_scalar(value: Any) -> bool:
    return isinstance(value, Number | str) or (isinstance(value, Tensor | np.ndarray) and not value.ndim)


def _is_floats(value: Any) -> bool:
    if isinstance(value, list):
        return bool(value) and isinstance(value[0], float)
    if isinstance(value, Tensor):
        return value.ndim == 1 and value.is_floating_point()
    return isinstance(value, np.ndarray) and value.ndim == 1 and value.dtype.kind == "f"


def _is_pair(value: Any) -> bool:
    return isinstance(value, list | tuple) and len(value) == 2 and all(isinstance(v, str) for v in value)


def _is_source(kind: str, value: Any) -> bool:
    """Whether a cell holds an image or a clip, rather than a batch that is ready for the model."""
    if isinstance(value, str | PathLike) or (isinstance(value, Mapping) and "bytes" in value):
        return True
    if kind == "image":
        return is_image(value) or is_grey_pixels(value)
    return is_clip(value) or _is_floats(value)


def _cells(kind: str, value: Any) -> list[Any]:
    if _is_source(kind, value):
        return [value]
    is_several = isinstance(value, list | tuple) or getattr(value, "ndim", 0) == 4
    return list(value) if is_several and all(_is_source(kind, cell) for cell in value) else []


def in_parts(talk: Conversation, given: dict[str, list[Any]], extras: dict[str, Any]) -> Input:
    """A conversation as a processor's template wants it, with each content a list of parts.

    A part with no source of its own takes the next of the row's `given` ones, and any left over open the first user's
    turn.
    """
    spare = {kind: list(cells) for kind, cells in given.items()}
    found: dict[str, list[Any]] = {kind: [] for kind in _FIELDS}
    messages = []
    for message in talk.messages:
        if (content := message.get("content")) is None:
            messages.append(message)
            continue
        parts = []
        for part in [content] if isinstance(content, str) else content:
            part = {"type": "text", "text": part} if isinstance(part, str) else part
            if (kind := _PARTS.get(str(part.get("type")))) is None:
                if part.get("type") != "text":
                    raise InputError(
                        f"A message has a part of type {part.get('type')!r}, not text, image or audio."
                    )
                parts.append({"type": "text", "text": part["text"]})
                continue
            source = next((part[name] for name in _SOURCES if part.get(name) is not None), None)
            if source is None and not spare.get(kind):
                raise InputError(
                    f"A message has an {kind} part, but neither it nor its row holds the {kind}."
                )
            source = spare[kind].pop(0) if source is None else source
            found[kind].append(source.get("url", source) if isinstance(source, Mapping) else source)
            parts.append({"type": kind})
        messages.append({**message, "content": parts})
    first = next((message for message in messages if message["role"] == "user"), messages[0])
    for kind, cells in spare.items():
        if cells and found[kind]:
            raise InputError(
                f"A row has {len(cells)} more in its {kind} column than its messages have parts for."
            )
        first["content"] = [{"type": kind}] * len(cells) + (first["content"] or [])
        found[kind] += cells
    return Input(Conversation(messages, talk.tools), extras, tuple(found["image"]), tuple(found["audio"]))


def _has_media(talk: Conversation) -> bool:
    contents = (message.get("content") for message in talk.messages)
    parts = (part for content in contents if isinstance(content, list | tuple) for part in content)
    return any(isinstance(part, Mapping) and part.get("type") in _PARTS for part in parts)


def _require_nothing_in(row: Mapping, names: tuple[str, ...], kind: str) -> None:
    """Or the row would pass for a text alone."""
    for name in names:
        value = row.get(name)
        if not isinstance(value, Tensor | np.ndarray) and value:
            wanted = (
                "a PIL image or a path" if kind == "image" else "{'array': samples, 'sampling_rate': rate}"
            )
            raise InputError(
                f"An input's {name!r} is a {type(value).__name__}, which cannot be read as {kind}. Pass {wanted}."
            )


class MediaFinder:
    """A row's columns count only if the model reads their kind, so a text model still gets the captions."""

    def __init__(self, host: Host, processor: Processor, pipeline: TokenizingHost | None) -> None:
        self._pipeline = pipeline
        # A tensor under the name of one of the model's own arguments is ready for it.
        self._arguments = parameter_names(host.module)
        self.takes = processor.takes
        if not self.takes and processor.is_given:
            parts = {"text": processor.bundle, "image": processor.for_images, "audio": processor.for_audio}
            # Any function might be a tokenizer, so with "other" strings stay texts.
            self.takes = {"other", *(kind for kind, part in parts.items() if part is not None)}
        # Whether a row's text goes with its sound, as a prompt, or is only its transcript.
        self._prompts_audio = "audio" in self.takes and not host.has_decoder

    def __call__(self, item: Any) -> list[Input] | None:
        """The inputs that an item holds, or None if it is of another kind."""
        takes = self.takes
        if isinstance(item, Image.Image) or has_image_suffix(item) or (is_image(item) and "image" in takes):
            return [Input(images=(item,))]
        if takes == {"image"} and is_grey_pixels(item):
            return [Input(images=(item,))]
        is_file = isinstance(item, str | PathLike)
        if is_clip(item) or ("audio" in takes and _is_floats(item)) or (is_file and takes == {"audio"}):
            return [Input(audio=(item,))]
        if isinstance(item, str):
            return [Input(images=(item,))] if takes == {"image"} else None
        if isinstance(item, Conversation) or is_conversation(item):
            talk = item if isinstance(item, Conversation) else conversation(item)
            return [in_parts(talk, {}, {})] if _has_media(talk) else None
        if isinstance(item, Mapping):
            return self._in_row(item)
        if self._pipeline and self._pipeline.reads_pairs and _is_pair(item):
            return [Input(item[0], pair=item[1])]
        if (
            isinstance(item, tuple)
            and len(item) == 2
            and isinstance(item[0], Image.Image)
            and _is_scalar(item[1])
        ):
            # As torchvision's data sets have them.
            return self._in_row({"image": item[0], "text" if isinstance(item[1], str) else "label": item[1]})
        return None

    def _columns(self, row: Mapping) -> dict[str, str]:
        columns = {}
        for kind, names in _FIELDS.items():
            # With no known name, a column is told by what it holds.
            told = [
                name
                for name, value in row.items()
                if (isinstance(value, Image.Image) if kind == "image" else is_clip(value))
            ]
            named = [name for name in names if name in row and _cells(kind, row[name])]
            if kind not in self.takes:
                has_text = any(name in row for name in (*TEXT_FIELDS, *CONVERSATION_FIELDS))
                named = []
                if has_text and (not self.takes or "text" in self.takes):
                    told = []
            elif not named and not told:
                _require_nothing_in(row, names, kind)
            if not named and len(told) > 1:
                raise InputError(f"An input has several {kind} columns, {told}. Pass the one to use.")
            if named or told:
                columns[kind] = (named or told)[0]
        return columns

    def _in_row(self, row: Mapping) -> list[Input] | None:
        if self._pipeline and _is_pair([row.get("text"), row.get("text_pair")]):
            return [Input(row["text"], pair=row["text_pair"])]
        is_ready = any(name in row for name in ("input_ids", "input_features", "input_values"))
        if is_ready or any(
            isinstance(row.get(name), Tensor | np.ndarray) for name in ("pixel_values", *self._arguments)
        ):
            return None
        if not (columns := self._columns(row)):
            return None
        reads_text = "text" in self.takes and ("audio" not in columns or self._prompts_audio)
        known = (*CONVERSATION_FIELDS, *TEXT_FIELDS, "question", "caption") if reads_text else ()
        name = next((name for name in known if row.get(name) is not None), None)
        text = None if name is None else conversation_in(row, name) or row[name]
        cells = {kind: _cells(kind, row[column]) for kind, column in columns.items()}
        if isinstance(text, str | Conversation) or all(_is_source(k, row[c]) for k, c in columns.items()):
            if not isinstance(text, str | Conversation | None):
                raise InputError(f"An input's {name!r} is a {type(text).__name__}, but must be one string.")
            extras = {n: v for n, v in row.items() if _is_scalar(v) and n not in (name, *columns.values())}
            if isinstance(text, Conversation):
                return [in_parts(text, cells, extras)]
            return [Input(text, extras, tuple(cells.get("image", ())), tuple(cells.get("audio", ())))]
        # Whole columns, as a slice of a data set has them.
        size = len(next(iter(cells.values())))
        if any(len(own) != size for own in cells.values()):
            raise InputError(f"An input's columns {list(columns.values())} differ in length.")
        if name is not None and len(row[name]) != size:
            raise InputError(
                f"An input has {len(row[name])} texts, but {size} in {next(iter(columns.values()))!r}."
            )
        return [media for one in rows_in(row, size) for media in self._in_row(one) or ()]
