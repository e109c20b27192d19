"""The sums behind `Sinks` as two fused attention calls, with no kernel of headwalk's. Only gpu.py uses this.

With v = k, one call gives each row's log-sum-exp and its mean key, and the entropy is lse - scale q.(A k). A key's
column sum is the sum over rows of exp(score - lse), which is the log-sum-exp of a second call with q and k swapped.
It covers causal attention with no padding.
"""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import pad

import headwalk as hw

aten = torch.ops.aten
# Causal attention on q, k and v at a scale. It gives the output and the log-sum-exp.
Attend = Callable[[Tensor, Tensor, Tensor, float], tuple[Tensor, ...]]
# Fused kernels need a head size that is a multiple of this.
_EXTRA_WIDTH = 8
# Three bf16 numbers add up to all the digits of one in fp32.
_PIECES = 3


def flash(q: Tensor, k: Tensor, v: Tensor, scale: float) -> tuple[Tensor, ...]:
    call = (
        aten._scaled_dot_product_flash_attention_for_cpu
        if q.is_cpu
        else aten._scaled_dot_product_flash_attention
    )
    return call(q, k, v, is_causal=True, scale=scale)[:2]


def cudnn(q: Tensor, k: Tensor, v: Tensor, scale: float) -> tuple[Tensor, ...]:
    output, lse = aten._scaled_dot_product_cudnn_attention(q, k, v, None, True, is_causal=True, scale=scale)[
        :2
    ]
    return output, lse.reshape(q.shape[:3])


def entropy_and_columns(q: Tensor, k: Tensor, scale: float, attend: Attend) -> tuple[Tensor, Tensor]:
    """Each `[batch, head, token]`."""
    k = k.repeat_interleave(q.shape[1] // k.shape[1], 1)
    mean_key, lse = attend(q, k, k, scale)
    entropy = lse - scale * (q.to(lse.dtype) * mean_key).sum(-1)

    # Flash attention takes no bias, so -lse goes into further coordinates of q, which meet ones in k.
    pieces, rest = [], -lse / scale
    for _ in range(_PIECES):
        pieces.append(rest.to(q.dtype))
        rest = rest - pieces[-1]
    biased_q = torch.cat([q, pad(torch.stack(pieces, -1), (0, _EXTRA_WIDTH - _PIECES))], -1)
    # A key is seen by the rows after it. In reverse order that is a causal mask again.
    keys, rows = pad(k, (0, _EXTRA_WIDTH), value=1).flip(2), biased_q.flip(2)
    _, log_columns = attend(keys, rows, rows, scale)
    return entropy, log_columns.exp().flip(2)


class FusedSinks(hw.Statistic):
    """The keys of `Sinks` that need the pattern."""

    def __init__(self, attend: Attend) -> None:
        super().__init__()
        self._attend = attend

    def update(self, connection: hw.Connection) -> dict[str, Tensor]:
        q = connection.q
        entropy, columns = entropy_and_columns(q, connection.k, q.shape[3] ** -0.5, self._attend)
        scores = columns / q.shape[2]
        return {
            "entropy": entropy.mean(-1),
            "first_token_score": scores[..., 0],
            "sink_score": scores.amax(-1),
        }
