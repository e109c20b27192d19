"""Facts about a layer's mask and scores that need no softmax."""

from dataclasses import replace

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from headwalk.engine.reductions import zeros
from headwalk.engine.sparse import edge_weights, scaled_scores
from headwalk.engine.tiles import tiles
from headwalk.engine.uniform import mask_sums
from headwalk.errors import NotApplicableError
from headwalk.record import Attention


def rows_seeing(
    attention: Attention, rows: Bool[Tensor, "batch query"]
) -> Float[Tensor, "batch mask_head key"]:
    """How many of these rows the model's own mask lets see each key. `rows` is on the CPU."""
    return mask_sums(attention, rows[:, None].float(), is_spread=False)[:, 0]


def highest_scores(attention: Attention) -> Float[Tensor, "batch head query"]:
    """Each row's largest visible score, before any soft cap. A row with no key has the lowest finite number."""
    batch, heads, queries, _ = attention.shape
    lowest = torch.finfo(attention.dtype).min
    highest = zeros(attention, batch, queries, heads).fill_(lowest)
    if (edges := attention.edges) is not None:
        scores = scaled_scores(attention)
        rows = (edges.inputs * queries + edges.receivers)[:, None].expand_as(scores)
        highest.view(-1, heads).scatter_reduce_(
            0, rows, scores.where(edge_weights(attention).allowed, lowest), "amax"
        )
        return highest.mT
    if attention.softcap is not None:
        # Edits and hooks change the scores after the cap.
        attention = replace(
            attention, softcap=None, given_scores=None, row_scale=None, block_scores=None, score_rewrites=()
        )
    if attention.q is None and attention.given_scores is None:
        raise NotApplicableError("its host shows the scores only after a soft cap or the softmax")
    for tile in tiles(attention):
        tile.raise_rows(highest, tile.scores.amax(-1).mT)
    return highest.mT
