"""Does the sink matter more than a like token that is none? After Bismuth (arXiv 2610.19324)."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
import xarray as xr
from jaxtyping import Bool
from torch import Tensor

from headwalk._typing import Indices, Positions, checked, one_of
from headwalk.api.intervene import require_same_meaning
from headwalk.data.batches import Batch, Batcher
from headwalk.data.running import open_host
from headwalk.edits import AblateSink
from headwalk.edits.choices import Target
from headwalk.engine.sinks import checked_threshold, rule_in_words
from headwalk.errors import InputError
from headwalk.hosts import Host
from headwalk.results.result import summarised
from headwalk.select.selection import Lookup, require_matched
from headwalk.studies.metrics import Metric, Scorer, set_metric
from headwalk.studies.metrics.default import default_metric
from headwalk.studies.metrics.whole_set import SetMetric, SetScorer, bootstrap, misshapen
from headwalk.studies.sinks.ablated_tokens import AblatedTokens
from headwalk.studies.sinks.ablation_result import SINK_FLAGS, Ablation, bootstrapped, differences
from headwalk.studies.sinks.controls import Aim, aims_in, parse_controls, parse_target
from headwalk.studies.sinks.key_scores import KeyScores, scored_run
from headwalk.studies.sinks.sink_sets import FoundSinks
from headwalk.studies.trials import Runner, Trials, Values

_MODES = ("drop", "renormalize")


def _modes_for(host: Host, modes: str | Iterable[str] | None) -> tuple[list[str], list[str]]:
    """The modes to run, and a note on any default that these weights do not allow."""
    if modes is None:
        if AblateSink(mode="drop")._changed_in(host):
            return ["renormalize"], [
                "Mode drop is left out: TransformerLens has processed these weights, so it would not do what it does "
                "to the original model. To have it, process them with fold_value_biases=False."
            ]
        modes = _MODES
    names = [modes] if isinstance(modes, str) else list(dict.fromkeys(modes))
    if not names:
        raise InputError("modes is empty. Choose 'drop', 'renormalize' or both.")
    require_same_meaning(host, [AblateSink(mode=mode) for mode in names])
    return names, []


def _left_out(values: Values, min_length: int) -> list[str]:
    """Notes on the inputs that could not be ablated. If that is all of them, an error."""
    is_long, sizes = values["length"] >= min_length, values["targets"]
    under, without = int((~is_long).sum()), int((is_long & (sizes == 0)).sum())
    short = int((is_long & (sizes > 0) & ~values["has_controls"]).sum())
    unscored = int((~values["usable"]).sum()) - under - without - short
    if under == len(sizes):
        raise InputError(f"Every input is shorter than min_length={min_length}.")
    if under + without == len(sizes):
        raise InputError("target picks no token in any input, so there is nothing to ablate.")
    if under + without + short == len(sizes):
        raise InputError(
            "No input has enough tokens that could be the control: as many as the target has, of the same kind, and "
            "neither first nor in the target. In a causal model they are not last or sinks either. To ablate without "
            "a control, use hw.AblateSink in hw.intervene."
        )
    if not values["usable"].any():
        raise InputError("No input has a token to score: the labels are -100 everywhere.")
    wanted = "as many control tokens as sinks" if sizes.max() > 1 else "a control token"
    notes = {
        f"{under} inputs are shorter than min_length={min_length}, and are left out.": under,
        f"{short} inputs were too short to have {wanted}, and are left out.": short,
        f"target picks no token in {without} inputs, which are left out.": without,
        f"{unscored} inputs have no labelled token, and are left out.": unscored,
    }
    return [note for note, count in notes.items() if count]


def _small_graph_note(values: Values, threshold: float | None) -> list[str]:
    if threshold is None:
        return []
    small = int((values["usable"] & values["is_graph"] & (values["length"] * threshold < 1)).sum())
    if not small:
        return []
    return [
        f"{small} graphs are so small that uniform attention gives every node a score above {threshold}. "
        "Leave out threshold= to allow for that."
    ]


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
    drawn, notes = bootstrap(metric, [outputs[number] for number in ran], values["labels"][used], seed)
    found = torch.from_numpy(drawn)
    table = found.new_full((len(found), len(outputs)), torch.nan)
    table[:, ran] = found
    by_key = dict(zip(runs, table.split([*map(len, runs.values())], 1), strict=True))
    arrays = _compared(by_key, "resample", np.arange(len(table)), labels)
    return bootstrapped(arrays, list(conditions), int(used.sum())), notes


@dataclass
class _Experiment:
    """`measure` runs one batch under every condition, and `build` makes the result of all their values."""

    trials: Trials
    batcher: Batcher
    metric: Metric | None
    target: Target
    controls: list[str]
    modes: list[str]
    by: str | None
    layers: list[int] | None
    threshold: float | None
    only: str | None
    min_length: int
    seed: int
    notes: list[str]
    lookups: set[Lookup] = field(default_factory=set)

    def __post_init__(self) -> None:
        self._metric_name = ""
        if self.metric is not None:
            kind: Any = SetScorer if isinstance(self.metric, SetMetric) else Scorer
            self._scorer = kind(self.metric, self.trials.host, self.batcher.roster)
            self._metric_name = self._scorer.name
        self._tokens = AblatedTokens(["sink", *self.controls], by_layer=self.target.choice == "sink")
        # The ablated layers' numbers of heads, and the shapes of a set metric's rows.
        self._heads: dict[int, int] = {}
        self._row_shapes: dict[str, torch.Size] = {}
        self._control_rules: set[str] = set()

    def measure(self, batch: Batch) -> Values:
        run, output = scored_run(self.trials, batch, to_the_end=True)
        layers = run.among(self.layers, self.trials.host)
        self._heads.update({layer: run.heads[layer] for layer in layers})
        aims = aims_in(run, layers, self.target, self.controls, self.threshold, self.seed, self.lookups)
        self._control_rules.update("nearest" if aim.scores.is_causal else "uniform" for aim in aims)

        values = self._which_inputs(run, aims)
        evaluate = self._fitted_metric(output, batch, run, values)
        used = values["used"] = (
            values["usable"] if self.only is None else values["usable"] & values[self.only]
        )
        values["clean"] = self._finite(evaluate(output), used)
        del output

        def ablated(condition: str, mode: str, place: tuple[list[int], int | None]) -> Tensor:
            edits = [edit for aim in aims for edit in aim.edits(condition, mode, *place, used)]
            if not edits:
                return torch.full_like(values["clean"], torch.nan)
            return self._finite(evaluate(self.trials.run(batch, edits)), used)

        for condition in ("sink", *self.controls):
            runs = [ablated(condition, mode, place) for mode in self.modes for place in self._places()]
            values[condition] = torch.stack(runs, 1)
        self._tokens.add(aims, used)
        return values

    def _places(self) -> list[tuple[list[int], int | None]]:
        """For each run, its layers and its head."""
        if self.by is None:
            return [(list(self._heads), None)]
        heads = range(max(self._heads.values())) if self.by == "head" else [None]
        return [([layer], head) for layer in self._heads for head in heads]

    def _which_inputs(self, run: KeyScores, aims: list[Aim]) -> Values:
        tokens = run.sets[0].tokens
        values = {
            "length": tokens.real.sum(-1),
            "is_graph": torch.full((tokens.size,), tokens.graph is not None, device="cpu"),
            "targets": torch.stack([aim.slots["sink"].sum(-1) for aim in aims]).amax(0),
            "has_controls": torch.stack([aim.has_controls for aim in aims]).all(0),
            "has_sink": torch.cat([aim.sinks for aim in aims], 1).any(1),
            "target_is_sink": torch.cat([aim.sinks & aim.slots["sink"] for aim in aims], 1).any(1),
        }
        is_long = values["length"] >= self.min_length
        return values | {"usable": is_long & (values["targets"] > 0) & values["has_controls"]}

    def _fitted_metric(
        self, clean: Any, batch: Batch, run: KeyScores, values: Values
    ) -> Callable[[Any], Tensor]:
        """The metric of any output for this batch. It may add labels to `values`, or narrow the usable inputs."""
        metric, host, size = self.metric, self.trials.host, run.sets[0].tokens.size
        if metric is None:
            default = default_metric(host, clean, batch, run.sets)
            if self._metric_name not in ("", default.name):
                raise InputError(
                    "Some batches have labels and others have none, so their losses cannot be averaged."
                )
            self._metric_name = default.name
            values["usable"] = values["usable"] & default.has_value
            return default.of_output

        if isinstance(metric, SetMetric):
            outputs, values["labels"] = self._scorer.rows(clean, batch, size)
            for name, rows in (("outputs", outputs), ("labels", values["labels"])):
                if self._row_shapes.setdefault(name, rows.shape[1:]) != rows.shape[1:]:
                    raise misshapen(name, list(rows.shape))
        return lambda output: self._scorer(output, batch, size).detach()

    def _finite(self, found: Tensor, used: Bool[Tensor, "batch"]) -> Tensor:
        if not found[used].isfinite().all():
            raise InputError(
                "The model's output is NaN or infinite for an input. Check the dtype."
                if isinstance(self.metric, SetMetric)
                else "The metric is NaN or infinite for an input. Check the metric, the labels and the dtype."
            )
        return _where(used, found)

    def build(self, values: Values, numbers: np.ndarray) -> xr.Dataset:
        notes = self.notes + _left_out(values, self.min_length) + _small_graph_note(values, self.threshold)
        if not values["used"].any():
            raise InputError(
                f"only={self.only!r} leaves no input: in the ablated layers, no such token has a score "
                f"{rule_in_words(self.threshold)}. Lower threshold=, or leave out only=."
            )
        labels: dict[str, Any] = {"mode": self.modes}
        if self.by is not None:
            labels["layer"] = list(self._heads)
        if self.by == "head":
            labels["head"] = list(range(max(self._heads.values())))
        conditions = {key: values[key] for key in ("clean", "sink", *self.controls)}
        if isinstance(self.metric, SetMetric):
            data, more = _over_the_set(self.metric, conditions, values, labels, self.seed)
            notes += more
        else:
            data = summarised(_compared(conditions, "input", numbers, labels))
        flags = {key: _where(values["usable"], values[key]).numpy() for key in SINK_FLAGS}
        data = data.merge(summarised({key: xr.DataArray(flags[key], {"input": numbers}) for key in flags}))
        positions = self._tokens.arrays(
            len(numbers), list(self._heads), isinstance(self.target.choice, FoundSinks)
        )
        return data.assign(positions).assign_attrs(
            metric=self._metric_name,
            target=repr(self.target),
            target_texts=self._tokens.commonest_texts(len(numbers), self.batcher.roster),
            unit="node" if values["is_graph"].any() else "token",
            controls=self.controls,
            control_rule="mixed" if len(self._control_rules) > 1 else min(self._control_rules),
            layers=list(self._heads),
            threshold=self.threshold,
            only=self.only,
            min_length=self.min_length,
            resamples=self.metric._resamples if isinstance(self.metric, SetMetric) else None,
            seed=self.seed,
            notes=notes,
        )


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
    tokenizer: Any = None,
    batch_size: int | None = None,
    max_length: int | None = None,
    bos: bool | None = None,
    forward: Runner | None = None,
    progress: bool = True,
) -> Ablation:
    """Ablate each input's sink, or its set of sinks, and as a control as many other tokens, and compare a metric.

    Where an encoder-decoder's decoder runs, its tokens have a target and controls of their own.

    Args:
        metric: `metric(logits, batch)` gives one number for each input. `batch` holds the model's arguments,
            any labels, and `input_index`. The default is next-token loss on the text, or the loss on the labels, or a
            classifier's on the clean run's top class. With none of those, it is the output's distance from the clean
            one, over that one's norm. For a metric of the whole set, give `"roc_auc"`, `"average_precision"` or a
            `set_metric`.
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
    aim, others, threshold = parse_target(target), parse_controls(controls), checked_threshold(threshold)
    only = None if only is None else one_of(only, "only", *SINK_FLAGS)
    by = None if by is None else one_of(by, "by", "layer", "head")
    metric = set_metric(metric) if isinstance(metric, str) else metric
    host = open_host(model, needs_head=True)
    names, notes = _modes_for(host, modes)
    chosen = None if layers is None else [sublayer.layer for sublayer in host.select(layers)]
    batcher = Batcher(
        host, inputs, tokenizer, batch_size, max_length, bos, opaque_allowed=forward is not None
    )
    trials = Trials(host, batcher, forward)
    experiment = _Experiment(
        trials, batcher, metric, aim, others, names, by, chosen, threshold, only, min_length, seed, notes
    )
    return trials.result(
        experiment.measure, experiment.build, Ablation, progress, lambda: require_matched(experiment.lookups)
    )
