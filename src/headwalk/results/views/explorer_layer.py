"""What the explorer's page holds of one layer: its attention, its heads' statistics, and its edges' writes and parts.

Attention goes in the smaller of two forms. The browser can work scores out from q and k, which grow with the length and
not with its square. A layer that q and k do not describe has its scores stored, for the edges that it has. Tensors
travel as base 64, and `assets/explorer/arrays.js` reads them back with nothing lost.
"""

import base64
import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from headwalk.captures import Connection
from headwalk.captures.edge_parts import TOP_PARTS, EdgeParts, keys_per_query
from headwalk.captures.writes import KeyWrites
from headwalk.engine.attending import assemble
from headwalk.engine.messages import value_grams
from headwalk.engine.sweep import Sweep
from headwalk.engine.tiles import Tile, tile_slices
from headwalk.errors import NotApplicableError
from headwalk.record import Attention, EdgeSet
from headwalk.stats.keys import KEYS
from headwalk.stats.roles import HeadRoles
from headwalk.stats.sinks import Sinks

Packed = dict[str, str]
# The parts of a recipe that `assets/explorer/attention.js` follows.
_FOLLOWED = {"q", "k", "scale", "softcap", "sink_logits", "row_scale", "masked", "dropped", "before", "after"}
# Well under the last digit that the page shows, of a large weight and of a small one.
_SAME_ATTENTION = 1e-5
_SAME_RATIO = 2e-4
_SHOWN = ("sink_score", "first_token_score", "entropy", *HeadRoles._keys)


def _packed(kind: str, array: np.ndarray) -> Packed:
    return {"kind": kind, "bytes": base64.b64encode(array.tobytes()).decode()}


def float_size(tensor: Tensor) -> int:
    return 2 if tensor.dtype == torch.bfloat16 else 4


def floats(tensor: Tensor) -> Packed:
    array = tensor.detach().cpu().float().contiguous().numpy().astype("<f4", copy=False)
    if float_size(tensor) == 4:
        return _packed("float32", array)
    # A bfloat16 is the upper half of its float32.
    return _packed("bfloat16", array.view("<u2")[..., 1::2])


def counts(tensor: Tensor) -> Packed:
    array = tensor.cpu().numpy()
    size = next(size for size in (1, 2, 4) if array.max(initial=0) < 256**size)
    return _packed(f"uint{8 * size}", array.astype(f"<u{size}"))


def bits(tensor: Tensor) -> Packed:
    return _packed("bits", np.packbits(tensor.cpu().numpy(), bitorder="little"))


