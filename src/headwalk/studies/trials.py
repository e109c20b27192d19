"""What the experiments share: runs of one batch under edits, and per-input values that become a result."""

from collections import Counter
from collections.abc import Callable, Container, Iterable
from contextlib import nullcontext, suppress
from typing import Any, TypeVar

import numpy as np
import pandas as pd
import torch
import xarray as xr
from torch import Tensor

from headwalk.api.attachment import Attachment
from headwalk.api.intervene import Intervention
from headwalk.data.batches import Batch, Batcher
from headwalk.data.running import run_batch, with_progress
from headwalk.edits import Edit
from headwalk.errors import InputError, UnsupportedModelError, warn
from headwalk.hosts import Host
from headwalk.record import AttentionCall, Tokens
from headwalk.results.result import Result
from headwalk.run.loop import over_batches
from headwalk.run.omissions import omission_notes
from headwalk.run.protocol import run_protocol
from headwalk.stats.measurement import Fact
from headwalk.tap import Forward, ForwardStopped, Observer, Sublayer
from headwalk.tap.repeats import SEEN_TO_REPEAT

R = TypeVar("R", bound=Result)
Values = dict[str, Tensor]
Runner = Callable[[Any, Any], Any]
Listen = Callable[[int, AttentionCall, tuple[str, ...]], None]


def require_first_visit(call: AttentionCall, was_seen: bool) -> None:
    if call.tokens.past or was_seen:
        raise UnsupportedModelError(
            "An experiment needs forward= to call the model once, with no filled cache."
        )


def require_ran(layers: Iterable[int], ran: Container[int]) -> None:
    if idle := [layer for layer in layers if layer not in ran]:
        raise InputError(f"Layers {idle} did not run. Choose others with layers=; a decoder needs labels.")


class _Relay(Observer):
    """Hands each layer's number, record and edits to a function."""

    def __init__(self, sublayers: list[Sublayer], listen: Listen, needs_weights: bool) -> None:
        super().__init__(sublayers)
        self._listen, self.needs_weights = listen, needs_weights

    def observe(
        self, forward: Forward, sublayer: Sublayer, call: AttentionCall, edits: tuple[str, ...]
    ) -> None:
        self._listen(sublayer.layer, call, edits)

    def complete(self, forward: Forward) -> None:
        pass


class Trials:
    """An experiment's runs. `result` calls the experiment's `measure` on each batch, which calls `run` or `listen`
    as often as it needs, and then its `build` on the values.
    """

    def __init__(self, host: Host, batcher: Batcher, forward: Runner | None) -> None:
        self.host, self._batcher, self._forward = host, batcher, forward
        self._facts: set[Fact] = set()
        self._passed_over: dict[str, str] = {}
        self._finished: list[tuple[Tensor, Tensor, Values]] = []
        self._lengths = torch.zeros(0, device="cpu")

    def run(self, batch: Batch, edits: Iterable[Edit] = (), observer: Observer | None = None) -> Any:
        editing = Intervention(self.host, list(edits), quiet=True) if edits else nullcontext()
        watching = nullcontext() if observer is None else Attachment(self.host, observer)
        with editing, watching, suppress(ForwardStopped):
            return run_batch(self.host, batch, self._forward)
        return None

    def listen(
        self, batch: Batch, sublayers: list[Sublayer], listen: Listen, needs_weights: bool = False
    ) -> None:
        """Show `listen` these layers' records. Without forward=, the model stops after the last of them."""
        observer = _Relay(sublayers, listen, needs_weights)
        if self._forward is None:
            observer.stops_after = sublayers[-1].stack
        self.run(batch, observer=observer)

    def require_every_run(self) -> None:
        """After a run, for an experiment that was asked for all layers and listed them beforehand."""
        known = self.host.sublayers
        if not any(s.run for s in known) and any(s.module in SEEN_TO_REPEAT for s in known):
            raise InputError(
                "This model runs some attention layers several times, which only a call shows. Pass layers=, with "
                "the numbers that a report of it has."
            )

    def note_clean_run(self, tokens: Tokens, facts: set[Fact]) -> None:
        self._facts.update(facts)
        self._lengths = (tokens.whole or tokens).real.sum(-1)

    def result(
        self,
        measure: Callable[[Batch], Values],
        build: Callable[[Values, np.ndarray], xr.Dataset],
        kind: type[R],
        progress: bool,
        check: Callable[[], None] | None = None,
        batches: Iterable[Batch] | None = None,
        afterwards: Callable[[], None] = lambda: None,
    ) -> R:
        """`check` may refuse a run once all of its inputs have been seen, and `afterwards` may run the model again.

        `batches` are the batcher's, where the experiment has made them already.
        """

        def add(batch: Batch) -> None:
            values, numbers, size = measure(batch), batch.numbers, len(self._lengths)
            following = int(self._finished[-1][0][-1]) + 1 if self._finished else 0
            if numbers is None or len(numbers) != size or numbers[0] < following:
                numbers = torch.arange(following, following + size, device="cpu")
            self._finished.append((numbers, self._lengths, values))

        def finished(interrupted: bool) -> R | None:
            if check is not None and not interrupted:
                check()
            return kind(self._dataset(build, interrupted)) if self._finished else None

        def both_passes(loop: Callable[[], None]) -> None:
            loop()
            afterwards()

        batches = with_progress(self._batcher, progress) if batches is None else batches
        return over_batches(self.host, batches, add, finished, both_passes)

    def finish_table(self, table: pd.DataFrame, inputs: int, interrupted: bool) -> pd.DataFrame:
        """For an experiment that gives a table in place of a `Result`: warn of its inputs, and describe them."""
        for note in self._batcher.notes():
            warn(note)
        table.attrs = {**self._batcher.protocol(), "inputs": inputs, "interrupted": interrupted}
        return table

    def _dataset(self, build: Callable[[Values, np.ndarray], xr.Dataset], interrupted: bool) -> xr.Dataset:
        numbers, lengths, values = zip(*self._finished, strict=True)
        data = build(
            {key: torch.cat([part[key] for part in values]) for key in values[0]}, torch.cat(numbers).numpy()
        )
        notes = [
            *self._batcher.notes(),
            *omission_notes(self._passed_over).values(),
            *data.attrs.get("notes", []),
        ]
        for note in notes:
            warn(note)
        return data.assign_attrs(
            run_protocol(self.host, Counter(torch.cat(lengths).tolist()), self._facts)
            | {"unmeasured": self.host.unmeasured | self._passed_over},
            **self._batcher.protocol(),
            skipped=data.attrs.get("skipped", {}),
            notes=notes,
            interrupted=interrupted,
        )
