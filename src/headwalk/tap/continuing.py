"""Works out what a forward call goes on from.

Nearly always its cache holds the very tensors that the last call left, and nothing need be looked up. Otherwise the
cache's keys are sought among the marks of all those that have been seen. That shows whose rows they are, and how far.

A call adds to the same inputs if it picks up where they ended in this block. Any other call on a cache begins inputs of
its own, which know the earlier tokens but have only the new ones for rows.
"""

from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from itertools import islice
from typing import Any, NamedTuple

import torch
from jaxtyping import Bool, Int
from torch import Tensor, nn
from torch.nn.functional import pad
from torch.utils.weak import WeakIdKeyDictionary

from headwalk.errors import UnsupportedModelError
from headwalk.record import Tokens
from headwalk.tap.caches import Contents, Root, caches_of
from headwalk.tap.decoding import MAX_LOOPS, Generation, History
from headwalk.tap.forward_inputs import ForwardInputs
from headwalk.tap.marks import Cached, are_comparable, has_gaps, has_newest, marks_of, rows_holding


class Start(NamedTuple):
    """Where a call starts. Its `history` takes on these `contents` and `tokens` only once a layer runs."""

    history: History
    contents: Contents
    # The tokens before the call, if a block saw them; and otherwise how many there are.
    tokens: Tokens | None = None
    unseen: int = 0
    opens_inputs: bool = True
    # For each row of a call that adds to its inputs: the row that it had in the call before, if any has moved.
    moved_rows: Int[Tensor, "batch"] | None = None


class _Match(NamedTuple):
    contents: Contents
    # The cache's rows among those of `contents`, if they are not the same; and how many slots it goes on from.
    rows: Int[Tensor, "batch"] | None
    past: int
    is_stale: bool


def fresh(unseen: int = 0, came_evicted: bool = False) -> Start:
    return Start(History(), Contents(came_evicted=came_evicted), unseen=unseen)


class Histories:
    """The inputs that the open blocks on one stack may still add to."""

    def __init__(self, stack: nn.Module) -> None:
        self.seen = caches_of(stack)
        # For as long as the cache lives.
        self.by_cache = WeakIdKeyDictionary()
        # Since the last prompt. A cache may be freed and wrapped anew, and a hand-written one has no object at all.
        self._latest: deque[History] = deque(maxlen=MAX_LOOPS)

    def clear(self) -> None:
        self.by_cache.clear()
        self._latest.clear()

    def latest(self, generation: Generation | None) -> list[History]:
        return list(reversed(self._latest if generation is None else generation.histories))

    def hold(self, history: History, cache: Any, generation: Generation | None) -> None:
        """A call that has a cache has ended. A `Generation` holds its own histories."""
        if cache is not None:
            self.by_cache[cache] = history
            self.seen.by_cache[cache] = history.contents
        self.seen.remember(history.contents)
        if generation is None and history not in self._latest:
            self._latest.append(history)

    def forget_latest(self) -> None:
        self._latest.clear()

    def start_of(
        self,
        inputs: ForwardInputs,
        cached: Mapping[int, Cached],
        is_step: bool,
        generation: Generation | None,
    ) -> Start | None:
        """None for a cache that no block has seen."""
        own = None if inputs.cache is None else self.by_cache.get(inputs.cache)
        live = [*([] if own is None else [own]), *self.latest(generation)]
        beams = None if generation is None else generation.beams
        if beams is not None and beams.parents is not None and is_step and own is not None:
            assert own.tokens is not None
            match = _Match(own.contents, beams.parents, own.tokens.slots, is_stale=False)
        elif (found := self._match(inputs, cached, live)) is not None:
            match = found
        else:
            return None
        contents, rows, past, is_stale = match
        assert contents.tokens is not None
        if contents.tokens.packing is not None:
            raise UnsupportedModelError(
                "The cache holds packed documents, and a new token could belong to any of them. Decode from a "
                "padded batch."
            )
        if past == contents.tokens.slots and contents.is_half_filled:
            raise UnsupportedModelError(
                "The last call on this cache was stopped on its way, so only some layers have its tokens. Run the "
                "prompt again."
            )
        all_rows = torch.arange(contents.tokens.size, device="cpu")
        rows = None if rows is None or torch.equal(rows, all_rows) else rows
        history = next((history for history in live if history.contents is contents), None)
        has_repeats = rows is not None and len(rows.unique()) < len(rows) and beams is None
        picks_up = past == contents.tokens.slots and (is_step or history is own) and not has_repeats
        if history is not None and history.tokens is not None and picks_up:
            tokens = history.tokens
            if rows is not None:
                contents = contents.taken(rows, past)
                tokens = tokens.of_rows(rows, past)
            start = Start(history, contents, tokens, opens_inputs=False, moved_rows=rows)
        else:
            contents = contents.taken(all_rows if rows is None else rows, past)
            if history is None or not is_step:
                assert contents.tokens is not None
                contents.root, contents.tokens = Root(), replace(contents.tokens, prompt_rows=None)
            start = Start(History(), contents, contents.tokens)
        if is_stale:
            contents.make_stale()
        return start

    def unseen_start(self, inputs: ForwardInputs, cached: Mapping[int, Cached]) -> Start:
        """Such a cache is taken for the first tokens in order, unless something shows that it is not."""
        position = inputs.boundaries.first_position() or 0
        came_evicted = position > inputs.past
        # An object that a block has seen may have been merged since.
        if (known := self.seen.by_cache.get(inputs.cache)) is not None:
            came_evicted |= inputs.past < known.call_ends[-1]
        # An evicted cache may have gone on outside any block, or have been joined to another.
        cached = _filled(inputs, cached)
        for contents in dict.fromkeys(self.seen.all()):
            for layer, found in islice(_shared_layers(contents, cached), 1):
                assert contents.tokens is not None
                own = contents.layers[layer]
                positions = contents.tokens.positions[:, own.first : own.stop]
                if layer or contents is known:
                    came_evicted |= has_gaps(own.marks, positions, found, inputs.past - found.shape[2])
        return fresh(max(inputs.past, position), came_evicted)

    def _match(
        self, inputs: ForwardInputs, cached: Mapping[int, Cached], live: list[History]
    ) -> _Match | None:
        own = None if inputs.cache is None else self.seen.by_cache.get(inputs.cache)
        if own is not None and own.tokens is not None:
            # A static cache keeps its tensors, and under inference mode they show no change.
            is_telling = bool(cached) and not inputs.cache_is_overwritten
            if own.has_tensors(cached) and (is_telling or inputs.past == own.tokens.slots):
                return _Match(own, None, own.tokens.slots, is_stale=False)
        cached = _filled(inputs, cached)

        likely = [history.contents for history in live] if inputs.cache is None else []
        likely += [] if own is None else [own]
        going_on = [history.contents for history in live]
        for by_values in (False, True):
            found = None
            for contents in dict.fromkeys([*likely, *going_on, *self.seen.all()]):
                if found is not None and contents not in going_on:
                    break
                rows = _rows_in(contents, cached, by_values, is_likely=contents in likely)
                if rows is not None:
                    match = _matched(contents, rows, inputs, cached)
                    # A longer one holds the same tokens, but only this one's inputs can go on.
                    if contents is own or match.past == contents.call_ends[-1]:
                        return match
                    found = found or match
            if found is not None:
                return found
        return None if own is None else _taken_on_trust(own, inputs, cached)


