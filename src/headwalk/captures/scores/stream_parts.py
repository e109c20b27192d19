"""The stream that enters one layer, as named parts that sum to it.

The parts are what each earlier sender wrote, and last the biases. With an autoencoder, its features and its error take
the place of all that was written before the point at which it reads.
"""

from collections.abc import Mapping
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor

from headwalk.captures.connection import Connection
from headwalk.captures.scores.features import FeatureParts, Features
from headwalk.captures.stream import Flow, Stream
from headwalk.captures.stream.names import EMBED
from headwalk.captures.stream.readers import ROUNDING_STEPS
from headwalk.errors import InputError, NotApplicableError
from headwalk.record import upload
from headwalk.tap.checks import tolerance
from headwalk.transport.precision import no_autocast

BIAS = "bias"


def is_near(found: Float[Tensor, "*lead d"], recorded: Tensor, *others: Tensor) -> Tensor:
    """For each vector, within the rounding of the coarsest of these tensors."""
    limit = ROUNDING_STEPS * tolerance(recorded, *others)
    recorded = recorded.to(found)
    return (found - recorded).norm(dim=-1) <= limit * recorded.norm(dim=-1)


class StreamParts:
    """For one input of a captured call."""

    def __init__(
        self, stream: Stream, layers: Mapping[int, Connection], layer: int, row: int, features: Any
    ) -> None:
        self._stream, self._row = stream, row
        self.place = stream.place_of(layer)
        self.features = None if features is None else Features(features, stream, self.place)
        self._first = 0 if self.features is None else self.features.place
        needed = [own.layer for own in stream.layers[self._first : self.place + 1]]
        if missing := [number for number in needed if number not in layers]:
            raise InputError(
                f"A score of layer {layer} is split among what the earlier layers wrote, and this capture lacks layers "
                f"{missing}. Capture layers={needed}, or all of them."
            )
        self._calls = {number: layers[number]._call for number in needed}
        if any(call.dropout for call in self._calls.values()):
            raise NotApplicableError("the call ran under dropout; capture it in eval mode")
        # An autoencoder reads the stream as it is, whatever made it so.
        for number in needed[self.features is not None :]:
            if self._calls[number].residual_is_edited:
                raise NotApplicableError(
                    f"an edit has changed the stream at layer {number}, so it is not the sum of what the senders wrote"
                )
        self._flow = Flow.captured(stream, {number: layers[number] for number in needed}, None)
        self._device = self._calls[layer].attention.device

    def _at(self, slots: Int[Tensor, "token"]) -> Flow:
        def cut(table: Tensor) -> Tensor:
            return table[self._row, upload(slots, table.device)][None].to(self._device)

        return self._flow.mapped(self._flow.tokens, cut)

    def _written(self, flow: Flow, place: int, slots: Int[Tensor, "token"]) -> Float[Tensor, "token d"]:
        """What a layer's attention added. Anything else in its output would pass for the MLP's."""
        own = self._stream.layers[place]
        z, output = flow.z_at(place), self._calls[own.layer].output
        if output is not None:
            recorded = output[self._row, upload(slots, output.device)]
            if not is_near(own._projected(z), recorded, z, own.W_O).all():
                raise NotApplicableError(
                    f"an edit or a hook has made layer {own.layer}'s output more than the sum of its heads"
                )
        return own.written(z).to(self._device)

    def of_tokens(
        self, slots: Int[Tensor, "token"]
    ) -> tuple[list[str], Float[Tensor, "token part d"], Float[Tensor, "token d"]]:
        """The names, the parts and the whole stream."""
        flow, senders = self._at(slots), self._stream.names
        if self.features is None:
            embedding = flow.stream_at(0)
            names, first_parts, bias = [EMBED], embedding[:, None], torch.zeros_like(embedding)
        else:
            names, first_parts, bias, _ = self._by_features(slots)
        parts = [first_parts]
        has_heads_already = self.features is not None and self.features.follows_attention
        for place in range(self._first, self.place):
            written = self._written(flow, place, slots)
            if not (has_heads_already and place == self._first):
                heads = self._stream.layers[place].head_outputs(flow.z_at(place))
                bias = bias + written - heads.sum(1)
                names += senders.senders[senders.heads[place]]
                parts.append(heads)
            if (mlp := senders.mlps[place]) is not None:
                names.append(senders.senders[mlp])
                parts.append(flow.mlp_output(self._stream, place)[:, None].to(self._device))
        return [*names, BIAS], torch.cat([*parts, bias[:, None]], 1), flow.stream_at(self.place)

    def unexplained(self, slots: list[int]) -> float:
        """The share of the stream that the features miss, in the worst of these tokens."""
        with no_autocast(self._device):
            return float(self._by_features(torch.tensor(slots, device="cpu")).unexplained.max())

    def _by_features(self, slots: Int[Tensor, "token"]) -> FeatureParts:
        features = self.features
        assert features is not None
        chosen: Tensor | slice = slice(None)
        if features.reads_context:
            real = self._flow.tokens.real[self._row, : int(slots.max()) + 1].nonzero()[:, 0]
            slots, chosen = real, upload(torch.searchsorted(real, slots), self._device)
        flow = self._at(slots)
        states = flow.stream_at(self._first)
        if features.follows_attention:
            states = states + self._written(flow, self._first, slots)
        return features.split(states, chosen)
