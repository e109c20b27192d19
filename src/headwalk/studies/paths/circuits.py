"""From an order of the paths to a circuit: the first so many, less those that can carry nothing.

A **node** is a sender. A head's three receivers lead into it, and so does an MLP's one. A path carries nothing unless
its sender can be reached from the embedding, and its receiver's node can reach the logits.
"""

from bisect import bisect_left
from collections.abc import Sequence

import numpy as np
from jaxtyping import Bool, Int

from headwalk.captures.stream import SITES

# Each path's sender and receiver, by their indices.
Pairs = Int[np.ndarray, "_ 2"]


def node_of(receiver: str) -> str:
    head, _, site = receiver.rpartition(" ")
    return head if site in SITES else receiver


class Wiring:
    """The names are in the order in which they run."""

    def __init__(self, senders: Sequence[str], receivers: Sequence[str]) -> None:
        numbers = {name: number for number, name in enumerate(senders)}
        # The logits are one more node, after all the senders.
        self._nodes = np.array([numbers.get(node_of(name), len(senders)) for name in receivers])
        self._size = len(senders) + 1

    def are_joined(self, paths: Pairs) -> Bool[np.ndarray, "path"]:
        """To both the embedding and the logits, by way of these paths alone."""
        starts, ends = paths[:, 0], self._nodes[paths[:, 1]]
        links = np.zeros((self._size, self._size), dtype=bool)
        links[starts, ends] = True
        is_fed, is_heard = np.eye(self._size, dtype=bool)[[0, -1]]
        for node in range(self._size):
            if is_fed[node]:
                is_fed |= links[node]
        for node in reversed(range(self._size)):
            if is_heard[node]:
                is_heard |= links[:, node]
        return is_fed[starts] & is_heard[ends]

    def circuit(self, order: Pairs, size: int) -> Int[np.ndarray, "kept"]:
        """The places in the order of those among the first `size` that are joined."""
        return np.flatnonzero(self.are_joined(order[:size]))

    def circuit_of_size(self, order: Pairs, size: int) -> Int[np.ndarray, "kept"]:
        """One that has `size` paths left, or a few more where it would otherwise fall apart."""
        enough = bisect_left(range(len(order) + 1), size, key=lambda first: len(self.circuit(order, first)))
        kept = self.circuit(order, enough)
        starts, ends = order[kept, 0], self._nodes[order[kept, 1]]
        leaving, entering = (np.bincount(nodes, minlength=self._size) for nodes in (starts, ends))
        spare: list[int] = []
        # One path may have joined up many. Any can go whose two nodes have others.
        for place in reversed(range(len(kept))):
            if len(kept) - len(spare) == size:
                break
            if leaving[starts[place]] > 1 and entering[ends[place]] > 1:
                leaving[starts[place]] -= 1
                entering[ends[place]] -= 1
                spare.append(place)
        return np.delete(kept, spare)


def largest_first(effects: np.ndarray) -> Pairs:
    """Of a table by sender and receiver, which is NaN where there is no path."""
    paths = np.argwhere(~np.isnan(effects))
    return paths[np.argsort(-np.abs(effects[tuple(paths.T)]), kind="stable")]
