"""Reads the checkpoints of earlier releases as if this one had written them."""

import math
import re
from typing import Any

import torch
from torch import Tensor

from headwalk.errors import FileError
from headwalk.results.storage import superseded
from headwalk.stats.measurement import SAMPLED_ROWS, Fact
from headwalk.transport.tally import SAMPLING_VARIANCE

# Versions 2 and 3 were never released.
RELEASED_VERSIONS = (1, 4)


def upgrade(fields: dict[str, Any], tensors: dict[str, Tensor], version: int, name: str) -> None:
    """Rewrite a released checkpoint's content in place."""
    run = fields["run"]
    if version == 1:
        fields["facts"] = [_fact_in(text) for text in fields["facts"]]
        fields |= {"examples": None, "contents": None, "sizes": []}
        run |= {"max_rows": None, "examples": None}
        for columns in fields["columns"].values():
            columns[:] = [[*column, None, False] for column in columns]

    is_sampled = run["max_rows"] is not None and list(SAMPLED_ROWS) in fields["facts"]
    if changed := superseded([*run["statistics"], *run["edits"]], is_sampled):
        raise FileError(
            f"The checkpoint {name} measured {changed[0]} by a definition that has since been corrected. Finish it "
            "with the release that began it, or remove the file to start afresh."
        )
    fields["started"] = None
    _, run["convention"], run["weights"] = run.pop("model")
    run["statistics"] = [
        re.sub(r"^(Transport|Energy|HeadWrites)\(", r"\1(basis='stored', ", text).replace(", )", ")")
        for text in run["statistics"]
    ]

    # Transport has gained a key. It goes after the deviation and that key's variance, and starts with no inputs.
    notes = set()
    for layer, columns in fields["columns"].items():
        for place, (key, *_) in reversed(list(enumerate(columns))):
            if key.endswith("isometry_deviation" + SAMPLING_VARIANCE):
                chance = key.removesuffix("deviation" + SAMPLING_VARIANCE) + "chance"
                before = columns[: place + 1]
                _insert(tensors, f"tally.{layer}", sum(map(_size, before)), 0)
                _insert(tensors, f"values.{layer}", sum(map(_size, before)), torch.nan)
                _insert(tensors, f"witness.{layer}", sum(map(_witnessed_size, before)), torch.nan)
                added: list[Any] = [
                    [new, [], [], None, False] for new in (chance, chance + SAMPLING_VARIANCE)
                ]
                columns[place + 1 : place + 1] = added
                notes.add(f"An earlier release began this run, so {chance} covers only the later inputs.")
    fields["notes"] += sorted(notes)


def _fact_in(text: str) -> Fact:
    if parts := re.fullmatch(r"(?s)(undefined Laplacian defect) (\d+) (.*)", text):
        return Fact(parts[1], parts[3], int(parts[2]))
    kind, _, value = text.partition(" ")
    return Fact(kind, value) if kind.islower() else Fact("note", text)


def _size(column: list[Any]) -> int:
    return math.prod(column[2])


def _witnessed_size(column: list[Any]) -> int:
    """A witness sums over positions, and has no maxima."""
    _, _, shape, positions, is_maximum = column
    return 0 if is_maximum else math.prod(shape if positions is None else shape[:-1])


def _insert(tensors: dict[str, Tensor], name: str, place: int, value: float) -> None:
    """Put two columns into a table, if the file has that table."""
    if (table := tensors.get(name)) is not None:
        new = table.new_full((*table.shape[:-1], 2), value)
        tensors[name] = torch.cat([table[..., :place], new, table[..., place:]], -1)
