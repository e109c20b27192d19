"""Questions about a call's keys that an edit or an experiment asks before it acts."""

from dataclasses import replace

from jaxtyping import Bool
from torch import Tensor

from headwalk.engine.reductions import zeros
from headwalk.engine.tiles import tiles
from headwalk.record import Attention, AttentionCall, EdgeSet, Rewrite, upload


def only_keys(call: AttentionCall, keys: Bool[Tensor, "batch key"], layer: int) -> AttentionCall:
    """The record of what these keys alone contribute. Nothing is renormalised."""
    attention = call.attention
    rows = call.attention.visibility.query_real[:, None]
    if attention.pattern_rewrites:
        # Those must go on seeing whole rows, and `dropped` would act before them.
        last = Rewrite(
            "keys=",
            layer,
            lambda pattern, chosen, tile: pattern.masked_fill(chosen, 0),
            EdgeSet(rows, ~keys),
            call.query_positions,
            call.key_positions,
        )
        attention = replace(attention, pattern_rewrites=(*attention.pattern_rewrites, last))
    else:
        others = EdgeSet(upload(rows, attention.device), upload(~keys, attention.device))
        attention = replace(attention, dropped=(*attention.dropped, others))
    return replace(call, attention=attention, output=None, z=None)


def sees_any(attention: Attention, keys: Bool[Tensor, "batch key"]) -> Bool[Tensor, "batch row_head query"]:
    """On the CPU: the rows whose softmax takes in at least one of these keys."""
    visibility = attention.visibility
    if not attention.features & {"irregular_counts", "masked", "score_rewrites"}:
        return (replace(visibility, key_real=visibility.key_real & keys).edge_counts > 0)[:, None]
    batch, heads, queries, _ = attention.shape
    keys = keys.to(attention.device)
    counts = zeros(attention, batch, queries, heads)
    for tile in tiles(attention):
        hits = (tile.allowed & tile.of_keys(keys)[:, None, None]).sum(-1)
        tile.add_to_rows(counts, hits.mT.to(counts).expand(-1, -1, heads))
    seen = counts.mT.cpu() > 0
    return seen[:, :1] if (seen == seen[:, :1]).all() else seen
