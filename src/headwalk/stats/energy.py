"""How well a layer's transported messages agree with the tokens that receive them."""

from collections.abc import Callable
from typing import ClassVar

from torch import Tensor

from headwalk.engine.energy import PendingEnergy, energy_grams, energy_weights, real_keys
from headwalk.engine.reductions import Spread
from headwalk.stats.base import ONE_CONVENTION, Key, Keys, StreamedStatistic
from headwalk.stats.measurement import Measurement, Sums


class Energy(StreamedStatistic):
    """Keys: `connection_energy`, `dirichlet_energy`, `transport_gain` and `transport_alignment`.

    An untrained layer sits near 0.5. These depend on how the weights are parametrised, such as whether
    norms are folded, so compare them only under one convention.
    """

    _command = "energy"
    _keys: ClassVar[Keys] = {
        "connection_energy": Key("layer", "Σ_ij A_ij ‖x_i - x_j O_ij‖² / 2N †", "Connection energy",
            "Low where transported messages agree with the token that receives them; near 0.5 untrained.",
            ONE_CONVENTION),
        "dirichlet_energy": Key("layer", "The same with O = I †", "Dirichlet energy",
            "Low where tokens attend to states like their own.", "It ignores what the layer does to those states."),
        "transport_gain": Key("layer", "Σ_ij A_ij ‖x_j O_ij‖² / N †", "Transport gain",
            "The squared size of the transported messages, relative to the states.", ONE_CONVENTION),
        "transport_alignment": Key("layer", "Σ_i ⟨x_i, y_i⟩ / HN †", "Transport alignment",
            "Positive where the layer's output points along its input.", ONE_CONVENTION),
    }  # fmt: skip

    def _plan(self, at: Measurement) -> Callable[[], Sums]:
        call = at.call
        energy_weights(call)
        assert call.x is not None
        if "energy" not in at.for_call:
            grams = at.with_earlier_keys("grams", energy_grams(call, at.sweep, call.tokens.new))
            pending = PendingEnergy(call, at.sweep, grams)
            spread = at.sweep.add(Spread(call.attention, at.with_earlier_keys("x", real_keys(call, call.x))))
            at.for_call["energy"] = pending, spread
        pending, spread = at.for_call["energy"]

        def collect() -> Sums:
            terms = pending.terms()
            parts = {name: getattr(terms, name) for name in ("square", "energy", "gain", "alignment")}
            return {name: at.total(part) for name, part in (parts | {"spread": spread.spread}).items()}

        return collect

    def _values(self, sums: Sums) -> dict[str, Tensor]:
        square = sums["square"].where(sums["square"] > 0, float("nan"))
        return {
            "connection_energy": sums["energy"] / (2 * square),
            "dirichlet_energy": sums["spread"] / (2 * square),
            "transport_gain": sums["gain"] / square,
            "transport_alignment": sums["alignment"] / square,
        }
