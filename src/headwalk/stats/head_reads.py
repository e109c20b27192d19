"""The sizes of the messages that each head reads in each row, for `HeadWrites`."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

from headwalk.engine.energy import newest_values, of_first_key
from headwalk.engine.gated import drawn_values, write_norms
from headwalk.engine.reductions import RowSums
from headwalk.engine.scales import newest_scales
from headwalk.engine.tiles import Tile
from headwalk.record import AttentionCall
from headwalk.stats.measurement import Measurement
from headwalk.transport.messages import head_grams, head_squares
from headwalk.transport.ov import OVWeights, is_absent, per_head
from headwalk.transport.precision import at_least_fp32, fp64

PerHead = Float[Tensor, "batch head query"]


class HeadReads(NamedTuple):
    """Sums over the keys j of A^h_ij times: 1, s_j, norm(m_ij), and the square of that without the value bias."""

    mass: PerHead
    bias_mass: PerHead
    size: PerHead
    gain: PerHead
    # The first token's part of `size`, and the norm of what all the heads read from it.
    first: PerHead
    together: Float[Tensor, "batch query"]
    # Of `size` and `gain`, where those are sampled.
    variances: dict[str, Tensor]


def _message_sizes(call: AttentionCall, weights: OVWeights, newest: int) -> Float[Tensor, "batch key head 2"]:
    """norm(m_j) and norm(s_j x_j M)^2 for the newest keys, which differ by the value bias."""
    v = per_head(at_least_fp32(newest_values(call, newest)), weights.heads, 1)
    grams = weights.derived(head_grams).to(v.dtype)
    whole = square = torch.linalg.vecdot(image := v @ grams, v)
    if not is_absent(weights.b_V):
        bias = per_head(weights.b_V.to(v.dtype), weights.heads)[:, None]
        scale = 1 if call.value_scale is None else newest_scales(call, newest).mT[..., None]
        square = image.sub_(scale * (bias @ grams)).mul_(v - scale * bias).sum(-1)
    return torch.stack([whole.clamp(min=0).sqrt(), square.clamp(min=0)], -1).transpose(1, 2)


def _attended(at: Measurement, *columns: Float[Tensor, "batch key head"]) -> Callable[[], list[PerHead]]:
    """The attention on the first key, the mass, the bias's mass, and each of `columns` summed under the attention."""
    attention, by_key = at.call.attention, at.scales.by_key
    first = at.is_first[..., None].expand(-1, -1, attention.shape[1])
    own = [first, torch.ones_like(first), *columns, *([] if by_key is None else [by_key])]
    # With the keys innermost, the product below is three times as fast.
    table = torch.stack([column.mT for column in own], 2)

    def terms(tile: Tile) -> Tensor:
        return (tile.of_keys(table.movedim(-1, 1)).movedim(1, -1) @ tile.pattern.mT).movedim(-1, 1)

    rows = at.sweep.add(RowSums(attention, terms, attention.shape[1], len(own)))

    def read() -> list[Tensor]:
        sums = rows.sums.permute(3, 0, 2, 1)
        return [sums[0], sums[1], sums[1 if by_key is None else -1], *sums[2 : 2 + len(columns)]]

    return read


def exact_reads(at: Measurement, weights: OVWeights, basis: str) -> Callable[[], HeadReads]:
    call, gate = at.call, at.scales.by_query
    sizes = at.with_earlier_keys(
        f"{basis} message sizes", lambda: _message_sizes(call, weights, call.key_tokens.new)
    )
    attended = _attended(at, *sizes.unbind(-1))

    def read() -> HeadReads:
        on_first, mass, bias_mass, size, gain = attended()
        if gate is not None:
            on_first, size, gain = on_first * gate.mT, size * gate.mT.abs(), gain * gate.mT**2
        v_0 = of_first_key(call.v, at.is_first, weights.heads)
        m_0 = fp64(v_0.transpose(0, 1).flatten(1, 2) @ at_least_fp32(weights.W_O)).transpose(0, 1)
        # In float64, since the sum may be far smaller than its parts.
        gram, on_first = m_0 @ m_0.mT, fp64(on_first)
        first = on_first.abs() * gram.diagonal(0, 1, 2).sqrt()[..., None]
        together = ((gram @ on_first) * on_first).sum(1).clamp(min=0).sqrt()
        return HeadReads(mass, bias_mass, size, gain, first, together, {})

    return read


def sampled_reads(at: Measurement, weights: OVWeights) -> Callable[[], HeadReads]:
    """Under a vector gate. The first token's terms are exact, and each head draws its own keys from the rest."""
    call, scales, is_first, heads = at.call, at.scales, at.is_first, weights.heads
    sample = at.sample_edges(
        lambda tile: tile.pattern * (1 - tile.of_keys(is_first))[:, None, None], sets=heads
    )
    attended, grams, has_bias = _attended(at), weights.derived(head_grams), not is_absent(weights.b_V)

    def read() -> HeadReads:
        assert scales.gate is not None
        (on_first, mass, bias_mass), edges, gate = attended(), sample.edges, scales.gate.transpose(1, 2)

        def drawn(with_bias: bool) -> Tensor:
            return head_squares(drawn_values(call, scales, edges, with_bias).transpose(0, 1)[None], grams)[
                0
            ].T

        v_0 = of_first_key(call.v, is_first, heads)
        whole = unbiased = drawn(with_bias=True)
        whole_0 = unbiased_0 = head_squares(gate * v_0, grams)
        if has_bias:
            s_0 = 1 if scales.by_key is None else of_first_key(scales.by_key.mT[..., None], is_first, heads)
            unbiased = drawn(with_bias=False)
            unbiased_0 = head_squares(gate * (v_0 - s_0 * per_head(weights.b_V, heads)[:, None]), grams)
        sizes, gains = whole.sqrt() * edges.weight, unbiased * edges.weight
        first = fp64(on_first * whole_0.sqrt())
        size, gain = first + sample.sums(sizes), fp64(on_first * unbiased_0) + sample.sums(gains)
        together = write_norms((on_first[..., None] * gate * v_0).transpose(1, 2), weights.W_O)
        variances = {
            "size variance": sample.covariances(sizes, sizes),
            "gain variance": sample.covariances(gains, gains),
        }
        return HeadReads(mass, bias_mass, size, gain, first, together, variances)

    return read
