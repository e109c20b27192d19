"""Each head's attention graphon over a data set."""

from collections.abc import Iterable
from typing import Any, Unpack

import torch
from jaxtyping import Float
from torch import Tensor

from headwalk._typing import Indices, checked, one_of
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
from headwalk.studies.graphons.fit import check_options, fitted
from headwalk.studies.graphons.matrices import BY_SCORES, block_means, edge_weights_of, score_matrices
from headwalk.studies.graphons.result import Graphon
from headwalk.tap import Forward, Sublayer

_NO_GRAPHON = "no graphon"
# How many blocks a side an input could fill.
_SIDE = "side"


def _centres(
    totals: Totals, sublayers: list[Sublayer], may_skip: bool
) -> dict[Sublayer, Float[Tensor, "head"]]:
    """Each head's mean score, in the layers that have a graphon."""
    reasons = {fact.layer: fact.value for fact in totals.facts if fact.kind == _NO_GRAPHON}
    centres = {}
    for sublayer in sublayers:
        entries = totals.sums.get(("entries", sublayer.layer))
        if entries is not None and sublayer.layer not in reasons:
            sums = [total for key, total in totals.sums.items() if key[:2] == ("scores", sublayer.layer)]
            centres[sublayer] = torch.tensor(sums, dtype=torch.float64, device="cpu") / entries
    if reasons and not (centres and may_skip):
        raise NotApplicableError(f"Layer {min(reasons)} has no graphon: {reasons[min(reasons)]}.")
    if not centres:
        raise NotApplicableError("No chosen layer ran.")
    if len({(sublayer.stack, len(centre)) for sublayer, centre in centres.items()}) > 1:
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
    bins = bins if isinstance(bins, int) else tuple(bins)
    check_options(resolution, bins)
    one_of(order, "order", *BY_SCORES, "graph_degree", "position")
    sublayers = host.select(layers)
    arguments = {
        "layers": [sublayer.layer for sublayer in sublayers],
        "resolution": resolution,
        "order": order,
    }
    experiment = Experiment("graphons", host, reusable_inputs(inputs), options, arguments)

    # The first pass finds each head's mean score.
    def add_up_scores(batch: Batch, sheet: Sheet) -> None:
        def add_up(forward: Forward, sublayer: Sublayer, call: AttentionCall) -> None:
            try:
                for scores in score_matrices(call):
                    for head, total in enumerate(scores.row_sums().sum(1).tolist()):
                        sheet.sums["scores", sublayer.layer, head] += total
                    sheet.sums["entries", sublayer.layer] += scores.size**2
                    sheet.facts.add(Fact(_SIDE, str(min(scores.size, resolution))))
            except NotApplicableError as reason:
                sheet.facts.add(Fact(_NO_GRAPHON, str(reason), sublayer.layer))

        experiment.listen(batch, sublayers, add_up)
        if layers is None:
            experiment.require_every_run()

    # The second averages the centred scores over blocks.
    def averaging_step(totals: Totals) -> Step:
        centres = _centres(totals, sublayers, may_skip=layers is None)
        side = max(map(int, values_of(_SIDE, totals.facts)))

        def step(batch: Batch, sheet: Sheet) -> None:
            found: dict[Sublayer, Tensor] = {}

            def average(forward: Forward, sublayer: Sublayer, call: AttentionCall) -> None:
                real = call.tokens.real
                sheet["sizes"] = real.sum(-1)
                keys: list[Any] = [order] * len(real)
                if order not in BY_SCORES:
                    keys = [key[own] for key, own in zip(sort_key(order, call.tokens), real, strict=True)]
                blocks = [
                    block_means(edge_weights_of(scores, centres[sublayer]), side, key).float()
                    for scores, key in zip(score_matrices(call), keys, strict=True)
                ]
                found[sublayer] = torch.stack(blocks)

            experiment.listen(batch, list(centres), average, sheet)
            sheet["blocks"] = torch.stack([found[sublayer] for sublayer in centres], 1)

        return step

    def build(totals: Totals) -> Graphon:
        centres = _centres(totals, sublayers, may_skip=layers is None)
        blocks = totals["blocks"]
        coords = {"layer": [sublayer.layer for sublayer in centres], "head": range(blocks.shape[2])}
        data = fitted(blocks, totals["sizes"].numpy(), totals.numbers, coords, order, bins, seed)
        data["centre"] = list(coords), torch.stack(list(centres.values())).numpy()
        skipped = {}
        if without := sorted({fact.layer for fact in totals.facts if fact.kind == _NO_GRAPHON}):
            skipped["kernel"] = f"Layers {without} have no graphon, since they do not score every pair."
            warn(skipped["kernel"])
        return Graphon(experiment.with_protocol(data.assign_attrs(skipped=skipped), totals))

    return experiment.result(add_up_scores, build, then=[averaging_step])
