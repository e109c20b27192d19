"""The record of which tokens `sink_ablation` ablated in each input."""

from collections import Counter
from typing import Any

import numpy as np
import xarray as xr
from jaxtyping import Bool
from torch import Tensor

from headwalk.record.run_inputs import Roster
from headwalk.record.token_text import decoded
from headwalk.studies.sinks.controls import Aim

_TEXTS_KEPT = 3
# For each input, by layer: something about each of the tokens.
_Rows = list[dict[int, list[Any]]]


class AblatedTokens:
    def __init__(self, conditions: list[str], by_layer: bool) -> None:
        self._by_layer = by_layer
        self._positions: dict[str, _Rows] = {condition: [] for condition in conditions}
        # In heterogeneous graphs, the node types that the positions count within.
        self._types: _Rows = []
        self._ids: list[list[int]] = []

    def add(self, aims: list[Aim], used: Bool[Tensor, "batch"]) -> None:
        """An input that is not used keeps its target's position, and has no control."""
        self._by_layer |= len(aims) > 1
        for row, is_used in enumerate(used.tolist()):
            for rows in (*self._positions.values(), self._types):
                rows.append({})
            # A token that several layers chose counts once.
            ids = {}
            for aim in aims:
                tokens, target, layers = aim.scores.tokens, aim.slots["sink"][row], aim.scores.by_layer
                for condition in self._positions if is_used else ["sink"]:
                    positions = tokens.positions[row, aim.slots[condition][row]].tolist()
                    self._positions[condition][-1] |= dict.fromkeys(layers, positions)
                if tokens.by_type:
                    self._types[-1] |= dict.fromkeys(layers, tokens.slot_types[target.numpy()].tolist())
                if is_used and tokens.known_ids is not None:
                    for slot in (target & ~tokens.placeholders[row]).nonzero()[:, 0].tolist():
                        ids[tokens, slot] = int(tokens.known_ids[row, slot])
            self._ids.append(list(ids.values()))

    def arrays(self, inputs: int, layers: list[int], are_sets: bool) -> dict[str, xr.DataArray]:
        """Filled up with -1. There is a dimension `layer` or `member` only where it is needed."""
        width = max([1, *(len(own) for row in self._positions["sink"][:inputs] for own in row.values())])

        def array(rows: _Rows, filler: Any) -> xr.DataArray:
            if self._by_layer:
                cells = [[row.get(layer, []) for layer in layers] for row in rows[:inputs]]
            else:
                cells = [[next(iter(row.values()), [])] for row in rows[:inputs]]
            table = np.array([[own + [filler] * (width - len(own)) for own in row] for row in cells])
            whole = xr.DataArray(table, dims=("input", "layer", "member"))
            whole = whole.assign_coords(layer=layers) if self._by_layer else whole.isel(layer=0)
            return whole if are_sets or width > 1 else whole.isel(member=0)

        arrays = {f"{condition}_position": array(rows, -1) for condition, rows in self._positions.items()}
        if any(self._types):
            arrays["sink_type"] = array(self._types, "")
        return arrays

    def commonest_texts(self, inputs: int, roster: Roster) -> list[list[Any]]:
        """Pairs of a token's text and how often it was the target."""
        counts = Counter(token for own in self._ids[:inputs] for token in own).most_common(_TEXTS_KEPT)
        tokenizer = roster.tokenizer() if counts else None
        return [] if tokenizer is None else [[decoded(tokenizer, [token]), count] for token, count in counts]
