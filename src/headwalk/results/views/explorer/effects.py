"""Finds the explored input among those of an `edge_effects` result, and takes its edges."""

from typing import Any

from headwalk.captures import Connection
from headwalk.errors import InputError
from headwalk.files import base_name
from headwalk.studies.circuits.results import DIGESTS, EdgeEffects

_MOST_EDGES = 2000


def _candidates(effects: EdgeEffects, connection: Connection, row: int) -> list[int]:
    """The inputs with the same token ids; or where there are no ids, those that could be as long."""
    tokens, advice = connection._call.tokens, "Run hw.edge_effects on the input that you captured."
    size, lengths = int(tokens.real[row].sum()), effects.protocol["lengths"]
    if DIGESTS not in effects:
        raise InputError(f"effects does not record which inputs it is of. {advice}")
    is_same = (effects[DIGESTS] == int(tokens.id_digests()[row])).any("text")
    numbers = set(effects.data["input"][is_same].values.tolist())
    if tokens.known_ids is None:
        ends = effects.edges[["input", "query", "key"]].groupby("input").max().max(axis=1)
        numbers = (
            numbers - set(ends.index[ends >= size]) if lengths["min"] <= size <= lengths["max"] else set()
        )
    if not numbers:
        span = " to ".join(map(str, dict.fromkeys((lengths["min"], lengths["max"]))))
        raise InputError(
            f"effects is of other inputs: none has this one's tokens. They have {span} tokens, and this one has "
            f"{size}. {advice} A BOS token on one side only is a common cause."
        )
    return sorted(numbers)


def _matching_input(effects: EdgeEffects, connection: Connection, row: int) -> int:
    protocol, matching = effects.protocol, _candidates(effects, connection, row)
    if row in matching and protocol["inputs"] == connection._call.tokens.size:
        return row
    if len(matching) > 1:
        raise InputError(
            f"This input could be any of {matching[:10]} in effects. Capture all of its inputs in one call and "
            "choose with batch=, or run hw.edge_effects on this one alone."
        )
    return matching[0]


def effects_data(
    effects: EdgeEffects, connections: list[Connection], row: int, edits: tuple[str, ...]
) -> dict[str, Any]:
    protocol, first = effects.protocol, connections[0]
    if first._origin is not None and base_name(protocol["model"]) != base_name(first._origin.name):
        raise InputError(
            f"effects is of another model: {protocol['model']}, not {first._origin.name}. Run hw.edge_effects on "
            "the model that you captured."
        )
    number = _matching_input(effects, first, row)
    edges = effects.edges[effects.edges["input"] == number]
    if edges.empty:
        raise InputError("effects holds no edge of this input, since every estimate was 0.")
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
