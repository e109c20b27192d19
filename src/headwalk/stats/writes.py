"""What each head writes, and how much of that comes from the first token.

A head's write comes from its result z. The other keys need the sizes of the messages that it reads. As a rule each key
has one size in each head, and a row's sum is the pattern times those. Under a vector gate the size depends on the query
too, so the edges to all but the first token are sampled.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import ClassVar, NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

from headwalk._typing import Positions, checked, one_of
from headwalk.engine.basis import BASES, Basis
from headwalk.engine.edge_sample import drawn_values
from headwalk.engine.messages import newest_values, of_first_key, real_queries, write_norms
from headwalk.engine.routing import head_results
from headwalk.engine.scales import newest_scales
from headwalk.engine.tiles import Tile
from headwalk.record import AttentionCall
from headwalk.record.stacks import by_layer, for_each_input
from headwalk.stats.base import NO_FIRST_NODE, Statistic
from headwalk.stats.keys import ANY, NOT_NEGATIVE, SHARE, Key, Keys
from headwalk.stats.measurement import Measurement
from headwalk.stats.sums import FinalSums, Sums
from headwalk.transport.frames import centred
from headwalk.transport.ov import OVWeights, head_grams, head_squares, is_absent, per_head
from headwalk.transport.precision import at_least_fp32, fp64
from headwalk.transport.products import inner_products
from headwalk.transport.tally import SAMPLING_VARIANCE

_NO_STATES = (
    "Cross-attention has no head_gain, and neither it nor a layer whose output has another width than its input has "
    "head_alignment or head_energy."
)

PerHead = Float[Tensor, "batch head query"]


class _Reads(NamedTuple):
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


class _Heads(NamedTuple):
    """What is read of the weights, in one basis, for one layer or a stack. No centred copy of them is made."""

    # Each layer's. What they write is still to be centred, if `centres` says so.
    weights: tuple[OVWeights, ...]
    centres: bool
    # With that centring.
    grams: Float[Tensor, "#batch head d_head d_head"]
    bias: Float[Tensor, "#batch head 1 d_head"] | None

    @classmethod
    def of(cls, basis: Basis, uncentred: AttentionCall) -> "_Heads":
        weights, batch = uncentred.each_weights(), len(uncentred.v)
        dtype = uncentred.attention.dtype
        grams = for_each_input([maps.derived(head_grams) for maps in basis.layers], batch).to(dtype)
        if is_absent(weights[0].b_V):
            return cls(weights, basis.centres, grams, None)
        bias = for_each_input([own.b_V for own in weights], batch).to(dtype)
        return cls(weights, basis.centres, grams, per_head(bias, weights[0].heads, 1)[:, :, None])

    def written(self, v: Float[Tensor, "batch head d_head"]) -> Float[Tensor, "batch head d_out"]:
        """In float64."""

        def of_layer(weights: OVWeights, own: Tensor) -> Tensor:
            return (own.transpose(0, 1) @ at_least_fp32(weights.W_O)).transpose(0, 1)

        messages = fp64(by_layer(of_layer, self.weights, v))
        return centred(messages) if self.centres else messages

    def read_back(self, x: Float[Tensor, "batch query d_out"]) -> Float[Tensor, "batch head query d_head"]:
        """Its inner product with z is that of x with the head's write."""

        def of_layer(weights: OVWeights, own: Tensor) -> Tensor:
            back = inner_products(own.flatten(0, 1)[None], at_least_fp32(weights.W_O).flatten(0, 1)[None])
            return back.view(*own.shape[:2], weights.heads, -1)

        return by_layer(of_layer, self.weights, centred(x) if self.centres else x).transpose(1, 2)


def _message_sizes(call: AttentionCall, heads: _Heads, newest: int) -> Float[Tensor, "batch key head 2"]:
    """norm(m_j) and norm(s_j x_j M)^2 for the newest keys, which differ by the value bias."""
    v = per_head(at_least_fp32(newest_values(call, newest)), call.attention.shape[1], 1)
    image = v @ heads.grams
    whole = square = torch.linalg.vecdot(image, v)
    if (bias := heads.bias) is not None:
        scale = 1 if call.value_scale is None else newest_scales(call, newest).mT[..., None]
        square = image.sub_(scale * (bias @ heads.grams)).mul_(v - scale * bias).sum(-1)
    return torch.stack([whole.clamp(min=0).sqrt(), square.clamp(min=0)], -1).transpose(1, 2)


