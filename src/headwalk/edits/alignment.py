"""Lines a captured call up with a running one, token by token, however each was padded or packed.

A patch puts the source's tensors into the running call, so they must be in its layout. Two tokens match if they have
the same position in the same input. That gives one index for the queries and one for the keys, and `take` applies them.
Where a patch names the source's rows, the nth chosen row of an input matches the nth of its source instead.
"""

from functools import cached_property
from typing import NamedTuple

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from headwalk.captures.stream import Flow
from headwalk.engine.attending import HeadResults, ValueVectors, written_out
from headwalk.engine.routing import head_results
from headwalk.errors import InputError, NotApplicableError
from headwalk.record import Attention, AttentionCall, Tokens, upload
from headwalk.record.axes import take, taken
from headwalk.record.reindexing import moved, of_inputs
from headwalk.record.tables import TokenIndex
from headwalk.select import Slots
from headwalk.transport.precision import no_autocast

SourceSlots = Bool[Tensor, "input source_slot"]


def unequal_lengths(number: int, length: int, of_source: int) -> str:
    return (
        f"Input {number} has {length} tokens, but its source has {of_source}. A patch goes token by token, so the two "
        "need the same length."
    )


def inputs_by_slot(tokens: Tokens) -> Int[Tensor, "batch slot"]:
    """The number of the input that each slot belongs to."""
    return tokens.by_input(
        lambda own: torch.tensor(own.input_numbers, device="cpu")[:, None].expand(own.real.shape)
    )


def _nth_of(
    offered: SourceSlots,
    ranks: Int[Tensor, "batch slot"],
    tokens: Tokens,
    slots: slice | Int[Tensor, "chosen"],
) -> TokenIndex:
    """For each of these slots, the one of that rank among those that its input's source has `offered`."""
    rows = tokens.input_places
    in_order = offered.sort(dim=1, descending=True, stable=True).indices
    # A rank beyond the last gets the last. So one row serves all, and padding and generated tokens get some slot.
    places = in_order[rows, ranks.minimum(offered.sum(-1)[rows] - 1).clamp(min=0)]
    return TokenIndex(rows[:, slots], places[:, slots])


def _index_into(source: Tokens, tokens: Tokens, slots: slice | Int[Tensor, "chosen"]) -> TokenIndex | None:
    """Where each of these slots of the running call is in the source. None if in the same place."""
    for number, length, of_source in zip(
        tokens.input_numbers, tokens.prompt_lengths.tolist(), source.prompt_lengths.tolist(), strict=True
    ):
        if length != of_source:
            raise InputError(unequal_lengths(number, length, of_source))
    if not tokens.past and tokens.packing is None and torch.equal(source.real, tokens.real):
        return None
    return _nth_of(source.real, tokens.positions, tokens, slots)


def _index_of_pairs(offered: SourceSlots, chosen: Slots, tokens: Tokens) -> TokenIndex:
    """Where each chosen query's partner is in the source."""
    apart = chosen if tokens.packing is None else tokens.packing.apart(chosen) & tokens.apart.real
    for number, count, of_source in zip(
        tokens.input_numbers, apart.sum(-1).tolist(), offered.sum(-1).tolist(), strict=True
    ):
        if count and of_source not in (1, count):
            raise InputError(
                f"queries= chooses {count} of input {number}'s rows, but source_queries= chooses {of_source} of its "
                "source's. Rows pair up in order, so choose as many, or one for all of them, as with "
                "hw.matching(text).last."
            )
    return _nth_of(
        offered, tokens.by_input(lambda own: apart.cumsum(-1) - 1), tokens, slice(tokens.past, None)
    )


def _rows_of_source(source: Tokens, tokens: Tokens) -> list[int] | None:
    """None for row by row; or, where a run's inputs come a batch at a time, those of this batch."""
    numbers = tokens.input_numbers
    size = source.size
    # A later batch of a run goes row by row only with a source that was captured for that batch.
    is_own = tokens.numbers is None or numbers in (list(range(size)), source.input_numbers)
    if size == len(numbers) and is_own:
        return None
    run = tokens.run_inputs
    if tokens.numbers is None or run.size not in (None, size) or max(numbers) >= size:
        found = run.size or f"at least {max(numbers) + 1}"
        raise InputError(
            f"The source holds {size} inputs, but there are {found} {run.unit}. Patch needs one source for each. "
            "source.select(batch=[...]) picks or repeats rows."
        )
    return numbers


def aligned_flow(source: Flow, tokens: Tokens) -> Flow:
    """In the layout of the running call. Unlike a patch, it also covers the tokens of an appended answer."""
    rows = _rows_of_source(source.tokens, tokens)
    real = source.tokens.real if rows is None else source.tokens.real[rows]
    lengths = tokens.apart.real.sum(-1).tolist(), real.sum(-1).tolist()
    for number, length, of_source in zip(tokens.input_numbers, *lengths, strict=True):
        if length != of_source:
            raise InputError(unequal_lengths(number, length, of_source))
    index = None
    if tokens.packing is not None or not torch.equal(real, tokens.real):
        index = _nth_of(real, tokens.positions, tokens, slice(None))

    def lined_up(table: Tensor) -> Tensor:
        table = table if rows is None else table[upload(torch.tensor(rows, device="cpu"), table.device)]
        return table if index is None else index.of(table)

    return source.mapped(tokens, lined_up)


