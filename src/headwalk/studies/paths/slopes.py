"""From the metric's gradient at each layer's z to its gradient at every receiver's input, and on to the paths' effects.

The gradient at one head's input is as wide as the stream, so it is made only for a few tokens at a time, just as the
senders' changes are. What is kept for all tokens is the gradient at q, k and v, which is as narrow as a head.

A pre-norm divides by a scale, and that scale moves with its input. So its Jacobian has two terms: the norm with the
scale held, and a loss along the stream's own direction. The first is linear in the gradient over the scale, so several
runs' are summed while they are narrow. The second takes one number for each receiver and one direction for each run.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache, partial

import torch
from jaxtyping import Float, Int
from torch import Tensor
from torch.linalg import vecdot

from headwalk.captures.stream import SITES, Flow, Stream, StreamLayer, Turn
from headwalk.captures.stream.readers import Projection, by_token
from headwalk.engine.attending import attended
from headwalk.engine.rewrites import from_scores, require_product, rescored
from headwalk.record import AttentionCall, upload
from headwalk.tap.checks import rounding
from headwalk.tap.draft import HeadOutputs
from headwalk.tap.verdicts import read_together
from headwalk.transport.ov import per_head
from headwalk.transport.precision import at_least_fp32

# Entries of the senders' changes that are made at once. Each chunk reads all the attention's weights again.
_CPU_ENTRIES = 2**23
_ACCELERATOR_ENTRIES = 2**28
ByHead = Float[Tensor, "token head d_head"]
ByToken = Float[Tensor, "token d"]


def _at_q_k_and_v(call: AttentionCall, at_z: HeadOutputs) -> list[ByHead]:
    """Each query head has a k and a v of its own."""
    attention = from_scores(call.attention, rounding(call.v))
    require_product(attention, rounding(call.v))
    assert attention.q is not None and attention.k is not None
    with torch.enable_grad():
        q, k, v = (
            per_head(at_least_fp32(table.detach()), attention.shape[1], dim=1).requires_grad_()
            for table in (attention.q, attention.k, call.v)
        )
        z = attended(rescored(attention, q, k), v)
        return list(map(by_token, torch.autograd.grad(z, (q, k, v), at_z.to(z))))


def _before(function: Callable[[Tensor], Tensor], given: Tensor, gradient: Tensor) -> Tensor:
    """The gradient at a function's argument, from that at its result."""
    with torch.enable_grad():
        given = given.detach().requires_grad_()
        return torch.autograd.grad(function(given), given, gradient)[0]


def _summed(total: Tensor | None, new: Tensor) -> Tensor:
    return new if total is None else total + new


class _LayerSlopes:
    """One layer's receivers' gradients at some tokens, summed over some runs."""

    def __init__(self, layer: StreamLayer) -> None:
        self._layer = layer
        # By site, the gradient at the projection's result, over the pre-norm's scale.
        self._narrow: dict[str, ByHead] = {}
        # For each run, the normed stream without the gain, and how much of it each head's gradient loses.
        self._directions: list[ByToken] = []
        self._losses: list[Float[Tensor, "token receiver"]] = []
        self._at_mlp: ByToken | None = None

    def add_heads(self, stream: ByToken, gradients: list[ByHead], turn: Turn | None) -> None:
        """The gradients are at q, k and v as the softmax saw them."""
        readers, heads = self._layer.readers, len(self._layer.W_O)
        norm, x = readers.pre_norm, readers.normed(stream)
        bias = readers.normed(stream.new_zeros(1, 1, stream.shape[1]))
        scale = None if norm is None else norm.scale(stream)[..., None]
        losses = []
        for site, gradient in zip(SITES, gradients, strict=True):
            projection: Projection = getattr(readers, site)
            if turn is not None and site != "v":
                gradient = turn.transposed().applied(gradient)
            affine = per_head(projection.affine(x[:, None]), heads, 1)
            gradient = _before(projection.finished, affine, gradient)
            if scale is not None:
                gradient = gradient / scale
                losses.append(vecdot(gradient, affine - per_head(projection.affine(bias), heads, 1)))
            self._narrow[site] = _summed(self._narrow.get(site), gradient)
        if norm is not None:
            self._directions.append(replace(norm, gain=stream.new_ones(1)).held(stream, stream))
            self._losses.append(torch.cat(losses, 1) / stream.shape[1])

    def add_mlp(self, stream: ByToken, gradient: ByToken) -> None:
        assert self._layer.mlp is not None
        if self._layer.mlp.shares_norm:
            gradient = _before(self._layer.readers.normed, stream, gradient)
        self._at_mlp = _summed(self._at_mlp, gradient)

    def at_inputs(self, at: slice) -> Float[Tensor, "receiver chunk d"]:
        """In the receivers' order: all q, all k, all v, and any MLP."""
        readers, like = self._layer.readers, self._narrow["q"][at]
        heads, _, width = self._layer.W_O.shape
        found = like.new_empty(len(SITES) * heads + (self._at_mlp is not None), len(like), width)
        of_heads = found[: len(SITES) * heads]
        for site, part in zip(SITES, of_heads.split(heads), strict=True):
            weight = getattr(readers, site).weight.to(like)
            narrow = self._narrow[site][at].transpose(0, 1).reshape(len(weight), -1, weight.shape[2])
            torch.bmm(narrow, weight.mT, out=part.view(len(weight), -1, width))
        if (norm := readers.pre_norm) is not None:
            of_heads *= norm.gain.to(like)
            if norm.centres:
                of_heads -= of_heads.mean(-1, keepdim=True)
            for direction, losses in zip(self._directions, self._losses, strict=True):
                of_heads.addcmul_(losses[at].T[..., None], direction[at], value=-1)
        if self._at_mlp is not None:
            found[-1] = self._at_mlp[at]
        return found


