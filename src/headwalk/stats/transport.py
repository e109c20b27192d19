"""How far each edge's transport is from a scaled rotation.

Each key is a mean over edges of a polynomial in the heads' shares, whose coefficients are the layer's forms. This file
decides which edges to visit and by which method, and `engine/edge_means.py` does the sums. A long input's edges are
sampled. A layer with too many heads for forms, or with a vector gate, is probed with random vectors.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import ClassVar

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from headwalk._typing import Positions, checked, one_of
from headwalk.engine.basis import BASES, Basis
from headwalk.engine.edge_means import BuiltMeans, EdgeMeans, EdgePlan, ProbedMeans, draws_per_row
from headwalk.engine.edge_sample import drawn_transports
from headwalk.engine.tiles import Tile
from headwalk.errors import InputError
from headwalk.record import AttentionCall, upload
from headwalk.record.facts import SAMPLED_EDGES
from headwalk.select import Selection
from headwalk.stats.base import Statistic
from headwalk.stats.keys import NOT_NEGATIVE, Key, Keys
from headwalk.stats.measurement import Measurement
from headwalk.stats.rows import RowChoice
from headwalk.stats.sums import FinalSums, Sums
from headwalk.transport.forms import MAX_FORM_HEADS, TransportForms, transport_forms
from headwalk.transport.tally import SAMPLING_VARIANCE

# The edges drawn from an input on a layer that has no forms.
_PROBED_EDGES = 256
# Those drawn from a decoding step with more keys than `max_edges`.
_STEP_DRAWS = 256
# Under a vector gate: an input's strata, and how many of `max_edges` each drawn edge counts as.
_GATED_STRATA = 64
_GATED_COST = 128
# With more heads than this, the forms are too large to copy into a stack.
_STACKED_HEADS = 32
# Where each key comes among the values of `TransportForms.evaluate`.
_COLUMNS = {"isometry_deviation": 0, "isometry_chance": 4, "gram_diagonal": 1, "gram_off_diagonal": 2}


def _total_weights(terms: Float[Tensor, "n 5"], weight: Float[Tensor, "n 1"]) -> Float[Tensor, "n 5"]:
    """What each sum is divided by. An edge whose transport is zero has no deviation, and is left out of that mean."""
    defined = terms[:, 3:4]
    return torch.cat([defined, weight, weight, weight, defined], 1)


class Transport(Statistic):
    """Keys: `isometry_deviation`, `isometry_chance`, `gram_diagonal` and `gram_off_diagonal`, each a mean over edges.

    Read the deviation beside its chance level, which is what random heads of the same sizes would give.

    Args:
        basis: `"residual"` puts both ends of an edge in the residual stream, so that the result is the same however
            the weights are stored. `"stored"` takes W_V and W_O as they are, as the paper does.
        edges: `"attention"` weights an edge by the walk; `"uniform"` counts every unmasked edge alike.
        max_edges: An input with more unmasked edges than this is sampled, without bias, and the report
            gives the sampling error. `None` is always exact. Otherwise a layer of more than 64 heads is always
            sampled, at 256 edges of each input, and a layer with a vector gate at up to `max_edges / 128`.
        seed: Seeds the sample, which does not depend on batching.
        keys: Average only over the edges to these keys. `slice(1, None)` leaves out a first-token sink, which on GPT-2
            carries most of the weight, and where the value bias that a transport omits is no small term.
    """

    _question = "What does a layer do to the features on the way?"
    _keys: ClassVar[Keys] = {
        "isometry_deviation": Key("layer", "‖G / c - I‖_F / d, over the edges where O is not 0",
            "Deviation from an isometry", "Zero where every edge's transport is a scaled rotation.",
            "Random heads score low too, so read it beside isometry_chance. A sink's edge may carry most of the "
            "weight, and there the value bias, which a transport leaves out, is no small term.", NOT_NEGATIVE),
        "isometry_chance": Key("layer", "√(1/d + Σ a⁴ / (k (Σ a²)²)), with a_h = w^h ‖M_h‖_F †",
            "Deviation of random heads", "The deviation that random heads of the same sizes have under this attention.",
            "It takes the heads' sizes and the attention as given, though training shapes both.", NOT_NEGATIVE),
        "gram_diagonal": Key("layer", "c", "Mean squared transport scale",
            "How much a transport stretches a typical direction, squared.",
            "The states need not lie along typical directions; transport_gain uses the states themselves.",
            NOT_NEGATIVE),
        "gram_off_diagonal": Key("layer", "The root mean square of G's off-diagonal entries †",
            "Off-diagonal transport mixing", "How far a transport's columns are from orthogonal.",
            "It grows with gram_diagonal.", NOT_NEGATIVE),
    }  # fmt: skip
    _needs_weights = True

    @checked
    def __init__(
        self,
        *,
        basis: str = "residual",
        edges: str = "attention",
        max_edges: int | None = 16384,
        seed: int = 0,
        keys: Positions | None = None,
        prefix: str = "",
        queries: Positions | None = None,
    ) -> None:
        super().__init__(prefix=prefix, queries=queries)
        self.keys = None if keys is None else Selection.parse_keys(keys, "keys")
        self.basis = one_of(basis, "basis", *BASES)
        self.edges = one_of(edges, "edges", "attention", "uniform")
        if max_edges is not None and max_edges < 1:
            raise InputError(f"max_edges is a positive number, or None for every edge, not {max_edges}.")
        self.max_edges = max_edges
        self.seed = seed

    def _is_probed(self, call: AttentionCall) -> bool:
        attention = call.attention
        return attention.shape[1] > MAX_FORM_HEADS and self.max_edges is not None and attention.edges is None

    def _is_gated_sample(self, call: AttentionCall) -> bool:
        return call.has_vector_gate and self.max_edges is not None and call.attention.edges is None

    def _rows(self, call: AttentionCall, max_rows: int | None) -> RowChoice:
        if self._is_gated_sample(call):
            # It visits only a few rows anyway.
            max_rows = None
        elif self._is_probed(call):
            max_rows = min(max_rows or _PROBED_EDGES, _PROBED_EDGES // 2)
        return RowChoice(self.queries, max_rows)

    def _draws(self, at: Measurement) -> list[tuple[Bool[Tensor, "batch query"], Int[Tensor, "batch"]]]:
        """Rows, and how many keys each of them draws. A decoding step counts as a call of its own."""
        call, rows, most = at.call, at.rows, self.max_edges
        counts = call.attention.visibility.edge_counts
        is_step = call.tokens.by_step or call.tokens.is_one_step
        if self._is_probed(call):
            draws = (_PROBED_EDGES // rows.sum(-1).clamp(min=1)).clamp(min=2)
            return [(rows, torch.full_like(draws, 2) if is_step else draws)]
        if most is None or call.attention.edges is not None or not is_step:
            return [(rows, draws_per_row(counts, rows, most if call.attention.edges is None else None))]
        long = rows & (counts > most)
        short = rows & ~long
        drawing = long.any(-1) * max(2, min(most, _STEP_DRAWS))
        if (short.any(-1) & long.any(-1)).any():
            return [(short, drawing * 0), (long, drawing)]
        return [(rows, drawing)]

    def _takes_stack(self, call: AttentionCall) -> bool:
        return self.keys is None and not call.has_vector_gate and call.attention.shape[1] <= _STACKED_HEADS

    def plan_sums(self, at: Measurement) -> Callable[[], Sums]:
        basis = at.basis(self.basis)
        at = at.of_keys(self.keys)
        if self._is_gated_sample(at.call):
            return self._plan_gated(at, basis)
        attention, scales = at.call.attention, at.scales
        is_probed = self._is_probed(at.call)
        # Layers with the same mask choose the same edges, and differ only in their seeds.
        plans = at.once(
            (id(self), at.weighting, attention.visibility, is_probed),
            lambda: [EdgePlan(*choice, None, self.edges == "attention") for choice in self._draws(at)],
        )
        parts: list[EdgeMeans] = []
        for plan in plans:
            if plan.is_sampled:
                at.note(SAMPLED_EDGES)
                plan = replace(plan, row_seeds=at.row_seeds(self.seed, at.layer_of_each_input))
            if is_probed:
                parts.append(at.sweep.add(ProbedMeans(attention, basis.weights, plan, scales)))
            elif at.call.has_vector_gate:
                parts.append(at.sweep.add(BuiltMeans(attention, basis.weights, plan, scales)))
            else:
                forms = TransportForms.of_stack([maps.derived(transport_forms) for maps in basis.layers])
                parts.append(at.sweep.add(EdgeMeans(attention, forms, plan, scales)))

        def collect() -> Sums:
            tables = []
            for means in parts:
                tables.append(torch.cat([means.sums, means.variances, means.weight[..., None]], -1))
            if len(tables) > 1:
                tables[0] = tables[0].where(upload(plans[0].rows, attention.device)[..., None], tables[1])
            table = tables[0].mT
            # The two Gram means are of degree 2 in the transports, so their variances are of degree 4.
            table[:, 1:3] = basis.scaled(table[:, 1:3], 2)
            table[:, 6:8] = basis.scaled(table[:, 6:8], 4)
            return {"terms": at.total(table)}

        return collect

    def _plan_gated(self, at: Measurement, basis: Basis) -> Callable[[], Sums]:
        assert self.max_edges is not None
        scales = at.scales
        is_uniform = self.edges == "uniform"

        def weigh(tile: Tile) -> Tensor:
            return (tile.is_edge.to(tile.attention.dtype) if is_uniform else tile.walk)[:, None]

        draws = max(2, self.max_edges // (_GATED_STRATA * _GATED_COST))
        sample = at.sample_edges(weigh, _GATED_STRATA, draws, self.seed, underflows=is_uniform)

        def collect() -> Sums:
            edges = sample.edges
            terms = drawn_transports(basis.weights, scales, edges, sample.seeds).T * edges.weight
            terms[:, 1:3] = basis.scaled_edges(terms[:, 1:3], edges, 2)
            totals = _total_weights(terms, edges.weight)
            parts = sample.sums(terms), sample.covariances(terms, terms), sample.sums(edges.weight)
            of_totals = sample.covariances(terms, totals), sample.covariances(totals, totals)
            return {"terms": at.total(torch.cat(parts, 1)), "of totals": at.total(torch.cat(of_totals, 1))}

        return collect

    def finish_sums(self, sums: FinalSums) -> dict[str, Tensor]:
        terms, variances, weight = sums["terms"].split(5, 1)
        totals = _total_weights(terms, weight)
        means = terms / totals
        if "of totals" in sums:
            # The total weights are estimates too, so each mean is a ratio of two.
            across, own = sums["of totals"].chunk(2, 1)
            variances = (variances - 2 * means * across + means**2 * own).clamp(min=0)
        variances = variances / totals**2
        values = {}
        for key, column in _COLUMNS.items():
            values[key] = means[:, column]
            values[key + SAMPLING_VARIANCE] = variances[:, column]
        return values
