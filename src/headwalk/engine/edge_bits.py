"""A call's masked and dropped edges in the form that the fused kernels read: one bit for each edge set."""

import torch
from jaxtyping import Int
from torch import Tensor

from headwalk.record import Attention

# An edge is masked where its row and its key share one of the low bits, and dropped where they share a higher one.
SETS_OF_A_KIND = 15
MASKED_BITS = 2**SETS_OF_A_KIND - 1


def fits_in_bits(attention: Attention) -> bool:
    return max(len(attention.masked), len(attention.dropped)) <= SETS_OF_A_KIND


def edge_bits(attention: Attention) -> tuple[Int[Tensor, "batch head query"], Int[Tensor, "batch key"]]:
    batch, heads, queries, keys = attention.shape
    by_row = torch.zeros(batch, heads, queries, dtype=torch.int32, device=attention.device)
    by_key = by_row.new_zeros(batch, keys)
    for bit, edges in (*enumerate(attention.masked), *enumerate(attention.dropped, SETS_OF_A_KIND)):
        by_row.add_(edges.rows, alpha=2**bit)
        by_key.add_(edges.keys, alpha=2**bit)
    return by_row, by_key
