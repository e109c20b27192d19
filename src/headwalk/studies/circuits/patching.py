"""Which heads matter, and whether through where they read or through what they carry."""

from collections.abc import Callable, Iterable
from functools import cache
from typing import Any

import numpy as np
import torch
import xarray as xr
from jaxtyping import Float
from torch import Tensor
from torch.linalg import vecdot
from tqdm.auto import tqdm

from headwalk._typing import HeadChoice, Indices, Positions, checked, one_of
from headwalk.captures import Connection
from headwalk.captures.recorder import Recorder
from headwalk.data.batches import Batch, Batcher
from headwalk.data.running import open_host
from headwalk.edits.alignment import Alignment
from headwalk.edits.patching import SITES, Patch, naming_site
from headwalk.engine.attending import HeadResults, attended, change_from_values
from headwalk.engine.rescoring import from_scores, require_product, rescored
from headwalk.errors import InputError, NotApplicableError
from headwalk.record import AttentionCall, upload
from headwalk.results.result import summarised
from headwalk.studies.circuits.pairs import paired_batches
from headwalk.studies.circuits.results import Patching, share_restored
from headwalk.studies.circuits.tracing import Reader, Traced, Tracer
from headwalk.studies.metrics import Metric, metric_function
from headwalk.studies.trials import Runner, Values, require_ran
from headwalk.tap.checks import rounding
from headwalk.tap.flags import read_together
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


class _Patcher:
    """One experiment's runs of a pair of batches."""

    def __init__(self, tracer: Tracer, sites: list[str], bar: tqdm) -> None:
        self._tracer, self._sites, self._bar = tracer, sites, bar
        self.chosen = tracer.chosen_heads().expand(len(sites), -1, -1)

    def capture(self, sources: Batch) -> tuple[Source, Float[Tensor, "batch"]]:
        recorder = Recorder(self._tracer.plan.sublayers, lean=True)
        held = recorder.connections

        def size() -> int:
            require_ran(self._tracer.layers, held)
            return next(iter(held.values()))._call.tokens.size

        return held, self._tracer.metric_while(sources, recorder, size)

    def empty(self, size: int) -> Float[Tensor, "batch site layer head"]:
        return torch.full((size, *self.chosen.shape), torch.nan, dtype=torch.float64, device="cpu")

    def exact(self, batch: Batch, source: Source, baseline: Tensor, cells: Iterable[Cell]) -> Tensor:
        tracer, effects = self._tracer, self.empty(len(baseline))
        for site, index, head in cells:
            layer = tracer.layers[index]
            patch = Patch(
                source[layer], self._sites[site], heads=[(layer, head)], queries=tracer.plan.queries
            )
            effects[:, site, index, head] = tracer.metric_under(batch, [patch], len(baseline)) - baseline
            self._bar.update()
        return effects

    def estimate(self, batch: Batch, source: Source) -> tuple[Tensor, Tensor]:
        """The baseline, and every patch's effect from one backward pass."""
        found: dict[tuple[int, int], Tensor] = {}

        def reader(sites: list[str]) -> Reader:
            def read(traced: Traced, g: HeadResults) -> None:
                call, aligned = traced.call, Alignment(source[traced.layer]._call, traced.call)
                own_z = cache(lambda: attended(call.attention, call.v, call.edge_values))
                for site in sites:
                    with naming_site(site, traced.layer), no_autocast(g.device):
                        change = (
                            _z_change(site, call, aligned, own_z)
                            if traced.z is None
                            else at_least_fp32(aligned.z) - at_least_fp32(traced.z)
                        )
                        by_row = vecdot(g.to(change.dtype), change).where(upload(traced.rows, g.device).mT, 0)
                    found[self._sites.index(site), self._tracer.layers.index(traced.layer)] = by_row.sum(1)

            return read

        by_point = {
            "attended": [s for s in self._sites if s != "z"],
            "z": [s for s in self._sites if s == "z"],
        }
        baseline = self._tracer.trace(
            batch, {point: reader(sites) for point, sites in by_point.items() if sites}
        )
        effects = self.empty(len(baseline)).nan_to_num()
        for (site, index), flat in zip(found, read_together(list(found.values())), strict=True):
            effects[:, site, index, : len(flat) // len(baseline)] = flat.view(len(baseline), -1)
        self._bar.update()
        return baseline, effects.where(self.chosen, torch.nan)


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
    tokenizer: Any = None,
    batch_size: int | None = None,
    max_length: int | None = None,
    bos: bool | None = None,
    forward: Runner | None = None,
    progress: bool = True,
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
    names, is_exact = patched_sites(sites, method, verify), method == "exact"
    metric = metric_function(metric)
    if verify is None:
        verify = 0 if is_exact else _VERIFIED
    host = open_host(model, needs_head=True)
    batcher, of_sources = (
        Batcher(host, side, tokenizer, batch_size, max_length, bos, opaque_allowed=forward is not None)
        for side in (inputs, sources)
    )
    tracer = Tracer(host, batcher, forward, metric, layers=layers, heads=heads, queries=queries)
    pairs = dict(paired_batches(batcher, of_sources))
    tracer.check()
    finished: dict[Batch, Values] = {}
    runs = len(names) * int(tracer.chosen_heads().sum())
    bar = tqdm(
        total=len(pairs) * (runs if is_exact else 1 + min(verify, runs)),
        desc="headwalk",
        unit="run",
        disable=not progress,
    )
    patcher = _Patcher(tracer, names, bar)

    def measure(batch: Batch) -> Values:
        source, of_source = patcher.capture(pairs[batch])
        if is_exact:
            baseline = tracer.trace(batch, {})
            effect = patcher.exact(batch, source, baseline, map(tuple, patcher.chosen.nonzero().tolist()))
        else:
            baseline, effect = patcher.estimate(batch, source)
        # An input with nothing to patch is left out. Its exact effects follow from its baseline.
        effect[~tracer.has_rows] = torch.nan
        baseline, of_source = (part.where(tracer.has_rows, torch.nan) for part in (baseline, of_source))
        exact = {"exact": patcher.empty(len(baseline))} if verify else {}
        return finished.setdefault(
            batch, {"effect": effect, **exact, "baseline": baseline, "source": of_source}
        )

    def verify_largest() -> None:
        tracer.check()
        sizes = torch.cat([values["effect"] for values in finished.values()]).nanmean(0).abs().nan_to_num(-1)
        cells = torch.stack(
            torch.unravel_index(sizes.flatten().topk(min(verify, runs)).indices, sizes.shape), 1
        )
        for batch, values in finished.items() if verify else ():
            source = patcher.capture(pairs[batch])[0]
            values["exact"] = patcher.exact(batch, source, values["baseline"], map(tuple, cells.tolist()))

    def build(values: Values, numbers: np.ndarray) -> xr.Dataset:
        labels = {"input": numbers, "site": names, "layer": tracer.layers, "head": range(tracer.head_count)}
        dims = {key: list(labels)[: part.ndim] for key, part in values.items()}
        data = summarised(
            {
                key: xr.DataArray(values[key].numpy(), {dim: labels[dim] for dim in own}, own)
                for key, own in dims.items()
            }
        )
        data = data.assign_attrs(tracer.protocol(), method=method, verify=verify)
        restored, notes = share_restored(data)
        return data.assign(restored).assign_attrs(notes=data.attrs["notes"] + notes)

    with bar:
        return tracer.trials.result(measure, build, Patching, False, batches=pairs, afterwards=verify_largest)
