"""An edit and two statistics as a user writes them."""

import torch

import headwalk as hw


class BoostSpan(hw.Edit):
    def scores(self, scores, tile):
        return scores + 2.0 * ((tile.key_positions >= 5) & (tile.key_positions < 8))[:, None, None]


class LookBack(hw.Statistic):
    def update(self, connection):
        rows = connection.query_mask
        total = torch.zeros(len(rows), connection.n_heads, device=rows.device)
        for tile in connection.tiles():
            gap = tile.query_positions[:, :, None] - tile.key_positions[:, None]
            total[tile.batch] += (tile.pattern * gap[:, None]).sum((2, 3))
        return {"look_back": total / rows.sum(-1, keepdim=True)}


class WholePattern(hw.Statistic):
    def update(self, connection):
        return {"self_attention": connection.pattern().diagonal(dim1=2, dim2=3).mean(-1)}
