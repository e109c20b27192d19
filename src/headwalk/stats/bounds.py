"""Upper bounds on any key's score, after Bismuth (arXiv 2610.19324).

The spread bound follows from the range of a row's scores. On a graph there are two more: one from how far attention
reaches, and one from the graph's symmetries. A bound below the bar for a sink proves that there is none.
"""

from collections.abc import Callable, Collection, Mapping
from typing import ClassVar

import torch
from jaxtyping import Float
from torch import Tensor

from headwalk._typing import Positions, checked
from headwalk.engine.graphs import locality_bounds, orbits
from headwalk.engine.reductions import ColumnSums, LogitRange, RowMass
from headwalk.engine.sinks import checked_threshold, sink_bar
from headwalk.record import AttentionCall
from headwalk.record.facts import Fact
from headwalk.stats.base import Statistic
from headwalk.stats.keys import NOT_NEGATIVE, SHARE, UP_TO_ONE, Key, Keys
from headwalk.stats.measurement import Measurement
from headwalk.stats.rows import RowChoice
from headwalk.stats.sinks import uniform_received
from headwalk.stats.sums import FinalSums, Sums

# A hook that zeroes an entry makes the range infinite.
_WIDEST = 1e4
_NOT_EQUIVARIANT = (
    "Some heads treat symmetric nodes differently, so their orbit_bound leaves those graphs out."
)
_ALLOWS = "A high bound allows a sink without showing one."
_RULES = (("spread", "the spread bound", "spread"), ("locality", "the locality bound", "locality"),
    ("orbit", "the orbit bound", "symmetry"), ("any", "each node's best bound", "any bound"))  # fmt: skip


