"""`Graphon`: a kernel for each head, and how well the inputs agree on it.

If the inputs share a kernel, their distance from it varies less the larger they are. The variance test sets that
variance beside a bound in each bin of sizes. It can reject a common kernel, but never shows that there is one.
"""

from collections.abc import Mapping
from typing import ClassVar

import pandas as pd
import torch
import xarray as xr

from headwalk.errors import InputError
from headwalk.results.findings.wording import counted, named, rows_of
from headwalk.results.result import Entry, Result
from headwalk.results.summary import Summary, Table, format_number, means_by
from headwalk.results.views.panels import Curves, Dimension, Line, Mosaic, Panel
from headwalk.stats.keys import NOT_NEGATIVE
from headwalk.studies.graphons.cut_norm import cut_norms

_SUMMARIES = (
    "kernel_mass",
    "effective_rank",
    "top_five_share",
    "spectral_gap",
    "largest_gradient",
    "slope",
    "slope_p_value",
)
_BY_HEAD = ("squared_residual", *_SUMMARIES)
_CURVE = (
    "bin_count",
    "variance",
    "variance_low",
    "variance_high",
    "variance_bound",
    "null_variance",
    "rejected",
)


class Graphon(Result, kind="graphon"):
    """From `graphons` or `estimate_graphon`. docs/graphons.md lists the keys.

    Not rejecting certifies nothing: near-uniform attention passes the variance test, and so does an even mix
    of two kernels. Read `kernel_mass` and `squared_residual` beside it.
    """

    _question = "Do the inputs share one kernel?"
    _glossary: ClassVar[Mapping[str, Entry]] = {
        "kernel": Entry(
            "Kernel",
            "The mean symmetrised attention weight between two blocks of sorted nodes.",
            "It drops the direction of attention.",
        ),
        "residual": Entry(
            "Cut distance from the kernel",
            "How far an input's blocks lie from the common kernel.",
            "Beyond 12 blocks it is a lower bound.",
            NOT_NEGATIVE,
        ),
        "squared_residual": Entry(
            "Squared cut distance",
            "Large where inputs do not share a kernel, even if the variance test passes.",
            "It does not say how they differ.",
            NOT_NEGATIVE,
        ),
        "variance": Entry(
            "Variance of the cut distance",
            "Above one over the size, it rejects a common graphon.",
            "Not rejecting certifies nothing.",
        ),
    }
    _dimensions: ClassVar[Mapping[str, Dimension]] = {
        "size_bin": Dimension("Input size"),
        "bin_size": Dimension("Input size", is_logarithmic=True),
        "row": Dimension("Block of queries"),
        "column": Dimension("Block of keys"),
    }
    _plain_arrays = ("kernel", "centre", "bin_size", *_SUMMARIES, *_CURVE)

    @property
    def kernel(self) -> xr.DataArray:
        """`[row, column]`, after `layer` and `head` for a model's."""
        return self["kernel"]

    def distances(self) -> xr.DataArray:
        """The cut norm of the difference between each two heads' kernels."""
        if "head" not in self.kernel.dims:
            raise InputError(
                "This graphon has one kernel. Compare two with hw.cut_norm(a.kernel - b.kernel)."
            )
        layers, heads = self.kernel.shape[:2]
        kernels = torch.tensor(self.kernel.values, device="cpu").flatten(0, 1)
        upper = torch.zeros(len(kernels), len(kernels), dtype=kernels.dtype, device="cpu")
        for n in range(len(kernels) - 1):
            upper[n, n + 1 :] = cut_norms(kernels[n + 1 :] - kernels[n])
        labels = {
            prefix + dim: self.data[dim].values for prefix in ("", "other_") for dim in ("layer", "head")
        }
        return xr.DataArray(
            (upper + upper.T).view(layers, heads, layers, heads).numpy(), labels, list(labels), "distance"
        )

    def _findings(self) -> list[str]:
        data = self.data
        has_heads = "head" in data.dims
        tests = data[["slope_p_value"]].assign(
            tested=data["variance"].notnull().any("size_bin"),
            rejected=(data["variance"] > data["variance_bound"]).any("size_bin"),
            clearly=(data["variance_low"] > data["variance_bound"]).any("size_bin"),
        )
        rows = rows_of(tests).query("tested")
        if rows.empty:
            return ["No size bin has two inputs, so the variance test could not run."]

        def where(chosen: pd.DataFrame) -> str:
            return f" in {named('head', chosen['place'].tolist())}" if has_heads else ""

        clearly = rows[rows["clearly"]]
        barely = rows[rows["rejected"] & ~rows["clearly"]]
        passed = len(rows) - len(clearly) - len(barely)
        lines = []
        if not clearly.empty:
            lines.append(
                f"The inputs do not share one kernel{where(clearly)}: the variance test clearly rejects it."
            )
        if not barely.empty:
            lines.append(
                f"The variance is above the test's bound{where(barely)}, but its interval reaches below."
            )
        if passed:
            heads = f" in {passed} of {counted(len(rows), 'head')}" if has_heads else ""
            lines.append(
                f"The test does not reject a common kernel{heads}. That does not show that there is one."
            )

        slopes = rows["slope_p_value"].dropna()
        if not has_heads:
            return lines + [
                f"The test of whether the variance falls with size gives p = {format_number(p)}."
                for p in slopes
            ]
        if not slopes.empty:
            lines.append(
                f"In {(slopes < 0.05).sum()} of {counted(len(slopes), 'head')} the variance falls with size at "
                f"p < 0.05, where chance alone would give about {0.05 * len(slopes):.1f}."
            )
        lines.append(
            "To test whether a kernel can stand for its head, put it in with hw.GraphonAttention and measure your task."
        )
        return lines

    def _by_size(self, key: str) -> xr.DataArray:
        """The mean over any heads, along each bin's mean size."""
        means = self[key].mean([dim for dim in self[key].dims if dim != "size_bin"])
        return means.assign_coords(bin_size=self["bin_size"]).swap_dims(size_bin="bin_size")

    def _summary(self) -> Summary:
        protocol = self._protocol
        by_head = {key: self[key] for key in _BY_HEAD}
        if "layer" not in self.data.dims:
            by_head = {key: array.expand_dims(layer=["-"]) for key, array in by_head.items()}
        curve = {key: self._by_size(key).values for key in _CURVE}
        curve["bin_count"] = self["bin_count"].values.astype(str)
        summary = Summary.of(
            protocol,
            [means_by("layer", by_head), Table("sizes", self["size_bin"].values.tolist(), curve)],
            f"Means over heads; {protocol['resolution']} blocks a side in {protocol['order']} order.",
            "Not rejecting certifies nothing.",
        )
        if "model" in protocol:
            return summary
        return summary._replace(header=[f"{protocol['inputs']} score matrices"])

    def _overview(self, keys: list[str], is_overlaid: bool) -> list[Panel]:
        return super()._overview(["kernel", "variance"], is_overlaid)

    def _panels(self, key: str, is_overlaid: bool) -> list[Panel]:
        label = self._entry(key).label
        if self[key].dims == ("layer", "head", "row", "column"):
            return [Mosaic(self[key], key=key, label=label)]
        if key != "variance":
            return super()._panels(key, is_overlaid)
        interval = xr.concat([self._by_size("variance_low"), self._by_size("variance_high")], "bound")
        references = [
            Line("rejection bound", self._by_size("variance_bound")),
            Line("random scores", self._by_size("null_variance")),
        ]
        if "head" in self.data.dims:
            label += ", mean of heads"
        return [
            Curves(
                [Line("measured", self._by_size(key), interval)], references=references, key=key, label=label
            )
        ]
