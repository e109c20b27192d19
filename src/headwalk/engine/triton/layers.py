"""One call's attention as the kernels take it, with the statistics of its rows."""

from dataclasses import dataclass, replace
from typing import NamedTuple
from weakref import WeakKeyDictionary

import torch
from jaxtyping import Float, Int
from torch import Tensor

from headwalk.engine.fused import edge_bits
from headwalk.engine.triton.bands import ROWS, Bands, bands_of
from headwalk.engine.triton.device import by_head, cdiv, dense, launch, processors, strides
from headwalk.engine.triton.kernels.rows import row_parts, row_totals
from headwalk.record import Attention, EdgeSet, upload

# Several rounds of programs for each processor, so that the last round wastes little.
_PROGRAMS_EACH = 16


class Layer(NamedTuple):
    q: Float[Tensor, "batch head query d"]
    k: Float[Tensor, "batch group key d"]
    # As in `Bands`.
    first: Int[Tensor, "line"]
    last: Int[Tensor, "line"]
    key_ids: Int[Tensor, "batch_key"]
    # Each row's log-sum-exp, in two parts. `row_totals` writes them and the later kernels read them.
    highest: Float[Tensor, "batch head query"]
    log_total: Float[Tensor, "batch head query"]
    sinks: Float[Tensor, "head"] | None
    row_scale: Float[Tensor, "batch head query"] | None
    row_bits: Int[Tensor, "batch head query"] | None
    key_bits: Int[Tensor, "batch key"] | None
    q_batch: int
    q_head: int
    q_row: int
    k_batch: int
    k_head: int
    k_row: int
    heads: int
    group_size: int
    scale: float
    softcap: float | None


@dataclass(frozen=True, eq=False)
class Prepared:
    layer: Layer
    bands: Bands
    entropy: Float[Tensor, "batch head query"]
    mass: Float[Tensor, "batch head query"]

    @property
    def lengths(self) -> tuple[int, int]:
        """The queries and the keys."""
        return self.layer.q.shape[2], self.layer.k.shape[2]

    @property
    def size(self) -> int:
        return self.layer.q.shape[3]

    @property
    def is_half(self) -> bool:
        return self.layer.q.element_size() == 2

    @property
    def tile_side(self) -> int:
        """For a kernel with one head in each program. fp32 takes more registers."""
        return 64 if self.is_half else 32

    def empty(self, *shape: int) -> Float[Tensor, "..."]:
        return self.mass.new_empty(shape)


# The next layer recomputes this one's walk from the same statistics.
_PREPARED: WeakKeyDictionary[Attention, Prepared] = WeakKeyDictionary()


def prepared(attention: Attention) -> Prepared:
    if attention not in _PREPARED:
        call = _described(attention)
        layer, bands, (queries, keys) = call.layer, call.bands, call.lengths
        most = cdiv(_PROGRAMS_EACH * processors(attention.device), layer.heads)
        count, share = bands.split(0, bands.count, most, least_share=4)
        parts = call.empty(count + bands.count, layer.heads, 4, ROWS)
        launch(
            row_parts, (count * layer.heads,), layer, bands.blocks, parts, queries, keys, bands.count, share,
            SIZE=call.size, N=call.tile_side,
        )  # fmt: skip
        launch(
            row_totals, (bands.count * layer.heads,), layer, bands.blocks, parts, call.entropy, call.mass,
            queries, share,
        )  # fmt: skip
        _PREPARED[attention] = call
    return _PREPARED[attention]


def _bits(attention: Attention) -> tuple[Tensor, Tensor] | tuple[None, None]:
    def sent(sets: tuple[EdgeSet, ...]) -> tuple[EdgeSet, ...]:
        return tuple(
            EdgeSet(upload(s.rows, attention.device), upload(s.shared_keys, attention.device)) for s in sets
        )

    if not attention.masked and not attention.dropped:
        return None, None
    return edge_bits(replace(attention, masked=sent(attention.masked), dropped=sent(attention.dropped)))


def _described(attention: Attention) -> Prepared:
    assert attention.q is not None and attention.k is not None
    q, k, device = by_head(attention.q), by_head(attention.k), attention.device
    bands, heads = bands_of(attention.visibility, device), q.shape[1]
    highest, log_total, entropy, mass = (q.new_empty(q.shape[:3], dtype=torch.float32) for _ in range(4))
    sinks, row_scale = (
        None if table is None else dense(upload(table, device).float().expand(shape))
        for table, shape in ((attention.sink_logits, (heads,)), (attention.row_scale, q.shape[:3]))
    )
    (q_batch, q_head, q_row), (k_batch, k_head, k_row) = strides(q), strides(k)
    row_bits, key_bits = _bits(attention)
    layer = Layer(
        q, k, bands.first, bands.last, bands.key_ids, highest, log_total, sinks, row_scale, row_bits, key_bits,
        q_batch, q_head, q_row, k_batch, k_head, k_row, heads, heads // k.shape[1],
        float(attention.scale), None if attention.softcap is None else float(attention.softcap),
    )  # fmt: skip
    return Prepared(layer, bands, entropy, mass)
