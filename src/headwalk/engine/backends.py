"""Chooses a fused kernel for each reduction, and does not trust one until it has agreed with PyTorch."""

import os
from collections import defaultdict
from collections.abc import Callable, Hashable
from dataclasses import replace
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import numpy as np
import torch
from jaxtyping import Bool, Float
from torch import Tensor

from headwalk.engine.cpu import kernel as cpu_kernel
from headwalk.engine.cpu.build import compiler
from headwalk.engine.edges import EdgeMeans
from headwalk.engine.reductions import (
    ColumnSums,
    MessageGain,
    Reduction,
    RowEntropy,
    RowMass,
    Spread,
    WalkProducts,
    nearly_equal,
)
from headwalk.engine.support import C_KERNELS, TRITON_KERNELS, Support
from headwalk.engine.tiles import tiles
from headwalk.errors import InputError, UnsupportedModelError, warn
from headwalk.geometry.messages import MAX_KEPT_GRAM_WIDTH, message_grams
from headwalk.geometry.ov import OVWeights
from headwalk.geometry.precision import at_least_fp32
from headwalk.record import Attention, upload
from headwalk.record.hashing import uniform
from headwalk.record.rows import ChosenRows
from headwalk.record.transforms import transforms

# Whether a kernel agreed with PyTorch, for each way in which it has been used.
_VERDICTS: dict[Hashable, bool] = {}
# An input with more than twice this many rows is compared on this many, spread over its length.
COMPARED_ROWS = 256
# The C loop holds every row's draws, whether or not the row is compared.
_MOST_DRAWS = 2**21
_DISAGREED = "disagreed with PyTorch"


def fill_by_tiles(attention: Attention, reductions: list[Reduction]) -> None:
    for tile in tiles(attention) if reductions else ():
        for reduction in reductions:
            reduction.add(tile)


@cache
def _automatic(device_type: str) -> Support | None:
    if device_type == "cuda":
        return TRITON_KERNELS if find_spec("triton") else None
    return C_KERNELS if device_type == "cpu" and compiler() else None


def _kept_walk(reduction: Reduction) -> Tensor | None:
    return reduction.walk_to_keep() if isinstance(reduction, WalkProducts) else None


def _way(kernels: Support, attention: Attention, reduction: Reduction) -> Hashable:
    """Everything that selects a different kernel, or a different path through one."""
    visibility, (_, heads, rows, size) = attention.visibility, attention.source.shape
    shape = heads, size, visibility.padded, attention.shape[3] > rows, rows > 128
    work = attention.features, type(reduction), frozenset(reduction.features()), _kept_walk(reduction) is None
    return kernels.name, attention.device, attention.source.dtype, shape, work


def _is_out_of_memory(error: Exception) -> bool:
    # CUDA's driver and torch's CPU allocator raise a plain RuntimeError.
    is_worded_so = any(words in str(error) for words in ("out of memory", "can't allocate memory"))
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or is_worded_so


def _failed(error: Exception) -> str:
    return f"failed ({type(error).__name__}: {str(error).strip()[-200:]})"


def _warn(kernels: Support, names: str, reason: str) -> None:
    warn(
        f"The {kernels.name} kernel for {names} {reason}. Using the PyTorch path, which is right but slower."
    )


class Backend:
    """A user's `backend=`, and the record of what then ran."""

    def __init__(self, choice: str = "auto") -> None:
        if choice not in ("auto", "torch", "triton"):
            raise InputError(f"backend is 'auto', 'torch' or 'triton', not {choice!r}.")
        if choice == "triton" and not find_spec("triton"):
            raise UnsupportedModelError("backend='triton' needs Triton: pip install triton.")
        self.choice = choice

    def _kernels(self, device: torch.device) -> Support | None:
        if self.choice == "triton" and device.type != "cuda" and os.environ.get("TRITON_INTERPRET") != "1":
            raise UnsupportedModelError(
                f"backend='triton' needs a CUDA device, and this layer is on {device}."
            )
        if self.choice == "torch" or transforms():
            return None
        return TRITON_KERNELS if self.choice == "triton" else _automatic(device.type)

    def message_grams(
        self,
        values: Float[Tensor, "batch group key d_head"],
        bias: Float[Tensor, "group d_head"] | None,
        weights: OVWeights,
    ) -> Float[Tensor, "batch key head head"]:
        """Of the messages (values - bias) W_O. The values are in the model's own dtype."""
        kernels, W_O = self._kernels(values.device), weights.W_O
        fits = (
            W_O.device == values.device and torch.float64 not in (values.dtype, W_O.dtype) and values.numel()
        )
        if kernels is C_KERNELS:
            fits = fits and weights.heads * values.shape[3] <= MAX_KEPT_GRAM_WIDTH
        if kernels is not None and fits:
            run = _fused_grams if self.choice == "triton" else _checked_grams
            if (grams := run(kernels, values, bias, weights)) is not None:
                return grams
        return message_grams(values, weights, bias)

    def fill(self, attention: Attention, reductions: list[Reduction]) -> set[str]:
        """Returns the names of the paths that gave the results."""
        kernels, fused = self._kernels(attention.device), []
        if kernels is not None and kernels.covers(attention):
            fused = [reduction for reduction in reductions if kernels.takes(attention, reduction)]
            if self.choice == "auto":
                fused = _fill_and_check(kernels, attention, fused)
            else:
                kernels.fill(attention, fused)
        rest = [reduction for reduction in reductions if reduction not in fused]
        fill_by_tiles(attention, rest)
        return ({"torch"} if rest else set()) | ({kernels.name} if kernels is not None and fused else set())


