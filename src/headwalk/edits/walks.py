"""Edits to where a layer reads from: its scores and its pattern.

Each has a method that defines it. Where it can, it is put into the record as a mask or a scale instead, which the
fused kernels run. Edits act in the order given, so that is not possible once an earlier one has left a method there.
"""

import math
from collections.abc import Hashable
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import NamedTuple
from weakref import WeakKeyDictionary

import torch

from headwalk._typing import Positions, checked, one_of
from headwalk.edits.base import Edit, Pairwise, folded
from headwalk.edits.plan import Keys, Place, Rows, takes_whole_heads
from headwalk.edits.targets import TARGET_WORDS
from headwalk.engine.keys_left import KeysLeft, sees_any
from headwalk.errors import InputError
from headwalk.hosts import Folding, Host
from headwalk.record import Attention, AttentionCall, EdgeSet, EditTile, Visibility, upload
from headwalk.record.key_sets import are_same_keys, keys_on
from headwalk.select import Selection

# By a recipe's latest mask: the keys that the masks before it had left, and its own rows and keys on the CPU.
_MASKS: WeakKeyDictionary[EdgeSet, tuple[KeysLeft | None, Rows, Keys]] = WeakKeyDictionary()


class _Removed(NamedTuple):
    """What a removal chose, and what came of it. It has no edge set if no row loses an edge."""

    chosen: Rows
    keys: Keys
    rows: Rows
    edges: EdgeSet | None


# For each mask of a forward call, each removal's latest.
_LATEST: WeakKeyDictionary[Visibility, dict[Hashable, _Removed]] = WeakKeyDictionary()


def _unedited(attention: Attention) -> Attention:
    return replace(attention, masked=(), score_rewrites=())


def _edge_set(rows: Rows, keys: Keys, call: AttentionCall) -> EdgeSet:
    device = call.attention.device
    return EdgeSet(upload(rows, device), keys_on(keys, device), takes_whole_heads(rows, call))


def _keys_left(attention: Attention) -> KeysLeft:
    """After all of the recipe's masks. Each mask hands this on to the next, so the earlier ones are not read again."""
    left = KeysLeft.of(attention.visibility.key_real)
    if (latest := _MASKS.pop(attention.masked[-1], None)) is not None:
        earlier, rows, keys = latest
        return (left if earlier is None else earlier).without(rows, keys)
    for edges in attention.masked:
        left = left.without(edges.rows.cpu(), keys_on(edges.keys, torch.device("cpu")))
    return left


class _Removal(Edit):
    """Removes the edges from the chosen rows to `_keys`."""

    mode: str

    def scores(self, scores: Pairwise, tile: EditTile) -> Pairwise:
        return torch.full_like(scores, -torch.inf)

    def pattern(self, pattern: Pairwise, tile: EditTile) -> Pairwise:
        return torch.zeros_like(pattern)

    def _own_points(self) -> tuple[str, ...]:
        return ("pattern",) if self.mode == "drop" else ("scores",)

    def _changed_in(self, host: Host) -> Folding:
        return folded(host, Folding.VALUE_BIASES_FOLDED) if self.mode == "drop" else Folding.NOTHING

    def _removed(self, chosen: Rows, keys: Keys, call: AttentionCall) -> _Removed:
        """Layers that share a band and choose alike share the answer."""
        attention = call.attention
        latest = _LATEST.setdefault(attention.visibility, {})
        name = id(self), self.mode, attention.device
        known = latest.get(name) if attention.visibility.irregular_counts is None else None
        if known is not None and torch.equal(known.chosen, chosen) and are_same_keys(known.keys, keys):
            return known
        unedited = _unedited(attention)
        if self.mode == "drop":
            rows, losing = chosen, chosen & sees_any(unedited, keys)
        else:
            # A row that would have no key left stays as it was.
            rows = losing = chosen & sees_any(unedited, keys) & sees_any(unedited, ~keys)
        latest[name] = _Removed(chosen, keys, rows, _edge_set(rows, keys, call) if losing.any() else None)
        return latest[name]

    def _edit_record(self, place: Place, call: AttentionCall) -> AttentionCall | None:
        attention = call.attention
        _, keys, rows, edges = self._removed(place.rows(call), self._keys(place, call), call)
        if edges is None:
            return call
        place.note(True)
        if self.mode == "drop":
            if attention.pattern_rewrites:
                return None
            return replace(call, attention=replace(attention, dropped=(*attention.dropped, edges)))
        if attention.score_rewrites:
            return None
        left = None
        if attention.masked:
            left = _keys_left(attention)
            rows = rows & left.for_rows(rows).without(rows, keys).are_seen(_unedited(attention))
            edges = _edge_set(rows, keys, call)
        _MASKS[edges] = left, rows, keys
        return replace(call, attention=replace(attention, masked=(*attention.masked, edges)))


