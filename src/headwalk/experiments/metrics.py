"""One number for each input, from the model's output."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor

from headwalk.errors import InputError
from headwalk.experiments.set_metrics import SetMetric
from headwalk.geometry.precision import at_least_fp32
from headwalk.hosts import Host
from headwalk.hosts.pytorch.graph_inputs import is_graph
from headwalk.inputs.answers import Answers
from headwalk.inputs.batches import Batch, Batcher
from headwalk.inputs.ready import real_slots
from headwalk.record import upload

Metric = Callable[[Any, Any], Any]
OWN_METRIC = "Pass metric=lambda logits, batch: ..., giving one number for each input."


def logits_in(output: Any) -> Any:
    """A model that is written by hand may return `(logits, loss)`."""
    is_pair = isinstance(output, tuple) and len(output) == 2 and getattr(output[1], "ndim", 0) == 0
    return getattr(output, "logits", output[0] if is_pair else output)


def _slots_after_the_last(batch: Mapping[str, Any]) -> Int[Tensor, "batch"] | None:
    """How much padding follows each row's last real token, in the decoder if there is one."""
    for ids, mask in (("decoder_input_ids", "decoder_attention_mask"), ("input_ids", "attention_mask")):
        if isinstance(like := batch.get(ids, batch.get(mask)), Tensor) and like.ndim == 2:
            return real_slots(like, batch.get(mask)).flip(1).byte().argmax(-1)
    return None


@dataclass(frozen=True, repr=False)
class LogitDiff:
    """From `logit_diff`. Users only call it; the rest is for the experiments."""

    _right: Answers
    _wrong: Answers | None
    _tokenizer: Any
    _label: str

    def __repr__(self) -> str:
        return self._label

    def _with_ids(self, find_tokenizer: Callable[[], Any]) -> "LogitDiff":
        find = cache(find_tokenizer if self._tokenizer is None else lambda: self._tokenizer)
        return replace(self, _right=self._right.as_ids(find), _wrong=self._wrong and self._wrong.as_ids(find))

    def _require_count(self, inputs: int) -> None:
        for answers in filter(None, (self._right, self._wrong)):
            answers.require_count(inputs)

    def _logits_needed(self, batch: Mapping[str, Any]) -> dict[str, int]:
        """An argument that spares a transformers model the logits of all earlier tokens."""
        padding = _slots_after_the_last(batch)
        return {} if padding is None else {"logits_to_keep": int(padding.max()) + 1}

    def __call__(self, logits: Any, batch: Any) -> Float[Tensor, "batch"]:
        logits = logits_in(logits)
        fields = batch if isinstance(batch, Mapping) else {}
        if not isinstance(logits, Tensor) or logits.ndim not in (2, 3):
            raise InputError(
                f"logit_diff needs logits, but the model gave a {type(logits).__name__}. Load it with its head, give "
                f"an encoder-decoder labels, or use a metric of your own. {OWN_METRIC}"
            )
        rows = torch.arange(len(logits), device="cpu")
        numbers = rows if fields.get("input_index") is None else fields["input_index"]
        if len(numbers) != len(logits):
            raise InputError(
                f"logit_diff needs one row of logits for each input, so not packed rows. {OWN_METRIC}"
            )
        if logits.ndim == 3:
            padding = _slots_after_the_last(fields)
            last = logits.shape[1] - 1 - (torch.zeros_like(rows) if padding is None else padding)
            logits = logits[upload(rows, logits.device), upload(last, logits.device)]
        known = self._with_ids(lambda: None)
        right, wrong = (
            0
            if answers is None
            else at_least_fp32(
                logits.gather(
                    1, upload(answers.of_inputs(numbers.tolist(), logits.shape[1]), logits.device)[:, None]
                )
            )[:, 0]
            for answers in (known._right, known._wrong)
        )
        return right - wrong  # type: ignore[return-value]


