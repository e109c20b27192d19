"""The pruning curve: the metric as more and more heads are ablated together, the least important first.

An order beats random ones on the inputs that it was chosen on even when the effects are pure noise. So half of the
inputs rank the heads, and the curve is measured on the other half. Each of those has random orders of its own, so that
an interval over the inputs also covers the luck of the draw.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
import xarray as xr
from jaxtyping import Bool, Float, Int
from torch import Tensor

from headwalk._typing import Indices
from headwalk.data.batches import Batch
from headwalk.edits import AblateHeads, Edit
from headwalk.edits.methods import with_unknown_z
from headwalk.edits.plan import Place
from headwalk.errors import InputError
from headwalk.record import AttentionCall, whole_numbers
from headwalk.record.hashing import mix
from headwalk.run.accumulator import Totals
from headwalk.run.loop import Step
from headwalk.run.sheet import Sheet, numbered
from headwalk.studies.circuits.replacements import Ablating
from headwalk.studies.circuits.tracing import CircuitExperiment
from headwalk.studies.conditions import Conditions
from headwalk.studies.experiment import per_input
from headwalk.tap.draft import Amend, HeadOutputs

_STEPS = 10


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class _Pruned(Edit):
    """An ablation of other heads in each input of one batch."""

    ablation: AblateHeads
    by_layer: Mapping[int, Bool[Tensor, "input head"]]

    def _description(self) -> str:
        return "Pruned()"

    def _own_points(self) -> tuple[str, ...]:
        return ("z",)

    def _edit_z(self, place: Place, z: HeadOutputs, call: AttentionCall) -> tuple[HeadOutputs, Amend]:
        tokens = call.tokens
        heads = self.by_layer[place.layer][tokens.input_places, : z.shape[2]]
        rows = heads.mT & place.queries(tokens)[:, None]
        if place.note(rows):
            z = self.ablation._ablated(z, place.layer, tokens, rows)
        return z, partial(with_unknown_z, self)


class Pruning(NamedTuple):
    """What a curve was asked for. `sizes` are numbers of heads, above 0 and rising; if empty, each tenth."""

    sizes: list[int]
    random_orders: int
    seed: int

    @classmethod
    def parse(
        cls,
        prune: bool | Indices,
        random_orders: int,
        seed: int,
        option: str = "prune",
        of: str = "heads to prune",
    ) -> "Pruning":
        has_numbers = prune is not True and not (isinstance(prune, list | tuple | range) and not prune)
        sizes = sorted(set(whole_numbers(prune, option)) - {0}) if has_numbers else []
        if prune is not True and (not sizes or sizes[0] < 0):
            raise InputError(f"{option} is True, or the numbers of {of}, such as [10, 20]; not {prune}.")
        if random_orders < 1:
            raise InputError(f"random_orders is at least 1, not {random_orders}.")
        return cls(sizes, random_orders, seed)

    def fitted(self, experiment: CircuitExperiment) -> "Pruning":
        heads = int(experiment.chosen.sum())
        sizes = self.sizes or sorted({round(heads * step / _STEPS) for step in range(_STEPS + 1)} - {0})
        if sizes[-1] > heads:
            raise InputError(f"prune asks for {sizes[-1]} heads, but there are only {heads} to prune.")
        return self._replace(sizes=sizes)


def _ranks(importance: Float[Tensor, "*order layer head"]) -> Float[Tensor, "*order layer head"]:
    """Each head's place from 0, the least important first. It is NaN for a head that has no importance."""
    places = importance.flatten(-2).argsort(stable=True).argsort().view(importance.shape)
    return places.double().where(~importance.isnan(), torch.nan)


