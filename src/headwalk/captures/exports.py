"""One input of a captured layer, in the forms that other libraries draw: a label for each token, and a graph."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from headwalk.engine.tiles import EdgeTile, tiles
from headwalk.errors import InputError
from headwalk.record import AttentionCall, Tokens

_MOST_PARTS = 8


def _decoded(ids: list[int], tokenizer: Any) -> list[str]:
    """Tokens that are only some of a character's bytes are numbered parts of the text that they make up."""
    labels: list[str] = []
    while rest := ids[len(labels) : len(labels) + _MOST_PARTS]:
        whole = (count for count in range(1, len(rest) + 1) if "\ufffd" not in tokenizer.decode(rest[:count]))
        count = next(whole, 1)
        text = tokenizer.decode(rest[:count])
        labels += [text] if count == 1 else [f"{text} ({part + 1}/{count})" for part in range(count)]
    return labels


def token_labels(
    tokens: Tokens, row: int, given: Iterable[str] | None, find_tokenizer: Callable[[], Any]
) -> list[str]:
    """The user's labels, or else each token's text, its id or its position: the first of those that is known."""
    real = tokens.real[row]
    length = int(real.sum())
    if given is not None:
        labels = list(map(str, given))
        if len(labels) != length:
            raise InputError(f"tokens has {len(labels)} labels, but the input has {length} real tokens.")
        return labels
    if tokens.ids is None:
        return list(map(str, range(length)))
    ids = tokens.ids[row, real].tolist()
    tokenizer = find_tokenizer()
    return list(map(str, ids if tokenizer is None else _decoded(ids, tokenizer)))


def _weighted_edges(
    call: AttentionCall, row: int, head: int | None
) -> tuple[Tensor, Tensor, Float[Tensor, "edge"]]:
    """Receivers, senders and weights."""
    no_tokens = torch.zeros(0, dtype=torch.long, device="cpu")
    parts: list[tuple[Tensor, ...]] = [(no_tokens, no_tokens, torch.zeros(0, device="cpu"))]
    for tile in tiles(call.attention):
        weights = (tile.walk if head is None else tile.pattern[:, head]).detach().cpu()
        b, r, c = weights.nonzero().T
        if isinstance(tile, EdgeTile):
            inputs, receivers, senders = (part.cpu()[b] for part in tile.triples)
        else:
            inputs, receivers, senders = b + tile.batch.start, r + tile.rows.start, c + tile.keys.start
        parts.append(tuple(part[inputs == row] for part in (receivers, senders, weights[b, r, c])))
    receivers, senders, weights = map(torch.cat, zip(*parts, strict=True))
    return receivers, senders, weights


def to_networkx(
    call: AttentionCall, row: int, tokens: list[str], head: int | None, threshold: float, top_k: int | None
) -> Any:
    import networkx as nx

    if not threshold >= 0 or (top_k is not None and top_k < 1):
        raise InputError("threshold is at least 0, and top_k at least 1.")
    receivers, senders, weights = _weighted_edges(call, row, head)
    order = weights.argsort(descending=True, stable=True)
    order = order[receivers[order].argsort(stable=True)]
    ranks = torch.arange(len(order), device="cpu") - torch.searchsorted(receivers[order], receivers[order])
    kept = order[(weights[order] >= threshold) & (ranks < (top_k or len(order)))]
    positions = call.tokens.positions[row]
    keys, queries = positions[senders[kept]].tolist(), positions[receivers[kept]].tolist()
    graph = nx.DiGraph()
    graph.add_nodes_from((position, {"token": token}) for position, token in enumerate(tokens))
    graph.add_weighted_edges_from(zip(keys, queries, weights[kept].tolist(), strict=True))
    return graph
