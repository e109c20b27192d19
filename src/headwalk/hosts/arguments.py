"""The names under which transformers, and the many models that follow it, pass a layer's state and a row's packing."""

from headwalk.tap.attaching import hidden_state
from headwalk.tap.packed_rows import PACKING_ARGUMENTS, Boundaries

boundaries_among = Boundaries.among

__all__ = ["PACKING_ARGUMENTS", "boundaries_among", "hidden_state"]
