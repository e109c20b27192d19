"""One number for each input, from the model's output."""

import reprlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor

from headwalk._typing import Positions
from headwalk.data.answers import Answers
from headwalk.data.batches import Batch, Batcher
from headwalk.errors import ArgumentTypeError, InputError
from headwalk.hosts import Host
from headwalk.hosts.objectives import predicts_next_token
from headwalk.hosts.pyg.graph_inputs import is_graph
from headwalk.record import Tokens, upload
from headwalk.record.run_inputs import Roster
from headwalk.record.tokens import all_real
from headwalk.select.selection import Selection
from headwalk.studies.circuits.answer_tokens import AnswerToken, tokens_in
from headwalk.studies.set_metrics import SetMetric
from headwalk.transport.precision import at_least_fp32

Metric = Callable[[Any, Any], Any]
OWN_METRIC = "Pass metric=lambda logits, batch: ..., giving one number for each input."


def logits_in(output: Any) -> Any:
    """A model that is written by hand may return `(logits, loss)`."""
    is_pair = isinstance(output, tuple) and len(output) == 2 and getattr(output[1], "ndim", 0) == 0
    return getattr(output, "logits", output[0] if is_pair else output)


class MetricBatch(dict[str, Any]):
    """The `batch` that an experiment gives a metric. `logit_diff` finds the run in it, even inside a user's metric."""

    batch: Batch
    host: Host

    @classmethod
    def of(cls, fields: Mapping[str, Any], batch: Batch, host: Host) -> "MetricBatch":
        given = cls({"input_index": batch.numbers, **fields})
        given.batch, given.host = batch, host
        return given


@dataclass(frozen=True, repr=False)
class LogitDiff:
    """From `logit_diff`. Users only call it; the rest is for the experiments."""

    _right: Answers
    _wrong: Answers | None
    _position: Selection | None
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

    def _slots_after(self, fields: Mapping[str, Any], shape: torch.Size) -> Int[Tensor, "batch"]:
        """How many slots follow the answer's in each row. `shape` serves where the fields show no tokens."""
        numbers = _numbers(fields, shape[0])
        roster, batch, predicts_next = Roster(lambda: self._tokenizer, len(numbers)), None, None
        if isinstance(fields, MetricBatch):
            roster, predicts_next = fields.batch.roster, predicts_next_token(fields.host)
            if fields.host.has_decoder:
                # The decoder's tokens are neither cut nor templated.
                fields = fields.host.with_decoder_inputs(fields)
            else:
                batch = fields.batch
        tokens = tokens_in(fields, numbers, roster)
        if tokens is None:
            tokens = Tokens(all_real(shape[0], shape[1]), shape[1], shape[1], numbers=numbers, roster=roster)
        find_tokenizer = roster.tokenizer if self._tokenizer is None else lambda: self._tokenizer
        return AnswerToken(self._position, find_tokenizer, predicts_next).slots_after(tokens, batch)

    def _logits_needed(self, batch: Batch, host: Host) -> dict[str, int]:
        """An argument that spares a transformers model the logits of all earlier tokens."""
        ids = batch.payload.get("input_ids")
        if not isinstance(ids, Tensor) or ids.ndim != 2 or len(ids) != batch.size:
            return {}
        following = self._slots_after(MetricBatch.of(batch.payload, batch, host), ids.shape)
        return {"logits_to_keep": int(following.max()) + 1}

    def __call__(self, logits: Any, batch: Any) -> Float[Tensor, "batch"]:
        logits = logits_in(logits)
        fields = batch if isinstance(batch, Mapping) else {}
        if not isinstance(logits, Tensor) or logits.ndim not in (2, 3):
            raise InputError(
                f"logit_diff needs logits, but the model gave a {type(logits).__name__}. Load it with its head, give "
                f"an encoder-decoder labels, or use a metric of your own. {OWN_METRIC}"
            )
        roster = fields.batch.roster if isinstance(fields, MetricBatch) else Roster()
        if roster.size is not None:
            self._require_count(roster.size)
        numbers = _numbers(fields, len(logits))
        if logits.ndim == 3:
            slots = logits.shape[1] - 1 - self._slots_after(fields, logits.shape)
            if slots.min() < 0:
                raise InputError("The model left out the logits that logit_diff reads. Drop logits_to_keep.")
            rows = torch.arange(len(logits), device="cpu")
            logits = logits[upload(rows, logits.device), upload(slots, logits.device)]
        elif self._position is not None:
            raise InputError("This model has one row of logits for each input, so leave out position=.")

        def logit_of(answers: Answers) -> Float[Tensor, "batch"]:
            ids = upload(answers.of_inputs(numbers.tolist(), logits.shape[1]), logits.device)
            return at_least_fp32(logits.gather(1, ids[:, None]))[:, 0]

        known = self._with_ids(roster.tokenizer)
        right = logit_of(known._right)
        return right if known._wrong is None else right - logit_of(known._wrong)


