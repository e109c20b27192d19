"""Does the sink matter more than any other token? After Bismuth (arXiv 2610.19324)."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
import xarray as xr
from jaxtyping import Bool
from torch import Tensor

from headwalk._typing import Indices, Positions, checked, one_of
from headwalk.errors import InputError
from headwalk.experiments.controls import (
    control_slots,
    highest_key_scores,
    parse_controls,
    parse_target,
    target_slots,
)
from headwalk.experiments.losses import DefaultLoss
from headwalk.experiments.metrics import Metric, PaddingTrial, fitted_metric, metric_arguments, metric_values
from headwalk.experiments.set_metrics import SetMetric, set_metric
from headwalk.experiments.sink_sets import FoundSinks
from headwalk.experiments.trials import Runner, Trials, Values
from headwalk.inputs.batches import Batch, Batcher
from headwalk.inputs.running import open_host
from headwalk.interventions import AblateSink
from headwalk.record import Tokens
from headwalk.record.selection import Lookup, Places, require_matched
from headwalk.record.spelling import decoded
from headwalk.report.ablation import SINK_FLAGS, Ablation, bootstrapped, differences
from headwalk.report.result import summarised
from headwalk.runs.intervening import warn_of_convention
from headwalk.stats.sink_rule import checked_threshold

_TEXTS_KEPT = 3


def _position_arrays(
    chosen: dict[str, list[list[int]]], types: list[list[str]], are_sets: bool
) -> dict[str, Any]:
    """Each input's positions, filled up with -1; and in heterogeneous graphs, the node types that they count within."""
    width = max(1, *map(len, chosen["sink"]))

    def array(rows: list[list[Any]], filler: Any) -> tuple[Any, np.ndarray]:
        table = np.array([row + [filler] * (width - len(row)) for row in rows])
        return (("input", "member"), table) if are_sets or width > 1 else ("input", table[:, 0])

    arrays = {f"{key}_position": array(rows, -1) for key, rows in chosen.items()}
    return arrays | ({"sink_type": array(types, "")} if any(types) else {})


def _types_among(chosen: Bool[Tensor, "batch slot"], tokens: Tokens) -> list[list[str]]:
    return [tokens.slot_types[own].tolist() if tokens.by_type else [] for own in chosen.numpy()]


def _ids_among(chosen: Bool[Tensor, "batch slot"], tokens: Tokens) -> list[list[int]]:
    if tokens.known_ids is None:
        return [[] for _ in chosen]
    return [
        ids[own].tolist() for ids, own in zip(tokens.known_ids, chosen & ~tokens.placeholders, strict=True)
    ]


def _commonest_texts(ids: list[list[int]], batcher: Batcher) -> list[list[Any]]:
    """Pairs of a token's text and how often it was ablated."""
    counts = Counter(token for own in ids for token in own).most_common(_TEXTS_KEPT)
    tokenizer = batcher.roster.tokenizer() if counts else None
    return [] if tokenizer is None else [[decoded(tokenizer, [token]), count] for token, count in counts]


def _left_out(values: Values, min_length: int) -> list[str]:
    """Notes on the inputs that could not be ablated. If that is all of them, an error."""
    is_long, sizes = values["length"] >= min_length, values["targets"]
    under, without = int((~is_long).sum()), int((is_long & (sizes == 0)).sum())
    short = int((~values["usable"]).sum()) - under - without
    if under == len(sizes):
        raise InputError(f"Every input is shorter than min_length={min_length}.")
    if under + without == len(sizes):
        raise InputError("target picks no token in any input, so there is nothing to ablate.")
    if not values["usable"].any():
        raise InputError(
            "No input has enough tokens that could be the control: as many as the target has, of the same kind, and "
            "neither first nor in the target. To ablate without a control, use hw.AblateSink in hw.intervene."
        )
    wanted = "as many control tokens as sinks" if sizes.max() > 1 else "a control token"
    notes = {
        f"{under} inputs are shorter than min_length={min_length}, and are left out.": under,
        f"{short} inputs were too short to have {wanted}, and are left out.": short,
        f"target picks no token in {without} inputs, which are left out.": without,
    }
    return [note for note, count in notes.items() if count]


def _no_sink_note(values: Values, threshold: float) -> list[str]:
    highest = values["target_score"][values["used"]]
    weak = highest[highest <= threshold]
    return [
        f"In {len(weak)} of {len(highest)} inputs the chosen token is no sink in the ablated layers: no head there "
        f"gives it more than {score:.3g} of its attention, where a sink has over {threshold}. To leave those out, pass "
        "only='target_is_sink'. To ablate the tokens that stand out in those layers, pass "
        "target=hw.find_sinks(model, inputs, layers=...)."
        for score in weak.sort().values[-1:].tolist()
    ]


def _small_graph_note(values: Values, threshold: float) -> list[str]:
    enough = int(np.ceil(1 / threshold))
    small = int((values["usable"] & values["is_graph"] & (values["length"] < enough)).sum())
    return [
        f"{small} graphs are so small that uniform attention gives every node a score above {threshold}. "
        f"min_length={enough} leaves them out."
    ] * bool(small)


