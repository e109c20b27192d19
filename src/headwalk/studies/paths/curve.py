"""The curve of faithfulness: the metric when only the circuit of the largest so many paths is kept, for each size.

A circuit does well on the inputs that chose it even when the effects are pure noise. So half of the inputs rank the
paths, and the curve is measured on the other half. They rank by the estimates alone, since all inputs chose which
paths to verify.

Paths that are drawn at random hardly ever join up, and any circuit would beat them. So the control is a random circuit
that does join up, with as many paths.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
import xarray as xr
from jaxtyping import Bool
from torch import Tensor

from headwalk._typing import Indices
from headwalk.captures.stream import PathNames
from headwalk.data.batches import Batch
from headwalk.edits.rewiring import Rewiring
from headwalk.errors import InputError
from headwalk.record.hashing import mix
from headwalk.results.arrays import PER_INPUT
from headwalk.results.ratios import ratio_of_means
from headwalk.run.accumulator import Totals
from headwalk.run.loop import Step
from headwalk.run.sheet import Sheet, numbered
from headwalk.studies.circuits.findings import rounding_of_mean
from headwalk.studies.circuits.pruning import Pruning
from headwalk.studies.conditions import Conditions
from headwalk.studies.experiment import per_input
from headwalk.studies.paths.circuits import Pairs, Wiring, largest_first
from headwalk.studies.paths.estimates import PathExperiment
from headwalk.studies.paths.moments import HELD_OUT, RANKING, are_held_out, as_table

# By default each size is about three times the last, from this one up.
_SMALLEST = 10


class Curve(NamedTuple):
    """What a curve was asked for. `sizes` are numbers of paths, above 0 and rising."""

    sizes: list[int]
    random_orders: int
    seed: int

    @classmethod
    def parse(cls, curve: bool | Indices, random_orders: int, seed: int) -> "Curve":
        return cls(*Pruning.parse(curve, random_orders, seed, "curve", "paths to keep"))

    def fitted(self, names: PathNames) -> "Curve":
        paths = int(names.is_path.sum())
        usual = [_SMALLEST * 10**power * factor for power in range(len(str(paths))) for factor in (1, 3)]
        sizes = self.sizes or [size for size in usual if size < paths] or [paths]
        if sizes[-1] > paths:
            raise InputError(f"curve asks for {sizes[-1]} paths, but this model has only {paths}.")
        return self._replace(sizes=sizes)

    def ranked(self, names: PathNames, totals: Totals) -> list[Pairs]:
        """The circuit of each size."""
        if not all(
            half in totals.tallies and totals.tallies[half].count.any() for half in (RANKING, HELD_OUT)
        ):
            raise InputError(
                "A curve needs at least two inputs: half of them rank the paths, and it is measured on the rest."
            )
        order = largest_first(as_table(totals.tallies[RANKING].mean, names.is_path, torch.nan).numpy())
        wiring = Wiring(names.senders, names.receivers)
        return [order[wiring.circuit(order, size)] for size in self.sizes]

    def at_random(self, names: PathNames, ranked: list[Pairs]) -> Iterator[list[Pairs]]:
        """For each random order, a circuit as large as each of these."""
        wiring, paths = Wiring(names.senders, names.receivers), names.is_path.nonzero().numpy()
        for number in range(self.random_orders):
            order = paths[mix(self.seed, number, np.arange(len(paths))).argsort()]
            yield [order[wiring.circuit_of_size(order, len(own))] for own in ranked]


def _all_but(kept: Pairs, names: PathNames) -> Bool[Tensor, "sender receiver"]:
    patched = names.is_path.clone()
    patched[tuple(torch.from_numpy(kept).T)] = False
    return patched


def curve_step(experiment: PathExperiment, curve: Curve, totals: Totals) -> Step:
    """Fills the table `curves`, by size and order. The first order is the ranked one."""
    names = experiment.stream.names
    ranked = curve.ranked(names, totals)
    orders = [ranked, *curve.at_random(names, ranked)]
    masks = [[_all_but(kept, names) for kept in circuits] for circuits in orders]

    def step(batch: Batch, sheet: Sheet) -> None:
        source, _ = experiment.source_flow(batch)
        numbers = numbered(source.tokens.apart.size, sheet.given_numbers, sheet.next_number)
        sheet.add_table("curves", len(numbers), len(curve.sizes), len(orders))
        if not are_held_out(numbers, curve.seed).any():
            return
        conditions = Conditions(experiment, batch, sheet, experiment.reading(batch))
        for order, by_size in enumerate(masks):
            for place, patched in enumerate(by_size):
                conditions.add(
                    "curves",
                    (place, order),
                    [Rewiring(patched=patched, flow=source)],
                    lambda values: values,
                    name=f"{curve.sizes[place]} paths kept in {'a random order' if order else 'order'}",
                )

    return step


def with_curve(data: xr.Dataset, names: PathNames, curve: Curve, totals: Totals) -> xr.Dataset:
    """With the curve's keys, and any notes on them."""
    is_held_out = are_held_out(totals.numbers, curve.seed)
    curves = totals["curves"].where(is_held_out[:, None, None], torch.nan)
    values = {"kept": curves[..., 0], "random": curves[..., 1:].mean(-1)}
    data = data.assign(per_input(totals.numbers, values, size=curve.sizes).data_vars)
    kept, random, source, baseline = (
        data[key + PER_INPUT] for key in ("kept", "random", "source", "baseline")
    )
    gains = {"faithfulness": kept - source, "random_faithfulness": random - source, "excess": kept - random}
    ratios = {
        key: ratio_of_means(gain, baseline - source, rounding_of_mean(data)) for key, gain in gains.items()
    }
    arrays: dict[str, Any] = {"paths_kept": ("size", [len(own) for own in curve.ranked(names, totals)])}
    for key, ratio in ratios.items():
        arrays |= ratio.arrays(key)
    notes = list(data.attrs["notes"])
    if ratios["faithfulness"].is_undefined:
        notes.append(
            "The metric's mean is the same on the inputs and their sources, so faithfulness is not defined."
        )
    elif ratios["faithfulness"].is_unbounded:
        notes.append(
            "The metric does not clearly differ between the inputs and their sources, so faithfulness has no interval."
        )
    return data.assign(arrays).assign_attrs(notes=notes)