def _fused_grams(
    kernels: Support,
    values: Float[Tensor, "batch group key d_head"],
    bias: Float[Tensor, "group d_head"] | None,
    weights: OVWeights,
) -> Float[Tensor, "batch key head head"]:
    if kernels is not C_KERNELS:
        return import_module(kernels.module).message_grams(values, bias, weights)
    values = at_least_fp32(values)
    return cpu_kernel.message_grams(values if bias is None else values - bias[:, None], weights)


def _checked_grams(
    kernels: Support,
    values: Float[Tensor, "batch group key d_head"],
    bias: Float[Tensor, "group d_head"] | None,
    weights: OVWeights,
) -> Float[Tensor, "batch key head head"] | None:
    """None where PyTorch must do the work."""
    W_O = weights.W_O
    layout = values.dtype, values.shape[1], bias is None, W_O.dtype, W_O.shape, W_O.stride()
    way = kernels.name, values.device, "grams", layout
    if not _VERDICTS.get(way, True):
        return None
    try:
        grams, reason = _fused_grams(kernels, values, bias, weights), _DISAGREED
        if way not in _VERDICTS:
            every = torch.ones(1, values.shape[2], dtype=torch.bool, device="cpu")
            keys = upload(_spread_over(every)[0].nonzero()[:, 0], values.device)
            if (expected := message_grams(values[:, :, keys], weights, bias)).isfinite().all():
                _VERDICTS[way] = nearly_equal(grams[:, keys], expected)
        if _VERDICTS.get(way, True):
            return grams
    except Exception as error:
        if _is_out_of_memory(error):
            return None
        _VERDICTS[way], reason = False, _failed(error)
    _warn(kernels, "message Grams", reason)
    return None


def _fill_and_check(kernels: Support, attention: Attention, reductions: list[Reduction]) -> list[Reduction]:
    """Returns those that the kernels filled rightly, and leaves the others blank."""
    ways = {reduction: _way(kernels, attention, reduction) for reduction in reductions}
    tried = [reduction for reduction in reductions if _VERDICTS.get(ways[reduction], True)]
    faults = _faults(kernels, attention, {reduction: ways[reduction] for reduction in tried})
    banned = defaultdict(set)
    for reduction, reason in faults.items():
        _blank(reduction)
        if reason is not None:
            _VERDICTS[ways[reduction]] = False
            banned[reason].add(type(reduction).__name__)
    for reason, names in banned.items():
        _warn(kernels, ", ".join(sorted(names)), reason)
    return [reduction for reduction in tried if reduction not in faults]


def _faults(
    kernels: Support, attention: Attention, ways: dict[Reduction, Hashable]
) -> dict[Reduction, str | None]:
    """Runs the kernels. Returns the reductions that they did not fill rightly, and why: None for lack of memory."""
    together = frozenset(ways.values())
    if len(ways) == 1 or together not in _VERDICTS:
        try:
            kernels.fill(attention, list(ways))
            unknown = [reduction for reduction, way in ways.items() if way not in _VERDICTS]
            verdicts = _compare(kernels, attention, unknown) if unknown else {}
        except Exception as error:
            reason = None if _is_out_of_memory(error) else _failed(error)
        else:
            _VERDICTS.update({ways[reduction]: agrees for reduction, agrees in verdicts.items()})
            return {reduction: _DISAGREED for reduction, agrees in verdicts.items() if not agrees}
        if reason is None or len(ways) == 1:
            return dict.fromkeys(ways, reason)
        # An error does not say whose it is, and the fault may lie only in the combination.
        _VERDICTS[together] = False
    faults: dict[Reduction, str | None] = {}
    for reduction, way in ways.items():
        _blank(reduction)
        faults |= _faults(kernels, attention, {reduction: way})
    return faults


def _blank(reduction: Reduction) -> None:
    reduction.clear()
    if (kept := _kept_walk(reduction)) is not None:
        kept.zero_()


