"""Which conditions of a classical connection Laplacian a layer meets."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from headwalk._typing import Positions, checked
from headwalk.engine.energy import energy_weights
from headwalk.engine.reductions import RowSums
from headwalk.engine.reversal import Reversal
from headwalk.engine.stationary import stationary_measures
from headwalk.engine.tiles import Tile
from headwalk.errors import InputError, UnsupportedModelError
from headwalk.geometry.reversal_forms import bilinear, own_products, round_trip_form, round_trip_traces
from headwalk.stats.base import StreamedStatistic
from headwalk.stats.step import Step, Sums

_TERMS = ("norm", "crossed", "imbalance", "two_way", "transpose", "inverse")
_CAUSAL = "its walk is causal, so it has no reverse edges and no positive stationary measure"
_UNDEFINED = "undefined Laplacian defect "


class Laplacian(StreamedStatistic):
    """Keys: `reversibility_defect`, `transpose_defect`, `inverse_defect` and `skew_share`.

    `is_reversible`, `is_transpose_consistent`, `is_inverse_consistent` and `is_laplacian` are the shares of
    inputs within `tol`, and `report["laplacian_verdict"]` puts them in words. A causal walk has no reverse
    edges, so its defects are NaN and it passes nothing. `skew_share` can be positive for a true Laplacian.
    """

    @checked
    def __init__(self, *, tol: float = 1e-3, prefix: str = "", queries: Positions | None = None) -> None:
        super().__init__(prefix=prefix, queries=queries)
        if not 0 <= tol < float("inf"):
            raise InputError(f"tol is a finite number of at least 0, not {tol}.")
        self.tol = float(tol)

    def _settings(self) -> dict[str, Any]:
        return {"tol": self.tol}

    def _plan(self, step: Step) -> Callable[[], Sums]:
        attention, weights = step.call.attention, energy_weights(step.call)
        causal = attention.visibility.after == 0
        if step.call.tokens.past and not causal:
            raise UnsupportedModelError(
                "Laplacian needs a bidirectional layer's whole input in one forward call."
            )
        K, J, width = weights.derived(own_products), weights.derived(round_trip_traces), weights.W_O.shape[2]
        measure, reasons = (None, [_CAUSAL] * len(step.rows)) if causal else stationary_measures(attention)
        step.facts.update(f"{_UNDEFINED}{step.layer} {reason}" for reason in reasons if reason)
        reversal = None if causal else Reversal(attention)
        slots = torch.arange(attention.shape[3], device=attention.device).expand(len(step.rows), -1)

        def terms(tile: Tile) -> Tensor:
            norm = bilinear(tile.pattern, K, tile.pattern)
            if reversal is None or measure is None:
                own = (
                    tile.of_rows(slots[:, attention.visibility.offset :])[..., None]
                    == tile.of_keys(slots)[:, None]
                )
                loops = (tile.pattern * own[:, None]).sum(-1, keepdim=True)
                parts = torch.stack([norm.sum(-1), bilinear(loops, J, loops)[..., 0]], -1)
                return torch.nn.functional.pad(parts, (0, len(_TERMS) - 2))
            back = reversal.of(tile)
            flow = tile.of_rows(measure)[..., None] * tile.walk - tile.of_keys(measure)[
                :, None
            ] * back.pattern.mean(1)
            sizes, trace = (
                bilinear(tile.shares, K, tile.shares) + bilinear(back.shares, K, back.shares),
                bilinear(tile.shares, J, back.shares),
            )
            trip = weights.derived(round_trip_form).evaluate(
                *(w.permute(0, 2, 3, 1).flatten(0, 2) for w in (tile.shares, back.shares))
            )
            two_way = (tile.walk * back.is_edge).to(norm)
            defects = (
                (sizes - 2 * trace) / sizes.clamp(min=1e-300),
                (trip.view(trace.shape).to(trace) - 2 * trace) / width + 1,
            )
            plain = [norm, bilinear(tile.pattern, J, back.pattern), flow.clamp(min=0).to(norm), two_way]
            return torch.stack(
                [part.sum(-1) for part in (*plain, *(two_way * d.clamp(min=0) for d in defects))], -1
            )

        rows = step.sweep.add(RowSums(attention, terms, len(_TERMS)))
        solved = step.row_count * torch.tensor([reason is None for reason in reasons], device="cpu").to(
            step.row_count
        )
        return lambda: {
            "solved": solved,
            "rows": step.row_count,
            **dict(zip(_TERMS, step.total(rows.sums.mT).T, strict=True)),
        }

    def _values(self, sums: Sums) -> dict[str, Tensor]:
        defects = {
            "reversibility_defect": sums["imbalance"].where(sums["solved"] > 0, torch.nan),
            "transpose_defect": sums["transpose"] / sums["two_way"],
            "inverse_defect": sums["inverse"] / sums["two_way"],
        }
        passes = torch.stack([defect <= self.tol for defect in defects.values()])
        counts = torch.where(sums["rows"] > 0, 1, torch.nan).to(sums["norm"])
        names = ("is_reversible", "is_transpose_consistent", "is_inverse_consistent", "is_laplacian")
        return {
            **defects,
            "skew_share": ((sums["norm"] - sums["crossed"]) / (2 * sums["norm"])).clamp(min=0),
            **{name: passed * counts for name, passed in zip(names, (*passes, passes.all(0)), strict=True)},
        }

    def _notes(self, lengths: Mapping[int, int], facts: set[str]) -> list[str]:
        layers: dict[str, list[int]] = {}
        for fact in sorted(fact for fact in facts if fact.startswith(_UNDEFINED)):
            layer, reason = fact.removeprefix(_UNDEFINED).split(" ", 1)
            layers.setdefault(reason, []).append(int(layer))
        return [
            f"In layers {sorted(numbers)}, an input has a NaN defect and counts as not reversible: {reason}."
            for reason, numbers in layers.items()
        ]
