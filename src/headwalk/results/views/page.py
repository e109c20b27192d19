"""A result as one page that needs no network."""

import base64
import io
from collections import defaultdict
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from headwalk.errors import InputError
from headwalk.results import Result
from headwalk.results.views.figures import laid_out
from headwalk.results.views.glossary import entry
from headwalk.results.views.panels import Panel, overview
from headwalk.results.views.templates import render
from headwalk.studies.circuits.edge_effects_result import EdgeEffects
from headwalk.studies.graphons.result import Graphon

_DOTS_PER_INCH = 150
_EDGES_LISTED = 2000
# Values this close, relative to their size, differ by rounding.
_SAME = 1e-5
# A statistic has a question of its own. These are the experiments'.
_QUESTIONS = {
    "ablation": "Does the target matter more than another token?",
    "norm-sweep": "Does a large state make a sink?",
    "comparison": "Where do the two models differ?",
    "graphon": "Do the inputs share one kernel?",
    "patching": "Which heads move the metric?",
    "edge-effects": "Which edges move the metric?",
}


def _figure(panel: Panel) -> dict[str, Any]:
    figure, buffer, words = Figure(), io.BytesIO(), entry(panel.key)
    laid_out([panel], figure)
    figure.savefig(buffer, format="png", dpi=_DOTS_PER_INCH)
    labels = filter(
        None, (panel.title, *(ax.get_ylabel() for ax in reversed(figure.axes)), figure.axes[0].get_xlabel())
    )
    return {
        "is_wide": panel.width > 1,
        "png": base64.b64encode(buffer.getvalue()).decode(),
        "alt": "; ".join(labels).replace("\n", " "),
        "title": words.label,
        "reading": words.reading,
    }


def _constant(result: Result, key: str) -> str | None:
    """What a key is everywhere, if its plot would show nothing else."""
    if key not in result:
        return None
    values = result[key].values[np.isfinite(result[key].values)]
    if not values.size:
        return f"{key} has no value"
    if values.size > 1 and np.ptp(values) <= _SAME * abs(values).max():
        return f"{key} is {values[0]:.3g} everywhere"
    return None


def _plots(result: Result) -> dict[str, Any]:
    """The figures by the question that they answer, and apart from them those of constant keys."""
    try:
        panels = overview([result], [""], everything=True)
    except InputError as reason:
        return {"no_plots": f"There are too many panels for one page; use plot(). {reason}"}
    questions, folded, constants = defaultdict(list), [], {}
    for panel in panels:
        if constant := _constant(result, panel.key):
            constants[panel.key] = constant
            folded.append(_figure(panel))
        else:
            question = entry(panel.key).question or _QUESTIONS.get(
                str(result.kind), "What else was measured?"
            )
            questions[question].append(_figure(panel))
    return {"questions": questions, "folded": folded, "constants": list(constants.values())}


def _heads(result: Result) -> Any:
    """A row for each layer and head, with every key that has them."""
    keys = [
        key
        for key in (*result, *result._plain_arrays)
        if key in result
        and {"layer", "head"} <= set(result[key].dims) <= {"mode", "length", "span", "site", "layer", "head"}
    ]
    return result.data[keys].reset_coords(drop=True).to_dataframe().dropna(how="all") if keys else None


def _edges(result: Result) -> Any:
    if not isinstance(result, EdgeEffects):
        return None
    edges = (
        result._largest_edges(_EDGES_LISTED)
        .drop(columns="ends")
        .set_index(["input", "layer", "head", "query", "key"])
    )
    return edges.assign(**{name: edges[name].map(repr) for name in ("query_token", "key_token")})


def _in_words(value: Any) -> str:
    if isinstance(value, dict):
        return "; ".join(f"{name}: {'default' if part is None else part}" for name, part in value.items())
    if isinstance(value, list):
        return "; ".join(filter(None, map(_in_words, value)))
    return "" if value is None else str(value)


def result_page(result: Result) -> str:
    keys = result.keys()
    if isinstance(result, Graphon):
        keys = ["kernel", "variance", *keys]
    elif isinstance(result, EdgeEffects):
        keys = ["effect", *keys]
    return render(
        "result.html",
        title=f"headwalk {str(result.kind).replace('-', ' ')}",
        findings=result.findings(),
        summary=result._summary(),
        protocol={
            name.replace("_", " "): words
            for name, value in result.protocol.items()
            if (words := _in_words(value))
        },
        plots=_plots(result),
        tables={
            name: table
            for name, table in (("edges", _edges(result)), ("heads", _heads(result)))
            if table is not None
        },
        glossary={key: entry(key) for key in keys if entry(key).reading},
    )
