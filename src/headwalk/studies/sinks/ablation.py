"""Does the sink matter more than a like token that is none? After Bismuth (arXiv 2610.19324).

Each batch runs once as it is, which shows its sinks and gives the clean metric. It then runs once for each condition:
with the target ablated, and with each control ablated in its place. The result pairs those values by input.
"""

from collections.abc import Iterable
from functools import partial
from itertools import product
from typing import Any, Unpack

import numpy as np
import torch
import xarray as xr
from torch import Tensor

from headwalk._typing import Indices, Positions, checked, one_of
from headwalk.data.batches import Batch
from headwalk.data.running import open_host
from headwalk.edits import AblateSink
from headwalk.edits.applier import require_same_meaning
from headwalk.engine.sinks import checked_threshold, rule_in_words
from headwalk.errors import InputError
from headwalk.hosts import Host
from headwalk.record.facts import Fact, values_of
from headwalk.results.arrays import summarised
from headwalk.run.accumulator import Totals
from headwalk.run.loop import RunOptions
from headwalk.run.sheet import Sheet
from headwalk.select import require_matched
from headwalk.studies.conditions import Conditions
from headwalk.studies.experiment import per_input
from headwalk.studies.metrics import Metric, parse_metric
from headwalk.studies.metrics.experiment import Baseline, MetricExperiment
from headwalk.studies.metrics.reading import Reading
from headwalk.studies.metrics.whole_set import SetMetric, SetScorer, bootstrap, require_one_shape
from headwalk.studies.sinks.ablation_result import SINK_FLAGS, Ablation, bootstrapped, differences
from headwalk.studies.sinks.controls import (
    Aim,
    TokenChoice,
    ablated_arrays,
    commonest_texts,
    keep_ablated,
    parse_controls,
    parse_target,
)
from headwalk.studies.sinks.key_scores import KeyScores, scored_run
from headwalk.studies.sinks.sheet_values import keep_keys, kept_keys, layer_indices
from headwalk.studies.sinks.sink_sets import FoundSinks


