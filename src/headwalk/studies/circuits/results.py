"""The results of `patch_heads` and `edge_effects`."""

from collections import defaultdict
from typing import Any, ClassVar, SupportsIndex

import numpy as np
import pandas as pd
import xarray as xr

from headwalk._typing import checked
from headwalk.edits import Knockout
from headwalk.errors import InputError, MissingKeyError
from headwalk.results.findings.wording import token_at
from headwalk.results.kinds import interval_cells
from headwalk.results.names import COUNT, PER_INPUT, STDERR
from headwalk.results.result import Result, summarised
from headwalk.results.table import Summary, Table, format_number
from headwalk.select.per_input import each
from headwalk.studies.circuits.findings import edge_findings, patching_findings, rounding_of_mean

# The columns of the table of edges are arrays whose names begin with this.
EDGE = "edge_"
# Of each input's token ids, so that the explorer draws edges only on their own input.
DIGESTS = "input_digests"
_COLUMNS = ("input", "layer", "head", "query", "key", "effect", "exact", "query_token", "key_token")
_HEADS_SHOWN, _EDGES_SHOWN = 6, 12


def _checked_effects(data: xr.Dataset) -> xr.DataArray:
    """Each input's exact effect where there is one, and else its estimate."""
    effects = data["effect" + PER_INPUT]
    return data["exact" + PER_INPUT].fillna(effects) if "exact" in data else effects


def share_restored(data: xr.Dataset) -> tuple[dict[str, xr.DataArray], list[str]]:
    """A ratio of two means, whose error comes from each input's first-order part in it. And any notes."""
    effects, gaps = _checked_effects(data), data["source" + PER_INPUT] - data["baseline" + PER_INPUT]
    gap, notes = float(gaps.mean()), []
    if abs(gap) <= rounding_of_mean(data):
        gap = np.nan
        notes.append(
            "The metric's mean is the same on the inputs and their sources, so restored is not defined."
        )
    ratio = effects.mean("input") / gap
    parts = summarised({"restored": (effects - ratio * gaps) / gap + ratio, "gap": gaps})
    if abs(gap) < 2 * parts["gap" + STDERR]:
        # A ratio whose denominator may be zero has no bounded interval.
        parts["restored" + STDERR] *= np.nan
        notes.append(
            "The metric does not clearly differ between the inputs and their sources, so restored has no interval."
        )
    return {name: parts[name] for name in ("restored", "restored" + STDERR, "restored" + COUNT)}, notes


def _checked_column(edges: pd.DataFrame) -> pd.Series:
    """Each edge's exact effect where there is one, and else its estimate."""
    return edges["exact"].fillna(edges["effect"]) if "exact" in edges else edges["effect"]


def _largest(values: xr.DataArray, by: str, also: xr.DataArray | None = None) -> pd.Index:
    """For each label along `by`, the heads with the largest values, and any that `also` has."""
    sizes = abs(values).to_series().dropna().sort_values(ascending=False, kind="stable")
    is_shown = sizes.groupby(level=by).cumcount() < _HEADS_SHOWN
    if also is not None:
        is_shown |= also.to_series().notna()[sizes.index]
    order = {label: place for place, label in enumerate(values[by].values.tolist())}
    shown = sizes[is_shown].index
    return shown[np.argsort(shown.get_level_values(by).map(order), kind="stable")]


def _head_names(index: pd.Index, by: str) -> list[str]:
    return [f"{row[by]} {row['layer']}.{row['head']}" for row in index.to_frame().to_dict("records")]


class Patching(Result, kind="patching"):
    """From `patch_heads`. `effect` is the metric with one patch less `baseline`, by `site`, `layer` and `head`.

    `baseline` and `source` are the metric on each set, and `restored` is the mean effect over the mean of
    `source - baseline`. By gradient, `effect` is the estimate, and `exact` holds the real effects of the patches that
    were verified, with NaN elsewhere. `restored`, `top`, the findings and the plots use those wherever they exist.
    """

    def _checked(self) -> "Patching":
        """The same result, with the exact value as `effect` wherever there is one."""
        if "exact" not in self or "input" not in self.data.dims:
            return self
        effects = _checked_effects(self.data)
        return Patching(self.data.assign(summarised({"effect": effects}).data_vars))

    def top(
        self, key: str, n: SupportsIndex = 10, *, lowest: bool = False, **labels: Any
    ) -> list[tuple[int, int]]:
        """As for any result, but `"effect"` ranks a verified patch by its exact value."""
        return Result.top(self._checked(), key, n, lowest=lowest, **labels)

    @checked
    def per_input(self, key: str) -> xr.DataArray:
        if key == "restored":
            raise MissingKeyError(
                "restored is a ratio of two means, so no input has its own. Use per_input('effect')."
            )
        return super().per_input(key)

    def _findings(self) -> list[str]:
        return patching_findings(self._checked(), self["effect"])

    def _summary(self) -> Summary:
        protocol, exact = self.protocol, self.data.get("exact")
        shown = _largest(self._checked()["effect"], "site", exact)
        columns = {
            key: interval_cells(self, key)[shown] for key in ("effect", "exact", "restored") if key in self
        }
        baseline, source = (format_number(self[key].item()) for key in ("baseline", "source"))
        footer = [
            f"Change in {protocol['metric']}, which is {baseline} on the inputs and {source} on their sources. These "
            "are each site's largest, with paired 95% intervals."
        ]
        if protocol["queries"] is not None:
            footer.append(f"Only the rows {protocol['queries']} were patched.")
        if protocol.get("verify"):
            footer.append(
                "effect is a first-order estimate, and exact is the real patch. The order and restored use exact "
                "where there is one."
            )
        elif protocol["method"] == "gradient":
            footer.append("effect and restored are first-order estimates.")
        return Summary.of(protocol, [Table("site head", _head_names(shown, "site"), columns)], *footer)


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

    def _findings(self) -> list[str]:
        edges = self.edges
        return edge_findings(self, edges.assign(change=_checked_column(edges)))

    def _summary(self) -> Summary:
        protocol, edges = self.protocol, self._largest_edges(_EDGES_SHOWN)
        columns = {"input": edges["input"].astype(str), "query <- key": edges["ends"]}
        columns |= {key: edges[key] for key in ("effect", "exact") if key in edges}
        tables = [Table("head", [f"{edge.layer}.{edge.head}" for edge in edges.itertuples()], columns)]
        if "span_effect" in self:
            shown = _largest(self["span_effect"], "span")
            cells = interval_cells(self, "span_effect")[shown]
            tables.append(Table("span head", _head_names(shown, "span"), {"span_effect": cells}))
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
