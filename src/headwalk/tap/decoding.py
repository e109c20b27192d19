"""Decoding in blocks. A step only keeps its rows; many steps are then checked and measured at once, as a prompt is."""

from collections.abc import Callable, Hashable, Iterator
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor, nn
from torch.nn.functional import pad

from headwalk.errors import NotApplicableError
from headwalk.record import Attention, AttentionCall, Tokens, Visibility
from headwalk.record.joining import joined_tokens, joined_visibility
from headwalk.tap.builder import CallBuilder, Held, Values
from headwalk.tap.clients import Observer
from headwalk.tap.delivery import Delivery
from headwalk.tap.forward import Forward
from headwalk.tap.random_projections import sketched
from headwalk.tap.sublayer import Sublayer
from headwalk.transport.ov import OVWeights

MAX_STEPS, MAX_BYTES = 64, 2**28
_PAIRWISE = ("bias", "given_scores", "given_pattern")


def _needs_q_and_k(attention: Attention) -> bool:
    """The host's own scores serve instead, unless they have been capped."""
    return attention.given_scores is None or attention.softcap is not None


class _Keys:
    """One layer's k and v, for all the slots that a block's steps saw.

    A cache that only grows holds them all, so its latest tensors serve. If it drops keys or is written over, they are
    the tensors of the last step before that, and each later step's newest key.
    """

    def __init__(self, is_overwritten: bool) -> None:
        self._is_overwritten, self.first_slot = is_overwritten, 0
        self._pieces: list[list[Tensor]] = []

    def add(self, call: AttentionCall) -> None:
        k, is_cross = call.attention.k, call.source_tokens is not None
        parts = [call.v] if k is None or not _needs_q_and_k(call.attention) else [call.v, k]
        if not self._pieces:
            self.first_slot = call.first_key_slot
            self._pieces = [[part.clone() if self._is_overwritten else part] for part in parts]
        elif is_cross:
            return
        elif self._is_overwritten or call.first_key_slot > self.first_slot:
            for pieces, part in zip(self._pieces, parts, strict=False):
                pieces.append(part[:, :, -1:].clone())
        else:
            self._pieces = [[part] for part in parts]

    def between(self, start: int, stop: int) -> list[Float[Tensor, "batch group key _"]]:
        """v, and k where the scores come from it."""
        wholes = (pieces[0] if len(pieces) == 1 else torch.cat(pieces, 2) for pieces in self._pieces)
        return [whole[:, :, start - self.first_slot : stop - self.first_slot] for whole in wholes]


@dataclass(eq=False)
class _Row:
    """What one step leaves of one layer."""

    visibility: Visibility
    slots: range
    # Steps can be joined if these are equal.
    kind: Hashable
    tables: dict[str, Tensor]


@dataclass(eq=False)
class _Track:
    """One layer through a block. Only its latest record is kept whole."""

    keys: _Keys
    # As the model ran, since it sets how much rounding a check allows.
    autocast: Callable[[], Any]
    read_weights: Callable[[], OVWeights] | None = None
    latest: dict[Hashable, tuple[AttentionCall, Held]] = field(default_factory=dict)


