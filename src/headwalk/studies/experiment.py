"""`Experiment`: a `Loop` whose step calls the model several times on each batch, under edits or with a listener.

A study's function makes one, and gives its `result` two functions: a step, which writes each input's values on a
`Sheet`, and a build, which turns the `Totals` of all the sheets into the result.
"""

from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from contextlib import nullcontext, suppress
from functools import partial
from typing import Any

import pandas as pd
import xarray as xr
from jaxtyping import Int
from torch import Tensor

from headwalk.data.batches import Batch
from headwalk.data.running import run_batch
from headwalk.edits import Edit
from headwalk.edits.applier import Applier
from headwalk.errors import InputError, UnsupportedModelError, warn
from headwalk.hosts import Host
from headwalk.hosts.attachment import Attachment
from headwalk.record import AttentionCall
from headwalk.results.arrays import summarised
from headwalk.run.accumulator import Totals
from headwalk.run.identity import described_arguments
from headwalk.run.loop import Loop, RunOptions, batcher_for
from headwalk.run.omissions import omission_notes
from headwalk.run.protocol import facts_of, run_protocol
from headwalk.run.sheet import Sheet
from headwalk.studies.metrics.reading import Reading
from headwalk.studies.metrics.unembedding import read_output
from headwalk.tap import Forward, ForwardStopped, Observer, Sublayer
from headwalk.tap.repeats import SEEN_TO_REPEAT

Listen = Callable[[Forward, Sublayer, AttentionCall], None]


def per_input(numbers: Int[Tensor, "input"], values: Mapping[str, Tensor], **labels: Any) -> xr.Dataset:
    """Each input's values, with their means and errors. `labels` are for the later dimensions, in order."""
    coords = {"input": numbers.numpy(), **labels}
    arrays = {}
    for name, own in values.items():
        dims = list(coords)[: own.ndim]
        arrays[name] = xr.DataArray(own.numpy(), {dim: coords[dim] for dim in dims}, dims)
    return summarised(arrays)


def reusable_inputs(inputs: Any) -> Any:
    """For an experiment with two passes."""
    return list(inputs) if isinstance(inputs, Iterator) else inputs


def require_first_visit(call: AttentionCall, was_seen: bool) -> None:
    if call.tokens.past or was_seen:
        raise UnsupportedModelError(
            "An experiment needs forward= to call the model once, with no filled cache."
        )


def require_ran(layers: Iterable[int], ran: Container[int]) -> None:
    if idle := [layer for layer in layers if layer not in ran]:
        raise InputError(f"Layers {idle} did not run. Choose others with layers=; a decoder needs labels.")


class Relay(Observer):
    """Hands each layer's record to a function, and enters the call's inputs on a sheet."""

    def __init__(self, sublayers: list[Sublayer], listen: Listen, sheet: Sheet | None) -> None:
        super().__init__(sublayers)
        self._listen = listen
        self._sheet = sheet

    def observe(
        self, forward: Forward, sublayer: Sublayer, call: AttentionCall, edits: tuple[str, ...]
    ) -> None:
        if self._sheet is not None and not self._sheet.lengths:
            self._sheet.count_inputs(call.tokens, facts_of(call, edits))
        self._listen(forward, sublayer, call)

    def complete(self, forward: Forward) -> None:
        pass


class Experiment(Loop):
    """`arguments` are the study's own, by name. A checkpoint or another process that differs in one is refused.

    `also` is a second model that runs the same batches.
    """

    def __init__(
        self,
        name: str,
        host: Host,
        inputs: Any,
        options: RunOptions,
        arguments: Mapping[str, Any],
        also: Host | None = None,
    ) -> None:
        super().__init__(name, host, batcher_for(host, inputs, options, also), options)
        self.own_identity: dict[str, Any] = {
            "settings": described_arguments(arguments) if self.is_compared else {}
        }

    def identity(self) -> dict[str, Any]:
        return self.own_identity

    def call(
        self,
        batch: Batch,
        edits: Iterable[Edit] | Applier = (),
        observer: Observer | None = None,
        host: Host | None = None,
    ) -> Any:
        """The model's output under these edits. None if the observer stopped the call early."""
        host = host or self.host
        applier = edits if isinstance(edits, Applier) else Applier(host, edits)
        editing = Attachment(host, applier) if applier.plans else nullcontext()
        watching = nullcontext() if observer is None else Attachment(host, observer)
        with editing, watching, suppress(ForwardStopped):
            return run_batch(host, batch, self.forward)
        return None

    def read(
        self,
        batch: Batch,
        reading: Reading,
        edits: Iterable[Edit] | Applier = (),
        observer: Observer | None = None,
    ) -> Any:
        """What a metric reads of the output under these edits, for `reading.score`."""
        run = partial(self.call, batch, edits, observer)
        return read_output(self.host, reading, run) if self.forward is None else reading.picked(run())

    def listen(
        self,
        batch: Batch,
        sublayers: list[Sublayer],
        listen: Listen,
        sheet: Sheet | None = None,
        *,
        edits: Iterable[Edit] = (),
        to_the_end: bool = False,
        needs_weights: bool = False,
        host: Host | None = None,
    ) -> Any:
        """Show `listen` these layers' records. With a `sheet` this is the clean run, whose inputs are counted.

        Without forward=, the model stops after the last of the layers, unless it is to run `to_the_end`.
        """
        observer = Relay(sublayers, listen, sheet)
        observer.needs_weights = needs_weights
        if not to_the_end:
            self.stop_early(observer, host)
        return self.call(batch, edits, observer, host)

    def stop_early(self, observer: Observer, host: Host | None = None) -> None:
        """Without forward=, a call with this observer will stop after the last of its layers."""
        if self.forward is None and not (host or self.host).is_under_fsdp:
            observer.stops_after = next(reversed(observer.sublayers.values())).stack

    def require_every_run(self) -> None:
        """After a call, for an experiment that was asked for all layers and listed them beforehand."""
        known = self.host.sublayers
        if not any(s.run for s in known) and any(s.module in SEEN_TO_REPEAT for s in known):
            raise InputError(
                "This model runs some attention layers several times, which only a call shows. Pass layers=, with "
                "the numbers that a report of it has."
            )

    def with_protocol(self, data: xr.Dataset, totals: Totals) -> xr.Dataset:
        """Add what every result says of its run. Any `notes` among the attributes are warned of."""
        notes = [
            *self.batcher.notes(),
            *omission_notes(totals.unmeasured).values(),
            *data.attrs.get("notes", []),
        ]
        for note in notes:
            warn(note)
        protocol = run_protocol(self.host, totals.lengths, totals.facts)
        protocol["unmeasured"] |= totals.unmeasured
        return data.assign_attrs(
            protocol,
            **self.batcher.protocol(),
            skipped=data.attrs.get("skipped", {}),
            notes=notes,
            interrupted=self.interrupted,
        )

    def table_with_protocol(self, table: pd.DataFrame, totals: Totals) -> pd.DataFrame:
        """For an experiment that gives a table in place of a `Result`."""
        for note in self.batcher.notes():
            warn(note)
        table.attrs = {
            **self.batcher.protocol(),
            "inputs": totals.lengths.total(),
            "interrupted": self.interrupted,
        }
        return table
