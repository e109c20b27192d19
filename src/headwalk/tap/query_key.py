"""Finds W_Q W_K^T in layers where q and k are affine in x, and so the scores are one fixed bilinear form."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import tee

import torch
from jaxtyping import Float
from torch import Tensor

from headwalk.errors import NotApplicableError
from headwalk.record import AttentionCall
from headwalk.tap.checks import tolerance
from headwalk.transport.ov import Factors, per_head
from headwalk.transport.precision import at_least_fp32, no_autocast

# Saved captures hold this text.
NO_FIXED_QK = "it has no fixed QK matrix: a rotation, a norm or a hook acts on q or k"


def column_choices(
    columns: Float[Tensor, "*lead out"], count: int, size: int, heads: int, groups: int
) -> list[Float[Tensor, "*lead count size"]]:
    """Views of where q or k, with `count` heads, may sit in a projection: in one block, or interleaved by KV group."""
    blocks = [block for block in columns.split(count * size, -1) if block.shape[-1] == count * size]
    choices = [block.unflatten(-1, (count, size)) for block in blocks]
    if columns.shape[-1] == (heads + 2 * groups) * size:
        by_group = columns.unflatten(-1, (groups, -1, size))
        parts = by_group[..., :-2, :].flatten(-3, -2), by_group[..., -2, :], by_group[..., -1, :]
        choices += [part for part in parts if part.shape[-2] == count]
    return choices


def _weight_of(
    maps: Iterable[tuple[Tensor, Tensor]],
    result: Float[Tensor, "head size"],
    slack: float,
    heads: int,
    groups: int,
    may_rotate: bool,
) -> Float[Tensor, "head d size"]:
    """`maps` has each projection's weight, and its output for the token that gave `result`."""
    sizes = result.abs()
    # The rounding of large features that are not rotated could hide the rotation of the others.
    allowed = slack * (sizes + sizes.median() if may_rotate else sizes.max())
    choices = partial(column_choices, count=len(result), size=result.shape[1], heads=heads, groups=groups)
    for weight, output in maps:
        for number, part in enumerate(choices(output)):
            # OPT scales q before the attention function sees it.
            for scale in (1.0, result.shape[1] ** -0.5):
                if ((part * scale - result).abs() <= allowed).all():
                    return at_least_fp32(choices(weight)[number].clone()).transpose(0, 1)
    raise NotApplicableError(NO_FIXED_QK)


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
    layout = q.shape[1], k.shape[1], call.tokens.rotation is not None
    with no_autocast(x.device):
        W_Q = _weight_of(for_q, q[row, :, query], slack, *layout)
        W_K = _weight_of(for_k, k[row, :, key], slack, *layout)
    return Factors(W_Q, per_head(W_K, len(W_Q)).mT)
