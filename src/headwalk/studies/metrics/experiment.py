"""`MetricExperiment`: an experiment that has a metric, of whichever kind, and perhaps a source for each input.

A step asks it for the batch's `Baseline`. That runs the batch unedited, and gives each input's value together with the
`Reading` that takes the same metric from an edited run.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from jaxtyping import Bool
from torch import Tensor

from headwalk.data.batches import Batch
from headwalk.edits import Edit
from headwalk.errors import InputError
from headwalk.hosts import Host
from headwalk.hosts.attachment import Attachment
from headwalk.record.facts import Fact, values_of
from headwalk.run.accumulator import Totals
from headwalk.run.loop import RunOptions, batcher_for
from headwalk.run.sheet import Sheet
from headwalk.studies.circuits.pairs import Pair, paired_batches
from headwalk.studies.experiment import Experiment, Relay, reusable_inputs
from headwalk.studies.metrics.base import AnswerMetric, Metric, MetricBatch
from headwalk.studies.metrics.parsing import WORDS
from headwalk.studies.metrics.predictions import BatchMetric, OutputTokens
from headwalk.studies.metrics.probes import gradient_vanishes, rounding_of
from headwalk.studies.metrics.reading import Reading, Scores, logits_in
from headwalk.studies.metrics.scoring import Scorer
from headwalk.studies.metrics.whole_set import SetMetric, SetScorer
from headwalk.tap import Observer

# Runs a batch, and gives what a reading picks; or with none, the model's whole output.
Run = Callable[[Reading | None], Any]
_UNSCORED = ("inputs with no value",)


@dataclass(frozen=True, eq=False)
class Baseline:
    """One batch's metric, unedited. Its values are NaN for the inputs that have none; any other must be finite."""

    has_value: Bool[Tensor, "batch"]
    # As in `BatchMetric`. With `needs_slope` a function is tried, and stays None if this batch shows no slope.
    has_slope: bool | None
    _reading: Reading
    _found: Scores
    _require_finite: Callable[[Scores], Scores]

    @property
    def values(self) -> Scores:
        return self.checked(self._found)

    @property
    def reading(self) -> Reading:
        return replace(self._reading, score=lambda picked: self.checked(self._reading.score(picked)))

    def only(self, kept: Bool[Tensor, "batch"]) -> "Baseline":
        """With the other inputs left out too."""
        return replace(self, has_value=self.has_value & kept)

    def checked(self, scores: Scores) -> Scores:
        without = ~self.has_value.view(-1, *[1] * (scores.ndim - 1))
        return self._require_finite(scores.masked_fill(without, 0)).masked_fill(without, torch.nan)


def _as_if_edited(output: Any, clean: Baseline) -> Scores:
    """The metric of a source's output, by the reading of its input."""
    reading = clean.reading
    if reading.slots is not None and getattr(logits_in(output), "shape", ())[:2] != reading.slots.shape:
        raise InputError(
            "'loss' and 'kl' compare a source's predictions with its input's, token by token, but they are for texts "
            "of other lengths. Give an encoder-decoder's sources the same labels as its inputs."
        )
    return reading.score(reading.picked(output))


