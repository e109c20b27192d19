"""A metric turns the model's output into what a study compares: usually one number for each input.

Users give any function of `(logits, batch)`, or `logit_diff`, or `set_metric` for a score of the whole set. A study
wraps what it was given in a `Scorer`, which calls the metric and checks its answers.
"""

from headwalk.studies.metrics.logit_difference import LogitDiff, Metric, logit_diff
from headwalk.studies.metrics.scoring import Scorer, metric_function
from headwalk.studies.metrics.whole_set import set_metric

__all__ = ["LogitDiff", "Metric", "Scorer", "logit_diff", "metric_function", "set_metric"]