def _attended(at: Measurement, *columns: Float[Tensor, "batch key head"]) -> Callable[[], list[PerHead]]:
    """The attention on the first key, the mass, the bias's mass, and each of `columns` summed under the attention."""
    attention, by_key = at.call.attention, at.scales.by_key
    first = at.is_first[..., None].expand(-1, -1, attention.shape[1])
    own = [first, torch.ones_like(first), *columns]
    if by_key is not None:
        own.append(by_key)
    # With the keys innermost, the product below is three times as fast.
    table = torch.stack([column.mT for column in own], 2)

    def terms(tile: Tile) -> Tensor:
        return tile.of_keys(table.movedim(-1, 1)).movedim(1, -1) @ tile.pattern.mT

    by_row = at.row_sums(terms, shape=(attention.shape[1], len(own)), additive=True)

    def read() -> list[Tensor]:
        sums = by_row().movedim(2, 0)
        return [sums[0], sums[1], sums[1 if by_key is None else -1], *sums[2 : 2 + len(columns)]]

    return read


def _exact_reads(at: Measurement, heads: _Heads, basis: str) -> Callable[[], _Reads]:
    call, gate = at.call, at.scales.by_query
    sizes = at.with_earlier_keys(
        f"{basis} message sizes",
        lambda: _message_sizes(call, heads, call.key_tokens.new),
        lambda: _message_sizes(call, heads, call.v.shape[2]),
    )
    attended = _attended(at, *sizes.unbind(-1))

    def read() -> _Reads:
        on_first, mass, bias_mass, size, gain = attended()
        if gate is not None:
            on_first, size, gain = on_first * gate.mT, size * gate.mT.abs(), gain * gate.mT**2
        m_0 = heads.written(of_first_key(call.v, at.is_first, call.attention.shape[1])[:, :, 0])
        # In float64, since the sum may be far smaller than its parts.
        gram = m_0 @ m_0.mT
        on_first = fp64(on_first)
        first = on_first.abs() * gram.diagonal(0, 1, 2).sqrt()[..., None]
        together = ((gram @ on_first) * on_first).sum(1).clamp(min=0).sqrt()
        return _Reads(mass, bias_mass, size, gain, first, together, {})

    return read


def _sampled_reads(at: Measurement, weights: OVWeights) -> Callable[[], _Reads]:
    """Under a vector gate. The first token's terms are exact, and each head draws its own keys from the rest."""
    call, scales, is_first = at.call, at.scales, at.is_first
    heads = weights.heads
    sample = at.sample_edges(
        lambda tile: tile.pattern * (1 - tile.of_keys(is_first))[:, None, None], sets=heads
    )
    attended = _attended(at)
    grams = weights.derived(head_grams)

    def read() -> _Reads:
        assert scales.gate is not None
        on_first, mass, bias_mass = attended()
        edges = sample.edges
        gate = scales.gate.transpose(1, 2)

        def drawn(with_bias: bool) -> Tensor:
            values = drawn_values(call, scales, edges, with_bias)
            return head_squares(values.transpose(0, 1)[None], grams)[0].T

        v_0 = of_first_key(call.v, is_first, heads)
        whole = unbiased = drawn(with_bias=True)
        whole_0 = unbiased_0 = head_squares(gate * v_0, grams)
        if not is_absent(weights.b_V):
            s_0 = 1 if scales.by_key is None else of_first_key(scales.by_key.mT[..., None], is_first, heads)
            unbiased = drawn(with_bias=False)
            unbiased_0 = head_squares(gate * (v_0 - s_0 * per_head(weights.b_V, heads)[:, None]), grams)
        sizes, gains = whole.sqrt() * edges.weight, unbiased * edges.weight
        first = fp64(on_first * whole_0.sqrt())
        size = first + sample.sums(sizes)
        gain = fp64(on_first * unbiased_0) + sample.sums(gains)
        together = write_norms((on_first[..., None] * gate * v_0).transpose(1, 2), weights.W_O)
        variances = {
            "size variance": sample.covariances(sizes, sizes),
            "gain variance": sample.covariances(gains, gains),
        }
        return _Reads(mass, bias_mass, size, gain, first, together, variances)

    return read


