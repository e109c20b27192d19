"""Works out which of a call's node sets a sparse layer reads from, and which it writes to."""

import re
from itertools import product
from typing import Any

from headwalk.errors import UnsupportedModelError
from headwalk.record import Tokens
from headwalk.record.tokens import all_real


def relation_in(name: str) -> str | None:
    """The part of a module's name that `HeteroConv` or `to_hetero` has made from a relation."""
    return next((_plain(key) for key in name.split(".") if len(re.split("_{2,}", key.strip("_"))) > 2), None)


def _plain(name: str) -> str:
    return re.sub(r"[\W_]+", "_", name).strip("_")


def _count(tokens: Tokens) -> int:
    return int(tokens.real.sum())


def node_sets(
    whole: Tokens, name: str, adjacency: Any, senders: int, receivers: int | None
) -> tuple[Tokens, Tokens]:
    """The sending and the receiving set. `receivers` is None for a layer that was given the states of one set."""
    assert whole.graph is not None
    sets, counts = (
        list(whole.by_type.values()) or [whole],
        (senders, senders if receivers is None else receivers),
    )
    sides = [[own for own in sets if _count(own) == count] for count in counts]
    pairs = [(a, b) for a, b in product(*sides) if receivers is not None or a is b]
    relations, own_relation = whole.graph.relations, relation_in(name)
    for known in (
        [relation for relation, given in relations.items() if given == id(adjacency)],
        [relation for relation in relations if _plain("_".join(relation)) == own_relation],
    ):
        ends = {(relation[0], relation[-1]) for relation in known}
        pairs = [(a, b) for a, b in pairs if (a.node_type, b.node_type) in ends] or pairs
    if len(pairs) == 1:
        return pairs[0]
    # One graph owns every node, so any set can be laid out, though its nodes cannot be followed between layers.
    if whole.size == 1 and (whole.by_type or receivers is not None):
        sending, receiving = (
            side[0] if len(side) == 1 else whole.node_set(all_real(1, count))
            for side, count in zip(sides, counts, strict=True)
        )
        return sending, sending if receivers is None else receiving
    raise UnsupportedModelError(f"{name or 'The layer'} {_why_not(whole, senders, receivers, bool(pairs))}")


def _why_not(whole: Tokens, senders: int, receivers: int | None, is_ambiguous: bool) -> str:
    runs = f"runs on {senders} nodes" if receivers is None else f"sends from {senders} nodes to {receivers}"
    has = {name: _count(own) for name, own in whole.by_type.items()} or _count(whole)
    if is_ambiguous:
        return (
            f"{runs}, which fits several of the batch's types, {has}. Give it its relation's own edge_index."
        )
    if whole.by_type or receivers is not None:
        return (
            f"{runs} where the batch has {has}, so it is unknown which graph each is in. Pass HeteroData with "
            "these nodes as a type, or one graph at a time."
        )
    return (
        f"{runs} where the input has {has}. A sparse layer cannot follow pooling, or nodes that the model adds or "
        "drops. Add a virtual node to the data, or leave this layer out with layers=."
    )
