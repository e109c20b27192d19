"""The result of `edge_effects`: the single edges whose loss moves the metric most.

An edge belongs to one input, so it has no mean and no interval. The edges are therefore a table, and not a key. Each
column of that table is kept as a plain array, so that it is saved and loaded like the rest.
"""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any, ClassVar, SupportsIndex

import numpy as np
import pandas as pd

from headwalk._typing import checked
from headwalk.captures import Connection
from headwalk.edits import Knockout
from headwalk.errors import InputError
from headwalk.files import base_name
from headwalk.results.arrays import from_to
from headwalk.results.findings.wording import HEADS_NAMED, counted, metric_named, named
from headwalk.results.result import Entry, Result
from headwalk.results.summary import Summary, Table, format_number
from headwalk.results.views.panels import Bars, Panel
from headwalk.select.per_input import each
from headwalk.studies.circuits.findings import (
    GLOSSARY,
    how_estimates_held,
    largest_heads,
    rounding_limit,
    table_of_largest,
)

# The columns of the table of edges are arrays whose names begin with this.
EDGE = "edge_"
# Of each input's token ids, so that the explorer draws edges only on their own input.
DIGESTS = "input_digests"
_COLUMNS = ("input", "layer", "head", "query", "key", "effect", "exact", "query_token", "key_token")
_EDGES_PRINTED = 12
_EDGES_DRAWN = 14
_EDGES_ON_A_PAGE = 2000


def _real_effects(edges: pd.DataFrame) -> pd.Series:
    """NaN for an edge that was not verified."""
    return edges.reindex(columns=["exact"])["exact"]


def _changes(edges: pd.DataFrame) -> pd.Series:
    """Each edge's exact effect where there is one, and else its estimate."""
    return _real_effects(edges).fillna(edges["effect"])


def _token_at(position: SupportsIndex, token: str) -> str:
    return f"{position} {token!r}" if token else str(position)


