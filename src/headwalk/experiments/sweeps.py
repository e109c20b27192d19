"""Does a large state make a token a sink? After Bismuth (arXiv 2610.19324)."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any, SupportsFloat

import numpy as np
import torch
import xarray as xr

from headwalk._typing import Indices, Positions, checked
from headwalk.errors import InputError
from headwalk.experiments.trials import Runner, Trials, Values
from headwalk.inputs.batches import Batch, Batcher
from headwalk.inputs.running import open_host
from headwalk.interventions import ScaleToken
from headwalk.interventions.choices import Target
from headwalk.record.selection import Lookup, require_matched, sought
from headwalk.report.kinds import NormSweep
from headwalk.report.result import summarised
from headwalk.runs.intervening import warn_of_convention
from headwalk.stats.sink_rule import checked_threshold


@checked
def norm_sweep(
    model: Any,
    inputs: Any,
    *,
    factors: Iterable[SupportsFloat] = (1, 2, 4, 8, 16),
    target: str | Positions = "random",
    layers: Indices | None = None,
    site: str = "residual",
    threshold: float = 0.3,
    seed: int = 0,
    tokenizer: Any = None,
    batch_size: int | None = None,
    max_length: int | None = None,
    bos: bool | None = None,
    forward: Runner | None = None,
    progress: bool = True,
) -> NormSweep:
    """Scale one token's state in one layer at a time, and see in what share of heads it becomes a sink.

    A pre-norm model normalises a scaled residual away within that layer, so look at the later ones. In a
    causal model a token late in the input has too few queries to pass the threshold at any scale.

    Args:
        target, site, seed: As for `ScaleToken`.
        layers: The layers to scale in, one at a time. Every layer is measured.
        threshold: As for `Sinks`. The other arguments are as for `profile`.
    """
    host, scales = open_host(model), list(dict.fromkeys(map(float, factors)))
    if not scales:
        raise InputError("factors is empty.")
    threshold = checked_threshold(threshold)
    scaled_layers = [chosen.layer for chosen in host.select(layers)]
    edits = [ScaleToken(target, f, layers=scaled_layers[0], site=site, seed=seed) for f in scales]
    warn_of_convention(host, edits[:1])
    batcher = Batcher(
        host, inputs, tokenizer, batch_size, max_length, bos, opaque_allowed=forward is not None
    )
    trials, lookups, measured = Trials(host, batcher, forward), set[Lookup](), list[int]()

    def measure(batch: Batch) -> Values:
        clean, _ = trials.scores(batch)
        measured[:], scaled_layers[:] = clean.by_layer, clean.among(layers, host)
        chosen = Target.parse(target).slots(clean.forward, clean.tokens, seed, lookups)
        lookups.update(sought(f"target={edits[0].target}", chosen))
        runs = (
            clean if edit.factor == 1 else trials.scores(batch, [replace(edit, layers=layer)])[0]
            for layer in scaled_layers
            for edit in edits
        )
        by_head = [scores.double() for run in runs for scores in run.of(chosen)]
        present = torch.where(chosen.any(-1, keepdim=True), 1, torch.nan)
        return {
            "sink_share": torch.stack([(scores > threshold).double().mean(1) for scores in by_head], 1)
            * present,
            "token_score": torch.stack([scores.mean(1) for scores in by_head], 1) * present,
        }

    def build(values: Values, numbers: np.ndarray) -> xr.Dataset:
        labels: dict[str, Any] = {
            "input": numbers,
            "scaled_layer": scaled_layers,
            "factor": scales,
            "layer": measured,
        }
        shape = [len(part) for part in labels.values()]
        arrays = {
            key: xr.DataArray(part.view(shape).numpy(), labels, list(labels)) for key, part in values.items()
        }
        return summarised(arrays).assign_attrs(
            target=repr(edits[0].target), site=site, threshold=threshold, seed=seed
        )

    return trials.result(measure, build, NormSweep, progress, lambda: require_matched(lookups))