@checked
def sink_ablation(
    model: Any,
    inputs: Any,
    *,
    metric: Metric | str | None = None,
    target: str | Positions = "mean_sink",
    controls: str | Iterable[str] = "random",
    modes: str | Iterable[str] | None = None,
    by: str | None = None,
    layers: Indices | None = None,
    threshold: float | None = None,
    only: str | None = None,
    min_length: int = 1,
    seed: int = 0,
    **options: Unpack[RunOptions],
) -> Ablation:
    """Ablate each input's sink, or its set of sinks, and as a control as many other tokens, and compare a metric.

    Where an encoder-decoder's decoder runs, its tokens have a target and controls of their own.

    Args:
        metric: `"loss"`, `"kl"`, one that `logit_diff`, `prob_diff` or `log_prob` builds, or `metric(logits, batch)`,
            which gives one number for each input. `batch` holds the model's arguments, any labels, and `input_index`.
            The default, `"loss"`, is next-token loss on the text, or the loss on the labels, or a classifier's on the
            clean run's top class. With none of those, it is the output's distance from the clean one, over that one's
            norm. For a metric of the whole set, give `"roc_auc"`, `"average_precision"` or a `set_metric`.
        target: `"mean_sink"` is the token with the highest score in a clean run, averaged over all heads and layers,
            which is Bismuth's rule. `"sink"` is each layer's own, as for `AblateSink`. Or give `"first"`, `"virtual"`,
            a position, or a selector, such as `find_sinks` gives. All that it picks in an input is ablated together.
            An input in which it picks nothing is left out.
        controls: Any of three. In a causal model `"random"` is the nearest token before or after the target, by a
            seeded coin, that is not a sink, the first or the last. Elsewhere it is drawn from all but the target and
            a sequence's first token. `"second_sink"` is the strongest token outside the target. `"degree"` is the node
            with the most neighbours, even if that is the sink. Each has image tokens for image tokens, text for text,
            and nodes of the target's node type.
        modes: `"drop"`, `"renormalize"` or both. The default is both, or the second where value biases are folded.
        by: `None` ablates in all chosen layers at once; `"layer"` and `"head"` in one at a time.
        layers: Where to ablate.
        threshold: As for `Sinks`. A token counts as a sink if it is one in some head of those layers.
        only: `"has_sink"` leaves out the inputs with no sink, and `"target_is_sink"` those whose target is none.
        min_length: Inputs with fewer tokens or nodes are left out. Bismuth uses 4. The other arguments are as for
            `profile`.
    """
    choice = TokenChoice(parse_target(target), parse_controls(controls), checked_threshold(threshold), seed)
    only = None if only is None else one_of(only, "only", *SINK_FLAGS)
    by = None if by is None else one_of(by, "by", "layer", "head")
    metric = parse_metric("loss" if metric is None else metric, takes_sets=True)
    host = open_host(model, needs_head=True)
    modes, mode_notes = _modes_for(host, modes)
    chosen = None if layers is None else [sublayer.layer for sublayer in host.select(layers)]

    conditions = ["sink", *choice.controls]
    protocol = {**vars(choice), "only": only, "min_length": min_length}
    # Checkpoints know the default as None.
    arguments = {
        "metric": None if metric == "loss" else metric,
        "modes": modes,
        "by": by,
        "layers": chosen,
        **protocol,
    }
    whole_set = metric if isinstance(metric, SetMetric) else None
    experiment = MetricExperiment("sink_ablation", host, inputs, options, arguments, metric)
    experiment.measures_rounding = False

    def step(batch: Batch, sheet: Sheet) -> None:
        # The clean run, and from it the tokens to ablate.
        run, baseline = _clean_run(experiment, batch, sheet)
        index_of = layer_indices(run.among(chosen, host), chosen)
        keep_keys(sheet, "ablated", index_of)
        aims = choice.aims(run, list(index_of), sheet)

        # The inputs that can be ablated and scored.
        _sort_inputs(sheet, run, aims, min_length)
        sheet["usable"] &= baseline.has_value
        used = sheet["used"] = sheet["usable"] if only is None else sheet["usable"] & sheet[only]
        keep_ablated(sheet, aims, index_of)
        baseline = baseline.only(used)

        # A run for each mode, place and condition. A head that its layer lacks stays NaN.
        clean = sheet["clean"] = baseline.values.detach()
        places = _places(by, index_of, max(run.heads[layer] for layer in index_of))
        shape = [max(indices) + 1 for indices in zip(*places, strict=True)]
        for condition in conditions:
            sheet.add_table(condition, len(used), len(modes), *shape, *clean.shape[1:])
        runs = Conditions(experiment, batch, sheet, baseline.reading)
        for mode, index, condition in product(modes, places, conditions):
            edits = [edit for aim in aims for edit in aim.edits(condition, mode, *places[index], used)]
            finish = Tensor.detach if edits else partial(torch.full_like, fill_value=torch.nan)
            runs.add(condition, (modes.index(mode), *index), edits, finish)

    def build(totals: Totals) -> Ablation:
        if whole_set is not None and not experiment.totals(whole_batches=True).is_empty:
            # Its conditions must all cover the same inputs, so a half-finished batch is left out.
            totals = experiment.totals(whole_batches=True)

        # What only all the inputs together can show.
        if not experiment.interrupted:
            require_matched(totals.facts)
        metric_name = experiment.metric_name(totals)
        require_one_shape(totals.facts)
        notes = mode_notes + _left_out(totals, min_length, host) + _small_graphs(totals, choice.threshold)
        if not totals["used"].any():
            raise InputError(
                f"only={only!r} leaves no input: in the ablated layers, no such token has a score "
                f"{rule_in_words(choice.threshold)}. Lower threshold=, or leave out only=."
            )

        # The metric under each condition, and their differences.
        index_of = layer_indices(kept_keys(totals, "ablated"), chosen)
        tables = {condition: totals[condition] for condition in conditions}
        labels: dict[str, Any] = {"mode": modes}
        if by is not None:
            labels["layer"] = list(index_of)
            tables = {condition: table[:, :, list(index_of.values())] for condition, table in tables.items()}
        if by == "head":
            labels["head"] = range(tables["sink"].shape[3])
        tables = {"clean": totals["clean"], **tables}
        if whole_set is None:
            data = summarised(_compared(tables, "input", totals.numbers.numpy(), labels))
        else:
            data, set_notes = _over_the_set(whole_set, tables, totals, labels, seed)
            notes += set_notes

        # Which inputs had a sink, which tokens were ablated, and the protocol.
        flags = {key: totals[key].double().where(totals["usable"], torch.nan) for key in SINK_FLAGS}
        data = data.merge(per_input(totals.numbers, flags))
        is_found = isinstance(choice.target, FoundSinks)
        data = data.assign(ablated_arrays(totals, conditions, index_of, are_sets=is_found))
        control_rules = values_of("control rule", totals.facts)
        data = data.assign_attrs(
            protocol,
            metric=metric_name,
            target=repr(choice.target),
            target_rule="found" if is_found else choice.word or "given",
            target_texts=commonest_texts(totals, experiment.batcher.run_inputs),
            unit="node" if totals["is_graph"].any() else "token",
            control_rule="mixed" if len(control_rules) > 1 else control_rules[0],
            layers=list(index_of),
            resamples=None if whole_set is None else whole_set._resamples,
            notes=notes,
        )
        return Ablation(experiment.with_protocol(data, totals))

    return experiment.result(step, build)