class MetricExperiment(Experiment):
    """`metric` is from `parse_metric`, and `arguments` should name it too. With `sources`, each batch is a `Pair`."""

    # Whether to work out how much rounding alone can change the metric, for the protocol.
    measures_rounding = True
    # How to end the errors for too few or too many sources, and for a source of another length.
    if_miscounted = ""
    if_unequal = " To patch between texts of other lengths, give each Patch queries= and source_queries=."

    def __init__(
        self,
        name: str,
        host: Host,
        inputs: Any,
        options: RunOptions,
        arguments: Mapping[str, Any],
        metric: Metric | str,
        sources: Any = None,
        equal_lengths: bool = True,
    ) -> None:
        super().__init__(
            name, host, inputs if sources is None else reusable_inputs(inputs), options, arguments
        )
        self._sources = None if sources is None else batcher_for(host, reusable_inputs(sources), options)
        self._equal_lengths = equal_lengths
        # By the batch sizes, which a resumed run may change between its passes.
        self._pairs: dict[tuple, list[Batch]] = {}
        self.metric: str | AnswerMetric | Scorer
        if isinstance(metric, str):
            self.metric = self._name = metric
        elif isinstance(metric, AnswerMetric):
            self.metric = metric._with_ids(self.batcher.run_inputs.tokenizer)
            self._name = repr(metric)
        elif isinstance(metric, SetMetric):
            self.metric = SetScorer(metric, host)
            self._name = repr(metric)
        else:
            self.metric = Scorer(metric, host)
            self._name = getattr(metric, "__name__", type(metric).__name__)

    def batches(self) -> Iterable[Batch]:
        batches = super().batches() if self._sources is None else self._paired()
        if not isinstance(self.metric, AnswerMetric):
            return batches
        prepared = self._prepared(self.metric, batches)
        # Where the inputs are in memory, a bad answer fails before the model runs.
        return list(prepared) if isinstance(batches, Sized) else prepared

    def _prepared(self, metric: AnswerMetric, batches: Iterable[Batch]) -> Iterator[Batch]:
        run_inputs = self.batcher.run_inputs
        metric._require_count(run_inputs.size)
        for batch in batches:
            yield metric._prepared(batch, self.host)
        # A stream's size is known only now.
        metric._require_count(run_inputs.size)

    def _paired(self) -> list[Batch]:
        assert self._sources is not None
        sizes = tuple(self.sizes)
        if sizes not in self._pairs:
            self.batcher.sizes = self.sizes
            self._pairs[sizes] = paired_batches(
                self.batcher, self._sources, self._equal_lengths, self.if_miscounted, self.if_unequal
            )
        return self._pairs[sizes]

    def output(
        self,
        batch: Batch,
        reading: Reading | None,
        edits: Iterable[Edit] = (),
        observer: Observer | None = None,
    ) -> Any:
        """What the reading picks; or with none, the model's whole output."""
        if reading is None:
            return self.call(batch, edits, observer)
        return self.read(batch, reading, edits, observer)

    def baseline(
        self, batch: Batch, sheet: Sheet, run: Run | None = None, needs_slope: bool = False
    ) -> Baseline:
        """Runs the batch unedited. A study's own `run` does that in its place, and counts the inputs on the sheet."""
        if run is None:
            run = partial(self.output, batch, observer=Relay(self.host.sublayers[:1], lambda *_: None, sheet))
        metric, picked = self._clean_run(batch, sheet, run)

        # `picked` has every column, since the size of all the logits sets their rounding.
        def evaluate(logits: Any) -> Scores:
            reading = metric.reading
            return reading.score(logits if reading.columns is None else reading.in_columns(logits))

        size = len(sheet.lengths)
        found = self.metric(picked, batch, size) if isinstance(self.metric, Scorer) else evaluate(picked)
        if sheet.is_first and self.measures_rounding:
            sheet.facts.add(Fact("rounding", f"{rounding_of(evaluate, picked, found):.1g}"))
        has_slope = metric.has_slope
        if has_slope is None and needs_slope and not gradient_vanishes(evaluate, picked):
            has_slope = True

        has_value = torch.ones(len(found), dtype=torch.bool, device="cpu") & metric.has_value
        if not has_value.all():
            sheet.sums[_UNSCORED] = int((~has_value).sum())
        sheet.facts.add(Fact("metric", metric.name))
        # Batches whose losses are of different kinds are refused now, and not after the whole run.
        self.metric_name(Totals(facts=self.totals().facts | sheet.facts))
        return Baseline(has_value, has_slope, metric.reading, found, partial(self._require_finite, batch))

    def _clean_run(self, batch: Batch, sheet: Sheet, run: Run) -> tuple[BatchMetric, Any]:
        """The batch's metric, and what that reads of the clean output, in all columns."""
        host = self.host
        ahead = self._reading_ahead(batch)
        seen = OutputTokens(host.has_decoder)
        needs_layers = isinstance(self.metric, str) or batch.appended is not None
        with Attachment(host, Relay(host.sublayers, seen.add, None)) if needs_layers else nullcontext():
            output = run(None if ahead is None else replace(ahead, columns=None))
        if ahead is not None:
            metric = BatchMetric(self._name, ahead)
        else:
            if isinstance(self.metric, str):
                metric = WORDS[self.metric](host, batch, output, seen)
            else:
                metric = self._of_output(batch, output, len(sheet.lengths))
            output = replace(metric.reading, columns=None).picked(output)
        if batch.appended is not None and seen.are_seen_early(seen.tokens.generated & seen.tokens.real):
            raise InputError(
                "This model sees later tokens, so it would read the answer that log_prob appends. Use answers of one "
                "token, or hw.logit_diff or hw.prob_diff."
            )
        return metric, output

    def reading(self, batch: Batch) -> Reading:
        """For a later pass. It runs the batch only if the metric needs that."""
        own = self._reading_ahead(batch)
        if own is None:
            # A run shows the slots, which spare nothing where forward= makes the logits.
            would_gain = isinstance(self.metric, AnswerMetric) and self.forward is None
            if isinstance(self.metric, str) or would_gain:
                return self.baseline(batch, Sheet(batch.numbers)).reading
            own = Reading(partial(self._scores_of, batch))
        return replace(own, score=lambda picked: self._require_finite(batch, own.score(picked)))

    def run_source(
        self, pair: Batch, observer: Observer | None = None, edits: Iterable[Edit] = ()
    ) -> Callable[[Baseline], Scores]:
        """Runs the sources. What it returns gives their metric, once the inputs' baseline is known.

        "loss" and "kl" ask of a source what they ask of its input: its loss on the input's targets, and its divergence
        from the input's unedited run. That is what patching everything would give.
        """
        assert isinstance(pair, Pair)
        reading = self._reading_ahead(pair.source)
        output = self.output(pair.source, reading, edits, observer)
        if isinstance(self.metric, str):
            return partial(_as_if_edited, output)
        scores = self._scores_of(pair.source, output) if reading is None else reading.score(output)
        return lambda clean: clean.checked(scores)

    def metric_name(self, totals: Totals) -> str:
        """For the result's protocol."""
        names = values_of("metric", totals.facts)
        if len(names) > 1:
            raise InputError(
                "Some batches have labels and others have none, so their losses cannot be averaged."
            )
        return names[0] if names else self._name

    def metric_attributes(self, totals: Totals) -> dict[str, Any]:
        """Its name, its rounding and its notes, and whether its zero means no performance."""
        metric = self.metric
        # Only the user knows what the zero of their own function means.
        has_true_zero = (
            metric._has_true_zero if isinstance(metric, AnswerMetric) else isinstance(metric, Scorer)
        )
        return {
            "metric": self.metric_name(totals),
            "has_true_zero": has_true_zero,
            "rounding": max(map(float, values_of("rounding", totals.facts)), default=0.0),
            "notes": self.metric_notes(totals),
        }

    def metric_notes(self, totals: Totals) -> list[str]:
        """On the inputs that have no value. If that is all of them, an error."""
        if not (unscored := int(totals.sums.get(_UNSCORED, 0))):
            return []
        if unscored == totals.lengths.total():
            raise InputError(
                "No input has a token to score: the labels are -100 everywhere, or every input is one token long."
            )
        return [f"{unscored} inputs have no token to score, and are left out."]

    def _reading_ahead(self, batch: Batch) -> Reading | None:
        """Of a metric that is given answers, where the model is sure to give logits at each token."""
        host = self.host
        ids = batch.payload.get("input_ids") if isinstance(batch.payload, Mapping) else None
        is_sure = self.forward is None and host.head() is not None and not host.has_decoder
        if not (is_sure and host.vocabulary_size and isinstance(self.metric, AnswerMetric)):
            return None
        if not isinstance(ids, Tensor) or ids.ndim != 2 or len(ids) != batch.size:
            return None
        return self._of_answers(self.metric, batch, (*ids.shape, host.vocabulary_size))

    def _of_answers(self, metric: AnswerMetric, batch: Batch, shape: tuple[int, ...]) -> Reading:
        fields = batch.payload if isinstance(batch.payload, Mapping) else {}
        own = metric._reading(MetricBatch.of(fields, batch, self.host), shape)
        return replace(own, score=lambda picked: own.score(picked).cpu().double())

    def _of_output(self, batch: Batch, output: Any, size: int | None) -> BatchMetric:
        if isinstance(self.metric, AnswerMetric):
            return BatchMetric(
                self._name, self._of_answers(self.metric, batch, self.metric._shape_of(output))
            )
        assert isinstance(self.metric, Scorer)
        reading = Reading(partial(self.metric.evaluate, batch=batch, size=size))
        return BatchMetric(self._name, reading, has_slope=None)

    def _scores_of(self, batch: Batch, output: Any) -> Scores:
        reading = self._of_output(batch, output, None).reading
        return reading.score(reading.picked(output))

    def _require_finite(self, batch: Batch, scores: Scores) -> Scores:
        if broken := (~scores.isfinite()).nonzero()[:, 0].tolist():
            name = self.metric.gives if isinstance(self.metric, Scorer) else "metric"
            raise InputError(
                f"The {name} is NaN or infinite for input {batch.number_of(broken[0])}. Check the metric, the labels "
                "and the dtype."
            )
        return scores
