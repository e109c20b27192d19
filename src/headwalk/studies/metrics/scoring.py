"""How a study calls a user's metric, and what it checks about the answer.

The commonest mistake in a user's metric is `logits[:, -1]`, which is padding in all but a batch's longest input. It
gives plausible numbers, so the `Scorer` also tries the metric with other logits at the padding.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from headwalk.data.batches import Batch
from headwalk.errors import InputError
from headwalk.hosts import Host
from headwalk.hosts.pyg.graph_inputs import is_graph
from headwalk.record import upload
from headwalk.studies.metrics.base import Metric, MetricBatch
from headwalk.studies.metrics.reading import Scores


class Scorer:
    """Calls a metric that is a function. `size` is the number of inputs in the batch, where a run has shown it."""

    # What its values are, for an error.
    gives = "metric"

    def __init__(self, metric: Metric, host: Host) -> None:
        self.metric = metric
        self._host = host
        self._has_tried_padding = False

    def __call__(self, output: Any, batch: Batch, size: int) -> Scores:
        """The metric of a batch's clean output. It is on the CPU, with any gradient."""
        scores = self.evaluate(output, batch, size)
        if not self._host.has_decoder:
            self._refuse_if_padding_is_read(output, batch, scores)
        return scores

    def evaluate(self, output: Any, batch: Batch, size: int | None) -> Scores:
        """The same for any output, with no trial of the padding."""
        result = self.metric(*self._arguments(output, batch))
        try:
            scores = torch.as_tensor(result, device="cpu").double()
        except (TypeError, ValueError, RuntimeError) as error:
            raise InputError(f"metric must return a tensor, not {type(result).__name__}.") from error
        if size not in (None, scores.numel()):
            raise InputError(
                f"metric must return one number for each of the batch's {size} inputs, not shape "
                f"{list(scores.shape)}. That batch starts at input {batch.number_of(0)}. Do not average over the "
                "batch. For a metric of the whole set, sink_ablation takes hw.set_metric."
            )
        return scores.flatten()

    def _arguments(self, output: Any, batch: Batch) -> tuple[Any, Any]:
        """The logits, or else the whole output; and the batch with its labels and `input_index`."""
        host = self._host
        given = batch.on(host.device)
        if isinstance(given, Mapping):
            given = MetricBatch.of({**Batch(batch.extras, None).on(host.device), **given}, batch, host)
        elif is_graph(given) and "input_index" not in given:
            given["input_index"] = batch.numbers
        return getattr(output, "logits", output), given

    @torch.no_grad()
    def _refuse_if_padding_is_read(self, output: Any, batch: Batch, scores: Scores) -> None:
        logits = getattr(output, "logits", output)
        mask = batch.payload.get("attention_mask") if isinstance(batch.payload, Mapping) else None
        if not isinstance(logits, Tensor) or not isinstance(mask, Tensor):
            return
        if logits.shape[:-1] != mask.shape:
            return
        real = mask.cpu() != 0
        if real.all():
            return
        rows, slots = upload((~real).nonzero(), logits.device).T
        last_slots = upload(real.cumsum(1).argmax(1), logits.device)
        # A count, such as accuracy, may ignore noise. It shows under the logits that it was meant to read.
        replacements = [logits[rows, last_slots[rows]]]
        if not self._has_tried_padding:
            replacements.append(1 - logits[rows, slots].roll(1, -1))
        self._has_tried_padding = True
        for replacement in replacements:
            again = self.evaluate(logits.index_put((rows, slots), replacement), batch, len(scores))
            if moved := (~torch.isclose(again, scores, 1e-4, 1e-6, equal_nan=True)).nonzero()[:, 0].tolist():
                raise InputError(
                    f"The metric reads the logits at input {batch.number_of(moved[0])}'s padding. Batches are padded "
                    "on the right, however they came, so logits[:, -1] is not a short input's last token. Use "
                    "hw.logit_diff, index by batch['attention_mask'].sum(-1) - 1, or pass texts with batch_size=1."
                )
