"""Lines a captured call up with a running one, token by token, however each was padded or packed."""

from dataclasses import dataclass, replace
from functools import cached_property

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from headwalk.engine.attending import HeadResults, Values
from headwalk.engine.dense import written_out
from headwalk.engine.routing import head_results
from headwalk.errors import InputError, NotApplicableError
from headwalk.record import Attention, AttentionCall, EdgeSet, Tokens, upload
from headwalk.record.flat import compact, moved, of_inputs
from headwalk.transport.precision import no_autocast


def unequal_lengths(number: int, length: int, of_source: int) -> str:
    return (
        f"Input {number} has {length} tokens, but its source has {of_source}. A patch goes token by token, so the two "
        "need the same length."
    )


@dataclass(frozen=True, eq=False)
class _Slots:
    """For each slot of the running call, the row and the slot of the same token in the source."""

    rows: Int[Tensor, "batch slot"]
    slots: Int[Tensor, "batch slot"]
    is_identity: bool

    @classmethod
    def between(cls, source: Tokens, tokens: Tokens, first: int) -> "_Slots":
        pairs = zip(
            tokens.input_numbers, tokens.prompt_lengths.tolist(), source.real.sum(-1).tolist(), strict=True
        )
        if unequal := [pair for pair in pairs if pair[1] != pair[2]]:
            raise InputError(unequal_lengths(*unequal[0]))
        rows = tokens.by_input(
            lambda own: torch.arange(own.size, device="cpu")[:, None].expand(own.real.shape)
        )
        in_order = source.real.sort(dim=1, descending=True, stable=True).indices
        # Padding and generated tokens get some real slot. No patched row reads them.
        slots = in_order[rows, tokens.positions.clamp(min=0).minimum(source.real.sum(-1)[rows] - 1)]
        is_identity = not first and tokens.packing is None and torch.equal(source.real, tokens.real)
        return cls(rows[:, first:], slots[:, first:], is_identity)

    def of(self, table: Tensor, dim: int) -> Tensor:
        if self.is_identity:
            return table
        rows, slots = upload(self.rows % len(table), table.device), upload(self.slots, table.device)
        return table.movedim(dim, 1)[rows, slots].movedim(1, dim)


def _same_inputs(source: AttentionCall, tokens: Tokens) -> AttentionCall:
    """Row by row; or, where a run's inputs come a batch at a time, those of this batch."""
    size, numbers = source.tokens.size, tokens.input_numbers
    if size == len(numbers):
        return source
    if tokens.numbers is None or tokens.roster.size not in (None, size) or max(numbers) >= size:
        raise InputError(
            f"The source holds {size} inputs, but there are {tokens.roster.size or f'at least {max(numbers) + 1}'} "
            f"{tokens.roster.unit}. Patch needs one source for each. source.select(batch=[...]) picks or repeats rows."
        )
    return of_inputs(written_out(source), numbers)


