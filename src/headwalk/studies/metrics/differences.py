"""`logit_diff` and `prob_diff`: how far the right answer leads the wrong one, at one token or in a classifier."""

from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from headwalk._typing import Positions
from headwalk.data.answers import Answers, TokenSets
from headwalk.errors import InputError
from headwalk.record import upload
from headwalk.select import Selection
from headwalk.studies.metrics.answer_slot import answer_slots
from headwalk.studies.metrics.base import AnswerMetric, Metric
from headwalk.studies.metrics.predictions import by_rows
from headwalk.studies.metrics.reading import Reading, logits_in
from headwalk.transport.precision import at_least_fp32


@dataclass(frozen=True, repr=False)
class _Difference(AnswerMetric):
    """Its answers are the right ones, and then any wrong ones."""

    _position: Selection | None

    @classmethod
    def _of(cls, sides: list[Answers], position: Positions | None, tokenizer: Any) -> "_Difference":
        arguments = list(map(repr, sides))
        chosen = None if position is None else Selection.parse(position, "position")
        if chosen is not None:
            arguments.append(f"position={chosen!r}")
        return cls(tuple(sides), tokenizer, f"{cls._name}({', '.join(arguments)})", chosen)

    @abstractmethod
    def _of_rows(self, numbers: list[int], vocabulary: int) -> Reading:
        """For one row of logits from each of these inputs."""

    def _reading_of(
        self, fields: Mapping[str, Any], shape: tuple[int, ...], numbers: Int[Tensor, "batch"]
    ) -> Reading:
        rows = self._of_rows(numbers.tolist(), shape[-1])
        if len(shape) == 3:
            slots = answer_slots(self._name, fields, shape, numbers, self._position, self._tokenizer)
            return replace(rows, slots=slots)
        if self._position is not None:
            raise InputError("This model has one row of logits for each input, so leave out position=.")
        return Reading(lambda output: rows.score(rows.in_columns(logits_in(output))))


class LogitDiff(_Difference):
    _name = "logit_diff"

    @property
    def _has_true_zero(self) -> bool:
        return len(self._answers) == 2

    def _of_rows(self, numbers: list[int], vocabulary: int) -> Reading:
        ids = torch.stack([side.of_inputs(numbers, vocabulary) for side in self._answers], 1)
        columns, places = ids.unique(return_inverse=True)

        def score(logits: Float[Tensor, "batch column"]) -> Float[Tensor, "batch"]:
            own = at_least_fp32(logits.gather(1, upload(places, logits.device)))
            return own[:, 0] if len(self._answers) == 1 else own[:, 0] - own[:, 1]

        return Reading(score, columns=columns)


class ProbDiff(_Difference):
    _name = "prob_diff"

    @property
    def _has_true_zero(self) -> bool:
        return True

    def _of_rows(self, numbers: list[int], vocabulary: int) -> Reading:
        # Each token counts for its input, or against it. Two strings may be one token, which counts once.
        signs: list[dict[int, int]] = [{} for _ in numbers]
        for side, sign in zip(self._answers, (1, -1), strict=False):
            sets = side.entries(numbers)
            side.require_known(sets, numbers, vocabulary)
            for own, tokens in zip(signs, sets, strict=True):
                own |= {token: own.get(token, 0) + sign for token in tokens}
        ids, weights = (
            pad_sequence(
                [torch.tensor(list(part(own)), dtype=torch.long, device="cpu") for own in signs], True
            )
            for part in (dict.keys, dict.values)
        )

        def score(logits: Float[Tensor, "batch token"]) -> Float[Tensor, "batch"]:
            return by_rows(_signed_probability, logits, ids, weights)

        return Reading(score)


def _signed_probability(
    logits: Float[Tensor, "row token"], ids: Int[Tensor, "row member"], signs: Int[Tensor, "row member"]
) -> Float[Tensor, "row"]:
    return (logits.softmax(-1).gather(1, ids) * signs).sum(1)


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
    sides = [Answers.parse(right, "right")]
    if wrong is not None:
        sides.append(Answers.parse(wrong, "wrong"))
    return LogitDiff._of(sides, position, tokenizer)


def prob_diff(
    right: Any, wrong: Any = None, *, position: Positions | None = None, tokenizer: Any = None
) -> Metric:
    """A metric: the summed probability of the tokens in `right` less that of those in `wrong`.

    Args:
        right, wrong: A token or a set of tokens, as ids or strings; or a list with one set for each input. A flat list
            is one set, and is refused if it could as well be one token for each input. With no `wrong`, the metric is
            the one sum.
        position, tokenizer: As for `logit_diff`.
    """
    sides: list[Answers] = [TokenSets.parse(right, "right")]
    if wrong is not None:
        sides.append(TokenSets.parse(wrong, "wrong"))
    return ProbDiff._of(sides, position, tokenizer)
