"""The results of `patch_heads` and `edge_effects`."""

from collections import defaultdict
from typing import Any, ClassVar

import numpy as np
import pandas as pd
import xarray as xr

from headwalk._typing import checked
from headwalk.errors import InputError, MissingKeyError
from headwalk.interventions import Knockout
from headwalk.record.selectors import each
from headwalk.report.findings.circuits import edge_findings, patching_findings
from headwalk.report.findings.wording import token_at
from headwalk.report.kinds import interval_cells
from headwalk.report.names import COUNT, PER_INPUT, STDERR
from headwalk.report.result import Result, summarised
from headwalk.report.table import Summary, Table, format_number

# The columns of the table of edges are arrays whose names begin with this.
EDGE = "edge_"
# Of each input's token ids, so that the explorer draws edges only on their own input.
DIGESTS = "input_digests"
_COLUMNS = ("input", "layer", "head", "query", "key", "effect", "exact", "query_token", "key_token")
_HEADS_SHOWN, _EDGES_SHOWN = 6, 12


def share_restored(data: xr.Dataset) -> tuple[dict[str, xr.DataArray], list[str]]:
    """A ratio of two means, whose error comes from each input's first-order part in it. And any notes."""
    effects, gaps = data["effect" + PER_INPUT], data["source" + PER_INPUT] - data["baseline" + PER_INPUT]
    gap = float(gaps.mean())
    is_zero = abs(gap) <= 1e-6 * float(abs(data["baseline" + PER_INPUT]).mean() + abs(gaps).mean())
    ratio = data["effect"] / (np.nan if is_zero else gap)
    parts = summarised(
        {"restored": (effects - ratio * gaps) / (np.nan if is_zero else gap) + ratio, "gap": gaps}
    )
    notes = []
    if is_zero:
        notes = ["The metric's mean is the same on the inputs and their sources, so restored is not defined."]
    elif abs(gap) < 2 * parts["gap" + STDERR]:
        notes = [
            "The metric does not clearly differ between the inputs and their sources, so restored is unreliable."
        ]
    return {name: parts[name] for name in ("restored", "restored" + STDERR, "restored" + COUNT)}, notes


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
    `source - baseline`. After `verify`, `exact` holds the real effects of the patches that were run, and NaN elsewhere.
    """

    @checked
    def per_input(self, key: str) -> xr.DataArray:
        if key == "restored":
            raise MissingKeyError(
                "restored is a ratio of two means, so no input has its own. Use per_input('effect')."
            )
        return super().per_input(key)

    def _findings(self) -> list[str]:
        return patching_findings(self)

    def _summary(self) -> Summary:
        protocol, exact = self.protocol, self.data.get("exact")
        shown = _largest(self["effect"], "site", exact)
        columns = {
            key: interval_cells(self, key)[shown] for key in ("effect", "exact", "restored") if key in self
        }
        baseline, source = (format_number(self[key].item()) for key in ("baseline", "source"))
        footer = [
            f"Change in {protocol['metric']}, which is {baseline} on the inputs and {source} on their sources. These "
            "are each site's largest, with paired 95% intervals."
        ]
        footer += [f"Only the rows {protocol['queries']} were patched."] * (protocol["queries"] is not None)
        if protocol["method"] == "gradient":
            footer.append(
                "effect and restored are first-order estimates. "
                + ("verify= runs the largest for real." if exact is None else "exact is the real patch.")
            )
        return Summary.of(protocol, [Table("site head", _head_names(shown, "site"), columns)], *footer)


class EdgeEffects(Result, kind="edge-effects"):
    """From `edge_effects`. `baseline` is the metric with no knockout. With `spans`, `span_effect` is its estimated
    change when one head loses a whole span, by `layer`, `head` and `span`.
    """

    _plain_arrays: ClassVar[tuple[str, ...]] = (DIGESTS, *(EDGE + name for name in _COLUMNS))

    @property
    def edges(self) -> pd.DataFrame:
        """Each input's edges, the largest first: `input`, `layer`, `head`, `query`, `key`, `effect`, any `exact`,
        `query_token` and `key_token`. Positions count real tokens. A negative effect means that the edge was helping.
        """
        table = pd.DataFrame({name: self[EDGE + name].values for name in _COLUMNS if EDGE + name in self})
        return table[table["input"].isin(np.ravel(self.data["input"]))]

    def _largest_edges(self, count: int) -> pd.DataFrame:
        """Over all inputs, with a column `ends` that names each one's two tokens."""
        edges = self.edges
        edges = edges.loc[edges["effect"].abs().nlargest(count).index]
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

        Nodes are positions, and a decoder's are `("decoder", position)`. An edge's `weight` is the size of its effect.
        Without `input`, it is the first among the edges.
        """
        import networkx as nx

        graph, decoder = nx.MultiDiGraph(), self.protocol["decoder_layers"]
        table = self._chosen(edges, input)
        for edge in table[table["input"] == table["input"].iloc[0]].to_dict("records"):
            kind = decoder.get(str(edge["layer"]))
            key = ("decoder", edge["key"]) if kind == "self" else edge["key"]
            query = edge["query"] if kind is None else ("decoder", edge["query"])
            graph.add_nodes_from(
                [(key, {"token": edge["key_token"]}), (query, {"token": edge["query_token"]})]
            )
            facts = {name: edge[name] for name in ("layer", "head", "effect", "exact") if name in edge}
            graph.add_edge(key, query, f"{edge['layer']}.{edge['head']}", weight=abs(edge["effect"]), **facts)
        return graph

    def _findings(self) -> list[str]:
        return edge_findings(self, self.edges)

    def _summary(self) -> Summary:
        protocol, edges = self.protocol, self._largest_edges(_EDGES_SHOWN)
        columns = {"input": edges["input"].astype(str), "query <- key": edges["ends"]}
        columns |= {key: edges[key] for key in ("effect", "exact") if key in edges}
        tables = [Table("head", [f"{edge.layer}.{edge.head}" for edge in edges.itertuples()], columns)]
        if "span_effect" in self:
            shown = _largest(self["span_effect"], "span")
            cells = interval_cells(self, "span_effect")[shown]
            tables.append(Table("span head", _head_names(shown, "span"), {"span_effect": cells}))
        return Summary.of(
            protocol,
            tables,
            f"Change in {protocol['metric']}, from {format_number(self['baseline'].item())}, if one edge"
            f"{' or span' * ('span_effect' in self)} is knocked out in mode {protocol['mode']}. These are the largest "
            f"{len(edges)} of the {len(self.edges)} in edges.",
            "Effects are first-order estimates, and can mislead. "
            + (
                "exact is the real knockout."
                if "exact" in edges
                else "verify= knocks the largest out for real."
            ),
        )