class Scores:
    """Knows its `size` in bytes before `data` does the work."""

    def __init__(self, attention: Attention, row: int) -> None:
        visibility = attention.visibility
        self._attention, self._row = attention, row
        self._real = visibility.query_real[row]
        self._is_causal = visibility.after == 0
        self._knows_later = self._is_causal and not (
            attention.is_given or attention.rewrites or attention.features & {"bias", "irregular"}
        )
        heads = attention.shape[1]
        tokens = int(self._real.sum())
        edges = tokens**2 if self._knows_later else min(tokens**2, int(visibility.edge_counts[row].sum()))
        self.size = heads * (4 * edges + tokens**2 // 8)
        self._is_stored = True
        if attention.q is not None and attention.k is not None:
            size = sum(tokens * t.shape[1] * t.shape[3] * float_size(t) for t in (attention.q, attention.k))
            if size < self.size and self._follows_from_q_and_k():
                self.size = size
                self._is_stored = False

    def _follows_from_q_and_k(self) -> bool:
        """A host that hands over its pattern, as TransformerLens does, has usually left it as q and k make it."""
        given = self._attention
        row = slice(self._row, self._row + 1)
        plain = replace(given, given_scores=None, given_pattern=None)
        if not plain.features <= _FOLLOWED:
            return False
        pairs = (
            (Tile(given, row, rows).pattern, Tile(plain, row, rows).pattern)
            for inputs, rows in tile_slices(given)
            if inputs.start == 0
        )
        return not given.is_given or all(
            bool(((real - made).abs() <= (_SAME_RATIO * made + 1e-30).clamp(max=_SAME_ATTENTION)).all())
            for real, made in pairs
        )

    def data(self) -> dict[str, Any]:
        sinks = self._attention.sink_logits
        return {
            "causal": self._is_causal,
            "knowsLaterScores": self._knows_later,
            "sinks": None if sinks is None else floats(sinks),
            **(self._stored() if self._is_stored else self._recipe()),
        }

    def _of_tokens(self, table: Tensor) -> Tensor:
        """From `[batch, head, token, ...]`."""
        return table[self._row].cpu()[:, self._real]

    def _edge_set(self, edges: EdgeSet) -> dict[str, Any]:
        rows = self._of_tokens(edges.rows).expand(self._attention.shape[1], -1)
        return {"rows": bits(rows), "keys": bits(edges.shared_keys[self._row].cpu()[self._real])}

    def _recipe(self) -> dict[str, Any]:
        attention, visibility = self._attention, self._attention.visibility
        assert attention.q is not None and attention.k is not None
        row_scale = attention.row_scale
        if row_scale is not None:
            row_scale = self._of_tokens(row_scale.expand(attention.shape[:3]))
        return {
            "q": floats(self._of_tokens(attention.q)),
            "k": floats(self._of_tokens(attention.k)),
            "groups": attention.k.shape[1],
            "width": attention.k.shape[3],
            "scale": float(attention.scale),
            "softcap": attention.softcap,
            "rowScale": None if row_scale is None else floats(row_scale),
            # A window counts any padding between the tokens.
            "slots": self._real.nonzero()[:, 0].tolist(),
            "before": visibility.before,
            "after": visibility.before if self._knows_later else visibility.after,
            "masked": list(map(self._edge_set, attention.masked)),
            "dropped": list(map(self._edge_set, attention.dropped)),
        }

    def _stored(self) -> dict[str, Any]:
        attention = self._attention
        is_hooked = bool(attention.features & {"given_pattern", "pattern_rewrites"})
        if self._knows_later:
            visibility = attention.visibility
            attention = replace(attention, visibility=replace(visibility, after=visibility.before))

        def pairwise(part: Callable[[Tile], Tensor]) -> Float[Tensor, "head query key"]:
            def whole(tile: Tile) -> Tensor:
                return part(tile).expand(tile.pattern.shape).to(attention.dtype)

            found = assemble(attention, whole, attention.shape[1], row=self._row)
            return found[0].cpu()[:, self._real][:, :, self._real]

        has_no_scores = is_hooked or attention.edges is not None
        scores = pairwise(lambda tile: tile.log_pattern if has_no_scores else tile.scores)
        states = pairwise(lambda tile: tile.allowed.int() + tile.kept.int())
        present = (states > 0) & ~(scores <= torch.finfo(attention.source.dtype).min / 2)
        stored = {
            "present": bits(present),
            "scores": floats(scores[present]),
            "kept": bits(states[present] == 2),
        }
        # A pattern that was set from outside need not sum to 1, and has lost any sink's share already.
        if is_hooked:
            return stored | {"mass": floats(pairwise(lambda tile: tile.pattern).sum(-1)), "sinks": None}
        return stored


def statistic_texts() -> dict[str, dict[str, str]]:
    keys = {name: KEYS[name] for name in _SHOWN}
    return {
        name: {"label": key.label, "reading": f"{key.reading} {key.caution}"} for name, key in keys.items()
    }


def head_statistics(connection: Connection, row: int) -> dict[str, list[float | None]]:
    values = dict(Sinks().update(connection))
    # Only tokens with ids have roles.
    with suppress(NotApplicableError):
        values |= HeadRoles().update(connection)
    return {
        name: [None if math.isnan(value) else value for value in values[name][row].tolist()]
        for name in _SHOWN
        if name in values
    }


def contribution_data(connection: Connection, row: int) -> dict[str, Any]:
    """For each key, the products of the heads' messages with each other, as a lower triangle."""
    call = connection._call
    if call.gate is not None:
        return {"noContribution": "a gate scales this layer's heads, and a what-if could change it"}
    try:
        grams = value_grams(call, Sweep(call.attention), call.tokens.slots)
    except NotApplicableError as reason:
        return {"noContribution": str(reason)}
    first, second = torch.tril_indices(connection.n_heads, connection.n_heads, device="cpu")
    return {"grams": floats(grams[row].cpu()[call.tokens.real[row]][:, first, second])}


def writes_data(writes: KeyWrites | str, numbers: dict[int, int]) -> dict[str, Any]:
    """`numbers` gives each token id its place in the page's vocabulary, and grows."""
    if isinstance(writes, str):
        return {"noWrites": writes}
    ids, places = writes.ids.unique(return_inverse=True)
    own = torch.tensor([numbers.setdefault(token, len(numbers)) for token in ids.tolist()], device="cpu")
    return {
        "isSoftCapped": writes.is_soft_capped,
        "topCount": places.shape[-1],
        "topTokens": counts(own[places]),
        "topLogits": floats(writes.logits),
        "logitScales": floats(writes.scales),
    }


def parts_size(heads: int, tokens: int) -> int:
    """In bytes, at most."""
    per_edge = 2 + 4 + 2 * 2 * TOP_PARTS * (2 + 4)
    return heads * tokens * (1 + keys_per_query(tokens) * per_edge)


def parts_data(parts: EdgeParts | str) -> dict[str, Any]:
    if isinstance(parts, str):
        return {"noParts": parts}
    return {
        "partNames": parts.names,
        "partCounts": counts(parts.counts),
        "partKeys": counts(parts.keys),
        "partLeads": floats(parts.leads),
        "partsPerSide": parts.parts.shape[-1],
        "parts": counts(parts.parts),
        "partValues": floats(parts.values),
        "partsAreBeforeCap": parts.is_soft_capped,
    }
