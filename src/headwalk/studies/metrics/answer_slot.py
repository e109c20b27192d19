"""Finds the slot of each input whose logits give its answer, from the tokens alone.

That is at `position` if there is one; otherwise at the mask token of a model that fills those in, or else at the last
token. An input whose end is not where its answer would follow is refused.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from jaxtyping import Int
from torch import Tensor

from headwalk.data.batches import Batch
from headwalk.data.tensor_batches import real_slots
from headwalk.errors import InputError
from headwalk.record import Tokens
from headwalk.record.inputs import RunInputs
from headwalk.record.tokens import all_real
from headwalk.select import Places, Selection, Slots
from headwalk.studies.metrics.base import MetricBatch


def answer_slots(
    name: str,
    fields: Mapping[str, Any],
    shape: tuple[int, ...],
    numbers: Int[Tensor, "batch"],
    position: Selection | None,
    tokenizer: Any,
) -> Slots:
    """For the metric called `name`. The logits' `shape` serves where the fields show no tokens."""
    run_inputs = RunInputs(lambda: tokenizer, len(numbers))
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
    tokens = tokens_in(fields, shape, numbers, run_inputs)
    if position is not None:
        return _at_position(name, position, tokens, batch)
    if not predicts_next:
        tokenizer = run_inputs.tokenizer() if tokenizer is None else tokenizer
        masks = _mask_tokens(name, tokens, tokenizer, is_masked_model=predicts_next is not None)
        if masks is not None:
            return masks
    if batch is not None:
        require_open_ends(name, batch, has_position=True)
    return _last(tokens)


def tokens_in(
    fields: Mapping[str, Any], shape: tuple[int, ...], numbers: Int[Tensor, "batch"], run_inputs: RunInputs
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


def require_open_ends(name: str, batch: Batch, has_position: bool) -> None:
    """Refuse an input after whose last token no answer would come."""
    _require_uncut(name, batch, has_position)
    if batch.closed:
        other_way = f", or give {name} a position=" if has_position else ""
        raise InputError(
            f"Input {min(batch.closed)} is a conversation whose last turn is closed, so the token after it "
            "is no answer. Pass the ids from apply_chat_template, with add_generation_prompt=True or "
            f"continue_final_message=True{other_way}."
        )


def _require_uncut(name: str, batch: Batch, has_position: bool) -> None:
    if batch.cut:
        other_way = f", or give {name} a position= that counts from the start" if has_position else ""
        raise InputError(
            f"max_length cut the end off input {min(batch.cut)}, which is where {name} reads. Raise max_length, "
            f"or shorten the input from its start{other_way}."
        )


def _at_position(name: str, position: Selection, tokens: Tokens, batch: Batch | None) -> Slots:
    if batch is not None:
        tokens = replace(tokens, given=batch.layout)
        if isinstance(position, Places) and min(position.positions or [0]) < 0:
            _require_uncut(name, batch, has_position=True)
    chosen = position.choose(tokens).slots
    for number, count in zip(tokens.input_numbers, chosen.sum(-1).tolist(), strict=True):
        if count != 1:
            raise InputError(
                f"{name} reads one token of each input, but position={position!r} picks {count} in input "
                f"{number}. It counts real tokens, and hw.each gives every input its own."
            )
    return chosen


def _mask_tokens(name: str, tokens: Tokens, tokenizer: Any, is_masked_model: bool) -> Slots | None:
    """None if the model is not known to fill in masks, and its tokens do not suggest so either."""

    def holding(attribute: str) -> Slots:
        token = getattr(tokenizer, attribute, None)
        if token is None or tokens.ids is None:
            return torch.zeros_like(tokens.real)
        return (tokens.ids == token) & tokens.real

    masks = holding("mask_token_id")
    ends_in_separator = (holding("sep_token_id") & _last(tokens)).any()
    if not is_masked_model and not masks.any() and not ends_in_separator:
        return None
    if tokenizer is None:
        raise InputError(
            f"On a masked language model {name} reads the mask token, but there is no tokenizer to say which "
            f"that is. Pass tokenizer=, or give {name} a position=."
        )
    for number, count in zip(tokens.input_numbers, masks.sum(-1).tolist(), strict=True):
        if count != 1:
            raise InputError(
                f"On a masked language model {name} reads the mask token, but input {number} has {count} of "
                f"them. Give each input one, within any max_length, or give {name} a position=."
            )
    return masks


def _last(tokens: Tokens) -> Slots:
    return tokens.real & (tokens.positions == tokens.lengths_by_slot - 1)
