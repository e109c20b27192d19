"""What watching a heterogeneous GATv2 costs as its edges grow, given as lists and as sparse matrices.

And what it costs in memory to batch one large graph with many small ones.
"""

from collections.abc import Callable
from contextlib import nullcontext

import torch
from harness import in_fresh_process, machine, peak_mib, time_ratios
from torch_geometric.data import Batch, Data, HeteroData
from torch_geometric.nn import GATv2Conv, HeteroConv
from torch_geometric.nn.models import GAT
from torch_geometric.transforms import ToSparseTensor

import headwalk as hw

RELATIONS = [("user", "rates", "film"), ("film", "rated_by", "user")]


class Model(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.layers = torch.nn.ModuleList(
            HeteroConv({relation: GATv2Conv(64, 16, 4, add_self_loops=False) for relation in RELATIONS})
            for _ in range(2)
        )

    def forward(self, data: HeteroData) -> dict:
        x, edges = data.x_dict, data.collect("adj_t" if "adj_t" in data else "edge_index")
        for layer in self.layers:
            x = layer(x, edges)
        return x


def runner(edges: int, as_matrix: bool, watched: bool) -> Callable[[], object]:
    torch.manual_seed(0)
    counts = {"user": edges // 10, "film": edges // 20}
    data, model = HeteroData({kind: {"x": torch.randn(n, 64)} for kind, n in counts.items()}), Model().eval()
    ends = torch.stack([torch.randint(n, (edges,)) for n in counts.values()]).unique(dim=1)
    data[RELATIONS[0]].edge_index, data[RELATIONS[1]].edge_index = ends, ends.flip(0)
    data = ToSparseTensor()(data) if as_matrix else data

    @torch.no_grad()
    def run() -> object:
        with hw.watch(model, stats=[hw.Sinks(), hw.Walk(), hw.Transport()]) if watched else nullcontext():
            return model(data)

    return run


def memory(*case: int) -> float:
    runner(1000, *case[1:])()
    return peak_mib(runner(*case))


@torch.no_grad()
def uneven_memory(nodes: int) -> float:
    """Half of the nodes are in one graph, and the rest in graphs of ten."""
    torch.manual_seed(0)
    model = GAT(64, 64, num_layers=2, heads=4, v2=True).eval()

    def watch(sizes: list[int]) -> None:
        data = Batch.from_data_list([Data(torch.randn(n, 64), torch.randint(n, (2, 5 * n))) for n in sizes])
        with hw.watch(model, stats=[hw.Sinks(), hw.Walk(), hw.Transport()]):
            model(data.x, data.edge_index, batch=data.batch)

    watch([10])
    return peak_mib(lambda: watch([nodes // 2] + [10] * (nodes // 20)))


def main() -> None:
    print(machine())
    for as_matrix in (False, True):
        for edges in (1_000, 80_000, 320_000):
            seconds, ratios = time_ratios(
                runner(edges, as_matrix, False), {"": runner(edges, as_matrix, True)}, 3
            )
            plain, watched = (in_fresh_process(memory, edges, as_matrix, is_on) for is_on in (False, True))
            print(
                f"{edges:,} edges a relation, as a {'matrix' if as_matrix else 'list'}: plain {seconds:.3f} s, watched "
                f"{ratios['']:.2f}x; peak {plain:.0f} and {watched:.0f} MiB"
            )
    for nodes in (400, 4_000, 40_000):
        print(f"{nodes:,} nodes in uneven graphs: peak {in_fresh_process(uneven_memory, nodes):.0f} MiB")


if __name__ == "__main__":
    main()
