"""Finds what turns images and sound into a model's tensors, and calls it.

That may be a transformers image processor or feature extractor, a bundle of those with a tokenizer, or a plain
transform such as timm's. The user passes any of them as `tokenizer=`. Otherwise the model's own is used.
"""

import re
from collections.abc import Iterator
from functools import cached_property
from itertools import chain
from typing import Any

import numpy as np
from jaxtyping import Float
from torch import Tensor, nn

from headwalk.hosts.base import Host
from headwalk.hosts.transformers.host import is_pretrained_model
from headwalk.hosts.transformers.loading import saved_processor
from headwalk.hosts.transformers.wrappers import is_pipeline, is_sentence_model
from headwalk.record.fingerprints import digest
from headwalk.tap.introspection import is_a, parameter_names

# By the names of a transformers model's arguments.
_ARGUMENTS = {"text": "^input_ids$", "image": "^pixel_values|_patches$", "audio": "input_(features|values)$"}


def _is_bundle(value: Any) -> bool:
    return is_a(value, "transformers", "ProcessorMixin")


def _for_images(value: Any) -> bool:
    return is_a(value, "transformers", "ImageProcessingMixin")


def _for_audio(value: Any) -> bool:
    return not _is_bundle(value) and hasattr(value, "sampling_rate")


def _is_transform(value: Any) -> bool:
    """A function from an image to a tensor, such as torchvision's."""
    is_other = _is_bundle(value) or _for_images(value) or _for_audio(value) or hasattr(value, "decode")
    return callable(value) and not is_other


def tokenizer_in(given: Any) -> Any:
    """The tokenizer among what was passed as `tokenizer=`, if there is one."""
    if _is_bundle(given):
        return getattr(given, "tokenizer", None)
    return None if _for_images(given) or _for_audio(given) else given


def _outermost(module: nn.Module) -> Iterator[nn.Module]:
    if is_pretrained_model(module) or hasattr(module, "pretrained_cfg"):
        yield module
    else:
        for child in module.children():
            yield from _outermost(child)


def _kinds(whole: nn.Module) -> set[str]:
    if not is_pretrained_model(whole):
        return {"image"}
    names = parameter_names(whole)
    return {kind for kind, pattern in _ARGUMENTS.items() if any(re.search(pattern, name) for name in names)}


def _timm_transform(model: Any) -> Any:
    from timm.data import create_transform, resolve_model_data_config

    config = resolve_model_data_config(model)
    # timm's config describes the checkpoint, even for a model that was made at another size.
    if (size := getattr(getattr(model, "patch_embed", None), "img_size", None)) is not None:
        config["input_size"] = (config["input_size"][0], *size)
    if getattr(model, "in_chans", None) == 1:
        config |= {name: (float(np.mean(config[name])),) for name in ("mean", "std")}
    return create_transform(**config)


class Processor:
    """The user's processor if they passed one, and otherwise the model's own. Nothing is loaded until it is needed."""

    def __init__(self, host: Host, given: Any) -> None:
        self._host = host
        self.is_given = _is_transform(given) or tokenizer_in(given) is not given
        self._given = given
        self.has_tokenizer = given is not None and not self.is_given
        # A pipeline drops an image's alpha channel before its processor sees it.
        self.drops_alpha = is_pipeline(host.model)

    @cached_property
    def _wholes(self) -> list[Any]:
        return list(_outermost(getattr(self._host.module, "original_model", self._host.module)))

    @cached_property
    def whole(self) -> Any:
        """The part that reads the images or the sound, if transformers or timm made it."""
        return next((whole for whole in self._wholes if _kinds(whole) - {"text"}), None)

    @cached_property
    def takes(self) -> set[str]:
        """Which of text, image and audio the model reads. Empty where nothing says."""
        kinds = set().union(*map(_kinds, self._wholes))
        # The user's module round a vision tower may read text by itself.
        has_text = self.has_tokenizer or "input_ids" in parameter_names(self._host.module)
        is_wrapped = self._wholes != [self._host.module]
        if kinds and has_text and is_wrapped:
            kinds.add("text")
        return kinds

    @property
    def unused_settings(self) -> list[str]:
        """Those that a pipeline would apply to images or sound, round its processor."""
        settings = self._host.model._preprocess_params if is_pipeline(self._host.model) else {}
        return [name for name, value in settings.items() if value is not None and name != "timeout"]

    @property
    def wants_grey(self) -> bool:
        config = getattr(self.whole, "config", None)
        return 1 in (getattr(config, "num_channels", None), getattr(self.whole, "in_chans", None))

    @cached_property
    def _found(self) -> list[Any]:
        model, whole = self._host.model, self.whole
        if self.is_given:
            return [self._given]
        if is_pipeline(model) or is_sentence_model(model):
            own = (
                getattr(model, name, None) for name in ("processor", "image_processor", "feature_extractor")
            )
            if parts := [part for part in own if part is not None]:
                return parts
        if whole is not None and not is_pretrained_model(whole):
            return [_timm_transform(whole)]
        return [saved_processor(whole)]

    @cached_property
    def _parts(self) -> list[Any]:
        return self._found if self.bundle is None else [*self._found, *vars(self.bundle).values()]

    @cached_property
    def bundle(self) -> Any:
        """A transformers processor, which takes text together with images or sound."""
        return next(filter(_is_bundle, self._found), None)

    @cached_property
    def for_images(self) -> Any:
        return next(chain(filter(_for_images, self._parts), filter(_is_transform, self._found)), None)

    @cached_property
    def for_audio(self) -> Any:
        return next(filter(_for_audio, self._parts), None)

    @cached_property
    def image_marks(self) -> list[str]:
        """What stands for an image in a prompt. None does where text and image go to separate towers."""
        marks = (getattr(self.bundle, name, None) for name in ("boi_token", "image_token"))
        return [str(mark) for mark in marks if mark]

    def image(self, image: Any) -> dict[str, Any]:
        if _for_images(self.for_images):
            return dict(self.for_images(images=image, return_tensors="pt"))
        pixels = self.for_images(image)
        return {"pixel_values": pixels[None] if isinstance(pixels, Tensor) else pixels}

    def audio(self, samples: Float[np.ndarray, "sample"]) -> dict[str, Any]:
        extractor = self.for_audio
        return dict(extractor(samples, sampling_rate=extractor.sampling_rate, return_tensors="pt"))

    def describe(self, part: Any) -> str:
        """Its class, and a digest of its settings."""
        if _is_transform(part):
            settings = re.sub(r" at 0x\w+", "", repr(part))
            name = "timm's transform" if not self.is_given else getattr(part, "__name__", type(part).__name__)
        else:
            settings = part.to_json_string()
            name = type(part).__name__
        return f"{name} {digest(settings)[:8]}"
