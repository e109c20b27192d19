"""What is known of a cache: its tokens, and for each layer which of them its keys are.

`Contents` has the marks of every token that ran (`marks.py`), also of those that have since been evicted. It holds
nothing of the model's or of a block's, so it can outlive the block that saw it. A later block then knows the tokens of
a chat's earlier turns, on the same cache or on a copy.
"""

import weakref
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import torch
from jaxtyping import Bool, Int
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from headwalk.errors import UnsupportedModelError
from headwalk.record import AttentionCall, Tokens, upload
from headwalk.record.autograd import version_of
from headwalk.tap.checks import tolerance
from headwalk.tap.held_keys import Held, slots_of
from headwalk.tap.marks import (
    Cached,
    Marks,
    Miss,
    are_comparable,
    have_moved,
    marks_of,
    of_values,
    places_of,
)
from headwalk.tap.verdicts import Verdict

# A cache may be freed once it has been copied or wrapped anew, so this many of the latest are kept, within these bytes.
_RECENT = 16
_RECENT_BYTES = 2**25
_LOOSE_PARTS = 64

_UNKNOWN = "it is unknown which token each key in its cache is"
_NOT_SEEN = (
    f"{_UNKNOWN}, since it has fewer keys than tokens have run, and no block saw this layer cache them. Run the prompt "
    "inside a block on the same layers, such as hw.watch(model), and then evict. For another text, use a new cache"
)
_CHANGED = (
    f"{_UNKNOWN}, since tokens were evicted and the others' values are not as they were cached: they were merged, "
    "quantised or rebuilt. Keep the whole cache, and hide those tokens with hw.Knockout"
)
_ALIKE = (
    f"{_UNKNOWN}, since copies of one token look alike there once their keys are rotated again or hold no position, "
    "and some were evicted. Pass layers= without this layer"
)
_MOVED_UNSEEN = (
    "The cache changed between two decoding steps in a way that cannot be followed: it was reordered in place, or its "
    "newest values were edited or quantised. To reorder or evict, give the cache new tensors."
)


class LayerKeys(NamedTuple):
    """One layer's part of a cache's contents."""

    # The marks of the slots from `first` to `stop`.
    parts: tuple[Marks, ...]
    first: int
    stop: int
    # How many keys the layer last had, and which those were, or why that is unknown.
    size: int
    held: Held | None = None
    unknown: str | None = None
    # Whether anything may have changed its cache since.
    is_stale: bool = False

    @property
    def marks(self) -> Marks:
        return self.parts[0] if len(self.parts) == 1 else torch.cat(self.parts, 2)

    def then(self, new: Marks, size: int) -> "LayerKeys":
        parts = self.parts if len(self.parts) < _LOOSE_PARTS else (self.marks,)
        return self._replace(parts=(*parts, new), stop=self.stop + new.shape[2], size=size, is_stale=False)

    def taken(self, rows: Int[Tensor, "batch"], stop: int) -> "LayerKeys":
        marks = self.marks[:, :, : stop - self.first]
        return self._replace(
            parts=(marks[upload(rows, marks.device)],),
            stop=min(stop, self.stop),
            size=self.size - max(0, self.stop - stop),
            held=None if self.held is None else self.held.of_rows(rows),
        )

    def at(self, slots: Int[Tensor, "batch group key"]) -> Marks:
        marks = self.marks
        places = upload(slots - self.first, marks.device)
        return marks.gather(2, places[..., None].expand(-1, -1, -1, marks.shape[3]))

    def slots_of(self, found: Marks, real: Bool[Tensor, "batch slot"]) -> Tensor | Miss:
        if not are_comparable(self.parts[0], found):
            return Miss.UNSEEN
        places = places_of(self.marks, found, real[:, self.first : self.stop])
        return places if isinstance(places, Miss) else places + self.first


class Root:
    """Stands for one prompt. Use it as a weak key for what must last until all that continues the prompt has ended."""


