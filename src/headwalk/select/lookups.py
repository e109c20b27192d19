"""What became of looking for tokens, over a whole run.

A string that matches nothing in one batch may match in the next, so only the end of a run can tell that it was
misspelt. Each choice therefore leaves lookups behind: facts whose kind is an `Outcome`, and whose value is what to call
the selection in a message. The functions here find them among a run's facts, and give the error or the warnings.
"""

from collections.abc import Collection
from enum import StrEnum

from jaxtyping import Bool
from torch import Tensor

from headwalk.errors import InputError
from headwalk.record.facts import Fact, values_of


class Outcome(StrEnum):
    SOUGHT = "sought"
    FOUND = "found"
    # A string whose place in generated text showed only after some of its tokens had run.
    FOUND_LATE = "found late"
    # The same, for a string that chose queries. A key can be chosen late, but a row runs only once.
    MISJUDGED_ROWS = "misjudged rows"
    # Rows that were replaced by a mean over themselves alone, and rows that were replaced by any other mean.
    OWN_MEAN = "own mean"
    OTHER_MEAN = "other mean"


def sought(name: str, slots: Bool[Tensor, "batch slot"]) -> set[Fact]:
    """For a choice that must hold some token before the run ends."""
    if slots.any():
        return {Fact(Outcome.SOUGHT, name), Fact(Outcome.FOUND, name)}
    return {Fact(Outcome.SOUGHT, name)}


def misjudged_rows(of_queries: Collection[Fact]) -> set[Fact]:
    return {Fact(Outcome.MISJUDGED_ROWS, name) for name in values_of(Outcome.FOUND_LATE, of_queries)}


def never_found(facts: Collection[Fact]) -> list[str]:
    return [name for name in values_of(Outcome.SOUGHT, facts) if Fact(Outcome.FOUND, name) not in facts]


def nothing_matched(facts: Collection[Fact]) -> str | None:
    """The error, for the end of a run."""
    if missing := never_found(facts):
        return (
            f"No token of any input was chosen by {', nor by '.join(missing[:4])}. A string must match in its spaces "
            "and capitals, and as whole words unless hw.matching has parts=True. A position must be within the "
            "input, 'image' needs an input that holds one, and 'generated' needs a generation inside the block. "
            "hw.role needs such a turn, as the tokenizer's chat template writes it."
        )
    if misjudged := values_of(Outcome.MISJUDGED_ROWS, facts):
        return (
            f"{misjudged[0]} cannot choose queries in this generated text: some rows ran before it was known "
            'whether they were part of it. Add & "prompt", or run the finished text in one call.'
        )
    if own := sorted(set(values_of(Outcome.OWN_MEAN, facts)) - set(values_of(Outcome.OTHER_MEAN, facts))):
        return (
            f"{own[0]} is over only the very row that it replaces, so it ablates nothing. Give reference= other "
            "inputs to average over. To hold a head at its unedited value, use hw.Patch."
        )
    return None


def require_matched(facts: Collection[Fact]) -> None:
    if unmatched := nothing_matched(facts):
        raise InputError(unmatched)


def found_late(facts: Collection[Fact]) -> list[str]:
    """The warnings, for the end of a run."""
    return [
        f"{name} occurs in the generated text, where each step sees the text only as far as it has got. So a word or "
        'phrase counts only from its last token on. To leave the generated text out, add & "prompt".'
        for name in values_of(Outcome.FOUND_LATE, facts)
    ]
