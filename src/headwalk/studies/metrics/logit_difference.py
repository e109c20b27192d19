"""`logit_diff`: how far the right answer's logit leads the wrong one's.

It is an ordinary metric, so users may call it on logits of their own. Inside a study it gets a `MetricBatch`, from
which it learns what bare tensors do not show: the run's tokenizer, and whether an input was cut short.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor

from headwalk._typing import Positions
from headwalk.data.answers import Answers
from headwalk.data.batches import Batch
from headwalk.data.tensor_batches import real_slots
from headwalk.errors import InputError
from headwalk.hosts import Host
from headwalk.record import Tokens, upload
from headwalk.record.inputs import RunInputs
from headwalk.record.tokens import all_real
from headwalk.select import Places, Selection, Slots
from headwalk.studies.metrics.reading import logits_in
from headwalk.transport.precision import at_least_fp32

Metric = Callable[[Any, Any], Any]
OWN_METRIC = "Pass metric=lambda logits, batch: ..., giving one number for each input."


class MetricBatch(dict[str, Any]):
    """The `batch` that an experiment gives a metric. `logit_diff` finds the run in it, even inside a user's metric."""

    batch: Batch
    host: Host

    @classmethod
    def of(cls, fields: Mapping[str, Any], batch: Batch, host: Host) -> "MetricBatch":
        given = cls({"input_index": batch.numbers, **fields})
        given.batch = batch
        given.host = host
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
        right = self._right.as_ids(find)
        wrong = None if self._wrong is None else self._wrong.as_ids(find)
        return replace(self, _right=right, _wrong=wrong)

    def _require_count(self, inputs: int) -> None:
        for answers in filter(None, (self._right, self._wrong)):
            answers.require_count(inputs)

    def _slots_after(self, fields: Mapping[str, Any], shape: torch.Size) -> Int[Tensor, "batch"]:
        """How many slots follow the answer's in each row. A model may add tokens at the start, or skip their logits.

        The answer is at `position` if there is one; otherwise at the mask token of a model that fills those in, or
        else at the last token. `shape` serves where the fields show no tokens.
        """
        numbers = _numbers(fields, shape[0])
        run_inputs = RunInputs(lambda: self._tokenizer, len(numbers))
        # Only a study knows how the tokens were made, and what the model predicts.
        batch = predicts_next = None
        if isinstance(fields, MetricBatch):
            run_inputs = fields.batch.run_inputs
            predicts_next = fields.host.predicts_next_token
            if fields.host.has_decoder:
                # The decoder's tokens are neither cut nor templated.
                fields = fields.host.with_decoder_inputs(fields)
            else:
                batch = fields.batch
        tokens = _tokens_in(fields, shape, numbers, run_inputs)
        chosen = None
        if self._position is not None:
            chosen = _at_position(self._position, tokens, batch)
        elif not predicts_next:
            tokenizer = run_inputs.tokenizer() if self._tokenizer is None else self._tokenizer
            chosen = _mask_tokens(tokens, tokenizer, is_masked_model=predicts_next is not None)
        if chosen is None:
            chosen = _last_tokens(tokens, batch)
        return chosen.flip(1).byte().argmax(-1)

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
        run_inputs = fields.batch.run_inputs if isinstance(fields, MetricBatch) else RunInputs()
        if run_inputs.size is not None:
            self._require_count(run_inputs.size)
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

        known = self._with_ids(run_inputs.tokenizer)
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


def _tokens_in(
    fields: Mapping[str, Any], shape: torch.Size, numbers: Int[Tensor, "batch"], run_inputs: RunInputs
) -> Tokens:
    """The tokens that the logits run along, which are the decoder's if there is one."""
    for prefix in ("decoder_", ""):
        ids = fields.get(f"{prefix}input_ids")
        mask = fields.get(f"{prefix}attention_mask")
        like = mask if ids is None else ids
        if isinstance(like, Tensor) and like.ndim == 2:
            width = like.shape[1]
            own_ids = None if ids is None else ids.cpu()
            return Tokens(
                real_slots(like, mask), width, width, own_ids, numbers=numbers, run_inputs=run_inputs
            )
    return Tokens(all_real(shape[0], shape[1]), shape[1], shape[1], numbers=numbers, run_inputs=run_inputs)


def _at_position(position: Selection, tokens: Tokens, batch: Batch | None) -> Slots:
    if batch is not None:
        tokens = replace(tokens, given=batch.layout)
        if isinstance(position, Places) and min(position.positions or [0]) < 0:
            _require_uncut(batch)
    chosen = position.choose(tokens).slots
    for number, count in zip(tokens.input_numbers, chosen.sum(-1).tolist(), strict=True):
        if count != 1:
            raise InputError(
                f"logit_diff reads one token of each input, but position={position!r} picks {count} in input "
                f"{number}. It counts real tokens, and hw.each gives every input its own."
            )
    return chosen


def _mask_tokens(tokens: Tokens, tokenizer: Any, is_masked_model: bool) -> Slots | None:
    """None if the model is not known to fill in masks, and its tokens do not suggest so either."""

    def holding(name: str) -> Slots:
        token = getattr(tokenizer, name, None)
        if token is None or tokens.ids is None:
            return torch.zeros_like(tokens.real)
        return (tokens.ids == token) & tokens.real

    masks = holding("mask_token_id")
    ends_in_separator = (holding("sep_token_id") & _last(tokens)).any()
    if not is_masked_model and not masks.any() and not ends_in_separator:
        return None
    if tokenizer is None:
        raise InputError(
            "On a masked language model logit_diff reads the mask token, but there is no tokenizer to say which "
            "that is. Pass tokenizer=, or give logit_diff a position=."
        )
    for number, count in zip(tokens.input_numbers, masks.sum(-1).tolist(), strict=True):
        if count != 1:
            raise InputError(
                f"On a masked language model logit_diff reads the mask token, but input {number} has {count} of "
                "them. Give each input one, within any max_length, or give logit_diff a position=."
            )
    return masks


def _last_tokens(tokens: Tokens, batch: Batch | None) -> Slots:
    if batch is not None:
        _require_uncut(batch)
        if batch.closed:
            raise InputError(
                f"Input {min(batch.closed)} is a conversation whose last turn is closed, so the token after it "
                "is no answer. Pass the ids from apply_chat_template, with add_generation_prompt=True or "
                "continue_final_message=True, or give logit_diff a position=."
            )
    return _last(tokens)


def _last(tokens: Tokens) -> Slots:
    return tokens.real & (tokens.positions == tokens.lengths_by_slot - 1)


def _require_uncut(batch: Batch) -> None:
    if batch.cut:
        raise InputError(
            f"max_length cut the end off input {min(batch.cut)}, which is where logit_diff reads. Raise max_length, "
            "shorten the input from its start, or give logit_diff a position= that counts from the start."
        )
