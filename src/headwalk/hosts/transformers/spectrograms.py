"""Whisper and AST pad every clip to one length, and attend to that padding. It stays among the keys, but is no row."""

from typing import Any

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor, nn
from torch.nn.functional import pad

PADDED_MODELS = ("whisper", "audio-spectrogram-transformer")


def _frames_of_sound(features: Float[Tensor, "batch frame bin"]) -> Int[Tensor, "batch"]:
    """Padding has one value, in every bin of every frame. Where there is only that, the silence is the input."""
    is_flat = (features == features[:, -1:, -1:]).all(-1).cpu()
    padding = is_flat.flip(1).cumprod(1).sum(1)
    return features.shape[1] - padding.masked_fill(is_flat.all(1), 0)


def _whisper_padding(features: Float[Tensor, "batch bin frame"], mask: Any) -> Bool[Tensor, "batch slot"]:
    batch, _, width = features.shape
    if isinstance(mask, Tensor) and mask.shape == (batch, width):
        frames = mask.cpu().count_nonzero(1)
    else:
        frames = _frames_of_sound(features.mT)
        # The windows of the next two frames still reach back into the clip.
        frames = torch.where(frames < width, frames - 2, frames)
    # Two frames make a token.
    return torch.arange(0, width, 2, device="cpu") >= frames.clamp(min=1)[:, None]


def _ast_padding(features: Float[Tensor, "batch frame bin"], config: Any) -> Bool[Tensor, "batch slot"]:
    _, width, bins = features.shape
    starts = torch.arange(0, width - config.patch_size + 1, config.time_stride, device="cpu")
    bands = (bins - config.patch_size) // config.frequency_stride + 1
    # Two added tokens come first, and then each band's patches.
    return pad((starts >= _frames_of_sound(features)[:, None]).repeat(1, bands), (2, 0))


def after_the_clip(stack: nn.Module, features: Tensor | None, mask: Any) -> Bool[Tensor, "batch slot"] | None:
    """The tokens that hold none of their clip, if there are any. `mask` is the processor's, over frames."""
    if features is None or features.ndim != 3:
        return None
    if type(stack).__name__ == "WhisperEncoder":
        padding = _whisper_padding(features, mask)
    elif type(stack).__name__ == "ASTModel":
        padding = _ast_padding(features, stack.config)
    else:
        return None
    return padding if padding.any() else None
