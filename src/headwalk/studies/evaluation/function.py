"""What do these edits do to this metric?

Each batch runs once as it is, and then once for each condition, which is a named list of edits. Whatever can be refused
without the inputs is refused first. That an edit selected nothing shows only at the end, since any batch may hold its
tokens.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from typing import Any, Unpack

from headwalk._typing import checked
from headwalk.api.intervene import flat_edits
from headwalk.captures import Connection
from headwalk.captures.recorder import Recorder
from headwalk.captures.stream import Flow
from headwalk.data.batches import Batch
from headwalk.data.running import open_host
from headwalk.edits import Edit, KeepOnly, Patch, fitted
from headwalk.edits.applier import Applier, plan_for, require_effect, require_same_meaning, unreached
from headwalk.edits.flow_trace import FlowTrace
from headwalk.errors import InputError
from headwalk.hosts import Host
from headwalk.record.facts import Fact
from headwalk.run.accumulator import Totals
from headwalk.run.loop import RunOptions, batcher_for
from headwalk.run.sheet import Sheet
from headwalk.studies.circuits.pairs import Pair
from headwalk.studies.conditions import Conditions, naming
from headwalk.studies.evaluation.names import Label, labels_of
from headwalk.studies.evaluation.result import Evaluation, paired
from headwalk.studies.experiment import Experiment, per_input, require_ran
from headwalk.studies.metrics import Metric, parse_metric
from headwalk.studies.metrics.experiment import MetricExperiment

# Begins the kind of a fact about one condition's edits.
_OF_CONDITION = "of condition "


@dataclass(frozen=True, eq=False)
class _Condition:
    # Its place in the result.
    number: int
    label: Label
    edits: list[Edit]

    @property
    def name(self) -> str:
        return repr(self.label)

    def keep_facts(self, sheet: Sheet, facts: set[Fact]) -> None:
        sheet.facts |= {fact._replace(kind=f"{_OF_CONDITION}{self.number}: {fact.kind}") for fact in facts}


@checked
def evaluate(
    model: Any,
    inputs: Any,
    edits: Any,
    *,
    metric: Metric | str = "loss",
    sources: Any = None,
    **options: Unpack[RunOptions],
) -> Evaluation:
    """Run the inputs under each of several sets of edits, and see how a metric moves.

    Args:
        edits: A dict from each condition's name to an edit, or to a list of edits that act together. An empty list is
            a control. If all names are numbers they stay numbers, and otherwise each is labelled by its text.
        metric: `"loss"`, `"kl"`, one that `logit_diff`, `prob_diff` or `log_prob` builds, or `metric(logits, batch)`,
            which gives one number for each input.
        sources: A twin for each input. An edit that takes a source and was given none, such as `Patch(site="z")`,
            takes it from that twin. The other arguments are as for `profile`.
    """
    conditions = _parsed(edits)
    metric = parse_metric(metric)
    host = open_host(model, needs_head=True)
    last_layers = [_last_layer(host, condition) for condition in conditions]
    takers = _source_takers(host, conditions, sources is not None)
    conditions = _with_means(host, conditions, options)
    for condition in conditions:
        _require_fit(host, condition)
    described = {str(each.label): [edit._description() for edit in each.edits] for each in conditions}
    experiment = MetricExperiment(
        "evaluate",
        host,
        inputs,
        options,
        {"metric": metric, "edits": list(described.items())},
        metric,
        sources=sources,
        equal_lengths=any(getattr(edit, "source_queries", None) is None for edit in takers),
    )
    # Neighbours that end in the same layer can run together.
    in_running_order = sorted(conditions, key=lambda condition: last_layers[condition.number])

    def step(batch: Batch, sheet: Sheet) -> None:
        source = _captured_source(experiment, batch, takers) if takers else None
        clean = experiment.baseline(batch, sheet)
        sheet["baseline"] = clean.values
        sheet.add_table("value", len(clean.values), len(conditions))
        runs = Conditions(experiment, batch, sheet, clean.reading)
        for condition in in_running_order:
            runs.add(
                "value",
                (condition.number,),
                [edit if source is None else edit._with_source(source) for edit in condition.edits],
                lambda values: values,
                name=condition.name,
                keep_facts=partial(condition.keep_facts, sheet),
            )

    def build(totals: Totals) -> Evaluation:
        failures = {} if experiment.interrupted else _without_effect(conditions, totals.facts)
        values = {name: totals[name] for name in ("baseline", "value")}
        values["value"][:, list(failures)] = float("nan")
        data = paired(per_input(totals.numbers, values, condition=[each.label for each in conditions]))
        data = data.assign_attrs(
            experiment.metric_attributes(totals),
            is_divergence=metric == "kl",
            has_sources=any(isinstance(edit, Patch | KeepOnly) for each in conditions for edit in each.edits),
            conditions={label: " and ".join(parts) or "no edit" for label, parts in described.items()},
        )
        result = Evaluation(experiment.with_protocol(data, totals))
        for error in failures.values():
            # The other conditions may have taken hours.
            error.partial_report = result
            raise error
        return result

    return experiment.result(step, build)


def _parsed(edits: Any) -> list[_Condition]:
    if not isinstance(edits, Mapping):
        raise InputError(
            f"edits is a dict from each condition's name to its edits, not a {type(edits).__name__}. Pass one such as "
            '{"no sink": hw.AblateSink()}.'
        )
    if not edits:
        raise InputError('edits is empty. Name at least one condition, as in {"no sink": hw.AblateSink()}.')
    conditions = []
    for number, (label, given) in enumerate(zip(labels_of(edits), edits.values(), strict=True)):
        flat = flat_edits(given if isinstance(given, list | tuple) else [given], f"Condition {label!r}")
        conditions.append(_Condition(number, label, flat))
    return conditions


def _last_layer(host: Host, condition: _Condition) -> int:
    """The last that it edits. An edit that does not fit the model is refused."""
    with naming(condition.name):
        require_same_meaning(host, condition.edits)
        plans = [plan_for(edit, host) for edit in condition.edits if not edit._names_no_head]
    return max((sublayer.layer for plan in plans for sublayer in plan.sublayers), default=-1)


def _source_takers(host: Host, conditions: list[_Condition], has_sources: bool) -> list[Edit]:
    """The edits that take their source from `sources`."""
    takers = []
    for condition in conditions:
        with naming(condition.name):
            takers += [edit for edit in condition.edits if edit._source_sublayers(host)]
        if takers and not has_sources:
            raise InputError(
                f"In condition {condition.name}: {takers[0]} has no source. Pass sources=, with a twin for each input."
            )
    if has_sources and not takers:
        raise InputError(
            "No condition uses sources=. Only an edit that takes a source and was given none does, such as "
            'hw.Patch(site="z"). Leave out sources=, or add such an edit.'
        )
    return takers


def _with_means(host: Host, conditions: list[_Condition], options: RunOptions) -> list[_Condition]:
    """All are fitted together, so that a reference that several share runs once. It runs as the inputs do."""

    def batches(reference: Any, tokenizer: Any) -> Iterable[Batch]:
        own = options if tokenizer is None else options | {"tokenizer": tokenizer}
        return batcher_for(host, reference, own).batches()

    every_edit = [edit for condition in conditions for edit in condition.edits]
    ready = iter(fitted(host, every_edit, batches, options["forward"]))
    return [replace(each, edits=list(islice(ready, len(each.edits)))) for each in conditions]


def _require_fit(host: Host, condition: _Condition) -> None:
    """Some edits refuse a model only as they are put on it."""
    with naming(condition.name):
        Applier(host, [edit for edit in condition.edits if not edit._source_sublayers(host)])


class _Source(dict[int, Connection]):
    """One batch's sources, by layer."""

    flow: Flow | None = None


