"""The arithmetic behind the checks: how much error rounding can explain, and which rows are worth recomputing.

Recomputing all of z would cost as much as the attention itself. So a layer's first call is compared with its record on
every row, and later calls on a few rows where a wrong mask would show.
"""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice
from typing import Any, Literal

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from headwalk.engine.tiles import Tile, mix_values, tiles
from headwalk.errors import InputError
from headwalk.record import Attention, Visibility
from headwalk.record.tables import once_for_each
from headwalk.tap.verdicts import Verdict
from headwalk.transport.precision import matmul_eps, no_autocast

CheckedRows = Literal["few", "first use", "all"]

_SPOT_ROWS = 3
# In a row's attention, and in its scores.
_VISIBLE_ERROR = 0.03
_COARSE_SCORES = 0.5
# A first check of every row would cost a long input several forward passes.
_FIRST_CHECK_EDGES = 2**22
_LEFT_PADDING = " Padding on the left can cause this too, under eager attention: pad on the right."


def rounding(*tensors: Tensor) -> float:
    """The machine epsilon of the coarsest arithmetic that these tensors went through."""
    dtypes = [tensor.dtype for tensor in tensors]
    kind = tensors[0].device.type
    if kind != "meta" and torch.is_autocast_enabled(kind):
        dtypes.append(torch.get_autocast_dtype(kind))
    # Even float64 models take their softmax in fp32.
    return max(matmul_eps(kind), *[torch.finfo(dtype).eps for dtype in dtypes])


def tolerance(*tensors: Tensor) -> float:
    """The relative error that rounding alone can explain in a sum of products."""
    return max(2e-5, 3 * rounding(*tensors))


def require_finite(
    sums: Float[Tensor, "batch query"], dtype: torch.dtype, visibility: Visibility, layer: int
) -> None:
    """`sums` holds a sum over each token's activations. This waits for the device, so call it once a flag is set."""
    broken = ~sums.cpu().isfinite() & visibility.query_real
    if broken.any():
        hint = "" if visibility.query_real[:, 0].all() else _LEFT_PADDING
        raise InputError(
            f"Layer {layer} has a non-finite activation (NaN or inf) in row {int(broken.any(1).nonzero()[0])} "
            f"of the batch, in {dtype}. Check the weights and the input, or use bf16 or fp32 if fp16 overflowed.{hint}"
        )


def sums_of_z(z: Float[Tensor, "batch query head d"]) -> Float[Tensor, "batch query"]:
    return z.detach().sum((-2, -1), dtype=torch.promote_types(z.dtype, torch.float32))


def finite_z_verdict(z: Float[Tensor, "batch query head d"], visibility: Visibility, layer: int) -> Verdict:
    sums = sums_of_z(z)
    return Verdict(not_finite(sums), partial(require_finite, sums, z.dtype, visibility, layer))


def not_finite(tensor: Float[Tensor, "*shape"]) -> Bool[Tensor, "*shape"]:
    """In two launches, where `isfinite` takes four."""
    return (tensor - tensor).bool()


@once_for_each
def _spots(visibility: Visibility) -> list[tuple[slice, slice]]:
    inputs = visibility.layer_inputs
    real = visibility.query_real[:inputs]
    sizes = visibility.key_real[:inputs].sum(-1) + real.sum(-1)
    rows = real.any(-1).nonzero()[:, 0]
    if not len(rows):
        return []
    spots = []
    for row in dict.fromkeys(int(rows[pick(sizes[rows])]) for pick in (torch.argmax, torch.argmin)):
        slots = real[row].nonzero()[:, 0]
        start, stop = int(slots[0]), int(slots[-1]) + 1
        in_every_layer = slice(row, row + 1) if inputs is None else slice(row, None, inputs)
        spots.append((in_every_layer, slice(max(0, stop - _SPOT_ROWS), stop)))
        # Under a window, only the first rows could reach padding on the left.
        if 0 < start < stop - _SPOT_ROWS:
            spots.append((in_every_layer, slice(start, start + _SPOT_ROWS)))
    return spots


def spot_tiles(attention: Attention) -> Iterator[Tile]:
    """The last real rows of the longest input, which see the most keys; and both ends of the most padded one."""
    return (Tile(attention, *spot) for spot in _spots(attention.visibility))


@once_for_each
def layout(visibility: Visibility) -> tuple[bool, ...]:
    """The features of a mask that an attention function could each get wrong on its own."""
    real = visibility.key_real
    rises, falls = (real[:, 1:] > real[:, :-1]).any(), (real[:, 1:] < real[:, :-1]).any()
    limits = visibility.before, visibility.irregular, visibility.packing
    return bool(rises), bool(falls), visibility.offset > 0, *(limit is None for limit in limits)


