"""Attention on an edge list, as graph layers have it.

Each edge has a score, and the softmax runs over the edges into each node. Two nodes may be joined by several edges,
which count as one pair wherever a pattern is shown. Everything here costs time and memory in proportion to the edges.
"""

from collections.abc import Callable
from functools import wraps
from typing import NamedTuple

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from headwalk.record import Attention, EdgeSet
from headwalk.record.edge_lists import EdgeList
from headwalk.record.tables import once_for_each


class Weights(NamedTuple):
    """As a tile's parts of the same names, for each edge or each distinct pair."""

    pattern: Float[Tensor, "n head"]
    log_pattern: Float[Tensor, "n head"]
    allowed: Bool[Tensor, "n head"]
    kept: Bool[Tensor, "n head"]


def _once_for_each_recipe(work: Callable[[Attention], Weights]) -> Callable[[Attention], Weights]:
    """The check, the sweep and the next layer's drift all read them. None may write to them."""
    remembered = once_for_each(work)

    @wraps(work)
    def weights(attention: Attention) -> Weights:
        return work(attention) if torch.is_grad_enabled() else remembered(attention)

    return weights


def grouped_log_softmax(
    scores: Float[Tensor, "n head"], group: Int[Tensor, "n"], groups: int
) -> tuple[Tensor, Tensor]:
    """Each score's log share of its group, and each group's log total."""
    lowest = torch.finfo(scores.dtype).min
    # With the edges innermost, gathering and scattering are several times as fast.
    scores = scores.T.contiguous()
    places = group.expand_as(scores)
    highest = scores.new_full((len(scores), groups), lowest).scatter_reduce(
        1, places, scores.detach(), "amax"
    )
    shifted = (scores - highest.gather(1, places)).clamp(min=lowest)
    log_total = torch.zeros_like(highest).scatter_add(1, places, shifted.exp()).clamp(min=1).log()
    return (shifted - log_total.gather(1, places)).T.contiguous(), (highest + log_total).T.contiguous()


def is_scored(scores: Float[Tensor, "*shape"]) -> Bool[Tensor, "*shape"]:
    """A NaN counts, so that it reaches the check that names it."""
    return ~(scores <= torch.finfo(scores.dtype).min / 2)


def still_kept(kept: Tensor, old: Float[Tensor, "*shape"], new: Float[Tensor, "*shape"]) -> Tensor:
    """An edit that zeroes an entry of the pattern removes that edge. An underflow does not."""
    return kept & ((new > 0) | (old == 0))


def edited_logs(logs: Tensor, old: Float[Tensor, "*shape"], new: Float[Tensor, "*shape"]) -> Tensor:
    """The log of an edited pattern, which keeps the softmax's own where both have underflowed."""
    tiny = torch.finfo(new.dtype).tiny
    return torch.where((old < tiny) & (new < tiny), logs, new.clamp(min=tiny).log())


def _outside(
    sets: tuple[EdgeSet, ...], edges: EdgeList, inside: Bool[Tensor, "edge head"]
) -> Bool[Tensor, "edge head"]:
    for chosen in sets:
        inside = inside & ~(
            chosen.rows[edges.inputs, :, edges.receivers]
            & chosen.shared_keys[edges.inputs, edges.senders, None]
        )
    return inside


def scaled_scores(attention: Attention) -> Float[Tensor, "edge head"]:
    """With any edit's scale for each row, but before masking."""
    edges = attention.edges
    assert edges is not None and attention.edge_scores is not None
    scores = attention.edge_scores.to(attention.dtype)
    if attention.row_scale is None:
        return scores
    return scores * attention.row_scale[edges.inputs, :, edges.receivers]


@_once_for_each_recipe
def edge_weights(attention: Attention) -> Weights:
    edges = attention.edges
    assert edges is not None and attention.edge_scores is not None
    scores = scaled_scores(attention)
    lowest = torch.finfo(attention.dtype).min
    allowed = _outside(attention.masked, edges, attention.edge_scores != -torch.inf)
    rows = edges.inputs * edges.slots + edges.receivers
    groups = attention.shape[0] * edges.slots
    logs = grouped_log_softmax(torch.where(allowed, scores, lowest), rows, groups)[0]
    kept = _outside(attention.dropped, edges, allowed)
    if (edited := attention.edge_pattern) is None:
        return Weights(logs.exp() * kept, logs, allowed, kept)
    kept = still_kept(kept, logs.exp(), edited)
    return Weights(edited * kept, edited_logs(logs, logs.exp(), edited), allowed, kept)


@_once_for_each_recipe
def pair_weights(attention: Attention) -> Weights:
    """Parallel edges count as one, with their attention summed."""
    assert attention.edges is not None
    pairs = attention.edges.pairs
    by_edge = edge_weights(attention)
    if len(pairs.codes) == len(attention.edges):
        return Weights(*(part.index_select(0, pairs.first_edge) for part in by_edge))
    logs = grouped_log_softmax(by_edge.log_pattern, pairs.of_edge, len(pairs.codes))[1]
    pattern, allowed, kept = (
        torch.zeros_like(logs).index_add(0, pairs.of_edge, part.to(logs))
        for part in (by_edge.pattern, by_edge.allowed, by_edge.kept)
    )
    return Weights(pattern, logs, allowed > 0, kept > 0)


def sent_values(
    attention: Attention,
    v: Float[Tensor, "batch head key d"],
    edge_values: Float[Tensor, "edge head d"] | None,
) -> Float[Tensor, "edge head d"]:
    assert attention.edges is not None
    senders = attention.edges.inputs * v.shape[2] + attention.edges.senders
    sent = v.transpose(1, 2).flatten(0, 1).to(attention.dtype).contiguous().index_select(0, senders)
    return sent if edge_values is None else sent + edge_values


def gathered(
    attention: Attention, pattern: Float[Tensor, "edge head"], values: Float[Tensor, "edge head d"]
) -> Float[Tensor, "batch query head d"]:
    assert attention.edges is not None
    return attention.edges.summed(pattern[..., None] * values, attention.shape[0])