def _filled(inputs: ForwardInputs, cached: Mapping[int, Cached]) -> dict[int, Cached]:
    filled = slice(inputs.past if inputs.cache_is_overwritten else None)
    return {layer: part.by_head().only(filled) for layer, part in cached.items()}


def _shared_layers(contents: Contents, cached: Mapping[int, Cached]) -> Iterator[tuple[int, Tensor]]:
    """The deepest first, since its values depend on the most."""
    for layer in sorted(contents.layers.keys() & cached.keys(), reverse=True):
        found = marks_of(cached[layer])
        if are_comparable(contents.layers[layer].parts[0], found):
            yield layer, found


def _rows_in(
    contents: Contents, cached: Mapping[int, Cached], by_values: bool, is_likely: bool
) -> Int[Tensor, "batch"] | None:
    for layer, found in _shared_layers(contents, cached):
        # A first layer has the same values for any text with the same words.
        if by_values and not layer and not is_likely:
            return None
        return rows_holding(contents.layers[layer].marks, found, by_values)
    return None


def _matched(
    contents: Contents, rows: Int[Tensor, "batch"], inputs: ForwardInputs, cached: Mapping[int, Cached]
) -> _Match:
    """Newest tokens that no layer holds were cropped or evicted. Only evicted ones keep their positions."""
    tokens = contents.tokens
    assert tokens is not None
    real = tokens.real[rows]
    located = []
    for layer, found in _shared_layers(contents, cached):
        slots = contents.layers[layer].taken(rows, tokens.slots).slots_of(found, real)
        if isinstance(slots, Tensor):
            located.append(slots)
            if slots.max() == tokens.slots - 1:
                break
    newest = max((int(slots.max()) + 1 for slots in located), default=tokens.slots)

    position = inputs.boundaries.first_position()
    by_position = None if position is None else position + int((~real).sum(-1).min())
    stated = [past for past in (by_position, inputs.past) if past is not None]
    past = next((past for past in stated if newest <= past <= tokens.slots), None)
    if past is None:
        start = max((end for end in contents.call_ends if end < newest), default=0)
        lacks_others = any(((slots >= start).sum(-1) < newest - start).any() for slots in located)
        past = min(end for end in contents.call_ends if end >= newest) if lacks_others else newest
    # A hand-written cache shows one layer at a time. If that has just the keys that it had, so have the others.
    is_as_before = (
        inputs.cache is None and bool(located) and _is_as_before(contents, cached, located[0], past)
    )
    return _Match(contents, rows, past, is_stale=not is_as_before)


