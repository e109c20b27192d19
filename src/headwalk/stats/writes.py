"""What each head writes, and how much of that comes from the first token."""

from collections.abc import Callable, Collection
from dataclasses import replace
from typing import Any, ClassVar

import torch
from torch import Tensor

from headwalk._typing import Positions, checked, one_of
from headwalk.engine.basis import BASES
from headwalk.engine.energy import real_queries
from headwalk.engine.routing import head_results
from headwalk.stats.base import NO_FIRST_NODE, StreamedStatistic
from headwalk.stats.head_reads import exact_reads, sampled_reads
from headwalk.stats.keys import ANY, NOT_NEGATIVE, SHARE, Key, Keys
from headwalk.stats.measurement import Fact, Measurement
from headwalk.stats.sums import Sums
from headwalk.transport.messages import head_grams, head_squares
from headwalk.transport.ov import is_absent, per_head
from headwalk.transport.precision import at_least_fp32
from headwalk.transport.tally import SAMPLING_VARIANCE

_NO_FIRST = Fact("note", NO_FIRST_NODE)
_NO_STATES = Fact(
    "note",
    "Cross-attention has no head_gain, and neither it nor a layer whose output has another width than its input has "
    "head_alignment or head_energy.",
)


class HeadWrites(StreamedStatistic):
    """Keys: `head_write`, `head_first_token_share`, `head_gain`, `head_alignment` and `head_energy` per head, and
    `first_token_cancellation` per layer.

    The write, the share and the cancellation include the value bias. The other three are `Energy`'s terms for one head.
    Under a vector gate the share, the gain and the energy come from sampled edges, with a sampling error.

    Args:
        basis: As for `Transport`. In the residual basis, a write has the size at which the next norm would see it.
    """

    _command = "headwrites"
    _question = "Which tokens and heads supply the output?"
    _keys: ClassVar[Keys] = {
        "head_write": Key("head", "mean_i ‖z^h_i W_O^h‖", "Size of a head's write",
            "The mean norm of what a head adds to the stream.", "It does not show whether anything later reads it.",
            NOT_NEGATIVE),
        "head_first_token_share": Key("head", "Σ_i A^h_i0 ‖m^h_0‖ / Σ_ij A^h_ij ‖m^h_j‖",
            "A head's messages from the first token", "The first token's share of the sizes of a head's messages.",
            "Other heads may cancel that message.", SHARE),
        "head_gain": Key("head", "Σ_ij A^h_ij ‖x_j M_h‖² / N", "Gain of a head",
            "The squared size of a head's messages, relative to the states.",
            "It is large where the stream is still small, as in a first layer.", NOT_NEGATIVE),
        "head_alignment": Key("head", "Σ_ij A^h_ij ⟨x_i, x_j M_h⟩ / N", "Alignment of a head",
            "Positive where a head writes along the state that receives it.",
            "It grows with the size of the messages, so read it beside the gain.", ANY),
        "head_energy": Key("head", "Σ_ij A^h_ij ‖x_i - x_j M_h‖² / 2N", "Energy of a head",
            "Low where a head's messages agree with the token that receives them.",
            "It is near 0.5 wherever the messages are small, whichever way they point.", NOT_NEGATIVE),
        "first_token_cancellation": Key("layer", "1 - Σ_i ‖Σ_h A^h_i0 m^h_0‖ / Σ_i Σ_h A^h_i0 ‖m^h_0‖",
            "Cancellation of the first token", "Near 1 where the heads' messages from the first token cancel.",
            "H unrelated messages of one size already give about 1 - 1/√H.", SHARE),
    }  # fmt: skip

    @checked
    def __init__(
        self, *, basis: str = "residual", prefix: str = "", queries: Positions | None = None
    ) -> None:
        super().__init__(prefix=prefix, queries=queries)
        one_of(basis, "basis", *BASES)
        self.basis = basis

    def _settings(self) -> dict[str, Any]:
        return {"basis": self.basis}

    def _plan(self, at: Measurement) -> Callable[[], Sums]:
        basis = at.basis(self.basis)
        call = basis.gated(basis.applied(at.call))
        at, weights = replace(at, call=call), basis.weights
        read = sampled_reads(at, weights) if call.has_vector_gate else exact_reads(at, weights, self.basis)

        def collect() -> Sums:
            reads, gate = read(), at.scales.gate
            z = (head_results(call) if call.z is None else at_least_fp32(call.z)).transpose(1, 2)
            gate = None if gate is None else gate.transpose(1, 2)
            write = head_squares(z if gate is None else z * gate, weights.derived(head_grams)).sqrt()
            at.show_tokens({"head_write": write})
            sums = {"write": at.total(write), "rows": at.row_count[:, None]}
            sums |= {name: at.total(part) for name, part in reads.variances.items()}
            if call.tokens.graph is None:
                parts = {"first": reads.first, "together": reads.together, "size": reads.size}
                sums |= {name: at.total(part) for name, part in parts.items()}
            else:
                at.facts.add(_NO_FIRST)
            if call.source_tokens is None and (state := call.compared_state) is not None:
                x = real_queries(call, call.of_queries(state))
                square = torch.linalg.vector_norm(x, dim=-1).square()[:, None]
                sums |= {"square": at.total(square), "gain": at.total(reads.gain)}
                if x.shape[2] == weights.W_O.shape[2]:
                    back = (x @ at_least_fp32(weights.W_O).flatten(0, 1).T).unflatten(2, (weights.heads, -1))
                    if not is_absent(weights.b_V):
                        bias = per_head(weights.b_V, weights.heads)[:, None]
                        z = z.addcmul(reads.bias_mass[..., None], bias, value=-1)
                    alignment = back.transpose(1, 2).mul_(z if gate is None else z * gate).sum(-1)
                    sums |= {"alignment": at.total(alignment), "own": at.total(reads.mass * square)}
            at.facts.update([_NO_STATES] * ("alignment" not in sums))
            return sums

        return collect

    def _values(self, sums: Sums) -> dict[str, Tensor]:
        values, variances = {"head_write": sums["write"] / sums["rows"]}, {}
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
        if "first" in sums and "size variance" in sums:
            variances["head_first_token_share"] = (
                sums["size variance"] * (sums["first"] / sums["size"] ** 2) ** 2
            )
        if "square" in sums and "gain variance" in sums:
            variances["head_gain"] = sums["gain variance"] / square**2
            variances["head_energy"] = variances["head_gain"] / 4
        return values | {key + SAMPLING_VARIANCE: part for key, part in variances.items() if key in values}

    def _left_out(self, facts: Collection[Fact]) -> dict[str, str]:
        reasons = {"head_first_token_share": _NO_FIRST, "head_energy": _NO_STATES}
        return {key: fact.value for key, fact in reasons.items() if fact in facts}
