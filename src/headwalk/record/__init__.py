"""The one seam: every host turns a live attention call into an `AttentionCall`."""

from headwalk.record.attention import Attention, EdgeSet
from headwalk.record.call import AttentionCall
from headwalk.record.selection import Selection
from headwalk.record.tokens import Tokens
from headwalk.record.visibility import Visibility

__all__ = ["Attention", "AttentionCall", "EdgeSet", "Selection", "Tokens", "Visibility"]
