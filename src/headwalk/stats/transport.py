"""How far each edge's transport is from a scaled rotation."""

from collections.abc import Callable
from typing import Any, ClassVar

from torch import Tensor

from headwalk._typing import Positions, checked
from headwalk.engine.edges import EdgeMeans, EdgePlan, draws_per_row
from headwalk.errors import InputError
from headwalk.geometry.forms import transport_forms
from headwalk.geometry.tally import SAMPLING_VARIANCE
from headwalk.stats.base import ONE_CONVENTION, Key, Keys, StreamedStatistic
from headwalk.stats.measurement import Fact, Measurement, Sums


class Transport(StreamedStatistic):
    """Keys: `isometry_deviation`, `gram_diagonal` and `gram_off_diagonal`, each a mean over edges.

    A low deviation is not by itself learned: an untrained GPT-2 scores lower than a trained one.

    Args:
        edges: `"attention"` weights an edge by the walk; `"uniform"` counts every unmasked edge alike.
        max_edges: An input with more unmasked edges than this is sampled, without bias, and the report
            gives the sampling error. `None` is always exact.
        seed: Seeds the sample, which does not depend on batching.
    """

    _command = "transport"
    _keys: ClassVar[Keys] = {
        "isometry_deviation": Key("layer", "‖G / c - I‖_F / d, over the edges where O is not 0",
            "Deviation from an isometry", "Zero where every edge's transport is a scaled rotation.",
            "A low value need not be learned: untrained models score low."),
        "gram_diagonal": Key("layer", "c", "Mean squared transport scale",
            "How much a transport stretches a typical direction, squared.", ONE_CONVENTION),
        "gram_off_diagonal": Key("layer", "The root mean square of G's off-diagonal entries †",
            "Off-diagonal transport mixing", "How far a transport's columns are from orthogonal.", ONE_CONVENTION),
    }  # fmt: skip

    @checked
    def __init__(
        self,
        *,
        edges: str = "attention",
        max_edges: int | None = 16384,
        seed: int = 0,
        prefix: str = "",
        queries: Positions | None = None,
    ) -> None:
        super().__init__(prefix=prefix, queries=queries)
        if edges not in ("attention", "uniform"):
            raise InputError(f"edges is 'attention' or 'uniform', not {edges!r}.")
        if max_edges is not None and max_edges < 1:
            raise InputError(f"max_edges is a positive number, or None for every edge, not {max_edges}.")
        self.edges, self.max_edges, self.seed = edges, max_edges, seed

    def _settings(self) -> dict[str, Any]:
        return {"edges": self.edges, "max_edges": self.max_edges, "seed": self.seed}

    def _plan(self, at: Measurement) -> Callable[[], Sums]:
        attention = at.call.attention
        forms = at.call.transport_weights().derived(transport_forms)
        draws = draws_per_row(
            attention.visibility.edge_counts, at.rows, self.max_edges if attention.edges is None else None
        )
        plan = EdgePlan(at.rows, draws, at.row_seeds(self.seed), weighted=self.edges == "attention")
        means = at.sweep.add(EdgeMeans(attention, forms, plan))
        at.facts.add(Fact("sampled" if draws.any() else "exact"))
        return lambda: {
            "weight": at.total(means.weight),
            "sums": at.total(means.sums.mT),
            "variances": at.total(means.variances.mT),
        }

    def _values(self, sums: Sums) -> dict[str, Tensor]:
        # An edge whose transport is zero has no deviation, so that mean has its own total weight.
        totals = {
            "isometry_deviation": sums["sums"][:, 3],
            "gram_diagonal": sums["weight"],
            "gram_off_diagonal": sums["weight"],
        }
        values = {}
        for column, (key, total) in enumerate(totals.items()):
            values[key] = sums["sums"][:, column] / total
            values[key + SAMPLING_VARIANCE] = sums["variances"][:, column] / total**2
        return values
