"""Run-time type checks for the public boundary."""

from collections.abc import Iterable
from typing import SupportsIndex

import numpy as np
from beartype import BeartypeConf, beartype
from torch import Tensor

from headwalk.errors import ArgumentTypeError
from headwalk.record import Selection

checked = beartype(conf=BeartypeConf(is_pep484_tower=True, is_color=False, violation_type=ArgumentTypeError))

Indices = SupportsIndex | Iterable[SupportsIndex]
Positions = Indices | slice | Tensor | np.ndarray | Iterable[Iterable[bool]] | Selection
HeadChoice = Indices | Iterable[Iterable[SupportsIndex]]
