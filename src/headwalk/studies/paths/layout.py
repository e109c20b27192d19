"""Where a circuit's nodes and paths go on the page, in points, with the embedding at the bottom.

Nodes stand in rows, in order of depth. A path that passes a row gets a **lane**: a straight strip of its own beside
that row's nodes. Paths bend only in the gaps between rows, so none can run through a node. Nodes and lanes are both
**blocks**, and one left-to-right order of all blocks gives every row's order. That order is chosen to make crossings
few (Bachmaier et al.'s global sifting), and a linear program then makes the paths as straight as the order allows.
"""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache
from itertools import groupby, pairwise
from typing import NamedTuple

import numpy as np
from scipy import optimize, sparse

from headwalk.captures.stream.names import EMBED, LOGITS
from headwalk.errors import InputError

NAME_HEIGHT = 13.0
PORT_HEIGHT = 9.0
_LETTER_WIDTH = 5.4
_NARROWEST_PORT = 9.0
_BETWEEN_PATHS = 1.6
_BESIDE_NODES = 7.0
_FRESH_STARTS = 8


class Path(NamedTuple):
    sender: str
    # The receiver's node, and "q", "k" or "v" if that is a head.
    target: str
    site: str
    effect: float
    is_exact: bool


class Box(NamedTuple):
    left: float
    bottom: float
    width: float
    height: float


class Layout(NamedTuple):
    """Attributes:
    ports: By head and site, the tab under the head's name at which paths enter it.
    routes: For each path, its points from the sender up. It goes straight up, or bends, from each to the next.
    """

    nodes: dict[str, Box]
    ports: dict[tuple[str, str], Box]
    routes: list[list[tuple[float, float]]]
    width: float
    height: float


@cache
def depth(node: str) -> float:
    if node in (EMBED, LOGITS):
        return -np.inf if node == EMBED else np.inf
    if head := re.fullmatch(r"(\d+)\.\d+", node):
        return int(head[1])
    if mlp := re.fullmatch(r"mlp (\d+)", node):
        return int(mlp[1]) + 0.5
    raise InputError(
        f"{node!r} is not {EMBED!r}, a head such as '9.9', an MLP such as 'mlp 3', or {LOGITS!r}."
    )


@dataclass(eq=False)
class _Block:
    rows: range
    # A lane has none.
    name: str = ""
    width: float = 0.0
    # How far from its middle each path comes in at the bottom, and goes out at the top, by the path's number.
    entries: dict[int, float] = field(default_factory=dict)
    exits: dict[int, float] = field(default_factory=dict)
    # By site, each port's left edge from the middle, and its width.
    ports: dict[str, tuple[float, float]] = field(default_factory=dict)


def _rows(paths: Sequence[Path]) -> dict[str, int]:
    """A depth shares the row of the one before it unless a path joins them, so a deep model stays on the page."""
    senders = defaultdict(set)
    for path in paths:
        senders[path.target].add(path.sender)
    nodes = sorted({*senders, *(path.sender for path in paths)}, key=lambda node: (depth(node), node))
    rows: dict[str, int] = {}
    row = 0
    for _, group in groupby(nodes, depth):
        alike = list(group)
        is_fed = any(rows[sender] == row for node in alike for sender in senders[node])
        if is_fed or LOGITS in alike or rows.keys() == {EMBED}:
            row += 1
        rows |= dict.fromkeys(alike, row)
    return rows


