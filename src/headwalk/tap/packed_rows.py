"""Finds the documents in packed rows.

A training batch may lay several documents end to end in one row. Its arguments can say where they begin: by positions
that start again, by cumulative lengths, or by a mask. Each counts as an input of its own, but only if the model really
kept them apart. Such a row has no ordinary padding mask either, so its padding is found here too.
"""

from dataclasses import dataclass
from typing import Any

import torch
from jaxtyping import Bool, Int
from torch import Tensor
from torch.nn.functional import pad

from headwalk.record import Packing
from headwalk.tap import masks

NOT_KEPT_APART = (
    "A row is packed with several documents, but the model let them attend to each other. transformers keeps them "
    "apart only when called with position_ids, use_cache=False and no attention_mask, and only in some models; "
    "nnsight's TransformersModel always adds a mask. Call it in that way, or pass a block-diagonal "
    "[batch, 1, pos, pos] attention_mask, or use hw.profile, which runs each document on its own. If the row is one "
    "input, pass a mask of that shape in which its parts meet."
)
UNEXPLAINED_CUTS = (
    "A layer's mask cuts a row into uneven parts that cannot see each other. If they are documents, pass that mask to "
    "the model as an argument with 'mask' in its name. If the row is one input, pass the model position_ids that "
    "count through it."
)
WINDOWS = (
    "A layer's mask cuts each row into equal windows, and the row counts as one input. If they are documents, pass "
    "that mask to the model as an argument with 'mask' in its name."
)

Slots = Bool[Tensor, "batch slot"]


def _per_slot(value: Any, real: Slots) -> Int[Tensor, "batch slot"] | None:
    # Multimodal rotary positions come as four sets, of which the first is the text's.
    value = value[0] if isinstance(value, Tensor) and value.ndim == 3 and len(value) == 4 else value
    fits = isinstance(value, Tensor) and value.shape in (real.shape, (1, real.shape[1]))
    return value.cpu().long().expand(real.shape) if fits and not value.is_floating_point() else None


def _steps(values: Int[Tensor, "batch slot"], real: Slots) -> tuple[Int[Tensor, "batch slot"], Slots]:
    """Each value less that of the real slot before it, and the slots that have one before them."""
    latest = torch.where(real, torch.arange(real.shape[1], device="cpu"), -1).cummax(1).values
    before = pad(latest, (1, -1), value=-1)
    return values - values.gather(1, before.clamp(min=0)), real & (before >= 0)


def without_lone_tokens(cuts: Slots, real: Slots) -> Slots:
    """A token that a mask isolates is more likely padding, or a hand-made ablation, than a document."""
    cuts = cuts & real
    opens = cuts[real]
    lone = opens & opens.roll(-1)
    longer = torch.zeros_like(real).index_put((real,), opens & ~lone)
    return longer & (longer.cumsum(1) > 1)


def _run_at_end(table: Tensor) -> Slots:
    return (table == table[:, -1:]).flip(1).cumprod(1).flip(1).bool()


def _ends_in(ids: Int[Tensor, "batch slot"], tokens: tuple[int, ...]) -> Bool[Tensor, "batch 1"]:
    return torch.isin(ids[:, -1:], torch.tensor(tokens, dtype=ids.dtype, device="cpu"))


def _filler_at_end(ids: Int[Tensor, "batch slot"], breaks: Slots, pad_ids: tuple[int, ...]) -> Slots:
    """A repeated token that closes a row, from where it breaks with the text: a pad token, or any that stands alone."""
    run = _run_at_end(ids)
    tail = run & ((breaks & run).cumsum(1) > 0)
    stands_alone = (breaks | ~tail).all(1, keepdim=True) & (tail.sum(1, keepdim=True) > 1)
    return tail & (stands_alone | _ends_in(ids, pad_ids)) & ~run[:, :1]


def _unread_at_end(
    ids: Int[Tensor, "batch slot"],
    first_reader: Int[Tensor, "batch slot"],
    cuts: Slots,
    pad_ids: tuple[int, ...],
    shortest: int,
) -> Slots:
    """A repeated token that closes a row, and that a pairwise mask hides from the text, whatever it may read itself.

    A run of pad tokens that is hidden alike in every row must have at least the `shortest` length.
    """
    slots = ids.shape[1]
    run = _run_at_end(ids)
    is_closed = first_reader.flip(1).cummin(1).values.flip(1) >= torch.arange(slots, device="cpu")
    # A causal mask hides every slot from those before it, which says nothing.
    breaks = run & (cuts | (is_closed & ~(is_closed.roll(1, 1) & is_closed.roll(-1, 1))))
    is_unread = first_reader == slots
    has_break = breaks.any(1, keepdim=True)
    tail = torch.where(has_break, breaks.cumsum(1) > 0, run & is_unread & _run_at_end(is_unread))
    length = tail.sum(1, keepdim=True)
    stands_alone = (is_unread | ~tail).all(1, keepdim=True) & (length > 1)
    is_ragged = (length != length[0]).any()
    if pad_ids:
        is_pad = has_break & _ends_in(ids, pad_ids) & (is_ragged | (length >= shortest))
    else:
        # With no pad token to go by, the rows' lengths show it, or other rows' padding does.
        is_pad = (has_break & is_ragged) | ((cuts & tail).any(1, keepdim=True) & (length > 1))
        is_pad |= _ends_in(ids, tuple(ids[:, -1:][stands_alone | is_pad].tolist()))
    return tail & (stands_alone | is_pad) & ~run[:, :1]


