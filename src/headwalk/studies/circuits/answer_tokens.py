"""Finds the token of each input at which a metric reads the model's answer."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from jaxtyping import Bool, Int
from torch import Tensor

from headwalk.data.batches import Batch
from headwalk.data.tensor_batches import real_slots
from headwalk.errors import InputError
from headwalk.record import Tokens
from headwalk.record.run_inputs import Roster
from headwalk.select.selection import Places, Selection


def tokens_in(fields: Mapping[str, Any], numbers: Int[Tensor, "batch"], roster: Roster) -> Tokens | None:
    """The tokens that the logits run along, which are the decoder's if there is one."""
    for prefix in ("decoder_", ""):
        ids, mask = fields.get(f"{prefix}input_ids"), fields.get(f"{prefix}attention_mask")
        like = mask if ids is None else ids
        if isinstance(like, Tensor) and like.ndim == 2:
            width = like.shape[1]
            own_ids = None if ids is None else ids.cpu()
            return Tokens(real_slots(like, mask), width, width, own_ids, numbers=numbers, roster=roster)
    return None


@dataclass(frozen=True)
class AnswerToken:
    """`position` if there is one. Otherwise the mask token of a model that fills those in, or else the last token."""

    position: Selection | None
    find_tokenizer: Callable[[], Any]
    # None where the model is unknown.
    predicts_next: bool | None = None

    def slots_after(self, tokens: Tokens, batch: Batch | None) -> Int[Tensor, "batch"]:
        """How many slots follow the answer's in each row. A model may add tokens at the start, or skip their logits.

        `batch` tells how the tokens were made, where an experiment made them.
        """
        if self.position is not None:
            chosen = self._at_position(self.position, tokens, batch)
        elif (masks := self._mask_tokens(tokens)) is not None:
            chosen = masks
        else:
            chosen = self._last_tokens(tokens, batch)
        return chosen.flip(1).byte().argmax(-1)

    def _at_position(
        self, position: Selection, tokens: Tokens, batch: Batch | None
    ) -> Bool[Tensor, "batch slot"]:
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

    def _mask_tokens(self, tokens: Tokens) -> Bool[Tensor, "batch slot"] | None:
        """None for a model that predicts the next token."""
        if self.predicts_next:
            return None
        tokenizer = self.find_tokenizer()

        def holding(name: str) -> Bool[Tensor, "batch slot"]:
            token = getattr(tokenizer, name, None)
            if token is None or tokens.ids is None:
                return torch.zeros_like(tokens.real)
            return (tokens.ids == token) & tokens.real

        masks = holding("mask_token_id")
        ends_in_separator = (holding("sep_token_id") & _last(tokens)).any()
        if self.predicts_next is None and not masks.any() and not ends_in_separator:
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

    def _last_tokens(self, tokens: Tokens, batch: Batch | None) -> Bool[Tensor, "batch slot"]:
        if batch is not None:
            _require_uncut(batch)
            if batch.closed:
                raise InputError(
                    f"Input {min(batch.closed)} is a conversation whose last turn is closed, so the token after it "
                    "is no answer. Pass the ids from apply_chat_template, with add_generation_prompt=True or "
                    "continue_final_message=True, or give logit_diff a position=."
                )
        return _last(tokens)


def _last(tokens: Tokens) -> Bool[Tensor, "batch slot"]:
    return tokens.real & (tokens.positions == tokens.lengths_by_slot - 1)


def _require_uncut(batch: Batch) -> None:
    if batch.cut:
        raise InputError(
            f"max_length cut the end off input {min(batch.cut)}, which is where logit_diff reads. Raise max_length, "
            "shorten the input from its start, or give logit_diff a position= that counts from the start."
        )
