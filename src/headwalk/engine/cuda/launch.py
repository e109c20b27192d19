"""Hands a sweep's reductions to the Triton kernels."""

from contextlib import nullcontext
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
import triton
from jaxtyping import Float
from torch import Tensor

from headwalk.engine.cuda import kernels
from headwalk.engine.edges import EdgeMeans
from headwalk.engine.reductions import (
    ColumnSums,
    MessageGain,
    Reduction,
    RowEntropy,
    RowMass,
    Spread,
    WalkProducts,
    zeros,
)
from headwalk.record import Attention

_EDGE_BLOCK = 32


class Layer(NamedTuple):
    q: Tensor
    k: Tensor
    query_real: Tensor
    key_real: Tensor
    # Each row's log-sum-exp, in two parts. `row_statistics` writes them and the other kernels read them.
    highest: Tensor
    log_total: Tensor
    sinks: Tensor | None
    row_scale: Tensor | None
    q_batch: int
    q_head: int
    q_row: int
    k_batch: int
    k_head: int
    k_row: int
    heads: int
    group_size: int
    queries: int
    keys: int
    size: int
    before: int
    after: int
    scale: float
    softcap: float | None


class Forms(NamedTuple):
    head_norms: Tensor
    trace: Tensor
    residuals: Tensor
    # The two heads of each pair.
    first: Tensor
    second: Tensor
    pairs: int
    width: float
    off_diagonal_scale: float


class _Prepared(NamedTuple):
    layer: Layer
    entropy: Float[Tensor, "batch head query"]
    mass: Float[Tensor, "batch head query"]


_PREPARED: WeakKeyDictionary[Attention, _Prepared] = WeakKeyDictionary()


def launch(kernel: Any, programs: int, *arguments: Any, **constants: int) -> None:
    kernel[(programs,)](*arguments, **constants)


def _padded(size: int) -> int:
    return max(16, triton.next_power_of_2(size))


