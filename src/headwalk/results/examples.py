"""The inputs and the tokens on which each head scored highest.

Only the best few are kept. Adding two sets of examples keeps the best few of both, so their number does not grow with
the corpus, and batches, processes and merged reports all combine in the same way.
"""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, Shaped

# A layer, a key, and "input" or "token".
Place = tuple[int, str, str]


class Ranking(NamedTuple):
    """For each head (and span), the best first. Unused ranks have a score of -inf."""

    # A score, its input's number, and its token's position.
    entries: Float[np.ndarray, "*cell rank 3"]
    # Lists of a token and its text, as JSON holds them. Many entries share one.
    texts: Shaped[np.ndarray, "*cell rank"]

    def best(self, size: int) -> "Ranking":
        """Equal scores go by input and position, so that batching cannot change their order."""
        score, number, position = np.moveaxis(self.entries, -1, 0)
        order = np.lexsort((position, number, -score))[..., :size]
        return Ranking(
            np.take_along_axis(self.entries, order[..., None], -2), np.take_along_axis(self.texts, order, -1)
        )

    def beside(self, other: "Ranking") -> "Ranking":
        return Ranking(
            np.concatenate([self.entries, other.entries], -2), np.concatenate([self.texts, other.texts], -1)
        )


@dataclass(frozen=True, eq=False)
class Examples:
    size: int
    rankings: dict[Place, Ranking] = field(default_factory=dict)

    def __add__(self, other: "Examples") -> "Examples":
        size = min(self.size, other.size)
        rankings = self.rankings | other.rankings
        for place in self.rankings.keys() & other.rankings.keys():
            rankings[place] = self.rankings[place].beside(other.rankings[place])
        # Rankings of one shape are sorted together, since there are hundreds and each is small.
        alike = defaultdict(list)
        for place, ranking in rankings.items():
            alike[ranking.texts.shape].append(place)
        for places in alike.values():
            entries, texts = zip(*[rankings[place] for place in places], strict=True)
            best = Ranking(np.array(entries), np.array(texts)).best(size)
            rankings.update(zip(places, map(Ranking, *best), strict=True))
        return Examples(size, rankings)

    def renumbered(self, offset: int) -> "Examples":
        shift = np.array([0, offset, 0])
        return Examples(
            self.size, {at: r._replace(entries=r.entries + shift) for at, r in self.rankings.items()}
        )

    def to_json(self) -> dict[str, Any]:
        texts: dict[tuple[str, ...], int] = {}
        rankings = []
        for place, (entries, own) in self.rankings.items():
            numbers = [texts.setdefault(tuple(text or ()), len(texts)) for text in own.flat]
            rows = np.where(np.isinf(entries), None, entries).reshape(-1, 3).tolist()  # type: ignore[call-overload]
            rankings.append({"of": place, "shape": own.shape, "entries": rows, "texts": numbers})
        return {"size": self.size, "texts": list(texts), "rankings": rankings}

    @classmethod
    def from_json(cls, saved: dict[str, Any]) -> "Examples":
        texts = np.fromiter(saved["texts"], object)
        rankings = {}
        for part in saved["rankings"]:
            entries = np.array(part["entries"], float).reshape(*part["shape"], 3)
            layer, key, kind = part["of"]
            rankings[layer, key, kind] = Ranking(
                np.where(np.isnan(entries), -np.inf, entries), texts[part["texts"]].reshape(part["shape"])
            )
        return cls(int(saved["size"]), rankings)
