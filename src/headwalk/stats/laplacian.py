"""Which conditions of a classical connection Laplacian a layer meets.

Each condition compares an edge with its reverse, so every tile is set beside the tile of its reversed edges. The
transports enter only through quadratic forms in the heads' shares, so none is built.
"""

from collections.abc import Callable, Collection, Mapping
from typing import ClassVar

import torch
from torch import Tensor

from headwalk._typing import Positions, checked
from headwalk.engine.energy import square_weights
from headwalk.engine.reversibility import Reversal, stationary_measures
from headwalk.engine.tiles import Tile
from headwalk.errors import InputError, UnsupportedModelError
from headwalk.record import AttentionCall
from headwalk.record.facts import Fact, layers_by_value
from headwalk.stats.base import Statistic
from headwalk.stats.keys import NOT_NEGATIVE, SHARE, UP_TO_ONE, Key, Keys, Range
from headwalk.stats.measurement import Measurement
from headwalk.stats.rows import RowChoice
from headwalk.stats.sums import FinalSums, Sums
from headwalk.transport.forms import bilinear
from headwalk.transport.precision import fp64
from headwalk.transport.round_trips import round_trips, self_loops

_TERMS = ("norm", "crossed", "imbalance", "two_way", "transpose", "inverse")
_CAUSAL = "its walk is causal, so it has no reverse edges and no positive stationary measure"
_UNDEFINED = "undefined Laplacian defect"
_NOT_CAUSAL = "It is NaN on causal layers, which have no reverse edges."
_PASSING = "It counts inputs within the tolerance, and does not show how near the others come."


