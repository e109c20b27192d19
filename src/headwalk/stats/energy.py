"""How well a layer's transported messages agree with the tokens that receive them."""

from collections.abc import Callable

from torch import Tensor

from headwalk.engine.energy import PendingEnergy, energy_grams, energy_weights
from headwalk.engine.reductions import Spread
from headwalk.stats.base import StreamedStatistic
from headwalk.stats.step import Step, Sums


class Energy(StreamedStatistic):
    """Keys: `connection_energy`, `dirichlet_energy`, `transport_gain` and `transport_alignment`.

    An untrained layer sits near 0.5. These depend on how the weights are parametrised, such as whether
    norms are folded, so compare them only under one convention.
    """

    def _plan(self, step: Step) -> Callable[[], Sums]:
        call = step.call
        energy_weights(call)
        if "energy" not in step.for_call:
            grams = step.with_earlier_keys("grams", energy_grams(call, step.sweep, call.tokens.new))
            pending = PendingEnergy(call, step.sweep, grams)
            spread = step.sweep.add(Spread(call.attention, step.with_earlier_keys("x", pending.x)))
            step.for_call["energy"] = pending, spread
        pending, spread = step.for_call["energy"]

        def collect() -> Sums:
            terms = pending.terms()
            parts = {
                "square": terms.square,
                "energy": terms.energy,
                "spread": spread.spread,
                "gain": terms.gain,
                "alignment": terms.alignment,
            }
            return {name: step.total(part) for name, part in parts.items()}

        return collect

    def _values(self, sums: Sums) -> dict[str, Tensor]:
        square = sums["square"].where(sums["square"] > 0, float("nan"))
        return {
            "connection_energy": sums["energy"] / (2 * square),
            "dirichlet_energy": sums["spread"] / (2 * square),
            "transport_gain": sums["gain"] / square,
            "transport_alignment": sums["alignment"] / square,
        }
