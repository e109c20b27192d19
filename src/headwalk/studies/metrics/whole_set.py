"""Metrics that need every input's output at once, such as ROC-AUC.

No input has a value of its own, so a study keeps each input's outputs under every condition, and scores them at the
end. The uncertainty comes from a bootstrap. Every condition gets the same resamples, so their differences are paired.
ROC-AUC and average precision are worked out here for all resamples at once, from how often each holds each input.
"""

import inspect
import math
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from jaxtyping import Bool, Float, Int, Shaped
from torch import Tensor

from headwalk._typing import checked, one_of
from headwalk.data.batches import Batch
from headwalk.errors import InputError
from headwalk.hosts.pyg.graph_inputs import is_graph
from headwalk.record.facts import Fact, values_of
from headwalk.studies.metrics.scoring import Scorer

_OWN_READER = (
    "Give hw.set_metric a read=lambda output, batch: (outputs, labels), each with one row for each input. "
    "To score the many nodes or links within a graph, pass an ordinary metric that gives each graph its own score."
)
# Resamples times inputs, held at once.
_DRAWS_AT_ONCE = 2**22
# With more resamples than this undefined, the rest would give too narrow an interval.
_MOST_UNDEFINED = 0.1

Outputs = Float[Tensor, "input *output"]
Labels = Shaped[Tensor, "input *label"]
Draws = Int[np.ndarray, "resample input"]
# Row 0 is the set as it is, and each later row a resample.
Resampled = Float[np.ndarray, "resample condition"]


@dataclass(frozen=True, repr=False)
class SetMetric:
    """From `set_metric`. `sink_ablation` uses it through a `SetScorer`."""

    _score: str | Callable[[Any, Any], Any]
    _read: Callable[[Any, Any], Any]
    _resamples: int

    def __repr__(self) -> str:
        score = self._score
        return score if isinstance(score, str) else getattr(score, "__name__", type(score).__name__)

    def __call__(self, output: Any, batch: Any) -> Any:
        raise self._only_for_sets()

    def _only_for_sets(self) -> InputError:
        return InputError(
            f"{self!r} has no value for one input, so only sink_ablation takes it. Pass a metric that gives one number "
            "for each input."
        )


@checked
def set_metric(
    score: str | Callable[[Any, Any], Any],
    *,
    read: Callable[[Any, Any], Any] | None = None,
    resamples: int = 1000,
) -> SetMetric:
    """A metric for `sink_ablation` that is computed on the whole set, with a paired bootstrap over inputs.

    Args:
        score: `"roc_auc"`, `"average_precision"`, or `score(outputs, labels)`, which gets CPU tensors with a row for
            each input and gives one number. Where a resample leaves it undefined, it may give NaN or a `ValueError`.
        read: `read(output, batch)` gives a batch's `(outputs, labels)`. The default is the model's logits, and the
            batch's `y`, `labels` or `label`.
        resamples: How many the bootstrap draws. They follow the experiment's `seed`.
    """
    if isinstance(score, str):
        one_of(score, "A metric's name", *RANKINGS)
    else:
        _require_outputs_first(score)
    if resamples < 2:
        raise InputError(f"resamples must be at least 2, not {resamples}.")
    return SetMetric(score, read or _output_and_labels, resamples)


def _require_outputs_first(score: Callable[[Any, Any], Any]) -> None:
    """scikit-learn has the other order, and many of its metrics would give a wrong number without complaint."""
    names: list[str] = []
    with suppress(TypeError, ValueError):
        names += inspect.signature(score).parameters
    if names and names[0] in ("y_true", "y", "labels", "targets", "target"):
        raise InputError(
            f"hw.set_metric calls score(outputs, labels), but this function takes {names[0]} first. Pass "
            "lambda outputs, labels: function(labels, outputs)."
        )


def _output_and_labels(output: Any, batch: Any) -> tuple[Any, Any]:
    fields = batch if isinstance(batch, Mapping) else {}
    if is_graph(batch):
        fields = batch.stores[0]
    for name in ("y", "labels", "label"):
        if name in fields:
            return output, fields[name]
    raise InputError(f"The inputs have no field y, labels or label. {_OWN_READER}")


class SetScorer(Scorer):
    """Gives each input's outputs in place of a number. `bootstrap` scores those of all inputs."""

    metric: SetMetric
    gives = "model's output"

    def evaluate(self, output: Any, batch: Batch, size: int | None) -> Outputs:
        return self.rows(output, batch, size or batch.size)[0]

    def rows(self, output: Any, batch: Batch, size: int) -> tuple[Outputs, Labels]:
        """What to keep of one batch, on the CPU."""
        pair = self.metric._read(*self._arguments(output, batch))
        if not isinstance(pair, tuple | list) or len(pair) != 2:
            raise InputError(f"read must return (outputs, labels), not a {type(pair).__name__}.")
        outputs = _as_rows(pair[0], "outputs", size).double()
        labels = _as_rows(pair[1], "labels", size)
        if isinstance(self.metric._score, str):
            # Labels that cannot be ranked are refused now, and not after the whole run.
            _tasks(outputs, labels)
        return outputs, labels