class DecodingBlock:
    """The steps of one `generate` that have run but are not yet measured.

    The `Tap` gives `hold` each layer's record, and calls `add` when the step has ended. `finish` runs when the block
    is full, when `generate` ends, and before anything reads the observers' results.
    """

    def __init__(self, observers: list[Observer], stack: nn.Module, first: Forward) -> None:
        assert first.generation is not None
        self.observers, self.generation, self._stack = observers, first.generation, stack
        self._listed_in = [*(observer.unfinished for observer in observers), first.generation.unfinished]
        self._tracks: dict[Hashable, _Track] = {}
        self._steps: list[tuple[Tokens, dict[Hashable, _Row]]] = []
        self._rows: dict[Hashable, _Row] = {}
        self._last: Forward | None = None
        self._step_bytes = 0
        self._lock = first.history.lock

    def __len__(self) -> int:
        return len(self._steps)

    def hold(self, builder: CallBuilder, call: AttentionCall) -> None:
        held, attention = builder.held, call.attention
        assert held is not None
        if (track := self._tracks.get(builder.key)) is None:
            track = self._tracks[builder.key] = _new_track(builder, call)
        track.keys.add(call)
        tables = {
            "q": attention.q if _needs_q_and_k(attention) else None,
            "bias": attention.bias,
            "given_scores": attention.given_scores,
            "given_pattern": attention.given_pattern,
            "pattern": held.pattern,
            "x": call.x if builder.needs_weights and call.source_tokens is None else None,
            "value_scale": call.value_scale,
            "state": call.state,
            "gate": held.gate,
            "residual": call.residual,
            "output": held.output,
            **held.tables,
        }
        kept = held.copies
        for name, table in tables.items():
            if table is not None:
                kept[name] = table.clone()
        kind = tuple(kept), attention.scale, attention.softcap, call.dropout, call.no_transport
        track.latest[kind] = call, held
        slots = range(call.first_key_slot, call.key_tokens.slots)
        self._rows[builder.key] = _Row(attention.visibility, slots, kind, kept)

    def lacks(self, delivery: Delivery) -> bool:
        """Whether some layer of this step has not run. If so, the delivery is left waiting for those."""
        if self._rows and all(keys <= self._rows.keys() for keys in delivery.waiting.values()):
            return False
        # None of the observers has been shown the step, so none may count it.
        missing = set().union(*delivery.waiting.values()) - self._rows.keys()
        delivery.waiting = {o: keys & missing or keys for o, keys in delivery.waiting.items()}
        self._rows = {}
        return True

    def add(self, forward: Forward) -> None:
        with self._lock:
            rows, self._rows, self._last = self._rows, {}, forward
            assert forward.history.tokens is not None
            self._steps.append((forward.history.tokens, rows))
            if len(self._steps) == 1:
                self._step_bytes = sum(table.nbytes for row in rows.values() for table in row.tables.values())
                forward.history.decoding_block = self
                for unfinished in self._listed_in:
                    unfinished[self] = self.finish
            if len(self) >= MAX_STEPS or len(self) * self._step_bytes >= MAX_BYTES:
                self.finish()

    def finish(self) -> None:
        with self._lock:
            steps, self._steps, last, self._last = self._steps, [], self._last, None
            if last is None:
                return
            last.history.decoding_block = None
            for unfinished in self._listed_in:
                unfinished.pop(self, None)
            with torch.no_grad():
                cuts = [
                    stop for stop in range(1, len(steps)) if not self._can_join(*steps[stop - 1 : stop + 1])
                ]
                for start, stop in pairwise([0, *cuts, len(steps)]):
                    self._measure(last, *zip(*steps[start:stop], strict=True))

    def _can_join(self, *pair: tuple[Tokens, dict[Hashable, _Row]]) -> bool:
        kinds = [[(key, row.kind) for key, row in rows.items()] for _, rows in pair]
        return kinds[0] == kinds[1] and all(o.can_join(pair[0][0], pair[1][0]) for o in self.observers)

    def _measure(self, last: Forward, tokens: tuple[Tokens, ...], steps: tuple[dict, ...]) -> None:
        forward, visibilities = last.over(joined_tokens(tokens)), {}
        forward.sketches = {**forward.sketches, **sketched(self._unsketched(forward))}
        with Delivery(forward, self.observers, self._stack).finishing() as delivery:
            for key in steps[0]:
                track, rows = self._tracks[key], [step[key] for step in steps]
                alike = tuple(row.visibility for row in rows)
                if alike not in visibilities:
                    visibilities[alike] = joined_visibility(alike, [row.slots for row in rows])
                builder = delivery.builder(CallBuilder, self._sublayer(key), [])
                builder.postpones = False
                with track.autocast():
                    _replay(builder, track, rows, visibilities[alike])

    def _sublayer(self, key: Hashable) -> Sublayer:
        return next(observer.sublayers[key] for observer in self.observers if key in observer.sublayers)

    def _unsketched(self, forward: Forward) -> Iterator[tuple[nn.Module, Tensor, Tensor, Hashable]]:
        """The prompt's sketch of plain parameters still stands."""
        for key, track in self._tracks.items():
            module = self._sublayer(key).module
            if track.read_weights is not None and not getattr(forward.sketches.get(module), "marks", None):
                with suppress(NotApplicableError):
                    weights = track.read_weights()
                    yield module, weights.W_V, weights.W_O, None


def _new_track(builder: CallBuilder, call: AttentionCall) -> _Track:
    assert builder.held is not None
    forward, read_weights, kind = builder.forward, builder.held.read_weights, call.v.device.type
    is_cast = torch.is_autocast_enabled(kind)
    autocast = partial(torch.autocast, kind, torch.get_autocast_dtype(kind)) if is_cast else nullcontext
    keys = _Keys(forward.inputs.cache_is_overwritten)
    return _Track(keys, autocast, read_weights)


def _joined(name: str, rows: list[_Row], slots: range) -> Tensor:
    parts = [row.tables[name] for row in rows]
    if name in (*_PAIRWISE, "pattern"):
        margins = ((row.slots.start - slots.start, slots.stop - row.slots.stop) for row in rows)
        return torch.cat([pad(part, margin) for part, margin in zip(parts, margins, strict=True)], 2)
    return torch.cat(parts, 2 if name == "q" else 1)


def _replay(builder: CallBuilder, track: _Track, rows: list[_Row], visibility: Visibility) -> None:
    """Take a builder through the calls that a host would make, had these steps been one call."""
    call, held = track.latest[rows[0].kind]
    slots = range(rows[0].slots.start, rows[-1].slots.stop)
    tables = {name: _joined(name, rows, slots) for name in rows[0].tables}
    v, *k = track.keys.between(slots.start, slots.stop)
    recipe: dict[str, Any] = {name: tables.get(name) for name in ("q", *_PAIRWISE)}
    attention = replace(call.attention, visibility=visibility, k=k[0] if k else None, **recipe)

    def read_values() -> Values:
        if track.read_weights is None or held.read_weights is None or call.x is None:
            raise NotApplicableError(call.no_transport)
        return Values(
            tables.get("x", call.x), track.read_weights, tables.get("value_scale"), tables.get("state")
        )

    builder.residual = tables.get("residual")
    builder.take_held(held, tables)
    builder.start(attention, v, read_values, call.dropout, source_tokens=call.source_tokens)
    if held.check is not None:
        builder.verify(held.check, tables.get("checked z", tables["z"]), tables.get("pattern"))
    builder.attended(tables["z"])
    builder.finish(tables.get("output"), tables.get("gate"), held.gain)
