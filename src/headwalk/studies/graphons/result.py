"""`Graphon`: a kernel for each head, and how well the inputs agree on it."""

from typing import ClassVar

import pandas as pd
import torch
import xarray as xr

from headwalk.errors import InputError
from headwalk.results.findings.estimates import rows_of
from headwalk.results.findings.wording import counted, named
from headwalk.results.result import Result
from headwalk.results.summary import Summary, Table, format_number, means_by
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

    _plain_arrays: ClassVar[tuple[str, ...]] = ("kernel", "centre", "bin_size", *_SUMMARIES, *_CURVE)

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
        return graphon_findings(self)

    def _summary(self) -> Summary:
        data = (
            self.data
            if "layer" in self.data.dims
            else self.data.assign({key: self[key].expand_dims(layer=["-"]) for key in _BY_HEAD})
        )
        curve = {
            key: data[key].mean([dim for dim in data[key].dims if dim != "size_bin"]).values for key in _CURVE
        }
        sizes = Table(
            "sizes",
            data["size_bin"].values.tolist(),
            {**curve, "bin_count": list(map(str, data["bin_count"].values))},
        )
        footer = f"Means over heads; {data.attrs['resolution']} blocks a side in {data.attrs['order']} order."
        return Summary.of(
            data.attrs,
            [means_by(data, list(_BY_HEAD), "layer"), sizes],
            footer,
            "Not rejecting certifies nothing.",
        )


def graphon_findings(result: Result) -> list[str]:
    data, has_heads = result.data, "head" in result.data.dims
    tests = data[["slope_p_value"]].assign(
        tested=data["variance"].notnull().any("size_bin"),
        rejected=(data["variance"] > data["variance_bound"]).any("size_bin"),
        clearly=(data["variance_low"] > data["variance_bound"]).any("size_bin"),
    )
    rows = rows_of(tests).query("tested")
    if rows.empty:
        return ["No size bin has two inputs, so the variance test could not run."]

    def where(chosen: pd.DataFrame) -> str:
        return f" in {named('head', chosen['place'].tolist())}" * has_heads

    clearly, barely = rows[rows["clearly"]], rows[rows["rejected"] & ~rows["clearly"]]
    lines = []
    if not clearly.empty:
        lines.append(
            f"The inputs do not share one kernel{where(clearly)}: the variance test clearly rejects it."
        )
    if not barely.empty:
        lines.append(
            f"The variance is above the test's bound{where(barely)}, but its interval reaches below."
        )
    if passed := int((~rows["rejected"] & ~rows["clearly"]).sum()):
        heads = f" in {passed} of {counted(len(rows), 'head')}" * has_heads
        lines.append(
            f"The test does not reject a common kernel{heads}. That does not show that there is one."
        )
    if not (slopes := rows["slope_p_value"].dropna()).empty:
        lines.append(
            f"In {(slopes < 0.05).sum()} of {counted(len(slopes), 'head')} the variance falls with size at p < 0.05, "
            f"where chance alone would give about {0.05 * len(slopes):.1f}."
            if has_heads
            else f"The test of whether the variance falls with size gives p = {format_number(slopes.iloc[0])}."
        )
    return (
        lines
        + [
            "To test whether a kernel can stand for its head, put it in with hw.GraphonAttention and measure your task."
        ]
        * has_heads
    )