def bootstrap(
    metric: SetMetric, outputs: list[Outputs], labels: Labels, seed: int
) -> tuple[Resampled, list[str]]:
    """The metric of each condition's outputs, and notes on what had to be left out."""
    score = metric._score
    draws = _draws(len(labels), metric._resamples, seed)
    if isinstance(score, str):
        values, notes = _by_ranking(RANKINGS[score], outputs, labels, draws)
    else:
        values, notes = _by_function(score, outputs, labels, draws), []
    if not np.isfinite(values[0]).all():
        raise InputError(f"{metric!r} is NaN or infinite on the whole set. Check it, and the labels.")
    undefined = ~np.isfinite(values).all(1)
    if undefined.any():
        values[undefined] = np.nan
        outcome = "The intervals leave those out, and so may be too narrow."
        if undefined.sum() > _MOST_UNDEFINED * metric._resamples:
            values[1:] = np.nan
            outcome = "That is too many to give intervals; use more inputs."
        notes.append(
            f"{metric!r} is undefined in {undefined.sum()} of {metric._resamples} resamples, as when one lacks a "
            f"class. {outcome}"
        )
    return values, notes


def require_one_shape(facts: Collection[Fact]) -> None:
    """Of one input's outputs, and of its labels, in all the batches that these facts are about."""
    for name in ("outputs", "labels"):
        shapes = values_of(name, facts)
        if len(shapes) > 1:
            raise InputError(
                f"The {name} have shape {shapes[0]} for some inputs and {shapes[1]} for others, so they are not a "
                f"number, or a vector of one fixed length, for each. {_OWN_READER}"
            )


def _as_rows(given: Any, name: str, size: int) -> Shaped[Tensor, "input *row"]:
    try:
        # squeeze() takes the batch's dimension too, where that is 1.
        rows = torch.atleast_1d(torch.as_tensor(given, device="cpu")).detach().clone()
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"The {name} are a {type(given).__name__}, not numbers. {_OWN_READER}") from error
    if rows.ndim > 2 or len(rows) != size:
        raise InputError(
            f"The {name} have shape {list(rows.shape)}, which is not a number, or a vector of one fixed length, for "
            f"each of the batch's {size} inputs. {_OWN_READER}"
        )
    return rows