class Alignment:
    """The source's q, k, v, z and attention in the layout of `call`. Making it checks that the two match."""

    def __init__(self, source: AttentionCall, call: AttentionCall) -> None:
        source, self._call = _same_inputs(source, call.tokens), call
        if source.attention.device != call.attention.device:
            source = moved(written_out(source), call.attention.device)
        self._source = source
        self._rows = _Slots.between(source.tokens, call.tokens, call.tokens.past)
        self._keys = _Slots.between(source.key_tokens, call.key_tokens, call.first_key_slot)

    def _factor(self, name: str, slots: _Slots) -> Tensor:
        theirs, own = getattr(self._source.attention, name), getattr(self._call.attention, name)
        if theirs is None or own is None:
            raise NotApplicableError("its scores are not a product of q and k")
        self._require_same_rotation()
        return slots.of(theirs, 2).to(own.dtype)

    def _require_same_rotation(self) -> None:
        tokens, theirs = self._call.tokens, self._source.tokens.rotation
        if theirs is None or tokens.rotation is None:
            return
        theirs = self._rows.of(theirs, 1)
        if len(moved := ((theirs != tokens.rotation) & self.prompt_rows).nonzero()):
            at = tuple(moved[0].tolist())
            raise NotApplicableError(
                f"the model rotates q and k by position, and token {int(tokens.positions[at])} ran at position "
                f"{int(tokens.rotation[at])} here but at {int(theirs[at])} in the source. Pad on the right, or give "
                "left-padded calls position_ids=(attention_mask.cumsum(-1) - 1).clamp(min=0), as generate does"
            )

    @property
    def q(self) -> Float[Tensor, "batch head query d_key"]:
        return self._factor("q", self._rows)

    @property
    def k(self) -> Float[Tensor, "batch group key d_key"]:
        return self._factor("k", self._keys)

    @property
    def v(self) -> Values:
        return self._keys.of(self._source.v, 2).to(self._call.v.dtype)

    @property
    def z(self) -> HeadResults:
        with no_autocast(self._source.attention.device):
            return self._rows.of(head_results(self._source) if self._source.z is None else self._source.z, 1)

    def _pairs(self, table: Tensor | None) -> Tensor | None:
        if table is None or (self._rows.is_identity and self._keys.is_identity):
            return table
        part = compact(table).expand(-1, -1, *table.shape[2:])
        rows, queries, keys = (
            upload(t, table.device) for t in (self._rows.rows % len(part), self._rows.slots, self._keys.slots)
        )
        pairs = part.movedim(1, -1)[rows[:, :, None], queries[:, :, None], keys[:, None]].movedim(-1, 1)
        return pairs.expand(-1, table.shape[1], -1, -1)

    @cached_property
    def prompt_rows(self) -> Bool[Tensor, "batch query"]:
        """The rows that the source has: not those of generated tokens."""
        tokens = self._call.tokens
        return tokens.real[:, tokens.past :] & (
            torch.arange(tokens.past, tokens.slots, device="cpu") < tokens.prompt
        )

    def _has_same_edges(self) -> bool:
        theirs, own = self._source.attention, self._call.attention
        if own.edges is not None:
            ends = [
                torch.stack([a.edges.inputs, a.edges.receivers, a.edges.senders])
                for a in (theirs, own)
                if a.edges is not None
            ]
            return len(ends) == 2 and torch.equal(*ends)
        counts = self._rows.of(theirs.visibility.edge_counts, 1)
        if (counts != own.visibility.edge_counts)[self.prompt_rows].any():
            return False
        if theirs.visibility.irregular is None and own.visibility.irregular is None:
            return True
        lent, allowed = (
            a.visibility.allowed(slice(None), slice(0, a.shape[2]), slice(0, a.shape[3]), own.device)
            for a in (theirs, own)
        )
        lacking = allowed & ~self._pairs(lent)  # type: ignore[operator]
        return not (lacking & upload(self.prompt_rows, own.device)[:, None, :, None]).any()

    @cached_property
    def attention(self) -> Attention:
        """The source's recipe, under the running call's visibility."""
        if not self._has_same_edges():
            raise NotApplicableError(
                "the source has other edges (another mask or graph, or its edges in another order), so its pattern "
                "does not fit"
            )
        theirs, own = written_out(self._source).attention, self._call.attention

        def edges(old: EdgeSet) -> EdgeSet:
            return EdgeSet(self._rows.of(old.rows, 2), self._keys.of(old.keys, 1), old.takes_whole_heads)

        by_token = {"q": self._rows, "k": self._keys, "row_scale": self._rows}
        lined_up = {
            n: slots.of(part, 2) for n, slots in by_token.items() if (part := getattr(theirs, n)) is not None
        }
        return replace(
            theirs,
            visibility=own.visibility,
            masked=tuple(map(edges, theirs.masked)),
            dropped=tuple(map(edges, theirs.dropped)),
            **lined_up,  # type: ignore[arg-type]
            **{
                name: self._pairs(getattr(theirs, name)) for name in ("bias", "given_scores", "given_pattern")
            },  # type: ignore[arg-type]
        )
