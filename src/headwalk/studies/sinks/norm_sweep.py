"""Does a large state make a token a sink? After Bismuth (arXiv 2610.19324)."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any, SupportsFloat

import numpy as np
import torch
import xarray as xr
from jaxtyping import Bool
from torch import Tensor

from headwalk._typing import Indices, Positions, checked
from headwalk.api.intervene import require_same_meaning
from headwalk.data.batches import Batch, Batcher
from headwalk.data.running import open_host
from headwalk.edits import ScaleToken
from headwalk.edits.choices import Target, input_hashes, random_slots
from headwalk.engine.sinks import checked_threshold, sink_bar
from headwalk.errors import InputError
from headwalk.results.kinds import NormSweep
from headwalk.results.result import summarised
from headwalk.select.selection import Lookup, Places, Slots, require_matched, sought
from headwalk.studies.sinks.key_scores import TokenSet, scored_run
from headwalk.studies.trials import Runner, Trials, Values


def _early_token(scores: TokenSet, seed: int) -> Slots:
    """A random one in the first quarter, which most rows of a causal model can see. It is never the first."""
    tokens = scores.tokens
    last = (tokens.real.sum(-1, keepdim=True) // 4).clamp(min=1)
    eligible = (tokens.positions > 0) & (tokens.positions <= last)
    return random_slots(eligible, input_hashes(scores.forward, tokens), seed)


def _could_be_sink(scores: TokenSet, chosen: Slots, threshold: float | None) -> Bool[Tensor, "batch"]:
    """Whether it would be one with all the attention of the rows that come after it."""
    if scores.seeing_ahead:
        return chosen.any(-1)
    tokens = scores.tokens
    ceiling = 1 - tokens.positions / tokens.real.sum(-1, keepdim=True)
    lowest_chance = torch.cat(list(scores.chance.values()), 1).amin(1)
    return (chosen & (ceiling > sink_bar(threshold, lowest_chance))).any(-1)


@checked
def norm_sweep(
    model: Any,
    inputs: Any,
    *,
    factors: Iterable[SupportsFloat] = (1, 2, 4, 8, 16),
    target: str | Positions = "random",
    layers: Indices | None = None,
    site: str = "residual",
    threshold: float | None = None,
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
    causal model a late token has too few queries to be a sink at any scale, so such an input has no `sink_share`.

    Args:
        target, site, seed: As for `ScaleToken`. In a causal model, `"random"` is drawn from the first quarter.
        layers: The layers to scale in, one at a time; of an encoder-decoder, the encoder's. Every layer that reads
            the token is measured.
        threshold: As for `Sinks`. The other arguments are as for `profile`.
    """
    host, scales = open_host(model), list(dict.fromkeys(map(float, factors)))
    if not scales:
        raise InputError("factors is empty.")
    threshold = checked_threshold(threshold)
    if host.has_decoder and layers is None:
        layers = host.text_layers
    scaled_layers = [chosen.layer for chosen in host.select(layers)]
    if host.has_decoder and not set(scaled_layers) <= set(host.text_layers):
        raise InputError(
            f"norm_sweep scales only in an encoder-decoder's encoder: layers {host.text_layers}."
        )
    edits = [ScaleToken(target, f, layers=scaled_layers[0], site=site, seed=seed) for f in scales]
    require_same_meaning(host, edits[:1])
    batcher = Batcher(
        host, inputs, tokenizer, batch_size, max_length, bos, opaque_allowed=forward is not None
    )
    trials, lookups, measured = Trials(host, batcher, forward), set[Lookup](), list[int]()

    def measure(batch: Batch) -> Values:
        run, _ = scored_run(trials, batch)
        clean, aim = run.sets[0], Target.parse(target)
        measured[:], scaled_layers[:] = clean.by_layer, run.among(layers, host)
        if aim.choice == "random" and clean.is_causal:
            aim = Target(replace(Places.of(_early_token(clean, seed), "target"), as_run=True))
        chosen = aim.slots(clean.forward, clean.tokens, seed, lookups)
        lookups.update(sought(f"target={edits[0].target}", chosen))
        shares, scores = [], []
        for scaling in (replace(edit, target=aim, layers=layer) for layer in scaled_layers for edit in edits):
            scaled = clean if scaling.factor == 1 else scored_run(trials, batch, [scaling])[0].sets[0]
            for layer, of_layer in scaled.by_layer.items():
                shares.append((scaled.is_sink(layer, threshold) & chosen[:, None]).any(-1).double().mean(1))
                scores.append((of_layer.double() * chosen[:, None]).amax(-1).mean(1))
        could_be_sink = _could_be_sink(clean, chosen, threshold)
        return {
            "sink_share": torch.stack(shares, 1).where(could_be_sink[:, None], torch.nan),
            "token_score": torch.stack(scores, 1).where(chosen.any(-1, keepdim=True), torch.nan),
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
        notes = []
        if late := int((values["sink_share"].isnan() & ~values["token_score"].isnan())[:, 0].sum()):
            notes.append(
                f"In {late} of {len(numbers)} inputs too few rows see the target for it to be a sink at any scale, so "
                "they are left out of sink_share. Choose an earlier token."
            )
        return summarised(arrays).assign_attrs(
            target=repr(edits[0].target), site=site, threshold=threshold, seed=seed, notes=notes
        )

    return trials.result(measure, build, NormSweep, progress, lambda: require_matched(lookups))
