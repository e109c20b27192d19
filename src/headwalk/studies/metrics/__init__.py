"""A metric turns the model's output into what a study compares: usually one number for each input.

Users give any function of `(logits, batch)`, a built-in such as `logit_diff`, the word "loss" or "kl", or `set_metric`
for a score of the whole set. For each batch, a `MetricExperiment` turns any of those into a `Reading`.
"""

from headwalk.studies.metrics.base import Metric
from headwalk.studies.metrics.differences import logit_diff, prob_diff
from headwalk.studies.metrics.log_probability import log_prob
from headwalk.studies.metrics.parsing import parse_metric
from headwalk.studies.metrics.scoring import Scorer
from headwalk.studies.metrics.whole_set import set_metric

__all__ = ["Metric", "Scorer", "log_prob", "logit_diff", "parse_metric", "prob_diff", "set_metric"]
