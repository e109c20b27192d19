"""Each head's attention graphon over a data set."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Unpack

import torch
from jaxtyping import Float
from torch import Tensor

from headwalk._typing import Indices, checked
from headwalk.data.batches import Batch
from headwalk.data.running import open_host
from headwalk.errors import InputError, NotApplicableError, warn
from headwalk.record import AttentionCall
from headwalk.record.facts import Fact, values_of
from headwalk.run.accumulator import Totals
from headwalk.run.loop import RunOptions, Step
from headwalk.run.sheet import Sheet
from headwalk.studies.experiment import Experiment, reusable_inputs
from headwalk.studies.graphons.edit import sort_key
from headwalk.studies.graphons.fit import Fit
from headwalk.studies.graphons.matrices import block_means, edge_weights_of, score_matrices
from headwalk.studies.graphons.result import Graphon
from headwalk.tap import Sublayer

_NO_GRAPHON = "no graphon"
# How many blocks a side an input could fill.
_SIDE = "side"


@dataclass
class _GraphonStudy:
    """The first pass finds each head's mean score. The second averages the centred scores over blocks."""

    experiment: Experiment
    fit: Fit
    sublayers: list[Sublayer]
    takes_all_layers: bool

    def add_up_scores(self, batch: Batch, sheet: Sheet) -> None:
        def add_up(layer: int, call: AttentionCall, edits: tuple[str, ...]) -> None:
            try:
                for scores in score_matrices(call):
                    for head, total in enumerate(scores.row_sums().sum(1).tolist()):
                        sheet.sums["scores", layer, head] += total
                    sheet.sums["entries", layer] += scores.size**2
                    sheet.facts.add(Fact(_SIDE, str(min(scores.size, self.fit.resolution))))
            except NotApplicableError as reason:
                sheet.facts.add(Fact(_NO_GRAPHON, str(reason), layer))

        self.experiment.listen(batch, self.sublayers, add_up)
        if self.takes_all_layers:
            self.experiment.require_every_run()

    def averaging_step(self, totals: Totals) -> Step:
        centres = self._centres(totals)
        sublayers = [sublayer for sublayer in self.sublayers if sublayer.layer in centres]
        side = max(map(int, values_of(_SIDE, totals.facts)))
        order = self.fit.order

        def step(batch: Batch, sheet: Sheet) -> None:
            found: dict[int, Tensor] = {}

            def average(layer: int, call: AttentionCall, edits: tuple[str, ...]) -> None:
                real = call.tokens.real
                sheet["sizes"] = real.sum(-1)
                keys: list[Any] = [order] * len(real)
                if order not in ("degree", "spectral"):
                    keys = [key[own] for key, own in zip(sort_key(order, call.tokens), real, strict=True)]
                blocks = [
                    block_means(edge_weights_of(scores, centres[layer]), side, key).float()
                    for scores, key in zip(score_matrices(call), keys, strict=True)
                ]
                found[layer] = torch.stack(blocks)

            self.experiment.listen(batch, sublayers, average, counting_on=sheet)
            sheet["blocks"] = torch.stack([found[layer] for layer in centres], 1)

        return step

    def build(self, totals: Totals) -> Graphon:
        centres = self._centres(totals)
        blocks = totals["blocks"]
        coords = {"layer": list(centres), "head": list(range(blocks.shape[2]))}
        sizes = totals["sizes"].numpy()
        data = self.fit.dataset(
            blocks, sizes, totals.numbers.numpy(), torch.stack(list(centres.values())), coords
        )
        skipped = {}
        if layers := sorted({fact.layer for fact in totals.facts if fact.kind == _NO_GRAPHON}):
            skipped["kernel"] = f"Layers {layers} have no graphon, since they do not score every pair."
            warn(skipped["kernel"])
        return Graphon(self.experiment.with_protocol(data.assign_attrs(skipped=skipped), totals))

    def _centres(self, totals: Totals) -> dict[int, Float[Tensor, "head"]]:
        """Each head's mean score, in the layers that have a graphon."""
        reasons = {fact.layer: fact.value for fact in totals.facts if fact.kind == _NO_GRAPHON}
        sublayers = [
            s for s in self.sublayers if ("entries", s.layer) in totals.sums and s.layer not in reasons
        ]
        if reasons and not (sublayers and self.takes_all_layers):
            raise NotApplicableError(f"Layer {min(reasons)} has no graphon: {reasons[min(reasons)]}.")
        if not sublayers:
            raise NotApplicableError("No chosen layer ran.")
        centres = {}
        for sublayer in sublayers:
            sums = [total for key, total in totals.sums.items() if key[:2] == ("scores", sublayer.layer)]
            entries = totals.sums["entries", sublayer.layer]
            centres[sublayer.layer] = torch.tensor(sums, dtype=torch.float64, device="cpu") / entries
        if len({(sublayer.stack, len(centres[sublayer.layer])) for sublayer in sublayers}) > 1:
            raise InputError(
                "The layers differ in their tokens or their numbers of heads. Choose like ones with layers=."
            )
        return centres


@checked
def graphons(
    model: Any,
    inputs: Any,
    *,
    layers: Indices | None = None,
    resolution: int = 64,
    order: str = "degree",
    bins: int | Iterable[int] = 4,
    seed: int = 0,
    **options: Unpack[RunOptions],
) -> Graphon:
    """`estimate_graphon` for every head. It runs the inputs twice, and keeps r x r blocks for each.

    Args:
        layers: By default, every layer that scores all pairs.
        order: `"degree"` or `"spectral"` as for `estimate_graphon`; or a key that is known before attention
            runs, `"graph_degree"` or `"position"`. The other arguments are as for `profile`.
    """
    host = open_host(model)
    fit = Fit(resolution, order, bins if isinstance(bins, int) else tuple(bins), seed)
    fit.check("degree", "spectral", "graph_degree", "position")
    sublayers = host.select(layers)
    arguments = {
        "layers": [sublayer.layer for sublayer in sublayers],
        "resolution": resolution,
        "order": order,
    }
    experiment = Experiment("graphons", host, reusable_inputs(inputs), options, arguments)
    study = _GraphonStudy(experiment, fit, sublayers, takes_all_layers=layers is None)
    return experiment.result(study.add_up_scores, study.build, then=study.averaging_step)
