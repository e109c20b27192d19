"""Which single edges matter: every edge of every head, from one backward pass."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch
import xarray as xr
from jaxtyping import Bool, Float
from torch import Tensor

from headwalk._typing import HeadChoice, Indices, Positions, checked, one_of
from headwalk.api.intervene import require_same_meaning
from headwalk.data.batches import Batch, Batcher
from headwalk.data.running import open_host
from headwalk.edits import Knockout
from headwalk.engine.keys import sees_any
from headwalk.engine.knockouts import Gradient, Largest, SpanKnockout, dense_knockouts, sparse_knockouts
from headwalk.engine.rescoring import from_scores
from headwalk.errors import InputError, NotApplicableError
from headwalk.record import Attention, Tokens, upload
from headwalk.record.token_text import decoded
from headwalk.results.result import summarised
from headwalk.select.selection import Places, Selection, sought
from headwalk.studies.circuits.results import DIGESTS, EDGE, EdgeEffects
from headwalk.studies.circuits.tracing import Traced, Tracer
from headwalk.studies.metrics import Metric, metric_function
from headwalk.studies.trials import Runner, Values
from headwalk.tap.checks import rounding
from headwalk.tap.flags import read_together
from headwalk.transport.precision import no_autocast

MAX_TOP = 100_000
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
        raise NotApplicableError(
            f"Layer {traced.layer}'s edges cannot be scored: {reason}. Leave that layer out of layers="
            + (", or pass mode='drop'." if mode != "drop" and not traced.call.row_values else ".")
        ) from None


def _slot_masks(tokens: Tokens, rows: list[int], slots: list[int], name: str) -> Selection:
    mask = torch.zeros_like(tokens.real)
    mask[rows, slots] = True
    return replace(Places.of(mask, name), as_run=True)


class _Scorer:
    """One experiment's runs of a batch."""

    def __init__(self, tracer: Tracer, mode: str, top: int, spans: dict[str, Selection]) -> None:
        self._tracer, self._mode, self._top, self._spans = tracer, mode, top, spans

    def _span_keys(self, name: str, tokens: Tokens) -> Bool[Tensor, "batch key"]:
        self._spans[name].require_in_range(tokens)
        keys = self._spans[name].within(tokens, self._tracer.lookups)
        self._tracer.lookups |= sought(f"span {name!r}", keys)
        return keys

    def _of_layer(self, traced: Traced, g: Gradient) -> tuple[Largest, Float[Tensor, "batch head span"]]:
        call, attention, spans = traced.call, _knocked_out_recipe(traced, self._mode), []
        renormalises = self._mode == "renormalize"
        for name in self._spans:
            keys = self._span_keys(name, call.key_tokens)
            rows = sees_any(attention, keys) & sees_any(attention, ~keys) if renormalises else traced.rows
            spans.append(SpanKnockout(upload(keys, g.device), upload(rows & traced.rows, g.device)))
        with no_autocast(g.device):
            if attention.edges is not None:
                return sparse_knockouts(
                    attention, call.v, call.edge_values, g, renormalises, spans, self._top
                )
            return dense_knockouts(attention, call.v, g, traced.rows.any(1), renormalises, spans, self._top)

    def estimate(self, batch: Batch) -> Values:
        """`places` holds each edge's layer, head, and its query's and key's slots."""
        tracer, found = self._tracer, dict[int, tuple[Largest, Tensor]]()
        baseline = tracer.trace(
            batch, {"attended": lambda t, g: found.update({t.layer: self._of_layer(t, g)})}
        )
        size, layers = len(baseline), sorted(found)
        flat = read_together([part for layer in layers for part in (*found[layer][0], found[layer][1])])
        effects = torch.cat([part.view(size, -1) for part in flat[::3]], 1)
        places = torch.cat(
            [
                torch.nn.functional.pad(part.view(size, -1, 3), (1, 0), value=n)
                for n, part in zip(layers, flat[1::3], strict=True)
            ],
            1,
        )
        order = effects.abs().sort(descending=True, stable=True).indices[:, : self._top]
        of_spans = torch.zeros(
            size, len(tracer.layers), tracer.head_count, len(self._spans), device="cpu"
        ).double()
        for layer, part in zip(layers, flat[2::3], strict=True):
            shape = found[layer][1].shape
            of_spans[:, tracer.layers.index(layer), : shape[1]] = part.view(shape)
            # An input is left out of a span's mean in the layers where it has no token of that span.
            for index, name in enumerate(self._spans):
                has_span = self._span_keys(name, tracer.tokens[layer][1]).any(-1) & tracer.has_rows
                of_spans[~has_span, tracer.layers.index(layer), :, index] = torch.nan
        return {
            "baseline": baseline,
            "span_effect": of_spans.where(tracer.chosen_heads()[..., None], torch.nan),
            "effect": effects.gather(1, order).double(),
            "places": places.gather(1, order[..., None].expand(-1, -1, 4)),
        }

    def _knockouts(self, places: list[list[int]], rows: list[int]) -> Iterator[Knockout]:
        """One edge in each of these rows. Inputs do not affect each other, so one run serves them all."""
        for layer, head in sorted({(places[row][0], places[row][1]) for row in rows}):
            own = [row for row in rows if places[row][:2] == [layer, head]]
            queries, keys = (
                _slot_masks(tokens, own, [places[row][column] for row in own], _PLACE[column])
                for column, tokens in enumerate(self._tracer.tokens[layer], 2)
            )
            yield Knockout(queries, keys, mode=self._mode, heads=[(layer, head)])

    def exact(self, batch: Batch, values: Values, count: int) -> Float[Tensor, "batch edge"]:
        exact, baseline = torch.full_like(values["effect"], torch.nan), values["baseline"]
        for rank in range(count):
            rows = values["effect"][:, rank].nonzero()[:, 0].tolist()
            if not rows:
                break
            edits = list(self._knockouts(values["places"][:, rank].tolist(), rows))
            exact[rows, rank] = (self._tracer.metric_under(batch, edits, len(baseline)) - baseline)[rows]
        return exact

    def ends(self, places: Tensor) -> Values:
        """Each edge's two positions among the real tokens, and their ids or -1. And each input's digests."""
        positions, ids = places.clone(), torch.full_like(places[..., 2:], -1)
        for layer, sides in self._tracer.tokens.items():
            rows, ranks = (places[..., 0] == layer).nonzero().T
            for side, tokens in enumerate(sides):
                slots = places[rows, ranks, 2 + side]
                positions[rows, ranks, 2 + side] = tokens.positions[rows, slots]
                if tokens.known_ids is not None:
                    ids[rows, ranks, side] = tokens.known_ids[rows, slots].long()
        # The first and last layers cover both of an encoder-decoder's texts.
        queries = [self._tracer.tokens[end(self._tracer.tokens)][0] for end in (min, max)]
        return {"places": positions, "ids": ids, "digests": torch.stack([q.id_digests() for q in queries], 1)}


