"""An input's images, for the page."""

import base64
import io
from typing import Any

from PIL import Image

from headwalk.captures.pictures import PlacedPicture

_LONGEST_SIDE = 768


def picture_data(placed: PlacedPicture) -> dict[str, Any]:
    # Grey needs no knowledge of how the processor scaled each channel, and leaves colour to the values.
    grey, patches = placed.pixels.cpu().float().mean(0).nan_to_num(), placed.patches
    grey = (grey - grey.min()) / (grey.max() - grey.min()).clamp(min=1e-12)
    image, file = Image.fromarray((255 * grey).round().byte().numpy()), io.BytesIO()
    image.thumbnail((_LONGEST_SIDE, _LONGEST_SIDE))
    image.save(file, "PNG")
    return {
        "source": "data:image/png;base64," + base64.b64encode(file.getvalue()).decode(),
        "size": list(grey.shape),
        "rows": patches.rows,
        "columns": patches.columns,
        "step": patches.step,
        "origin": patches.origin,
        "added": placed.positions[: len(patches.added)],
        "cells": placed.positions[len(patches.added) :],
    }