def _draws(inputs: int, resamples: int, seed: int) -> Iterator[Draws]:
    """The inputs in each resample, several resamples at a time. The set itself comes first."""
    yield np.arange(inputs)[None]
    generator = np.random.default_rng(seed % 2**64)
    step = max(1, _DRAWS_AT_ONCE // inputs)
    for start in range(0, resamples, step):
        count = min(step, resamples - start)
        yield np.stack([generator.integers(inputs, size=inputs) for _ in range(count)])


def _by_function(
    score: Callable[[Any, Any], Any], outputs: list[Outputs], labels: Labels, draws: Iterator[Draws]
) -> Resampled:
    def value(one: Outputs, draw: Int[Tensor, "input"], is_resample: bool) -> float:
        try:
            result = score(one[draw], labels[draw])
        except (ValueError, ZeroDivisionError):
            if not is_resample:
                raise
            return math.nan
        try:
            return float(result)
        except (TypeError, ValueError, RuntimeError) as error:
            raise InputError(
                "hw.set_metric's function must return one number for the whole set. For one number for each input, "
                "pass the function itself as metric=."
            ) from error

    each = (torch.from_numpy(draw) for some in draws for draw in some)
    return np.array([[value(one, draw, number > 0) for one in outputs] for number, draw in enumerate(each)])


def _tasks(
    outputs: Outputs, labels: Labels
) -> tuple[Float[np.ndarray, "input task"], Float[np.ndarray, "input task"]]:
    """A score and a label of 0, 1 or NaN for each yes-or-no task."""
    scores = outputs.reshape(len(outputs), -1)
    truth = labels.reshape(len(labels), -1).double()
    is_multiclass = truth.shape[1] == 1 and scores.shape[1] > 1
    if not is_multiclass and truth.shape != scores.shape:
        raise InputError(
            f"Each input has {scores.shape[1]} outputs but {truth.shape[1]} labels. {_OWN_READER}"
        )
    classes = torch.arange(scores.shape[1] if is_multiclass else 2, device="cpu").double()
    odd = truth[~(torch.isin(truth, classes) | truth.isnan())]
    if len(odd):
        raise InputError(
            f"ROC-AUC and average precision need whole labels from 0 to {len(classes) - 1}, or NaN for a missing "
            f"one, not {odd[0].item():g}. {_OWN_READER}"
        )
    if is_multiclass and len(classes) == 2:
        scores = scores.diff()
    elif is_multiclass:
        scores = scores.log_softmax(1)
        truth = torch.where(truth.isnan(), truth, truth == classes)
    return scores.numpy(), truth.numpy()


class _Tallies(NamedTuple):
    """For each distinct score of a positive, how many inputs each resample holds at it and above it."""

    positives: Float[np.ndarray, "level resample"]
    negatives: Float[np.ndarray, "level resample"]
    negatives_above: Float[np.ndarray, "level resample"]
    all_negatives: Float[np.ndarray, "resample"]


def _tallies(
    scores: Float[np.ndarray, "input"],
    is_positive: Bool[np.ndarray, "input"],
    copies: Float[np.ndarray, "input resample"],
) -> _Tallies:
    """`copies` says how often each resample holds each input."""
    from scipy import sparse

    levels = np.unique(-scores[is_positive])
    # From the top: above the first level, at it, between it and the next, and so on.
    band = np.searchsorted(levels, -scores, "left") + np.searchsorted(levels, -scores, "right")

    def by_band(chosen: Bool[np.ndarray, "input"]) -> Float[np.ndarray, "band resample"]:
        members = np.ones(chosen.sum()), (band[chosen], np.flatnonzero(chosen))
        return sparse.csr_array(members, shape=(2 * len(levels) + 1, len(scores))) @ copies

    negatives = by_band(~is_positive)
    above = negatives.cumsum(0)
    return _Tallies(by_band(is_positive)[1::2], negatives[1::2], above[:-1:2], above[-1])


def _ratio(top: np.ndarray, bottom: np.ndarray) -> np.ndarray:
    return np.divide(top, bottom, out=np.full_like(top, np.nan), where=bottom > 0)


def _roc_auc(counts: _Tallies) -> Float[np.ndarray, "resample"]:
    """A tie counts as half. NaN where a class is absent."""
    wrong = (counts.positives * (counts.negatives_above + counts.negatives / 2)).sum(0)
    return 1 - _ratio(wrong, counts.positives.sum(0) * counts.all_negatives)


def _average_precision(counts: _Tallies) -> Float[np.ndarray, "resample"]:
    """The mean over positives of the precision at their score. NaN where a class is absent."""
    found = counts.positives.cumsum(0)
    precision = found / np.maximum(found + counts.negatives_above + counts.negatives, 1)
    return _ratio((counts.positives * precision).sum(0), counts.positives.sum(0) * (counts.all_negatives > 0))


RANKINGS = {"roc_auc": _roc_auc, "average_precision": _average_precision}


def _by_ranking(
    measure: Callable[[_Tallies], np.ndarray], outputs: list[Outputs], labels: Labels, draws: Iterator[Draws]
) -> tuple[Resampled, list[str]]:
    """As in OGB: each task on its labelled inputs, and the mean over the tasks that have both classes."""
    scores = np.stack([_tasks(one, labels)[0] for one in outputs])
    truth = _tasks(outputs[0], labels)[1]
    tasks = np.flatnonzero((truth == 0).any(0) & (truth == 1).any(0))
    if not len(tasks):
        raise InputError(
            f"ROC-AUC and average precision need both classes, but no task has both among the {len(labels)} inputs "
            "that were ablated."
        )

    sums, counts = [], []
    for some in draws:
        copies = np.stack([np.bincount(draw, minlength=len(labels)) for draw in some], 1).astype(float)
        sums.append(np.zeros((len(some), len(outputs))))
        counts.append(np.zeros(len(some)))
        for task in tasks.tolist():
            known = ~np.isnan(truth[:, task])
            is_positive = truth[known, task] == 1
            own = copies[known]
            values = np.stack([measure(_tallies(one, is_positive, own)) for one in scores[:, known, task]], 1)
            sums[-1] += np.nan_to_num(values)
            counts[-1] += ~np.isnan(values[:, 0])
    count = np.concatenate(counts)

    notes = []
    if missing := np.isnan(truth).sum():
        notes.append(f"{missing} of {truth.size} labels are NaN, and are left out.")
    if one_class := truth.shape[1] - len(tasks):
        notes.append(f"{one_class} of {truth.shape[1]} tasks lack a class, and are left out of the mean.")
    if partial := ((count > 0) & (count < len(tasks))).sum():
        notes.append(
            f"In {partial} resamples some task lacks a class, so their means are over the other tasks."
        )
    return np.concatenate(sums) / np.where(count > 0, count, np.nan)[:, None], notes
