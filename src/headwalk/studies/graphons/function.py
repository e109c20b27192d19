"""Each head's attention graphon over a data set."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
import xarray as xr
from torch import Tensor

from headwalk._typing import Indices, checked
from headwalk.data.batches import Batch, Batcher
from headwalk.data.running import inference, open_host, with_progress
from headwalk.engine.graphon_scores import edge_weights_of, score_matrices
from headwalk.errors import InputError, NotApplicableError, warn
from headwalk.record import AttentionCall
from headwalk.run.protocol import facts_of
from headwalk.studies.graphons.edit import sort_key
from headwalk.studies.graphons.fit import Fit
from headwalk.studies.graphons.result import Graphon
from headwalk.studies.trials import Runner, Trials, Values
from headwalk.transport.graphons import block_means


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
    tokenizer: Any = None,
    batch_size: int | None = None,
    max_length: int | None = None,
    bos: bool | None = None,
    forward: Runner | None = None,
    progress: bool = True,
) -> Graphon:
    """`estimate_graphon` for every head. It runs the inputs twice, and keeps r x r blocks for each.

    Args:
        layers: By default, every layer that scores all pairs.
        order: `"degree"` or `"spectral"` as for `estimate_graphon`; or a key that is known before attention
            runs, `"graph_degree"` or `"position"`.
    """
    host, fit = open_host(model), Fit(resolution, order, bins, seed)
    fit.check("degree", "spectral", "graph_degree", "position")
    inputs = list(inputs) if isinstance(inputs, Iterator) else inputs
    batcher = Batcher(
        host, inputs, tokenizer, batch_size, max_length, bos, opaque_allowed=forward is not None
    )
    trials, sublayers = Trials(host, batcher, forward), host.select(layers)
    totals: dict[int, Tensor] = {}
    entries, skipped, largest = dict[int, int](), dict[int, str](), 0

    def add_up(layer: int, call: AttentionCall, edits: tuple[str, ...]) -> None:
        nonlocal largest
        try:
            for scores in score_matrices(call):
                totals[layer] = totals.get(layer, 0) + scores.row_sums().sum(1)
                entries[layer], largest = (
                    entries.get(layer, 0) + scores.size**2,
                    max(largest, scores.size),
                )
        except NotApplicableError as reason:
            skipped[layer] = f"Layer {layer} has no graphon: {reason}."

    with inference(host):
        for batch in with_progress(batcher, progress, "centring"):
            trials.listen(batch, sublayers, add_up)
            if layers is None:
                trials.require_every_run()
    sublayers = [
        sublayer for sublayer in sublayers if sublayer.layer in totals and sublayer.layer not in skipped
    ]
    if not sublayers or (skipped and layers is not None):
        raise NotApplicableError(next(iter(skipped.values()), "No chosen layer ran."))
    if len({(sublayer.stack, len(totals[sublayer.layer])) for sublayer in sublayers}) > 1:
        raise InputError(
            "The layers differ in their tokens or their numbers of heads. Choose like ones with layers=."
        )
    centres = {sublayer.layer: totals[sublayer.layer] / entries[sublayer.layer] for sublayer in sublayers}

    def measure(batch: Batch) -> Values:
        values: Values = {}
        found: dict[int, Tensor] = {}

        def average(layer: int, call: AttentionCall, edits: tuple[str, ...]) -> None:
            trials.note_clean_run(call.tokens, facts_of(call, edits))
            real = call.tokens.real
            values["sizes"] = real.sum(-1)
            keys: Any = (
                [order] * len(real)
                if order in ("degree", "spectral")
                else [k[r] for k, r in zip(sort_key(order, call.tokens), real, strict=True)]
            )
            weights = (edge_weights_of(scores, centres[layer]) for scores in score_matrices(call))
            found[layer] = torch.stack(
                [
                    block_means(w, min(resolution, largest), key).float()
                    for w, key in zip(weights, keys, strict=True)
                ]
            )

        trials.listen(batch, sublayers, average)
        return values | {"blocks": torch.stack([found[sublayer.layer] for sublayer in sublayers], 1)}

    def build(values: Values, numbers: np.ndarray) -> xr.Dataset:
        coords = {"layer": list(centres), "head": list(range(values["blocks"].shape[2]))}
        data = fit.dataset(
            values["blocks"], values["sizes"].numpy(), numbers, torch.stack(list(centres.values())), coords
        )
        reasons = (
            f"Layers {sorted(skipped)} have no graphon, since they do not score every pair."
            if skipped
            else ""
        )
        if reasons:
            warn(reasons)
        return data.assign_attrs(skipped={"kernel": reasons} if reasons else {})

    return trials.result(measure, build, Graphon, progress)
