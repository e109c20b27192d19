"""Which single edges matter: every edge of every head, from one backward pass."""

from collections.abc import Iterator, Mapping
from functools import partial
from itertools import islice
from typing import Any, Unpack

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor
from torch.nn.functional import pad

from headwalk._typing import HeadChoice, Indices, Positions, checked, one_of
from headwalk.data.batches import Batch, Batcher
from headwalk.data.running import open_host
from headwalk.edits import Knockout
from headwalk.edits.applier import require_same_meaning
from headwalk.edits.heads import Trace
from headwalk.engine.keys_left import sees_any
from headwalk.engine.rewrites import from_scores
from headwalk.errors import InputError, NotApplicableError
from headwalk.record import Attention, Tokens, upload
from headwalk.record.facts import Fact
from headwalk.record.key_sets import KeySet, by_zone, keys_on
from headwalk.record.token_text import decoded
from headwalk.run.accumulator import Totals
from headwalk.run.loop import RunOptions
from headwalk.run.sheet import Sheet
from headwalk.select import Mask, Selection, keys_for_rows, sought
from headwalk.studies.circuits.edge_effects_result import DIGESTS, EDGE, EdgeEffects
from headwalk.studies.circuits.knockouts import (
    Gradient,
    Largest,
    SpanKnockout,
    dense_knockouts,
    sparse_knockouts,
)
from headwalk.studies.circuits.tracing import CircuitExperiment, CleanRun, Traced
from headwalk.studies.conditions import Conditions
from headwalk.studies.experiment import per_input
from headwalk.studies.metrics import Metric, parse_metric
from headwalk.tap.checks import rounding
from headwalk.tap.verdicts import read_together
from headwalk.transport.precision import no_autocast

MAX_TOP = 100_000
_DECODER_LAYER = "decoder layer"
_PLACE = ("layer", "head", "query", "key")


def _knocked_out_recipe(traced: Traced, mode: str) -> Attention:
    attention = traced.call.attention
    try:
        if traced.call.row_values:
            raise NotApplicableError("a Patch gives some of its rows other values")
        if mode == "renormalize" and (attention.pattern_rewrites or attention.edge_pattern is not None):
            raise NotApplicableError("an edit changes its pattern after the softmax")
        return attention if mode == "drop" else from_scores(attention, rounding(traced.call.v))
    except NotApplicableError as reason:
        way_out = "Leave that layer out of layers="
        if mode != "drop" and not traced.call.row_values:
            way_out += ", or pass mode='drop'"
        raise NotApplicableError(
            f"Layer {traced.layer}'s edges cannot be scored: {reason}. {way_out}."
        ) from None


def _slot_masks(tokens: Tokens, rows: list[int], slots: list[int], name: str) -> Selection:
    mask = torch.zeros_like(tokens.real)
    mask[rows, slots] = True
    return Mask.of(mask, name, as_run=True)


def _knockouts(clean: CleanRun, slots: list[list[int]], rows: list[int], mode: str) -> Iterator[Knockout]:
    """One edge in each of these rows. Inputs do not affect each other, so one run serves them all."""
    for layer, head in sorted({(slots[row][0], slots[row][1]) for row in rows}):
        own = [row for row in rows if slots[row][:2] == [layer, head]]
        queries, keys = (
            _slot_masks(tokens, own, [slots[row][column] for row in own], _PLACE[column])
            for column, tokens in enumerate(clean.tokens[layer], 2)
        )
        yield Knockout(queries, keys, mode=mode, heads=[(layer, head)])


def _largest_edges(
    by_layer: dict[int, list[Tensor]], size: int, top: int
) -> tuple[Float[Tensor, "batch edge"], Int[Tensor, "batch edge 4"]]:
    """Their effects, and for each its layer, its head, and its query's and key's slots."""
    effects = torch.cat([parts[0].view(size, -1) for parts in by_layer.values()], 1)
    slots = torch.cat([pad(parts[1].view(size, -1, 3), (1, 0), value=n) for n, parts in by_layer.items()], 1)
    order = effects.abs().sort(descending=True, stable=True).indices[:, :top]
    return effects.gather(1, order).double(), slots.gather(1, order[..., None].expand(-1, -1, 4))