class Bounds(Statistic):
    """Keys, per head: `logit_range`, `spread_bound`, and `spread_rules_out`.

    The last is 1 where the bound is so low that no key can be a sink, with `threshold` as for `Sinks`. A high bound
    says nothing: it allows a sink without showing one.

    On graphs there are also `locality_bound` and `orbit_bound`, each with its `_rules_out`, and
    `any_rules_out`, which takes the best bound for each node. `structure_rules_out` is what Bismuth counts: it takes
    for each node the better of the orbit bound and the locality bound at radii 0 to 3, and not the spread bound.
    """

    _question = "Could a sink form at all?"
    _keys: ClassVar[Keys] = {
        "logit_range": Key("head", "The mean range D_i of a row's scores", "Range of the scores",
            "The mean gap between a row's highest and lowest score.",
            "One very low score widens it as much as one very high.", NOT_NEGATIVE),
        "spread_bound": Key("head", "mean_i 1 / (1 + (n_i - 1) exp(-D_i)), where row i sees n_i keys",
            "Spread bound on a score", "No token can get more attention than this, given the scores' range.", _ALLOWS,
            UP_TO_ONE),
        "locality_bound": Key("head",
            "On graphs: max over nodes, min over r, of (r-hop ball's size + mass sent beyond r) / n",
            "Locality bound on a score", "No node can get more than this, given how far attention reaches.", _ALLOWS,
            UP_TO_ONE),
        "orbit_bound": Key("head", "On graphs: 1 / the smallest orbit of the automorphisms that keep every attribute",
            "Orbit bound on a score", "No node can get more than this, given the graph's symmetries.",
            "One node with no twin makes it 1.", UP_TO_ONE),
        **{f"{name}_rules_out": Key("head", f"1 if {bound} is too low for a sink", f"Sink ruled out by {words}",
            "The share of inputs in which the bound is too low for a sink.", _ALLOWS, SHARE)
            for name, bound, words in _RULES},
        "structure_rules_out": Key("head",
            "On graphs: 1 if at each node the orbit bound, or the locality bound at r ≤ 3, is too low for a sink",
            "Sink ruled out by the graph", "The share of inputs in which symmetry and locality leave no node that "
            "could be a sink.", _ALLOWS, SHARE),
    }  # fmt: skip

    @checked
    def __init__(
        self, *, threshold: float | None = None, prefix: str = "", queries: Positions | None = None
    ) -> None:
        super().__init__(prefix=prefix, queries=queries)
        self.threshold = checked_threshold(threshold)

    def _rows(self, call: AttentionCall, max_rows: int | None) -> RowChoice:
        # The graph's bounds compare every node with its twins and neighbours.
        return RowChoice(self.queries, max_rows, visits_all=_has_edges(call))

    def _takes_stack(self, call: AttentionCall) -> bool:
        return True

    def plan_sums(self, at: Measurement) -> Callable[[], Sums]:
        attention = at.call.attention
        ranges = at.sweep.shared(LogitRange)
        # A hook or an edit may leave a row with more than its full mass.
        may_gain = attention.features & {"given_pattern", "pattern_rewrites", "edge_pattern"}
        mass = at.sweep.shared(RowMass) if may_gain else None
        columns = None
        if _has_edges(at.call):
            columns = at.sweep.add(ColumnSums(attention, at.rows[:, None].float()))

        def collect() -> Sums:
            keys = ranges.keys.mT
            spread = torch.where(keys > 0, ranges.ends.sum(2).mT, 0).clamp(max=_WIDEST)
            most = 1 if mass is None else mass.mass.clamp(min=1)
            bound = torch.where(keys > 0, most / (1 + (keys - 1) * (-spread).exp()), 0)
            sums = {"range": at.total(spread), "spread": at.total(bound)}
            if self.threshold is None:
                sums["uniform"] = uniform_received(at)
            return sums if columns is None else sums | _graph_bounds(at, columns.sums[:, 0].cpu())

        return collect

    def finish_sums(self, sums: FinalSums) -> dict[str, Tensor]:
        values = {"logit_range": sums.mean("range"), "spread_bound": sums.mean("spread")}
        # By key, since each has a bar of its own.
        bounds = {"spread": values["spread_bound"][..., None]}
        if "locality" in sums:
            is_equivariant = sums["equivariant"] > 0
            locality = sums.mean("locality").clamp(max=1)
            orbit = sums["orbit"].where(is_equivariant[..., None], 1)
            values["locality_bound"] = locality.amax(-1)
            values["orbit_bound"] = sums["orbit"].amax(-1).where(is_equivariant, torch.nan)
            bounds["locality"] = locality
            bounds["orbit"] = orbit
            bounds["any"] = torch.minimum(torch.minimum(locality, orbit), bounds["spread"])
            bounds["structure"] = torch.minimum(sums.mean("near"), orbit)
        chance = sums.mean("uniform") if self.threshold is None else None
        for name, bound in bounds.items():
            is_low = bound <= sink_bar(self.threshold, chance)
            if chance is not None:
                # No row sees such a key, as with padding.
                is_low |= chance == 0
            values[f"{name}_rules_out"] = is_low.all(-1).to(bound).where(sums.rows[:, None] > 0, torch.nan)
        return values

    def _notes(self, lengths: Mapping[int, int], facts: Collection[Fact]) -> list[str]:
        return [_NOT_EQUIVARIANT] if Fact("note", _NOT_EQUIVARIANT) in facts else []


def _has_edges(call: AttentionCall) -> bool:
    return call.tokens.graph is not None and call.tokens.graph.edges is not None


def _graph_bounds(at: Measurement, received: Float[Tensor, "batch head key"]) -> Sums:
    attention, tokens, graph = at.call.attention, at.call.tokens, at.call.tokens.graph
    assert graph is not None
    first = at.once(("orbits", graph), lambda: orbits(graph, tokens.real))
    sizes = torch.zeros_like(first).scatter_add(1, first, torch.ones_like(first)).gather(1, first)
    # The bound rests on equal scores within an orbit, so that is checked rather than assumed.
    gaps = (received - received.gather(2, first[:, None].expand_as(received))).abs()
    equivariant = (gaps <= 1e-3 * received + 1e-6).all(-1)
    if not equivariant.all():
        at.note(Fact("note", _NOT_EQUIVARIANT))
    real = tokens.real[:, None]
    locality, near = locality_bounds(attention, graph, at.rows) * real
    sums = {
        "locality": locality,
        "near": near,
        "orbit": (real / sizes[:, None].double()).expand_as(received),
        "equivariant": equivariant,
    }
    return {name: part.to(at.row_count) for name, part in sums.items()}
