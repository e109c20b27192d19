"""The one seam: every host turns a live attention call into an `AttentionCall`."""

from headwalk.record.attention import Attention, EdgeSet, EditTile, Rewrite
from headwalk.record.call import AttentionCall
from headwalk.record.numbers import whole_numbers
from headwalk.record.packing import Packing
from headwalk.record.tokens import GivenLayout, Tokens
from headwalk.record.uploads import upload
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