@dataclass(eq=False)
class Contents:
    """A forward call adds to it. A call that goes on from only some of it, or in another order, gets a new one."""

    # Without anything that refers to the model.
    tokens: Tokens | None = None
    layers: dict[int, LayerKeys] = field(default_factory=dict)
    # The slot after each call's last.
    call_ends: list[int] = field(default_factory=list)
    # By the slot that it would take: the token that a `generate` wrote last in each row, and never read.
    unread: dict[int, Int[Tensor, "batch"]] = field(default_factory=dict)
    # Whether it had lost tokens before any block saw it.
    came_evicted: bool = False
    root: Root = field(default_factory=Root)
    # The cache's tensors as the last call left them, with their versions. None unless that call ended well.
    _left: list[tuple[weakref.ref, int | None]] | None = None

    def taken(self, rows: Int[Tensor, "batch"], stop: int) -> "Contents":
        """These rows, up to this slot."""
        assert self.tokens is not None
        return replace(
            self,
            tokens=self.tokens.of_rows(rows, stop),
            layers={n: own.taken(rows, stop) for n, own in self.layers.items() if own.first < stop},
            call_ends=[*(end for end in self.call_ends if end < stop), stop],
            unread={slot: ids[rows] for slot, ids in self.unread.items() if slot <= stop},
        )

    def extend(self, tokens: Tokens) -> None:
        self.tokens = tokens.on_their_own()
        self.call_ends.append(tokens.slots)
        self._left = None

    def note_tensors(self, cached: Mapping[int, Cached]) -> None:
        self._left = [(weakref.ref(tensor), version_of(tensor)) for tensor in _tensors(cached)]

    def has_tensors(self, cached: Mapping[int, Cached]) -> bool:
        """Whether these are the very tensors that the last call left. Only then need no key be looked up."""
        tensors = _tensors(cached)
        if self._left is None or len(self._left) != len(tensors):
            return False
        pairs = zip(self._left, tensors, strict=True)
        return all(left() is tensor and version == version_of(tensor) for (left, version), tensor in pairs)

    @property
    def is_half_filled(self) -> bool:
        """Whether the last call was stopped before all of its layers had run."""
        return self._left is None and any(own.stop < self.call_ends[-1] for own in self.layers.values())

    @property
    def shows_changes(self) -> bool:
        """Whether `has_tensors` would notice a write in place."""
        return bool(self._left) and all(version is not None for _, version in self._left or ())

    def make_stale(self) -> None:
        self.layers = {n: own._replace(is_stale=True) for n, own in self.layers.items()}

    @property
    def is_in_order(self) -> bool:
        """Whether each layer's keys are known to have been the newest slots."""
        layers = self.layers.values()
        return not self.came_evicted and not any(own.is_stale or own.held or own.unknown for own in layers)

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for own in self.layers.values() for part in own.parts)

    def follow(
        self,
        layer: int,
        cached: Cached,
        tokens: Tokens,
        slides: bool,
        read_cache: Callable[[], Mapping[int, Cached]],
    ) -> LayerKeys:
        """Find which tokens a layer's keys are in this call, and mark the new ones.

        It `slides` if a window accounts for any keys that it lacks. This waits only if the cache has been changed.
        """
        keys, past = cached.v.shape[2], tokens.past
        earlier = keys - tokens.new
        known = self.layers.get(layer)
        if known is None or known.stop != past or not past:
            is_whole = (earlier == past or slides) and not self.came_evicted
            marks = marks_of(cached, slice(0 if is_whole else earlier, None))
            first = tokens.slots - marks.shape[2]
            known = LayerKeys((marks,), first, tokens.slots, keys, unknown=None if is_whole else _NOT_SEEN)
        else:
            fits = earlier == known.size or (slides and known.held is None)
            if known.is_stale or not fits:
                found = marks_of(cached, slice(earlier))
                known = self._looked_up(layer, found, tokens, fits, read_cache)
            known = known.then(marks_of(cached, slice(earlier, None)), keys)
        self.layers[layer] = known
        return known

    def _looked_up(
        self,
        layer: int,
        found: Marks,
        tokens: Tokens,
        fits: bool,
        read_cache: Callable[[], Mapping[int, Cached]],
    ) -> LayerKeys:
        """If the number of keys `fits`, they may be the same ones as before."""
        known = self.layers[layer]
        if not found.shape[2]:
            return known._replace(held=None, unknown=None)
        expected = None
        if fits and not known.unknown and (known.held is None or known.held.count <= found.shape[2]):
            expected = known.at(slots_of(known.held, found.shape, tokens.past))
            if torch.equal(expected, found):
                return known
        if (held := self._as_in_the_layer_before(layer, found, tokens)) is not None:
            return known._replace(held=held, unknown=None)
        slots = known.slots_of(found, tokens.real)
        if (
            slots is Miss.AMBIGUOUS
            and expected is not None
            and torch.equal(of_values(expected), of_values(found))
        ):
            return known
        if slots is Miss.AMBIGUOUS:
            slots = self._as_in_a_later_layer(layer, found, tokens, read_cache())
        if slots is Miss.UNSEEN and expected is not None and not have_moved(known.marks, expected, found):
            return known
        if isinstance(slots, Miss):
            reason = _ALIKE if slots is Miss.AMBIGUOUS else known.unknown or _CHANGED
            return known._replace(held=None, unknown=reason)
        return known._replace(held=Held.of(slots, tokens.past), unknown=None)

    def _as_in_the_layer_before(self, layer: int, found: Marks, tokens: Tokens) -> Held | None:
        """Layers are often evicted alike. They then need one lookup, and sharing its result lets them be stacked."""
        known = self.layers[layer]
        before = self.layers[max((other for other in self.layers if other < layer), default=layer)]
        held = before.held
        if held is None or held.places is not None or before.size - tokens.new != found.shape[2]:
            return None
        if (
            before.stop != tokens.slots
            or held.slots[0] < known.first
            or not are_comparable(known.parts[0], found)
        ):
            return None
        expected = known.at(slots_of(held, found.shape, tokens.past))
        return held if torch.equal(of_values(expected), of_values(found)) else None

    def _as_in_a_later_layer(
        self, layer: int, found: Marks, tokens: Tokens, cache: Mapping[int, Cached]
    ) -> Tensor | Miss:
        """A first layer's values depend only on the token's id. If a later layer's slots give just these values, in
        every head, the two were evicted alike.
        """
        for later, cached in cache.items():
            other, cached = self.layers.get(later), cached.by_head()
            if later <= layer or other is None or cached.v.shape[:3] != found.shape[:3]:
                continue
            slots = other.slots_of(marks_of(cached), tokens.real)
            if isinstance(slots, Tensor) and slots.min() >= self.layers[layer].first:
                is_alike = torch.equal(of_values(self.layers[layer].at(slots)), of_values(found))
                return slots if is_alike else Miss.AMBIGUOUS
        return Miss.AMBIGUOUS

    def verdicts(self, layer: int, call: AttentionCall, is_measured: bool) -> list[Verdict]:
        """Whether the cached values are where they were taken to be. A write in place may show in no other way."""
        known, earlier = self.layers.get(layer), call.v.shape[2] - call.tokens.new
        if known is None or call.unknown_keys or earlier <= 0 or call.key_slots[0] < known.first:
            return []
        marks = known.marks
        found = marks_of(Cached(call.attention.k, call.v), slice(earlier))
        if call.held_slots is None:
            start = call.key_range.start - known.first
            expected = marks[:, :, start : start + earlier]
        else:
            expected = marks[:, :, upload(call.key_slots[:earlier] - known.first, marks.device)]
            # A head has zeros for the keys that it lacks.
            found = torch.where(found == 0, expected, found)
        if found.shape != expected.shape:
            return []
        # Latent attention rebuilds its values at every step, with different rounding.
        values = of_values(expected)
        differs = (values - of_values(found)).abs_() > tolerance(call.v) * values.abs().amax()

        def refuse_unless_edited() -> None:
            if (is_measured and differs[:, :, -1].any()) or have_moved(marks, expected, found):
                raise UnsupportedModelError(_MOVED_UNSEEN)

        return [Verdict(differs.any(), refuse_unless_edited)]


