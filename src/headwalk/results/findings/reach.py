"""How far a report's heads read, and which of them a window would serve.

Both are judged against uniform attention under the same mask, since the inputs' lengths alone move every number. On
text a distance leaves out the first token, which is as far away as a key can be and says nothing of what a head reads.
"""

from collections.abc import Iterator

import pandas as pd

from headwalk.results.findings.wording import (
    counted,
    estimates,
    first_few,
    highest_first,
    layers_named,
    listed,
    named,
    rows_of,
    span,
    within_scope,
)
from headwalk.results.result import Result
from headwalk.results.summary import format_number

# A local head's distance, and a far-reaching head's, as multiples of uniform attention's.
_LOCAL, _FAR_REACHING = 0.5, 1.25
# Below this distance by chance, one step more or less would decide between the two.
_LEAST_CHANCE_DISTANCE = 2
# The first token is worth a warning where it makes a head's distance this many times as large.
_INFLATED = 1.5
_MOSTLY_COUNTED = 0.9
# A window is judged only where uniform attention would lose this much. On causal text that takes 2.6 budgets of tokens.
_LEAST_CHANCE_LOSS = 0.25
# What a streaming head loses at most, and a head that needs the far context at least, as shares of that.
_STREAMING, _NEEDS_CONTEXT = 0.1, 0.5
# A head's attention is even if its largest keys would win back no more than this share of what the window loses.
_EVEN = 0.25


def _beside(report: Result, key: str, **others: str) -> pd.DataFrame:
    """A key's `estimates`, with a column for the mean of each other key."""
    table = rows_of(report.data[list(others.values())].rename({key: name for name, key in others.items()}))
    return estimates(report, key).join(table[list(others)])


def _of(some: pd.DataFrame, rows: pd.DataFrame, one: str, several: str) -> str:
    """As in "1 of 8 heads is local", given that ending for one head and for several."""
    return f"{len(some)} of {counted(len(rows), 'head')} {one if len(some) == 1 else several}"


def _lowest_first(rows: pd.DataFrame) -> pd.DataFrame:
    return rows.sort_values("mean", kind="stable")


def _distances(rows: pd.DataFrame, unit: str) -> Iterator[str]:
    opening = "Apart from the first token, a" if unit == "tokens" else "A"
    line = (
        f"{opening} head's mean distance is {span(rows['mean'])} {unit}, where uniform attention would give "
        f"{span(rows['chance'])}."
    )
    if rows["counted"].min() < _MOSTLY_COUNTED:
        line += f" The distances count {span(rows['counted'])} of a head's attention."
    yield line

    rows = rows[rows["chance"] >= _LEAST_CHANCE_DISTANCE]
    if rows.empty:
        yield f"The keys are all too near, in {unit}, to tell local heads from far-reaching ones."
        return
    aside = "Apart from the first token, " if unit == "tokens" else ""
    local = rows[rows["high"].fillna(rows["mean"]) < _LOCAL * rows["chance"]]
    far = rows[rows["low"].fillna(rows["mean"]) > _FAR_REACHING * rows["chance"]]
    if not local.empty:
        yield (
            f"{aside}{_of(local, rows, 'is', 'are')} local, with under half of uniform attention's distance. "
            f"Among them, in {unit}, it is shortest in {first_few(_lowest_first(local))}."
        )
    if not far.empty:
        yield (
            f"{aside}{_of(far, rows, 'is', 'are')} far-reaching, with over {_FAR_REACHING} times uniform attention's "
            f"distance. Among them, in {unit}, it is longest in {first_few(highest_first(far))}. "
            "A distant sink would look the same."
        )
    if local.empty and far.empty:
        yield "No head clearly reads much nearer or further than uniform attention does."


def _first_token_warning(rows: pd.DataFrame) -> Iterator[str]:
    # Even uniform attention has much of its distance from the first token, if there are few others.
    by_chance = rows["whole_chance"] / rows["chance"]
    inflated = rows[rows["whole"] > _INFLATED * by_chance * rows["mean"]]
    if not inflated.empty:
        worst = inflated.loc[(inflated["whole"] - inflated["mean"]).idxmax()]
        yield (
            f"{_of(inflated, rows, 'has', 'have')} a mean_distance that attention on the first token inflates: head "
            f"{worst['place']} has {format_number(worst['whole'])} with it and {format_number(worst['mean'])} "
            "without. Rank heads by distance_without_first, or pass keys=slice(1, None) to Distance."
        )


def distance_findings(report: Result, prefix: str) -> list[str]:
    lines: list[str] = []
    units = report._protocol["distance_units"]
    whole, whole_chance, share = (
        prefix + key for key in ("mean_distance", "distance_chance", "counted_attention")
    )
    for unit, layers in units.items():
        if unit == "tokens":
            others = {"chance": f"{prefix}chance_without_first", "whole": whole, "whole_chance": whole_chance}
            rows = _beside(report, f"{prefix}distance_without_first", counted=share, **others)
        else:
            rows = _beside(report, whole, counted=share, chance=whole_chance)
        rows = rows[rows["layer"].isin(layers)]
        if rows.empty:
            continue
        found = [*_distances(rows, unit), *(_first_token_warning(rows) if unit == "tokens" else ())]
        lines += [f"In {layers_named(layers)}: {line}" for line in found] if len(units) > 1 else found
    return within_scope(report, whole, lines)