def _blocks(layer: Layer) -> dict[str, int]:
    """Tiles small enough for the 99 KiB of shared memory that the smaller recent GPUs have."""
    width = _padded(layer.size)
    side = max(16, min(64, 2**14 // (width * layer.q.element_size() ** 2 // 2)))
    return {"M": side, "N": side, "D": width, "num_stages": 2}


def _operand(tensor: Tensor) -> Tensor:
    # Triton's interpreter cannot multiply bf16.
    tensor = (
        tensor.float()
        if tensor.is_cpu and tensor.dtype == torch.bfloat16 and triton.knobs.runtime.interpret
        else tensor
    )
    return tensor if tensor.stride(3) == 1 else tensor.contiguous()


def _prepared(attention: Attention) -> _Prepared:
    if attention not in _PREPARED:
        assert attention.q is not None and attention.k is not None
        batch, heads, queries, keys = attention.shape
        q, k, visibility = _operand(attention.q), _operand(attention.k), attention.visibility
        highest, log_total, entropy, mass = (zeros(attention, batch, heads, queries) for _ in range(4))
        query_real, key_real = (real.contiguous().view(torch.uint8) for real in visibility.real_on(q.device))
        sinks, row_scale = (
            None if t is None else t.to(mass).contiguous()
            for t in (attention.sink_logits, attention.row_scale)
        )
        before, after = (
            keys + queries if reach is None else reach for reach in (visibility.before, visibility.after)
        )
        layer = Layer(
            q, k, query_real, key_real, highest, log_total, sinks, row_scale,
            q.stride(0), q.stride(1), q.stride(2), k.stride(0), k.stride(1), k.stride(2),
            heads, heads // k.shape[1], queries, keys, q.shape[3], before, after, attention.scale, attention.softcap,
        )  # fmt: skip
        blocks = _blocks(layer)
        launch(
            kernels.row_statistics,
            batch * heads * triton.cdiv(queries, blocks["M"]),
            layer,
            entropy,
            mass,
            **blocks,
        )
        _PREPARED[attention] = _Prepared(layer, entropy, mass)
    return _PREPARED[attention]


def _walk_sums(
    layer: Layer, walks: WalkProducts | None, spread: Spread | None, goals: Tensor | None
) -> Tensor | None:
    """Returns the key that each goal draws."""
    earlier = None if walks is None else walks.previous
    previous = _prepared(earlier).layer if isinstance(earlier, Attention) else None
    blocks = _blocks(layer if previous is None or previous.size <= layer.size else previous)
    drawn = None if goals is None else torch.zeros_like(goals, dtype=torch.int32)
    launch(
        kernels.walk_sums,
        len(layer.q) * triton.cdiv(layer.queries, blocks["M"]),
        layer,
        *((None, None, None) if walks is None else (walks.square, previous, walks.overlap)),
        *(
            (None,) * 4
            if spread is None
            else (
                spread.centred[0].contiguous(),
                spread.centred[1].contiguous(),
                spread.x.shape[2],
                spread.spread,
            )
        ),
        *((None,) * 3 if goals is None else (goals, drawn, goals.shape[2])),
        **blocks,
    )
    return drawn


def _edge_means(layer: Layer, means: EdgeMeans, drawn: Tensor | None) -> None:
    plan, given, device = means.plan, means.forms, layer.q.device
    first, second = torch.triu_indices(layer.heads, layer.heads, device=device).int()
    scale = max(1, given.width * (given.width - 1)) ** 0.5
    head_norms, trace, residuals = (
        t.float().contiguous() for t in (given.head_norms, given.trace, given.residuals)
    )
    forms = Forms(head_norms, trace, residuals, first, second, len(first), float(given.width), scale)
    blocks = {"E": _EDGE_BLOCK, "D": _padded(layer.size), "H": _padded(layer.heads), "C": 32, "num_stages": 2}
    if plan.exact_rows.any():
        chosen = plan.exact_rows.to(device, torch.uint8).contiguous()
        launch(kernels.every_edge, chosen.numel(), layer, forms, chosen, means.sums, **blocks)
    if drawn is not None:
        values, sampled = means.sums.new_zeros(*drawn.shape, 4), plan.draws.nonzero()[:, 0]
        programs = len(drawn) * triton.cdiv(drawn[0].numel(), _EDGE_BLOCK)
        launch(kernels.drawn_edges, programs, layer, forms, drawn, drawn.shape[2], values, **blocks)
        means.add_draws(sampled, slice(None), values[sampled.to(device)].permute(3, 0, 1, 2))


def fill(attention: Attention, reductions: list[Reduction]) -> None:
    """At most one reduction of each kind."""
    wanted: dict[type, Any] = {type(reduction): reduction for reduction in reductions}
    with torch.cuda.device(attention.device) if attention.device.type == "cuda" else nullcontext():
        layer, entropy, mass = _prepared(attention)
        batch, blocks, goals = len(mass), _blocks(layer), None
        if rows := wanted.get(RowEntropy):
            rows.entropy.copy_(entropy)
        if rows := wanted.get(RowMass):
            rows.mass.copy_(mass)
        if columns := wanted.get(ColumnSums):
            programs = batch * layer.heads * triton.cdiv(layer.keys, blocks["N"])
            launch(kernels.column_sums, programs, layer, columns.weights.contiguous(), columns.sums, **blocks)
        if gain := wanted.get(MessageGain):
            small = {**blocks, "M": 16, "N": 16, "H": triton.next_power_of_2(layer.heads), "num_warps": 8}
            launch(
                kernels.message_gain,
                batch * triton.cdiv(layer.queries, 16),
                layer,
                gain.grams.contiguous(),
                gain.gain,
                **small,
            )
        if means := wanted.get(EdgeMeans):
            means.weight.copy_(mass.mean(1))
            if means.plan.draws.any():
                goals = (
                    means.plan.quantiles(torch.arange(batch, device="cpu"), slice(None)).to(mass)
                    * means.weight[..., None]
                )
        walks, spread = wanted.get(WalkProducts), wanted.get(Spread)
        drawn = _walk_sums(layer, walks, spread, goals) if walks or spread or goals is not None else None
        if means:
            _edge_means(layer, means, drawn)