def _hidden_filler(mask: Any, ids: Int[Tensor, "batch slot"], real: Slots, pad_ids: tuple[int, ...]) -> Slots:
    first, last = masks.readers(mask, real)
    cuts = masks.cuts(mask, real)
    at_end = _unread_at_end(ids, first, cuts, pad_ids, 1)
    # At the start, a lone pad token may be a BOS that the mask is meant to hide.
    backwards = ids.flip(1), ids.shape[1] - 1 - last.flip(1), pad(cuts, (-1, 1), value=True).flip(1)
    at_start = _unread_at_end(*backwards, pad_ids, 2).flip(1)
    return (at_start & real[:, :1]) | (at_end & real[:, -1:])


def are_windows(opens: Slots, real: Slots) -> bool:
    """Whether these cuts come at every multiple of one length, and nowhere else."""
    places = real.cumsum(1) - 1
    return torch.equal(opens, real & (places > 0) & (places % places[opens].min() == 0))


@dataclass(frozen=True, eq=False)
class Boundaries:
    """What a call's arguments say about where its documents begin."""

    positions: Any = None
    bounds: Any = None
    mask: Any = None
    # Each token's document, by number.
    numbers: Any = None
    # Whether the attention kernel reads the positions or the bounds itself, as flash attention does.
    reach_the_kernel: bool = False
    # Whether the caller made the pairwise mask that the layers get, in a form that only they understand.
    mask_is_callers: bool = False
    # Whether nothing but the layers' own masks can show the padding.
    layers_show_padding: bool = False

    def model_positions(self, real: Slots) -> Int[Tensor, "batch slot"] | None:
        """Of a prompt. Given none, a model counts from the left edge."""
        if self.positions is None:
            return torch.arange(real.shape[1], device="cpu").expand(real.shape)
        return None if (given := _per_slot(self.positions, real)) is None else given.clone()

    def first_position(self) -> int | None:
        """Of the call's first token, in the row where that is highest. It says how many tokens came before."""
        positions = self.positions
        return int(positions[:, 0].max()) if isinstance(positions, Tensor) and positions.ndim == 2 else None

    def _jumps(self, real: Slots) -> tuple[Slots, Slots]:
        """Where the positions do not go on by one; and those again, in the rows where each is a fresh start."""
        if (positions := _per_slot(self.positions, real)) is None:
            return torch.zeros_like(real), torch.zeros_like(real)
        steps, follows = _steps(positions, real)
        jumps = follows & (steps != 1)
        lowest = positions.masked_fill(~real, positions.max()).amin(1, keepdim=True)
        restarts = (~jumps | (positions == lowest)).all(1, keepdim=True)
        return jumps, jumps & restarts & (follows & ~jumps).any(1, keepdim=True)

    def _marked(self, real: Slots) -> Slots:
        """By restarting positions, by cumulative lengths, or by numbers for the documents."""
        opens = self._jumps(real)[1]
        if self.bounds is not None:
            bounds = torch.as_tensor(self.bounds, device="cpu").flatten().long()
            slots = (real if bounds[-1] == real.sum() else torch.ones_like(real)).flatten().nonzero()[:, 0]
            opens.view(-1)[slots[bounds[bounds < len(slots)]]] = True
        for numbers in (_per_slot(self.mask, real), _per_slot(self.numbers, real)):
            if numbers is not None:
                opens |= _steps(numbers, real)[0] != 0
        return opens & real & (real.cumsum(1) > 1)

    def _masked(self, mask: Any, real: Slots) -> Slots:
        cuts = masks.cuts(mask, real)
        return without_lone_tokens(cuts, real) | (cuts & self._marked(real))

    def without_filler(
        self, real: Slots, ids: Tensor | None, pad_ids: tuple[int, ...], layer_mask: Any = None
    ) -> Slots:
        """With no [batch, pos] mask, padding shows only as tokens that a pairwise mask or the positions cut off."""
        if ids is None or real.shape[1] < 3:
            return real
        ids = ids.cpu()
        filler = torch.zeros_like(real)
        if masks.is_pairwise(self.mask):
            filler = _hidden_filler(self.mask, ids, real, pad_ids)
        elif self.layers_show_padding and layer_mask is not None and layer_mask.shape[-1] == real.shape[1]:
            filler = _hidden_filler(layer_mask, ids, real, pad_ids)
        elif self.mask is None and (breaks := self._jumps(real)[0] | self._marked(real)).any():
            breaks = breaks if layer_mask is None else breaks & masks.cuts(layer_mask, real)
            at_start = _filler_at_end(ids.flip(1), pad(breaks, (-1, 1), value=True).flip(1), ()).flip(1)
            filler = at_start | _filler_at_end(ids, breaks, pad_ids)
        text = real & ~filler
        return torch.where(text.any(1, keepdim=True), text, real)

    def intended(self, real: Slots) -> Packing | None:
        """The documents that the caller means, whatever the model would make of them."""
        return Packing.of(
            real, self._masked(self.mask, real) if masks.is_pairwise(self.mask) else self._marked(real)
        )

    def kept_apart(self, real: Slots, layer_mask: Any) -> tuple[Packing | None, bool]:
        """The documents that the model keeps apart, and whether the caller marked others."""
        if masks.is_pairwise(self.mask):
            # Under a mask of the caller's own, positions may repeat for other reasons, as in a tree of drafts.
            return self.intended(real), False
        marked = self._marked(real)
        has_layer_mask = masks.is_pairwise(layer_mask)
        if self.mask_is_callers and has_layer_mask:
            opens = self._masked(layer_mask, real)
        elif has_layer_mask and (possible := marked | self._jumps(real)[0]).any():
            opens = possible & masks.cuts(layer_mask, real)
        else:
            opens = marked & (self.reach_the_kernel and not has_layer_mask)
        return Packing.of(real, opens), bool((marked & ~opens).any())