def _is_as_before(contents: Contents, cached: Mapping[int, Cached], slots: Tensor, past: int) -> bool:
    known = contents.layers[min(cached)]
    newest = torch.arange(past - slots.shape[2], past, device="cpu")
    return known.held is None and known.size == len(newest) and bool((slots == newest).all())


def _taken_on_trust(contents: Contents, inputs: ForwardInputs, cached: Mapping[int, Cached]) -> _Match | None:
    """For a cache that was seen, but whose keys are not found, as when they have been edited or are kept as latents."""
    tokens = contents.tokens
    if tokens is None or inputs.past > tokens.slots or inputs.size not in (None, tokens.size):
        return None
    # The same object may have been filled anew.
    newest = [
        has_newest(contents.layers[n].marks, found)
        for n, found in islice(_shared_layers(contents, cached), 1)
    ]
    if not all(newest):
        return None
    is_cropped = inputs.cache_is_cropped and all(own.held is None for own in contents.layers.values())
    return _Match(contents, None, inputs.past if is_cropped else tokens.slots, is_stale=True)


def _continued(earlier: Tensor | None, new: Tensor | None) -> Tensor | None:
    return None if earlier is None or new is None else torch.cat([earlier, new], 1)


def _ended(
    earlier: Tokens, ids: Int[Tensor, "batch 1"] | None, inputs: ForwardInputs, generation: Generation | None
) -> Bool[Tensor, "batch 1"] | None:
    """The rows in which a step's token only fills the batch up."""

    def among(table: Tensor, wanted: Iterable[int]) -> Tensor:
        return torch.isin(table, torch.tensor(list(wanted), device="cpu"))

    eos = (generation or inputs).eos
    ended = None if earlier.ended is None else earlier.ended[:, -1:]
    if not eos or ids is None:
        return ended
    if generation is not None:
        return among(ids, eos) if ended is None else ended | among(ids, eos)
    # A loop of the user's own may feed a whole chat, whose turns each end in an EOS.
    if earlier.known_ids is None:
        return None
    follows_end = among(earlier.known_ids[:, -1:], eos)
    return (follows_end if ended is None else follows_end | ended) & among(
        ids, {*eos, *inputs.pad_tokens.pad_ids}
    )


def next_tokens(
    start: Start,
    real: Bool[Tensor, "batch new"],
    ids: Tensor | None,
    outer_ids: Tensor | None,
    inputs: ForwardInputs,
    generation: Generation | None,
    opens_generation: bool,
) -> Tokens:
    """Of a call that continues a cache: the earlier tokens, and then these."""
    earlier = start.tokens
    assert earlier is not None
    unread = start.contents.unread.get(earlier.slots)
    batch, new = real.shape
    if earlier.size != batch:
        raise UnsupportedModelError("The cache's batch size changed between two decoding steps.")
    if start.opens_inputs:
        earlier = earlier.as_one_prompt()
    known = outer_ids if ids is None else ids
    is_read_back = None if unread is None or known is None else known[:, 0] == unread
    was_written = is_read_back is not None and bool(is_read_back.any())
    # A model writes one token at a time. A later `generate` may start on the last of a prompt, or of an answer.
    is_given = new > 1 or (opens_generation and earlier.last_turn_end == earlier.slots and not was_written)

    changes: dict[str, Any] = {"appended": _continued(earlier.appended, torch.zeros_like(real))}
    if is_given and is_read_back is not None and was_written:
        before = torch.zeros_like(earlier.real) if earlier.appended is None else earlier.appended
        changes["appended"] = torch.cat([before, pad(is_read_back[:, None], (0, new - 1))], 1)
    if is_given and start.opens_inputs:
        changes["prompt"] = earlier.slots + new
    elif is_given:
        changes["later_turns"] = (*earlier.later_turns, range(earlier.slots, earlier.slots + new))

    return replace(
        earlier,
        real=torch.cat([earlier.real, real], 1),
        new=new,
        ids=_continued(earlier.ids, ids),
        outer_ids=_continued(earlier.outer_ids, outer_ids),
        ended=None if is_given else _ended(earlier, known, inputs, generation),
        graph=None,
        given=None,
        rotation=None,
        open_ended=True,
        **changes,
    )
