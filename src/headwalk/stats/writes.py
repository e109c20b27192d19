"""What each head writes, and how much of that comes from the first token."""

from collections.abc import Callable, Collection
from typing import ClassVar

import torch
from jaxtyping import Float
from torch import Tensor

from headwalk.engine.energy import newest_values, real_queries
from headwalk.engine.reductions import RowSums
from headwalk.engine.routing import head_results
from headwalk.engine.tiles import Tile
from headwalk.geometry.messages import head_grams, head_squares
from headwalk.geometry.ov import is_absent, per_head
from headwalk.geometry.precision import at_least_fp32, fp64
from headwalk.record import AttentionCall, upload
from headwalk.stats.base import ONE_CONVENTION, Key, Keys, StreamedStatistic
from headwalk.stats.measurement import Fact, Measurement
from headwalk.stats.sums import Sums

_NO_FIRST = Fact("note", "A graph has no first node, so there are no first-token keys.")
_NO_STATES = Fact(
    "note",
    "Cross-attention has no head_gain, and neither it nor a layer whose output has another width than its input has "
    "head_alignment or head_energy.",
)


def _message_sizes(call: AttentionCall, newest: int) -> Float[Tensor, "batch key head 2"]:
    """norm(m_j) and norm(x_j M)^2 for the newest keys, which differ by the value bias."""
    weights = call.transport_weights()
    v = per_head(at_least_fp32(newest_values(call, newest)), weights.heads, 1)
    grams = weights.derived(head_grams).to(v.dtype)
    whole = square = torch.linalg.vecdot(image := v @ grams, v)
    if not is_absent(weights.b_V):
        bias = per_head(weights.b_V.to(v.dtype), weights.heads)[:, None]
        square = image.sub_(bias @ grams).mul_(v - bias).sum(-1)
    return torch.stack([whole.clamp(min=0).sqrt(), square.clamp(min=0)], -1).transpose(1, 2)