class HeadWrites(Statistic):
    """Keys: `head_write`, `head_first_token_share`, `head_gain`, `head_alignment` and `head_energy` per head, and
    `first_token_cancellation` per layer.

    The write, the share and the cancellation include the value bias. The other three are `Energy`'s terms for one head.
    Under a vector gate the share, the gain and the energy come from sampled edges, with a sampling error.

    Args:
        basis: As for `Transport`. In the residual basis, a write has the size at which the next norm would see it.
    """

    _question = "Which tokens and heads supply the output?"
    _keys: ClassVar[Keys] = {
        "head_write": Key("head", "mean_i ‖z^h_i W_O^h‖", "Size of a head's write",
            "The mean norm of what a head adds to the stream.", "It does not show whether anything later reads it.",
            NOT_NEGATIVE),
        "head_first_token_share": Key("head", "Σ_i A^h_i0 ‖m^h_0‖ / Σ_ij A^h_ij ‖m^h_j‖",
            "A head's messages from the first token", "The first token's share of the sizes of a head's messages.",
            "Other heads may cancel that message.", SHARE, if_absent=NO_FIRST_NODE),
        "head_gain": Key("head", "Σ_ij A^h_ij ‖x_j M_h‖² / N", "Gain of a head",
            "The squared size of a head's messages, relative to the states.",
            "It is large where the stream is still small, as in a first layer.", NOT_NEGATIVE),
        "head_alignment": Key("head", "Σ_ij A^h_ij ⟨x_i, x_j M_h⟩ / N", "Alignment of a head",
            "Positive where a head writes along the state that receives it.",
            "It grows with the size of the messages, so read it beside the gain.", ANY),
        "head_energy": Key("head", "Σ_ij A^h_ij ‖x_i - x_j M_h‖² / 2N", "Energy of a head",
            "Low where a head's messages agree with the token that receives them.",
            "It is near 0.5 wherever the messages are small, whichever way they point.", NOT_NEGATIVE,
            if_absent=_NO_STATES),
        "first_token_cancellation": Key("layer", "1 - Σ_i ‖Σ_h A^h_i0 m^h_0‖ / Σ_i Σ_h A^h_i0 ‖m^h_0‖",
            "Cancellation of the first token", "Near 1 where the heads' messages from the first token cancel.",
            "H unrelated messages of one size already give about 1 - 1/√H.", SHARE),
    }  # fmt: skip
    _needs_weights = True

    @checked
    def __init__(
        self, *, basis: str = "residual", prefix: str = "", queries: Positions | None = None
    ) -> None:
        super().__init__(prefix=prefix, queries=queries)
        self.basis = one_of(basis, "basis", *BASES)

    def _takes_stack(self, call: AttentionCall) -> bool:
        # Gains are folded into a copy of W_O, and a stack would hold every layer's at once.
        copies_weights = self.basis == "residual" and not isinstance(call.frame, str) and call.frame.has_gains
        return not call.has_vector_gate and not copies_weights

    def plan_sums(self, at: Measurement) -> Callable[[], Sums]:
        basis = at.basis(self.basis)
        call = basis.gated(basis.uncentred(at.call))
        heads = _Heads.of(basis, call)
        if call.has_vector_gate:
            at = replace(at, call=basis.gated(basis.applied(at.call)))
            read = _sampled_reads(at, basis.weights)
        else:
            at = replace(at, call=call)
            read = _exact_reads(at, heads, self.basis)

        def collect() -> Sums:
            reads = read()
            z = (head_results(call) if call.z is None else at_least_fp32(call.z)).transpose(1, 2)
            gate = None if at.scales.gate is None else at.scales.gate.transpose(1, 2)
            write = head_squares(z if gate is None else z * gate, heads.grams).sqrt()
            at.show_tokens({"head_write": write})
            sums = {"write": at.total(write)}
            sums |= {name: at.total(part) for name, part in reads.variances.items()}
            if call.tokens.graph is None:
                parts = {"first": reads.first, "together": reads.together, "size": reads.size}
                sums |= {name: at.total(part) for name, part in parts.items()}
            state = call.compared_state
            if call.source_tokens is None and state is not None:
                x = real_queries(call, call.of_queries(state))
                square = torch.linalg.vector_norm(x, dim=-1).square()[:, None]
                sums |= {"square": at.total(square), "gain": at.total(reads.gain)}
                if x.shape[2] == heads.weights[0].W_O.shape[2]:
                    if heads.bias is not None:
                        z = z.addcmul(reads.bias_mass[..., None], heads.bias, value=-1)
                    alignment = heads.read_back(x).mul_(z if gate is None else z * gate).sum(-1)
                    sums |= {"alignment": at.total(alignment), "own": at.total(reads.mass * square)}
            return sums

        return collect

    def finish_sums(self, sums: FinalSums) -> dict[str, Tensor]:
        values = {"head_write": sums.mean("write")}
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
        variances = {}
        if "first" in sums and "size variance" in sums:
            variances["head_first_token_share"] = (
                sums["size variance"] * (sums["first"] / sums["size"] ** 2) ** 2
            )
        if "square" in sums and "gain variance" in sums:
            variances["head_gain"] = sums["gain variance"] / square**2
            variances["head_energy"] = variances["head_gain"] / 4
        return values | {key + SAMPLING_VARIANCE: part for key, part in variances.items() if key in values}
