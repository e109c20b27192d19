"""Gives each receiver an input of its own, in which some senders' outputs are those of a source's run.

The model's real stream goes on as the sum of what its senders compute now. A receiver gets that stream plus the changes
of its patched senders; or, if most are patched, the source's stream less the changes of the others. A head's q, k or v
is then worked out from that input and put into the record, and an MLP or the final norm is simply called on it.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from headwalk.captures.stream import Flow, Stream, Turn
from headwalk.captures.stream.structure import given_instead
from headwalk.edits.alignment import aligned_flow
from headwalk.edits.base import Edit
from headwalk.edits.flow_trace import FlowTrace
from headwalk.edits.heads import Trace
from headwalk.edits.patching import with_rows
from headwalk.edits.plan import Place, Plan
from headwalk.engine.rewrites import require_product, rescored
from headwalk.errors import InputError
from headwalk.hosts import Host
from headwalk.hosts.arguments import hidden_state
from headwalk.record import AttentionCall, Tokens, upload
from headwalk.tap import Forward
from headwalk.tap.checks import rounding, tolerance
from headwalk.tap.draft import State
from headwalk.tap.stand_ins import standing_in
from headwalk.tap.verdicts import Verdict, raising
from headwalk.transport.ov import per_head
from headwalk.transport.precision import no_autocast

# Entries of the senders' changes that are made at once.
_CPU_ENTRIES = 2**22
_ACCELERATOR_ENTRIES = 2**27
_SITE_AT = {"q": "q", "k": "k", "values": "v"}
Paths = Bool[Tensor, "sender receiver"]


class _Mixer:
    """Makes the receivers' inputs in one call."""

    def __init__(self, stream: Stream, patched: Paths, own: Flow, source: Flow) -> None:
        self.own = own
        self.source = source
        self.turn: Turn | None = None
        self._stream = stream
        self._patched = patched
        self._mlp_changes: dict[int, Tensor] = {}

    def is_patched(self, receivers: slice) -> Bool[Tensor, "receiver"]:
        return self._patched[:, receivers].any(0)

    def inputs(
        self, receivers: slice, own: Float[Tensor, "token d"], source: Float[Tensor, "token d"]
    ) -> Iterator[tuple[slice, Float[Tensor, "chunk receiver d"]]]:
        """For a few tokens at a time. `own` and `source` are the stream where these receivers read it."""
        patched = self._patched[:, receivers]
        kept = self._stream.names.is_path[:, receivers] & ~patched
        from_source = kept.sum(0) < patched.sum(0)
        signs = torch.where(from_source, -kept.float(), patched.float())
        is_needed = signs.any(1)
        weights = torch.cat([torch.stack([~from_source, from_source]).float(), signs[is_needed]])
        weights = upload(weights.T, own.device).to(own.dtype)
        entries = _CPU_ENTRIES if own.is_cpu else _ACCELERATOR_ENTRIES
        step = max(1, entries // (sum(weights.shape) * own.shape[1]))
        for start in range(0, len(own), step):
            at = slice(start, start + step)
            terms = [own[at, None], source[at, None], *self._changes(is_needed, at)]
            yield at, weights @ torch.cat([term.to(own) for term in terms], 1)

    def _changes(self, senders: Bool[Tensor, "sender"], at: slice) -> Iterator[Float[Tensor, "chunk some d"]]:
        """These senders' outputs in the source less their own, in order."""
        names, own, source = self._stream.names, self.own, self.source
        if senders[0]:
            embedding = own.stream_at(0, at)
            yield (source.stream_at(0, at).to(embedding) - embedding)[:, None]
        for place, layer in enumerate(self._stream.layers):
            if len(heads := senders[names.heads[place]].nonzero()[:, 0]):
                z = own.z_at(place, at)
                yield layer.head_changes(z, source.z_at(place, at).to(z), upload(heads, z.device))
            if (mlp := names.mlps[place]) is not None and senders[mlp]:
                if place not in self._mlp_changes:
                    theirs, mine = (flow.mlp_output(self._stream, place) for flow in (source, own))
                    self._mlp_changes[place] = theirs - mine
                yield self._mlp_changes[place][at, None]

    def one_input(self, receiver: int, own: Tensor, source: Tensor) -> Float[Tensor, "token d"]:
        return torch.cat([part[:, 0] for _, part in self.inputs(slice(receiver, receiver + 1), own, source)])


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Rewiring(FlowTrace):
    """The `patched` paths carry their senders' outputs from `flow`. It runs in all layers, or as `of_one` says."""

    patched: Paths | None = None
    flow: Flow | None = None
    _mixers: WeakKeyDictionary[Forward, _Mixer] = field(
        init=False, compare=False, default_factory=WeakKeyDictionary
    )

    @classmethod
    def of_one(cls, stream: Stream, sender: int, receiver: int, flow: Flow) -> "Rewiring":
        """It is on only the layers from the sender's to the receiver's, so the rest can take shortcuts."""
        names = stream.names
        patched = torch.zeros_like(names.is_path)
        patched[sender, receiver] = True
        first = max([0, *(place for place, heads in enumerate(names.heads) if heads.start <= sender)])
        last = max(place for (place, _), own in names.site_receivers.items() if own.start <= receiver)
        return cls(patched=patched, flow=flow, layers=[own.layer for own in stream.layers[first : last + 1]])

    def _description(self) -> str:
        return "Rewiring()"

    def _own_points(self) -> tuple[str, ...]:
        return "residual", "q", "k", "values", "z"

    def _fitted(self, host: Host, plan: Plan) -> Edit:
        fitted = super()._fitted(host, plan)
        return fitted._set(_mixers=WeakKeyDictionary())

    def _begin(self, place: Place, flow: Flow) -> None:
        assert self.patched is not None and self.flow is not None
        self._require_no_rival(place.forward)
        super()._begin(place, flow)
        self._mixers[place.forward] = _Mixer(
            self._stream, self.patched, flow, aligned_flow(self.flow, flow.tokens)
        )

    def _require_no_rival(self, forward: Forward) -> None:
        """Another edit may change what a head makes of its q, k and v, but not what the paths carry."""
        allowed = {"scores", "pattern", "attended", "z"}
        for edit in forward.edits:
            assert isinstance(edit, Edit)
            if edit is self:
                allowed.remove("z")
            elif type(edit) not in (Trace, FlowTrace) and not allowed.issuperset(edit._own_points()):
                raise InputError(
                    f"Paths cannot be patched under {edit}, whose change would belong to no path. Only edits to the "
                    "scores or the pattern go with them, and edits to z that are given first."
                )

    def _edit_at(self, point: str, place: Place, call: AttentionCall) -> AttentionCall:
        mixer, stream = self._mixers[place.forward], self._stream
        at_place, site = stream.place_of(place.layer), _SITE_AT[point]
        readers = stream.layers[at_place].readers
        receivers = {own: stream.names.site_receivers[at_place, own] for own in _SITE_AT.values()}
        with no_autocast(call.v.device):
            if site == "q" and any(mixer.is_patched(own).any() for own in receivers.values()):
                require_product(call.attention, rounding(call.v))
                mixer.turn, differs = readers.fitted(mixer.own.streams[at_place].to(call.v.device), call)
                self._refuse_if(place.forward, differs, f"layer {place.layer}'s q, k or v")
            heads = mixer.is_patched(receivers[site])
            if not heads.any():
                return call
            streams = (flow.stream_at(at_place).to(call.v.device) for flow in (mixer.own, mixer.source))
            inputs = mixer.inputs(receivers[site], *streams)
            new = torch.cat(
                [readers.read(site, part, mixer.turn and mixer.turn.at(at)) for at, part in inputs]
            )
        own = per_head(call.v if site == "v" else getattr(call.attention, site), len(heads), dim=1)
        new = new.unflatten(0, (len(own), -1)).transpose(1, 2).to(own.dtype)
        # Under a norm of all heads together, one head's input moves the others too.
        chosen = heads | getattr(readers, site).spans_heads
        new = with_rows(own, new, chosen[:, None] & call.tokens.real[:, None])
        if site == "v":
            return replace(call, v=new).without_transport(
                "its heads read their values from inputs of their own"
            )
        return replace(call, attention=rescored(call.attention, **{site: new}))

    def _refuse_if(self, forward: Forward, differs: Tensor, what: str) -> None:
        message = (
            f"Paths cannot be patched, since {what} is not what the model's weights make of its senders' outputs. "
            "A hook may have changed it."
        )
        forward.verdicts.append(Verdict(differs, raising(message)))

    def _edit_state(self, place: Place, point: str, state: State, tokens: Tokens) -> State:
        super()._edit_state(place, point, state, tokens)
        at_place = self._stream.place_of(place.layer)
        if (mlp := self._stream.layers[at_place].mlp) is not None:
            entering = partial(self._enter_mlp, place.forward, at_place)
            place.forward.undo.enter_context(standing_in(dict.fromkeys(mlp.entries, entering)))
        return state

    def _enter_mlp(
        self, forward: Forward, place: int, call: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        mixer, layer = self._mixers[forward], self._stream.layers[place]
        receiver, given = self._stream.names.mlp_receivers[place], hidden_state(args, kwargs)
        assert layer.mlp is not None and receiver is not None and given is not None

        def stream_in(flow: Flow) -> Tensor:
            assert layer.mlp is not None
            entered = flow.stream_at(place).to(layer.W_O.device)
            return entered if layer.mlp.is_parallel else entered + layer.written(flow.z_at(place))

        limit = tolerance(given)
        with no_autocast(given.device):
            own = stream_in(mixer.own)
            if not layer.mlp.is_parallel:
                gaps = (given.reshape(own.shape).to(own) - own).norm(dim=1)
                sizes = own.norm(dim=1) + mixer.own.stream_at(place).norm(dim=1).to(own)
                is_real = upload(mixer.own.tokens.real.flatten(), own.device)
                self._refuse_if(
                    forward, (is_real & (gaps > limit * sizes)).any(), f"the input of mlp {layer.layer}"
                )
            if not mixer.is_patched(slice(receiver, receiver + 1)):
                state = None
            else:
                state = mixer.one_input(receiver, own, stream_in(mixer.source))
                state = layer.readers.normed(state) if layer.mlp.shares_norm else state
        return call(*args, **kwargs) if state is None else given_instead(state, call, *args, **kwargs)

    def _run_final_norm(
        self, forward: Forward, call: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        mixer, end = self._mixers[forward], len(self._stream.layers)
        receiver = len(self._stream.names.receivers) - 1
        if not mixer.is_patched(slice(receiver, None)):
            return call(*args, **kwargs)
        own = mixer.own.stream_at(end)
        with no_autocast(own.device):
            state = mixer.one_input(receiver, own, mixer.source.stream_at(end))
        return given_instead(state, call, *args, **kwargs)
