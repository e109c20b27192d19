"""What a run notices on the way, and its result should say.

A fact is a small tuple, and a run keeps its facts in a set. So noticing one twice changes nothing, and batches,
processes and checkpoints merge by union. Only when the result is built are they turned into words.
"""

from collections.abc import Iterable
from typing import NamedTuple


class Fact(NamedTuple):
    kind: str
    value: str = ""
    layer: int = -1


SAMPLED_ROWS = Fact("sampled rows")
SAMPLED_EDGES = Fact("sampled")
SHARED_PROMPTS = Fact("shared prompts")
# The kind of fact that names a statistic which some inputs lack in a layer, since they go on from an earlier cache.
LEFT_OUT = "left out"
# The kind of fact that holds an input's digest.
INPUT_DIGEST = "so far: input"


def values_of(kind: str, facts: Iterable[Fact]) -> list[str]:
    return sorted({fact.value for fact in facts if fact.kind == kind})


def layers_by_value(kind: str, facts: Iterable[Fact]) -> dict[str, list[int]]:
    """For each value of the facts of this kind, the layers that had it. Both are in the order of the layers."""
    layers: dict[str, list[int]] = {}
    for layer, value in sorted((fact.layer, fact.value) for fact in facts if fact.kind == kind):
        layers.setdefault(value, []).append(layer)
    return layers
