"""`Flow`: what a model's senders wrote in one run, in the least that determines it.

That is the stream at each block, and each layer's z. A head's output is as wide as the stream, so it is made from its
z only for as many tokens as are needed at a time.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace

from jaxtyping import Float
from torch import Tensor

from headwalk.captures.connection import Connection
from headwalk.captures.stream.structure import Stream
from headwalk.engine.routing import head_results
from headwalk.errors import InputError
from headwalk.record import Tokens
from headwalk.transport.precision import at_least_fp32


@dataclass(eq=False)
class Flow:
    """Both are by place. The stream after the last place is the one that the final norm was given."""

    tokens: Tokens
    streams: dict[int, Float[Tensor, "batch slot d"]] = field(default_factory=dict)
    z: dict[int, Float[Tensor, "batch slot head d_head"]] = field(default_factory=dict)

    @classmethod
    def captured(cls, stream: Stream, layers: Mapping[int, Connection], final: Tensor | None) -> "Flow":
        """Of the layers that a capture holds."""
        flow = cls(next(iter(layers.values()))._call.tokens)
        for place, own in enumerate(stream.layers):
            if own.layer in layers:
                call = layers[own.layer]._call
                if call.residual is None:
                    raise InputError(f"The capture lacks the stream at layer {own.layer}. Capture it again.")
                flow.streams[place] = call.residual
                flow.z[place] = head_results(call) if call.z is None else call.z
        if final is not None:
            flow.streams[len(stream.layers)] = final
        return flow

    def mapped(self, tokens: Tokens, change: Callable[[Tensor], Tensor]) -> "Flow":
        streams, z = (
            {place: change(table) for place, table in own.items()} for own in (self.streams, self.z)
        )
        return replace(self, tokens=tokens, streams=streams, z=z)

    def stream_at(self, place: int, at: slice | Tensor = slice(None)) -> Float[Tensor, "token d"]:
        """`at` picks among the batch's slots, end to end."""
        return at_least_fp32(self.streams[place].flatten(0, 1)[at])

    def z_at(self, place: int, at: slice | Tensor = slice(None)) -> Float[Tensor, "token head d_head"]:
        return self.z[place].flatten(0, 1)[at]

    def mlp_output(
        self, stream: Stream, place: int, at: slice | Tensor = slice(None)
    ) -> Float[Tensor, "token d"]:
        written = stream.layers[place].written(self.z_at(place, at))
        return self.stream_at(place + 1, at).to(written) - self.stream_at(place, at).to(written) - written
