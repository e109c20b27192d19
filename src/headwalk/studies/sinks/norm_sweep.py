"""Does a large state make a token a sink? After Bismuth (arXiv 2610.19324).

One token of each input is chosen in a clean run. The batch then runs again for each layer and factor, with that
token's state scaled there, and the token's score is read in every layer.
"""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any, SupportsFloat, Unpack

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from headwalk._typing import Indices, Positions, checked
from headwalk.data.batches import Batch
from headwalk.data.running import open_host
from headwalk.edits import Edit, ScaleToken
from headwalk.edits.applier import require_same_meaning
from headwalk.edits.targets import RANDOM, TARGET_WORDS, input_hashes, random_slots
from headwalk.engine.sinks import checked_threshold, sink_bar
from headwalk.errors import InputError
from headwalk.run.accumulator import Totals
from headwalk.run.loop import RunOptions
from headwalk.run.sheet import Sheet
from headwalk.select import Mask, Running, Selection, Slots, require_matched
from headwalk.studies.conditions import Conditions
from headwalk.studies.experiment import Experiment, per_input
from headwalk.studies.sinks.key_scores import TokenSet, scored_run
from headwalk.studies.sinks.norm_sweep_result import NormSweep
from headwalk.studies.sinks.sheet_values import choose, keep_keys, kept_keys, layer_indices
from headwalk.tap import Sublayer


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
    **options: Unpack[RunOptions],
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
    host = open_host(model)
    scales = list(dict.fromkeys(map(float, factors)))
    if not scales:
        raise InputError("factors is empty.")
    threshold = checked_threshold(threshold)
    if host.has_decoder and layers is None:
        layers = host.text_layers
    listed = [sublayer.layer for sublayer in host.select(layers)]
    if host.has_decoder and not set(listed) <= set(host.text_layers):
        raise InputError(
            f"norm_sweep scales only in an encoder-decoder's encoder: layers {host.text_layers}."
        )
    chosen_layers = None if layers is None else listed
    selection = Selection.parse(target, "target", TARGET_WORDS)
    edits = [ScaleToken(selection, factor, layers=listed[0], site=site, seed=seed) for factor in scales]
    require_same_meaning(host, edits[:1])
    protocol = {"target": repr(selection), "site": site, "threshold": threshold, "seed": seed}
    arguments = {"factors": scales, "layers": chosen_layers, **protocol}
    experiment = Experiment("norm_sweep", host, inputs, options, arguments)

    def step(batch: Batch, sheet: Sheet) -> None:
        # The clean run, and from it the token to scale.
        run, _ = scored_run(experiment, batch, sheet)
        clean = run.sets[0]
        index_of = layer_indices(run.among(chosen_layers, host), chosen_layers)
        keep_keys(sheet, "scaled", index_of)
        keep_keys(sheet, "measured", clean.by_layer)
        aim = selection
        if selection == RANDOM and clean.is_causal:
            aim = Mask.of(_early_token(clean, seed), "target", as_run=True)
        running = Running(clean.forward, seed=seed)
        token = choose(sheet, aim, clean.tokens, needed_as=f"target={selection}", running=running)
        sheet["has_token"] = token.any(-1)
        sheet["could_be_sink"] = _could_be_sink(clean, token, threshold)

        # A run for each layer and factor.
        def scaled(own_edits: list[Edit], running: list[Sublayer]) -> Tensor:
            if not own_edits:
                return _share_and_score(clean, token, threshold)
            sets = scored_run(experiment, batch, sublayers=running, edits=own_edits)[0].sets
            return _share_and_score(sets[0].after(clean), token, threshold)

        shape = max(index_of.values()) + 1, len(edits), max(clean.by_layer) + 1, 2
        sheet.add_table("score", len(token), *shape)
        conditions = Conditions(experiment, batch, sheet)
        for layer, row in index_of.items():
            for column, edit in enumerate(edits):
                own_edits = [] if edit.factor == 1 else [replace(edit, target=aim, layers=layer)]
                conditions.add_listening("score", (row, column), own_edits, scaled)

    def build(totals: Totals) -> NormSweep:
        if not experiment.interrupted:
            require_matched(totals.facts)
        index_of = layer_indices(kept_keys(totals, "scaled"), chosen_layers)
        measured = kept_keys(totals, "measured")
        table = totals["score"][:, list(index_of.values())]
        shares, scores = table[:, :, :, measured].unbind(-1)
        shares[~totals["could_be_sink"]] = torch.nan
        scores[~totals["has_token"]] = torch.nan
        values = {"sink_share": shares, "token_score": scores}
        data = per_input(totals.numbers, values, scaled_layer=list(index_of), factor=scales, layer=measured)
        notes = []
        if late := int((totals["has_token"] & ~totals["could_be_sink"]).sum()):
            notes.append(
                f"In {late} of {len(table)} inputs too few rows see the target for it to be a sink at any scale, so "
                "they are left out of sink_share. Choose an earlier token."
            )
        data = data.assign_attrs(protocol, notes=notes)
        return NormSweep(experiment.with_protocol(data, totals))

    return experiment.result(step, build)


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


def _share_and_score(
    scores: TokenSet, token: Slots, threshold: float | None
) -> Float[Tensor, "batch layer 2"]:
    """By layer number: the share of heads in which the token is a sink, and its mean score."""
    shape = len(token), max(scores.by_layer) + 1, 2
    table = torch.full(shape, torch.nan, dtype=torch.float64, device="cpu")
    for layer, by_head in scores.by_layer.items():
        table[:, layer, 0] = (scores.is_sink(layer, threshold) & token[:, None]).any(-1).double().mean(1)
        table[:, layer, 1] = (by_head.double() * token[:, None]).amax(-1).mean(1)
    return table
