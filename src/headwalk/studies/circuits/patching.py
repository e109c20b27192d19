"""Which heads matter, and whether through where they read or through what they carry."""

from collections.abc import Callable, Iterable
from functools import cache, partial
from typing import Any, Unpack

import torch
from jaxtyping import Float
from torch import Tensor
from torch.linalg import vecdot

from headwalk._typing import HeadChoice, Indices, Positions, checked, one_of
from headwalk.captures import Connection
from headwalk.captures.recorder import Recorder
from headwalk.data.batches import Batch
from headwalk.data.running import open_host
from headwalk.edits.alignment import Alignment
from headwalk.edits.heads import Trace
from headwalk.edits.patching import SITES, Patch, naming_site
from headwalk.engine.attending import HeadResults, attended, change_from_values
from headwalk.engine.rewrites import from_scores, require_product, rescored
from headwalk.errors import InputError, NotApplicableError
from headwalk.record import AttentionCall, upload
from headwalk.run.accumulator import Totals
from headwalk.run.loop import RunOptions, Step
from headwalk.run.sheet import Sheet
from headwalk.studies.circuits.patching_result import Patching, share_restored
from headwalk.studies.circuits.tracing import CircuitExperiment, CleanRun, Reader, Traced
from headwalk.studies.conditions import Conditions
from headwalk.studies.experiment import per_input, require_ran
from headwalk.studies.metrics import Metric, parse_metric
from headwalk.studies.metrics.experiment import Baseline
from headwalk.tap.checks import rounding
from headwalk.tap.verdicts import read_together
from headwalk.transport.precision import at_least_fp32, no_autocast

Source = dict[int, Connection]
# A site's, a layer's and a head's place in the result.
Cell = tuple[int, int, int]
_VERIFIED = 10


def _z_change(
    site: str, call: AttentionCall, source: Alignment, own_z: Callable[[], HeadResults]
) -> HeadResults:
    """What a patch of every head would add to z. The softmax is run again, not linearised."""
    if site == "v":
        return change_from_values(call, source.v)
    if call.row_values:
        raise NotApplicableError("the Patch of v that is in force would be left out of the estimate")
    if site == "pattern":
        return attended(source.attention, call.v, call.edge_values) - own_z()
    own = from_scores(call.attention, rounding(call.v))
    require_product(own, rounding(call.v))
    before = own_z() if own is call.attention else attended(own, call.v)
    return attended(rescored(own, **{site: getattr(source, site)}), call.v) - before


def _run_source(experiment: CircuitExperiment, pair: Batch) -> tuple[Source, Callable[[Baseline], Tensor]]:
    recorder = Recorder(experiment.plan.sublayers, lean=True)
    of_source = experiment.run_source(pair, recorder)
    require_ran(experiment.layers, recorder.connections)
    return recorder.connections, of_source


def _estimate(
    experiment: CircuitExperiment, batch: Batch, sheet: Sheet, source: Source, sites: list[str]
) -> tuple[CleanRun, Float[Tensor, "batch site layer head"]]:
    """Every patch's effect, from one backward pass."""
    found: dict[tuple[int, int], Tensor] = {}

    def read(own_sites: list[str], traced: Traced, gradient: HeadResults) -> None:
        call = traced.call
        aligned = Alignment(source[traced.layer]._call, call)
        own_z = cache(lambda: attended(call.attention, call.v, call.edge_values))
        for site in own_sites:
            with naming_site(site, traced.layer), no_autocast(gradient.device):
                if traced.z is None:
                    change = _z_change(site, call, aligned, own_z)
                else:
                    change = at_least_fp32(aligned.z) - at_least_fp32(traced.z)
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


def patched_sites(sites: str | Iterable[str], method: str, verify: int | None) -> list[str]:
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
    one_of(method, "method", "exact", "gradient")
    if verify and (method == "exact" or verify < 0):
        raise InputError(
            "verify is how many estimates to run exactly, so it needs the method 'gradient', and is at least 0."
        )
    return names