def _compare(kernels: Support, attention: Attention, filled: list[Reduction]) -> dict[Reduction, bool]:
    """Whether each agrees with PyTorch. It is the only step that waits for the device."""
    results = {reduction: reduction for reduction in filled}
    layers = [attention, *(other for reduction in filled for other in reduction.other_layers())]
    if attention.shape[2] > 2 * COMPARED_ROWS and all(layer.visibility.own_keys is None for layer in layers):
        chosen = _spread_over(attention.visibility.query_real)
        for means in (reduction for reduction in filled if isinstance(reduction, EdgeMeans)):
            chosen |= _spread_over(means.plan.rows)
        rows = ChosenRows.where(chosen)
        part = rows._attention(attention)
        results = {
            reduction: _on_rows(
                reduction, attention, part, rows, chosen, lambda new: kernels.fill(attention, [new])
            )
            for reduction in filled
        }
        attention = part
    twins: dict[Reduction, Any] = {reduction: result.twin() for reduction, result in results.items()}
    walks = {
        reduction: walk for reduction, result in results.items() if (walk := _kept_walk(result)) is not None
    }
    for reduction, walk in walks.items():
        twins[reduction].kept = torch.zeros_like(walk)
    fill_by_tiles(attention, list(twins.values()))
    # A non-finite activation says nothing about the kernel, and has an error of its own.
    return {
        reduction: results[reduction].agrees_with(twin)
        and (reduction not in walks or nearly_equal(walks[reduction], twin.kept))
        for reduction, twin in twins.items()
        if twin.is_finite()
    }


def _spread_over(wanted: Bool[Tensor, "batch query"]) -> Bool[Tensor, "batch query"]:
    """Of each input's wanted rows, both ends and one from each of equal strata, at no fixed place in a block."""
    chosen, strata = np.zeros(wanted.shape, bool), np.arange(COMPARED_ROWS)
    places = np.concatenate([(strata + uniform(strata).astype(float)) / COMPARED_ROWS, [0]])
    for own, row in zip(chosen, wanted.numpy(), strict=True):
        if len(rows := row.nonzero()[0]):
            own[rows if len(rows) <= 2 * COMPARED_ROWS else rows[(places * len(rows)).astype(int)]] = True
            own[rows[-1]] = True
    return torch.from_numpy(chosen)


def _on_rows(
    filled: Reduction,
    whole: Attention,
    part: Attention,
    rows: ChosenRows,
    chosen: Bool[Tensor, "batch query"],
    fill: Callable[[Reduction], None],
) -> Reduction:
    """What the kernels gave for the whole call, as a reduction over `part`, which holds only the chosen rows."""

    def cut(table: Tensor, dim: int = 1) -> Tensor:
        own = rows.of(table, dim).movedim(dim, 1)
        real = upload(rows.real, table.device).view(*rows.real.shape, *[1] * (table.ndim - 2))
        return torch.where(real, own, torch.zeros_like(own)).movedim(1, dim)

    result: Reduction
    match filled:
        case ColumnSums():
            # These mix all the rows, so the kernel runs again with weights on the chosen ones alone.
            batch, sets, queries = filled.weights.shape
            noise = torch.from_numpy(uniform(np.arange(batch * sets * queries))).view(batch, sets, queries)
            fill(again := ColumnSums(whole, noise * chosen[:, None]))
            result = ColumnSums(part, cut(again.weights, 2))
            result.sums = again.sums
            return result
        case EdgeMeans():
            # The tolerance rests on the number of draws, so the kernel runs again with all of them in the chosen rows.
            plan, fewer = filled.plan, filled.plan.rows & chosen
            more = plan.draws * plan.rows.sum(1) // fewer.sum(1).clamp(min=1)
            plan = replace(
                plan, rows=fewer, draws=more.clamp(max=_MOST_DRAWS // fewer.numel()).maximum(plan.draws)
            )
            fill(filled := EdgeMeans(whole, filled.forms, plan))
            seeds = plan.row_seeds
            seeds = None if seeds is None else np.take_along_axis(seeds, rows.queries.numpy(), 1)
            result = EdgeMeans(part, filled.forms, replace(plan, rows=cut(fewer), row_seeds=seeds))
        case WalkProducts():
            result, previous, kept = WalkProducts(part, None, keep=False), filled.previous, _kept_walk(filled)
            if previous is not None:
                result.previous = cut(previous) if isinstance(previous, Tensor) else rows._attention(previous)
            result.kept = None if kept is None else cut(kept)
        case MessageGain():
            result = MessageGain(part, filled.grams)
        case Spread():
            result = Spread(part, filled.x)
        case RowEntropy() | RowMass():
            result = type(filled)(part)
        case _:
            raise NotImplementedError(f"{type(filled).__name__} cannot be compared on a choice of rows")
    dim = 2 if isinstance(filled, RowEntropy | RowMass) else 1
    vars(result).update({name: cut(getattr(filled, name), dim) for name in filled.outputs})
    return result
