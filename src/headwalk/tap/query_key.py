"""Finds W_Q W_K^T in layers where q and k are affine in x, and so the scores are one fixed bilinear form."""

from collections.abc import Callable, Iterator

import torch
from jaxtyping import Float
from torch import Tensor

from headwalk.errors import NotApplicableError
from headwalk.record import AttentionCall
from headwalk.tap.checks import tolerance
from headwalk.transport.ov import Factors, per_head
from headwalk.transport.precision import at_least_fp32, no_autocast


def _column_choices(width: int, heads: int, size: int) -> Iterator[Tensor]:
    """Where q or k may sit in a projection's output: in one block, or interleaved head by head."""
    columns = torch.arange(width, device="cpu")
    for start in range(0, width - heads * size + 1, heads * size):
        yield columns[start : start + heads * size].view(heads, size)
    if width == 3 * heads * size:
        yield from columns.view(heads, 3, size).unbind(1)


def _weight_of(
    maps: list[tuple[Tensor, Tensor]], x: Float[Tensor, "d"], result: Float[Tensor, "head size"], slack: float
) -> Float[Tensor, "head d size"]:
    for weight, bias in maps:
        if len(weight) == len(x):
            output = x @ weight.to(x) + bias.to(x)
            for columns in _column_choices(len(output), *result.shape):
                # OPT scales q before the attention function sees it.
                for scale in (1.0, result.shape[1] ** -0.5):
                    if (output[columns] * scale - result).abs().max() <= slack * result.abs().max():
                        return at_least_fp32(weight[:, columns]).transpose(0, 1)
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
    maps = list(affine_maps())
    slack = tolerance(q, x)
    with no_autocast(x.device):
        W_Q, W_K = (
            _weight_of(maps, at_least_fp32(x[row, query]), y, slack)
            for y in (q[row, :, query], k[row, :, key])
        )
    return Factors(W_Q, per_head(W_K, len(W_Q)).mT)
