"""From the metric's gradient at each layer's z to its gradient at every receiver's input, and on to the paths' effects.

The gradient at one head's input is as wide as the stream, so it is made only for a few tokens at a time, just as the
senders' changes are. What is kept for all tokens is the gradient at q, k and v, which is as narrow as a head.

A pre-norm divides by a scale, and that scale moves with its input. So its Jacobian has two terms: the norm with the
scale held, and a loss along the stream's own direction. The first is linear in the gradient over the scale, so several
runs' are summed while they are narrow. The second takes one number for each receiver and one direction for each run.
"""

from collections.abc import Iterator
from dataclasses import replace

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


def _before_finishing(projection: Projection, affine: ByHead, gradient: ByHead) -> ByHead:
    """Back through any norm of q or k."""
    with torch.enable_grad():
        affine = affine.detach().requires_grad_()
        return torch.autograd.grad(projection.finished(affine), affine, gradient)[0]


def _summed(total: Tensor | None, new: Tensor) -> Tensor:
    return new if total is None else total + new


class LayerSlopes:
    """One layer's receivers' gradients, summed over some runs."""

    def __init__(self, layer: StreamLayer) -> None:
        self._layer = layer
        # By site, the gradient at the projection's result, over the pre-norm's scale.
        self._narrow: dict[str, ByHead] = {}
        # For each run, the normed stream without the gain, and how much of it each head's gradient loses.
        self._directions: list[ByToken] = []
        self._losses: list[Float[Tensor, "token receiver"]] = []
        self._at_mlp: ByToken | None = None

    def add_heads(self, stream: ByToken, call: AttentionCall, turn: Turn | None, at_z: HeadOutputs) -> None:
        readers, heads = self._layer.readers, at_z.shape[2]
        norm, x = readers.pre_norm, readers.normed(stream)
        losses = []
        for site, gradient in zip(SITES, _at_q_k_and_v(call, at_z), strict=True):
            projection: Projection = getattr(readers, site)
            if turn is not None and site != "v":
                gradient = turn.transposed().applied(gradient)
            affine = per_head(projection.affine(x[:, None]), heads, 1)
            gradient = _before_finishing(projection, affine, gradient)
            if norm is not None:
                gradient = gradient / norm.scale(stream)[..., None]
                of_biases = projection.affine(readers.normed(torch.zeros_like(stream[:1]))[:, None])
                losses.append(vecdot(gradient, affine - per_head(of_biases, heads, 1)) / stream.shape[1])
            self._narrow[site] = _summed(self._narrow.get(site), gradient)
        if norm is not None:
            self._directions.append(replace(norm, gain=stream.new_ones(1)).held(stream, stream))
            self._losses.append(torch.cat(losses, 1))

    def add_mlp(self, stream: ByToken, at_entries: ByToken) -> None:
        assert self._layer.mlp is not None
        if self._layer.mlp.shares_norm:
            with torch.enable_grad():
                stream = stream.detach().requires_grad_()
                at_entries = torch.autograd.grad(self._layer.readers.normed(stream), stream, at_entries)[0]
        self._at_mlp = _summed(self._at_mlp, at_entries)

    def at_inputs(self, at: Int[Tensor, "chunk"]) -> Float[Tensor, "receiver chunk d"]:
        """In the receivers' order: all q, all k, all v, and any MLP."""
        readers, like = self._layer.readers, self._narrow["q"]
        at, heads, width = upload(at, like.device), like.shape[1], self._layer.W_O.shape[2]
        found = like.new_empty(len(SITES) * heads + (self._at_mlp is not None), len(at), width)
        of_heads = found[: len(SITES) * heads]
        for site, part in zip(SITES, of_heads.split(heads), strict=True):
            weight = getattr(readers, site).weight.to(like)
            narrow = self._narrow[site].transpose(0, 1)[:, at].reshape(len(weight), -1, weight.shape[2])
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
    """All receivers' gradients in one batch, summed over some runs."""

    def __init__(self, stream: Stream) -> None:
        self._stream = stream
        self.layers = [LayerSlopes(layer) for layer in stream.layers]
        self.at_logits: ByToken | None = None

    def add_logits(self, gradient: ByToken) -> None:
        self.at_logits = _summed(self.at_logits, gradient)

    def effects(self, own: Flow, source: Flow) -> Float[Tensor, "input sender receiver"]:
        """Each sender's change times each receiver's gradient. It means nothing where there is no path."""
        assert self.at_logits is not None
        names, like = self._stream.names, self.at_logits
        senders, width = len(names.senders), like.shape[1]
        effects = like.new_zeros(own.tokens.apart.size, *names.is_path.shape)
        real, inputs = own.tokens.real.flatten().nonzero()[:, 0], inputs_in(own)
        entries = _CPU_ENTRIES if like.is_cpu else _ACCELERATOR_ENTRIES
        chunks = real.tensor_split(min(len(real), -(-len(real) * senders * width // entries)))
        room = like.new_empty(senders * len(chunks[0]) * width)
        for at in chunks:
            changes = room[: senders * len(at) * width].view(senders, len(at), width)
            _fill_changes(changes, self._stream, own, source, at)
            rows = upload(inputs[at], like.device)
            for first, gradients in self._at_inputs(at):
                receivers = slice(first, first + len(gradients))
                # The last of these receivers reads the most senders.
                earlier = int(names.is_path[:, receivers.stop - 1].sum())
                products = changes[:earlier].transpose(0, 1) @ gradients.to(like).permute(1, 2, 0)
                effects[:, :earlier, receivers].index_add_(0, rows, products)
        return effects

    def _at_inputs(self, at: Int[Tensor, "chunk"]) -> Iterator[tuple[int, Float[Tensor, "some chunk d"]]]:
        """A layer's receivers at a time, with the index of the first."""
        assert self.at_logits is not None
        names = self._stream.names
        for place, layer in enumerate(self.layers):
            yield names.site_receivers[place, SITES[0]].start, layer.at_inputs(at)
        yield len(names.receivers) - 1, self.at_logits[upload(at, self.at_logits.device)][None]


def inputs_in(flow: Flow) -> Int[Tensor, "token"]:
    """For each slot, its input's place in the batch. A packed row holds several."""
    by_slot = flow.tokens.by_input(
        lambda own: torch.arange(own.size, device="cpu")[:, None].expand_as(own.real)
    )
    return by_slot.flatten()


def _fill_changes(
    changes: Float[Tensor, "sender chunk d"],
    stream: Stream,
    own: Flow,
    source: Flow,
    at: Int[Tensor, "chunk"],
) -> None:
    """With each sender's output in the source less its own."""

    def in_stream(place: int) -> ByToken:
        chosen = upload(at, own.streams[place].device)
        return (source.stream_at(place, chosen) - own.stream_at(place, chosen)).to(changes)

    changes[0] = before = in_stream(0)
    for place, layer in enumerate(stream.layers):
        chosen = upload(at, own.z[place].device)
        of_heads = changes[stream.names.heads[place]]
        of_heads.copy_(
            layer.head_changes(own.z_at(place, chosen), source.z_at(place, chosen)).transpose(0, 1)
        )
        after = in_stream(place + 1)
        if (mlp := stream.names.mlps[place]) is not None:
            changes[mlp] = after - before - of_heads.sum(0)
        before = after
