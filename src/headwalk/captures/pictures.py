"""The images that a captured call was given, and which of its tokens hold them."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from jaxtyping import Shaped
from torch import Tensor, nn

from headwalk.errors import NotApplicableError
from headwalk.hosts.image_layout import pictures_among_text
from headwalk.record import Tokens
from headwalk.record.inputs import Patches, Picture


class PlacedPicture(NamedTuple):
    row: int
    # The layers whose tokens hold it. Another tower's do not.
    layers: tuple[int, ...]
    pixels: Shaped[Tensor, "channel height width"]
    patches: Patches
    # Among the row's real tokens: those that the model adds, and then the patches.
    positions: tuple[int, ...]


def placed_pictures(
    module: nn.Module, given: Mapping[str, Any], tokens: Tokens, layers: tuple[int, ...]
) -> tuple[PlacedPicture, ...]:
    """Copies of the images in `given["pixel_values"]`. There are none where their tokens cannot be told."""
    pixels = given.get("pixel_values")
    if tokens.past or tokens.why_no_image or not isinstance(pixels, Tensor):
        return ()
    if (grid := tokens.patches) is not None:
        if pixels.ndim != 4 or len(pixels) != tokens.size:
            return ()
        places = tokens.real.nonzero()
        pictures = [Picture(image, grid) for image in pixels]
    else:
        places = tokens.in_image.nonzero()
        try:
            pictures = pictures_among_text(module, given, len(places))
        except NotApplicableError:
            return ()
    sizes = [picture.patches.tokens for picture in pictures]
    if sum(sizes) != len(places):
        return ()
    return tuple(
        PlacedPicture(
            int(own[0, 0]),
            layers,
            picture.pixels.detach().clone(),
            picture.patches,
            tuple(tokens.positions[own[:, 0], own[:, 1]].tolist()),
        )
        for picture, own in zip(pictures, places.split(sizes), strict=True)
        if picture.fits
    )


def with_patch_names(labels: list[str], pictures: tuple[PlacedPicture, ...]) -> list[str]:
    names = {
        position: picture.patches.name(place)
        for picture in pictures
        for place, position in enumerate(picture.positions)
    }
    return [names.get(position, label) for position, label in enumerate(labels)]
