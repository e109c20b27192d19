"""`FlowTrace` changes nothing, and keeps the `Flow` of each call that it is on."""

import copy
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

from headwalk.captures.stream import Flow, Stream, stream_of
from headwalk.edits.base import Edit
from headwalk.edits.plan import Place, Plan
from headwalk.errors import UnsupportedModelError
from headwalk.hosts import Host
from headwalk.hosts.arguments import hidden_state
from headwalk.record import AttentionCall, Tokens
from headwalk.tap import Forward
from headwalk.tap.draft import Amend, HeadOutputs, State
from headwalk.tap.stand_ins import standing_in


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class FlowTrace(Edit):
    """`keep` is given each call's flow as it begins. That is whole once the call has ended."""

    keep: Callable[[Flow], None] = lambda flow: None
    _stream: Stream = field(init=False, compare=False)
    _flows: WeakKeyDictionary[Forward, Flow] = field(
        init=False, compare=False, default_factory=WeakKeyDictionary
    )

    def _description(self) -> str:
        return "Trace()"

    def _own_points(self) -> tuple[str, ...]:
        return "residual", "z"

    def _fitted(self, host: Host, plan: Plan) -> Edit:
        stream = stream_of(host)
        known = {own.layer for own in stream.layers}
        plan.sublayers = [sublayer for sublayer in plan.sublayers if sublayer.layer in known]
        plan.is_prepared = True
        return copy.copy(self)._set(_stream=stream, _flows=WeakKeyDictionary())

    def _edit_state(self, place: Place, point: str, state: State, tokens: Tokens) -> State:
        forward = place.forward
        if forward not in self._flows:
            if tokens.past:
                raise UnsupportedModelError(
                    f"{type(self).__name__} cannot go on from a cache, whose keys and values came by the paths as "
                    "they were. Run the whole text in one call; hw.log_prob scores an answer in that way."
                )
            self._begin(place, Flow(tokens))
        place.note(True)
        # The model may go on to change it in place.
        self._flows[forward].streams[self._stream.place_of(place.layer)] = state.clone()
        return state

    def _begin(self, place: Place, flow: Flow) -> None:
        self._flows[place.forward] = flow
        self.keep(flow)
        reading = partial(self._enter_final_norm, place.forward)
        place.forward.until_end.enter_context(standing_in({self._stream.final_norm: reading}))

    def _enter_final_norm(
        self, forward: Forward, call: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        flow, state = self._flows[forward], hidden_state(args, kwargs)
        assert state is not None
        flow.streams[len(self._stream.layers)] = state.reshape(*flow.tokens.real.shape, -1).clone()
        return self._run_final_norm(forward, call, *args, **kwargs)

    def _run_final_norm(
        self, forward: Forward, call: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        return call(*args, **kwargs)

    def _edit_z(self, place: Place, z: HeadOutputs, call: AttentionCall) -> tuple[HeadOutputs, Amend]:
        self._flows[place.forward].z[self._stream.place_of(place.layer)] = z.clone()
        return z, lambda call: call
