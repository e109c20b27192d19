"""`Result`: means over inputs with their errors, in an `xarray.Dataset`. Every kind of result is one.

A study needs only to name its kind, as in `class Depths(Result, kind="depths")`, and to make one from `summarised`
arrays. It then saves, loads, prints, plots and makes a page. To say more than the defaults do, it describes its keys in
the class variables, and overrides some of the methods at the end of the class.
"""

import copy
import difflib
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from importlib import import_module
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, SupportsIndex, TypeVar

import numpy as np
import pandas as pd
import xarray as xr

from headwalk._typing import checked
from headwalk.errors import FileError, InputError, MissingKeyError, warn
from headwalk.files import PathLike, damaged, write_atomically
from headwalk.results.arrays import COUNT, PER_INPUT, RESERVED, SAMPLING_ERROR, STDERR, by_head
from headwalk.results.examples import Examples
from headwalk.results.intervals import bounds
from headwalk.results.storage import encode_result, read_result
from headwalk.results.summary import INTERRUPTED, Summary, Table, means_by, with_interval
from headwalk.results.views.panels import Dimension, Panel, in_words
from headwalk.stats.keys import ANY, Range

R = TypeVar("R", bound="Result")
_KINDS: dict[str, type["Result"]] = {}
# A protocol has these entries only where they apply. This is what it means by leaving one out.
_UNLESS_STATED: dict[str, Any] = {
    **dict.fromkeys(
        ("notes", "edits", "statistic_options", "maxima", "models", "superseded", "non_causal_layers"), ()
    ),
    **{name: {} for name in ("skipped", "thresholds", "scopes", "widths", "mean_lengths", "distance_units")},
    **dict.fromkeys(("basis", "edges", "rows", "max_rows", "max_length", "window", "chat_template"), None),
    "inputs": 0,
    "empty_inputs": 0,
    "interrupted": False,
}
_MOST_KEYS_SAID = 5
_BRACKETS = re.compile(r"\d \[\S+, \S+\]")


class Entry(NamedTuple):
    """A key in words, for plots and pages, and the values that it can take, for its intervals."""

    label: str
    reading: str = ""
    # What it does not show.
    caution: str = ""
    within: Range = ANY
    # The heading of its plots on a page, if that is not the whole result's.
    question: str = ""