def _modes_for(host: Host, modes: str | Iterable[str] | None) -> tuple[list[str], list[str]]:
    """The modes to run, and a note on any default that these weights do not allow."""
    if modes is None:
        if AblateSink(mode="drop")._changed_in(host):
            return ["renormalize"], [
                "Mode drop is left out: TransformerLens has processed these weights, so it would not do what it does "
                "to the original model. To have it, process them with fold_value_biases=False."
            ]
        modes = "drop", "renormalize"
    names = [modes] if isinstance(modes, str) else list(dict.fromkeys(modes))
    if not names:
        raise InputError("modes is empty. Choose 'drop', 'renormalize' or both.")
    require_same_meaning(host, [AblateSink(mode=mode) for mode in names])
    return names, []


def _places(
    by: str | None, index_of: dict[int, int], heads: int
) -> dict[tuple[int, ...], tuple[list[int], int | None]]:
    """The layers and the head that each run ablates in, by its index in the tables."""
    if by is None:
        return {(): (list(index_of), None)}
    if by == "layer":
        return {(index,): ([layer], None) for layer, index in index_of.items()}
    return {(index, head): ([layer], head) for layer, index in index_of.items() for head in range(heads)}


def _sort_inputs(sheet: Sheet, run: KeyScores, aims: list[Aim], min_length: int) -> None:
    tokens = run.sets[0].tokens
    sheet["length"] = tokens.in_prompt.sum(-1)
    sheet["is_graph"] = torch.full((tokens.size,), tokens.graph is not None, device="cpu")
    sheet["targets"] = torch.stack([aim.slots["sink"].sum(-1) for aim in aims]).amax(0)
    sheet["has_controls"] = torch.stack([aim.has_controls for aim in aims]).all(0)
    sheet["has_sink"] = torch.cat([aim.sinks for aim in aims], 1).any(1)
    sheet["target_is_sink"] = torch.cat([aim.sinks & aim.slots["sink"] for aim in aims], 1).any(1)
    sheet["usable"] = (sheet["length"] >= min_length) & (sheet["targets"] > 0) & sheet["has_controls"]


def _clean_run(experiment: MetricExperiment, batch: Batch, sheet: Sheet) -> tuple[KeyScores, Baseline]:
    """For a metric of the whole set, it also keeps the labels."""
    runs = []

    def run(reading: Reading | None) -> Any:
        scores, output = scored_run(experiment, batch, sheet, to_the_end=True)
        runs.append(scores)
        if isinstance(experiment.metric, SetScorer):
            outputs, sheet["labels"] = experiment.metric.rows(output, batch, len(sheet.lengths))
            sheet.facts.add(Fact("outputs", str(list(outputs.shape[1:]))))
            sheet.facts.add(Fact("labels", str(list(sheet["labels"].shape[1:]))))
            require_one_shape(experiment.totals().facts | sheet.facts)
        return output if reading is None else reading.picked(output)

    baseline = experiment.baseline(batch, sheet, run)
    return runs[0], baseline


