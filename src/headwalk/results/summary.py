"""A result's summary, and that summary as text."""

import shutil
import textwrap
from typing import Any, NamedTuple

import numpy as np
import xarray as xr

_LONG_HEADER = 9
INTERRUPTED = "Interrupted: these are the inputs that had finished."


SAMPLED_ROWS = "These are estimates; sampling_error(key) gives their errors."


def format_number(value: Any) -> str:
    if isinstance(value, str):
        return value
    if np.isnan(value):
        return "-"
    size = abs(value)
    return f"{value:.3g}" if size >= 1e5 or 0 < size < 1e-2 else f"{value:.{3 if size < 100 else 0}f}"


def terminal_width() -> int:
    return max(60, shutil.get_terminal_size((110, 24)).columns)


def _header_lines(name: str) -> list[str]:
    return textwrap.wrap(name.replace("_", "_ "), _LONG_HEADER + 1, break_long_words=False)


def text_table(label: str, rows: list[Any], columns: dict[str, Any]) -> str:
    """Right-aligned columns under wrapped names, in as many panels as the terminal needs."""
    headers = {name: [line.replace("_ ", "_") for line in _header_lines(name)] for name in columns}
    height = max(map(len, headers.values()), default=1)

    def column(header: list[str], cells: list[str]) -> list[str]:
        lines = [""] * (height - len(header)) + header + cells
        return [line.rjust(max(map(len, lines))) for line in lines]

    first = column([label], [str(row) for row in rows])
    panels = [first]
    for name, values in columns.items():
        lines = column(headers[name], [format_number(value) for value in values])
        if len(panels[-1][0]) + len(lines[0]) + 2 > terminal_width():
            panels.append(first)
        panels[-1] = [f"{left}  {right}" for left, right in zip(panels[-1], lines, strict=True)]
    return "\n\n".join("\n".join(line.rstrip() for line in panel if line.strip()) for panel in panels)


def _describe_model(protocol: dict[str, Any]) -> str:
    models = protocol.get("models", [protocol["model"]])
    name = models[0] if len(models) == 1 else f"{len(models)} checkpoints, from {models[0]} to {models[-1]}"
    basis = f", basis: {protocol['basis']}" if "basis" in protocol else ""
    return f"{name} ({protocol['host']}, {protocol['dtype']}, weights: {protocol['convention']}{basis})"


def _describe_inputs(protocol: dict[str, Any]) -> str:
    lengths, count = protocol["lengths"], protocol["inputs"]
    span = lengths["min"] if lengths["min"] == lengths["max"] else f"{lengths['min']} to {lengths['max']}"
    unit = "nodes or tokens" if protocol["host"] == "torch" else "tokens"
    parts = [f"{count} {'input' if count == 1 else 'inputs'} of {span} {unit}"]
    if protocol["host"] != "torch":
        bos = {True: "added", False: "not added"}.get(protocol["bos"], protocol["bos"])
        parts.append(f"BOS {bos}")
    if "edges" in protocol:
        parts.append(f"edges {protocol['edges']}")
    return "; ".join(parts)


def describe_protocol(protocol: dict[str, Any]) -> list[str]:
    lines = [_describe_model(protocol), _describe_inputs(protocol)]
    if protocol.get("window"):
        lines.append(
            f"The inputs are consecutive windows of {protocol['window']} tokens, taken as independent."
        )
    elif protocol.get("max_length") == protocol["lengths"]["max"]:
        lines.append(f"Each input was cut to at most {protocol['max_length']} tokens.")
    if protocol.get("chat_template"):
        lines.append("Conversations went through the tokenizer's chat template.")
    if protocol.get("rows") == "sampled":
        limit = f" (max_rows={protocol['max_rows']})" if protocol.get("max_rows") else ""
        lines.append(f"Rows sampled{limit}. {SAMPLED_ROWS}")
    lines += [f"Edits: {edits}" for edits in protocol["edits"]]
    if superseded := protocol.get("superseded"):
        lines.append(f"Measured under an earlier release's definition of {'; '.join(superseded)}.")
    if protocol["interrupted"]:
        lines.append(INTERRUPTED)
    return lines


def wrapped(lines: list[str]) -> str:
    return "\n".join(textwrap.fill(line, terminal_width()) for line in lines)


def with_interval(mean: float, low: float, high: float) -> str:
    bounds = "" if np.isnan(low) else f" [{format_number(low)}, {format_number(high)}]"
    return format_number(mean) + bounds


class Table(NamedTuple):
    label: str
    rows: list[Any]
    columns: dict[str, Any]


class Summary(NamedTuple):
    """What a result shows when printed, in a notebook, and at the top of its page."""

    header: list[str]
    tables: list[Table]
    footer: list[str]

    @classmethod
    def of(cls, protocol: dict[str, Any], tables: list[Table], *footer: str) -> "Summary":
        header = (
            describe_protocol(protocol) if "model" in protocol else [f"{protocol['inputs']} score matrices"]
        )
        return cls(
            header,
            [table for table in tables if table.columns],
            list(dict.fromkeys([*footer, *protocol["skipped"].values(), *protocol["notes"]])),
        )

    def text(self) -> str:
        return "\n\n".join(
            [wrapped(self.header), *(text_table(*table) for table in self.tables), wrapped(self.footer)]
        )


def by_span(data: xr.Dataset, keys: list[str]) -> dict[str, xr.DataArray]:
    """The keys whose last dimension is the spans, as one array for each span, named "key span"."""
    return {
        f"{key} {span}": data[key].isel({dim: index}, drop=True)
        for key in keys
        for dim in data[key].dims[-1:]
        if str(dim).endswith("span")
        for index, span in enumerate(data[dim].values)
    }


def not_shown(keys: list[str], columns: list[str]) -> list[str]:
    hidden = [key for key in keys if not any(name == key or name.startswith(f"{key} ") for name in columns)]
    return [f"Not shown: {', '.join(hidden)}. Read or plot each by its key."] if hidden else []


def means_by(data: xr.Dataset, keys: list[str], dim: str) -> Table:
    """Each key's mean over its other dimensions, leaving out NaN; or for a key that is a maximum, the highest."""
    maxima = data.attrs.get("maxima", ())
    return Table(
        dim,
        data[dim].values.tolist(),
        {
            key: data[key].to_series().groupby(dim).agg("max" if key in maxima else "mean").to_numpy()
            for key in keys
        },
    )
