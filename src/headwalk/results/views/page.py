"""A result as one page that needs no network.

The page is the template `assets/result.html`, filled with what the result says of itself: its findings, its summary,
its panels as pictures, its tables and its glossary. Everything is escaped, so users' text stays text.
"""

import base64
import io
from collections import defaultdict
from functools import cache
from typing import Any

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined

from headwalk.errors import InputError
from headwalk.results.result import Result
from headwalk.results.summary import format_number
from headwalk.results.views.panels import Panel
from headwalk.results.views.plots import laid_out

_DOTS_PER_INCH = 150
# Values this close, relative to their size, differ by rounding.
_SAME = 1e-5


@cache
def _environment() -> Environment:
    loader = PackageLoader("headwalk.results.views", "assets")
    environment = Environment(
        loader=loader, autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters["number"] = format_number
    return environment


def render(template: str, **values: Any) -> str:
    return _environment().get_template(template).render(**values)


def _picture(result: Result, panel: Panel) -> dict[str, Any]:
    from matplotlib.figure import Figure

    figure = Figure()
    laid_out([panel], figure, result._dimension)
    file = io.BytesIO()
    figure.savefig(file, format="png", dpi=_DOTS_PER_INCH)
    labels = [panel.title, *(ax.get_ylabel() for ax in reversed(figure.axes)), figure.axes[0].get_xlabel()]
    return {
        "is_wide": panel.width > 1,
        "png": base64.b64encode(file.getvalue()).decode(),
        "alt": "; ".join(filter(None, labels)).replace("\n", " "),
        "entry": result._entry(panel.key),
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


def _as_text(value: Any) -> str:
    if isinstance(value, dict):
        return "; ".join(f"{name}: {'default' if part is None else part}" for name, part in value.items())
    if isinstance(value, list):
        return "; ".join(filter(None, map(_as_text, value)))
    return "" if value is None else str(value)


def result_page(result: Result) -> str:
    no_plots = None
    try:
        panels = result._overview(result.keys(), is_overlaid=False)
    except InputError as reason:
        panels = []
        no_plots = f"There are too many panels for one page; use plot(). {reason}"

    # The pictures go under the question that they answer, and those of constant keys are folded away.
    questions, folded = defaultdict(list), defaultdict(list)
    for panel in panels:
        if constant := _constant(result, panel.key):
            folded[constant].append(_picture(result, panel))
        else:
            questions[result._entry(panel.key).question or result._question].append(_picture(result, panel))

    keys = result.keys()
    entries = {key: result._entry(key) for key in [*(p.key for p in panels if p.key not in keys), *keys]}
    protocol = {name.replace("_", " "): _as_text(value) for name, value in result.data.attrs.items()}
    # "statistics" says the same, in fewer words.
    protocol.pop("statistic options", None)
    return render(
        "result.html",
        title=f"headwalk {str(result.kind).replace('-', ' ')}",
        findings=result.findings(),
        summary=result._summary(),
        no_plots=no_plots,
        questions=questions,
        folded=folded,
        tables=result._page_tables(),
        glossary={key: entry for key, entry in entries.items() if entry.reading},
        protocol={name: text for name, text in protocol.items() if text},
    )
