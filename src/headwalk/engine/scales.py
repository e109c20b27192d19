"""A layer's gates and value scales.

Some layers multiply each head's result by a gate g that depends on the query, and some scale each value by a number s
that depends on the key. An edge's transport is then O_ij = sum_h w^h_ij s^h_j V_h diag(g^h_i) U_h. Where g is one
number for each head, both simply multiply the heads' shares.
"""

from dataclasses import dataclass

from jaxtyping import Float
from torch import Tensor

from headwalk.engine.tiles import Tile
from headwalk.errors import NotApplicableError
from headwalk.record import AttentionCall
from headwalk.transport.ov import per_head
from headwalk.transport.precision import at_least_fp32


def real_gate(call: AttentionCall) -> Float[Tensor, "batch query head gate_size"] | None:
    """Zero at padding."""
    if call.gate is None:
        return None
    return call.attention.visibility.without_padding(call.gate.to(call.attention.dtype), "query_real")


def gated(call: AttentionCall, z: Float[Tensor, "batch query head d"]) -> Float[Tensor, "batch query head d"]:
    """What W_O reads."""
    gate = real_gate(call)
    return at_least_fp32(z) if gate is None else z * gate


def newest_scales(call: AttentionCall, newest: int) -> Float[Tensor, "batch newest head"]:
    """s for the newest keys, zero at padding."""
    assert call.value_scale is not None
    if call.value_scale.shape[1] < newest:
        raise NotApplicableError(
            "a norm scaled its cached values, and this decoding step does not hold the earlier tokens' scales. "
            "Run the finished text in one forward call"
        )
    attention = call.attention
    scales = call.value_scale[:, -newest:].to(call.attention.dtype)
    return per_head(attention.visibility.without_padding(scales, "key_real"), attention.shape[1], 2)


@dataclass(frozen=True, eq=False)
class Scales:
    """g and s for all of a call's rows and keys. Both are zero at padding, and None where the layer has none."""

    gate: Float[Tensor, "batch query head gate_size"] | None = None
    by_key: Float[Tensor, "batch key head"] | None = None

    @classmethod
    def of(cls, call: AttentionCall) -> "Scales":
        by_key = None if call.value_scale is None else newest_scales(call, call.v.shape[2])
        return cls(real_gate(call), by_key)

    @property
    def by_query(self) -> Float[Tensor, "batch query head"] | None:
        """The gate, where it is one number for each head."""
        return self.gate[..., 0] if self.gate is not None and self.gate.shape[3] == 1 else None

    @property
    def features(self) -> set[str]:
        """For a reduction, so that no kernel takes it that would ignore them."""
        gate = "vector gate" if self.by_query is None else "scalar gate"
        return {name for name, part in ((gate, self.gate), ("value scale", self.by_key)) if part is not None}

    def on_edges(self, tile: Tile) -> Float[Tensor, "b head r c"] | None:
        """The part of s g that is one number for each head. None where that is 1."""
        by_query = None if self.by_query is None else tile.of_rows(self.by_query).mT[..., None]
        by_key = None if self.by_key is None else tile.of_keys(self.by_key).mT[:, :, None]
        if by_query is not None and by_key is not None:
            return by_query * by_key
        either = by_key if by_query is None else by_query
        return None if either is None else either.expand_as(tile.pattern)

    def times(self, tile: Tile, by_head: Float[Tensor, "b head r c"]) -> Float[Tensor, "b head r c"]:
        factors = self.on_edges(tile)
        return by_head if factors is None else by_head * factors