def _left_out(totals: Totals, min_length: int, host: Host) -> list[str]:
    """Notes on the inputs that could not be ablated. If that is all of them, an error."""
    is_long = totals["length"] >= min_length
    sizes = totals["targets"]
    under = int((~is_long).sum())
    without = int((is_long & (sizes == 0)).sum())
    short = int((is_long & (sizes > 0) & ~totals["has_controls"]).sum())
    unscored = int((~totals["usable"]).sum()) - under - without - short
    if under == len(sizes):
        raise InputError(f"Every input is shorter than min_length={min_length}.")
    if under + without == len(sizes):
        raise InputError("target picks no token in any input, so there is nothing to ablate.")
    if under + without + short == len(sizes):
        of_decoder = ""
        if host.has_decoder:
            of_decoder = (
                " A decoder needs them too, and log_prob's answer does not count. To leave it out, pass "
                f"layers={host.text_layers}."
            )
        raise InputError(
            "No input has enough tokens that could be the control: as many as the target has, of the same kind, and "
            "neither first nor in the target. In a causal model they are not last or sinks either. To ablate without "
            f"a control, use hw.AblateSink in hw.intervene.{of_decoder}"
        )
    if not totals["usable"].any():
        raise InputError("No input has a token to score: the labels are -100 everywhere.")
    wanted = "as many control tokens as sinks" if sizes.max() > 1 else "a control token"
    notes = {
        f"{under} inputs are shorter than min_length={min_length}, and are left out.": under,
        f"{short} inputs were too short to have {wanted}, and are left out.": short,
        f"target picks no token in {without} inputs, which are left out.": without,
        f"{unscored} inputs have no labelled token, and are left out.": unscored,
    }
    return [note for note, count in notes.items() if count]


def _small_graphs(totals: Totals, threshold: float | None) -> list[str]:
    if threshold is None:
        return []
    small = int((totals["usable"] & totals["is_graph"] & (totals["length"] * threshold < 1)).sum())
    if not small:
        return []
    return [
        f"{small} graphs are so small that uniform attention gives every node a score above {threshold}. "
        "Leave out threshold= to allow for that."
    ]


def _compared(
    conditions: dict[str, Tensor], dim: str, rows: np.ndarray, labels: dict[str, Any]
) -> dict[str, xr.DataArray]:
    """The metric under each condition, and the differences, which are paired along `dim`."""
    arrays = {}
    for key, values in conditions.items():
        own = {dim: rows} if key == "clean" else {dim: rows, **labels}
        arrays[key] = xr.DataArray(values.numpy().reshape([*map(len, own.values())]), own, list(own))
    pairs = differences(key for key in conditions if key not in ("clean", "sink"))
    return arrays | {key: arrays[first] - arrays[second] for key, (first, second) in pairs.items()}


def _over_the_set(
    metric: SetMetric, conditions: dict[str, Tensor], totals: Totals, labels: dict[str, Any], seed: int
) -> tuple[xr.Dataset, list[str]]:
    """`conditions` holds each input's outputs in each run. They are NaN for a run that did not take place."""
    used = totals["used"]
    inputs = int(used.sum())
    row = conditions["clean"].shape[1:]
    runs = {key: table[used].reshape(inputs, -1, *row).unbind(1) for key, table in conditions.items()}
    outputs = [run for of_key in runs.values() for run in of_key]
    ran = [number for number, run in enumerate(outputs) if not run.isnan().any()]
    found, notes = bootstrap(metric, [outputs[number] for number in ran], totals["labels"][used], seed)
    table = torch.full((len(found), len(outputs)), torch.nan, dtype=torch.float64, device="cpu")
    table[:, ran] = torch.from_numpy(found)
    by_key = dict(zip(runs, table.split([*map(len, runs.values())], 1), strict=True))
    arrays = _compared(by_key, "resample", np.arange(len(table)), labels)
    return bootstrapped(arrays, list(conditions), inputs), notes