def ranked(totals: Totals, seed: int) -> tuple[Float[Tensor, "layer head"], Int[Tensor, "held_out"]]:
    """The heads' ranks on half of the inputs, and the numbers of the others.

    A head's importance is the mean size of its effect. That serves whichever way the metric is better, and does not
    let a head's large effects on two inputs cancel.
    """
    effects = totals["effect"]
    if "patched" in totals:
        exact = totals["patched"] - totals["baseline"].view(-1, 1, 1, 1)
        effects = effects.where(exact.isnan(), exact)
    places = totals["baseline"].isfinite().nonzero()[:, 0]
    if len(places) < 2:
        raise InputError(
            "A pruning curve needs at least two inputs: half of them rank the heads, and it is measured on the rest."
        )
    # At random, since inputs often come sorted, or with their templates in turn.
    shuffled = places[mix(seed, totals.numbers[places].numpy()).argsort()]
    ranking, held_out = shuffled.tensor_split([len(places) // 2])
    return _ranks(effects[ranking, 0].abs().mean(0)), totals.numbers[held_out]


def _random_ranks(
    numbers: Int[Tensor, "batch"], order: int, seed: int, chosen: Bool[Tensor, "layer head"]
) -> Float[Tensor, "batch layer head"]:
    """They depend on an input's number, and not on the batch that it is in."""
    draws = mix(seed, order, numbers.numpy()[:, None], np.arange(chosen.numel())).astype(np.float64)
    return _ranks(torch.from_numpy(draws).view(-1, *chosen.shape).where(chosen, torch.nan))


def pruning_step(experiment: CircuitExperiment, ablating: Ablating, pruning: Pruning, totals: Totals) -> Step:
    """Fills the table `curves`, by size and order. The first order is the ranked one."""
    own_ranks, held_out = ranked(totals, pruning.seed)
    chosen, ablation = experiment.chosen, ablating.ablation

    def edits_of(pruned: Bool[Tensor, "batch layer head"]) -> list[Edit]:
        by_layer = {
            n: heads for n, heads in zip(experiment.layers, pruned.unbind(1), strict=True) if heads.any()
        }
        return [
            _Pruned(ablation=ablation, by_layer=by_layer, layers=list(by_layer), queries=ablation.queries)
        ]

    def step(batch: Batch, sheet: Sheet) -> None:
        reading, count = ablating.reading(batch)
        numbers = numbered(count, sheet.given_numbers, sheet.next_number)
        sheet.add_table("curves", len(numbers), len(pruning.sizes), 1 + pruning.random_orders)
        is_held_out = torch.isin(numbers, held_out)
        if not is_held_out.any():
            return
        orders = [_random_ranks(numbers, n, pruning.seed, chosen) for n in range(pruning.random_orders)]
        conditions = Conditions(experiment, batch, sheet, reading)
        for place, size in enumerate(pruning.sizes):
            # With every head pruned, all orders are the same.
            for order, ranks in enumerate([own_ranks] if size == chosen.sum() else [own_ranks, *orders]):
                conditions.add(
                    "curves",
                    (place, order),
                    edits_of((ranks < size) & is_held_out[:, None, None]),
                    lambda after: after.where(is_held_out, torch.nan),
                    name=f"{size} heads pruned in {'a random order' if order else 'order'}",
                )

    return step


def curve_arrays(totals: Totals, pruning: Pruning) -> xr.Dataset:
    """The keys of the curve, which begins at the held-out inputs' baseline, and `rank`."""
    ranks, held_out = ranked(totals, pruning.seed)
    curves = totals["curves"]
    baseline = totals["baseline"].where(torch.isin(totals.numbers, held_out), torch.nan)[:, None]
    pruned = torch.cat([baseline, curves[..., 0]], 1)
    random = torch.cat([baseline, curves[..., 1:].mean(-1)], 1)
    if pruning.sizes[-1] == (~ranks.isnan()).sum():
        random[:, -1] = pruned[:, -1]
    values = {
        "pruned": pruned,
        "random": random,
        "pruned_effect": pruned - baseline,
        "random_effect": random - baseline,
        "excess": pruned - random,
    }
    data = per_input(totals.numbers, values, heads_pruned=[0, *pruning.sizes])
    return data.assign(rank=(("layer", "head"), ranks.numpy()))
