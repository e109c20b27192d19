"""Which heads matter, and whether through where they read or through what they carry.

`patch_heads` replaces one head at a time, from a source or by a constant (replacements.py). It takes up to three passes
over the inputs: for each head's effect or its estimate, to verify the largest estimates, and to prune (pruning.py).
"""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, Unpack

import torch
from jaxtyping import Float
from torch import Tensor
from torch.linalg import vecdot

from headwalk._typing import HeadChoice, Indices, Positions, checked, one_of
from headwalk.data.batches import Batch
from headwalk.data.running import open_host
from headwalk.edits.ablation import MODES
from headwalk.edits.heads import Trace
from headwalk.edits.patching import SITES
from headwalk.engine.attending import HeadResults
from headwalk.errors import InputError
from headwalk.record import upload
from headwalk.run.accumulator import Totals
from headwalk.run.loop import NextStep, RunOptions, Step
from headwalk.run.sheet import Sheet
from headwalk.studies.circuits.head_ablation_result import HeadAblation
from headwalk.studies.circuits.patching_result import Patching, share_restored
from headwalk.studies.circuits.pruning import Pruning, curve_arrays, pruning_step
from headwalk.studies.circuits.replacements import Ablating, FromSources, Replacement
from headwalk.studies.circuits.tracing import CircuitExperiment, CleanRun, Reader, Traced
from headwalk.studies.conditions import Conditions
from headwalk.studies.experiment import per_input, reusable_inputs
from headwalk.studies.metrics import Metric, parse_metric
from headwalk.tap.verdicts import read_together
from headwalk.transport.precision import no_autocast

_VERIFIED = 10
_MODE_WORDS = " or ".join(map(repr, MODES))


