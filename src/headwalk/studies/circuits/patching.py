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
from headwalk.edits.patching import SITES, Patch, naming_site
from headwalk.engine.attending import HeadResults, attended, change_from_values
from headwalk.engine.rewrites import from_scores, require_product, rescored
from headwalk.errors import InputError, NotApplicableError
from headwalk.hosts import Host
from headwalk.record import AttentionCall, upload
from headwalk.run.accumulator import Totals
from headwalk.run.loop import RunOptions, Step, batcher_for
from headwalk.run.sheet import Sheet
from headwalk.studies.circuits.pairs import Pair, paired_batches
from headwalk.studies.circuits.patching_result import Patching, share_restored
from headwalk.studies.circuits.tracing import CircuitExperiment, CleanRun, Reader, Traced
from headwalk.studies.experiment import per_input, require_ran, reusable_inputs
from headwalk.studies.metrics import Metric, metric_function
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
    require_product(own := from_scores(call.attention, rounding(call.v)), rounding(call.v))
    before = own_z() if own is call.attention else attended(own, call.v)
    return attended(rescored(own, **{site: getattr(source, site)}), call.v) - before


class _Patching(CircuitExperiment):
    """The first pass gives each patch's effect, or its estimate. A second runs the largest estimates exactly."""

    def __init__(
        self,
        host: Host,
        inputs: Any,
        sources: Any,
        options: RunOptions,
        metric: Metric,
        where: dict[str, Any],
        sites: list[str],
        method: str,
        verify: int,
    ) -> None:
        arguments = {"sites": sites, "method": method, "verify": verify}
        super().__init__("patch_heads", host, reusable_inputs(inputs), options, metric, where, arguments)
        self._sources = batcher_for(host, reusable_inputs(sources), options)
        self._sites = sites
        self._method = method
        self._verify = verify
        self._chosen = self.chosen_heads().expand(len(sites), -1, -1)
        # By the batch sizes, which a resumed run may change between its passes.
        self._pairs: dict[tuple, list[Batch]] = {}

    def batches(self) -> list[Batch]:
        sizes = tuple(self.sizes)
        if sizes not in self._pairs:
            self.batcher.sizes = self.sizes
            self._pairs[sizes] = paired_batches(self.batcher, self._sources)
            self.require_answers()
        return self._pairs[sizes]

    def step(self, pair: Batch, sheet: Sheet) -> None:
        source, source_metric = self._capture_source(pair)
        size = len(source_metric)
        effects = sheet.add_table("effect", size, *self._chosen.shape)
        if self._method == "exact":
            clean = CleanRun(self, pair, sheet, {})
        else:
            clean, estimates = self._estimate(pair, sheet, source)
            effects[clean.has_rows] = estimates[clean.has_rows]
        # An input with nothing to patch is left out.
        baseline = sheet["baseline"] = clean.baseline.where(clean.has_rows, torch.nan)
        sheet["source"] = source_metric.where(clean.has_rows, torch.nan)

        def effect(cell: Cell) -> Tensor:
            return self._patched_metric(pair, source, size, cell) - baseline

        if self._method == "exact":
            for cell in map(tuple, self._chosen.nonzero().tolist()):
                sheet.add_condition("effect", cell, partial(effect, cell))

    def verifying_step(self, totals: Totals) -> Step | None:
        self.check(totals)
        count = min(self._verify, int(self._chosen.sum()))
        if not count:
            return None
        sizes = totals["effect"].nanmean(0).abs().nan_to_num(-1)
        largest = torch.stack(torch.unravel_index(sizes.flatten().topk(count).indices, sizes.shape), 1)

        def step(pair: Batch, sheet: Sheet) -> None:
            source, source_metric = self._capture_source(pair)
            size = len(source_metric)
            sheet.add_table("patched", size, *self._chosen.shape)
            for cell in map(tuple, largest.tolist()):
                sheet.add_condition("patched", cell, partial(self._patched_metric, pair, source, size, cell))

        return step

    def build(self, totals: Totals) -> Patching:
        values = {"effect": totals["effect"]}
        if "patched" in totals:
            values["exact"] = totals["patched"] - totals["baseline"].view(-1, 1, 1, 1)
        elif self._verify:
            values["exact"] = torch.full_like(values["effect"], torch.nan)
        values |= {name: totals[name] for name in ("baseline", "source")}
        data = per_input(
            totals.numbers, values, site=self._sites, layer=self.layers, head=range(self.head_count)
        )
        data = data.assign_attrs(self.attributes(totals), method=self._method, verify=self._verify)
        restored, notes = share_restored(data)
        data = data.assign(restored).assign_attrs(notes=data.attrs["notes"] + notes)
        return Patching(self.with_protocol(data, totals))

    def _capture_source(self, pair: Batch) -> tuple[Source, Float[Tensor, "batch"]]:
        assert isinstance(pair, Pair)
        recorder = Recorder(self.plan.sublayers, lean=True)
        output = self.output(pair.source, observer=recorder)
        source = recorder.connections
        require_ran(self.layers, source)
        size = next(iter(source.values()))._call.tokens.size
        return source, self.metric_of(output, pair.source, size)

    def _patched_metric(self, batch: Batch, source: Source, size: int, cell: Cell) -> Float[Tensor, "batch"]:
        site, index, head = cell
        layer = self.layers[index]
        patch = Patch(source[layer], self._sites[site], heads=[(layer, head)], queries=self.plan.queries)
        return self.metric_of(self.output(batch, [patch]), batch, size)

    def _estimate(
        self, batch: Batch, sheet: Sheet, source: Source
    ) -> tuple[CleanRun, Float[Tensor, "batch site layer head"]]:
        """Every patch's effect, from one backward pass."""
        found: dict[tuple[int, int], Tensor] = {}

        def read(sites: list[str], traced: Traced, gradient: HeadResults) -> None:
            call = traced.call
            aligned = Alignment(source[traced.layer]._call, call)
            own_z = cache(lambda: attended(call.attention, call.v, call.edge_values))
            for site in sites:
                with naming_site(site, traced.layer), no_autocast(gradient.device):
                    if traced.z is None:
                        change = _z_change(site, call, aligned, own_z)
                    else:
                        change = at_least_fp32(aligned.z) - at_least_fp32(traced.z)
                    by_row = vecdot(gradient.to(change.dtype), change)
                    by_row = by_row.where(upload(traced.rows, gradient.device).mT, 0)
                found[self._sites.index(site), self.layers.index(traced.layer)] = by_row.sum(1)

        readers: dict[str, Reader] = {}
        if before_z := [site for site in self._sites if site != "z"]:
            readers["attended"] = partial(read, before_z)
        if "z" in self._sites:
            readers["z"] = partial(read, ["z"])
        clean = CleanRun(self, batch, sheet, readers)
        size = len(clean.baseline)
        effects = torch.zeros(size, *self._chosen.shape, dtype=torch.float64, device="cpu")
        for (site, index), flat in zip(found, read_together(list(found.values())), strict=True):
            effects[:, site, index, : len(flat) // size] = flat.view(size, -1)
        return clean, effects.where(self._chosen, torch.nan)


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
    if (one_of(method, "method", "exact", "gradient") == "exact" and verify) or (verify or 0) < 0:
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
    metric = metric_function(metric)
    if verify is None:
        verify = 0 if method == "exact" else _VERIFIED
    host = open_host(model, needs_head=True)
    where = {"layers": layers, "heads": heads, "queries": queries}
    experiment = _Patching(host, inputs, sources, options, metric, where, names, method, verify)
    return experiment.result(experiment.step, experiment.build, then=experiment.verifying_step)