@checked
@dataclass(frozen=True, repr=False)
class AblateSink(_Removal):
    """Stop queries from reading one token.

    Args:
        target: `"first"`, a position among the prompt's real tokens, a `[batch, pos]` mask, a selector, `"sink"`,
            `"random"` or a graph's `"virtual"` node. `"sink"` is each layer's most-attended key, averaged over all
            heads; in a causal model it is chosen with later queries in view. `"random"` is a seeded draw: never
            the first token, the same in every layer, and independent of batching.
        mode: `"drop"` zeroes the token's column, so rows sum to less than 1. `"renormalize"` masks the key
            before the softmax; a row with no other key stays as it was.
    """

    target: str | Positions = "first"
    _: KW_ONLY
    mode: str = "drop"
    seed: int = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        one_of(self.mode, "mode", "drop", "renormalize")
        self._set(target=Selection.parse(self.target, "target", TARGET_WORDS))

    def _keys(self, place: Place, call: AttentionCall) -> Keys:
        return call.of_keys(place.target(self.target, call.key_tokens, self.seed, call))


@checked
@dataclass(frozen=True, repr=False)
class Knockout(_Removal):
    """Remove the edges from `queries` to `keys`: positions, slices, masks or selectors, with `None` for all.

    With `hw.recent`, the keys differ from one query to the next: `~hw.recent(64)` leaves a sliding window.
    A row that loses every key is zero under `"drop"`, and stays as it was under `"renormalize"`.
    """

    queries: Positions | None = field()
    keys: Positions | None
    _: KW_ONLY
    mode: str = "renormalize"

    def __post_init__(self) -> None:
        super().__post_init__()
        self._set(keys=None if self.keys is None else Selection.parse_keys(self.keys, "keys"))
        one_of(self.mode, "mode", "drop", "renormalize")

    def _keys(self, place: Place, call: AttentionCall) -> Keys:
        return place.keys(self.keys, call)


@checked
@dataclass(frozen=True, repr=False)
class ScaleAttention(Edit):
    """Multiply the attention on `keys` by `factor`, and renormalise each row. A factor of 0 is a `Knockout`.

    It adds log(factor) to those scores, so a learned sink takes part in the renormalising.
    """

    factor: float
    keys: Positions

    def __post_init__(self) -> None:
        super().__post_init__()
        if not (math.isfinite(self.factor) and self.factor >= 0):
            raise InputError(f"factor is a finite number of at least 0, not {self.factor}.")
        self._set(factor=float(self.factor), keys=Selection.parse_keys(self.keys, "keys"))

    def scores(self, scores: Pairwise, tile: EditTile) -> Pairwise:
        return scores + (math.log(self.factor) if self.factor else -math.inf)

    def _keys(self, place: Place, call: AttentionCall) -> Keys:
        return place.keys(self.keys, call)

    def _edit_record(self, place: Place, call: AttentionCall) -> AttentionCall | None:
        unedited = _unedited(call.attention)
        keys = self._keys(place, call)
        rows = place.rows(call) & sees_any(unedited, keys)
        # As under `Knockout`, a row that would have no key left stays as it was.
        has_edges = place.note(rows if self.factor else rows & sees_any(unedited, ~keys))
        return None if has_edges and self.factor != 1 else call


@checked
@dataclass(frozen=True, repr=False)
class Temperature(Edit):
    """Divide the final scores by `t`, after any soft cap or bias. A learned sink's logit stays as it is."""

    t: float

    def __post_init__(self) -> None:
        super().__post_init__()
        if not (math.isfinite(self.t) and self.t >= 1e-12):
            raise InputError(f"A temperature is a finite number of at least 1e-12, not {self.t}.")
        self._set(t=float(self.t))

    def scores(self, scores: Pairwise, tile: EditTile) -> Pairwise:
        return scores / self.t

    def _edit_record(self, place: Place, call: AttentionCall) -> AttentionCall | None:
        attention, rows = call.attention, place.rows(call)
        if not place.note(rows) or self.t == 1:
            return call
        if attention.score_rewrites:
            return None
        ones = torch.ones(attention.shape[:3], dtype=attention.dtype, device="cpu")
        scale = upload(ones.masked_fill(rows, 1 / self.t), attention.device)
        if attention.row_scale is not None:
            scale = scale * attention.row_scale
        return replace(call, attention=replace(attention, row_scale=scale))
