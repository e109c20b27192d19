"""What headwalk knows about each number that a built-in statistic gives.

A statistic describes its keys where it is defined. The manual's tables, the labels on plots and the intervals of
means are all made from those descriptions, so no other file has a list of keys to keep up.
"""

import math
from collections.abc import Mapping
from typing import NamedTuple


class Range(NamedTuple):
    """The values that a key can take. A share is a part of a whole, or a rate among inputs."""

    low: float = -math.inf
    high: float = math.inf
    is_share: bool = False


ANY = Range()
SHARE = Range(0, 1, is_share=True)
NOT_NEGATIVE = Range(0)
# For a distance, which is exactly 0 between equal things however few the inputs are.
UP_TO_ONE = Range(0, 1)


class Key(NamedTuple):
    """One result of a built-in statistic."""

    per: str
    # In the notation of docs/statistics.md.
    formula: str
    label: str
    reading: str
    # What it does not show.
    caution: str
    # The interval of its mean stays within this.
    within: Range
    # Whether a report holds the largest of the inputs' values, rather than their mean.
    is_maximum: bool = False
    # Why a layer may lack it.
    if_absent: str = ""
    # Its statistic's, filled in as that is defined.
    question: str = ""


Keys = Mapping[str, Key]
# Filled in as each built-in statistic is defined.
KEYS: dict[str, Key] = {}