def _captured_source(experiment: Experiment, pair: Batch, takers: list[Edit]) -> _Source:
    """Of only the layers that these edits need."""
    assert isinstance(pair, Pair)
    host, source = experiment.host, _Source()
    layers = {s.layer for edit in takers if not edit._takes_flow for s in edit._source_sublayers(host)}
    recorder = Recorder(host.select(sorted(layers)), lean=True) if layers else None
    traces = []
    if any(edit._takes_flow for edit in takers):
        traces.append(FlowTrace(keep=partial(setattr, source, "flow")))
    elif recorder is not None:
        experiment.stop_early(recorder)
    experiment.call(pair.source, traces, recorder)
    source |= {} if recorder is None else recorder.connections
    require_ran(sorted(layers), source)
    return source


def _without_effect(conditions: list[_Condition], facts: Collection[Fact]) -> dict[int, InputError]:
    """By its number, the error for each condition with an edit that changed nothing in the whole run."""
    by_condition: defaultdict[int, set[Fact]] = defaultdict(set)
    for fact in facts:
        if fact.kind.startswith(_OF_CONDITION):
            number, _, kind = fact.kind.removeprefix(_OF_CONDITION).partition(": ")
            by_condition[int(number)].add(fact._replace(kind=kind))
    errors = {}
    for condition in conditions:
        own = by_condition[condition.number]
        try:
            with naming(condition.name):
                if idle := unreached(condition.edits, own):
                    raise InputError(
                        f"{idle[0]} edited nothing: its layers never ran. Choose others; a decoder needs labels."
                    )
                require_effect(condition.edits, own)
        except InputError as error:
            errors[condition.number] = error
    return errors