class HeadWrites(StreamedStatistic):
    """Keys: `head_write`, `head_first_token_share`, `head_gain`, `head_alignment` and `head_energy` per head, and
    `first_token_cancellation` per layer.

    The write, the share and the cancellation include the value bias. The other three are `Energy`'s terms for one head.
    """

    _command = "headwrites"
    _keys: ClassVar[Keys] = {
        "head_write": Key("head", "mean_i ‖z^h_i W_O^h‖", "Size of a head's write",
            "The mean norm of what a head adds to the stream.", "It does not show whether anything later reads it."),
        "head_first_token_share": Key("head", "Σ_i A^h_i0 ‖m^h_0‖ / Σ_ij A^h_ij ‖m^h_j‖",
            "A head's messages from the first token", "The first token's share of the sizes of a head's messages.",
            "Other heads may cancel that message."),
        "head_gain": Key("head", "Σ_ij A^h_ij ‖x_j M_h‖² / N", "Gain of a head",
            "The squared size of a head's messages, relative to the states.", ONE_CONVENTION),
        "head_alignment": Key("head", "Σ_ij A^h_ij ⟨x_i, x_j M_h⟩ / N", "Alignment of a head",
            "Positive where a head writes along the state that receives it.", ONE_CONVENTION),
        "head_energy": Key("head", "Σ_ij A^h_ij ‖x_i - x_j M_h‖² / 2N", "Energy of a head",
            "Low where a head's messages agree with the token that receives them.", ONE_CONVENTION),
        "first_token_cancellation": Key("layer", "1 - Σ_i ‖Σ_h A^h_i0 m^h_0‖ / Σ_i Σ_h A^h_i0 ‖m^h_0‖",
            "Cancellation of the first token", "Near 1 where the heads' messages from the first token cancel.",
            "H unrelated messages of one size already give about 1 - 1/√H."),
    }  # fmt: skip

    def _plan(self, at: Measurement) -> Callable[[], Sums]:
        call, attention, weights = at.call, at.call.attention, at.call.transport_weights()
        sizes = at.with_earlier_keys("message sizes", lambda: _message_sizes(call, call.key_tokens.new))
        first = "is first", call.key_tokens, call.first_key_slot
        is_first = at.once(first, lambda: upload(call.key_positions == 0, sizes.device).to(sizes.dtype))
        ones = torch.ones_like(sizes[..., :1])
        # With the keys innermost, the product below is three times as fast.
        table = torch.cat([sizes, is_first[..., None, None] * ones, ones], -1).movedim(1, -1).contiguous()

        def terms(tile: Tile) -> Tensor:
            return (tile.of_keys(table.movedim(-1, 1)).movedim(1, -1) @ tile.pattern.mT).movedim(-1, 1)

        scalars = at.sweep.add(RowSums(attention, terms, weights.heads, 4))

        def collect() -> Sums:
            size, gain, first, mass = scalars.sums.permute(3, 0, 2, 1)
            z = (head_results(call) if call.z is None else at_least_fp32(call.z)).transpose(1, 2)
            write = head_squares(z, weights.derived(head_grams)).sqrt()
            at.show_tokens({"head_write": write})
            sums = {"write": at.total(write), "rows": at.row_count[:, None]}
            if call.tokens.graph is None:
                v_0 = call.v.take_along_dim(is_first.argmax(1).view(-1, 1, 1, 1), 2)
                v_0 = per_head(
                    at_least_fp32(v_0).where(is_first.any(1).view(-1, 1, 1, 1), 0), weights.heads, 1
                )
                m_0 = fp64(v_0.transpose(0, 1).flatten(1, 2) @ at_least_fp32(weights.W_O)).transpose(0, 1)
                # In float64, since the sum may be far smaller than its parts.
                gram, on_first = m_0 @ m_0.mT, fp64(first)
                sums["first"] = at.total(on_first * gram.diagonal(0, 1, 2).sqrt()[..., None])
                sums["together"] = at.total(((gram @ on_first) * on_first).sum(1).clamp(min=0).sqrt())
                sums["size"] = at.total(size)
            else:
                at.facts.add(_NO_FIRST)
            if call.source_tokens is None and call.x is not None:
                x = real_queries(call, call.of_queries(call.x))
                square = torch.linalg.vector_norm(x, dim=-1).square()[:, None]
                sums |= {"square": at.total(square), "gain": at.total(gain)}
                if x.shape[2] == weights.W_O.shape[2]:
                    back = (x @ at_least_fp32(weights.W_O).flatten(0, 1).T).unflatten(2, (weights.heads, -1))
                    if not is_absent(weights.b_V):
                        z = z.addcmul(
                            mass[..., None], per_head(weights.b_V, weights.heads)[:, None], value=-1
                        )
                    alignment = back.transpose(1, 2).mul_(z).sum(-1)
                    sums |= {"alignment": at.total(alignment), "own": at.total(mass * square)}
            at.facts.update([_NO_STATES] * ("alignment" not in sums))
            return sums

        return collect

    def _values(self, sums: Sums) -> dict[str, Tensor]:
        values = {"head_write": sums["write"] / sums["rows"]}
        if "first" in sums:
            values["head_first_token_share"] = sums["first"] / sums["size"]
        if "square" in sums:
            square = sums["square"].where(sums["square"] > 0, torch.nan)
            values["head_gain"] = sums["gain"] / square
        if "alignment" in sums:
            values["head_alignment"] = sums["alignment"] / square
            values["head_energy"] = (sums["own"] - 2 * sums["alignment"] + sums["gain"]) / (2 * square)
        if "first" in sums:
            values["first_token_cancellation"] = 1 - sums["together"] / sums["first"].sum(1)
        return values

    def _left_out(self, facts: Collection[Fact]) -> dict[str, str]:
        reasons = {"head_first_token_share": _NO_FIRST, "head_energy": _NO_STATES}
        return {key: fact.value for key, fact in reasons.items() if fact in facts}
