"""Finds W_Q W_K^T in layers where q and k are affine in x, and so the scores are one fixed bilinear form."""

from collections.abc import Callable, Iterable, Iterator
from itertools import tee

import torch
from jaxtyping import Float
from torch import Tensor

from headwalk.errors import NotApplicableError
from headwalk.record import AttentionCall
from headwalk.tap.checks import tolerance
from headwalk.transport.ov import Factors, per_head
from headwalk.transport.precision import at_least_fp32, no_autocast


def _choices(
    columns: Float[Tensor, "*lead out"], heads: int, size: int
) -> list[Float[Tensor, "*lead head size"]]:
    """Views of where q or k may sit in a projection's columns: in one block, or interleaved head by head."""
    blocks = [block for block in columns.split(heads * size, -1) if block.shape[-1] == heads * size]
    choices = [block.unflatten(-1, (heads, size)) for block in blocks]
    if columns.shape[-1] == 3 * heads * size:
        choices += columns.unflatten(-1, (heads, 3, size)).unbind(-2)
    return choices


def _weight_of(
    maps: Iterable[tuple[Tensor, Tensor]], result: Float[Tensor, "head size"], slack: float
) -> Float[Tensor, "head d size"]:
    """`maps` has each projection's weight, and its output for the token that gave `result`."""
    allowed = slack * result.abs().max()
    for weight, output in maps:
        for number, part in enumerate(_choices(output, *result.shape)):
            # OPT scales q before the attention function sees it.
            for scale in (1.0, result.shape[1] ** -0.5):
                if (part * scale - result).abs().max() <= allowed:
                    return at_least_fp32(_choices(weight, *result.shape)[number].clone()).transpose(0, 1)
    raise NotApplicableError("it has no fixed QK matrix: a rotation, a norm or a hook acts on q or k")


@torch.no_grad()
def fixed_qk(affine_maps: Callable[[], Iterator[tuple[Tensor, Tensor]]], call: AttentionCall) -> Factors:
    call.require_one_token_set()
    q, k, x = call.attention.q, call.attention.k, call.x
    if q is None or k is None or x is None:
        raise NotApplicableError("the host's scores are not a plain product of q and k")
    positions = call.query_positions
    if positions.max() < 1:
        raise NotApplicableError("one token cannot show whether q and k depend on position")
    row, query = divmod(int(positions.argmax()), positions.shape[1])
    key = query + call.attention.visibility.offset
    state, slack = at_least_fp32(x[row, query]), tolerance(q, x)
    # Each output is worked out once, and only if the search gets that far.
    for_q, for_k = tee(
        (weight, state @ weight.to(state) + bias.to(state))
        for weight, bias in affine_maps()
        if len(weight) == len(state)
    )
    with no_autocast(x.device):
        W_Q, W_K = _weight_of(for_q, q[row, :, query], slack), _weight_of(for_k, k[row, :, key], slack)
    return Factors(W_Q, per_head(W_K, len(W_Q)).mT)
