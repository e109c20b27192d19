"""How a study calls a metric, and what it checks about the answer.

The commonest mistake in a user's metric is `logits[:, -1]`, which is padding in all but a batch's longest input. It
gives plausible numbers, so the `Scorer` also tries the metric with other logits at the padding.
"""

import reprlib
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from headwalk.data.batches import Batch
from headwalk.errors import ArgumentTypeError, InputError
from headwalk.hosts import Host
from headwalk.hosts.pyg.graph_inputs import is_graph
from headwalk.record import upload
from headwalk.record.inputs import RunInputs
from headwalk.studies.metrics.logit_difference import LogitDiff, Metric, MetricBatch, logit_diff
from headwalk.studies.metrics.reading import Reading, Scores


def metric_function(metric: Metric | str) -> Metric:
    if metric is logit_diff:
        raise InputError("Call logit_diff with the answers: metric=hw.logit_diff(right, wrong).")
    if not callable(metric):
        raise ArgumentTypeError(
            f"metric is hw.logit_diff(right, wrong) or a function of (logits, batch), not {reprlib.repr(metric)}."
        )
    return metric


def require_finite(scores: Scores, batch: Batch, name: str = "metric") -> None:
    if broken := (~scores.isfinite()).nonzero()[:, 0].tolist():
        raise InputError(
            f"The {name} is NaN or infinite for input {batch.number_of(broken[0])}. Check the metric, the labels and "
            "the dtype."
        )


class Scorer:
    """A study's metric, fitted to its model and inputs. `size` is the number of inputs in the batch.

    Attributes:
        metric: With any answers as this run's token ids.
        name: For the result's protocol.
    """

    def __init__(self, metric: Metric, host: Host, run_inputs: RunInputs) -> None:
        self.metric = metric_function(metric)
        self.name = getattr(metric, "__name__", type(metric).__name__)
        if isinstance(metric, LogitDiff):
            self.metric = metric._with_ids(run_inputs.tokenizer)
            self.name = repr(metric)
        self._host = host
        # The first input of the last batch whose padding was tried. It only spares repeats of that trial.
        self._tried: int | None = None

    def __call__(self, output: Any, batch: Batch, size: int) -> Scores:
        """The metric of an output that the model gave. It is on the CPU, with any gradient."""
        scores = self.evaluate(output, batch, size)
        if not isinstance(self.metric, LogitDiff) and not self._host.has_decoder:
            self._refuse_if_padding_is_read(output, batch, scores)
        return scores

    def reading(self, batch: Batch, size: int) -> Reading:
        return Reading(lambda output: self(output, batch, size))

    def evaluate(self, output: Any, batch: Batch, size: int) -> Scores:
        """The same with no trial of the padding, for an output that a study has made up."""
        result = self.metric(*self._arguments(output, batch))
        try:
            scores = torch.as_tensor(result, device="cpu").double()
        except (TypeError, ValueError, RuntimeError) as error:
            raise InputError(f"metric must return a tensor, not {type(result).__name__}.") from error
        if scores.numel() != size:
            raise InputError(
                f"metric must return one number for each of the batch's {size} inputs, not shape "
                f"{list(scores.shape)}. Do not average over the batch. For a metric of the whole set, sink_ablation "
                "takes hw.set_metric."
            )
        return scores.flatten()

    def _arguments(self, output: Any, batch: Batch) -> tuple[Any, Any]:
        """The logits, or else the whole output; and the batch with its labels and `input_index`."""
        host = self._host
        given = batch.on(host.device)
        if isinstance(given, Mapping):
            given = MetricBatch.of({**Batch(batch.extras, None).on(host.device), **given}, batch, host)
        elif isinstance(self.metric, LogitDiff):
            given = MetricBatch.of({}, batch, host)
        elif is_graph(given) and "input_index" not in given:
            given["input_index"] = batch.numbers
        return getattr(output, "logits", output), given

    @torch.no_grad()
    def _refuse_if_padding_is_read(self, output: Any, batch: Batch, scores: Scores) -> None:
        logits = getattr(output, "logits", output)
        mask = batch.payload.get("attention_mask") if isinstance(batch.payload, Mapping) else None
        if not isinstance(logits, Tensor) or not isinstance(mask, Tensor):
            return
        if logits.shape[:-1] != mask.shape or batch.number_of(0) == self._tried:
            return
        real = mask.cpu() != 0
        if real.all():
            return
        rows, slots = upload((~real).nonzero(), logits.device).T
        last_slots = upload(real.cumsum(1).argmax(1), logits.device)
        # A count, such as accuracy, may ignore noise. It shows under the logits that it was meant to read.
        replacements = [logits[rows, last_slots[rows]]]
        if self._tried is None:
            replacements.append(1 - logits[rows, slots].roll(1, -1))
        self._tried = batch.number_of(0)
        for replacement in replacements:
            again = self.evaluate(logits.index_put((rows, slots), replacement), batch, len(scores))
            if moved := (~torch.isclose(again, scores, 1e-4, 1e-6, equal_nan=True)).nonzero()[:, 0].tolist():
                raise InputError(
                    f"The metric reads the logits at input {batch.number_of(moved[0])}'s padding. Batches are padded "
                    "on the right, however they came, so logits[:, -1] is not a short input's last token. Use "
                    "hw.logit_diff, index by batch['attention_mask'].sum(-1) - 1, or pass texts with batch_size=1."
                )
