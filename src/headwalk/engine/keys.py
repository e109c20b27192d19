"""Questions about a call's keys that an edit or an experiment asks before it acts."""

from dataclasses import replace

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from headwalk.engine.reductions import ColumnSums
from headwalk.engine.sweep import Sweep
from headwalk.engine.tiles import tiles
from headwalk.geometry.precision import no_autocast
from headwalk.record import Attention


@torch.no_grad()
def key_scores(attention: Attention) -> Float[Tensor, "batch head key"]:
    """The mean attention that each key receives from the real rows."""
    rows, sweep = attention.visibility.query_real, Sweep(attention)
    with no_autocast(attention.device):
        columns = sweep.add(ColumnSums(attention, rows))
        sweep.run()
    return columns.sums / rows.sum(-1).clamp(min=1).to(columns.sums)[:, None, None]


def sees_any(attention: Attention, keys: Bool[Tensor, "batch key"]) -> Bool[Tensor, "batch row_head query"]:
    """On the CPU: the rows whose softmax takes in at least one of these keys."""
    visibility = attention.visibility
    if visibility.irregular is None and not attention.masked:
        return (replace(visibility, key_real=visibility.key_real & keys).edge_counts > 0)[:, None]
    keys = keys.to(attention.device)
    seen = torch.zeros(attention.shape[:3], dtype=torch.bool, device=attention.device)
    for tile in tiles(attention):
        seen[tile.batch, :, tile.rows] = (tile.allowed & keys[tile.batch, None, None, tile.keys]).any(-1)
    seen = seen.cpu()
    return seen[:, :1] if (seen == seen[:, :1]).all() else seen
