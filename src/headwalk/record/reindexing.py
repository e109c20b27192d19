"""The same call in another layout: some of its rows, some of its inputs, unpacked, or joined with later steps.

Each of these is an index or two handed to `take`, which finds the tensors by their axes. What is written out here is
only what an index cannot express. `Visibility` is a band and not a table, and `Tokens` counts its slots, so each new
layout has to say what becomes of those two.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from jaxtyping import Bool, Int
from torch import Tensor
from torch.nn.functional import pad

from headwalk.record.attention import Attention, Rewrite
from headwalk.record.axes import TOKEN_AXES, Handlers, as_it_is, as_saved, map_tensors, take
from headwalk.record.call import AttentionCall
from headwalk.record.edge_lists import EdgeList
from headwalk.record.inputs import Packing
from headwalk.record.tables import TokenIndex, compact, upload
from headwalk.record.tokens import Tokens
from headwalk.record.visibility import Visibility


class ChosenRows(TokenIndex):
    """Each input's chosen queries, in order and side by side, so that work on them is linear in the keys.

    An input that has fewer than another is padded. On the CPU.
    """

    def __init__(self, queries: Int[Tensor, "batch row"], real: Bool[Tensor, "batch row"]) -> None:
        super().__init__(torch.arange(len(queries), device="cpu")[:, None], queries)
        self.queries = queries
        self.real = real
        # Layers that share a visibility go on sharing one.
        self._visibilities: dict[Visibility, Visibility] = {}

    @classmethod
    def where(cls, chosen: Bool[Tensor, "batch query"]) -> "ChosenRows":
        width = max(1, int(chosen.sum(-1).max()))
        queries = chosen.sort(dim=1, descending=True, stable=True).indices[:, :width]
        real = chosen.gather(1, queries)
        return cls((queries * real).cummax(1).values, real)

    def attention(self, whole: Attention) -> Attention:
        return take(whole, {"query": self}, {Visibility: self._visibility})

    def call(self, whole: AttentionCall) -> AttentionCall:
        """For a dense layer with one input in each row. What the keys need stays whole, such as `x` and `tokens`."""
        handlers: Handlers = {Visibility: self._visibility}
        return take(whole, {"query": self}, handlers, rows=self, residual=None, query_state=None)

    def _visibility(self, whole: Visibility) -> Visibility:
        if whole not in self._visibilities:
            real = self.real & self.of(whole.query_real)
            self._visibilities[whole] = take(
                whole,
                {"query": self},
                query_real=real,
                own_keys=self.of(whole.own),
                irregular_counts=None if whole.irregular is None else self.of(whole.edge_counts) * real,
            )
        return self._visibilities[whole]


def unpacked(call: AttentionCall, documents: Packing | None = None) -> AttentionCall:
    """A call on packed rows as a padded batch with one document in each row: all of them, or just these."""
    if call.tokens.packing is None:
        return call
    tokens = call.tokens.apart if documents is None else call.tokens.of_documents(documents)
    documents = documents or call.tokens.packing
    index = documents.index
    indices: dict[str, Any] = dict.fromkeys(TOKEN_AXES, index)
    real = tokens.real

    def visibility(packed: Visibility) -> Visibility:
        """Layers that share one go on sharing one."""
        if packed not in tokens.choices:
            counts = None if packed.irregular_counts is None else index.of(packed.edge_counts) * real
            tokens.choices[packed] = take(
                packed, indices, query_real=real, key_real=real, irregular_counts=counts, packing=None
            )
        return tokens.choices[packed]

    def rewrite(packed: Rewrite) -> Rewrite:
        """Past a document's end its last token repeats, and an edit's method must see that as padding."""
        edges = take(packed.edges, indices, rows=index.of(packed.edges.rows, 2) & real[:, None])
        positions = tokens.positions
        return take(
            packed,
            indices,
            handlers,
            keeps_gradients=True,
            edges=edges,
            query_positions=positions,
            key_positions=positions,
        )

    handlers: dict[type, Any] = {Visibility: visibility, Rewrite: rewrite, Tokens: lambda packed: tokens}
    if call.attention.edges is not None:
        edges, indices["edge"] = call.attention.edges.of_documents(documents)
        handlers[EdgeList] = lambda packed: edges
    return take(call, indices, handlers, keeps_gradients=True, describe_edges=None)


def of_inputs(call: AttentionCall, rows: list[int]) -> AttentionCall:
    """These rows of a captured call, in this order. Its recipe must have no function in it."""
    chosen = torch.tensor(rows, device="cpu")
    indices = {"batch": chosen}
    handlers: dict[type, Any] = {}
    if (edges := call.attention.edges) is not None:
        inputs, indices["edge"] = (edges.inputs == upload(chosen, edges.inputs.device)[:, None]).nonzero().T
        handlers[EdgeList] = lambda old: take(old, indices, inputs=inputs)
    return take(as_saved(call), indices, handlers, read_qk=call.read_qk)


def moved(call: AttentionCall, device: torch.device) -> AttentionCall:
    """Such a call on another device. The tables that are always on the CPU stay there."""

    def move(table: Tensor, *_: Any) -> Tensor:
        return compact(table).to(device).expand(table.shape)

    def visibility(old: Visibility) -> Visibility:
        return old if old.irregular is None else replace(old, irregular=move(old.irregular))

    handlers: Handlers = {Tokens: as_it_is, Visibility: visibility}
    return map_tensors(as_saved(call), move, handlers=handlers, read_qk=call.read_qk)


def joined_tokens(steps: Sequence[Tokens]) -> Tokens:
    """Consecutive decoding steps, each of one token, as the tokens of one call."""
    ended = None
    if (last := steps[-1].ended) is not None:
        ended = torch.cat([torch.zeros_like(last) if step.ended is None else step.ended for step in steps], 1)
    return replace(steps[-1], new=len(steps), ended=ended, by_step=True)


def joined_visibility(steps: Sequence[Visibility], slots: Sequence[range]) -> Visibility:
    """Such steps as the rows of one call: a band if they make one, and otherwise a mask.

    `slots` are those of each step's keys. In cross-attention they are the same for all.
    """
    first, stop = slots[0].start, slots[-1].stop
    query_real = torch.cat([step.query_real for step in steps], 1)
    key_real = query_real.new_zeros(len(query_real), stop - first)
    # How many keys each step's band holds, and whether every band goes back to the first key.
    reaches, sees_all = [], True
    for step, own in zip(steps, slots, strict=True):
        key_real[:, own.start - first : own.stop - first] |= step.key_real
        reach = len(own) if step.before is None else min(len(own), step.before + 1)
        reaches.append(reach)
        sees_all &= own.stop - reach == first
    is_cross = slots[0] == slots[-1] and (len(steps) > 1 or steps[0].after is None)
    after = None if is_cross else 0
    band = Visibility(query_real, key_real, None if sees_all else max(reaches) - 1, after)
    masks = [step.irregular for step in steps if step.irregular is not None]
    if sees_all and not masks:
        return band
    counts = torch.cat([step.edge_counts for step in steps], 1)
    if not masks and torch.equal(band.edge_counts, counts):
        return band
    device = masks[0].device if masks else counts.device
    heads = max((mask.shape[1] for mask in masks), default=1)
    rows = []
    for step, own in zip(steps, slots, strict=True):
        allowed = step.allowed(slice(None), slice(0, 1), slice(0, len(own)), device)
        rows.append(pad(allowed, (own.start - first, stop - own.stop)).expand(-1, heads, -1, -1))
    return Visibility(query_real, key_real, None, after, torch.cat(rows, 2), counts)
