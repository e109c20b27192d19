"""`log_prob`: how likely the model is to go on with an answer of any length.

An experiment appends each answer to its input, all but the last token, so that one call predicts every token of it.
The batch says which slots those are, and selectors and edits then take them for generated ones.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cache, partial
from itertools import takewhile
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor
from torch.nn.functional import cross_entropy

from headwalk.data.answers import Continuations
from headwalk.data.batches import Batch
from headwalk.data.tensor_batches import TokenBatch, real_slots
from headwalk.errors import InputError
from headwalk.hosts import Host
from headwalk.record import GivenLayout
from headwalk.record.inputs import RunInputs
from headwalk.studies.circuits.pairs import Pair
from headwalk.studies.metrics.answer_slot import require_open_ends, tokens_in
from headwalk.studies.metrics.base import AnswerMetric, Metric, MetricBatch
from headwalk.studies.metrics.predictions import by_rows, summed_by_input
from headwalk.studies.metrics.reading import Reading

# Among a batch's extras, once they have been appended: each input's answer, as ids.
_ANSWERS = "log_prob's answers"
_OTHER_METRICS = "Use hw.logit_diff, hw.prob_diff or 'loss'."
_NO_TOKENS = (
    "log_prob appends each answer to its input's tokens, but this batch has no input_ids, as that of an image "
    f"classifier or a graph model has none. {_OTHER_METRICS}"
)
Rows = list[list[int]]


class LogProb(AnswerMetric):
    _name = "log_prob"
    _answers: tuple[Continuations]

    def _with_ids(self, find_tokenizer: Callable[[], Any]) -> AnswerMetric:
        """A string's tokens depend on its input, so it stays a string."""
        return self

    def _tokenizer_in(self, run_inputs: RunInputs) -> Callable[[], Any]:
        return cache(run_inputs.tokenizer if self._tokenizer is None else lambda: self._tokenizer)

    def _prepared(self, batch: Batch, host: Host) -> Batch:
        _require_next_token_model(host, batch)
        (answers,) = self._answers
        find_tokenizer = self._tokenizer_in(batch.run_inputs)
        if not isinstance(batch.payload, Mapping) or batch.numbers is None:
            raise InputError(_NO_TOKENS)
        is_first_in_decoder = host.has_decoder and "decoder_input_ids" not in batch.payload
        start = []
        if is_first_in_decoder and answers.has_strings and (tokenizer := find_tokenizer()) is not None:
            start = _target_start(tokenizer)
        prompts = _prompts(batch, host, start)
        ids = answers.after(
            [[]] * batch.size if is_first_in_decoder else prompts.rows(),
            batch.numbers.tolist(),
            find_tokenizer,
            host.vocabulary_size,
            are_targets=host.has_decoder,
        )
        if isinstance(batch, Pair):
            # Both must be asked the same question, so the source gets the same ids.
            source = _appended(
                batch.source, _prompts(batch.source, host, start), ids, host, "The source of input"
            )
            batch = replace(batch, source=source)
        return _appended(batch, prompts, ids, host, "Input")

    def _reading_of(
        self, fields: Mapping[str, Any], shape: tuple[int, ...], numbers: Int[Tensor, "batch"]
    ) -> Reading:
        ids = None
        run_inputs = RunInputs()
        vocabulary = 0
        if isinstance(fields, MetricBatch):
            _require_next_token_model(fields.host, fields.batch)
            ids = fields.batch.extras.get(_ANSWERS)
            run_inputs = fields.batch.run_inputs
            if fields.host.has_decoder:
                fields = fields.host.with_decoder_inputs(fields)
            elif not fields.host.predicts_next_token:
                vocabulary = fields.host.vocabulary_size or 0
        if len(shape) != 3 or shape[-1] < vocabulary:
            raise InputError(
                f"log_prob needs a model that predicts the next token, but this one is a classifier. {_OTHER_METRICS}"
            )
        tokens = tokens_in(fields, shape, numbers, run_inputs)
        has_last_token = False
        if ids is None:
            if tokens.ids is None:
                raise InputError("log_prob needs the batch's input_ids.")
            rows = [own[real].tolist() for own, real in zip(tokens.ids, tokens.real, strict=True)]
            ids, has_last_token = self._already_in(rows, numbers.tolist(), self._tokenizer_in(run_inputs))
        self._answers[0].require_known(ids, numbers.tolist(), shape[-1])
        counts = torch.tensor(list(map(len, ids)), device="cpu")
        end = tokens.lengths_by_slot - int(has_last_token)
        slots = tokens.real & (tokens.positions < end) & (tokens.positions >= end - counts[:, None])
        wanted = torch.tensor([token for own in ids for token in own], device="cpu")

        def score(logits: Float[Tensor, "read token"]) -> Float[Tensor, "batch"]:
            return -summed_by_input(by_rows(partial(cross_entropy, reduction="none"), logits, wanted), slots)

        return Reading(score, slots)

    def _already_in(
        self, rows: Rows, numbers: list[int], find_tokenizer: Callable[[], Any]
    ) -> tuple[Rows, bool]:
        """For logits that the user has: the answers' ids, and whether the rows end in them."""
        (answers,) = self._answers
        endings = answers.at_the_end_of(rows, numbers, find_tokenizer)
        if all(endings):
            return endings, True
        following = answers.after(rows, numbers, find_tokenizer, None)
        if max(map(len, following)) > 1:
            raise InputError(
                f"Input {numbers[endings.index([])]} does not end in its answer, so these logits do not predict all of "
                "it. Give hw.log_prob itself as metric=, which appends the answers, or append them to every input."
            )
        return following, False