def _edge_table(values: Values, numbers: np.ndarray, batcher: Batcher) -> dict[str, Any]:
    rows, ranks = values["effect"].nonzero().T
    places, ids = values["places"][rows, ranks].numpy(), values["ids"][rows, ranks].numpy()
    tokenizer = batcher.roster.tokenizer() if (ids >= 0).any() else None
    names = {
        token: "" if token < 0 else str(token) if tokenizer is None else decoded(tokenizer, [token])
        for token in np.unique(ids).tolist()
    }
    columns = {"input": numbers[rows.numpy()], **dict(zip(_PLACE, places.T, strict=True))}
    columns |= {key: values[key][rows, ranks].numpy() for key in ("effect", "exact") if key in values}
    for name, own in zip(("query_token", "key_token"), ids.T, strict=True):
        columns[name] = np.array([names[token] for token in own.tolist()], dtype=np.str_)
    return {EDGE + name: ("edge", column) for name, column in columns.items()}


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
    tokenizer: Any = None,
    batch_size: int | None = None,
    max_length: int | None = None,
    bos: bool | None = None,
    forward: Runner | None = None,
    progress: bool = True,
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
    metric = metric_function(metric)
    verify = top if verify is None else verify
    if isinstance(verify, bool) or not 0 <= verify <= top or not 1 <= top <= MAX_TOP:
        raise InputError(f"top is from 1 to {MAX_TOP:,}, and verify from 0 to top; not {top} and {verify}.")
    if not all(isinstance(name, str) for name in spans or ()):
        raise InputError("spans maps names to selections of keys, as in {'first': 0}.")
    chosen = {name: Selection.parse(keys, f"span {name!r}") for name, keys in (spans or {}).items()}
    host = open_host(model, needs_head=True)
    require_same_meaning(host, [Knockout(None, 0, mode=mode)])
    batcher = Batcher(
        host, inputs, tokenizer, batch_size, max_length, bos, opaque_allowed=forward is not None
    )
    tracer = Tracer(host, batcher, forward, metric, layers=layers, heads=heads, queries=queries)
    scorer = _Scorer(tracer, mode, top, chosen)

    def measure(batch: Batch) -> Values:
        values = scorer.estimate(batch)
        exact = {"exact": scorer.exact(batch, values, verify)} if verify else {}
        return values | exact | scorer.ends(values["places"])

    def build(values: Values, numbers: np.ndarray) -> xr.Dataset:
        means = {"baseline": xr.DataArray(values["baseline"].numpy(), {"input": numbers})}
        if chosen:
            labels = {
                "input": numbers,
                "layer": tracer.layers,
                "head": range(tracer.head_count),
                "span": list(chosen),
            }
            means["span_effect"] = xr.DataArray(values["span_effect"].numpy(), labels, list(labels))
        decoder = {
            n: "self" if q is k else "cross"
            for n, (q, k) in tracer.tokens.items()
            if n not in host.text_layers
        }
        return (
            summarised(means)
            .assign(_edge_table(values, numbers, batcher))
            .assign({DIGESTS: (("input", "text"), values["digests"].numpy())})
            .assign_attrs(
                tracer.protocol(),
                mode=mode,
                top=top,
                spans={name: repr(keys) for name, keys in chosen.items()},
                decoder_layers={str(layer): kind for layer, kind in decoder.items()},
            )
        )

    return tracer.trials.result(measure, build, EdgeEffects, progress, check=tracer.check)
