"""How the sink studies write on a `Sheet` what is not one number for each input.

A sheet holds only tensors, sums and minima, since those can be saved and merged. These functions put lists of tokens,
names, what a selection found and the order in which things were met into that form, and read them back.
"""

from collections.abc import Iterable
from typing import Any

import torch
from jaxtyping import Int, Shaped
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from headwalk.record import Tokens
from headwalk.record.fingerprints import digest
from headwalk.run.accumulator import Totals
from headwalk.run.sheet import Sheet
from headwalk.select import Running, Selection, Slots, sought

# More than one batch can hold.
_MOST_KEYS = 2**32


def of_chosen(values: Shaped[Tensor, "#batch slot"], chosen: Slots) -> Shaped[Tensor, "batch member"]:
    """Each input's values at its chosen tokens, filled up with -1."""
    rows = values.expand_as(chosen)[chosen].split(chosen.sum(1).tolist())
    return pad_sequence(list(rows), batch_first=True, padding_value=-1)


def choose(
    sheet: Sheet, selection: Selection, tokens: Tokens, *, needed_as: str = "", running: Running | None = None
) -> Slots:
    """The selection's tokens. If it is `needed_as` some argument, `require_matched` refuses a run that has none."""
    selection.require_in_range(tokens.as_finished)
    chosen = selection.within(tokens, sheet.facts, running)
    if needed_as:
        sheet.facts |= sought(needed_as, chosen)
    return chosen


def keep_keys(sheet: Sheet, kind: str, keys: Iterable[Any]) -> None:
    """Note that the batch had these keys, in this order."""
    first = None if sheet.given_numbers is None else int(sheet.given_numbers[0])
    for key in dict.fromkeys(keys):
        # Batches that have no numbers all tie, and so stay in the order in which they ran.
        place = 0 if first is None else first * _MOST_KEYS + len(sheet.minima)
        sheet.minima.setdefault((kind, key), place)


def kept_keys(totals: Totals, kind: str) -> list[Any]:
    """In the order in which one process, going through all the inputs, would have met them."""
    return [key for own_kind, key in sorted(totals.minima, key=totals.minima.__getitem__) if own_kind == kind]


def layer_indices(layers: list[int], chosen: list[int] | None) -> dict[int, int]:
    """Where these layers are in a table. It must not depend on which other layers ran in the batch."""
    return {layer: layer if chosen is None else chosen.index(layer) for layer in layers}


def _code(name: str) -> int:
    return int(digest(name), 16) >> 1


def name_codes(sheet: Sheet, names: list[str]) -> Int[Tensor, "name"]:
    """A number for each name, which is the same in every batch."""
    codes = {name: _code(name) for name in dict.fromkeys(names)}
    keep_keys(sheet, "name", codes)
    return torch.tensor([codes[name] for name in names], dtype=torch.long, device="cpu")


def names_by_code(totals: Totals) -> dict[int, str]:
    return {_code(name): name for name in kept_keys(totals, "name")}
