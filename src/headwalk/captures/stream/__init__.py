"""The residual stream as a sum of senders, and the receivers that read it.

A **sender** is the embedding, a head or an MLP. A **receiver** is a head's q, k or v, an MLP, or the logits. `Stream`
(`structure.py`) says how one model's are made, and `Flow` (`flow.py`) holds what its senders wrote in one run.
"""

from headwalk.captures.stream.flow import Flow
from headwalk.captures.stream.names import PathNames
from headwalk.captures.stream.readers import SITES, Readers, Turn
from headwalk.captures.stream.structure import Stream, StreamLayer, stream_of

__all__ = ["SITES", "Flow", "PathNames", "Readers", "Stream", "StreamLayer", "Turn", "stream_of"]