def _tensors(cached: Mapping[int, Cached]) -> list[Tensor]:
    return [tensor for own in cached.values() for tensor in (own.k, own.v) if tensor is not None]


class SeenCaches:
    """The contents of all the caches that any block has seen one stack of layers fill."""

    def __init__(self) -> None:
        self.by_cache = WeakIdKeyDictionary()
        self._recent: list[tuple[Contents, int]] = []

    def remember(self, contents: Contents) -> None:
        # A decoding step adds too little to be worth weighing.
        is_step = contents.tokens is not None and contents.tokens.new == 1
        if (
            is_step
            and self._recent
            and self._recent[0][0] is contents
            and len(contents.call_ends) % _LOOSE_PARTS
        ):
            return
        others = [(other, size) for other, size in self._recent if other is not contents]
        kept, room = [], _RECENT_BYTES
        for own, size in [(contents, contents.nbytes), *others][:_RECENT]:
            if size <= room:
                kept.append((own, size))
                room -= size
        self._recent = kept

    def all(self) -> list[Contents]:
        """The latest first."""
        # The inner dict is copied in one step, while other threads may be adding to it.
        return [*(contents for contents, _ in self._recent), *list(self.by_cache.data.values())]


_SEEN: weakref.WeakKeyDictionary[nn.Module, SeenCaches] = weakref.WeakKeyDictionary()


def caches_of(stack: nn.Module) -> SeenCaches:
    if stack not in _SEEN:
        _SEEN[stack] = SeenCaches()
    return _SEEN[stack]