def _first_check_tiles(attention: Attention) -> Iterator[Tile]:
    """Every row, or of a long input an even spread of them."""
    _, _, queries, keys = attention.shape
    step = max(1, queries * keys // _FIRST_CHECK_EDGES)
    yield from islice(tiles(attention), 0, None, step)
    if step > 1:
        yield from spot_tiles(attention)


_TILES: dict[CheckedRows, Callable[[Attention], Iterator[Tile]]] = {
    "few": spot_tiles,
    "first use": _first_check_tiles,
    "all": tiles,
}


def score_noise(tile: Tile, score_eps: float) -> Float[Tensor, "b head r"]:
    """How far rounding may have moved each row's scores, if the host kept them at precision `score_eps`."""
    attention = tile.attention
    # A dropped key still sets the scale of its row's scores.
    pattern = torch.where(tile.allowed, tile.log_pattern.exp(), 0) if attention.dropped else tile.pattern
    noise: Any = 2 * score_eps * (pattern * tile.scores.abs()).sum(-1) if score_eps else 0
    if attention.q is not None and attention.k is not None:
        # Large q and k that cancel lose digits even where the score is small.
        q = torch.linalg.vector_norm(attention.q[tile.batch, :, tile.rows], dim=-1, dtype=attention.dtype)
        k = torch.linalg.vector_norm(attention.k[tile.batch, :, tile.keys], dim=-1, dtype=attention.dtype)
        reach = q * mix_values(pattern, k[..., None].nan_to_num(0, 0))[..., 0]
        if attention.row_scale is not None:
            reach = reach * attention.row_scale[tile.batch, :, tile.rows]
        return noise + 4 * rounding(q) * attention.scale * reach
    return noise if score_eps else pattern.new_zeros(pattern.shape[:3])


def _sink_noise(tile: Tile, total_eps: float) -> Float[Tensor, "b head r"]:
    """How far each row's scale may be off, if its log-sum-exp was rounded both without the learned sink and with it."""
    assert tile.attention.sink_logits is not None
    without = tile.scores.logsumexp(-1)
    with_sink = torch.logaddexp(without, tile.attention.sink_logits.to(without)[:, None])
    return total_eps * (without.abs() + with_sink.abs())


@torch.no_grad()
def rounding_matters(attention: Attention, own: Attention) -> bool:
    """Whether a host that rounds its scores has a pattern, `own`, that q and k would not give."""
    with no_autocast(own.device):
        for tile in spot_tiles(attention):
            error = (tile.pattern - Tile(own, tile.batch, tile.rows).pattern).abs().sum(-1)
            noise = score_noise(tile, rounding(own.source))
            if (error > _VISIBLE_ERROR).any() or (noise > _COARSE_SCORES).any():
                return True
    return False


@torch.no_grad()
def differs_from_z(
    attention: Attention,
    v: Float[Tensor, "batch group key d"],
    z: Float[Tensor, "batch query head d"],
    score_eps: float,
    rows: CheckedRows,
    total_eps: float = 0.0,
) -> Bool[Tensor, "batch"]:
    """The inputs in which pattern @ v is not z, to rounding. Non-finite rows pass: they have an error of their own."""
    failed = torch.zeros(len(z), dtype=torch.bool, device=z.device)
    allowed = tolerance(v, z)
    with no_autocast(z.device):
        for tile in _TILES[rows](attention):
            values = v[tile.batch, :, tile.keys].to(attention.dtype)
            sizes = torch.linalg.vector_norm(values, dim=-1, keepdim=True).nan_to_num(0, 0)
            error = mix_values(tile.pattern, values) - z[tile.batch, tile.rows].transpose(1, 2)
            size = mix_values(tile.pattern, sizes)[..., 0].add(
                sizes.amax((1, 2, 3))[:, None, None], alpha=1e-3
            )
            error = torch.linalg.vector_norm(error, dim=-1)
            # On the CPU, where asking costs nothing, most tiles pass before the scores' rounding is allowed for.
            if error.is_cpu and not (error > allowed * size).any():
                continue
            slack = allowed + score_noise(tile, score_eps) if attention.given_pattern is None else allowed
            if total_eps:
                slack = slack + _sink_noise(tile, total_eps)
            wrong = error > slack * size
            if attention.visibility.padded:
                wrong &= attention.visibility.on(z.device, "query_real")[tile.batch, None, tile.rows]
            failed[tile.batch].logical_or_(wrong.any((1, 2)))
    return failed
