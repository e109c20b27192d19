"""Message Grams from the values and weights as the model holds them."""

from typing import NamedTuple

import torch
import triton
from jaxtyping import Float
from torch import Tensor

from headwalk.engine.triton.device import (
    by_head,
    cdiv,
    dense,
    launch,
    multipliable,
    processors,
    selected,
    strides,
)
from headwalk.engine.triton.kernels.grams import pair_grams
from headwalk.transport.ov import OVWeights


class Weights(NamedTuple):
    W_O: Float[Tensor, "head d_head d_out"]
    # Its strides.
    head: int
    row: int
    column: int
    heads: int
    group_size: int
    size: int
    width: int


def message_grams(
    values: Float[Tensor, "batch group key d_head"],
    bias: Float[Tensor, "group d_head"] | None,
    weights: OVWeights,
) -> Float[Tensor, "batch key head head"]:
    values, W_O = by_head(values), multipliable(weights.W_O.detach())
    (batch, groups, keys, padded), (heads, size, width) = values.shape, W_O.shape
    grams = values.new_empty(batch, keys, heads, heads, dtype=torch.float32)
    pairs, tokens = heads * (heads + 1) // 2, batch * keys
    # Each part builds its pair's product again, which costs as much as width / 2 tokens.
    parts = max(1, min(2 * processors(values.device) // pairs, tokens // width))
    is_half = values.element_size() == W_O.element_size() == 2
    side = min(triton.next_power_of_2(padded), 128 if is_half else 64)
    with selected(values.device):
        launch(
            pair_grams, (pairs, parts),
            Weights(W_O, W_O.stride(0), W_O.stride(1), W_O.stride(2), heads, heads // groups, size, width),
            values, None if bias is None else dense(bias.detach()), grams, *strides(values),
            keys, tokens, cdiv(tokens, parts),
            SIZE=padded, SIDE=side, STEP=32, T=64 if is_half else 32, num_warps=8 if side == 128 or not is_half else 4,
            num_stages=2,
        )  # fmt: skip
    return grams