def log_prob(answers: Any, *, tokenizer: Any = None) -> Metric:
    """A metric: the summed log-probability of each input's answer, in nats. An experiment appends it to the input.

    Selectors and edits treat the answer's tokens as generated ones, so `queries=-1` is still the input's last token.
    In an encoder-decoder the answer is the decoder's.

    Args:
        answers: One for all inputs, or a list with one for each. An answer is a string or a list of ids. A string is
            tokenized as it would be after its input, so its leading space counts, and gets no BOS or EOS.
        tokenizer: For strings. The default is the experiment's.
    """
    parsed = Continuations.parse(answers, "answers")
    return LogProb((parsed,), tokenizer, f"log_prob({parsed!r})")


def _require_next_token_model(host: Host, batch: Batch) -> None:
    if host.predicts_next_token is False:
        raise InputError(
            "log_prob needs a model that predicts the next token, but this is a masked language model. "
            f"{_OTHER_METRICS}"
        )
    if not host.has_decoder:
        require_open_ends("log_prob", batch, has_position=False)


def _target_start(tokenizer: Any) -> list[int]:
    """The special tokens that open a target, such as BART's BOS or a language's code."""
    first = tokenizer(text_target="a", add_special_tokens=False)["input_ids"][0]
    return list(takewhile(lambda token: token != first, tokenizer(text_target="a")["input_ids"]))


def _prompts(batch: Batch, host: Host, target_start: list[int]) -> TokenBatch:
    """The tokens that the answers follow, with whatever runs along them."""
    fields = dict(batch.payload)
    if not host.has_decoder:
        if not isinstance(fields.get("input_ids"), Tensor):
            raise InputError(_NO_TOKENS)
        return TokenBatch(fields, batch.layout or GivenLayout.whole(fields["input_ids"]), False)
    if "decoder_input_ids" in fields:
        fields = host.with_decoder_inputs(fields)
        ids = fields["decoder_input_ids"]
        real = real_slots(ids, fields.get("decoder_attention_mask"))
        return TokenBatch({"input_ids": ids, "attention_mask": real.long()}, None, False).padded_right()
    any_label = torch.ones(1, 1, dtype=torch.long, device="cpu")
    start = host.with_decoder_inputs({"labels": any_label})["decoder_input_ids"][0].tolist()
    start = target_start if target_start[:1] == start else start + target_start
    ids = torch.tensor([start] * batch.size, device="cpu")
    return TokenBatch({"input_ids": ids, "attention_mask": torch.ones_like(ids)}, None, False)


def _appended(batch: Batch, prompts: TokenBatch, answers: Rows, host: Host, whose: str) -> Batch:
    fed = [ids[:-1] for ids in answers]
    for row, (length, ids) in enumerate(zip(prompts.lengths(), fed, strict=False)):
        if not length:
            raise InputError(f"{whose} {batch.number_of(row)} is empty, so no token predicts its answer.")
        if host.context_length is not None and length + len(ids) > host.context_length:
            raise InputError(
                f"{whose} {batch.number_of(row)} has {length} tokens and its answer {len(ids) + 1}, which is too many "
                f"for the model's context of {host.context_length}. Shorten the input from its start."
            )
    batch = replace(batch, extras={**batch.extras, _ANSWERS: answers})
    whole, appended = prompts.followed_by(fed) if any(fed) else (prompts, None)
    if not host.has_decoder:
        return replace(batch, payload=whole.fields, layout=whole.layout, appended=appended)
    of_encoder = {name: value for name, value in batch.payload.items() if name != "labels"}
    of_decoder = {f"decoder_{name}": value for name, value in whole.fields.items()}
    return replace(batch, payload=of_encoder | of_decoder, appended=appended)
