"""How well a layer's transported messages agree with the tokens that receive them.

The energy expands into three terms: the states' own sizes, the messages' sizes (the gain), and their inner product (the
alignment). The alignment comes from the layer's output, so only the gain needs the sweep. Under a vector gate it is
sampled.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import ClassVar

import torch
from torch import Tensor

from headwalk._typing import Positions, checked, one_of
from headwalk.engine.basis import BASES, Basis
from headwalk.engine.edge_sample import drawn_squares
from headwalk.engine.energy import PendingEnergy, energy_weights
from headwalk.engine.messages import real_keys
from headwalk.engine.reductions import MessageGain, Spread
from headwalk.record import AttentionCall
from headwalk.select import Selection
from headwalk.stats.base import Statistic
from headwalk.stats.keys import ANY, NOT_NEGATIVE, Key, Keys
from headwalk.stats.measurement import Measurement
from headwalk.stats.sums import FinalSums, Sums
from headwalk.transport.tally import SAMPLING_VARIANCE


class Energy(Statistic):
    """Keys: `connection_energy`, `dirichlet_energy`, `transport_gain` and `transport_alignment`.

    With full rows the connection energy is (1 + gain) / 2 - alignment. Most layers' messages are small beside the
    stream, so it lies near 0.5, and the gain and the alignment say more. Under a vector gate the gain, and so the
    connection energy, comes from up to 512 edges of each input, and the report gives the sampling error.

    Args:
        basis: As for `Transport`.
        keys: Sum only over the edges to these keys, such as `slice(1, None)` to leave out a first-token sink. Nothing
            is renormalised, so a set of keys and its complement add up to the whole. An input with none of them
            is left out.
    """

    _question = "Do the messages agree with the tokens that receive them?"
    _keys: ClassVar[Keys] = {
        "connection_energy": Key("layer", "Σ_ij A_ij ‖x_i - x_j O_ij‖² / 2N †", "Connection energy",
            "Low where transported messages agree with the token that receives them.",
            "It is near 0.5 wherever the messages are small, whichever way they point.", NOT_NEGATIVE),
        "dirichlet_energy": Key("layer", "The same with O = I †", "Dirichlet energy",
            "Low where tokens attend to states like their own.", "It ignores what the layer does to those states.",
            NOT_NEGATIVE),
        "transport_gain": Key("layer", "Σ_ij A_ij ‖x_j O_ij‖² / N †", "Transport gain",
            "The squared size of the transported messages, relative to the states.",
            "It is large where the stream is still small, as in a first layer.", NOT_NEGATIVE),
        "transport_alignment": Key("layer", "Σ_i ⟨x_i, y_i⟩ / HN †", "Transport alignment",
            "Positive where the layer's output points along its input.",
            "It grows with the size of the messages, so read it beside the gain.", ANY),
    }  # fmt: skip
    _needs_weights = True

    @checked
    def __init__(
        self,
        *,
        basis: str = "residual",
        keys: Positions | None = None,
        prefix: str = "",
        queries: Positions | None = None,
    ) -> None:
        super().__init__(prefix=prefix, queries=queries)
        self.keys = None if keys is None else Selection.parse_keys(keys, "keys")
        self.basis = one_of(basis, "basis", *BASES)

    def _add_reductions(
        self, at: Measurement, basis: Basis
    ) -> tuple[AttentionCall, PendingEnergy, MessageGain | None, Spread]:
        """What every `Energy` with this basis and sweep shares. The call is in that basis. A sampled gain is None."""
        scales = at.scales
        if at.call.has_vector_gate:
            call = basis.applied(at.call)
            gain = None
        else:
            call = basis.uncentred(at.call)
            grams = at.with_earlier_keys(f"{self.basis} grams", lambda: basis.grams(call, at.sweep))
            gain = at.sweep.add(MessageGain(call.attention, grams, scales.gate))
        state, own = call.compared_state, at.call.compared_state
        assert state is not None and own is not None
        # In the model's own dtype, which the fused kernels multiply fastest.
        x = at.with_earlier_keys(f"{self.basis} x", lambda: real_keys(call, state.to(own.dtype)))
        spread = at.sweep.add(Spread(call.attention, x))
        return call, PendingEnergy(call, at.sweep, scales), gain, spread

    def _takes_stack(self, call: AttentionCall) -> bool:
        # Gains are folded into a copy of W_O, and a stack would hold every layer's at once.
        copies_weights = self.basis == "residual" and not isinstance(call.frame, str) and call.frame.has_gains
        return self.keys is None and not call.has_vector_gate and not copies_weights

    def plan_sums(self, at: Measurement) -> Callable[[], Sums]:
        # This refuses a layer that has no energy.
        energy_weights(at.call)
        basis = at.basis(self.basis)
        at = at.of_keys(self.keys)
        sample = at.sample_edges(lambda tile: tile.walk[:, None]) if at.call.has_vector_gate else None
        call, pending, exact, spread = at.in_layer(
            ("energy", self.basis, at.sweep), lambda: self._add_reductions(at, basis)
        )

        def collect() -> Sums:
            sums = {}
            if (keys := self.keys) is not None:
                # Only whether an input has any of them matters.
                name = "chosen keys", keys, at.call.key_tokens
                sums["keys"] = at.per_input(name, lambda: at.choose_keys(keys.in_any_zone).sum(-1))
            if sample is None:
                assert exact is not None
                gain = basis.scaled(exact.gain, 2)
            else:
                edges = sample.edges
                drawn = drawn_squares(call, at.scales, edges, with_bias=False) * edges.weight
                drawn = basis.scaled_edges(drawn, edges, 2)
                gain = sample.sums(drawn)[:, 0].to(drawn.dtype).to(drawn.device)
                sums["variance"] = at.total(sample.covariances(drawn, drawn))
            terms = pending.terms(gain, basis.centres)
            terms = replace(terms, alignment=basis.scaled(terms.alignment))
            parts = terms.square, terms.energy, spread.spread, terms.gain, terms.alignment
            return sums | {"terms": at.total(torch.stack([part.to(terms.square.dtype) for part in parts], 1))}

        return collect

    def finish_sums(self, sums: FinalSums) -> dict[str, Tensor]:
        square, terms = sums["terms"][:, :1], sums["terms"][:, 1:]
        square = square.where(square > 0, torch.nan)
        if "keys" in sums:
            square = square.where(sums["keys"][:, None] > 0, torch.nan)
        energy, spread, gain, alignment = (terms / square).unbind(1)
        values = {
            "connection_energy": energy / 2,
            "dirichlet_energy": spread / 2,
            "transport_gain": gain,
            "transport_alignment": alignment,
        }
        if "variance" in sums:
            variance = (sums["variance"] / square**2)[:, 0]
            values["connection_energy" + SAMPLING_VARIANCE] = variance / 4
            values["transport_gain" + SAMPLING_VARIANCE] = variance
        return values
