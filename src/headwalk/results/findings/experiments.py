"""The findings of `norm_sweep`, `compare` and `graphons`."""

import pandas as pd

from headwalk.results.findings.estimates import estimates, highest_first, rows_of, said
from headwalk.results.findings.wording import counted, layers_named, named
from headwalk.results.result import Result, summarised
from headwalk.results.table import format_number

# Two ways of storing one model can be this far apart by rounding alone, by the coarsest dtype among them.
_ROUNDING, _HALF_ROUNDING = 1e-4, {"bfloat16": 0.03, "float16": 0.004}
_DISTANCES = {
    "walk_distance": ("walks", "where the layers read", "the share of attention that moved"),
    "transport_distance": (
        "transports",
        "what they do on the way",
        "where unrelated ones are about 1.41 apart",
    ),
}


def norm_sweep_findings(result: Result) -> list[str]:
    protocol, data = result.data.attrs, result.data
    shares = result.per_input("sink_share").where(data["layer"] >= data["scaled_layer"])
    has_baseline = 1 in data["factor"] and data.sizes["factor"] > 1
    if has_baseline:
        shares = shares.drop_sel(factor=1) - shares.sel(factor=1, drop=True)
    paired = Result(summarised({"share": shares}).assign_coords(shares.coords))
    rows = estimates(paired, "share", among=int(paired["share"].count()))
    lines = [
        f"One token (target={protocol['target']}) had its {protocol['site']} scaled, in one layer at a time."
    ]
    if rows.empty:
        return [*lines, "Too few rows see that token for it to be a sink at any scale."]
    clear = rows[rows["is_clear"] & (rows["mean"] > 0)] if has_baseline else rows[:0]
    best = highest_first(rows if clear.empty else clear).iloc[0]
    where = f"in layer {best['layer']}, after a factor of {best['factor']:g} in layer {best['scaled_layer']}"
    if not has_baseline:
        return [
            *lines,
            f"The share of heads in which it is a sink is highest {where}: {said(best)}. To see what the scaling "
            "itself does, put 1 and other numbers in factors=.",
        ]
    if best["mean"] <= 0:
        return [*lines, "On these inputs, no factor made it a sink in more heads than a factor of 1."]
    rise = f"The share of heads in which it is a sink is up by {said(best)} {where}."
    if not clear.empty:
        return [
            *lines,
            f"Scaling made it a sink in more heads. {rise}",
            f"Allowing for {counted(len(rows), 'comparison')}, the smallest factor with a clear rise is "
            f"{clear['factor'].min():g}.",
        ]
    allowing = f" Allowing for {counted(len(rows), 'comparison')}, no rise is clear."
    return [*lines, rise + allowing * pd.notna(best["low"])]


def comparison_findings(result: Result) -> list[str]:
    dtypes = {
        dtype for name in ("dtype", "other_dtype") for dtype in result.data.attrs.get(name, "").split(", ")
    }
    rounding, lines = max(_HALF_ROUNDING.get(dtype, _ROUNDING) for dtype in dtypes), []
    for key, (parts, meaning, scale) in _DISTANCES.items():
        if key not in result or (rows := highest_first(estimates(result, key))).empty:
            continue
        best, others, same = rows.iloc[0], rows[1:], rows[rows["mean"] < rounding]["layer"]
        if len(same) == len(rows):
            lines.append(
                f"The two models' {parts} ({meaning}) agree to within {rounding:g} in every layer measured, "
                "which rounding alone can explain."
            )
            continue
        line = f"The {parts} ({meaning}) are farthest apart in layer {best['layer']}: {said(best)}, {scale}."
        if not (close := others[others["high"] >= best["low"]]).empty:
            line += f" Its interval overlaps that of {layers_named(close['layer'])}."
        elif not others.empty and rows["low"].notna().all():
            line += f" That is clearly more than the next largest, {format_number(others['mean'].max())}."
        lines.append(
            line + (f" They agree to within {rounding:g} in {layers_named(same)}." if len(same) else "")
        )
    return lines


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
