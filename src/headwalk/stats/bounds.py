"""Upper bounds on any key's score, after Bismuth (arXiv 2610.19324)."""

from collections.abc import Callable, Collection, Mapping
from typing import Any, ClassVar

import torch
from jaxtyping import Float
from torch import Tensor

from headwalk._typing import Positions, checked
from headwalk.engine.graphs import orbits
from headwalk.engine.locality import locality_bounds
from headwalk.engine.reductions import ColumnSums, LogitRange, RowMass
from headwalk.record import AttentionCall
from headwalk.stats.base import StreamedStatistic
from headwalk.stats.keys import NOT_NEGATIVE, SHARE, UP_TO_ONE, Key, Keys
from headwalk.stats.measurement import Fact, Measurement
from headwalk.stats.sink_rule import checked_threshold, sink_bar, uniform_received
from headwalk.stats.sums import Sums

# A hook that zeroes an entry makes the range infinite.
_WIDEST = 1e4
_NOT_EQUIVARIANT = (
    "Some heads treat symmetric nodes differently, so their orbit_bound leaves those graphs out."
)


_ALLOWS = "A high bound allows a sink without showing one."
_RULES = (("spread", "the spread bound", "spread"), ("locality", "the locality bound", "locality"),
    ("orbit", "the orbit bound", "symmetry"), ("any", "each node's best bound", "any bound"))  # fmt: skip


class Bounds(StreamedStatistic):
    """Keys, per head: `logit_range`, `spread_bound`, and `spread_rules_out`.

    The last is 1 where the bound is so low that no key can be a sink, with `threshold` as for `Sinks`. A high bound
    says nothing: it allows a sink without showing one.

    On graphs there are also `locality_bound` and `orbit_bound`, each with its `_rules_out`, and
    `any_rules_out`, which takes the best bound for each node. `structure_rules_out` is what Bismuth counts: it takes
    for each node the better of the orbit bound and the locality bound at radii 0 to 3, and not the spread bound.
    """

    _command = "bounds"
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
    _needs_weights = False

    @checked
    def __init__(
        self, *, threshold: float | None = None, prefix: str = "", queries: Positions | None = None
    ) -> None:
        super().__init__(prefix=prefix, queries=queries)
        self.threshold = checked_threshold(threshold)

    def _settings(self) -> dict[str, Any]:
        return {"threshold": self.threshold}

    def _skips_rows(self, call: AttentionCall) -> bool:
        # The graph's bounds compare every node with its twins and neighbours.
        return super()._skips_rows(call) and (call.tokens.graph is None or call.tokens.graph.edges is None)

    def _plan(self, at: Measurement) -> Callable[[], Sums]:
        attention = at.call.attention
        ranges = at.sweep.shared(LogitRange, lambda: LogitRange(attention))
        mass = at.sweep.shared(RowMass, lambda: RowMass(attention))
        graph = at.call.tokens.graph
        columns = (
            None
            if graph is None or graph.edges is None
            else at.sweep.add(ColumnSums(attention, at.rows[:, None].float()))
        )
        if graph is not None and graph.edges is not None and "orbits" not in graph.memo:
            graph.memo["orbits"] = orbits(graph, at.call.tokens.real)

        def collect() -> Sums:
            keys = ranges.keys.mT
            spread = torch.where(keys > 0, ranges.ends.sum(2).mT, 0).clamp(max=_WIDEST)
            # A hook may leave a row with more than its full mass.
            bound = torch.where(keys > 0, mass.mass.clamp(min=1) / (1 + (keys - 1) * (-spread).exp()), 0)
            sums = {"range": at.total(spread), "spread": at.total(bound), "rows": at.row_count}
            if self.threshold is None:
                sums["uniform"] = uniform_received(at)
            return sums if columns is None else sums | _graph_bounds(at, columns.sums[:, 0].cpu())

        return collect

    def _values(self, sums: Sums) -> dict[str, Tensor]:
        rows = sums["rows"][:, None]
        values = {"logit_range": sums["range"] / rows, "spread_bound": sums["spread"] / rows}
        if "locality" in sums:
            by_node = {"locality": sums["locality"] / rows[..., None], "orbit": sums["orbit"]}
            values["locality_bound"] = by_node["locality"].amax(-1).clamp(max=1)
            values["orbit_bound"] = by_node["orbit"].amax(-1).where(sums["equivariant"] > 0, torch.nan)
        # By key, since each has a bar of its own.
        bounds = {"spread": values["spread_bound"][..., None]}
        if "locality" in sums:
            orbit = by_node["orbit"].where(sums["equivariant"][..., None] > 0, 1)
            bounds["locality"], bounds["orbit"] = by_node["locality"].clamp(max=1), orbit
            bounds["any"] = torch.minimum(torch.minimum(by_node["locality"], orbit), bounds["spread"])
            bounds["structure"] = torch.minimum(sums["near"] / rows[..., None], orbit)
        chance = sums["uniform"] / rows[..., None] if self.threshold is None else None
        for name, bound in bounds.items():
            is_low = bound <= sink_bar(self.threshold, chance)
            if chance is not None:
                # No row sees such a key, as with padding.
                is_low |= chance == 0
            values[f"{name}_rules_out"] = is_low.all(-1) * (rows / rows)
        return values

    def _notes(self, lengths: Mapping[int, int], facts: Collection[Fact]) -> list[str]:
        return [_NOT_EQUIVARIANT] if Fact("note", _NOT_EQUIVARIANT) in facts else []


def _graph_bounds(at: Measurement, received: Float[Tensor, "batch head key"]) -> Sums:
    attention, tokens, graph = at.call.attention, at.call.tokens, at.call.tokens.graph
    assert graph is not None
    first = graph.memo["orbits"]
    sizes = torch.zeros_like(first).scatter_add(1, first, torch.ones_like(first)).gather(1, first)
    # The bound rests on equal scores within an orbit, so that is checked rather than assumed.
    gaps = (received - received.gather(2, first[:, None].expand_as(received))).abs()
    equivariant = (gaps <= 1e-3 * received + 1e-6).all(-1)
    if not equivariant.all():
        at.facts.add(Fact("note", _NOT_EQUIVARIANT))
    real = tokens.real[:, None]
    locality, near = locality_bounds(attention, graph, at.rows) * real
    sums = {
        "locality": locality,
        "near": near,
        "orbit": (real / sizes[:, None].double()).expand_as(received),
        "equivariant": equivariant,
    }
    return {name: part.to(at.row_count) for name, part in sums.items()}
