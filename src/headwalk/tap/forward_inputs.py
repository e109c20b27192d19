"""A forward call's arguments in one form for every host, and what they alone say of its padding and length."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from jaxtyping import Bool, Int
from torch import Tensor

from headwalk.errors import InputError, UnsupportedModelError
from headwalk.record.edge_lists import Graph
from headwalk.record.inputs import Images
from headwalk.record.tokens import all_real
from headwalk.tap import masks
from headwalk.tap.marks import Cached
from headwalk.tap.packed_rows import Boundaries
from headwalk.tap.padding import PadTokens


def unmasked_padding(argument: str) -> str:
    return (
        f"Some rows begin or end in pad tokens, and there is no {argument}, so the pads would count as text. Pass "
        f"{argument} with the padding masked, or with nothing masked if these tokens are text. hw.profile masks them."
    )


@dataclass(frozen=True, eq=False)
class ForwardInputs:
    """What a host could read from the stack's arguments."""

    ids: Int[Tensor, "batch query"] | None = None
    # The embeddings or pixels, for a call that has no ids.
    content: Tensor | None = None
    # The ids that a model round this stack has embedded for it, and those that its encoder read.
    outer_ids: Int[Tensor, "batch query"] | None = None
    source_ids: Int[Tensor, "batch key"] | None = None
    mask: Any = None
    # Whether the stack has no `attention_mask`, so that only its layers' masks can show the padding.
    masks_itself: bool = False
    cache: Any = None
    # How many tokens the cache says that it holds. After eviction, more came before the call.
    past: int = 0
    # By layer, a cache's keys and values, where the host can read them.
    read_cache: Callable[[Any], Mapping[int, Cached]] = lambda cache: {}
    # Whether the model may keep a cache that only its layers' keys show, and whether any of its names suggests one.
    may_hide_cache: bool = False
    names_a_cache: bool = False
    asks_for_cache: bool = False
    # Whether later steps write over the cache's tensors, as in a static cache.
    cache_is_overwritten: bool = False
    eos: tuple[int, ...] = ()
    # Whether the cache has been cut back to its first tokens, and the fewest keys that a layer may keep of them all.
    cache_is_cropped: bool = False
    cache_window: int | None = None
    # The layers that are known to have no such window.
    whole_layers: frozenset[int] = frozenset()
    pad_tokens: PadTokens = field(default_factory=PadTokens)
    # The argument in which the caller could have marked the padding, if they have not.
    missing_mask: str | None = None
    # Whether the model takes each slot's number for its position, so that padding on the left would move the text.
    counts_from_left_edge: bool = False
    # Tokens that the model reads but that are no part of the input, as after the end of a short clip.
    after_the_end: Bool[Tensor, "batch query"] | None = None
    # Set by hosts that pad on the right and then pass no mask.
    trailing_pad: int | None = None
    # Why the call's inputs cannot be told apart.
    ambiguity: str | None = None
    context_length: int | None = None
    is_rotary: bool = False
    graph: Graph | None = None
    # For graphs: the same inputs as a layer with more slots has them, given any table of the real ones.
    widened: Callable[[int, Bool[Tensor, "batch slot"] | None], "ForwardInputs"] | None = None
    images: Images | None = None
    # How many inputs there are, where a layer might cut each into several rows.
    rows: int | None = None
    # Whether this tower runs as part of a call whose inputs another tower has.
    is_companion: bool = False
    # Whether the stack is one half of an encoder-decoder.
    has_other_side: bool = False
    boundaries: Boundaries = field(default_factory=Boundaries)
    # Where several processes must read each layer's weights together: asks them whether something is so in any.
    in_any_process: Callable[[bool], bool] | None = None

    @property
    def size(self) -> int | None:
        given = self.content if self.ids is None else self.ids
        return None if given is None else len(given)

    @property
    def new(self) -> int | None:
        """How many tokens the call brings, if its arguments show that."""
        given = self.content if self.ids is None else self.ids
        return None if given is None or given.ndim < 2 else given.shape[1]

    def real_slots(
        self, batch: int, new: int, ids: Tensor | None, layer_mask: Any
    ) -> Bool[Tensor, "batch new"]:
        """Which of the call's own tokens are not padding."""
        mask, past, pad = self.mask, self.past, self.trailing_pad
        if isinstance(mask, dict):
            mask = next((entry for entry in mask.values() if entry is not None), None)
        if mask is None and self.masks_itself and masks.is_pairwise(layer_mask):
            return masks.attended_slots(layer_mask, batch, past, new)
        if mask is None:
            if pad is not None and ids is not None and not past and (ids[:, -1] != pad).any():
                trailing = (ids == pad).flip(1).cumprod(1).flip(1).bool()
                trailing[:, 0] = False
                return ~trailing
            return all_real(batch, new)
        # After eviction, a mask may cover the cache's keys or all the tokens.
        is_flat = isinstance(mask, Tensor) and mask.ndim == 2 and len(mask) == batch
        if is_flat and (mask.shape[1] == new or (past and mask.shape[1] > new)):
            return mask[:, -new:].cpu() != 0
        for pairwise in (mask, layer_mask):
            if masks.is_pairwise(pairwise):
                return masks.attended_slots(pairwise, batch, past, new)
        if isinstance(mask, Tensor) and mask.all():
            return all_real(batch, new)
        raise UnsupportedModelError(
            f"Cannot tell which of {batch} x {new} tokens are padding from an attention_mask of shape "
            f"{list(getattr(mask, 'shape', ()))}. Pass one of shape [batch, pos]."
        )

    def stand_in_ids(self, batch: int, new: int) -> Int[Tensor, "batch new"] | None:
        """For a model of vectors, whose padding repeats a row's first or last one."""
        vectors = self.content
        if not self.boundaries.mask_is_callers or vectors is None or vectors.shape[:-1] != (batch, new):
            return None
        is_first, is_last = ((vectors == end).all(-1).cpu() for end in (vectors[:, :1], vectors[:, -1:]))
        return (
            torch.arange(new, device="cpu")
            .repeat(batch, 1)
            .masked_fill(is_first, 0)
            .masked_fill(is_last, new)
        )

    def has_unmasked_padding(
        self, ids: Int[Tensor, "batch new"], real: Bool[Tensor, "batch new"], tokenizer: Callable[[], Any]
    ) -> bool:
        pads = self.pad_tokens
        ids = ids.masked_fill(~real, -1)
        if pads.surely_padded(ids):
            return True
        # A config often names no pad token, but loading the tokenizer is slow.
        ends = ids[:, :2].tolist() + ids[:, -2:].tolist()
        is_repeated = ids.shape[1] > 2 and any(one == other != -1 for one, other in ends)
        return is_repeated and pads.with_tokenizer(tokenizer()).surely_padded(ids)

    def real_before(self, batch: int, past: int, new: int) -> Bool[Tensor, "batch past"]:
        """The same for the tokens of a cache that no block has seen."""
        mask = self.mask
        if mask is None or (
            isinstance(mask, Tensor) and mask.shape == (batch, self.past + new) and mask.all()
        ):
            return all_real(batch, past)
        if isinstance(mask, Tensor) and mask.shape == (batch, past + new):
            return mask[:, :past].cpu() != 0
        raise UnsupportedModelError(
            "The cache was filled outside this block, and attention_mask does not say which of its tokens "
            "are padding. Run the prompt inside the block."
        )

    def require_within_context(self) -> None:
        ids, mask, limit = self.ids, self.mask, self.context_length
        if ids is None or limit is None or self.past + ids.shape[1] <= limit:
            return
        is_flat = isinstance(mask, Tensor) and mask.ndim == 2
        length = int(mask.count_nonzero(-1).max()) if is_flat else self.past + ids.shape[1]
        real = mask.cpu() != 0 if is_flat and mask.shape == ids.shape else all_real(*ids.shape)
        if not self.past and (packing := self.boundaries.intended(real)) is not None:
            length = int(packing.widths.max())
        if length > limit:
            raise InputError(
                f"An input of {length} tokens is longer than the model's context of {limit}. Shorten it."
            )
