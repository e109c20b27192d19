"""The observer behind `watch`: it turns each layer's calls into statistics and keeps the books."""

import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

import torch
from jaxtyping import Int
from torch import Tensor, nn

from headwalk.engine.backends import Backend
from headwalk.engine.sweep import Sweep
from headwalk.errors import InputError, NotApplicableError, UnsupportedModelError, warn
from headwalk.geometry.precision import no_autocast
from headwalk.hosts.clients import Observer
from headwalk.hosts.forward import Forward
from headwalk.hosts.site import Site
from headwalk.record import AttentionCall, Tokens
from headwalk.record.packing import Packing
from headwalk.record.unpacking import unpacked
from headwalk.runs.progress import Progress
from headwalk.runs.totals import Column, LayerValues, Totals, check_keys
from headwalk.stats import Statistic
from headwalk.stats.step import Step, Sums, add_sums

# transformers returns a cache by default, used or not. States are kept for it only up to this size,
# unless the caller has asked for the cache.
_UNASKED_HISTORY_BYTES = 2**26


@dataclass(eq=False)
class _Batch:
    """Inputs whose totals may still grow, for as long as their cache lives."""

    stack: nn.Module
    numbers: Int[Tensor, "batch"]
    lengths: Int[Tensor, "batch"]
    history: weakref.ref
    slots: int = 0
    sums: dict[tuple[int, int], Sums] = field(default_factory=dict)
    heads: dict[int, int] = field(default_factory=dict)
    facts: set[str] = field(default_factory=set)


@dataclass(eq=False)
class _Measuring:
    """One forward call under way, or one part of it. It counts only if all of its layers run."""

    batch: _Batch
    tokens: Tokens
    # Packed rows are measured in parts, each of some documents of like length.
    documents: Packing | None = None
    sums: dict[tuple[int, int], Sums] = field(default_factory=dict)
    shared: dict[Any, Any] = field(default_factory=dict)
    facts: set[str] = field(default_factory=set)
    skipped: dict[tuple[int, int], str] = field(default_factory=dict)


