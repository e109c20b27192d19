"""What a result shows below its findings: a header on how it was measured, some tables, and a footer.

A result gives these as a `Summary`. The same one is printed as text, shown in a notebook and put at the top of a page.
"""

import shutil
import textwrap
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import xarray as xr

from headwalk.results.arrays import from_to

INTERRUPTED = "Interrupted: this is what had finished by then."
_HEADER_WIDTH = 10


def format_number(value: Any) -> str:
    if isinstance(value, str):
        return value
    if np.isnan(value):
        return "-"
    size = abs(value)
    if size >= 1e5 or 0 < size < 1e-2:
        return f"{value:.3g}"
    return f"{value:.3f}" if size < 100 else f"{value:.0f}"


def with_interval(mean: float, low: float, high: float) -> str:
    bounds = "" if np.isnan(low) else f" [{format_number(low)}, {format_number(high)}]"
    return format_number(mean) + bounds


def _terminal_width() -> int:
    return max(60, shutil.get_terminal_size((110, 24)).columns)


def _wrapped(lines: list[str], **style: Any) -> str:
    return "\n".join(textwrap.fill(line, _terminal_width(), **style) for line in lines)


def _header_lines(name: str) -> list[str]:
    """A long name breaks after its underscores."""
    lines = textwrap.wrap(name.replace("_", "_ "), _HEADER_WIDTH, break_long_words=False)
    return [line.replace("_ ", "_") for line in lines]


class Table(NamedTuple):
    """`label` stands above the rows' names. Each column has a number or a text for each row."""

    label: str
    rows: list[Any]
    columns: dict[str, Any]

    def text(self) -> str:
        """Right-aligned columns under wrapped names, in as many parts as the terminal needs.

        pandas' own `to_string` sets such names a single space apart, where they run into each other.
        """
        height = max(len(_header_lines(name)) for name in self.columns)

        def column(header: list[str], cells: Iterable[str]) -> list[str]:
            lines = [*[""] * (height - len(header)), *header, *cells]
            width = max(map(len, lines))
            return [line.rjust(width) for line in lines]

        first = column([self.label], map(str, self.rows))
        parts = [first]
        for name, values in self.columns.items():
            lines = column(_header_lines(name), map(format_number, values))
            if len(parts[-1][0]) + len(lines[0]) + 2 > _terminal_width():
                parts.append(first)
            parts[-1] = [f"{left}  {right}" for left, right in zip(parts[-1], lines, strict=True)]
        return "\n\n".join("\n".join(line.rstrip() for line in part if line.strip()) for part in parts)


class Summary(NamedTuple):
    header: list[str]
    tables: list[Table]
    footer: list[str]

    @classmethod
    def of(cls, protocol: Mapping[str, Any], tables: list[Table], *footer: str) -> "Summary":
        """The protocol gives the header, and its notes end the footer."""
        header = _describe_run(protocol) if "model" in protocol else []
        lines = dict.fromkeys([*footer, *protocol["skipped"].values(), *protocol["notes"]])
        return cls(header, [table for table in tables if table.columns and table.rows], list(lines))

    def text(self, findings: list[str]) -> str:
        bullets = _wrapped(findings, initial_indent="- ", subsequent_indent="  ", break_on_hyphens=False)
        parts = [bullets, _wrapped(self.header), *map(Table.text, self.tables), _wrapped(self.footer)]
        return "\n\n".join(filter(None, parts))


def _describe_model(protocol: Mapping[str, Any]) -> str:
    models = protocol["models"] or [protocol["model"]]
    name = models[0] if len(models) == 1 else f"{len(models)} checkpoints, from {models[0]} to {models[-1]}"
    basis = f", basis: {protocol['basis']}" if protocol["basis"] else ""
    return f"{name} ({protocol['host']}, {protocol['dtype']}, weights: {protocol['convention']}{basis})"


def _describe_inputs(protocol: Mapping[str, Any]) -> str:
    count = protocol["inputs"]
    lengths = from_to(protocol["lengths"]["min"], protocol["lengths"]["max"])
    line = f"{count} {'input' if count == 1 else 'inputs'} of {lengths}"
    if protocol["host"] == "torch":
        line += " nodes or tokens"
    else:
        bos = {True: "added", False: "not added"}.get(protocol["bos"], protocol["bos"])
        line += f" tokens; BOS {bos}"
    return f"{line}; edges {protocol['edges']}" if protocol["edges"] else line


def _describe_run(protocol: Mapping[str, Any]) -> list[str]:
    lines = [_describe_model(protocol), _describe_inputs(protocol)]
    if protocol["window"]:
        lines.append(
            f"The inputs are consecutive windows of {protocol['window']} tokens, taken as independent."
        )
    elif protocol["max_length"] == protocol["lengths"]["max"]:
        lines.append(f"Each input was cut to at most {protocol['max_length']} tokens.")
    if protocol["chat_template"]:
        lines.append("Conversations went through the tokenizer's chat template.")
    if protocol["rows"] == "sampled":
        limit = f" (max_rows={protocol['max_rows']})" if protocol["max_rows"] else ""
        lines.append(f"Rows sampled{limit}. These are estimates; sampling_error(key) gives their errors.")
    lines += [f"Edits: {edits}" for edits in protocol["edits"]]
    if protocol["superseded"]:
        lines.append(
            f"Measured under an earlier release's definition of {'; '.join(protocol['superseded'])}."
        )
    return lines


def means_by(dim: str, arrays: Mapping[str, xr.DataArray], maxima: Iterable[str] = ()) -> Table:
    """A column for each array: its mean over its other dimensions, leaving out NaN, or for `maxima` the highest."""
    columns = {
        name: array.to_series().groupby(dim, sort=False).agg("max" if name in maxima else "mean")
        for name, array in arrays.items()
    }
    return Table(dim, pd.DataFrame(columns).index.tolist(), columns)
