"""The result of `edge_effects`."""

from collections import defaultdict
from typing import Any, ClassVar

import numpy as np
import pandas as pd

from headwalk._typing import checked
from headwalk.captures import Connection
from headwalk.edits import Knockout
from headwalk.errors import InputError
from headwalk.files import base_name
from headwalk.results.findings.estimates import interval_cells
from headwalk.results.findings.wording import token_at
from headwalk.results.result import Result
from headwalk.results.summary import Summary, Table, format_number
from headwalk.select.per_input import each
from headwalk.studies.circuits.findings import (
    edge_findings,
    head_names,
    largest,
)

# The columns of the table of edges are arrays whose names begin with this.
EDGE = "edge_"
# Of each input's token ids, so that the explorer draws edges only on their own input.
DIGESTS = "input_digests"
_COLUMNS = ("input", "layer", "head", "query", "key", "effect", "exact", "query_token", "key_token")
_EDGES_SHOWN = 12


def _checked_column(edges: pd.DataFrame) -> pd.Series:
    """Each edge's exact effect where there is one, and else its estimate."""
    return edges["exact"].fillna(edges["effect"]) if "exact" in edges else edges["effect"]


class EdgeEffects(Result, kind="edge-effects"):
    """From `edge_effects`. `baseline` is the metric with no knockout. With `spans`, `span_effect` is its estimated
    change when one head loses a whole span, by `layer`, `head` and `span`.
    """

    _plain_arrays: ClassVar[tuple[str, ...]] = (DIGESTS, *(EDGE + name for name in _COLUMNS))

    @property
    def edges(self) -> pd.DataFrame:
        """Each input's edges, the largest first: `input`, `layer`, `head`, `query`, `key`, `effect`, any `exact`,
        `query_token` and `key_token`. `effect` is the estimate, and `exact` the real change, which sets the order
        wherever it exists. A negative change means that the edge was helping. Positions count real tokens.
        """
        table = pd.DataFrame({name: self[EDGE + name].values for name in _COLUMNS if EDGE + name in self})
        table = table.iloc[np.lexsort((-_checked_column(table).abs(), table["input"]))].reset_index(drop=True)
        return table[table["input"].isin(np.ravel(self.data["input"]))]

    def _largest_edges(self, count: int) -> pd.DataFrame:
        """Over all inputs, with a column `ends` that names each one's two tokens."""
        edges = self.edges
        edges = edges.loc[_checked_column(edges).abs().nlargest(count).index]
        ends = [
            f"{token_at(e.query, e.query_token)} <- {token_at(e.key, e.key_token)}"
            for e in edges.itertuples()
        ]
        return edges.assign(ends=ends)

    def _chosen(self, edges: int | pd.DataFrame | None, input: int | None) -> pd.DataFrame:
        table = edges if isinstance(edges, pd.DataFrame) else self.edges
        if isinstance(edges, int):
            table = table.groupby("input").head(max(edges, 0))
        if table.empty:
            raise InputError("edges= holds no edge.")
        if input is not None and input not in (numbers := table["input"].unique().tolist()):
            raise InputError(f"None of these edges is in input {input}. Pass input= as one of {numbers}.")
        return table if input is None else table[table["input"] == input]

    @checked
    def knockouts(
        self, edges: int | pd.DataFrame | None = None, *, input: int | None = None
    ) -> list[Knockout]:
        """Edits that remove each input's `edges` largest, or the rows of a table cut from `result.edges`.

        They are for a run of all the same inputs, or with `input` for that one alone.
        """
        protocol, table, edits = self.protocol, self._chosen(edges, input), []
        size = protocol["inputs"] + protocol.get("empty_inputs", 0)
        for (layer, head), of_head in table.groupby(["layer", "head"]):
            # An edit removes every edge between its queries and its keys, so each query needs its own.
            rounds: dict[int, dict[int, Any]] = defaultdict(dict)
            for number, of_input in of_head.groupby("input"):
                for place, (query, keys) in enumerate(of_input.groupby("query")["key"]):
                    rounds[place][number] = int(query), keys.tolist()
            for ends in rounds.values():
                queries, keys = (
                    each([ends[n][side] if n in ends else None for n in range(size)])
                    if input is None and size > 1
                    else next(iter(ends.values()))[side]
                    for side in (0, 1)
                )
                edits.append(Knockout(queries, keys, mode=protocol["mode"], heads=[(int(layer), int(head))]))
        return edits

    @checked
    def to_networkx(self, edges: int | pd.DataFrame | None = None, *, input: int | None = None) -> Any:
        """One input's edges as a `MultiDiGraph` that runs from key to query, each keyed by its head, as in `"9.6"`.

        Nodes are positions, and a decoder's are `("decoder", position)`. An edge's `weight` is the size of its exact
        effect, or of its estimate if it was not verified. Without `input`, it is the first among the edges.
        """
        import networkx as nx

        graph, decoder = nx.MultiDiGraph(), self.protocol["decoder_layers"]
        table = self._chosen(edges, input)
        table = table[table["input"] == table["input"].iloc[0]]
        for edge, weight in zip(table.to_dict("records"), _checked_column(table).abs(), strict=True):
            kind = decoder.get(str(edge["layer"]))
            key = ("decoder", edge["key"]) if kind == "self" else edge["key"]
            query = edge["query"] if kind is None else ("decoder", edge["query"])
            graph.add_nodes_from(
                [(key, {"token": edge["key_token"]}), (query, {"token": edge["query_token"]})]
            )
            facts = {name: edge[name] for name in ("layer", "head", "effect", "exact") if name in edge}
            graph.add_edge(key, query, f"{edge['layer']}.{edge['head']}", weight=weight, **facts)
        return graph

    def _explored_edges(
        self, connections: list[Connection], row: int, edits: tuple[str, ...]
    ) -> dict[str, Any]:
        return effects_data(self, connections, row, edits)

    def _findings(self) -> list[str]:
        edges = self.edges
        return edge_findings(self, edges.assign(change=_checked_column(edges)))

    def _summary(self) -> Summary:
        protocol, edges = self.protocol, self._largest_edges(_EDGES_SHOWN)
        columns = {"input": edges["input"].astype(str), "query <- key": edges["ends"]}
        columns |= {key: edges[key] for key in ("effect", "exact") if key in edges}
        tables = [Table("head", [f"{edge.layer}.{edge.head}" for edge in edges.itertuples()], columns)]
        if "span_effect" in self:
            shown = largest(self["span_effect"], "span")
            cells = interval_cells(self, "span_effect")[shown]
            tables.append(Table("span head", head_names(shown, "span"), {"span_effect": cells}))
        removed = "edge or span" if "span_effect" in self else "edge"
        estimates = "effect and span_effect are" if "span_effect" in self else "effect is"
        exact = ", and exact is the real knockout" if "exact" in edges else ""
        return Summary.of(
            protocol,
            tables,
            f"Change in {protocol['metric']}, from {format_number(self['baseline'].item())}, if one {removed} is "
            f"knocked out in mode {protocol['mode']}. These are the largest {len(edges)} of the {len(self.edges)} in "
            "edges.",
            f"{estimates} estimated to first order{exact}.",
        )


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
