"""Metrics that need every input's output at once, such as ROC-AUC, and their paired bootstrap."""

import inspect
import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from jaxtyping import Float, Int, Shaped
from torch import Tensor

from headwalk._typing import checked, one_of
from headwalk.errors import InputError
from headwalk.hosts.pyg.graph_inputs import is_graph
from headwalk.studies import rankings

_RANKINGS = {"roc_auc": rankings.roc_auc, "average_precision": rankings.average_precision}
_OWN_READER = (
    "Give hw.set_metric a read=lambda output, batch: (outputs, labels), each with one row for each input. "
    "To score the many nodes or links within a graph, pass an ordinary metric that gives each graph its own score."
)
# Resamples times inputs, held at once.
_BLOCK = 2**22
# With more resamples than this undefined, the rest would give too narrow an interval.
_MOST_UNDEFINED = 0.1

Outputs = Float[Tensor, "input *output"]
Labels = Shaped[Tensor, "input *label"]
Draws = Int[np.ndarray, "resample input"]


class Resampled(NamedTuple):
    """Row 0 is the set as it is, and each later row a resample."""

    values: Float[Tensor, "resample condition"]
    notes: list[str]


def _output_and_labels(output: Any, batch: Any) -> tuple[Any, Any]:
    fields = batch if isinstance(batch, Mapping) else batch.stores[0] if is_graph(batch) else {}
    for name in ("y", "labels", "label"):
        if name in fields:
            return output, fields[name]
    raise InputError(f"The inputs have no field y, labels or label. {_OWN_READER}")


def _checked_rows(
    given: Any, name: str, size: int, shapes: dict[str, torch.Size]
) -> Shaped[Tensor, "input *row"]:
    try:
        # squeeze() takes the batch's dimension too, where that is 1.
        rows = torch.atleast_1d(torch.as_tensor(given, device="cpu")).detach().clone()
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"The {name} are a {type(given).__name__}, not numbers. {_OWN_READER}") from error
    if rows.ndim > 2 or len(rows) != size or shapes.setdefault(name, rows.shape[1:]) != rows.shape[1:]:
        raise InputError(
            f"The {name} have shape {list(rows.shape)}, which is not a number, or a vector of one fixed length, for "
            f"each of the batch's {size} inputs. {_OWN_READER}"
        )
    return rows


def _tasks(
    outputs: Outputs, labels: Labels
) -> tuple[Float[np.ndarray, "input task"], Float[np.ndarray, "input task"]]:
    """A score and a label of 0, 1 or NaN for each yes-or-no task."""
    scores, truth = outputs.reshape(len(outputs), -1), labels.reshape(len(labels), -1).double()
    is_multiclass = truth.shape[1] == 1 < scores.shape[1]
    if not is_multiclass and truth.shape != scores.shape:
        raise InputError(
            f"Each input has {scores.shape[1]} outputs but {truth.shape[1]} labels. {_OWN_READER}"
        )
    classes = torch.arange(scores.shape[1] if is_multiclass else 2, device="cpu").double()
    if len(odd := truth[~(torch.isin(truth, classes) | truth.isnan())]):
        raise InputError(
            f"ROC-AUC and average precision need whole labels from 0 to {len(classes) - 1}, or NaN for a missing "
            f"one, not {odd[0].item():g}. {_OWN_READER}"
        )
    if is_multiclass and len(classes) == 2:
        scores = scores.diff()
    elif is_multiclass:
        scores, truth = scores.log_softmax(1), torch.where(truth.isnan(), truth, truth == classes)
    return scores.numpy(), truth.numpy()