@checked
def patch_heads(
    model: Any,
    inputs: Any,
    sources: Any,
    *,
    metric: Metric | str,
    sites: str | Iterable[str] = ("z",),
    method: str = "exact",
    verify: int | None = None,
    layers: Indices | None = None,
    heads: HeadChoice | None = None,
    queries: Positions | None = None,
    **options: Unpack[RunOptions],
) -> Patching:
    """Patch one site of one head at a time from `sources` into `inputs`, and see how the metric moves.

    Args:
        sources: One for each input, of the same length in tokens.
        metric: As for `sink_ablation`. `hw.logit_diff` builds the usual one.
        sites: Some of `"z"`, `"pattern"`, `"v"`, `"q"` and `"k"`, as for `Patch`.
        method: `"exact"` runs each patch. `"gradient"` estimates them all from one backward pass.
        verify: With `"gradient"`, how many of the largest estimates to run exactly, over all sites together. The
            default is ten.
        layers, heads, queries: What to patch, as for an edit. The other arguments are as for `profile`.
    """
    names = patched_sites(sites, method, verify)
    metric = parse_metric(metric)
    if verify is None:
        verify = 0 if method == "exact" else _VERIFIED
    host = open_host(model, needs_head=True)
    trace = Trace(layers=layers, heads=heads, queries=queries)
    arguments = {"sites": names, "method": method, "verify": verify}
    experiment = CircuitExperiment("patch_heads", host, inputs, options, metric, trace, arguments, sources)
    chosen = experiment.chosen.expand(len(names), -1, -1)

    def patch(source: Source, cell: Cell) -> list[Patch]:
        site, index, head = cell
        layer = experiment.layers[index]
        return [Patch(source[layer], names[site], heads=[(layer, head)], queries=experiment.plan.queries)]

    # The first pass gives each patch's effect, or its estimate.
    def step(pair: Batch, sheet: Sheet) -> None:
        source, of_source = _run_source(experiment, pair)
        size = next(iter(source.values()))._call.tokens.size
        effects = sheet.add_table("effect", size, *chosen.shape)

        if method == "exact":
            clean = CleanRun(experiment, pair, sheet, {})
            conditions = Conditions(experiment, pair, sheet, clean.reading)
            for cell in map(tuple, chosen.nonzero().tolist()):
                conditions.add("effect", cell, patch(source, cell), lambda after: after - sheet["baseline"])
        else:
            clean, estimates = _estimate(experiment, pair, sheet, source, names)
            effects[clean.has_rows] = estimates[clean.has_rows]
        # An input with nothing to patch is left out.
        sheet["baseline"] = clean.baseline.where(clean.has_rows, torch.nan)
        sheet["source"] = of_source(clean.scored).where(clean.has_rows, torch.nan)

    # A second runs the largest estimates exactly.
    def verifying_step(totals: Totals) -> Step | None:
        experiment.check(totals)
        if not verify:
            return None
        sizes = totals["effect"].nanmean(0).abs().nan_to_num(-1)
        places = sizes.flatten().topk(min(verify, int(chosen.sum()))).indices
        largest = torch.stack(torch.unravel_index(places, sizes.shape), 1)

        def run_exactly(pair: Batch, sheet: Sheet) -> None:
            source, _ = _run_source(experiment, pair)
            size = next(iter(source.values()))._call.tokens.size
            sheet.add_table("patched", size, *chosen.shape)
            conditions = Conditions(experiment, pair, sheet, experiment.reading(pair))
            for cell in map(tuple, largest.tolist()):
                conditions.add("patched", cell, patch(source, cell), lambda after: after)

        return run_exactly

    def build(totals: Totals) -> Patching:
        values = {"effect": totals["effect"]}
        if "patched" in totals:
            values["exact"] = totals["patched"] - totals["baseline"].view(-1, 1, 1, 1)
        elif verify:
            values["exact"] = torch.full_like(values["effect"], torch.nan)
        values |= {name: totals[name] for name in ("baseline", "source")}
        data = per_input(totals.numbers, values, site=names, **experiment.labels)
        data = data.assign_attrs(experiment.attributes(totals), method=method, verify=verify)
        restored, notes = share_restored(data)
        data = data.assign(restored).assign_attrs(notes=data.attrs["notes"] + notes)
        return Patching(experiment.with_protocol(data, totals))

    return experiment.result(step, build, then=[verifying_step])
