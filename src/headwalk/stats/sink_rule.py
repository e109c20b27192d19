from torch import Tensor

from headwalk.engine.sinks import checked_threshold, rule_in_words, sink_bar
from headwalk.engine.uniform import uniform_sums
from headwalk.stats.measurement import Measurement

__all__ = ["checked_threshold", "rule_in_words", "sink_bar", "uniform_received"]


def uniform_received(at: Measurement) -> Tensor:
    """For a statistic's sums, `[inputs, mask_head, slot]`. Layers with the same mask share one result."""
    attention, weighting = at.call.attention, at.weighting
    name = "uniform", attention.visibility, attention.edges, weighting, at.call.first_key_slot
    return at.once(name, lambda: at.by_slot(uniform_sums(attention, weighting.weights).flatten(0, 1)))