class Laplacian(Statistic):
    """Keys: `reversibility_defect`, `transpose_defect`, `inverse_defect` and `skew_share`.

    `is_reversible`, `is_transpose_consistent`, `is_inverse_consistent` and `is_laplacian` are the shares of
    inputs within `tol`, and `report["laplacian_verdict"]` puts them in words. A causal walk has no reverse
    edges, so its defects are NaN and it passes nothing. `skew_share` can be positive for a true Laplacian.
    """

    _question = "Is the layer a connection Laplacian?"
    _keys: ClassVar[Keys] = {
        "reversibility_defect": Key("layer", "½ Σ_ij abs(π_i A_ij - π_j A_ji)", "Reversibility defect",
            "Zero where the walk's flow is the same in both directions.", _NOT_CAUSAL, UP_TO_ONE),
        "transpose_defect": Key("layer", "The mean of ‖O_ij - O_jiᵀ‖² / (‖O_ij‖² + ‖O_ji‖²)", "Transpose defect",
            "Zero where each reverse edge carries the transposed transport.", _NOT_CAUSAL, Range(0, 2)),
        "inverse_defect": Key("layer", "The mean of ‖O_ij O_ji - I‖² / d", "Inverse defect",
            "Zero where going along an edge and back changes nothing.",
            "It sits near 1 for any small transport, and is NaN on causal layers.", NOT_NEGATIVE),
        "skew_share": Key("layer", "‖(T - Tᵀ) / 2‖² / ‖T‖²", "Skew share of the operator",
            "Zero for a symmetric operator and near 0.5 for a one-way one.",
            "A true Laplacian can have a positive share.", SHARE),
        "is_reversible": Key("layer", "1 if the reversibility defect is within `tol`", "Inputs with a reversible walk",
            "1 where every input's walk is reversible.", _PASSING, SHARE),
        "is_transpose_consistent": Key("layer", "The same for the transpose defect",
            "Inputs passing the transpose test", "1 where reverse edges carry transposes.", _PASSING, SHARE),
        "is_inverse_consistent": Key("layer", "The same for the inverse defect", "Inputs passing the inverse test",
            "1 where reverse edges carry inverses.", _PASSING, SHARE),
        "is_laplacian": Key("layer", "1 if all three are", "Inputs passing all three tests",
            "1 where the layer is a connection Laplacian.", _PASSING, SHARE),
    }  # fmt: skip
    _needs_weights = True

    @checked
    def __init__(self, *, tol: float = 1e-3, prefix: str = "", queries: Positions | None = None) -> None:
        super().__init__(prefix=prefix, queries=queries)
        if not 0 <= tol < float("inf"):
            raise InputError(f"tol is a finite number of at least 0, not {tol}.")
        self.tol = float(tol)

    def _rows(self, call: AttentionCall, max_rows: int | None) -> RowChoice:
        # Reverse edges and the stationary measure need every row.
        return RowChoice(self.queries, max_rows, visits_all=call.attention.visibility.after != 0)

    def plan_sums(self, at: Measurement) -> Callable[[], Sums]:
        attention = at.call.attention
        weights = square_weights(at.call)
        causal = attention.visibility.after == 0
        if at.call.tokens.past and not causal:
            raise UnsupportedModelError(
                "Laplacian needs a bidirectional layer's whole input in one forward call."
            )
        forms = weights.derived(self_loops if causal else round_trips)
        width = weights.W_O.shape[2]
        measure, reasons = (None, [_CAUSAL] * len(at.rows)) if causal else stationary_measures(attention)
        at.note(*(Fact(_UNDEFINED, reason, at.layer) for reason in reasons if reason))
        reversal = None if causal else Reversal(attention)
        slots = torch.arange(attention.shape[3], device=attention.device).expand(len(at.rows), -1)

        def terms(tile: Tile) -> Tensor:
            if reversal is None or measure is None:
                # Only a row's sum is wanted, so its keys are added up before the form is applied.
                rows = tile.pattern.transpose(1, 2)
                grams = fp64(rows @ rows.mT)
                norm = (grams * forms.products.to(grams)).sum((2, 3))
                own = tile.of_rows(attention.visibility.on(attention.device, "own"))[..., None]
                is_loop = (own == tile.of_keys(slots)[:, None]).to(attention.dtype)
                loops = (rows @ is_loop[..., None]).transpose(1, 2)
                parts = torch.stack([norm, bilinear(loops, forms.traces, loops)[..., 0]], 1)
                return torch.nn.functional.pad(parts, (0, 0, 0, len(_TERMS) - 2))
            back = reversal.of(tile)
            flow = tile.of_rows(measure)[..., None] * tile.walk - tile.of_keys(measure)[:, None] * back.walk
            by_head = (shares.transpose(0, 1).flatten(1) for shares in (tile.shares, back.shares))
            size, size_back, trace, trip = forms.evaluate(*by_head).unflatten(1, flow.shape)
            sizes = size + size_back
            defects = (sizes - 2 * trace) / sizes.clamp(min=1e-300), (trip - 2 * trace) / width + 1
            # An edge's attention in each head is its shares times this total.
            total, total_back = (weights.heads * walk.to(size) for walk in (tile.walk, back.walk))
            two_way = (tile.walk * back.is_edge).to(size)
            by_edge = [total**2 * size, total * total_back * trace, flow.clamp(min=0).to(size), two_way]
            by_edge += [two_way * defect.clamp(min=0) for defect in defects]
            return torch.stack([part.sum(-1) for part in by_edge], 1)

        by_row = at.row_sums(terms, shape=(len(_TERMS),), additive=True)
        solved = at.row_count * at.per_input(
            ("solved", *reasons), lambda: torch.tensor([reason is None for reason in reasons], device="cpu")
        )
        return lambda: {"solved": solved, **dict(zip(_TERMS, at.total(by_row()).T, strict=True))}

    def finish_sums(self, sums: FinalSums) -> dict[str, Tensor]:
        defects = {
            "reversibility_defect": sums["imbalance"].where(sums["solved"] > 0, torch.nan),
            "transpose_defect": sums["transpose"] / sums["two_way"],
            "inverse_defect": sums["inverse"] / sums["two_way"],
        }
        passes = torch.stack([defect <= self.tol for defect in defects.values()])
        counts = torch.where(sums.rows > 0, 1, torch.nan).to(sums["norm"])
        names = ("is_reversible", "is_transpose_consistent", "is_inverse_consistent", "is_laplacian")
        return {
            **defects,
            "skew_share": ((sums["norm"] - sums["crossed"]) / (2 * sums["norm"])).clamp(min=0),
            **{name: passed * counts for name, passed in zip(names, (*passes, passes.all(0)), strict=True)},
        }

    def _notes(self, lengths: Mapping[int, int], facts: Collection[Fact]) -> list[str]:
        return [
            f"In layers {numbers}, an input has a NaN defect and counts as not reversible: {reason}."
            for reason, numbers in layers_by_value(_UNDEFINED, facts).items()
        ]