def _where(kept: Bool[Tensor, "input"], values: Tensor) -> Tensor:
    return values.double().masked_fill(~kept.view(-1, *[1] * (values.ndim - 1)), torch.nan)


def _compared(
    conditions: Values, dim: str, rows: np.ndarray, labels: dict[str, Any]
) -> dict[str, xr.DataArray]:
    """The metric under each condition, and the differences, which are paired along `dim`."""
    arrays = {}
    for key, values in conditions.items():
        own = {dim: rows} | ({} if key == "clean" else labels)
        arrays[key] = xr.DataArray(values.numpy().reshape([*map(len, own.values())]), own, list(own))
    pairs = differences(key for key in conditions if key not in ("clean", "sink"))
    return arrays | {key: arrays[first] - arrays[second] for key, (first, second) in pairs.items()}


def _over_the_set(
    metric: SetMetric, conditions: Values, values: Values, labels: dict[str, Any], seed: int
) -> tuple[xr.Dataset, list[str]]:
    """`conditions` holds each input's outputs. They are NaN for a head that its layer lacks."""
    used = values["used"]
    runs = {key: [part[used]] if key == "clean" else part[used].unbind(1) for key, part in conditions.items()}
    outputs = [run for of_key in runs.values() for run in of_key]
    ran = [number for number, run in enumerate(outputs) if not run.isnan().any()]
    found, notes = metric._bootstrap([outputs[number] for number in ran], values["labels"][used], seed)
    table = found.new_full((len(found), len(outputs)), torch.nan)
    table[:, ran] = found
    by_key = dict(zip(runs, table.split([*map(len, runs.values())], 1), strict=True))
    arrays = _compared(by_key, "resample", np.arange(len(table)), labels)
    return bootstrapped(arrays, list(conditions), int(used.sum())), notes


