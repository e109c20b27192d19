"""The record of one attention call, which every host writes and every statistic, edit and capture reads.

`call.py` has the whole, an `AttentionCall`. It holds an `Attention`, the recipe for the pattern, and the batch's
`Tokens`. Each tensor names its axes in its annotation, and `axes.py` cuts, joins and saves any record by those names.
"""

from headwalk.record.attention import Attention, EdgeSet, EditTile, Rewrite
from headwalk.record.call import AttentionCall
from headwalk.record.inputs import GivenLayout, Packing
from headwalk.record.numbers import whole_numbers
from headwalk.record.tables import upload
from headwalk.record.tokens import Tokens
from headwalk.record.visibility import Visibility

__all__ = [
    "Attention",
    "AttentionCall",
    "EdgeSet",
    "EditTile",
    "GivenLayout",
    "Packing",
    "Rewrite",
    "Tokens",
    "Visibility",
    "upload",
    "whole_numbers",
]