class _Crossings:
    """A **step** is a path's way across one gap, from a lower block to an upper one, which in a lane are the same.

    Two steps of one gap cross if their lower blocks and their upper blocks are in opposite orders. A crossing costs
    the product of their widths, so that the large paths are the easiest to follow.
    """

    def __init__(self, blocks: list[_Block], chains: list[list[_Block]], widths: Sequence[float]) -> None:
        steps = []
        for chain, width in zip(chains, widths, strict=True):
            for lower, upper in pairwise(chain):
                low, high = blocks.index(lower), blocks.index(upper)
                steps.append((lower.rows[-1], low, high, width))
                steps += [(gap, high, high, width) for gap in upper.rows[:-1]]
        gaps, lowers, uppers, weights = map(np.array, zip(*steps, strict=True))
        own, other = np.nonzero(
            (gaps[:, None] == gaps) & (lowers[:, None] != lowers) & (uppers[:, None] != uppers)
        )
        self._ends = np.stack([lowers[own], uppers[own], lowers[other], uppers[other]])
        self._costs = weights[own] * weights[other]
        # For each block, the pairs with a step of its own: that step's far end, and the other's near and far ends.
        self._pairs = []
        for block in range(len(blocks)):
            starts_here = self._ends[0] == block
            chosen = starts_here | (self._ends[1] == block)
            ends = np.where(starts_here[chosen], self._ends[1:, chosen], self._ends[[0, 3, 2]][:, chosen])
            self._pairs.append((*ends, self._costs[chosen]))

    def cost(self, places: np.ndarray) -> float:
        lower, upper, other_lower, other_upper = places[self._ends]
        return float(self._costs[(lower < other_lower) != (upper < other_upper)].sum())

    def sift(self, places: np.ndarray, block: int, chance: np.random.Generator) -> None:
        """Moves one block to a place at which it costs least. A choice among equals lets others get past it."""
        far, other_near, other_far, costs = self._pairs[block]
        count = len(places)
        places[places > places[block]] -= 1
        # A pair crosses while the block is between two places, of which one may be an end of the whole order.
        first = places[other_near] + 1
        second = np.where(places[far] > places[other_far], 0, count)
        second = np.where(far == block, places[other_far] + 1, second)
        begins = np.bincount(np.minimum(first, second), costs, count + 1)
        ends = np.bincount(np.maximum(first, second), costs, count + 1)
        totals = np.cumsum(begins - ends)[:count]
        cheapest = np.flatnonzero(totals < totals.min() + 1e-6)
        place = cheapest[chance.integers(len(cheapest))]
        places[places >= place] += 1
        places[block] = place


def _ordered(blocks: list[_Block], chains: list[list[_Block]], widths: Sequence[float]) -> list[_Block]:
    crossings = _Crossings(blocks, chains, widths)
    chance = np.random.default_rng(0)
    joined = np.eye(len(blocks))
    for chain, width in zip(chains, widths, strict=True):
        for lower, upper in pairwise(map(blocks.index, chain)):
            joined[lower, upper] = joined[upper, lower] = width
    orders = []
    for _ in range(_FRESH_STARTS):
        # Sifting moves one block at a time, so it needs a start in which joined blocks are near each other.
        places = chance.permutation(len(blocks))
        for _ in range(20):
            places = (joined @ places / joined.sum(1)).argsort(kind="stable").argsort()
        for _ in range(8):
            for block in chance.permutation(len(blocks)).tolist():
                crossings.sift(places, block, chance)
        orders.append(places)
        if not crossings.cost(places):
            break
    return [blocks[number] for number in min(orders, key=crossings.cost).argsort()]


def _side_by_side(widths: Sequence[float], left: float, room: float) -> list[float]:
    """The middles of things of these widths, which share what is left of the room evenly."""
    space = (room - sum(widths)) / len(widths)
    return [left + sum(widths[:at]) + widths[at] / 2 + space * (at + 0.5) for at in range(len(widths))]


def _attach(
    blocks: list[_Block], chains: list[list[_Block]], paths: Sequence[Path], widths: Sequence[float]
) -> None:
    """Gives each path a place of its own on its two nodes, in the order of where it goes, and widens them to fit."""
    place = {block: number for number, block in enumerate(blocks)}

    def room(numbers: list[int]) -> float:
        return sum(widths[number] + _BETWEEN_PATHS for number in numbers)

    def spread(numbers: list[int], left: float, width: float) -> dict[int, float]:
        return dict(zip(numbers, _side_by_side([widths[n] for n in numbers], left, width), strict=True))

    # From the top down, since paths between the same two nodes leave in the order in which they arrive.
    for node in sorted((block for block in blocks if block.name), key=lambda block: -block.rows[0]):
        leaving = [number for number, chain in enumerate(chains) if chain[0] is node]
        leaving.sort(key=lambda number: (place[chains[number][1]], chains[number][1].entries[number]))
        arriving = [number for number, chain in enumerate(chains) if chain[-1] is node]
        arriving.sort(key=lambda number: place[chains[number][-2]])
        by_site = defaultdict(list)
        for number in arriving:
            by_site[paths[number].site].append(number)
        needs = {site: max(room(numbers), _NARROWEST_PORT) for site, numbers in by_site.items()}
        node.width = max(_LETTER_WIDTH * len(node.name) + 8, room(leaving) + 4, sum(needs.values()))
        if leaving:
            node.exits = spread(leaving, -room(leaving) / 2, room(leaving))
        left = -node.width / 2
        for site in sorted(by_site, key=lambda site: np.mean([arriving.index(n) for n in by_site[site]])):
            width = node.width * needs[site] / sum(needs.values())
            node.entries |= spread(by_site[site], left, width)
            if site:
                node.ports[site] = (left, width)
            left += width


