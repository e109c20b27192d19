"""Hands a sweep's reductions to kernel.c."""

import ctypes
from collections.abc import Callable
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from headwalk.engine.cpu.build import library
from headwalk.engine.edge_means import EdgeMeans
from headwalk.engine.fused import edge_bits
from headwalk.engine.reductions import (
    ColumnSums,
    MessageGain,
    Reduction,
    RowEntropy,
    RowMass,
    Spread,
    WalkProducts,
)
from headwalk.record import Attention
from headwalk.transport.ov import OVWeights, output_gram_blocks


class _Structure(ctypes.Structure):
    def set(self, **fields: Any) -> None:
        """Point at tensors, and keep them alive. They must be on the CPU, in the layout that C expects."""
        for name, value in fields.items():
            if isinstance(value, Tensor):
                value = value.float() if value.is_floating_point() else value
                value = vars(self)[f"_{name}"] = value if name == "q" else value.contiguous()
                value = value.data_ptr()
            setattr(self, name, value)


def _fields(kind: Any, names: str) -> list[tuple[str, Any]]:
    return [(name, kind) for name in names.split()]


class _Attention(_Structure):
    _fields_ = (
        *_fields(ctypes.c_void_p, "q k sinks row_scale query_real key_real own row_bits key_bits"),
        *_fields(ctypes.c_int64, "batch heads groups queries keys size before after q_batch q_head q_row"),
        *_fields(ctypes.c_float, "scale softcap"),
    )


class _Job(_Structure):
    _fields_ = (
        *_fields(
            ctypes.c_void_p, "column_rows column_sums entropy mass square overlap kept_walk previous_walk"
        ),
        ("previous", ctypes.POINTER(_Attention)),
        *_fields(
            ctypes.c_void_p,
            "grams gain x x_square spread head_norms trace residuals quantiles edge_rows draws",
        ),
        *_fields(ctypes.c_void_p, "edge_weight edge_sums drawn gain_gate edge_gate key_scales"),
        *_fields(
            ctypes.c_int64,
            "column_sets previous_keys x_width most_draws width value_groups input_width d_head",
        ),
    )


def _described(attention: Attention) -> _Attention:
    assert attention.q is not None and attention.k is not None
    visibility, described = attention.visibility, _Attention()
    batch, heads, queries, keys = attention.shape
    q = attention.q.float() if attention.q.stride(3) == 1 else attention.q.float().contiguous()
    described.set(q=q, q_batch=q.stride(0), q_head=q.stride(1), q_row=q.stride(2), k=attention.k)
    described.set(
        batch=batch, heads=heads, groups=attention.k.shape[1], queries=queries, keys=keys, size=q.shape[3]
    )
    described.set(
        scale=attention.scale,
        softcap=attention.softcap or 0,
        sinks=attention.sink_logits,
        row_scale=attention.row_scale,
    )
    described.set(
        query_real=visibility.query_real, key_real=visibility.key_real, own=visibility.on(q.device, "own")
    )
    if attention.masked or attention.dropped:
        described.set(**dict(zip(("row_bits", "key_bits"), edge_bits(attention), strict=True)))
    described.set(
        **{
            side: keys + queries if (reach := getattr(visibility, side)) is None else reach
            for side in ("before", "after")
        }
    )
    return described


def _request(job: _Job, reduction: Reduction, threads: int) -> Callable[[], Any] | None:
    """Fill in one reduction's part of the job. The result, if any, finishes it once the kernel has run."""
    match reduction:
        case ColumnSums():
            by_thread = reduction.sums.new_zeros(threads, *reduction.sums.shape)
            job.set(column_rows=reduction.weights, column_sums=by_thread, column_sets=by_thread.shape[2])
            return lambda: torch.sum(by_thread, 0, out=reduction.sums)
        case RowEntropy():
            job.set(entropy=reduction.entropy)
        case RowMass():
            job.set(mass=reduction.mass)
        case WalkProducts():
            job.set(square=reduction.square, overlap=reduction.overlap, kept_walk=reduction.walk_to_keep())
            if isinstance(previous := reduction.previous, Tensor):
                job.set(previous_walk=previous, previous_keys=previous.shape[-1])
            elif previous is not None:
                job.set(previous=ctypes.pointer(_described(previous)), previous_keys=previous.shape[-1])
        case MessageGain():
            job.set(grams=reduction.grams, gain=reduction.gain, gain_gate=reduction.scales.by_query)
        case Spread():
            x, square = reduction.centred
            job.set(x=x, x_square=square, x_width=x.shape[-1], spread=reduction.spread)
        case EdgeMeans():
            forms, plan = reduction.forms, reduction.plan
            job.set(
                head_norms=forms.head_norms, trace=forms.trace, residuals=forms.residuals, width=forms.width
            )
            job.set(
                edge_rows=plan.rows, draws=plan.draws, edge_weight=reduction.weight, edge_sums=reduction.sums
            )
            job.set(value_groups=forms.groups, input_width=forms.input_width, d_head=forms.d_head)
            job.set(edge_gate=reduction.scales.by_query, key_scales=reduction.scales.by_key)
            if plan.is_sampled:
                quantiles = plan.quantiles(torch.arange(len(plan.draws), device="cpu"), slice(None))
                drawn, sampled = quantiles.new_zeros(5, *quantiles.shape), plan.draws.nonzero()[:, 0]
                job.set(quantiles=quantiles, drawn=drawn, most_draws=quantiles.shape[-1])
                return lambda: reduction.add_draws(sampled, slice(None), drawn[:, sampled])
    return None


def fill(attention: Attention, reductions: list[Reduction]) -> None:
    """At most one reduction of each kind."""
    job, threads = _Job(), torch.get_num_threads()
    finishers = [_request(job, reduction, threads) for reduction in reductions]
    if library().sweep(ctypes.byref(_described(attention)), ctypes.byref(job), threads):
        raise MemoryError("no memory for the kernel's scratch space")
    for finish in filter(None, finishers):
        finish()


def message_grams(
    values: Float[Tensor, "batch group key d_head"], weights: OVWeights
) -> Float[Tensor, "batch key head head"]:
    batch, groups, keys, size = values.shape
    grams = values.new_empty(batch, keys, weights.heads, weights.heads)
    arrays = values.transpose(1, 2).contiguous(), weights.derived(output_gram_blocks).float(), grams
    pointers = (ctypes.c_void_p(array.data_ptr()) for array in arrays)
    sizes = map(ctypes.c_int64, (batch * keys, weights.heads, groups, size))
    if library().message_grams(*pointers, *sizes, torch.get_num_threads()):
        raise MemoryError("no memory for the kernel's scratch space")
    return grams
