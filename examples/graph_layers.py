"""Attention layers that PyG does not ship, made visible to headwalk through its two adapters.

Run this file to profile both on random graphs.
"""

import torch
from torch import Tensor, nn
from torch_geometric.data import Data
from torch_geometric.utils import erdos_renyi_graph, to_dense_adj, to_dense_batch

import headwalk as hw


class GatedAttention(nn.Module):
    """GRIT-style: a gate on each pair gives its score and adds to its value. `gated=False` is a dot product."""

    def __init__(self, width: int, heads: int, pair_width: int, gated: bool = True) -> None:
        super().__init__()
        self.gated, self.split = gated, (heads, width // heads)
        self.q, self.k, self.v, self.o = (nn.Linear(width, width) for _ in range(4))
        self.pair = nn.Linear(pair_width, 2 * width if gated else heads)
        if gated:
            self.score = nn.Parameter(torch.randn(self.split) * self.split[1] ** -0.5)
            self.carry = nn.Parameter(torch.randn(*self.split, self.split[1]) * self.split[1] ** -0.5)
        self.attend = hw.EdgeAttention(*self.split, value=self.v, output=self.o)

    def forward(self, x: Tensor, pair_index: Tensor, pair_state: Tensor) -> Tensor:
        q, k, v = (layer(x).unflatten(-1, self.split) for layer in (self.q, self.k, self.v))
        q, k = q.index_select(0, pair_index[1]), k.index_select(0, pair_index[0])
        if not self.gated:
            scores = (q * k).sum(-1) / self.split[1] ** 0.5 + self.pair(pair_state)
            return self.o(self.attend(scores, v, pair_index).flatten(1))
        weight, bias = self.pair(pair_state).unflatten(-1, (2, *self.split)).unbind(1)
        product = (q + k) * weight
        gate = (product * (product.abs() + 1e-6).rsqrt() + bias).relu()
        scores, carried = (
            (gate * self.score).sum(-1).clamp(-5, 5),
            torch.einsum("ehk,hkl->ehl", gate, self.carry),
        )
        return self.o(self.attend(scores, v, pair_index, edge_values=carried).flatten(1))


class BiasedAttention(nn.Module):
    """Graphormer-style: dot products over all pairs, plus a learned bias for each hop distance."""

    def __init__(self, width: int, heads: int, max_hops: int = 4) -> None:
        super().__init__()
        self.split, self.max_hops = (heads, width // heads), max_hops
        self.q, self.k, self.v, self.o = (nn.Linear(width, width) for _ in range(4))
        self.by_distance = nn.Embedding(max_hops + 2, heads)
        self.attend = hw.DenseAttention(*self.split, value=self.v, output=self.o)

    def forward(self, x: Tensor, edge_index: Tensor, batch: Tensor) -> Tensor:
        (x, mask), links = to_dense_batch(x, batch), to_dense_adj(edge_index, batch)
        reached, hops = torch.eye(x.shape[1]).expand_as(links), torch.zeros_like(links)
        for _ in range(self.max_hops + 1):
            hops, reached = hops + (reached == 0), reached + reached @ links
        q, k, v = (layer(x).unflatten(-1, self.split) for layer in (self.q, self.k, self.v))
        scores = torch.einsum("bihk,bjhk->bhij", q, k) / self.split[1] ** 0.5 + self.by_distance(
            hops.long()
        ).movedim(-1, 1)
        return self.o(self.attend(scores, v, mask).flatten(2))[mask]


if __name__ == "__main__":
    torch.manual_seed(0)
    graphs = [
        Data(torch.randn(n, 32), edges, torch.randn(edges.shape[1], 8))
        for n in (12, 20, 16)
        for edges in [erdos_renyi_graph(n, 0.4)]
    ]
    print(hw.profile(BiasedAttention(32, 4), graphs), end="\n\n")
    print(
        hw.profile(
            GatedAttention(32, 4, 8),
            graphs,
            stats=[hw.Sinks(), hw.Bounds()],
            forward=lambda layer, b: layer(b.x, b.edge_index, b.edge_attr),
        )
    )