@checked
def sink_ablation(
    model: Any,
    inputs: Any,
    *,
    metric: Metric | str | None = None,
    target: str | Positions = "sink",
    controls: str | Iterable[str] = "random",
    modes: str | Iterable[str] = ("drop", "renormalize"),
    by: str | None = None,
    layers: Indices | None = None,
    threshold: float = 0.3,
    only: str | None = None,
    min_length: int = 1,
    seed: int = 0,
    tokenizer: Any = None,
    batch_size: int | None = None,
    max_length: int | None = None,
    bos: bool | None = None,
    forward: Runner | None = None,
    progress: bool = True,
) -> Ablation:
    """Ablate each input's sink, or its set of sinks, and as a control as many other tokens, and compare a metric.

    In a causal model fewer queries see a later token, which by itself favours the sink.

    Args:
        metric: `metric(logits, batch)` gives one number for each input. `batch` holds the model's arguments,
            any labels, and `input_index`. The default is next-token loss on the text, or a classifier's loss on the
            labels, or without them on the clean run's top class. For a metric of the whole set, give `"roc_auc"`,
            `"average_precision"` or a `set_metric`.
        target: `"sink"` is the token with the highest score in any head of any layer of a clean run. `"mean_sink"` is
            Bismuth's rule: the highest score averaged over all heads and layers. Or give `"first"`, `"virtual"`, a
            position, or a selector, such as `find_sinks` gives. All that it picks in an input is ablated together. An
            input in which it picks nothing is left out.
        controls: Any of three. `"random"` is never a sink, nor a sequence's first token. `"second_sink"` is the
            strongest token outside the target. `"degree"` is the node with the most neighbours, even if that is the
            sink. Each has image tokens for image tokens, text for text, and nodes of the target's node type.
        by: `None` ablates in all chosen layers at once; `"layer"` and `"head"` in one at a time.
        layers: Where to ablate.
        threshold: A token with a higher score in a head of those layers counts as a sink.
        only: `"has_sink"` leaves out the inputs with no sink, and `"target_is_sink"` those whose target is none.
        min_length: Inputs with fewer tokens or nodes are left out. Bismuth uses 4. The other arguments are as for
            `profile`.
    """
    aim, others, threshold = parse_target(target), parse_controls(controls), checked_threshold(threshold)
    only = None if only is None else one_of(only, "only", *SINK_FLAGS)
    metric = set_metric(metric) if isinstance(metric, str) else metric
    host = open_host(model, needs_head=True)
    names = [modes] if isinstance(modes, str) else list(dict.fromkeys(modes))
    if not names:
        raise InputError("modes is empty. Choose 'drop', 'renormalize' or both.")
    warn_of_convention(host, [AblateSink(mode=mode) for mode in names])
    layers = None if layers is None else [sublayer.layer for sublayer in host.select(layers)]
    by = None if by is None else one_of(by, "by", "layer", "head")
    batcher = Batcher(
        host, inputs, tokenizer, batch_size, max_length, bos, opaque_allowed=forward is not None
    )
    trials, loss, lookups = Trials(host, batcher, forward), DefaultLoss(host), set[Lookup]()
    own, metric_name = (None, "") if metric is None else fitted_metric(metric, batcher)
    padding = PaddingTrial(own._checksums if isinstance(own, SetMetric) else own, host)
    # The ablated layers' numbers of heads, the shapes of a set metric's rows, and each input's positions.
    heads: dict[int, int] = {}
    row_shapes: dict[str, torch.Size] = {}
    chosen: dict[str, list[list[int]]] = {key: [] for key in ("sink", *others)}
    types: list[list[str]] = []
    ids: list[list[int]] = []

    def places() -> list[dict[str, Any] | None]:
        if by != "head":
            return [{"layers": layers}] if by is None else [{"layers": layer} for layer in heads]
        return [
            {"heads": [(n, h)]} if h < heads[n] else None for n in heads for h in range(max(heads.values()))
        ]

    def measure(batch: Batch) -> Values:
        scores, output = trials.scores(batch, to_the_end=True)
        heads.update({layer: scores.by_layer[layer].shape[1] for layer in scores.among(layers, host)})
        tokens, sink = scores.tokens, target_slots(scores, aim, seed, lookups)
        masks = {name: control_slots(name, scores, sink, aim, seed) for name in others}
        highest, lengths, size = highest_key_scores(scores, heads), tokens.real.sum(-1), tokens.size
        usable = torch.stack([lengths >= min_length, *(mask.any(-1) for mask in masks.values())]).all(0)
        values = {
            "length": lengths,
            "is_graph": torch.full_like(usable, tokens.graph is not None),
            "targets": sink.sum(-1),
            "usable": usable,
            "target_score": (highest * sink).amax(-1),
            "has_sink": highest.amax(-1) > threshold,
        }
        values["target_is_sink"] = values["target_score"] > threshold
        used = values["used"] = usable if only is None else usable & values[only]
        default = loss.fitted(output, batch, scores) if own is None else None

        def evaluate(output: Any) -> Tensor:
            if default is not None:
                found = default(output)
            elif isinstance(own, SetMetric):
                arguments = metric_arguments(own, output, batch, host)
                found, values["labels"] = own._rows(*arguments, size, row_shapes)
                padding.see(output, batch, own._checksums(*arguments))
            elif own is not None:
                found = metric_values(own, output, batch, size, host).detach()
                padding.see(output, batch, found)
            if not found[used].isfinite().all():
                raise InputError(
                    "The model's output is NaN or infinite for an input. Check the dtype."
                    if isinstance(own, SetMetric)
                    else "The metric is NaN or infinite for an input. Check the metric, the labels and the dtype."
                )
            return _where(used, found)

        def ablated(mask: Tensor, mode: str, place: dict[str, Any] | None) -> Tensor:
            if place is None or not used.any():
                return torch.full_like(values["clean"], torch.nan)
            keys = replace(Places.of(mask, "target"), as_run=True)
            return evaluate(trials.run(batch, [AblateSink(keys, mode=mode, **place)]))

        values["clean"] = evaluate(output)
        del output
        for key, mask in {"sink": sink, **{name: masks[name] & used[:, None] for name in others}}.items():
            values[key] = torch.stack([ablated(mask, mode, place) for mode in names for place in places()], 1)
            chosen[key] += [row[kept].tolist() for row, kept in zip(tokens.positions, mask, strict=True)]
        types.extend(_types_among(sink, tokens))
        ids.extend(_ids_among(sink & used[:, None], tokens))
        return values

    def build(values: Values, numbers: np.ndarray) -> xr.Dataset:
        notes = _left_out(values, min_length) + _small_graph_note(values, threshold)
        if not values["used"].any():
            raise InputError(
                f"only={only!r} leaves no input: no such token has a score above {threshold} in the ablated layers. "
                "Lower threshold=, or leave out only=."
            )
        notes += [padding.fault] * bool(padding.fault)
        notes += _no_sink_note(values, threshold) if aim.choice in ("sink", "mean_sink") else []
        labels: dict[str, Any] = {"mode": names} | ({} if by is None else {"layer": list(heads)})
        labels |= {"head": list(range(max(heads.values())))} if by == "head" else {}
        conditions = {key: values[key] for key in ("clean", *chosen)}
        if isinstance(own, SetMetric):
            data, more = _over_the_set(own, conditions, values, labels, seed)
            notes += more
        else:
            data = summarised(_compared(conditions, "input", numbers, labels))
        flags = {key: _where(values["usable"], values[key]).numpy() for key in SINK_FLAGS}
        data = data.merge(summarised({key: xr.DataArray(flags[key], {"input": numbers}) for key in flags}))
        finished = {key: rows[: len(numbers)] for key, rows in chosen.items()}
        positions = _position_arrays(finished, types[: len(numbers)], isinstance(aim.choice, FoundSinks))
        return data.assign(positions).assign_attrs(
            metric=metric_name or loss.name,
            target=repr(aim),
            target_texts=_commonest_texts(ids[: len(numbers)], batcher),
            unit="node" if values["is_graph"].any() else "token",
            controls=others,
            layers=list(heads),
            threshold=threshold,
            only=only,
            min_length=min_length,
            resamples=own._resamples if isinstance(own, SetMetric) else None,
            seed=seed,
            notes=notes,
        )

    return trials.result(measure, build, Ablation, progress, lambda: require_matched(lookups))
