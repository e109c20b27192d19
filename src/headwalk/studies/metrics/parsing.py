"""Checks what a user gave as `metric=`, before the model loads."""

import reprlib

from headwalk.errors import ArgumentTypeError, InputError
from headwalk.studies.metrics.base import Metric
from headwalk.studies.metrics.differences import logit_diff, prob_diff
from headwalk.studies.metrics.log_probability import log_prob
from headwalk.studies.metrics.loss import divergence, loss
from headwalk.studies.metrics.whole_set import RANKINGS, SetMetric, set_metric

# The metrics that each batch's clean run defines.
WORDS = {"loss": loss, "kl": divergence}


def parse_metric(metric: Metric | str, takes_sets: bool = False) -> Metric | str:
    """`takes_sets` allows a metric of the whole set."""
    if isinstance(metric, str) and metric in RANKINGS:
        metric = set_metric(metric)
    if isinstance(metric, SetMetric) and not takes_sets:
        raise metric._only_for_sets()
    for maker, arguments in (
        (logit_diff, "right, wrong"),
        (prob_diff, "right, wrong"),
        (log_prob, "answers"),
    ):
        if metric is maker:
            raise InputError(
                f"Call {maker.__name__} with the answers: metric=hw.{maker.__name__}({arguments})."
            )
    if not (metric in WORDS if isinstance(metric, str) else callable(metric)):
        *words, last = map(repr, [*WORDS, *RANKINGS] if takes_sets else WORDS)
        raise ArgumentTypeError(
            f"metric is a function, such as hw.logit_diff gives, or {', '.join(words)} or {last}; "
            f"not {reprlib.repr(metric)}."
        )
    return metric