def _numbers(fields: Mapping[str, Any], rows: int) -> Int[Tensor, "batch"]:
    numbers = fields.get("input_index")
    if numbers is None:
        return torch.arange(rows, device="cpu")
    if len(numbers) != rows:
        raise InputError(
            f"logit_diff needs one row of logits for each input, so not packed rows. {OWN_METRIC}"
        )
    return torch.as_tensor(numbers, device="cpu")


def logit_diff(
    right: Any, wrong: Any = None, *, position: Positions | None = None, tokenizer: Any = None
) -> Metric:
    """A metric: the logit of `right` less that of `wrong`, at one token of each input, or of a classifier.

    Args:
        right, wrong: A token, as an id or a string, or a list with one for each input. A string must be one token, and
            its leading space counts. With no `wrong`, the metric is the one logit.
        position: Where to read the logits: a position among the real tokens, or a selector of one token in each input.
            The default is the last token, or in a masked language model the mask token.
        tokenizer: For strings and the mask token. The default is the experiment's.
    """
    sides = Answers.parse(right, "right"), None if wrong is None else Answers.parse(wrong, "wrong")
    arguments = [repr(side) for side in sides if side is not None]
    chosen = None if position is None else Selection.parse(position, "position")
    if chosen is not None:
        arguments.append(f"position={chosen!r}")
    return LogitDiff(*sides, chosen, tokenizer, f"logit_diff({', '.join(arguments)})")


def metric_arguments(metric: Metric, output: Any, batch: Batch, host: Host) -> tuple[Any, Any]:
    """The logits, or else the whole output; and the batch with its labels and `input_index`."""
    given = batch.on(host.device)
    if isinstance(given, Mapping):
        given = MetricBatch.of({**Batch(batch.extras, None).on(host.device), **given}, batch, host)
    elif isinstance(metric, LogitDiff):
        given = MetricBatch.of({}, batch, host)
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
    """Tries a user's metric with other logits at the padding, and refuses it if its value changes."""

    def __init__(self, metric: Metric | None, host: Host) -> None:
        self._metric = None if isinstance(metric, LogitDiff) or host.has_decoder else metric
        self._host = host
        # The first input of the batch that was tried last.
        self._tried: int | None = None

    @torch.no_grad()
    def see(self, output: Any, batch: Batch, values: Float[Tensor, "batch"]) -> None:
        logits = getattr(output, "logits", output)
        mask = batch.payload.get("attention_mask") if isinstance(batch.payload, Mapping) else None
        if self._metric is None or not isinstance(logits, Tensor) or not isinstance(mask, Tensor):
            return
        if logits.shape[:-1] != mask.shape or batch.number_of(0) == self._tried:
            return
        real = mask.cpu() != 0
        if real.all():
            return
        rows, slots = upload((~real).nonzero(), logits.device).T
        last_slots = upload(real.cumsum(1).argmax(1), logits.device)
        # A count, such as accuracy, may ignore noise. It shows under the logits that it was meant to read.
        fillings = [logits[rows, last_slots[rows]]]
        if self._tried is None:
            fillings.append(1 - logits[rows, slots].roll(1, -1))
        self._tried = batch.number_of(0)
        for filling in fillings:
            changed = logits.index_put((rows, slots), filling)
            again = metric_values(self._metric, changed, batch, len(values), self._host)
            if moved := (~torch.isclose(again, values, 1e-4, 1e-6, equal_nan=True)).nonzero()[:, 0].tolist():
                raise InputError(
                    f"The metric reads the logits at input {batch.number_of(moved[0])}'s padding. Batches are padded "
                    "on the right, however they came, so logits[:, -1] is not a short input's last token. Use "
                    "hw.logit_diff, index by batch['attention_mask'].sum(-1) - 1, or pass texts with batch_size=1."
                )


def metric_function(metric: Metric | str) -> Metric:
    if metric is logit_diff:
        raise InputError("Call logit_diff with the answers: metric=hw.logit_diff(right, wrong).")
    if not callable(metric):
        raise ArgumentTypeError(
            f"metric is hw.logit_diff(right, wrong) or a function of (logits, batch), not {reprlib.repr(metric)}."
        )
    return metric


def fitted_metric(metric: Metric, batcher: Batcher) -> tuple[Metric, str]:
    """With any answers as this run's token ids; and its name, for the protocol."""
    metric = metric_function(metric)
    if isinstance(metric, SetMetric):
        return metric, repr(metric)
    if isinstance(metric, LogitDiff):
        return metric._with_ids(batcher.roster.tokenizer), metric._label
    return metric, getattr(metric, "__name__", type(metric).__name__)
