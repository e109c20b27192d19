"""Whether two reports have inputs in common, from a sample of each one's digests that does not grow with the corpus.

The sample is the lowest digests. So an input that both reports hold is in both samples or, above the lower of their
two ends, is looked for in neither.
"""

from collections.abc import Iterable

KEPT = 256


def lowest(digests: Iterable[str]) -> frozenset[str]:
    return frozenset(sorted(set(digests))[:KEPT])


def shared_part(a: frozenset[str], b: frozenset[str]) -> float:
    """The share of the smaller report's inputs that the other has too. It is exact up to `KEPT` inputs."""
    if a.isdisjoint(b):
        return 0
    if ends := [max(sample) for sample in (a, b) if len(sample) >= KEPT]:
        a, b = (frozenset(digest for digest in sample if digest <= min(ends)) for sample in (a, b))
    return len(a & b) / min(len(a), len(b))
