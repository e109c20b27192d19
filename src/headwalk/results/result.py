"""`Result`: means over inputs with their errors, in an `xarray.Dataset`. Every kind of result is one."""

import copy
import difflib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, ClassVar, SupportsIndex, TypeVar

import numpy as np
import pandas as pd
import xarray as xr

from headwalk._typing import checked
from headwalk.errors import FileError, InputError, MissingKeyError, warn
from headwalk.files import PathLike, damaged, write_atomically
from headwalk.results.arrays import (  # noqa: F401
    COUNT,
    PER_INPUT,
    RESERVED,
    SAMPLING_ERROR,
    STDERR,
    aligned,
    by_head,
    ranked,
    summarised,
)
from headwalk.results.examples import Examples
from headwalk.results.findings.wording import bulleted, scope
from headwalk.results.intervals import bounds, range_of
from headwalk.results.storage import Saved, encode_result, read_result
from headwalk.results.summary import INTERRUPTED, Summary, by_span, means_by, not_shown

R = TypeVar("R", bound="Result")
_KINDS: dict[str, type["Result"]] = {}


class Result:
    """Labelled means over inputs. `result[key]` is an `xarray.DataArray`, and `data` holds every array."""

    kind: ClassVar[str | None] = None
    _examples: Examples | None = None
    # A sample of the inputs' digests, by which `merge` knows inputs that it has already counted.
    _input_digests: frozenset[str] = frozenset()

    def __init_subclass__(cls, kind: str | None = None) -> None:
        if kind is not None:
            cls.kind, _KINDS[kind] = kind, cls

    def __init__(self, data: xr.Dataset) -> None:
        self.data = data

    @property
    def protocol(self) -> dict[str, Any]:
        """How the numbers were measured."""
        return copy.deepcopy(self.data.attrs)

    def _keep_note(self, note: str) -> None:
        if note not in self.data.attrs["notes"]:
            self.data.attrs["notes"] = [*self.data.attrs["notes"], note]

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
            " ".join([f"The {self.kind} has no {key!r}.", hint, *self.data.attrs["skipped"].values()])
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
        mean, within = self[key], range_of(key, self.kind, self.data.attrs)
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
        return ranked(by_head(self[key], labels), n.__index__(), lowest)

    def findings(self) -> list[str]:
        """A few sentences on what the numbers show. They lead the printed form, the notebook view and the page.

        They are for reading, and their wording may change between releases. Programs should read the arrays.
        """
        lines = self._findings() or ["There is nothing here to put in a sentence; read each key's array."]
        return lines + scope(self.data.attrs, lines)

    def _findings(self) -> list[str]:
        return []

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
        first, last = (
            [n for n in ("key", "layer", "module", "head") if n in frame],
            ["mean", "stderr", "count"],
        )
        return frame[first + [name for name in frame if name not in first + last] + last]

    @checked
    def save(self, path: PathLike) -> None:
        """Write versioned JSON. An existing file is replaced only once the new one is whole.

        An interrupted result never replaces a finished or a larger one. It goes beside it, with a warning.
        """
        saved = Saved(str(self.kind), self.data, self._examples, self._input_digests)
        write_atomically(self._place(path, self._outdoes), encode_result(saved))

    def _outdoes(self, path: Path) -> bool:
        try:
            other = read_result(path, None).data.attrs
        except FileError:
            return not path.stat().st_size
        return bool(other.get("interrupted")) and other.get("inputs", 0) <= self.data.attrs["inputs"]

    def _place(self, path: PathLike, may_replace: Callable[[Path], bool]) -> PathLike:
        wanted = chosen = Path(path).expanduser()
        while self.data.attrs.get("interrupted") and chosen.is_file() and not may_replace(chosen):
            chosen = chosen.with_stem(f"{chosen.stem}.partial")
        if chosen == wanted:
            return path
        warn(f"This result is partial, so {wanted} is left as it was. The partial result is in {chosen}.")
        return chosen

    @classmethod
    def load(cls: type[R], path: PathLike) -> R:
        """`Result.load` opens a result of any kind; `Report.load` only a report."""
        saved = read_result(path, cls.kind)
        if saved.kind not in _KINDS:
            raise FileError(
                f"{path} holds a headwalk {saved.kind}, which this release does not know. Upgrade headwalk."
            )
        result: Any = _KINDS[saved.kind](saved.data)
        result._examples, result._input_digests = saved.examples, saved.input_digests
        try:
            result._require_whole()
        except (KeyError, TypeError, ValueError, AttributeError) as error:
            raise damaged(path, error) from error
        return result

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
        from headwalk.results.views.figures import plot

        return plot([self, *others], key, ax, None if labels is None else list(labels), selection)

    @checked
    def to_html(self, path: PathLike | None = None) -> str:
        """One self-contained page that works offline. With `path`, it is also written there."""
        from headwalk.results.views.page import result_page

        page = result_page(self)
        if path is not None:
            write_atomically(self._place(path, lambda old: INTERRUPTED.encode() in old.read_bytes()), page)
        return page

    def _summary(self) -> Summary:
        return Summary([f"{type(self).__name__} with {', '.join(self)}"], [], [])

    def _summary_by(self, dim: str) -> Summary:
        """For reports that have been joined along `dim`."""
        spans = by_span(self.data, self.keys())
        shown = [*(key for key in self if set(self[key].dims) <= {dim, "layer", "head"}), *spans]
        footer = [f"{key} is the maximum." for key in self.data.attrs.get("maxima", ())]
        return Summary.of(
            self.data.attrs,
            [means_by(self.data.assign(spans), shown, dim)],
            "Means over inputs, layers and heads.",
            *footer,
            *not_shown(self.keys(), shown),
        )

    def __repr__(self) -> str:
        return f"{bulleted(self.findings())}\n\n{self._summary().text()}"

    def _repr_html_(self) -> str:
        from headwalk.results.views.templates import render

        return render("summary.html", findings=self.findings(), summary=self._summary())

    def _require_whole(self) -> None:
        self._summary().text()
        known = {key + suffix for key in self for suffix in ("", *RESERVED)} | set(self._plain_arrays)
        if stray := sorted(set(map(str, self.data)) - known):
            raise ValueError(f"{stray[0]} lacks its mean, count or standard error")

    # Arrays that are not means over inputs.
    _plain_arrays: ClassVar[tuple[str, ...]] = ()
