"""Which sender feeds which receiver?

`patch_paths` takes up to three passes over the inputs: to estimate every path's effect (estimates.py), to patch the
largest for real, and to run the circuits of a curve (curve.py).
"""

from functools import partial
from typing import Any, Unpack

import numpy as np
import torch
import xarray as xr

from headwalk._typing import Indices, checked, one_of
from headwalk.captures.stream import PathNames, stream_of
from headwalk.data.batches import Batch
from headwalk.data.running import open_host
from headwalk.edits.heads import Trace
from headwalk.edits.rewiring import Rewiring
from headwalk.errors import InputError
from headwalk.results.arrays import PER_INPUT, summary_arrays
from headwalk.run.accumulator import Totals
from headwalk.run.loop import NextStep, RunOptions, Step
from headwalk.run.sheet import Sheet, numbered
from headwalk.studies import experiment as experiments
from headwalk.studies.circuits.tracing import VANISHES
from headwalk.studies.conditions import Conditions
from headwalk.studies.metrics import Metric, parse_metric
from headwalk.studies.paths.circuits import Pairs, largest_first
from headwalk.studies.paths.curve import Curve, curve_step, with_curve
from headwalk.studies.paths.estimates import Estimator, PathExperiment
from headwalk.studies.paths.moments import are_held_out, as_table, by_path, of_all_inputs, tallied
from headwalk.studies.paths.result import PathPatching, path_name
from headwalk.transport.tally import Tally


def _require_options(sources: Any, metric: Metric | str, method: str, steps: int, verify: int) -> None:
    one_of(method, "method", "integrated", "gradient")
    if sources is None or (isinstance(sources, str) and sources in ("zero", "mean", "position_mean")):
        raise InputError(
            f"sources is one source for each input, of the same length in tokens; not {sources!r}."
        )
    if isinstance(steps, bool) or steps < 1:
        raise InputError(f"steps is how many gradients to average, at least 1; not {steps}.")
    if isinstance(verify, bool) or verify < 0:
        raise InputError(
            f"verify is how many of the largest estimates to run exactly, such as 20; not {verify}."
        )
    if method == "gradient" and isinstance(metric, str) and metric == "kl":
        raise InputError(VANISHES + PathExperiment.if_stationary)


def _largest(names: PathNames, totals: Totals, count: int) -> Pairs:
    return largest_first(as_table(of_all_inputs(totals).mean, names.is_path, torch.nan).numpy())[:count]


def _verifying_step(experiment: PathExperiment, verify: int, totals: Totals) -> Step | None:
    """Fills the table `patched`."""
    experiment.check(totals)
    if not verify:
        return None
    stream = experiment.stream
    largest = _largest(stream.names, totals, verify).tolist()
    # Neighbours whose receivers share a layer run together.
    in_running_order = sorted(enumerate(largest), key=lambda each: each[1][::-1])

    def step(batch: Batch, sheet: Sheet) -> None:
        source, _ = experiment.source_flow(batch)
        sheet.add_table("patched", source.tokens.apart.size, len(largest))
        conditions = Conditions(experiment, batch, sheet, experiment.reading(batch))
        for place, (sender, receiver) in in_running_order:
            edit = Rewiring.of_one(stream, sender, receiver, source)
            conditions.add("patched", (place,), [edit], lambda values: values)

    return step


def _arrays(names: PathNames, totals: Totals, verify: int) -> xr.Dataset:
    values = {name: totals[name] for name in ("baseline", "source")}
    largest = _largest(names, totals, verify if "patched" in totals else 0)
    senders, receivers = np.array(names.senders)[largest[:, 0]], np.array(names.receivers)[largest[:, 1]]
    if len(largest):
        values["exact"] = totals["patched"] - totals["baseline"][:, None]
    data = experiments.per_input(totals.numbers, values, path=list(map(path_name, senders, receivers)))
    if len(largest):
        data = data.assign_coords(path_sender=("path", senders), path_receiver=("path", receivers))

    dims, tally = ("sender", "receiver"), of_all_inputs(totals)
    tables = (
        as_table(part, names.is_path, 0) for part in (tally.count, tally.mean, tally.squared_deviations)
    )
    arrays = summary_arrays("path_effect", dims, Tally(*tables))
    if "path_effect" in totals:
        each = as_table(totals["path_effect"].double(), names.is_path, torch.nan)
        arrays["path_effect" + PER_INPUT] = ("input", *dims), each.numpy()
    return data.assign_coords(sender=names.senders, receiver=names.receivers).assign(arrays)


