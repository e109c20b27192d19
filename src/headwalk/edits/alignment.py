"""Lines a captured call up with a running one, token by token, however each was padded or packed.

A patch puts the source's tensors into the running call, so they must be in its layout. Two tokens match if they have
the same position in the same input. That gives one index for the queries and one for the keys, and `take` applies them.
"""

from functools import cached_property

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from headwalk.engine.attending import HeadResults, ValueVectors, written_out
from headwalk.engine.routing import head_results
from headwalk.errors import InputError, NotApplicableError
from headwalk.record import Attention, AttentionCall, Tokens, upload
from headwalk.record.axes import take, taken
from headwalk.record.reindexing import moved, of_inputs
from headwalk.record.tables import TokenIndex
from headwalk.transport.precision import no_autocast


def unequal_lengths(number: int, length: int, of_source: int) -> str:
    return (
        f"Input {number} has {length} tokens, but its source has {of_source}. A patch goes token by token, so the two "
        "need the same length."
    )


def _index_into(source: Tokens, tokens: Tokens, first: int) -> TokenIndex | None:
    """Where each of the running call's slots from `first` on is in the source. None if in the same place."""
    lengths = source.real.sum(-1)
    for number, length, of_source in zip(
        tokens.input_numbers, tokens.prompt_lengths.tolist(), lengths.tolist(), strict=True
    ):
        if length != of_source:
            raise InputError(unequal_lengths(number, length, of_source))
    if not first and tokens.packing is None and torch.equal(source.real, tokens.real):
        return None
    rows = tokens.by_input(lambda own: torch.arange(own.size, device="cpu")[:, None].expand(own.real.shape))
    in_order = source.real.sort(dim=1, descending=True, stable=True).indices
    # Padding and generated tokens get some real slot. No patched row reads them.
    slots = in_order[rows, tokens.positions.clamp(min=0).minimum(lengths[rows] - 1)]
    return TokenIndex(rows[:, first:], slots[:, first:])


def _same_inputs(source: AttentionCall, tokens: Tokens) -> AttentionCall:
    """Row by row; or, where a run's inputs come a batch at a time, those of this batch."""
    size = source.tokens.size
    numbers = tokens.input_numbers
    if size == len(numbers):
        return source
    run = tokens.run_inputs
    if tokens.numbers is None or run.size not in (None, size) or max(numbers) >= size:
        found = run.size or f"at least {max(numbers) + 1}"
        raise InputError(
            f"The source holds {size} inputs, but there are {found} {run.unit}. Patch needs one source for each. "
            "source.select(batch=[...]) picks or repeats rows."
        )
    return of_inputs(written_out(source), numbers)


class Alignment:
    """The source's q, k, v, z and attention in the layout of `call`. Making it checks that the two match."""

    def __init__(self, source: AttentionCall, call: AttentionCall) -> None:
        source = _same_inputs(source, call.tokens)
        if source.attention.device != call.attention.device:
            source = moved(written_out(source), call.attention.device)
        self._source = source
        self._call = call
        indices = {
            "query": _index_into(source.tokens, call.tokens, call.tokens.past),
            "key": _index_into(source.key_tokens, call.key_tokens, call.first_key_slot),
        }
        self._indices = {axis: index for axis, index in indices.items() if index is not None}

    def _lined_up(self, table: Tensor, axes: str) -> Tensor:
        return taken(table, tuple(axes.split()), self._indices)

    def _factor(self, theirs: Tensor | None, own: Tensor | None, axes: str) -> Tensor:
        if theirs is None or own is None:
            raise NotApplicableError("its scores are not a product of q and k")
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
        in_prompt = torch.arange(tokens.past, tokens.slots, device="cpu") < tokens.prompt
        return tokens.real[:, tokens.past :] & in_prompt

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