def _estimate(
    experiment: CircuitExperiment, batch: Batch, sheet: Sheet, replacement: Replacement, sites: list[str]
) -> tuple[CleanRun, Float[Tensor, "batch site layer head"]]:
    """Every replacement's effect, from one backward pass."""
    found: dict[tuple[int, int], Tensor] = {}

    def read(own_sites: list[str], traced: Traced, gradient: HeadResults) -> None:
        with no_autocast(gradient.device):
            for site, change in zip(own_sites, replacement.changes(own_sites, traced), strict=True):
                by_row = vecdot(gradient.to(change.dtype), change)
                by_row = by_row.where(upload(traced.rows, gradient.device).mT, 0)
                found[sites.index(site), experiment.layers.index(traced.layer)] = by_row.sum(1)

    readers: dict[str, Reader] = {}
    if before_z := [site for site in sites if site != "z"]:
        readers["attended"] = partial(read, before_z)
    if "z" in sites:
        readers["z"] = partial(read, ["z"])
    clean = CleanRun(experiment, batch, sheet, readers)
    size = len(clean.baseline)
    effects = torch.zeros(size, len(sites), *experiment.chosen.shape, dtype=torch.float64, device="cpu")
    for (site, index), flat in zip(found, read_together(list(found.values())), strict=True):
        effects[:, site, index, : len(flat) // size] = flat.view(size, -1)
    return clean, effects.where(experiment.chosen, torch.nan)


def _passes(
    experiment: CircuitExperiment,
    replacement_in: Callable[[Batch], Replacement],
    sites: list[str],
    method: str,
    verify: int,
) -> tuple[Step, list[NextStep]]:
    """The first fills the table `effect`. The second fills `patched`, for the largest estimates."""
    chosen = experiment.chosen.expand(len(sites), -1, -1)

    def add_each(
        conditions: Conditions, table: str, replacement: Replacement, cells: Tensor, less: Any
    ) -> None:
        for site, index, head in cells.tolist():
            edit = replacement.edit(sites[site], experiment.layers[index], head)
            conditions.add(table, (site, index, head), [edit], lambda after: after - less)

    def step(batch: Batch, sheet: Sheet) -> None:
        replacement = replacement_in(batch)
        if method == "exact":
            clean = CleanRun(experiment, batch, sheet, {})
        else:
            clean, estimates = _estimate(experiment, batch, sheet, replacement, sites)
        sheet.facts |= replacement.facts(clean)
        effects = sheet.add_table("effect", len(clean.baseline), *chosen.shape)
        # An input with nothing to patch is left out.
        for key, values in {"baseline": clean.baseline, **replacement.other_metrics(clean.scored)}.items():
            sheet[key] = values.where(clean.has_rows, torch.nan)
        if method == "exact":
            conditions = Conditions(experiment, batch, sheet, clean.reading)
            add_each(conditions, "effect", replacement, chosen.nonzero(), sheet["baseline"])
        else:
            effects[clean.has_rows] = estimates[clean.has_rows]

    def verifying_step(totals: Totals) -> Step | None:
        experiment.check(totals)
        if not verify:
            return None
        sizes = totals["effect"].nanmean(0).abs().nan_to_num(-1)
        places = sizes.flatten().topk(min(verify, int(chosen.sum()))).indices
        largest = torch.stack(torch.unravel_index(places, sizes.shape), 1)

        def run_exactly(batch: Batch, sheet: Sheet) -> None:
            replacement = replacement_in(batch)
            reading, size = replacement.reading(batch)
            sheet.add_table("patched", size, *chosen.shape)
            add_each(Conditions(experiment, batch, sheet, reading), "patched", replacement, largest, 0)

        return run_exactly

    return step, [verifying_step]


def patched_sites(
    sites: str | Iterable[str], method: str, verify: int | None, is_ablation: bool = False
) -> list[str]:
    """Checks the options that need no model."""
    names = [
        one_of(site, "site", *SITES) for site in dict.fromkeys([sites] if isinstance(sites, str) else sites)
    ]
    if isinstance(verify, bool):
        raise InputError(
            f"verify is how many of the largest estimates to run exactly, such as 5; not {verify}."
        )
    if not names:
        raise InputError(f"sites is empty. Choose from {', '.join(SITES)}.")
    if is_ablation and names != ["z"]:
        raise InputError(
            "An ablation replaces a head's whole output, so its only site is z. To patch the others, give sources."
        )
    one_of(method, "method", "exact", "gradient")
    if verify and (method == "exact" or verify < 0):
        raise InputError(
            "verify is how many estimates to run exactly, so it needs the method 'gradient', and is at least 0."
        )
    return names


def _ablation_mode(sources: Any, has_reference: bool, prune: bool | Indices) -> str | None:
    """None where there are sources."""
    mode = sources if isinstance(sources, str) and sources in MODES else None
    if sources is None:
        raise InputError(f"sources is one source for each input, or {_MODE_WORDS}; not None.")
    if has_reference and mode in (None, "zero"):
        raise InputError(
            "reference= and reference_queries= say what a mean is over, so they need 'mean' or 'position_mean'."
        )
    if prune is not False and mode is None:
        raise InputError(f"prune= ablates heads, so it needs {_MODE_WORDS} in place of the sources.")
    return mode


def _if_mistyped(sources: Any) -> str:
    """A lone string that does not pair with the inputs may be meant for an ablation."""
    if not isinstance(sources, str):
        return ""
    return f" {sources[:40]!r} was taken for a source's text. To ablate, pass {_MODE_WORDS}."


@checked
def patch_heads(
    model: Any,
    inputs: Any,
    sources: Any,
    *,
    metric: Metric | str = "loss",
    sites: str | Iterable[str] = ("z",),
    method: str = "exact",
    verify: int | None = None,
    reference: Any = None,
    reference_queries: Positions | None = None,
    prune: bool | Indices = False,
    random_orders: int = 3,
    seed: int = 0,
    layers: Indices | None = None,
    heads: HeadChoice | None = None,
    queries: Positions | None = None,
    **options: Unpack[RunOptions],
) -> Patching:
    """Patch one site of one head at a time from `sources` into `inputs`, or ablate it, and see how the metric moves.

    Args:
        sources: One for each input, of the same length in tokens. Or `"zero"`, `"mean"` or `"position_mean"`, to ablate
            each head as `AblateHeads` does.
        metric: As for `evaluate`. `hw.logit_diff` builds the usual one.
        sites: Some of `"z"`, `"pattern"`, `"v"`, `"q"` and `"k"`, as for `Patch`. An ablation takes only `"z"`.
        method: `"exact"` runs each patch. `"gradient"` estimates them all from one backward pass.
        verify: With `"gradient"`, how many of the largest estimates to run exactly, over all sites together. The
            default is ten.
        reference, reference_queries: What a mean is over, as for `AblateHeads`. The default reference is `inputs`.
        prune: With an ablation, also ablate more and more heads together, the least important first. Give the numbers
            of heads, or `True` for each tenth of them, which takes 38 more runs.
        random_orders: How many random orders each input is also pruned in.
        seed: For those orders, and for which half of the inputs ranks the heads.
        layers, heads, queries: What to patch, as for an edit. The other arguments are as for `profile`.
    """
    mode = _ablation_mode(sources, reference is not None or reference_queries is not None, prune)
    names = patched_sites(sites, method, verify, is_ablation=mode is not None)
    metric = parse_metric(metric)
    if verify is None:
        verify = 0 if method == "exact" else _VERIFIED
    pruning = None if prune is False else Pruning.parse(prune, random_orders, seed)
    host = open_host(model, needs_head=True)
    trace = Trace(layers=layers, heads=heads, queries=queries)
    arguments = {"sites": names, "method": method, "verify": verify, "ablation": mode, "prune": pruning}
    experiment = CircuitExperiment(
        "patch_heads",
        host,
        reusable_inputs(inputs),
        options,
        metric,
        trace,
        arguments,
        None if mode else sources,
    )
    experiment.if_miscounted = experiment.if_unequal = _if_mistyped(sources)
    attributes: dict[str, Any] = {"method": method, "verify": verify}

    if mode is None:
        step, later = _passes(experiment, partial(FromSources, experiment), names, method, verify)
    else:
        if pruning is not None:
            pruning = pruning.fitted(experiment)
        ablating = Ablating(experiment, mode, reference, reference_queries, options)
        # A mean is known by a digest of all that it is over, so a checkpoint of another is refused.
        experiment.own_identity["mean"] = repr(ablating.ablation)
        attributes |= {
            "ablation": mode,
            "reference": None if reference is None else repr(ablating.ablation.reference),
            "reference_queries": None
            if reference_queries is None
            else repr(ablating.ablation.reference_queries),
            "prune": pruning and pruning._asdict(),
        }
        step, later = _passes(experiment, lambda batch: ablating, names, method, verify)
        if pruning is not None:
            later.append(partial(pruning_step, experiment, ablating, pruning))

    def build(totals: Totals) -> Patching:
        values = {"effect": totals["effect"]}
        if "patched" in totals:
            values["exact"] = totals["patched"] - totals["baseline"].view(-1, 1, 1, 1)
        elif verify:
            values["exact"] = torch.full_like(values["effect"], torch.nan)
        values |= {name: totals[name] for name in ("baseline", "source") if name in totals}
        data = per_input(totals.numbers, values, site=names, **experiment.labels)
        data = data.assign_attrs(experiment.attributes(totals), **attributes)
        if mode is None:
            restored, notes = share_restored(data)
            data = data.assign(restored).assign_attrs(notes=data.attrs["notes"] + notes)
            return Patching(experiment.with_protocol(data, totals))
        if pruning is not None and "curves" in totals:
            data = data.assign(curve_arrays(totals, pruning).data_vars)
        return HeadAblation(experiment.with_protocol(data, totals))

    return experiment.result(step, build, then=later)
