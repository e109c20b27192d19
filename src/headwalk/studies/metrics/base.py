"""`AnswerMetric`: what the built-in metrics that are given answers share.

Each is an ordinary metric, so users may call it on logits of their own. Inside a study it gets a `MetricBatch`, from
which it learns what bare tensors do not show: the run's tokenizer, and whether an input was cut short. Either way it
makes a `Reading` of the batch, which needs only the logits' shape.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, ClassVar

import torch
from jaxtyping import Float, Int
from torch import Tensor

from headwalk.data.answers import Answers
from headwalk.data.batches import Batch
from headwalk.errors import InputError
from headwalk.hosts import Host
from headwalk.record.inputs import RunInputs
from headwalk.studies.metrics.reading import Reading, logits_in

Metric = Callable[[Any, Any], Any]
OWN_METRIC = "Pass metric=lambda logits, batch: ..., giving one number for each input."


class MetricBatch(dict[str, Any]):
    """The `batch` that an experiment gives a metric. A built-in finds the run in it, even inside a user's metric."""

    batch: Batch
    host: Host

    @classmethod
    def of(cls, fields: Mapping[str, Any], batch: Batch, host: Host) -> "MetricBatch":
        given = cls({"input_index": batch.numbers, **fields})
        given.batch = batch
        given.host = host
        return given


@dataclass(frozen=True, repr=False)
class AnswerMetric(ABC):
    """Users only call it; the rest is for the experiments. Checkpoints know it by its class's name and its repr."""

    # The function that makes it.
    _name: ClassVar[str]
    _answers: tuple[Answers, ...]
    _tokenizer: Any
    _label: str

    def __repr__(self) -> str:
        return self._label

    @property
    def _has_true_zero(self) -> bool:
        """Whether zero means no performance, so that one value can be a share of another."""
        return False

    def _with_ids(self, find_tokenizer: Callable[[], Any]) -> "AnswerMetric":
        find = cache(find_tokenizer if self._tokenizer is None else lambda: self._tokenizer)
        return replace(self, _answers=tuple(answers.as_ids(find) for answers in self._answers))

    def _require_count(self, inputs: int | None) -> None:
        if inputs is not None:
            for answers in self._answers:
                answers.require_count(inputs)

    def _prepared(self, batch: Batch, host: Host) -> Batch:
        """The batch as it must run for this metric."""
        return batch

    @abstractmethod
    def _reading_of(
        self, fields: Mapping[str, Any], shape: tuple[int, ...], numbers: Int[Tensor, "batch"]
    ) -> Reading:
        """For logits of this shape. Its scores stay where the logits are."""

    def _reading(self, batch: Any, shape: tuple[int, ...]) -> Reading:
        fields = batch if isinstance(batch, Mapping) else {}
        if isinstance(fields, MetricBatch):
            self._require_count(fields.batch.run_inputs.size)
        numbers = fields.get("input_index")
        if numbers is None:
            numbers = torch.arange(shape[0], device="cpu")
            for answers in self._answers:
                answers.require_one_meaning(shape[0])
        if len(numbers) != shape[0]:
            raise InputError(
                f"{self._name} needs one row of logits for each input, so not packed rows. {OWN_METRIC}"
            )
        return self._reading_of(fields, shape, torch.as_tensor(numbers, device="cpu"))

    def _shape_of(self, output: Any) -> tuple[int, ...]:
        logits = logits_in(output)
        if not isinstance(logits, Tensor) or logits.ndim not in (2, 3):
            raise InputError(
                f"{self._name} needs logits, but the model gave a {type(logits).__name__}. Load it with its head, give "
                f"an encoder-decoder labels, or use a metric of your own. {OWN_METRIC}"
            )
        return tuple(logits.shape)

    def __call__(self, logits: Any, batch: Any) -> Float[Tensor, "batch"]:
        shape = self._shape_of(logits)
        run_inputs = batch.batch.run_inputs if isinstance(batch, MetricBatch) else RunInputs()
        reading = self._with_ids(run_inputs.tokenizer)._reading(batch, shape)
        return reading.score(reading.picked(logits))
