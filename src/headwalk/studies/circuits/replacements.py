"""What `patch_heads` puts in a head's place: a part of its run on a source, or a constant.

Either kind gives the edit that makes one replacement for real, and the change in z from which a gradient estimates it.
"""

from collections.abc import Callable, Iterable, Iterator
from functools import cache
from typing import Any

from torch import Tensor

from headwalk._typing import Positions
from headwalk.captures.recorder import Recorder
from headwalk.data.batches import Batch
from headwalk.edits import AblateHeads, Edit, fitted
from headwalk.edits.alignment import Alignment
from headwalk.edits.applier import require_same_meaning
from headwalk.edits.arguments import Labelled
from headwalk.edits.patching import Patch, naming_site
from headwalk.engine.attending import HeadResults, attended, change_from_values
from headwalk.engine.rewrites import from_scores, require_product, rescored
from headwalk.errors import NotApplicableError
from headwalk.record import AttentionCall, upload
from headwalk.record.facts import Fact
from headwalk.run.loop import RunOptions, batcher_for
from headwalk.run.sheet import Sheet
from headwalk.studies.circuits.tracing import CircuitExperiment, CleanRun, Traced
from headwalk.studies.experiment import require_ran
from headwalk.studies.metrics.experiment import Baseline
from headwalk.studies.metrics.reading import Reading
from headwalk.tap.checks import rounding
from headwalk.transport.precision import at_least_fp32


def _z_change(
    site: str, call: AttentionCall, source: Alignment, own_z: Callable[[], HeadResults]
) -> HeadResults:
    """What a patch of every head would add to z. The softmax is run again, not linearised."""
    if site == "v":
        return change_from_values(call, source.v)
    if call.row_values:
        raise NotApplicableError("the Patch of v that is in force would be left out of the estimate")
    if site == "pattern":
        return attended(source.attention, call.v, call.edge_values) - own_z()
    own = from_scores(call.attention, rounding(call.v))
    require_product(own, rounding(call.v))
    before = own_z() if own is call.attention else attended(own, call.v)
    return attended(rescored(own, **{site: getattr(source, site)}), call.v) - before


class FromSources:
    """One batch's sources, which run as it is made."""

    def __init__(self, experiment: CircuitExperiment, pair: Batch) -> None:
        recorder = Recorder(experiment.plan.sublayers, lean=True)
        self._metric = experiment.run_source(pair, recorder)
        require_ran(experiment.layers, recorder.connections)
        self._source = recorder.connections
        self._experiment = experiment

    def edit(self, site: str, layer: int, head: int) -> Edit:
        return Patch(self._source[layer], site, heads=[(layer, head)], queries=self._experiment.plan.queries)

    def changes(self, sites: list[str], traced: Traced) -> Iterator[HeadResults]:
        """What replacing each site of every head would add to z."""
        call = traced.call
        aligned = Alignment(self._source[traced.layer]._call, call)
        own_z = cache(lambda: attended(call.attention, call.v, call.edge_values))
        for site in sites:
            with naming_site(site, traced.layer):
                if traced.z is None:
                    change = _z_change(site, call, aligned, own_z)
                else:
                    change = at_least_fp32(aligned.z) - at_least_fp32(traced.z)
            # A patch leaves the rows of an appended answer alone.
            yield change.where(upload(aligned.prompt_rows, change.device)[..., None, None], 0)

    def facts(self, clean: CleanRun) -> set[Fact]:
        """What the batch shows of a fault that only the whole run can confirm."""
        return set()

    def other_metrics(self, clean: Baseline) -> dict[str, Tensor]:
        """By key, what the result holds beside `baseline`."""
        return {"source": self._metric(clean)}

    def reading(self, batch: Batch) -> tuple[Reading, int]:
        """For a later pass, with the number of inputs."""
        return self._experiment.reading(batch), next(iter(self._source.values()))._call.tokens.size


class Ablating:
    """Zero or a mean, for a whole run. The reference, or else the inputs, run as it is made."""

    def __init__(
        self,
        experiment: CircuitExperiment,
        mode: str,
        reference: Any,
        reference_queries: Positions | None,
        options: RunOptions,
    ) -> None:
        host, trace = experiment.host, experiment.trace

        def batches(*_: Any) -> Iterable[Batch]:
            if reference is None:
                return experiment.batches()
            return batcher_for(host, reference, options).batches()

        edit = AblateHeads(
            trace.heads,
            layers=trace.layers,
            queries=trace.queries,
            mode=mode,
            # `batches` knows the reference, so the edit need not hold a copy. None stands for the inputs.
            reference=None if mode == "zero" else Labelled("inputs", (reference, None)),
            reference_queries=reference_queries,
        )
        require_same_meaning(host, [edit])
        (ablation,) = fitted(host, [edit], batches, experiment.forward)
        assert isinstance(ablation, AblateHeads)
        self.ablation = ablation
        self._experiment = experiment

    def edit(self, site: str, layer: int, head: int) -> Edit:
        return self.ablation._narrowed([(layer, head)])

    def changes(self, sites: list[str], traced: Traced) -> Iterator[HeadResults]:
        assert traced.z is not None
        ablated = self.ablation._ablated(traced.z, traced.layer, traced.call.tokens, traced.rows)
        yield at_least_fp32(ablated) - at_least_fp32(traced.z)

    def facts(self, clean: CleanRun) -> set[Fact]:
        by_layer = (
            self.ablation._mean_facts(layer, clean.tokens[layer][0], rows)
            for layer, rows in clean.rows.items()
        )
        return set().union(*by_layer)

    def other_metrics(self, clean: Baseline) -> dict[str, Tensor]:
        return {}

    def reading(self, batch: Batch) -> tuple[Reading, int]:
        clean = self._experiment.baseline(batch, Sheet(batch.numbers))
        return clean.reading, len(clean.has_value)


Replacement = FromSources | Ablating
