"""Reads where a model puts the images that it is given, so that a token can be traced back to its pixels.

In a vision model, the tokens are a few learned ones and then a grid of patches, which the first convolution cuts. In a
model of text and images, each patch takes the place of a placeholder token among the text.
"""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from jaxtyping import Float
from torch import Tensor, nn

from headwalk.errors import NotApplicableError
from headwalk.hosts.generating import token_ids
from headwalk.record.inputs import Images, Patches, Picture
from headwalk.tap.introspection import named_parts, parameter_names

# The learned tokens that go before the patches, in that order, by the names of their parameters.
_ADDED = {
    "cls": ("cls_token", "class_embedding", "class_token"),
    "distillation": ("distillation_token", "dist_token"),
    "register": ("register_tokens", "reg_token"),
}


def images_in(model: nn.Module, stack: nn.Module, named: dict[str, Any]) -> Images | None:
    """For one call of `stack`. `named` holds its arguments, over those of the model round it."""
    pixels = named.get("pixel_values")
    # BEiT has a vocabulary too, of the visual tokens that it predicts.
    if hasattr(getattr(stack, "config", None), "vocab_size") and "input_ids" in parameter_names(stack):
        return _among_text(model, stack, pixels is not None)
    first = next((value for value in named.values() if isinstance(value, Tensor)), None)
    if pixels is None and first is not None and first.ndim == 4 and first.is_floating_point():
        pixels = first
    if not isinstance(pixels, Tensor):
        return None
    return replace(_of_pixels(model, stack, pixels), is_vision_model=True)


def placeholder_ids(
    model: nn.Module | None, kinds: tuple[str, ...] = ("image", "video", "audio")
) -> tuple[int, ...]:
    config = getattr(model, "config", None)
    return tuple(i for kind in kinds for i in token_ids(getattr(config, f"{kind}_token_id", None)))


def _among_text(model: nn.Module, stack: nn.Module, has_pixels: bool) -> Images | None:
    ids, placeholders = placeholder_ids(model, ("image",)), placeholder_ids(model)
    if ids and "cross_attention_states" in parameter_names(stack):
        return Images(unknown="this model reads its images through cross-attention, so no token holds one")
    if ids:
        return Images(ids, placeholders)
    unknown = "these layers read text, and the model's config names no image_token_id"
    return Images((), placeholders, unknown=unknown) if has_pixels or placeholders else None


def _lineage(model: nn.Module, part: nn.Module) -> list[nn.Module]:
    """`part`, and then each module round it."""
    path = named_parts(model).get(part, "").split(".")
    return [model.get_submodule(".".join(path[:depth])) for depth in range(len(path), 0, -1)] + [model]


def _added_tokens(owners: list[nn.Module], width: int) -> tuple[str, ...]:
    added: list[str] = []
    for kind, names in _ADDED.items():
        found = (owner._parameters.get(name) for owner in owners for name in names)
        count = next((token.numel() // width for token in found if token is not None), 0)
        added += [kind] if count == 1 and kind != "register" else [f"{kind} {n}" for n in range(count)]
    # timm counts them itself.
    count = next((vars(h)["num_prefix_tokens"] for h in owners if "num_prefix_tokens" in vars(h)), len(added))
    return tuple(added) if count == len(added) else tuple(f"prefix {n}" for n in range(count))


def _of_pixels(model: nn.Module, stack: nn.Module, pixels: Tensor) -> Images:
    """The grid is that of the convolution nearest to the stack that takes these pixels."""
    if pixels.ndim != 4:
        return Images(
            unknown=f"the pixels have shape {list(pixels.shape)}, not [image, channel, height, width], so the "
            "processor has cut them into tiles, frames or patches in a way of its own"
        )
    parts = (part for outer in _lineage(model, stack) for part in outer.modules())
    cut = next((p for p in parts if isinstance(p, nn.Conv2d) and p.in_channels == pixels.shape[1]), None)
    if cut is None or cut.padding == "same":
        return Images(unknown="no convolution was found that cuts the pixels into patches")
    owners = _lineage(model, cut)
    if any(hasattr(owner, "random_masking") for owner in owners):
        return Images(unknown="the model shuffles its patches and drops some, as a masked autoencoder does")
    paddings = (0, 0) if isinstance(cut.padding, str) else cut.padding
    sides = list(zip(pixels.shape[2:], cut.kernel_size, cut.stride, paddings, strict=True))
    rows, columns = ((size + 2 * padding - kernel) // step + 1 for size, kernel, step, padding in sides)
    top, left = ((kernel - step) / 2 - padding for _, kernel, step, padding in sides)
    added = _added_tokens(owners, cut.out_channels)
    return Images(patches=Patches(added, rows, columns, (cut.stride[0], cut.stride[1]), (top, left)))


def pictures_among_text(model: nn.Module, batch: Mapping[str, Any], tokens: int) -> list[Picture]:
    """A batch's images, in the order of their placeholders, of which it has `tokens`."""
    pixels = batch["pixel_values"]
    if pixels.ndim == 2 and "image_grid_thw" in batch:
        readings = _from_flat_patches(model, pixels, batch["image_grid_thw"].tolist())
    else:
        images = _of_pixels(model, model, pixels)
        if (grid := images.patches) is None:
            raise NotApplicableError(images.unknown)
        pools = (part.kernel_size for part in model.modules() if isinstance(part, nn.AvgPool2d))
        # The tower's tokens go to the language model with or without the added ones, or are pooled first.
        grids = [grid, *(grid.merged(side) for side in (1, *pools) if isinstance(side, int))]
        readings = [[Picture(image, own) for image in pixels] for own in grids]
    for pictures in readings:
        if sum(picture.patches.tokens for picture in pictures) == tokens:
            return pictures
    raise NotApplicableError(
        f"the {tokens} image tokens are not the images' patches in order, so the model resamples or regroups them"
    )


def _from_flat_patches(
    model: nn.Module, pixels: Float[Tensor, "patch entry"], sizes: list[list[int]]
) -> list[list[Picture]]:
    """As in Qwen's models: each row is a patch, and the patches that merge into one token are consecutive."""
    cut = next((part for part in model.modules() if isinstance(part, nn.Conv3d)), None)
    side = getattr(getattr(model.config, "vision_config", None), "spatial_merge_size", None)
    if cut is None or side is None or cut.weight.shape[1:].numel() != pixels.shape[1]:
        return []
    channels, _, high, wide = cut.weight.shape[1:]
    pictures = []
    for own, (_, rows, columns) in zip(pixels.split([math.prod(size) for size in sizes]), sizes, strict=True):
        patches = own[: rows * columns].view(
            rows // side, columns // side, side, side, channels, -1, high, wide
        )
        image = (
            patches[..., 0, :, :].permute(4, 0, 2, 5, 1, 3, 6).reshape(channels, rows * high, columns * wide)
        )
        pictures.append(Picture(image, Patches((), rows, columns, (high, wide)).merged(side)))
    return [pictures]