def _middles(
    blocks: list[_Block], chains: list[list[_Block]], widths: Sequence[float]
) -> dict[_Block, float]:
    """Minimises how far the paths go sideways. The unknowns are each block's middle, the whole width, and each bend."""
    column = {block: number for number, block in enumerate(blocks)}
    whole = len(blocks)
    costs = [0.0] * len(blocks) + [sum(widths) / 8]
    # Each says that a sum of unknowns, with these signs, is at least so much.
    demands: list[tuple[dict[int, int], float]] = [({whole: 1, column[b]: -1}, b.width / 2) for b in blocks]
    for row in range(max(block.rows.stop for block in blocks)):
        for left, right in pairwise(block for block in blocks if row in block.rows):
            space = _BESIDE_NODES if left.name or right.name else _BETWEEN_PATHS
            demands.append(({column[right]: 1, column[left]: -1}, (left.width + right.width) / 2 + space))
    for number, chain in enumerate(chains):
        for lower, upper in pairwise(chain):
            shift = upper.entries[number] - lower.exits[number]
            for sign in (1, -1):
                demands.append(({len(costs): 1, column[upper]: -sign, column[lower]: sign}, sign * shift))
            costs.append(widths[number])
    signs = sparse.dok_array((len(demands), len(costs)))
    for line, (terms, _) in enumerate(demands):
        for unknown, sign in terms.items():
            signs[line, unknown] = sign
    lowest = [block.width / 2 for block in blocks] + [0.0] * (len(costs) - len(blocks))
    solved = optimize.linprog(
        costs, -signs.tocsr(), [-least for _, least in demands], bounds=[(low, None) for low in lowest]
    )
    return dict(zip(blocks, solved.x.tolist(), strict=False))


def lay_out(paths: Sequence[Path], widths: Sequence[float]) -> Layout:
    """`widths` are those of the paths' lines."""
    nodes = {name: _Block(range(row, row + 1), name) for name, row in _rows(paths).items()}
    blocks = list(nodes.values())
    # Each path's blocks, from its sender up.
    chains = []
    for number, path in enumerate(paths):
        chain = [nodes[path.sender], nodes[path.target]]
        if passed := range(chain[0].rows.stop, chain[1].rows.start):
            blocks.append(_Block(passed, width=widths[number], entries={number: 0.0}, exits={number: 0.0}))
            chain.insert(1, blocks[-1])
        chains.append(chain)
    blocks = _ordered(blocks, chains, widths)
    _attach(blocks, chains, paths, widths)
    middles = _middles(blocks, chains, widths)

    # For each path, where each of its steps starts and ends, and the row under that step.
    steps = [
        [
            (middles[lower] + lower.exits[number], middles[upper] + upper.entries[number], lower.rows[-1])
            for lower, upper in pairwise(chain)
        ]
        for number, chain in enumerate(chains)
    ]
    bottoms, tops = [0.0], []
    for row in range(max(block.rows.stop for block in blocks)):
        has_ports = any(node.ports for node in nodes.values() if row in node.rows)
        tops.append(bottoms[row] + NAME_HEIGHT + (PORT_HEIGHT if has_ports else 0))
        # Paths that go far sideways need height, or they would lie on each other.
        sideways = sum(abs(end - start) for own in steps for start, end, under in own if under == row)
        bottoms.append(tops[row] + 12 + 0.8 * sideways**0.5)

    boxes, ports = {}, {}
    for name, node in nodes.items():
        bottom = tops[node.rows[0]] - NAME_HEIGHT
        boxes[name] = Box(middles[node] - node.width / 2, bottom, node.width, NAME_HEIGHT)
        for site, (left, width) in node.ports.items():
            ports[name, site] = Box(middles[node] + left, bottom - PORT_HEIGHT, width, PORT_HEIGHT)
    routes = []
    for path, own in zip(paths, steps, strict=True):
        route = [point for start, end, row in own for point in ((start, tops[row]), (end, bottoms[row + 1]))]
        entrance = ports.get((path.target, path.site), boxes[path.target])
        routes.append([*route, (route[-1][0], entrance.bottom)])
    return Layout(boxes, ports, routes, max(middles[block] + block.width / 2 for block in blocks), tops[-1])
