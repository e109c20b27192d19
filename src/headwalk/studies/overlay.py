"""Finds one input's image and its tokens, to draw a value for each on it.

Only a call shows which tokens are the image's, so the model runs as far as its first attention layer.
"""

from collections.abc import Callable, Mapping
from typing import Any, SupportsIndex

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from headwalk._typing import checked
from headwalk.data.batches import Batch
from headwalk.data.running import inference, open_host
from headwalk.errors import InputError, NotApplicableError, UnsupportedModelError
from headwalk.hosts import Host
from headwalk.hosts.image_layout import pictures_among_text
from headwalk.record import Tokens
from headwalk.record.inputs import Picture
from headwalk.run.loop import RunOptions
from headwalk.select import Selection
from headwalk.studies.experiment import Experiment


def _tokens_of(experiment: Experiment, number: int) -> tuple[Batch, Tokens, int]:
    """The input's batch, that batch's tokens as the first layer gets them, and the input's row."""
    host = experiment.host
    batcher = experiment.batcher
    for batch in batcher.batches():
        if batch.numbers is None:
            raise InputError(
                "overlay cannot find the pixels in these inputs. Pass dicts that hold pixel_values."
            )
        numbers = batch.numbers.tolist()
        if number in numbers:
            break
    else:
        raise InputError(
            f"There is no input {number}: they are numbered from 0, and there are {batcher.run_inputs.size}."
        )
    seen: list[Tokens] = []
    # A model of several towers, such as CLIP, has its image in one of them.
    firsts = {sublayer.stack: sublayer for sublayer in reversed(host.sublayers)}
    heard = host.sublayers[:1] if host.has_decoder else sorted(firsts.values(), key=lambda first: first.layer)
    with inference(host):
        experiment.listen(batch, heard, lambda forward, sublayer, call: seen.append(call.tokens))
    seen.sort(key=lambda tokens: tokens.why_no_image is not None)
    if not seen or seen[0].size != len(numbers):
        raise InputError("overlay needs the model's first attention layer to run on one row for each input.")
    return batch, seen[0], numbers.index(number)


def _pictures(
    host: Host, batch: Batch, tokens: Tokens, row: int
) -> list[tuple[Picture, Int[Tensor, "cell"]]]:
    """The row's images, each with the slots of its grid."""
    if tokens.why_no_image:
        raise NotApplicableError(tokens.why_no_image)
    if not tokens.in_image[row].any():
        return []
    if not isinstance(batch.payload, Mapping) or not isinstance(batch.payload.get("pixel_values"), Tensor):
        raise NotApplicableError("the input has no pixel_values")
    if tokens.patches is not None:
        picture = Picture(batch.payload["pixel_values"][row], tokens.patches)
        return [(picture, tokens.in_image[row].nonzero()[:, 0])]
    places = tokens.in_image.nonzero()
    pictures = pictures_among_text(host.module, batch.payload, len(places))
    parts = places.split([picture.patches.tokens for picture in pictures])
    return [
        (picture, own[len(picture.patches.added) :, 1])
        for picture, own in zip(pictures, parts, strict=True)
        if (own[:, 0] == row).all()
    ]


def _by_slot(
    values: Any, real: Bool[Tensor, "slot"], in_image: Bool[Tensor, "slot"]
) -> Float[Tensor, "slot"]:
    try:
        given = (
            values.detach().cpu().double() if isinstance(values, Tensor) else np.array(values, dtype=float)
        )
    except (TypeError, ValueError) as error:
        raise InputError(f"values is one number for each token, or a selector: {error}") from None
    for chosen in (real, in_image):
        if given.shape == (int(chosen.sum()),):
            blank = torch.full(real.shape, torch.nan, dtype=torch.float64, device="cpu")
            return blank.masked_scatter(chosen, torch.as_tensor(given, device="cpu"))
    raise InputError(
        f"values has shape {list(given.shape)}, but it needs one number for each of the input's {int(real.sum())} "
        f"tokens, or of its {int(in_image.sum())} image tokens. Leave out padding and generated tokens, and pick or "
        "average any batch, layer and head."
    )


@checked
def overlay(
    model: Any,
    inputs: Any,
    values: Any,
    *,
    input: SupportsIndex = 0,
    image: SupportsIndex = 0,
    label: str = "",
    ax: Any = None,
    tokenizer: Any = None,
    forward: Callable[[Any, Any], Any] | None = None,
) -> Any:
    """Draw a value for each token on the image that the model saw, in grey. Returns the matplotlib Figure.

    The picture is the model's own pixels, so it shows any resizing and cropping. The model runs as far as its first
    attention layer, to find the image's tokens. CLS, registers and text are not drawn, and do not affect the colours.

    Args:
        values: One number for each of the input's real tokens, or for each of its image tokens. Or a selector, such
            as `find_sinks` gives, whose tokens are outlined. To show both, call twice with the same `ax`.
        input, image: Which of `inputs` to draw, and which of its images if it has several.
        label: The name of the values.
        ax: Your own Axes. The other arguments are as for `profile`.
    """
    from headwalk.results.views.overlay import draw_overlay

    selection = Selection.parse(values, "values") if isinstance(values, Selection | str) else None
    host = open_host(model, every_tower=True)
    number = input.__index__()
    which = image.__index__()
    options = RunOptions(
        tokenizer=tokenizer,
        forward=forward,
        batch_size=1,
        max_length=None,
        bos=None,
        progress=False,
        distributed=False,
        checkpoint=None,
    )
    batch, tokens, row = _tokens_of(Experiment("overlay", host, inputs, options, {}), number)
    try:
        pictures = _pictures(host, batch, tokens, row)
    except NotApplicableError as reason:
        raise UnsupportedModelError(f"Cannot place the tokens on an image: {reason}.") from None
    if not 0 <= which < len(pictures):
        raise InputError(f"Input {number} has {len(pictures)} images, so there is no image {which}.")
    picture, slots = pictures[which]
    if not picture.fits:
        raise InputError(
            "forward= changes the size of the image, so the tokens would not line up with these pixels."
        )
    if selection is None:
        by_slot = _by_slot(values, tokens.real[row], tokens.in_image[row])
    else:
        selection.require_in_range(tokens.as_finished)
        by_slot = selection.choose(tokens).slots[row]
    cells = by_slot[slots].view(picture.patches.rows, picture.patches.columns)
    return draw_overlay(picture, cells.numpy(), label, ax)
