"""The attention on each row's few largest keys, exactly, and without sorting the row."""

from collections.abc import Sequence

import torch
from jaxtyping import Float
from torch import Tensor

from headwalk.transport.products import are_untracked

_INTEGERS = {torch.float32: torch.int32, torch.float64: torch.int64}


def largest_sums(
    pattern: Float[Tensor, "b head r c"], counts: Sequence[int]
) -> Float[Tensor, "b head r count"]:
    """`counts` rise. Each selection looks only among the entries that the one above it kept."""
    # numpy's selection is ten times as slow among equal entries, as masked keys are. So each has its own tiny floor.
    ramp = torch.arange(1, pattern.shape[3] + 1, dtype=pattern.dtype, device=pattern.device)
    kept = torch.maximum(pattern, ramp * torch.finfo(pattern.dtype).tiny)
    sums = []
    for count in reversed(counts):
        if count < kept.shape[3]:
            kept = _largest(kept, count)
        sums.append(kept.sum(-1))
    return torch.stack(sums[::-1], -1)


def _largest(positive: Float[Tensor, "b head r c"], count: int) -> Float[Tensor, "b head r kept"]:
    """In no order. It may reorder the rows that it is given."""
    if not (positive.is_cpu and are_untracked(positive)):
        return positive.topk(count, sorted=False).values
    # numpy's is ten times as fast as torch's. Positive floats sort as their bits do, which is faster still.
    positive.view(_INTEGERS[positive.dtype]).numpy().partition(-count)
    return positive[..., -count:]
