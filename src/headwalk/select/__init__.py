"""Choosing tokens: the one parser behind `queries=`, `keys=`, `target=` and every other choice of positions.

`Selection.parse` turns whatever the user wrote into a `Selection`, and `choose` finds its tokens in a batch.
"""

from headwalk.select.lookups import found_late, misjudged_rows, nothing_matched, require_matched, sought
from headwalk.select.nodes import ByType
from headwalk.select.per_input import Each, each, matching
from headwalk.select.positions import Mask, Places
from headwalk.select.recent import keys_for_rows
from headwalk.select.roles import role
from headwalk.select.selection import Running, Selection, Slots, Word

__all__ = [
    "ByType",
    "Each",
    "Mask",
    "Places",
    "Running",
    "Selection",
    "Slots",
    "Word",
    "each",
    "found_late",
    "keys_for_rows",
    "matching",
    "misjudged_rows",
    "nothing_matched",
    "require_matched",
    "role",
    "sought",
]
