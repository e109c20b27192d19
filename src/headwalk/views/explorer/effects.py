"""Finds the explored input among those of an `edge_effects` result, and takes its edges."""

from typing import Any

import pandas as pd

from headwalk.connection import Connection
from headwalk.errors import InputError
from headwalk.record.spelling import decoded
from headwalk.report.circuits import EdgeEffects

_MOST_EDGES = 2000


def _spellings(connection: Connection, row: int, labels: list[str]) -> list[list[str]]:
    """For each token, the names that a result may have for it. A token with no id has the empty one."""
    tokens = connection._call.tokens
    if tokens.known_ids is None:
        return [[""] for _ in labels]
    tokenizer, ids = connection._tokenizer(), tokens.known_ids[row, tokens.real[row]].tolist()
    # NumPy drops the nulls that end a string.
    return [
        [label if tokenizer is None else decoded(tokenizer, [token]).rstrip("\0"), str(token)]
        for token, label in zip(ids, labels, strict=True)
    ]


def _difference(edges: pd.DataFrame, spellings: list[list[str]]) -> str | None:
    for end in ("query", "key"):
        for position, name in edges[[end, f"{end}_token"]].drop_duplicates().itertuples(index=False):
            if position >= len(spellings):
                return f"it has a token {position}, and this input has only {len(spellings)} tokens"
            if name not in spellings[position]:
                return f"its token {position} is {name!r}, and this input's is {spellings[position][0]!r}"
    return None


def _matching_input(effects: EdgeEffects, connection: Connection, row: int, labels: list[str]) -> int:
    protocol, spellings = effects.protocol, _spellings(connection, row, labels)
    advice = "Run hw.edge_effects on the input that you captured."
    if not (low := protocol["lengths"]["min"]) <= len(labels) <= (high := protocol["lengths"]["max"]):
        lengths = low if low == high else f"{low} to {high}"
        raise InputError(
            f"effects is of other inputs: they have {lengths} tokens, and this one has {len(labels)}. {advice}"
        )
    differences = {int(n): _difference(edges, spellings) for n, edges in effects.edges.groupby("input")}
    if not differences:
        raise InputError("effects holds no edge, since every estimate was 0.")
    matching = [number for number, difference in differences.items() if difference is None]
    if not matching:
        nearest = row if row in differences else min(differences)
        if connection._call.tokens.known_ids is not None and connection._tokenizer() is None:
            advice += " If it is the same, pass tokens=, since this capture has no tokenizer to name its own."
        raise InputError(
            f"effects is of other inputs. In its input {nearest}, {differences[nearest]}. {advice}"
        )
    if row in matching and protocol["inputs"] == connection._call.tokens.size:
        return row
    if len(matching) > 1:
        raise InputError(
            f"This input could be any of {matching[:10]} in effects. Capture all of its inputs in one call and "
            "choose with batch=, or run hw.edge_effects on this one alone."
        )
    return matching[0]


def effects_data(
    effects: EdgeEffects, connections: list[Connection], row: int, labels: list[str], edits: tuple[str, ...]
) -> dict[str, Any]:
    protocol, first = effects.protocol, connections[0]
    if first._origin is not None and protocol["model"] != first._origin.name:
        raise InputError(
            f"effects is of another model: {protocol['model']}, not {first._origin.name}. Run hw.edge_effects on "
            "the model that you captured."
        )
    number = _matching_input(effects, first, row, labels)
    edges = effects.edges[effects.edges["input"] == number]
    layers = [connection.layer for connection in connections]
    shown = edges[edges["layer"].isin(layers)]
    if shown.empty:
        raise InputError(
            f"effects has edges in layers {sorted(set(edges['layer'].tolist()))}, and this capture has {layers}."
        )
    notes = []
    if len(shown) < len(edges):
        notes.append(f"{len(edges) - len(shown)} of its {len(edges)} edges are in layers that are not shown.")
    if len(shown) > _MOST_EDGES:
        notes.append(f"Only the largest {_MOST_EDGES:,} are drawn.")
    if protocol["edits"] != (["; ".join(edits)] if edits else []):
        notes.append(
            f"It was measured under other edits than this capture: {', '.join(protocol['edits']) or 'none'}."
        )
    if first._call.tokens.known_ids is None:
        notes.append("These tokens have no ids, so nothing but their number shows that it is of this input.")
    columns = [name for name in ("layer", "head", "query", "key", "effect", "exact") if name in shown]
    records = shown[columns].head(_MOST_EDGES).to_dict("records")
    return {
        "input": number,
        "metric": protocol["metric"],
        "mode": protocol["mode"],
        "notes": notes,
        # An edge that was not verified has NaN for `exact`.
        "edges": [{name: value for name, value in record.items() if value == value} for record in records],
    }
