"""The cut norm: the largest absolute sum over a set of rows and a set of columns, over the number of entries."""

from typing import Any

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from headwalk.errors import InputError

MAX_EXACT_SIDE = 12
_STARTS = 64
_CHUNK_ELEMENTS = 2**19


def _best_from(matrices: Float[Tensor, "n rows columns"], rows: Tensor, improve: bool) -> Float[Tensor, "n"]:
    """Given the rows, the best columns are those with a positive sum; and the other way round."""
    sums = rows @ matrices
    values = sums.clamp(min=0).sum(-1)
    best = values.amax(-1)
    # The matrices for which some start still improves. Most settle long before the last.
    active = torch.arange(len(matrices), device="cpu")
    while improve and len(active):
        rows = (sums.gt_(0) @ matrices.mT).gt_(0)
        sums = rows @ matrices
        earlier, values = values, sums.clamp(min=0).sum(-1)
        best[active] = torch.maximum(best[active], values.amax(-1))
        is_rising = (values > earlier * (1 + 1e-6)).any(-1)
        if not is_rising.all():
            active, matrices, sums, values = (part[is_rising] for part in (active, matrices, sums, values))
    return best


def cut_norms(matrices: Float[Tensor, "*lead rows columns"], seed: int = 0) -> Float[Tensor, "*lead"]:
    flat = matrices.reshape(-1, *matrices.shape[-2:])
    flat = flat if flat.shape[1] <= flat.shape[2] else flat.mT
    side, width = flat.shape[1:]
    if side <= MAX_EXACT_SIDE:
        starts = torch.arange(2**side, device="cpu")[:, None] >> torch.arange(side, device="cpu") & 1
    else:
        generator = torch.Generator().manual_seed(seed)
        starts = torch.randint(2, (_STARTS, side), generator=generator, device="cpu")
    best = []
    for chunk in flat.split(max(1, _CHUNK_ELEMENTS // (len(starts) * width))):
        positive, negative = (
            _best_from(own, starts.to(own), side > MAX_EXACT_SIDE) for own in (chunk, -chunk)
        )
        best.append(torch.maximum(positive, negative))
    return torch.cat(best).view(matrices.shape[:-2]) / (side * width)


def as_matrix(value: Any, name: str) -> Float[Tensor, "rows columns"]:
    try:
        if isinstance(value, Tensor):
            matrix = value.detach().cpu().double()
        else:
            matrix = torch.tensor(np.array(value, dtype=float), device="cpu")
    except (TypeError, ValueError) as error:
        raise InputError(f"{name} is not a matrix of numbers: {error}") from error
    if matrix.ndim != 2 or not matrix.numel():
        raise InputError(
            f"{name} must be a matrix with at least one entry, not of shape {list(matrix.shape)}."
        )
    return matrix


def cut_norm(matrix: Any, *, seed: int = 0) -> float:
    """Exact if the matrix has at most 12 rows or at most 12 columns.

    Otherwise it is a lower bound, from alternating maximisation with 64 seeded starts for each sign.
    """
    values = as_matrix(matrix, "matrix")
    if not values.isfinite().all():
        raise InputError("matrix holds a NaN or an infinity.")
    return float(cut_norms(values, seed))