def logit_diff(right: Any, wrong: Any = None, *, tokenizer: Any = None) -> Metric:
    """A metric: the logit of `right` less that of `wrong`, at each input's last real token, or of a classifier.

    Args:
        right, wrong: A token, as an id or a string, or a list with one for each input. A string must be one token, and
            its leading space counts. With no `wrong`, the metric is the one logit.
        tokenizer: For strings. The default is the experiment's.
    """
    sides = Answers.parse(right, "right"), None if wrong is None else Answers.parse(wrong, "wrong")
    return LogitDiff(*sides, tokenizer, f"logit_diff({', '.join(map(repr, filter(None, sides)))})")


def metric_arguments(metric: Metric, output: Any, batch: Batch, host: Host) -> tuple[Any, Any]:
    """The logits, or else the whole output; and the batch with its labels and `input_index`."""
    device = host.device
    given = batch.on(device)
    if isinstance(metric, LogitDiff) and host.has_decoder and isinstance(given, Mapping):
        given = host.with_decoder_inputs(given)
    if isinstance(metric, LogitDiff) and batch.roster.size is not None:
        metric._require_count(batch.roster.size)
    if isinstance(given, Mapping):
        given = {"input_index": batch.numbers, **Batch(batch.extras, None).on(device), **given}
    elif isinstance(metric, LogitDiff):
        given = {"input_index": batch.numbers}
    elif is_graph(given) and "input_index" not in given:
        given["input_index"] = batch.numbers
    return getattr(output, "logits", output), given


def metric_values(metric: Metric, output: Any, batch: Batch, size: int, host: Host) -> Float[Tensor, "batch"]:
    """On the CPU, with any gradient."""
    result = metric(*metric_arguments(metric, output, batch, host))
    try:
        values = torch.as_tensor(result, device="cpu").double()
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"metric must return a tensor, not {type(result).__name__}.") from error
    if values.numel() != size:
        raise InputError(
            f"metric must return one number for each of the batch's {size} inputs, not shape {list(values.shape)}. "
            "Do not average over the batch. For a metric of the whole set, sink_ablation takes hw.set_metric."
        )
    return values.flatten()


class PaddingTrial:
    """Tries a user's metric once with other logits at the padding. `fault` is then set if it reads them."""

    def __init__(self, metric: Metric | None, host: Host) -> None:
        self._metric = None if isinstance(metric, LogitDiff) or host.has_decoder else metric
        self._host, self.fault = host, ""

    @torch.no_grad()
    def see(self, output: Any, batch: Batch, values: Float[Tensor, "batch"]) -> None:
        logits = getattr(output, "logits", output)
        mask = batch.payload.get("attention_mask") if isinstance(batch.payload, Mapping) else None
        if self._metric is None or not isinstance(logits, Tensor) or not isinstance(mask, Tensor):
            return
        if logits.shape[:-1] != mask.shape or not len(padding := (mask.cpu() == 0).nonzero()):
            return
        at, changed = tuple(upload(padding, logits.device).T), logits.clone()
        changed[at] = 1 - logits[at].roll(1, -1)
        again, self._metric = metric_values(self._metric, changed, batch, len(values), self._host), None
        if rows := (~torch.isclose(again, values, 1e-4, 1e-6, equal_nan=True)).nonzero()[:, 0].tolist():
            number = batch.number_of(rows[0])
            self.fault = (
                f"The metric reads the logits at input {number}'s padding. Batches are padded on the right, however "
                "they came, so logits[:, -1] is not a short input's last token. Use hw.logit_diff, index by "
                "batch['attention_mask'].sum(-1) - 1, or pass texts with batch_size=1."
            )


def fitted_metric(metric: Metric, batcher: Batcher) -> tuple[Metric, str]:
    """With any answers as this run's token ids; and its name, for the protocol."""
    if metric is logit_diff:
        raise InputError("Call logit_diff with the answers: metric=hw.logit_diff(right, wrong).")
    if isinstance(metric, SetMetric):
        return metric, repr(metric)
    if isinstance(metric, LogitDiff):
        return metric._with_ids(batcher.roster.tokenizer), metric._label
    return metric, getattr(metric, "__name__", type(metric).__name__)