def _draws(inputs: int, resamples: int, seed: int) -> Iterator[Draws]:
    yield np.arange(inputs)[None]
    generator, step = np.random.default_rng(seed % 2**64), max(1, _BLOCK // inputs)
    for start in range(0, resamples, step):
        yield np.stack(
            [generator.integers(inputs, size=inputs) for _ in range(start, min(start + step, resamples))]
        )


@dataclass(frozen=True, repr=False)
class SetMetric:
    """From `set_metric`. `sink_ablation` keeps `_rows` of each batch, and ends with `_bootstrap`."""

    _score: str | Callable[[Any, Any], Any]
    _read: Callable[[Any, Any], Any]
    _resamples: int

    def __repr__(self) -> str:
        score = self._score
        return score if isinstance(score, str) else getattr(score, "__name__", type(score).__name__)

    def __call__(self, output: Any, batch: Any) -> Any:
        raise InputError(
            f"{self!r} has no value for one input, so only sink_ablation takes it. Pass a metric that gives one number "
            "for each input."
        )

    def _checksums(self, output: Any, batch: Any) -> Float[Tensor, "batch"]:
        """One number for each input, which changes if its outputs do."""
        outputs = torch.atleast_1d(torch.as_tensor(self._read(output, batch)[0], device="cpu")).double()
        return outputs.reshape(len(outputs), -1).abs().sum(1)

    def _rows(
        self, output: Any, batch: Any, size: int, shapes: dict[str, torch.Size]
    ) -> tuple[Outputs, Labels]:
        """What to keep of one batch, on the CPU. `shapes` remembers those of the first batch's rows."""
        pair = self._read(output, batch)
        if not isinstance(pair, tuple | list) or len(pair) != 2:
            raise InputError(f"read must return (outputs, labels), not a {type(pair).__name__}.")
        outputs, labels = (
            _checked_rows(pair[0], "outputs", size, shapes).double(),
            _checked_rows(pair[1], "labels", size, shapes),
        )
        if isinstance(self._score, str):
            _tasks(outputs, labels)
        return outputs, labels

    def _bootstrap(self, outputs: list[Outputs], labels: Labels, seed: int) -> Resampled:
        """Every condition gets the same resamples, so their differences are paired."""
        draws = _draws(len(labels), self._resamples, seed)
        if isinstance(self._score, str):
            values, notes = _ranked(_RANKINGS[self._score], outputs, labels, draws)
        else:
            values, notes = _own(self._score, outputs, labels, draws), []
        if not np.isfinite(values[0]).all():
            raise InputError(f"{self!r} is NaN or infinite on the whole set. Check it, and the labels.")
        undefined = ~np.isfinite(values).all(1)
        values[undefined] = np.nan
        if undefined.any():
            is_hopeless = undefined.sum() > _MOST_UNDEFINED * self._resamples
            values[1:] = np.nan if is_hopeless else values[1:]
            notes.append(
                f"{self!r} is undefined in {undefined.sum()} of {self._resamples} resamples, "
                "as when one lacks a class. "
                + (
                    "That is too many to give intervals; use more inputs."
                    if is_hopeless
                    else "The intervals leave those out, and so may be too narrow."
                )
            )
        return Resampled(torch.from_numpy(values), notes)


def _ranked(
    measure: Callable[[rankings.Tallies], np.ndarray],
    outputs: list[Outputs],
    labels: Labels,
    draws: Iterator[Draws],
) -> tuple[Float[np.ndarray, "resample condition"], list[str]]:
    """As in OGB: each task on its labelled inputs, and the mean over the tasks that have both classes."""
    scores, truth = np.stack([_tasks(one, labels)[0] for one in outputs]), _tasks(outputs[0], labels)[1]
    tasks = np.flatnonzero((truth == 0).any(0) & (truth == 1).any(0))
    if not len(tasks):
        raise InputError(
            f"ROC-AUC and average precision need both classes, but no task has both among the {len(labels)} inputs "
            "that were ablated."
        )

    def of_task(
        task: int, copies: Float[np.ndarray, "input resample"]
    ) -> Float[np.ndarray, "resample condition"]:
        known = ~np.isnan(truth[:, task])
        is_positive, own = truth[known, task] == 1, copies[known]
        return np.stack(
            [measure(rankings.tallies(one, is_positive, own)) for one in scores[:, known, task]], 1
        )

    sums, counts = [], []
    for block in draws:
        copies = np.stack([np.bincount(draw, minlength=len(labels)) for draw in block], 1).astype(float)
        sums.append(np.zeros((len(block), len(outputs))))
        counts.append(np.zeros(len(block)))
        for task in tasks.tolist():
            values = of_task(task, copies)
            sums[-1] += np.nan_to_num(values)
            counts[-1] += ~np.isnan(values[:, 0])
    count, total = np.concatenate(counts), truth.shape[1]
    missing, partial = int(np.isnan(truth).sum()), int(((count > 0) & (count < len(tasks))).sum())
    notes = {
        f"{missing} of {truth.size} labels are NaN, and are left out.": missing,
        f"{total - len(tasks)} of {total} tasks lack a class, and are left out of the mean.": total
        - len(tasks),
        f"In {partial} resamples some task lacks a class, so their means are over the other tasks.": partial,
    }
    means = np.concatenate(sums) / np.where(count > 0, count, np.nan)[:, None]
    return means, [note for note, number in notes.items() if number]


def _own(
    score: Callable[[Any, Any], Any], outputs: list[Outputs], labels: Labels, draws: Iterator[Draws]
) -> Float[np.ndarray, "resample condition"]:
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

    each = (torch.from_numpy(draw) for block in draws for draw in block)
    return np.array([[value(one, draw, number > 0) for one in outputs] for number, draw in enumerate(each)])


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
        one_of(score, "A metric's name", *_RANKINGS)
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