class Slopes:
    """All receivers' gradients in one batch, summed over some runs. `source` is in the layout of `own`.

    They are kept only at the tokens where some sender has changed. That leaves out a prefix that the two runs share.
    """

    def __init__(self, stream: Stream, own: Flow, source: Flow) -> None:
        self._stream = stream
        self._own = own
        self._source = source
        self._slots = _changed_slots(own, source)
        self._layers = [_LayerSlopes(layer) for layer in stream.layers]
        self._at_logits: ByToken | None = None

    def _kept(self, table: Tensor) -> Tensor:
        """Of a table that has the batch's slots end to end."""
        return at_least_fp32(table.detach()[upload(self._slots, table.device)])

    def add_layer(
        self,
        place: int,
        stream: Float[Tensor, "slot d"],
        call: AttentionCall,
        turn: Turn | None,
        at_z: HeadOutputs,
        at_mlp: Float[Tensor, "slot d"] | None,
    ) -> None:
        """From one run, in which `stream` entered the block."""
        layer, stream = self._layers[place], self._kept(stream).to(at_z.device)
        gradients = list(map(self._kept, _at_q_k_and_v(call, at_z)))
        layer.add_heads(stream, gradients, turn and turn.at(upload(self._slots, at_z.device)))
        if at_mlp is not None:
            layer.add_mlp(stream, self._kept(at_mlp))

    def add_logits(self, gradient: Float[Tensor, "slot d"]) -> None:
        self._at_logits = _summed(self._at_logits, self._kept(gradient))

    def effects(self) -> Float[Tensor, "input sender receiver"]:
        """Each sender's change times each receiver's gradient. It means nothing where there is no path."""
        assert self._at_logits is not None
        names, like = self._stream.names, self._at_logits
        senders, (tokens, width) = len(names.senders), like.shape
        effects = like.new_zeros(self._own.tokens.apart.size, len(names.receivers), senders)
        inputs = upload(self._own.tokens.input_places.flatten()[self._slots], like.device)
        step = max(1, (_CPU_ENTRIES if like.is_cpu else _ACCELERATOR_ENTRIES) // (senders * width))
        room = like.new_empty(senders, min(step, tokens), width)
        for start in range(0, tokens, step):
            at = slice(start, start + step)
            changes = room[:, : len(inputs[at])]
            self._fill_changes(changes, self._slots[at])
            for first, gradients in self._at_inputs(at):
                receivers = slice(first, first + len(gradients))
                # The last of these receivers reads the most senders.
                earlier = int(names.is_path[:, receivers.stop - 1].sum())
                products = gradients.to(like).transpose(0, 1) @ changes[:earlier].permute(1, 2, 0)
                effects[:, receivers, :earlier].index_add_(0, inputs[at], products)
        return effects.mT

    def _at_inputs(self, at: slice) -> Iterator[tuple[int, Float[Tensor, "some chunk d"]]]:
        """A layer's receivers at a time, with the index of the first."""
        assert self._at_logits is not None
        names = self._stream.names
        for place, layer in enumerate(self._layers):
            yield names.site_receivers[place, SITES[0]].start, layer.at_inputs(at)
        yield len(names.receivers) - 1, self._at_logits[None, at]

    def _fill_changes(self, changes: Float[Tensor, "sender chunk d"], slots: Int[Tensor, "chunk"]) -> None:
        """With each sender's output in the source less its own."""
        own, source, names = self._own, self._source, self._stream.names
        on = cache(partial(upload, slots))

        def in_stream(place: int) -> ByToken:
            at = on(own.streams[place].device)
            return (source.stream_at(place, at) - own.stream_at(place, at)).to(changes)

        changes[0] = before = in_stream(0)
        for place, layer in enumerate(self._stream.layers):
            at, of_heads = on(own.z[place].device), changes[names.heads[place]]
            of_heads.copy_(layer.head_changes(own.z_at(place, at), source.z_at(place, at)).transpose(0, 1))
            after = in_stream(place + 1)
            if (mlp := names.mlps[place]) is not None:
                changes[mlp] = after - before - of_heads.sum(0)
            before = after


def _changed_slots(own: Flow, source: Flow) -> Int[Tensor, "token"]:
    """The real ones at which the two runs differ anywhere, on the CPU."""
    differ = [
        (mine[place] != theirs[place]).flatten(2).any(2)
        for mine, theirs in ((own.streams, source.streams), (own.z, source.z))
        for place in mine
    ]
    return (torch.stack(read_together(differ)).any(0) & own.tokens.real.flatten()).nonzero()[:, 0]