def _judged(rows: pd.DataFrame) -> pd.DataFrame:
    """The rows that say something of their head, with what they say."""
    rows = rows[rows["chance"] >= _LEAST_CHANCE_LOSS]
    loses_much = rows["mean"] >= _NEEDS_CONTEXT * rows["chance"]
    is_even = rows["top"] - rows["window"] <= _EVEN * rows["mean"]
    return rows.assign(
        is_streaming=rows["mean"] <= _STREAMING * rows["chance"],
        needs_context=loses_much & ~is_even,
        is_even=loses_much & is_even,
    )


def _how_clear(heads: pd.DataFrame, is_clear: pd.Series) -> str:
    if is_clear.all() or heads["low"].isna().all():
        return ""
    return f" The intervals make that clear in {is_clear.sum() or 'none'} of them."


def _are_streaming(rows: pd.DataFrame) -> str:
    return _of(rows[rows["is_streaming"]], rows, "is a streaming head", "are streaming heads")


def _need_context(rows: pd.DataFrame) -> str:
    return _of(rows[rows["needs_context"]], rows, "needs the far context", "need the far context")


def _at_one_budget(rows: pd.DataFrame, budget: int, sinks: int) -> Iterator[str]:
    ends = [f"the {end} {count}" for end, count in (("first", sinks), ("last", budget - sinks)) if count]
    window = f"a window of {listed(ends)} keys"
    streaming, far, even = (rows[rows[kind]] for kind in ("is_streaming", "needs_context", "is_even"))
    yield (
        f"On average {window} keeps {format_number(rows['window'].mean())} of a head's attention, and a row's {budget} "
        f"largest keys hold {format_number(rows['top'].mean())}. Uniform attention would put {span(rows['chance'])} "
        "outside the window."
    )
    if streaming.empty:
        yield f"No head is a streaming head at a budget of {budget}."
    else:
        how_clear = _how_clear(streaming, streaming["high"] <= _STREAMING * streaming["chance"])
        yield (
            f"On these inputs, {_are_streaming(rows)}: {window} loses at most a tenth of what it would of uniform "
            f"attention.{how_clear} The least falls outside it in {first_few(_lowest_first(streaming))}."
        )
    if not far.empty:
        how_clear = _how_clear(far, far["low"] >= _NEEDS_CONTEXT * far["chance"])
        yield (
            f"On these inputs, {_need_context(rows)}: {window} loses at least half of what it would of uniform "
            f"attention.{how_clear} The most falls outside it in {first_few(highest_first(far))}."
        )
    if not even.empty:
        yield (
            f"{_of(even, rows, 'spreads', 'spread')} attention so evenly that the window loses much, and no other "
            f"choice of {budget} keys keeps much more. The most falls outside it in {first_few(highest_first(even))}."
        )


def coverage_findings(report: Result, prefix: str, sinks: int) -> list[str]:
    key, dim = f"{prefix}far_mass", f"{prefix}budget"
    others = {"chance": "far_chance", "window": "window_mass", "top": "top_mass"}
    every = _beside(report, key, **{name: prefix + other for name, other in others.items()})
    is_causal = ~every["layer"].isin(report._protocol["non_causal_layers"])
    rows = _judged(every[is_causal])
    budgets = sorted(set(rows[dim]))
    lines: list[str] = []
    if budgets:
        lines += _at_one_budget(rows[rows[dim] == budgets[0]], budgets[0], sinks)
    for budget in budgets[1:]:
        own = rows[rows[dim] == budget]
        lines.append(f"At a budget of {budget}, {_are_streaming(own)}, and {_need_context(own)}.")

    unjudged = every[is_causal].drop(rows.index)
    by_layers: dict[str, list[int]] = {}
    for budget, own in unjudged.groupby(dim):
        where = f" in {layers_named(own['layer'])}" if budget in budgets else ""
        by_layers.setdefault(where, []).append(budget)
    for where, sizes in by_layers.items():
        lines.append(
            f"The rows{where} see too few keys to judge {named('budget', sizes)}: the window would keep over "
            f"{1 - _LEAST_CHANCE_LOSS:.0%} even of uniform attention. Use longer inputs or a smaller budget."
        )
    if not is_causal.all():
        own = every[~is_causal & (every[dim] == every[dim].min())]
        lines.append(
            f"Attention is not causal in {layers_named(own['layer'])}, so no head there is judged by a window. A row's "
            f"{own[dim].iloc[0]} largest keys hold {span(own['top'])} of a head's attention there."
        )
    return within_scope(report, key, lines)


def reach_findings(report: Result) -> Iterator[tuple[str, list[str]]]:
    """Each `Distance`'s and each `Coverage`'s prefix, and its sentences."""
    for options in report._protocol["statistic_options"]:
        prefix = options["prefix"]
        if "keys" in options and f"{prefix}distance_chance" in report:
            yield prefix, distance_findings(report, prefix)
        if "budgets" in options and f"{prefix}far_chance" in report:
            yield prefix, coverage_findings(report, prefix, options["sinks"])