def _enter_tokens(clean: CleanRun, slots: Int[Tensor, "batch edge 4"], sheet: Sheet) -> None:
    """Each edge's two positions among the real tokens, and their ids or -1. And each input's digests."""
    places = sheet["places"] = slots.clone()
    ids = sheet["ids"] = torch.full_like(slots[..., 2:], -1)
    for layer, sides in clean.tokens.items():
        rows, ranks = (slots[..., 0] == layer).nonzero().T
        for side, tokens in enumerate(sides):
            own = slots[rows, ranks, 2 + side]
            places[rows, ranks, 2 + side] = tokens.positions[rows, own]
            if tokens.known_ids is not None:
                ids[rows, ranks, side] = tokens.known_ids[rows, own].long()
    # The first and last layers cover both of an encoder-decoder's texts.
    ends = (min(clean.tokens), max(clean.tokens))
    sheet["digests"] = torch.stack([clean.tokens[layer][0].id_digests() for layer in ends], 1)


def _edge_table(totals: Totals, batcher: Batcher) -> dict[str, Any]:
    rows, ranks = totals["effect"].nonzero().T
    places = totals["places"][rows, ranks].numpy()
    ids = totals["ids"][rows, ranks].numpy()
    names = {-1: ""}
    if known := np.unique(ids[ids >= 0]).tolist():
        tokenizer = batcher.run_inputs.tokenizer()
        names |= {token: str(token) if tokenizer is None else decoded(tokenizer, [token]) for token in known}
    columns = {"input": totals.numbers[rows].numpy(), **dict(zip(_PLACE, places.T, strict=True))}
    columns |= {key: totals[key][rows, ranks].numpy() for key in ("effect", "exact") if key in totals}
    for name, own in zip(("query_token", "key_token"), ids.T, strict=True):
        columns[name] = np.array([names[token] for token in own.tolist()], dtype=np.str_)
    return {EDGE + name: ("edge", column) for name, column in columns.items()}


def _span_keys(name: str, span: Selection, traced: Traced, sheet: Sheet) -> KeySet:
    tokens = traced.call.key_tokens
    span.require_in_range(tokens)
    try:
        keys = keys_for_rows(span, traced.call, lambda part: part.within(tokens, sheet.facts))
    except NotApplicableError as reason:
        raise NotApplicableError(f"Layer {traced.layer} has no span {name!r}: {reason}.") from None
    sheet.facts |= sought(f"span {name!r}", by_zone(keys).any(1))
    return keys


def _estimates(
    traced: Traced, gradient: Gradient, mode: str, spans: list[KeySet], top: int
) -> tuple[Largest, Float[Tensor, "batch head span"]]:
    call = traced.call
    attention = _knocked_out_recipe(traced, mode)
    renormalises = mode == "renormalize"
    knockouts = []
    for keys in spans:
        rows = traced.rows
        if renormalises:
            rows = rows & sees_any(attention, keys) & sees_any(attention, ~keys)
        knockouts.append(SpanKnockout(keys_on(keys, gradient.device), upload(rows, gradient.device)))
    with no_autocast(gradient.device):
        if attention.edges is not None:
            return sparse_knockouts(
                attention, call.v, call.edge_values, gradient, renormalises, knockouts, top
            )
        return dense_knockouts(attention, call.v, gradient, traced.rows.any(1), renormalises, knockouts, top)


