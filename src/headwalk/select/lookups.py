"""What became of looking for tokens, over a whole run.

A string that matches nothing in one batch may match in the next, so only the end of a run can tell that it was
misspelt. Each choice therefore leaves `Lookup`s behind. They are kept in a set, so that batches, processes and
checkpoints merge by union, and the functions here turn the set into an error or into warnings.
"""

from collections.abc import Iterable
from enum import StrEnum
from typing import NamedTuple

from jaxtyping import Bool
from torch import Tensor

from headwalk.errors import InputError


class Outcome(StrEnum):
    SOUGHT = "sought"
    FOUND = "found"
    # A string whose place in generated text showed only after some of its tokens had run.
    FOUND_LATE = "found late"
    # The same, for a string that chose queries. A key can be chosen late, but a row runs only once.
    MISJUDGED_ROWS = "misjudged rows"


class Lookup(NamedTuple):
    """It has the fields of a run's other facts, so it can be kept and saved among them."""

    kind: Outcome
    # What to call the selection in a message.
    value: str
    layer: int = -1


# Lookups, alone or among other facts, and perhaps read back from a checkpoint.
Facts = Iterable[tuple]


def _with_outcome(outcome: Outcome, facts: Facts) -> set[str]:
    return {fact[1] for fact in facts if fact[0] == outcome}


def sought(name: str, slots: Bool[Tensor, "batch slot"]) -> set[Lookup]:
    """For a choice that must hold some token before the run ends."""
    if slots.any():
        return {Lookup(Outcome.SOUGHT, name), Lookup(Outcome.FOUND, name)}
    return {Lookup(Outcome.SOUGHT, name)}


def misjudged_rows(of_queries: Facts) -> set[Lookup]:
    return {Lookup(Outcome.MISJUDGED_ROWS, name) for name in _with_outcome(Outcome.FOUND_LATE, of_queries)}


def never_found(facts: Facts) -> list[str]:
    facts = list(facts)
    return sorted(_with_outcome(Outcome.SOUGHT, facts) - _with_outcome(Outcome.FOUND, facts))


def nothing_matched(facts: Facts) -> str | None:
    """The error, for the end of a run."""
    facts = list(facts)
    if missing := never_found(facts):
        return (
            f"No token of any input was chosen by {', nor by '.join(missing[:4])}. A string must match in its spaces "
            "and capitals, and as whole words unless hw.matching has parts=True. A position must be within the "
            "input, 'image' needs an input that holds one, and 'generated' needs a generation inside the block."
        )
    if misjudged := _with_outcome(Outcome.MISJUDGED_ROWS, facts):
        return (
            f"{min(misjudged)} cannot choose queries in this generated text: some rows ran before it was known "
            'whether they were part of it. Add & "prompt", or run the finished text in one call.'
        )
    return None


def require_matched(facts: Facts) -> None:
    if unmatched := nothing_matched(facts):
        raise InputError(unmatched)


def found_late(facts: Facts) -> list[str]:
    """The warnings, for the end of a run."""
    return [
        f"{name} occurs in the generated text, where each step sees the text only as far as it has got. So a word or "
        'phrase counts only from its last token on. To leave the generated text out, add & "prompt".'
        for name in sorted(_with_outcome(Outcome.FOUND_LATE, facts))
    ]
