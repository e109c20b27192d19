"""The record of which tokens `sink_ablation` ablated in each input: their positions, node types and texts."""

from collections import Counter
from typing import Any

import numpy as np
import torch
import xarray as xr
from jaxtyping import Bool, Int
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from headwalk.edits.targets import SINK
from headwalk.record.run_inputs import Roster
from headwalk.record.token_text import decoded
from headwalk.run.accumulator import Totals
from headwalk.run.sheet import Sheet
from headwalk.stats.measurement import Fact
from headwalk.studies.sinks.controls import Aim
from headwalk.studies.sinks.sheet_values import name_codes, names_by_code, of_chosen

_TEXTS_KEPT = 3
_DIFFER_BY_LAYER = Fact("targets differ by layer")


def keep_ablated(sheet: Sheet, aims: list[Aim], index_of: dict[int, int]) -> None:
    """`index_of` gives each layer's place in the tables. An unused input keeps its target, and has no control."""
    used = sheet["used"]

    def by_layer(members: list[Tensor]) -> Int[Tensor, "batch layer member"]:
        shape = len(used), max(index_of.values()) + 1, max(own.shape[1] for own in members)
        table = torch.full(shape, -1, device="cpu")
        for aim, own in zip(aims, members, strict=True):
            table[:, [index_of[layer] for layer in aim.scores.by_layer], : own.shape[1]] = own[:, None]
        return table

    if len(aims) > 1 or aims[0].target == SINK:
        sheet.facts.add(_DIFFER_BY_LAYER)
    for condition in aims[0].slots:
        members = []
        for aim in aims:
            slots = aim.slots["sink"] if condition == "sink" else aim.slots[condition] & used[:, None]
            members.append(of_chosen(aim.scores.tokens.positions, slots))
        sheet[f"{condition}_position"] = by_layer(members)
    # In heterogeneous graphs, positions count within a node type.
    if aims[0].scores.tokens.by_type:
        codes = name_codes(sheet, aims[0].scores.tokens.slot_types.tolist())[None]
        sheet["sink_type"] = by_layer([of_chosen(codes, aim.slots["sink"]) for aim in aims])
    sheet["target_ids"] = _target_ids(aims, used)


def _target_ids(aims: list[Aim], used: Bool[Tensor, "batch"]) -> Int[Tensor, "batch member"]:
    """A token that several layers chose counts once."""
    ids: list[dict[tuple, int]] = [{} for _ in used]
    for aim in aims:
        tokens = aim.scores.tokens
        if tokens.known_ids is not None:
            for row, slot in (aim.slots["sink"] & used[:, None] & ~tokens.placeholders).nonzero().tolist():
                ids[row][tokens, slot] = int(tokens.known_ids[row, slot])
    rows = [torch.tensor(list(own.values()), dtype=torch.long, device="cpu") for own in ids]
    return pad_sequence(rows, batch_first=True, padding_value=-1)


def ablated_arrays(
    totals: Totals, conditions: list[str], index_of: dict[int, int], are_sets: bool
) -> dict[str, xr.DataArray]:
    """Filled up with -1. There is a dimension `layer` or `member` only where it is needed."""
    width = max(1, totals["sink_position"].shape[2])
    has_layers = _DIFFER_BY_LAYER in totals.facts

    def array(name: str) -> xr.DataArray:
        table = totals[name][:, list(index_of.values())].numpy()
        table = np.pad(table, [(0, 0), (0, 0), (0, width - table.shape[2])], constant_values=-1)
        whole = xr.DataArray(table, dims=("input", "layer", "member"))
        whole = whole.assign_coords(layer=list(index_of)) if has_layers else whole.isel(layer=0)
        return whole if are_sets or width > 1 else whole.isel(member=0)

    arrays = {f"{condition}_position": array(f"{condition}_position") for condition in conditions}
    if "sink_type" in totals:
        codes = array("sink_type")
        names = names_by_code(totals) | {-1: ""}
        arrays["sink_type"] = codes.copy(data=np.vectorize(names.get)(codes.values))
    return arrays


def commonest_texts(totals: Totals, roster: Roster) -> list[list[Any]]:
    """Pairs of a token's text and how often it was the target."""
    ids = totals["target_ids"]
    counts = Counter(ids[ids >= 0].tolist()).most_common(_TEXTS_KEPT)
    tokenizer = roster.tokenizer() if counts else None
    return [] if tokenizer is None else [[decoded(tokenizer, [token]), count] for token, count in counts]