class Pairs(NamedTuple):
    """The rows that a patch reads in the whole source, and those that it writes in the running call."""

    offered: SourceSlots
    chosen: Slots


class Alignment:
    """The source's q, k, v, z and attention in the layout of `call`. Making it checks that the two match.

    With `pairs`, only q and z may be read, and only at the chosen rows.
    """

    def __init__(self, source: AttentionCall, call: AttentionCall, pairs: Pairs | None = None) -> None:
        tokens = call.tokens
        rows = _rows_of_source(source.tokens, tokens)
        if rows is not None:
            source = of_inputs(written_out(source), rows)
        if source.attention.device != call.attention.device:
            source = moved(written_out(source), call.attention.device)
        self._source = source
        self._call = call
        self._pairs = pairs
        indices: dict[str, TokenIndex | None] = {}
        if pairs is None:
            indices["query"] = _index_into(source.tokens, tokens, slice(tokens.past, None))
            indices["key"] = _index_into(source.key_tokens, call.key_tokens, call.key_slots)
        else:
            offered = pairs.offered if rows is None else pairs.offered[rows]
            indices["query"] = _index_of_pairs(offered, pairs.chosen, tokens)
        self._indices = {axis: index for axis, index in indices.items() if index is not None}

    def _lined_up(self, table: Tensor, axes: str) -> Tensor:
        return taken(table, tuple(axes.split()), self._indices)

    def _factor(self, theirs: Tensor | None, own: Tensor | None, axes: str) -> Tensor:
        if theirs is None or own is None:
            raise NotApplicableError("its scores are not a product of q and k")
        if self._pairs is None:
            self._require_same_rotation()
        return self._lined_up(theirs, axes).to(own.dtype)

    def _require_same_rotation(self) -> None:
        tokens = self._call.tokens
        theirs = self._source.tokens.rotation
        if theirs is None or tokens.rotation is None:
            return
        theirs = self._lined_up(theirs, "batch query")
        turned_otherwise = ((theirs != tokens.rotation) & self.prompt_rows).nonzero()
        if len(turned_otherwise):
            at = tuple(turned_otherwise[0].tolist())
            raise NotApplicableError(
                f"the model rotates q and k by position, and token {int(tokens.positions[at])} ran at position "
                f"{int(tokens.rotation[at])} here but at {int(theirs[at])} in the source. Pad on the right, or give "
                "left-padded calls position_ids=(attention_mask.cumsum(-1) - 1).clamp(min=0), as generate does"
            )

    def first_move(self) -> str | None:
        """In words, a chosen row that ran at another position than its partner did. None if there is no such row."""
        assert self._pairs is not None
        tokens, source = self._call.tokens, self._source.tokens
        own, theirs = tokens.rotation, source.rotation
        if own is None or theirs is None:
            own, theirs = tokens.positions, source.positions
        own, theirs = own[:, tokens.past :], self._lined_up(theirs, "batch query")
        moves = ((own != theirs) & self._pairs.chosen[:, tokens.past :]).nonzero()
        if not len(moves):
            return None
        at = tuple(moves[0].tolist())
        number = int(inputs_by_slot(tokens)[:, tokens.past :][at])
        return (
            f"input {number}'s row at position {int(own[at])} would get a q from position {int(theirs[at])}"
        )

    @property
    def q(self) -> Float[Tensor, "batch head query d_key"]:
        return self._factor(self._source.attention.q, self._call.attention.q, "batch head query d_key")

    @property
    def k(self) -> Float[Tensor, "batch group key d_key"]:
        return self._factor(self._source.attention.k, self._call.attention.k, "batch group key d_key")

    @property
    def v(self) -> ValueVectors:
        return self._lined_up(self._source.v, "batch group key d_head").to(self._call.v.dtype)

    @property
    def z(self) -> HeadResults:
        with no_autocast(self._source.attention.device):
            z = head_results(self._source) if self._source.z is None else self._source.z
        return self._lined_up(z, "batch query head d_head")

    @cached_property
    def prompt_rows(self) -> Bool[Tensor, "batch query"]:
        """The rows that the source has: not those of generated tokens."""
        tokens = self._call.tokens
        return tokens.in_prompt[:, tokens.past :]

    def _has_same_edges(self) -> bool:
        theirs, own = self._source.attention, self._call.attention
        if own.edges is not None:
            packing = self._call.tokens.packing
            edges = own.edges if packing is None else own.edges.of_documents(packing)[0]
            return theirs.edges is not None and torch.equal(theirs.edges.ends, edges.ends)
        counts = self._lined_up(theirs.visibility.edge_counts, "batch query")
        if (counts != own.visibility.edge_counts)[self.prompt_rows].any():
            return False
        if theirs.visibility.irregular is None and own.visibility.irregular is None:
            return True
        lent, allowed = (
            a.visibility.allowed(slice(None), slice(0, a.shape[2]), slice(0, a.shape[3]), own.device)
            for a in (theirs, own)
        )
        lacking = allowed & ~self._lined_up(lent, "batch head query key")
        return not (lacking & upload(self.prompt_rows, own.device)[:, None, :, None]).any()

    @cached_property
    def attention(self) -> Attention:
        """The source's recipe, under the running call's visibility."""
        if not self._has_same_edges():
            raise NotApplicableError(
                "the source has other edges (another mask or graph, or its edges in another order), so its pattern "
                "does not fit"
            )
        theirs = written_out(self._source).attention
        own = self._call.attention
        return take(theirs, self._indices, visibility=own.visibility, edges=own.edges)