@checked
def edge_effects(
    model: Any,
    inputs: Any,
    *,
    metric: Metric | str,
    mode: str = "drop",
    top: int = 20,
    spans: Mapping[str, Positions] | None = None,
    verify: int | None = None,
    layers: Indices | None = None,
    heads: HeadChoice | None = None,
    queries: Positions | None = None,
    **options: Unpack[RunOptions],
) -> EdgeEffects:
    """Find the edges whose knockout changes the metric most.

    One backward pass estimates the effect of every edge of every head. The largest are then knocked out for real.

    Args:
        metric: As for `sink_ablation`. `hw.logit_diff` builds the usual one.
        mode: As for `Knockout`.
        top: How many of each input's edges to keep, by the size of their estimate. At most 100,000.
        spans: Names for selections of keys, as for `AttentionTo`. `span_effect` is for knocking out a whole span in
            one head.
        verify: How many of those to knock out for real, at one forward call each. The default is all of them.
        layers, heads, queries: Which edges to score, as for an edit. The other arguments are as for `profile`.
    """
    one_of(mode, "mode", "renormalize", "drop")
    metric = parse_metric(metric)
    verify = top if verify is None else verify
    if isinstance(verify, bool) or not 0 <= verify <= top or not 1 <= top <= MAX_TOP:
        raise InputError(f"top is from 1 to {MAX_TOP:,}, and verify from 0 to top; not {top} and {verify}.")
    if not all(isinstance(name, str) for name in spans or ()):
        raise InputError("spans maps names to selections of keys, as in {'first': 0}.")
    chosen = {name: Selection.parse_keys(keys, f"span {name!r}") for name, keys in (spans or {}).items()}
    host = open_host(model, needs_head=True)
    require_same_meaning(host, [Knockout(None, 0, mode=mode)])
    trace = Trace(layers=layers, heads=heads, queries=queries)
    arguments = {"mode": mode, "top": top, "verify": verify, "spans": chosen}
    experiment = CircuitExperiment("edge_effects", host, inputs, options, metric, trace, arguments)

    def step(batch: Batch, sheet: Sheet) -> None:
        # Estimate every edge, and keep each layer's largest.
        found: dict[int, list[Tensor]] = {}
        span_keys: dict[int, list[Tensor]] = {}

        def read(traced: Traced, gradient: Gradient) -> None:
            keys = [_span_keys(name, span, traced, sheet) for name, span in chosen.items()]
            largest, of_spans = _estimates(traced, gradient, mode, keys, top)
            found[traced.layer] = [*largest, of_spans]
            span_keys[traced.layer] = [by_zone(own).any(1) for own in keys]

        clean = CleanRun(experiment, batch, sheet, {"attended": read})
        size = len(clean.baseline)
        on_cpu = iter(read_together([part for layer in sorted(found) for part in found[layer]]))
        by_layer = {layer: list(islice(on_cpu, 3)) for layer in sorted(found)}

        # Keep each input's largest over all the layers.
        sheet["baseline"] = clean.baseline
        sheet["effect"], slots = _largest_edges(by_layer, size, top)
        _enter_tokens(clean, slots, sheet)
        for layer, (own_queries, keys) in clean.tokens.items():
            if layer not in host.text_layers:
                sheet.facts.add(Fact(_DECODER_LAYER, "self" if own_queries is keys else "cross", layer))

        # An input is left out of a span's mean in the layers where it has no token of that span.
        if chosen:
            effects = sheet.add_table("span_effect", size, *experiment.chosen.shape, len(chosen))
            effects[:, experiment.chosen] = 0
            for layer, parts in by_layer.items():
                has_span = torch.stack(span_keys[layer], 1).any(-1) & clean.has_rows[:, None]
                of_spans = parts[2].view(size, -1, len(chosen)).where(has_span[:, None], torch.nan)
                effects[:, experiment.layers.index(layer), : of_spans.shape[1]] += of_spans

        # Knock the largest out for real, a rank at a time.
        def change(has_edge: Tensor, after: Tensor) -> Tensor:
            return (after - clean.baseline).where(has_edge, torch.nan)

        if verify:
            sheet.add_table("exact", *sheet["effect"].shape)
        conditions = Conditions(experiment, batch, sheet, clean.reading)
        for rank in sheet["effect"][:, :verify].any(0).nonzero()[:, 0].tolist():
            has_edge = sheet["effect"][:, rank] != 0
            edits = _knockouts(clean, slots[:, rank].tolist(), has_edge.nonzero()[:, 0].tolist(), mode)
            conditions.add("exact", (rank,), edits, partial(change, has_edge))

    def build(totals: Totals) -> EdgeEffects:
        if not experiment.interrupted:
            experiment.check(totals)
        means = {name: totals[name] for name in ("baseline", "span_effect") if name in totals}
        data = per_input(totals.numbers, means, **experiment.labels, span=list(chosen))
        data = data.assign(_edge_table(totals, experiment.batcher))
        data[DIGESTS] = ("input", "text"), totals["digests"].numpy()
        decoder = sorted((fact.layer, fact.value) for fact in totals.facts if fact.kind == _DECODER_LAYER)
        data = data.assign_attrs(
            experiment.attributes(totals),
            mode=mode,
            top=top,
            spans={name: repr(keys) for name, keys in chosen.items()},
            decoder_layers={str(layer): kind for layer, kind in decoder},
        )
        return EdgeEffects(experiment.with_protocol(data, totals))

    return experiment.result(step, build)
