"""`Sheet`: where a step writes what it finds in one batch.

A step keeps nothing of its own from batch to batch, since the next batch may run in another process, or next week.
It writes everything on the sheet, and the run adds the sheet to its `Totals`.
"""

from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field, replace

import torch
from jaxtyping import Float, Int, Shaped
from torch import Tensor

from headwalk.record import Tokens
from headwalk.record.facts import Fact
from headwalk.run.accumulator import Rows, Totals


def numbered(size: int, given: Int[Tensor, "given"] | None, next_number: int) -> Int[Tensor, "batch"]:
    """The batch's own numbers. But `forward=` may run more inputs than it has, which are then numbered as they come."""
    if given is not None and len(given) == size and given.min() >= next_number:
        return given
    return torch.arange(next_number, next_number + size, device="cpu")


def given_lengths(tokens: Tokens) -> list[int]:
    """Each input's tokens, without an answer that has been appended to it."""
    given = tokens.real if tokens.appended is None else tokens.real & ~tokens.appended
    return given.sum(-1).tolist()


@dataclass(eq=False)
class Sheet:
    """`sheet[name] = values` keeps a value for each input: a CPU tensor whose first dimension is the batch.

    Its other dimensions may differ from batch to batch. The short ones are filled up with NaN, -1 or False.
    """

    # The batch's own numbers for its inputs, if it knows them, and the least number that no earlier input has.
    given_numbers: Int[Tensor, "batch"] | None
    next_number: int = 0
    # For what is worth doing only once in a run.
    is_first: bool = False
    values: dict[str, Tensor] = field(default_factory=dict)
    # As in `Totals`.
    sums: defaultdict[tuple, float] = field(default_factory=lambda: defaultdict(float))
    minima: dict[tuple, float] = field(default_factory=dict)
    unmeasured: dict[str, str] = field(default_factory=dict)
    facts: set[Fact] = field(default_factory=set)
    parts: dict[str, Totals] = field(default_factory=dict)
    # What a probe's statistics gave.
    statistics: Totals = field(default_factory=Totals)
    lengths: list[int] = field(default_factory=list)
    conditions: list[Callable[[], None]] = field(default_factory=list)

    def __setitem__(self, name: str, values: Shaped[Tensor, "batch *shape"]) -> None:
        self.values[name] = values

    def __getitem__(self, name: str) -> Shaped[Tensor, "batch *shape"]:
        return self.values[name]

    def count_inputs(self, tokens: Tokens, facts: set[Fact]) -> None:
        """Enter the inputs of a clean run in the result's protocol. Doing so again changes nothing."""
        self.lengths = given_lengths(tokens.whole or tokens)
        self.facts |= facts

    def add_table(self, name: str, size: int, *shape: int) -> Float[Tensor, "batch *shape"]:
        """A value for each of `size` inputs, which is NaN until its conditions fill it."""
        self[name] = torch.full((size, *shape), torch.nan, dtype=torch.float64, device="cpu")
        return self[name]

    def add_condition(self, name: str, index: tuple[int, ...], measure: Callable[[], Tensor]) -> None:
        """Once the step has returned, the run sets `sheet[name][:, *index]` to `measure()`.

        A stop keeps the conditions that have finished, and a resumed run does only the rest.
        """

        def fill() -> None:
            self[name].movedim(0, len(index))[index] = measure()

        self.conditions.append(fill)

    def add_part(self, name: str, measure: Callable[[], Totals]) -> None:
        """A condition that gives totals of its own, which become `totals.parts[name]`."""

        def fill() -> None:
            self.parts[name] = measure()

        self.conditions.append(fill)

    def take_over(self, earlier: Totals) -> None:
        """Go on from the totals of this batch, as an earlier run left them."""
        self.values |= {name: earlier[name] for name in self.values if name in earlier}
        self.facts |= earlier.facts
        self.parts |= earlier.parts

    def totals(self) -> Totals:
        own = self.statistics
        rows = dict(own.rows)
        for name, values in self.values.items():
            rows[name] = (Rows(numbered(len(values), self.given_numbers, self.next_number), values),)
        return replace(
            own,
            rows=rows,
            sums=dict(self.sums),
            minima=self.minima,
            unmeasured=own.unmeasured | self.unmeasured,
            lengths=own.lengths + Counter(self.lengths),
            facts=own.facts | self.facts,
            parts=dict(self.parts),
        )
