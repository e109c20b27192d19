"""Sound as the model's processor must get it: one channel, at its own rate, and short enough to be heard whole.

A processor accepts almost any array, and silently cuts or misreads one that is wrong. So nothing is converted here.
A clip that does not fit is refused, with what to do about it.
"""

from collections.abc import Callable, Mapping
from functools import cached_property
from numbers import Real
from typing import Any

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from headwalk.errors import InputError
from headwalk.hosts.processors import Processor
from headwalk.hosts.transformers.spectrograms import PADDED_MODELS
from headwalk.tap.introspection import is_a

_SAMPLES = ("array", "raw")
# Longer than the frames of a spectrogram, whose last incomplete one is dropped.
_TAIL_SECONDS = 0.05


def is_clip(value: Any) -> bool:
    """Samples with their rate, as `datasets`, pipelines and soundfile have them."""
    if isinstance(value, Mapping):
        return "sampling_rate" in value and any(name in value for name in _SAMPLES)
    if isinstance(value, tuple) and len(value) == 2 and isinstance(value[0], np.ndarray | Tensor):
        return value[0].ndim in (1, 2) and isinstance(value[1], Real)
    return is_a(value, "torchcodec", "AudioDecoder")


def _samples_and_rate(clip: Any) -> tuple[Any, Any]:
    if isinstance(clip, Mapping):
        return next(clip[name] for name in _SAMPLES if name in clip), clip["sampling_rate"]
    if isinstance(clip, tuple):
        return clip
    decoded = clip.get_all_samples()
    return decoded.data, decoded.sample_rate


class ClipReader:
    """Checks one run's clips against what its processor does."""

    def __init__(self, processor: Processor, note: Callable[[str], None]) -> None:
        self._processor = processor
        self._note = note
        self._longest_heard = 0

    def samples(self, clip: Any, number: int) -> Float[np.ndarray, "sample"]:
        wanted = self._processor.for_audio.sampling_rate
        if not is_clip(clip):
            raise InputError(
                f"Input {number} is not sound with a sampling rate. Decode it if it is a file, and pass "
                f"{{'array': samples, 'sampling_rate': rate}}. The model needs {wanted} Hz."
            )
        given, rate = _samples_and_rate(clip)
        if rate != wanted:
            raise InputError(
                f"Input {number} is sampled at {rate} Hz, but the model needs {wanted} Hz. Resample it, as with "
                f"scipy.signal.resample_poly, or data.cast_column('audio', datasets.Audio(sampling_rate={wanted}))."
            )
        samples = np.atleast_1d(np.squeeze(given.cpu().numpy() if isinstance(given, Tensor) else given))
        if samples.ndim > 1:
            raise InputError(
                f"Input {number} has shape {list(samples.shape)}, but must be one channel. Average its channels, or "
                "choose one."
            )
        if samples.dtype.kind != "f":
            raise InputError(
                f"Input {number} has {samples.dtype} samples. Scale them to floats from -1 to 1; for int16, divide "
                "by 32768."
            )
        if not np.isfinite(samples).all():
            raise InputError(f"Input {number} has samples that are NaN or infinite.")
        samples = samples.astype(np.float32)
        if 0 < len(samples) < _TAIL_SECONDS * wanted:
            raise InputError(
                f"Input {number} has {len(samples)} samples, less than {_TAIL_SECONDS} s of sound."
            )
        if len(samples) > self._longest_heard:
            self._require_heard(samples, number)
            self._longest_heard = len(samples)
        return samples

    def _require_heard(self, samples: Float[np.ndarray, "sample"], number: int) -> None:
        """A processor that states no limit has cut the clip if another ending makes no difference."""
        extractor = self._processor.for_audio
        rate = extractor.sampling_rate
        limit = getattr(extractor, "n_samples", None) or getattr(extractor, "nb_max_samples", None)
        if limit is None:
            other = samples.copy()
            tail = int(_TAIL_SECONDS * rate)
            other[-tail:] += np.random.default_rng(0).uniform(-0.5, 0.5, tail)
            own, changed = self._processor.audio(samples), self._processor.audio(other)
            if not all(torch.equal(v, changed[name]) for name, v in own.items() if isinstance(v, Tensor)):
                return
        elif len(samples) <= limit:
            return
        heard = "its end" if limit is None else f"all after {limit / rate:g} s"
        raise InputError(
            f"Input {number} is {len(samples) / rate:g} s long, and the model's processor would drop {heard}. Split it "
            "into shorter clips."
        )

    @cached_property
    def _pads(self) -> bool:
        rate = self._processor.for_audio.sampling_rate
        short, long = (self._processor.audio(np.ones(n, dtype=np.float32)) for n in (rate // 10, rate // 5))
        return all(np.shape(value) == np.shape(long[name]) for name, value in short.items())

    def note_padding(self, fields: Mapping[str, Any]) -> None:
        kind = getattr(getattr(self._processor.whole, "config", None), "model_type", None)
        if kind not in PADDED_MODELS and not any("mask" in name for name in fields) and self._pads:
            self._note(
                "The processor pads every clip to one length and the model attends to that padding, so it counts "
                "as tokens."
            )
