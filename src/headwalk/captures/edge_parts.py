"""The parts that raise and lower each edge's score most, for the explorer.

These are `explain_score(..., against="mean")`, summed over one side at a time. So the table of pairs is never made: a
query's part meets the whole key, and a key's part the whole query. No ranking serves several edges, as one does for
what they write, so a long input gets parts only for each query's strongest keys.
"""

from collections.abc import Iterator, Mapping
from itertools import repeat
from typing import NamedTuple

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor
from torch.nn.functional import one_hot, pad

from headwalk.captures import Connection
from headwalk.captures.origin import unchanged_host
from headwalk.captures.scores import POSITION_BIAS, ScoreParts, TokenParts
from headwalk.captures.stream import stream_of
from headwalk.errors import HeadwalkError, NotApplicableError
from headwalk.record import upload
from headwalk.transport.ov import per_head
from headwalk.transport.precision import no_autocast

# Of the highest parts, and as many of the lowest.
TOP_PARTS = 3
_EDGES_PER_HEAD = 600
_FEWEST_KEYS = 3
_TOKENS_AT_ONCE = 32
# Multiplications, over which a CPU core takes about half a minute; and the numbers in one layer's parts of q and k.
_MOST_WORK_UNASKED = 6e11
_MOST_HELD_UNASKED = 2**28


class EdgeParts(NamedTuple):
    """For one layer and input. The edges are listed by head, and then by query. Side 0 is the query's."""

    names: list[str]
    # A row has no edges listed if an edit or a hook has changed its scores.
    counts: Int[Tensor, "head query"]
    keys: Int[Tensor, "edge"]
    # The score less its row's mean, which all of either side's parts sum to.
    leads: Float[Tensor, "edge"]
    # The highest parts and the lowest, in falling order.
    parts: Int[Tensor, "edge 2 extreme"]
    values: Float[Tensor, "edge 2 extreme"]
    # If so, these are of the scores before the cap.
    is_soft_capped: bool


def keys_per_query(tokens: int) -> int:
    return min(tokens, max(_FEWEST_KEYS, _EDGES_PER_HEAD // tokens))


class _Keys(NamedTuple):
    """All of an input's real tokens, as keys."""

    slots: Int[Tensor, "key"]
    parts: Float[Tensor, "head key part d_head"]
    whole: Float[Tensor, "head key d_head"]
    holds: Bool[Tensor, "head key"]


class _Leads(NamedTuple):
    """For some queries' strongest keys, what each part gives one beyond what it gives the row's mean."""

    keys: Int[Tensor, "head query chosen"]
    is_listed: Bool[Tensor, "head query chosen"]
    values: Float[Tensor, "head query chosen 2 any_part"]


def _leads(split: ScoreParts, slots: Int[Tensor, "query"], queries: TokenParts, keys: _Keys) -> _Leads:
    rows = split.formula.rows(slice(int(slots[0]), int(slots[-1]) + 1))

    def of_real(table: Tensor) -> Tensor:
        widened = pad(table, (rows.keys.start, max(0, int(keys.slots[-1]) + 1 - rows.keys.stop)))
        return widened[:, upload(slots - slots[0], table.device)][:, :, upload(keys.slots, table.device)]

    seen, q = of_real(rows.seen), queries.q.transpose(0, 1)
    row_holds = queries.q_holds.T & (of_real(rows.holds) & keys.holds[:, None] | ~seen).all(2)
    by_key_part = (q.sum(2) @ keys.parts.flatten(1, 2).mT).unflatten(2, keys.parts.shape[1:3])
    if rows.position_bias is not None:
        bias = of_real(rows.position_bias).to(q).where(seen, 0)
        by_key_part = torch.cat([by_key_part, bias[..., None]], 3)
    chosen = by_key_part.sum(3).masked_fill(~seen, -torch.inf).topk(keys_per_query(len(keys.slots))).indices
    shares = seen.to(q) / seen.sum(2, keepdim=True)
    weights = one_hot(chosen, len(keys.slots)).to(q) - shares[:, :, None]
    of_key = weights @ by_key_part
    of_query = torch.einsum("hqck,hke->hqce", weights, keys.whole) @ q.mT
    # A position bias is the last part of both sides.
    of_query = torch.cat([of_query, of_key[..., q.shape[2] :]], 3)
    return _Leads(chosen, seen.gather(2, chosen) & row_holds[:, :, None], torch.stack([of_query, of_key], 3))


def _of_layer(layers: Mapping[int, Connection], layer: int, row: int) -> EdgeParts:
    call, heads = layers[layer]._call, layers[layer].n_heads
    split = ScoreParts(layers, layer, row)
    slots = call.attention.visibility.query_real[row].nonzero()[:, 0]
    pieces = [(some, split.of_tokens(some)) for some in slots.split(_TOKENS_AT_ONCE)]
    k = per_head(torch.cat([piece.k.transpose(0, 1).contiguous() for _, piece in pieces], 1), heads)
    keys = _Keys(slots, k, k.sum(2), torch.cat([piece.k_holds for _, piece in pieces]).T)
    found = [_leads(split, some, piece, keys) for some, piece in pieces]
    chosen, is_listed, values = (torch.cat(tables, 1).cpu() for tables in zip(*found, strict=True))
    values = values[is_listed]
    count = values.shape[2]
    highest = values.topk(min(count, TOP_PARTS)).indices
    lowest = values.scatter(2, highest, torch.inf).topk(
        min(count - highest.shape[2], TOP_PARTS), largest=False
    )
    parts = torch.cat([highest, lowest.indices.flip(2)], 2)
    return EdgeParts(
        names=[*pieces[0][1].names, POSITION_BIAS][:count],
        counts=is_listed.sum(2),
        keys=chosen[is_listed],
        leads=values[:, 0].sum(1),
        parts=parts,
        values=values.gather(2, parts),
        is_soft_capped=call.attention.softcap is not None,
    )


def _why_none(layers: Mapping[int, Connection], row: int, asked: bool | None) -> str | None:
    if asked is False:
        return "They were left out, as asked."
    last = list(layers.values())[-1]
    try:
        stream = stream_of(unchanged_host(last._origin, "query and key weights to split", "scores"))
    except HeadwalkError as error:
        return str(error)
    # The user's own hooks may not expect the few tokens that are run, and the rest of the page needs none.
    except Exception as error:
        return f"Finding the model's senders runs it on a few tokens, which failed: {error!r}."
    length = int(last._call.tokens.real[row].sum())
    work = held = 0
    for own, heads in zip(stream.layers, stream.names.heads, strict=True):
        # No layer after a missing one can be split.
        if own.layer not in layers:
            break
        held = length * heads.start * (own.readers.q.bias.numel() + own.readers.k.bias.numel())
        work += held * (len(own.b_O) + length)
    is_slow = last.v.is_cpu and work > _MOST_WORK_UNASKED
    if asked is None and (is_slow or held > _MOST_HELD_UNASKED):
        return "They would take too much time or memory. Pass parts=True (--parts), or shorten the input."
    return None


def edge_parts(layers: Mapping[int, Connection], row: int, asked: bool | None) -> Iterator[EdgeParts | str]:
    """Each layer's in turn, or a sentence that says why it has none."""
    if reason := _why_none(layers, row, asked):
        yield from repeat(reason, len(layers))
        return
    for layer, connection in layers.items():
        found: EdgeParts | str
        try:
            with no_autocast(connection.v.device):
                found = _of_layer(layers, layer, row)
        except NotApplicableError as error:
            found = f"Here {error}."
        except HeadwalkError as error:
            found = str(error)
        yield found