@checked
def patch_paths(
    model: Any,
    inputs: Any,
    sources: Any,
    *,
    metric: Metric | str,
    method: str = "integrated",
    steps: int = 5,
    verify: int = 20,
    curve: bool | Indices = False,
    random_orders: int = 3,
    seed: int = 0,
    per_input: bool = False,
    **options: Unpack[RunOptions],
) -> PathPatching:
    """Estimate how the metric moves when one receiver alone gets one sender's output from `sources`, for every path.

    A sender is `"embed"`, a head such as `"9.9"`, or `"mlp 3"`. A receiver is `"9.9 q"`, `"9.9 k"`, `"9.9 v"`,
    `"mlp 3"` or `"logits"`.

    Args:
        sources: One for each input, of the same length in tokens.
        metric: As for `evaluate`. `"kl"` needs the method `"integrated"`.
        method: `"gradient"` takes the metric's gradient at the input. `"integrated"` averages it over embeddings on
            the way from the source's to the input's.
        steps: How many embeddings `"integrated"` averages over.
        verify: How many of the largest estimates to run exactly.
        curve: Also run the circuits of the largest so many paths, for their faithfulness. Give the numbers of paths,
            or `True` for 10, 30, 100, 300 and so on.
        random_orders: How many random circuits are run at each size.
        seed: For those circuits, and for which half of the inputs ranks the paths.
        per_input: Keep each input's own estimate of every path. The other arguments are as for `profile`.
    """
    metric = parse_metric(metric)
    _require_options(sources, metric, method, steps, verify)
    asked = None if curve is False else Curve.parse(curve, random_orders, seed)
    host = open_host(model, needs_head=True)
    stream = stream_of(host)
    names = stream.names
    asked = asked and asked.fitted(names)
    settings = {
        "method": method,
        "steps": steps if method == "integrated" else None,
        "verify": verify,
        "curve": asked and asked._asdict(),
    }
    trace = Trace(layers=[layer.layer for layer in stream.layers])
    arguments = {**settings, "per_input": per_input}
    experiment = PathExperiment("patch_paths", host, inputs, options, metric, trace, arguments, sources)

    def step(batch: Batch, sheet: Sheet) -> None:
        # What the runs without a gradient leave must be fit for autograd too.
        with torch.inference_mode(False), torch.no_grad():
            estimator = Estimator(experiment, batch, sheet)
            found = estimator.integrated(steps) if method == "integrated" else estimator.by_gradient()
        has_value = found.clean.has_value
        sheet["baseline"] = found.clean.values.detach()
        sheet["source"] = found.source
        sheet["is_flat"] = found.is_flat
        sheet["has_rows"] = torch.ones_like(has_value)
        effects = by_path(found.effects, names.is_path).masked_fill_(~has_value[:, None], torch.nan)
        if per_input:
            sheet["path_effect"] = effects
        numbers = numbered(len(effects), sheet.given_numbers, sheet.next_number)
        is_held_out = are_held_out(numbers, seed) if asked else torch.zeros_like(has_value)
        sheet.statistics = tallied(effects, is_held_out)

    def build(totals: Totals) -> PathPatching:
        attributes = experiment.attributes(totals)
        for unused in ("layers", "heads", "queries"):
            del attributes[unused]
        data = _arrays(names, totals, verify).assign_attrs(attributes, **settings)
        if asked and "curves" in totals:
            data = with_curve(data, names, asked, totals)
        return PathPatching(experiment.with_protocol(data, totals))

    later: list[NextStep] = [partial(_verifying_step, experiment, verify)]
    if asked:
        later.append(partial(curve_step, experiment, asked))
    return experiment.result(step, build, then=later)