class Result:
    """Labelled means over inputs. `result[key]` is an `xarray.DataArray`, and `data` holds every array."""

    kind: ClassVar[str | None] = None
    # The heading of its plots on a page.
    _question: ClassVar[str] = "What was measured?"
    # Its keys and dimensions in words. One that is not here goes by its name.
    _glossary: ClassVar[Mapping[str, Entry]] = {}
    _dimensions: ClassVar[Mapping[str, Dimension]] = {}
    # Arrays that are not means over inputs.
    _plain_arrays: ClassVar[tuple[str, ...]] = ()
    # The dimensions, beside layer and head, that the page's table of heads has rows for.
    _listed_by: ClassVar[tuple[str, ...]] = ("span", "budget")

    _examples: Examples | None = None
    # A sample of the inputs' digests, by which `merge` knows inputs that it has already counted.
    _input_digests: frozenset[str] = frozenset()

    def __init_subclass__(cls, kind: str | None = None) -> None:
        if kind is not None:
            cls.kind = kind
            _KINDS[kind] = cls

    def __init__(self, data: xr.Dataset) -> None:
        self.data = data

    def __setstate__(self, state: dict[str, Any]) -> None:
        # Unpickling may be a process's first use of headwalk, and the keys' ranges come with the statistics.
        import_module("headwalk._exports")
        vars(self).update(state)

    def _with(self: R, data: xr.Dataset) -> R:
        """The same kind of result and the same protocol, round other arrays."""
        return type(self)(data.assign_attrs(self.data.attrs))

    @property
    def protocol(self) -> dict[str, Any]:
        """How the numbers were measured."""
        return copy.deepcopy(self.data.attrs)

    @property
    def _protocol(self) -> Mapping[str, Any]:
        """For reading: not a deep copy, and with every optional entry."""
        return _UNLESS_STATED | self.data.attrs

    def _keep_note(self, note: str) -> None:
        if note not in self._protocol["notes"]:
            self.data.attrs["notes"] = [*self._protocol["notes"], note]

    def keys(self) -> list[str]:
        return [
            str(name)
            for name in self.data
            if f"{name}{COUNT}" in self.data and f"{name}{STDERR}" in self.data
        ]

    def __iter__(self) -> Iterator[str]:
        return iter(self.keys())

    def __contains__(self, key: object) -> bool:
        return key in self.data.data_vars

    @checked
    def __getitem__(self, key: str) -> xr.DataArray:
        if key in self.data:
            return self.data[key]
        close = difflib.get_close_matches(key, self.keys(), n=1, cutoff=0.8)
        hint = f"Did you mean {close[0]!r}?" if close else f"It has {', '.join(self.keys())}."
        raise MissingKeyError(
            " ".join([f"The {self.kind} has no {key!r}.", hint, *self._protocol["skipped"].values()])
        )

    @checked
    def stderr(self, key: str) -> xr.DataArray:
        """The standard error of the mean over inputs, edge sampling included. NaN for a single input."""
        return self[f"{self[key].name}{STDERR}"]

    @checked
    def count(self, key: str) -> xr.DataArray:
        """How many inputs each mean is over."""
        return self[f"{self[key].name}{COUNT}"]

    @checked
    def interval(self, key: str, *, confidence: float = 0.95) -> xr.DataArray:
        """An interval for the mean, along a new dimension `bound`: "low" and "high". It stays in the key's range.

        It is Wilson's for a share or a rate, Student's on the log scale for another key that cannot be negative, and
        Student's for the rest.
        """
        if not 0 < confidence < 1:
            raise InputError(f"confidence is between 0 and 1, not {confidence}.")
        mean = self[key]
        within = self._entry(key).within
        # The inputs' spread can miss an error of sampling that all of them share, as in a maximum over keys.
        stderr = np.maximum(self.stderr(key).values, np.nan_to_num(self.data.get(key + SAMPLING_ERROR, 0)))
        ends = bounds(mean.values, np.asarray(stderr), self.count(key).values, within, confidence)
        return mean.expand_dims(bound=["low", "high"], axis=-1).copy(data=ends)

    @checked
    def per_input(self, key: str) -> xr.DataArray:
        """Each input's own value. The `input` coordinate is its place in the order given."""
        if "input" in self[key].dims:
            return self[key]
        if key + PER_INPUT not in self.data:
            raise MissingKeyError("Per-input values were not kept. Run again with per_input=True.")
        return self.data[key + PER_INPUT]

    @checked
    def top(
        self, key: str, n: SupportsIndex = 10, *, lowest: bool = False, **labels: Any
    ) -> list[tuple[int, int]]:
        """The `n` heads with the highest value, best first, as the (layer, head) pairs that edits take as `heads=`.

        `labels` choose along the key's other dimensions, as in `span="needle"`. Heads that are NaN are left out.
        """
        if n.__index__() < 1:
            raise InputError(f"n is a number of heads, at least 1, not {n}.")
        values = by_head(self[key], labels).to_series().dropna().sort_values(ascending=lowest, kind="stable")
        return [(int(layer), int(head)) for layer, head in values.index[: n.__index__()]]

    def findings(self) -> list[str]:
        """A few sentences on what the numbers show. They lead the printed form, the notebook view and the page.

        They are for reading, and their wording may change between releases. Programs should read the arrays.
        """
        lines = [*self._findings()] or ["There is nothing here to put in a sentence; read each key's array."]
        protocol = self._protocol
        # The rest is what a reader of the findings alone must know of how they were measured.
        if protocol["inputs"] == 1:
            lines.append(
                "There is only one input, so there are no intervals, and these numbers describe it alone."
            )
        if any(map(_BRACKETS.search, lines)):
            lines.append("Brackets hold 95% intervals over the inputs.")
        narrowed = dict.fromkeys(each["name"] for each in protocol["statistic_options"] if each["queries"])
        lines += [f"{name} covers only the rows that its queries= chose." for name in narrowed]
        if protocol["edits"]:
            lines.append(f"This was measured under edits: {'; '.join(protocol['edits'])}.")
        if protocol["interrupted"]:
            lines.append(INTERRUPTED)
        return lines

    def to_frame(self) -> pd.DataFrame:
        """One row for each key and combination of labels, with `mean`, `stderr` and `count`."""
        frames = []
        for key in self.keys():
            parts = xr.Dataset({"mean": self[key], "stderr": self.stderr(key), "count": self.count(key)})
            frames.append(parts.expand_dims(key=[key]).to_dataframe().reset_index())
        frame = pd.concat(frames, ignore_index=True)
        whole = [
            name for name, labels in self.data.coords.items() if labels.dtype.kind == "i" and name in frame
        ]
        frame = frame.astype(dict.fromkeys(whole, "Int64"))
        first = [name for name in ("key", "layer", "module", "head") if name in frame]
        last = ["mean", "stderr", "count"]
        return frame[first + [name for name in frame if name not in first + last] + last]

    @checked
    def save(self, path: PathLike) -> None:
        """Write versioned JSON. An existing file is replaced only once the new one is whole.

        An interrupted result never replaces a finished or a larger one. It goes beside it, with a warning.
        """
        content = encode_result(str(self.kind), self.data, self._examples, self._input_digests)
        write_atomically(self._place(path, self._outdoes), content)

    def _outdoes(self, path: Path) -> bool:
        try:
            _, data, *_ = read_result(path, None)
        except FileError:
            return not path.stat().st_size
        other = Result(data)._protocol
        return bool(other["interrupted"]) and other["inputs"] <= self._protocol["inputs"]

    def _place(self, path: PathLike, may_replace: Callable[[Path], bool]) -> PathLike:
        wanted = chosen = Path(path).expanduser()
        while self._protocol["interrupted"] and chosen.is_file() and not may_replace(chosen):
            chosen = chosen.with_stem(f"{chosen.stem}.partial")
        if chosen == wanted:
            return path
        warn(f"This result is partial, so {wanted} is left as it was. The partial result is in {chosen}.")
        return chosen

    @classmethod
    def load(cls: type[R], path: PathLike) -> R:
        """`Result.load` opens a result of any kind; `Report.load` only a report."""
        kind, data, examples, input_digests = read_result(path, cls.kind)
        if kind not in _KINDS:
            raise FileError(
                f"{path} holds a headwalk {kind}, which this release does not know. Upgrade headwalk."
            )
        result: Any = _KINDS[kind](data)
        result._examples = examples
        result._input_digests = input_digests
        try:
            result._require_whole()
        except (KeyError, TypeError, ValueError, AttributeError) as error:
            raise damaged(path, error) from error
        return result

    def _require_whole(self) -> None:
        self._summary().text([])
        known = {key + suffix for key in self for suffix in ("", *RESERVED)} | set(self._plain_arrays)
        if stray := sorted(set(map(str, self.data)) - known):
            raise ValueError(f"{stray[0]} lacks its mean, count or standard error")

    def plot(
        self,
        key: str | None = None,
        *,
        ax: Any = None,
        others: Iterable["Result"] = (),
        labels: Iterable[str] | None = None,
        **selection: Any,
    ) -> Any:
        """An overview, or one key. Returns the matplotlib Axes, or an array of them for several panels.

        Args:
            ax: Your own Axes, one for each panel.
            others: Results of the same kind to overlay, and `labels` names for all of them, this one first.
            selection: Narrows a dimension by its labels, as in `layer=5` or `mode="drop"`.
        """
        from headwalk.results.views.plots import plot

        return plot([self, *others], key, ax, None if labels is None else list(labels), selection)

    @checked
    def to_html(self, path: PathLike | None = None) -> str:
        """One self-contained page that works offline. With `path`, it is also written there."""
        from headwalk.results.views.page import result_page

        page = result_page(self)
        if path is not None:
            write_atomically(self._place(path, lambda old: INTERRUPTED.encode() in old.read_bytes()), page)
        return page

    def __repr__(self) -> str:
        return self._summary().text(self.findings())

    def _repr_html_(self) -> str:
        from headwalk.results.views.page import render

        return render("summary.html", findings=self.findings(), summary=self._summary())

    def _with_intervals(self, key: str) -> xr.DataArray:
        """Each mean as the text "mean [low, high]"."""
        ends = self.interval(key)
        low, high = (ends.sel(bound=side, drop=True) for side in ("low", "high"))
        return xr.apply_ufunc(with_interval, self[key], low, high, vectorize=True, output_dtypes=[object])

    def _dimension(self, name: str) -> Dimension:
        return self._dimensions.get(name, Dimension(in_words(name)))

    # A kind of result overrides what follows.

    def _entry(self, key: str) -> Entry:
        return self._glossary.get(key, Entry(in_words(key)))

    def _findings(self) -> list[str]:
        """Where each of the first few keys is highest."""
        lines = []
        for key in [key for key in self if self[key].notnull().any()][:_MOST_KEYS_SAID]:
            means, texts = self[key], self._with_intervals(key)
            if not means.ndim:
                lines.append(f"{key} is {texts.item()}.")
                continue
            labels = {dim: means[dim].values for dim in means.dims}
            best = texts.assign_coords(labels).isel(means.argmax(means.dims))
            place = ", ".join(f"{dim} {best[dim].item()}" for dim in means.dims)
            lines.append(f"On these inputs, {key} is highest at {place}: {best.item()}.")
        return lines

    def _summary(self) -> Summary:
        """A table of the keys that are one number, and one for each dimension that other keys begin with."""
        single = {key: self._with_intervals(key).item() for key in self if not self[key].ndim}
        tables = [Table("key", list(single), {"mean": list(single.values())})]
        for dim in dict.fromkeys(self[key].dims[0] for key in self if self[key].ndim):
            tables.append(
                means_by(str(dim), {key: self[key] for key in self if self[key].dims[:1] == (dim,)})
            )
        return Summary.of(
            self._protocol, tables, "Means over inputs, and over any dimension that is not shown."
        )

    def _panels(self, key: str, is_overlaid: bool) -> list[Panel]:
        """What `plot(key)` draws. If other results are overlaid, `Curves` should have one line, to join theirs."""
        from headwalk.results.views.plots import usual_panels

        return usual_panels(self, key, is_overlaid)

    def _overview(self, keys: list[str], is_overlaid: bool) -> list[Panel]:
        """What the page and `plot()` draw. `keys` are those that may be shown."""
        return [panel for key in keys if self[key].ndim for panel in self._panels(key, is_overlaid)]

    def _headline_keys(self, keys: list[str]) -> list[str]:
        """The few that `plot()` shows. A page shows them all."""
        return keys

    def _page_tables(self) -> dict[str, pd.DataFrame]:
        """Sortable tables, by their titles. This one has a row for each head, with every key that has heads."""
        keys = [
            key
            for key in (*self, *self._plain_arrays)
            if key in self and set(self[key].dims) - set(self._listed_by) == {"layer", "head"}
        ]
        if not keys:
            return {}
        return {"heads": self.data[keys].reset_coords(drop=True).to_dataframe().dropna(how="all")}