class EdgeEffects(Result, kind="edge-effects"):
    """From `edge_effects`. `baseline` is the metric with no knockout. With `spans`, `span_effect` is its estimated
    change when one head loses a whole span, by `layer`, `head` and `span`.
    """

    _question = "Which edges move the metric?"
    _glossary: ClassVar[Mapping[str, Entry]] = GLOSSARY
    _plain_arrays = (DIGESTS, *(EDGE + name for name in _COLUMNS))

    @property
    def edges(self) -> pd.DataFrame:
        """Each input's edges, the largest first: `input`, `layer`, `head`, `query`, `key`, `effect`, any `exact`,
        `query_token` and `key_token`. `effect` is the estimate, and `exact` the real change, which sets the order
        wherever it exists. A negative change means that the edge was helping. Positions count real tokens.
        """
        table = pd.DataFrame({name: self[EDGE + name].values for name in _COLUMNS if EDGE + name in self})
        table = table.iloc[np.lexsort((-_changes(table).abs(), table["input"]))].reset_index(drop=True)
        return table[table["input"].isin(np.ravel(self.data["input"]))]

    def _largest_edges(self, count: int) -> pd.DataFrame:
        """Over all inputs, with a column `ends` that names each one's two tokens."""
        edges = self.edges
        edges = edges.loc[_changes(edges).abs().nlargest(count).index]
        ends = [
            f"{_token_at(e.query, e.query_token)} <- {_token_at(e.key, e.key_token)}"
            for e in edges.itertuples()
        ]
        return edges.assign(ends=ends)

    def _chosen(self, edges: int | pd.DataFrame | None, input: int | None) -> pd.DataFrame:
        table = edges if isinstance(edges, pd.DataFrame) else self.edges
        if isinstance(edges, int):
            table = table.groupby("input").head(max(edges, 0))
        if table.empty:
            raise InputError("edges= holds no edge.")
        numbers = table["input"].unique().tolist()
        if input is not None and input not in numbers:
            raise InputError(f"None of these edges is in input {input}. Pass input= as one of {numbers}.")
        return table if input is None else table[table["input"] == input]

    @checked
    def knockouts(
        self, edges: int | pd.DataFrame | None = None, *, input: int | None = None
    ) -> list[Knockout]:
        """Edits that remove each input's `edges` largest, or the rows of a table cut from `result.edges`.

        They are for a run of all the same inputs, or with `input` for that one alone.
        """
        protocol = self._protocol
        size = protocol["inputs"] + protocol["empty_inputs"]
        edits = []
        for (layer, head), of_head in self._chosen(edges, input).groupby(["layer", "head"]):
            # An edit removes every edge between its queries and its keys, so each query needs its own.
            rounds: dict[int, dict[int, Any]] = defaultdict(dict)
            for number, of_input in of_head.groupby("input"):
                for place, (query, keys) in enumerate(of_input.groupby("query")["key"]):
                    rounds[place][number] = int(query), keys.tolist()
            for ends in rounds.values():
                if input is None and size > 1:
                    pairs = [ends.get(number, (None, None)) for number in range(size)]
                    queries, keys = (each(list(side)) for side in zip(*pairs, strict=True))
                else:
                    queries, keys = next(iter(ends.values()))
                edits.append(Knockout(queries, keys, mode=protocol["mode"], heads=[(int(layer), int(head))]))
        return edits

    @checked
    def to_networkx(self, edges: int | pd.DataFrame | None = None, *, input: int | None = None) -> Any:
        """One input's edges as a `MultiDiGraph` that runs from key to query, each keyed by its head, as in `"9.6"`.

        Nodes are positions, and a decoder's are `("decoder", position)`. An edge's `weight` is the size of its exact
        effect, or of its estimate if it was not verified. Without `input`, it is the first among the edges.
        """
        import networkx as nx

        graph = nx.MultiDiGraph()
        decoder = self._protocol["decoder_layers"]
        table = self._chosen(edges, input)
        table = table[table["input"] == table["input"].iloc[0]]
        for edge, weight in zip(table.to_dict("records"), _changes(table).abs(), strict=True):
            kind = decoder.get(str(edge["layer"]))
            key = ("decoder", edge["key"]) if kind == "self" else edge["key"]
            query = edge["query"] if kind is None else ("decoder", edge["query"])
            graph.add_nodes_from(
                [(key, {"token": edge["key_token"]}), (query, {"token": edge["query_token"]})]
            )
            facts = {name: edge[name] for name in ("layer", "head", "effect", "exact") if name in edge}
            graph.add_edge(key, query, f"{edge['layer']}.{edge['head']}", weight=weight, **facts)
        return graph

    def _findings(self) -> list[str]:
        protocol, edges = self._protocol, self.edges
        if edges.empty and protocol["interrupted"]:
            return ["The run stopped before any edge was found to have an effect."]
        if edges.empty:
            return ["No edge has an estimated effect on the metric."]
        rounding = protocol["rounding"]
        largest = _changes(edges).abs().max()
        if largest <= rounding:
            lines = ["No edge that was kept changes the metric by more than rounding does."]
        else:
            lines = _largest_in_words(edges)
        to_first = (edges["key"] == 0).sum()
        if protocol["mode"] == "renormalize" and to_first > len(edges) / 2:
            lines.append(
                f"{to_first} of them lead to position 0. Renormalizing without a sink rescales a whole row, which can "
                "hide the other edges. To see those, pass mode='drop'."
            )
        if "span_effect" in self:
            for span in self.data["span"].values.tolist():
                subject = f"The estimated change from losing the span {span!r}"
                lines += largest_heads(self, "span_effect", {"span": span}, subject)
        exact = _real_effects(edges).dropna()
        lines += how_estimates_held(edges["effect"][exact.index], exact, rounding)
        if len(exact) < len(edges):
            lines.append(
                f"{counted(len(edges) - len(exact), 'estimate')} went unchecked, and can be wrong in sign. To check "
                "every edge, pass verify=None."
            )
        return lines + rounding_limit(largest, rounding)

    def _summary(self) -> Summary:
        protocol = self._protocol
        edges = self._largest_edges(_EDGES_PRINTED)
        columns = {"input": edges["input"].astype(str), "query <- key": edges["ends"]}
        columns |= {key: edges[key] for key in ("effect", "exact") if key in edges}
        tables = [Table("head", [f"{edge.layer}.{edge.head}" for edge in edges.itertuples()], columns)]
        if "span_effect" in self:
            tables.append(table_of_largest(self, ["span_effect"], self["span_effect"], "span"))
        removed = "edge or span" if "span_effect" in self else "edge"
        estimates = "effect and span_effect are" if "span_effect" in self else "effect is"
        exact = ", and exact is the real knockout" if "exact" in edges else ""
        return Summary.of(
            protocol,
            tables,
            f"Change in {metric_named(protocol)}, from {format_number(self['baseline'].item())}, if one {removed} is "
            f"knocked out in mode {protocol['mode']}. These are the largest {len(edges)} of the {len(self.edges)} in "
            "edges.",
            f"{estimates} estimated to first order{exact}.",
        )

    def _overview(self, keys: list[str], is_overlaid: bool) -> list[Panel]:
        edges = self._largest_edges(_EDGES_DRAWN)
        names = [f"head {edge.layer}.{edge.head}: {edge.ends}" for edge in edges.itertuples()]
        if edges["input"].nunique() > 1:
            names = [f"input {number}, {name}" for number, name in zip(edges["input"], names, strict=True)]
        bars = Bars(
            names,
            edges["effect"].to_numpy(),
            _real_effects(edges).to_numpy(),
            names_label="Edge, from key to query",
            real_label="real knockout",
            key="effect",
            label="Change in the metric if knocked out",
        )
        return [bars, *self._panels("span_effect", is_overlaid)] if "span_effect" in self else [bars]

    def _page_tables(self) -> dict[str, pd.DataFrame]:
        edges = self._largest_edges(_EDGES_ON_A_PAGE).drop(columns="ends")
        edges = edges.assign(**{name: edges[name].map(repr) for name in ("query_token", "key_token")})
        return {
            "edges": edges.set_index(["input", "layer", "head", "query", "key"]),
            **super()._page_tables(),
        }

    def _explored_edges(
        self, connections: list[Connection], row: int, edits: tuple[str, ...]
    ) -> dict[str, Any]:
        """The explored input's edges, for the explorer to draw."""
        protocol = self._protocol
        first = connections[0]
        if first._origin is not None and base_name(protocol["model"]) != base_name(first._origin.name):
            raise InputError(
                f"effects is of another model: {protocol['model']}, not {first._origin.name}. Run hw.edge_effects on "
                "the model that you captured."
            )
        number = self._matching_input(first, row)
        edges = self.edges[self.edges["input"] == number]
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
            notes.append(
                f"{len(edges) - len(shown)} of its {len(edges)} edges are in layers that are not shown."
            )
        if len(shown) > _EDGES_ON_A_PAGE:
            notes.append(f"Only the largest {_EDGES_ON_A_PAGE:,} are drawn.")
        if protocol["edits"] != (["; ".join(edits)] if edits else []):
            notes.append(
                f"It was measured under other edits than this capture: {', '.join(protocol['edits']) or 'none'}."
            )
        if first._call.tokens.known_ids is None:
            notes.append(
                "These tokens have no ids, so nothing but their number shows that it is of this input."
            )
        columns = [name for name in ("layer", "head", "query", "key", "effect", "exact") if name in shown]
        records = shown[columns].head(_EDGES_ON_A_PAGE).to_dict("records")
        return {
            "input": number,
            "metric": protocol["metric"],
            "mode": protocol["mode"],
            "notes": notes,
            # An edge that was not verified has NaN for `exact`.
            "edges": [
                {name: value for name, value in record.items() if pd.notna(value)} for record in records
            ],
        }

    def _matching_input(self, connection: Connection, row: int) -> int:
        """The one with the same token ids; or where there are no ids, the one that could be as long."""
        advice = "Run hw.edge_effects on the input that you captured."
        if DIGESTS not in self:
            raise InputError(f"effects does not record which inputs it is of. {advice}")
        tokens = connection._call.tokens
        size = int(tokens.real[row].sum())
        shortest, longest = (self._protocol["lengths"][end] for end in ("min", "max"))
        is_same = (self[DIGESTS] == int(tokens.id_digests()[row])).any("text")
        numbers = set(self.data["input"][is_same].values.tolist())
        if tokens.known_ids is None:
            ends = self.edges[["input", "query", "key"]].groupby("input").max().max(axis=1)
            numbers = numbers - set(ends.index[ends >= size]) if shortest <= size <= longest else set()
        if not numbers:
            raise InputError(
                f"effects is of other inputs: none has this one's tokens. They have {from_to(shortest, longest)} "
                f"tokens, and this one has {size}. {advice} A BOS token on one side only is a common cause."
            )
        if row in numbers and self._protocol["inputs"] == tokens.size:
            return row
        if len(numbers) > 1:
            raise InputError(
                f"This input could be any of {sorted(numbers)[:10]} in effects. Capture all of its inputs in one call "
                "and choose with batch=, or run hw.edge_effects on this one alone."
            )
        return numbers.pop()


def _largest_in_words(edges: pd.DataFrame) -> list[str]:
    changes = _changes(edges)
    place = changes.abs().idxmax()
    edge = edges.loc[place]
    change = "change" if pd.notna(_real_effects(edges)[place]) else "estimated change"
    sizes = changes.abs().groupby([edges["layer"], edges["head"]]).sum().nlargest(HEADS_NAMED)
    return [
        f"Among the {counted(len(edges), 'edge')} kept, the largest {change} in the metric from knocking out one is "
        f"{format_number(changes[place])}, in input {edge['input']}, where in head {edge['layer']}.{edge['head']} "
        f"query {_token_at(edge['query'], edge['query_token'])} reads key {_token_at(edge['key'], edge['key_token'])}.",
        f"Their changes' sizes add up to the most in {named('head', [f'{n}.{head}' for n, head in sizes.index])}. "
        "Each edge is of one input, so it has no interval.",
    ]