class Meter(Observer):
    takes_packed_rows = True

    def __init__(
        self, sites: list[Site], stats: Sequence[Statistic], optional: bool, per_input: bool, backend: Backend
    ) -> None:
        super().__init__(sites)
        self.stats, self.optional, self.per_input = list(stats), optional, per_input
        self.needs_weights = any(stat._needs_weights or not stat._is_streamed for stat in stats)
        self.backend = backend
        self.totals = Totals()
        # Why a default statistic was left out, by (layer, index in stats).
        self.skipped: dict[tuple[int, int], str] = {}
        self.notes: list[str] = []
        self.unfinished_calls = 0
        self.unfinished_layers: list[int] = []
        # Numbers for the next batch's inputs, where the caller knows better than a running count.
        self.next_numbers: Tensor | None = None
        self._first_stack = sites[0].stack
        self._followed = {site.previous for site in sites}
        self._counts: dict[nn.Module, int] = {}
        self._measured: set[tuple[int, int]] = set()
        self._open: list[_Batch] = []
        self._measuring: WeakKeyDictionary[Forward, list[_Measuring]] = WeakKeyDictionary()

    def restore(self, progress: Progress) -> None:
        self.totals, self.skipped, self.notes, self._open = (
            progress.totals,
            dict(progress.skipped),
            list(progress.notes),
            [],
        )
        self._counts = {site.stack: progress.totals.lengths.total() for site in self.sites.values()}

    def stacks_run(self, totals: Totals) -> set[nn.Module]:
        measured = totals.tallies.keys() | {layer for layer, _ in self.skipped}
        return {site.stack for site in self.sites.values() if site.layer in measured}

    def note(self, message: str) -> None:
        if message not in self.notes:
            self.notes.append(message)
            warn(message)

    def begin(self, forward: Forward) -> None:
        generation, inputs = forward.generation, forward.inputs
        if generation is not None and (generation.uncountable or not generation.cached):
            raise UnsupportedModelError(
                f"hw.watch cannot count each token once under {generation.uncountable or 'uncached generate'}. "
                "Use greedy or sampled decoding with the cache on, or profile the finished text."
            )
        batch = forward.history.state.get((self, "batch"))
        if inputs.past and (batch is None or batch.slots != inputs.past or batch not in self._open):
            raise UnsupportedModelError(
                f"The cache holds {inputs.past} tokens that this block did not measure: it was filled outside the "
                "block, or copied or cropped since. Run the prompt inside the block. Prefix tuning is not supported."
            )
        forward.require_within_context()
        if inputs.warning:
            self.note(inputs.warning)
        self.close_batches(finished_only=True)

    def observe(self, forward: Forward, site: Site, call: AttentionCall, edits: tuple[str, ...]) -> None:
        if forward not in self._measuring:
            self._measuring[forward] = self._parts(forward, site, call.tokens)
        for measuring in self._measuring[forward]:
            with torch.no_grad():
                part = unpacked(call, measuring.documents)
            self._measure(forward, site, part, edits, measuring)

    def _parts(self, forward: Forward, site: Site, tokens: Tokens) -> list[_Measuring]:
        batch, packing = self._batch_for(forward, site, tokens), tokens.packing
        if packing is None:
            return [_Measuring(batch, tokens)]
        return [
            _Measuring(
                _Batch(batch.stack, batch.numbers[chosen], batch.lengths[chosen], batch.history),
                tokens.of_documents(packing.only(chosen)),
                packing.only(chosen),
            )
            for chosen in packing.of_like_length()
        ]

    def _measure(
        self, forward: Forward, site: Site, call: AttentionCall, edits: tuple[str, ...], measuring: _Measuring
    ) -> None:
        measuring.batch.heads[site.layer] = call.attention.shape[1]
        measuring.facts |= {f"dtype {str(call.v.dtype).removeprefix('torch.')}", f"edits {'; '.join(edits)}"}
        if call.attention.edges is not None and not call.attention.visibility.edge_counts.any(-1).all():
            self.note(
                "A graph has no edge in some layer, so it is left out of that layer's edge means and drift."
            )
        step = Step(
            call,
            Sweep(call.attention, self.backend),
            site.layer,
            site.name,
            call.tokens.counted,
            measuring.batch.numbers,
            previous=site.previous,
            has_next=site.layer in self._followed,
            for_forward=measuring.shared,
            for_decoding=None if measuring.documents else self._decoding_memory(forward, site, call),
            facts=measuring.facts,
        )
        with torch.no_grad(), no_autocast(call.attention.device):
            started = {index: self._start(index, step, measuring) for index in range(len(self.stats))}
            measuring.facts |= {f"backend {name}" for name in step.sweep.run()}
            measuring.sums.update({(site.layer, i): collect() for i, collect in started.items() if collect})

    def _batch_for(self, forward: Forward, site: Site, tokens: Tokens) -> _Batch:
        generation, size = forward.generation, len(tokens.prompt_lengths)
        hidden_end = generation and (
            generation.custom_stopping or (generation.eos and forward.inputs.ids is None)
        )
        if hidden_end and size > 1 and tokens.past:
            raise UnsupportedModelError(
                "hw.watch cannot see where each row of this batch ends, because generate has custom stopping "
                "criteria or runs on embeddings. Generate one input at a time."
            )
        if tokens.past:
            return forward.history.state[self, "batch"]
        if not tokens.real.any(-1).all():
            raise InputError("A row of the batch is all padding: its attention_mask has no 1. Leave it out.")
        count, given = self._counts.get(site.stack, 0), self.next_numbers
        # forward= may run more inputs than a batch has, and then the next batch's own numbers are taken.
        numbers = (
            given
            if given is not None and len(given) == size and given.min() >= count
            else torch.arange(count, count + size, device="cpu")
        )
        return _Batch(
            site.stack,
            numbers,
            torch.zeros(size, dtype=torch.long, device="cpu"),
            weakref.ref(forward.history),
        )

    def _decoding_memory(self, forward: Forward, site: Site, call: AttentionCall) -> dict[Any, Any] | None:
        size = 0 if call.x is None else call.x.numel() * 4 * len(self.sites)
        if not forward.has_cache or (not call.tokens.open_ended and size > _UNASKED_HISTORY_BYTES):
            return None
        return forward.history.state.setdefault((self, site.layer), {})

    def _start(self, index: int, step: Step, measuring: _Measuring) -> Callable[[], Sums] | None:
        stat, place = self.stats[index], (step.layer, index)
        if place in self.skipped:
            return None
        try:
            return stat._start(step.narrowed(stat.queries))
        except NotApplicableError as reason:
            if self.optional and place not in self._measured:
                measuring.skipped[place] = str(reason)
                return None
            if not stat._is_streamed:
                raise
            when = "no longer applies" if place in self._measured else "does not apply"
            raise NotApplicableError(
                f"{type(stat).__name__} {when} to layer {step.layer}: {reason}. Leave it out of stats=, or the "
                "layer out of layers=."
            ) from None

    def complete(self, forward: Forward) -> None:
        parts = self._measuring.pop(forward)
        for measuring in parts:
            self._require_finite(measuring.sums)
        for measuring in parts:
            self._count(forward, measuring)

    def _count(self, forward: Forward, measuring: _Measuring) -> None:
        batch, tokens = measuring.batch, measuring.tokens
        sums = {
            at: add_sums(batch.sums[at], new) if at in batch.sums else new
            for at, new in measuring.sums.items()
        }
        lengths = batch.lengths + tokens.counted.sum(-1)
        batch.sums, batch.lengths, batch.slots, batch.facts = (
            sums,
            lengths,
            tokens.slots,
            batch.facts | measuring.facts,
        )
        self._measured.update(sums)
        new = {place: reason for place, reason in measuring.skipped.items() if place not in self.skipped}
        self.skipped.update(new)
        for message in self.skip_reasons(new).values():
            warn(message)
        if tokens.past:
            return
        self._counts[batch.stack] = max(self._counts.get(batch.stack, 0), int(batch.numbers.max()) + 1)
        if forward.has_cache and measuring.documents is None:
            if not self.totals.tallies and not self._open:
                self._with(self.totals, batch)  # A clash of keys should fail now, not at the report.
            forward.history.state[self, "batch"] = batch
            self._open.append(batch)
        else:
            self.totals = self._with(self.totals, batch)

    def _require_finite(self, sums: dict[tuple[int, int], Sums]) -> None:
        by_device: dict[torch.device, list[tuple[int, int]]] = {}
        for place, parts in sums.items():
            by_device.setdefault(next(iter(parts.values())).device, []).append(place)
        for places in by_device.values():
            totals = torch.stack(
                [torch.cat([part.flatten() for part in sums[at].values()]).sum() for at in places]
            )
            for (layer, index), finite in zip(places, totals.isfinite().tolist(), strict=True):
                stat = self.stats[index]
                # A user's statistic may return NaN to leave an input out.
                if not finite and (
                    stat._is_streamed or any(p.isinf().any() for p in sums[layer, index].values())
                ):
                    raise InputError(
                        f"{type(stat).__name__} met a non-finite activation or result (NaN or inf) at layer {layer}."
                    )

    def abandon(self, forward: Forward, missing: list[int]) -> None:
        self._measuring.pop(forward, None)
        self.unfinished_calls += 1
        self.unfinished_layers = missing

    def skip_reasons(self, skipped: dict[tuple[int, int], str]) -> dict[str, str]:
        by_stat: dict[str, dict[str, list[int]]] = {}
        for (layer, index), reason in sorted(skipped.items()):
            by_stat.setdefault(type(self.stats[index]).__name__, {}).setdefault(reason, []).append(layer)
        return {
            name: " ".join(
                f"{name} was skipped in layers {layers}: {reason}." for reason, layers in reasons.items()
            )
            for name, reasons in by_stat.items()
        }

    def close_batches(self, finished_only: bool = False) -> None:
        for batch in list(self._open):
            history = batch.history()
            if history is None or not finished_only:
                self.totals, self._open = (
                    self._with(self.totals, batch),
                    [b for b in self._open if b is not batch],
                )
                for key in [key for key in (history.state if history else ()) if key[0] is self]:
                    del history.state[key]  # type: ignore[union-attr]

    def current_totals(self) -> Totals:
        totals = self.totals
        for batch in self._open:
            totals = self._with(totals, batch)
        return totals

    def _with(self, totals: Totals, batch: _Batch) -> Totals:
        columns: dict[int, list[Column]] = {}
        values: dict[int, list[Tensor]] = {}
        for (layer, index), sums in batch.sums.items():
            stat = self.stats[index]
            for key, value in stat._finish(sums).items():
                shape = tuple(value.shape[1:])
                dims = _dimension_names(stat, key, shape, batch.heads[layer])
                columns.setdefault(layer, []).append((stat.prefix + key, dims, shape))
                values.setdefault(layer, []).append(value.reshape(len(value), -1))
        for layer in columns.keys() - totals.columns.keys():
            check_keys([column[0] for column in columns[layer]])
        layers = {layer: LayerValues(tuple(columns[layer]), torch.cat(values[layer], 1)) for layer in columns}
        lengths = batch.lengths.tolist() if batch.stack is self._first_stack else []
        return totals.plus(layers, lengths, batch.facts, batch.numbers if self.per_input else None)


def _dimension_names(stat: Statistic, key: str, shape: tuple[int, ...], heads: int) -> tuple[str, ...]:
    if key not in stat.dims:
        return (
            ("head",) if shape == (heads,) else tuple(f"{stat.prefix}{key}_dim{i}" for i in range(len(shape)))
        )
    if len(stat.dims[key]) != len(shape):
        raise InputError(
            f"{type(stat).__name__}.dims names {stat.dims[key]} for {key!r}, whose shape is {shape}."
        )
    return tuple(stat.dims[key])
