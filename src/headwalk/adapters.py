"""Two parameter-free modules that make a user's own attention layer visible to headwalk.

The layer computes its scores in any way it likes, and hands them over for the softmax and the sum.
"""

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor, nn
from torch.nn.functional import dropout

from headwalk._typing import checked
from headwalk.engine.sparse import grouped_log_softmax
from headwalk.errors import InputError


class Adapter(nn.Module):
    def __init__(
        self, heads: int, d_head: int, value: nn.Module | None, output: nn.Module | None, dropout: float
    ) -> None:
        super().__init__()
        if min(heads, d_head) < 1 or not 0 <= dropout < 1:
            raise InputError("heads and d_head are at least 1, and dropout is from 0 to below 1.")
        self.heads = heads
        self.d_head = d_head
        self.dropout = dropout
        # In a tuple, so that they stay the parent's modules and its state_dict does not change.
        self.projections = value, output

    def _require(self, name: str, tensor: Tensor, *shape: int) -> None:
        if tensor.shape != shape:
            raise InputError(
                f"{type(self).__name__} needs {name} of shape {list(shape)}, not {list(tensor.shape)}."
            )


class DenseAttention(Adapter):
    """Self-attention over all pairs. Call it with `scores`, `values` and, for a padded batch, `mask`.

    Args:
        value: The layer's linear value projection, and `output` its output projection. With both,
            transports and energies work too.
    """

    @checked
    def __init__(
        self,
        heads: int,
        d_head: int,
        *,
        value: nn.Module | None = None,
        output: nn.Module | None = None,
        dropout: float = 0.0,
    ) -> None:
        super().__init__(heads, d_head, value, output, dropout)

    def forward(
        self,
        scores: Float[Tensor, "..."],
        values: Float[Tensor, "..."],
        mask: Bool[Tensor, "..."] | None = None,
    ) -> Tensor:
        """Scores `[batch, head, query, key]` are -inf where there is no edge. Values and the result are
        `[batch, pos, head, d_head]`. The mask `[batch, pos]` is True at real tokens."""
        batch = len(scores)
        tokens = scores.shape[-1]
        self._require("scores", scores, batch, self.heads, tokens, tokens)
        self._require("values", values, batch, tokens, self.heads, self.d_head)
        hidden = scores == -torch.inf
        if mask is not None:
            self._require("mask", mask, batch, tokens)
            hidden = hidden | ~mask[:, None, None]
        pattern = scores.masked_fill(hidden, torch.finfo(scores.dtype).min).softmax(-1).masked_fill(hidden, 0)
        return (dropout(pattern, self.dropout, self.training) @ values.transpose(1, 2)).transpose(1, 2)


class EdgeAttention(Adapter):
    """Attention along an edge list. Call it with `scores`, `values` and `edge_index`.

    Args:
        value, output: As for `DenseAttention`.
        descriptor_size: The width of the `descriptor` that each call gives for `CrossHeadRouting`.
    """

    @checked
    def __init__(
        self,
        heads: int,
        d_head: int,
        *,
        value: nn.Module | None = None,
        output: nn.Module | None = None,
        dropout: float = 0.0,
        descriptor_size: int = 0,
    ) -> None:
        super().__init__(heads, d_head, value, output, dropout)
        self.descriptor_size = descriptor_size

    def forward(
        self,
        scores: Float[Tensor, "..."],
        values: Float[Tensor, "..."],
        edge_index: Int[Tensor, "..."],
        edge_values: Float[Tensor, "..."] | None = None,
        descriptor: Float[Tensor, "..."] | None = None,
        receivers: int | None = None,
    ) -> Tensor:
        """Scores are `[edge, head]`, and `edge_index` holds senders, then receivers. Values and the result are
        `[node, head, d_head]`. An edge adds its `edge_values`, `[edge, head, d_head]`, to its sender's.
        Where the receivers are another set of nodes than the senders, `receivers` says how many there are."""
        edges = edge_index.shape[-1]
        for name, tensor, shape in (
            ("edge_index", edge_index, (2, edges)),
            ("scores", scores, (edges, self.heads)),
            ("values", values, (len(values), self.heads, self.d_head)),
            ("edge_values", edge_values, (edges, self.heads, self.d_head)),
            ("descriptor", descriptor, (edges, self.descriptor_size)),
        ):
            if tensor is not None:
                self._require(name, tensor, *shape)
        senders, rows = edge_index
        count = len(values) if receivers is None else receivers
        pattern = grouped_log_softmax(scores, rows, count)[0].exp()
        sent = values[senders] if edge_values is None else values[senders] + edge_values
        messages = dropout(pattern, self.dropout, self.training)[..., None] * sent
        return messages.new_zeros(count, *values.shape[1:]).index_add(0, rows, messages)
