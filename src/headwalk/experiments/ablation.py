"""Does the sink matter more than any other token? After Bismuth (arXiv 2610.19324)."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
import xarray as xr
from torch import Tensor

from headwalk._typing import Indices, Positions, checked
from headwalk.errors import InputError
from headwalk.experiments.metrics import Metric, PaddingTrial, fitted_metric, metric_values, next_token_loss
from headwalk.experiments.trials import KeyScores, Runner, Trials, Values
from headwalk.inputs.batches import Batch, Batcher
from headwalk.inputs.running import open_host
from headwalk.interventions import AblateSink
from headwalk.interventions.choices import Target, random_slots
from headwalk.interventions.fields import one_of
from headwalk.record.selection import Places
from headwalk.report.kinds import Ablation
from headwalk.report.result import summarised
from headwalk.runs.intervening import warn_of_convention


def _sink_and_control(scores: KeyScores, target: Target, seed: int) -> tuple[Tensor, Tensor]:
    tokens = scores.tokens
    if target.choice == "sink":
        highest = torch.stack([layer.amax(1) for layer in scores.by_layer.values()]).amax(0)
        sink = torch.arange(tokens.slots, device="cpu") == highest.argmax(-1, keepdim=True)
    else:
        sink = target.slots(scores.forward, tokens, seed, set())
    if (sink.sum(-1) != 1).any():
        row = int((sink.sum(-1) != 1).nonzero()[0])
        raise InputError(
            "sink_ablation compares one token with one other, so target must pick one in each input. "
            f"{target} picks {int(sink[row].sum())} in input {tokens.input_numbers[row]}."
        )
    others = (tokens.positions > 0 if tokens.graph is None else tokens.real) & ~sink
    return sink, random_slots(others, scores.forward.input_hashes(tokens), seed)


@checked
def sink_ablation(
    model: Any,
    inputs: Any,
    *,
    metric: Metric | None = None,
    target: str | Positions = "sink",
    modes: str | Iterable[str] = ("drop", "renormalize"),
    by: str | None = None,
    layers: Indices | None = None,
    seed: int = 0,
    tokenizer: Any = None,
    batch_size: int | None = None,
    max_length: int | None = None,
    bos: bool | None = None,
    forward: Runner | None = None,
    progress: bool = True,
) -> Ablation:
    """Ablate each input's sink, and as a control one random other token, and compare a metric.

    A clean run picks the token with the highest score in any head of any layer. The control is never that
    token or the first. In a causal model fewer queries see a later token, which by itself favours the sink.

    Args:
        metric: `metric(logits, batch)` gives one number for each input. `batch` holds the model's arguments,
            any labels, and `input_index`. The default is next-token loss.
        target: `"sink"`, `"first"`, `"virtual"`, a position, or a selector that picks one token in each input.
        by: `None` ablates in all chosen layers at once; `"layer"` and `"head"` in one at a time.
        layers: Where to ablate. The other arguments are as for `profile`.
    """
    host, aim = open_host(model, needs_head=True), Target.parse(target)
    if aim.choice == "random":
        raise InputError("The random token is sink_ablation's control, so it cannot be the target too.")
    names = [modes] if isinstance(modes, str) else list(dict.fromkeys(modes))
    if not names:
        raise InputError("modes is empty. Choose 'drop', 'renormalize' or both.")
    warn_of_convention(host, [AblateSink(mode=mode) for mode in names])
    sublayers = host.select(layers)
    coords: dict[str, list[Any]] = {"mode": names}
    places: list[dict[str, Any] | None] = [{"layers": layers}]
    if by is not None:
        coords["layer"] = [sublayer.layer for sublayer in sublayers]
        places = [{"layers": sublayer.layer} for sublayer in sublayers]
        if one_of(by, "by", "layer", "head") == "head":
            counts = {sublayer.layer: host.sizes(sublayer).heads for sublayer in sublayers}
            coords["head"] = list(range(max(counts.values())))
            places = [{"heads": [(n, h)]} if h < counts[n] else None for n in counts for h in coords["head"]]
    batcher = Batcher(
        host, inputs, tokenizer, batch_size, max_length, bos, opaque_allowed=forward is not None
    )
    trials = Trials(host, batcher, forward)
    metric, metric_name = (None, "next-token loss") if metric is None else fitted_metric(metric, batcher)
    padding = PaddingTrial(metric, host)

    def measure(batch: Batch) -> Values:
        scores, output = trials.scores(batch, to_the_end=True)
        sink, control = _sink_and_control(scores, aim, seed)
        usable, size = control.any(-1), len(sink)

        def evaluate(output: Any) -> Tensor:
            if metric is None:
                values = next_token_loss(output, batch, scores, host.vocabulary_size)
            else:
                values = metric_values(metric, output, batch, size, host).detach()
                padding.see(output, batch, values)
            if not values[usable].isfinite().all():
                raise InputError(
                    "The metric is NaN or infinite for an input. Check the metric, the labels and the dtype."
                )
            return values.where(usable, torch.nan)

        def ablated(mask: Tensor, mode: str, place: dict[str, Any] | None) -> Tensor:
            if place is None or not usable.any():
                return torch.full((size,), torch.nan, dtype=torch.float64, device="cpu")
            chosen = replace(Places.of(mask, "target"), as_run=True)
            return evaluate(trials.run(batch, [AblateSink(chosen, mode=mode, **place)]))

        values = {"clean": evaluate(output)}
        del output
        for key, mask in (("sink", sink), ("random", control)):
            values[key] = torch.stack([ablated(mask, mode, place) for mode in names for place in places], 1)
            values[f"{key}_position"] = ((scores.tokens.positions + 1) * mask).sum(-1) - 1
        return values

    def build(values: Values, numbers: np.ndarray) -> xr.Dataset:
        labels: dict[str, Any] = {"input": numbers, **coords}
        clean = xr.DataArray(values["clean"].numpy(), {"input": numbers})
        shape = [len(labels[dim]) for dim in labels]
        sink, random = (
            xr.DataArray(values[key].view(shape).numpy(), labels, list(labels)) for key in ("sink", "random")
        )
        effects = {"sink_effect": sink - clean, "random_effect": random - clean, "excess": sink - random}
        data = summarised({"clean": clean, "sink": sink, "random": random, **effects})
        short = int(clean.isnull().sum())
        if short == len(numbers):
            raise InputError(
                "No input has a token that could be the control: one that is neither first nor the sink."
            )
        return data.assign(
            {key: ("input", values[key].numpy()) for key in Ablation._plain_arrays}
        ).assign_attrs(
            metric=metric_name,
            target=repr(aim),
            layers=[sublayer.layer for sublayer in sublayers],
            seed=seed,
            notes=[f"{short} inputs were too short to have a control token, and are left out."] * bool(short)
            + [padding.fault] * bool(padding.fault),
        )

    return trials.result(measure, build, Ablation, progress)
