"""Runs the layers after a handover, for several conditions in one batch.

A **row** is one input under one condition. A row that its edits did not change is not run at all. In a causal model
a row begins at its first changed token, and ends at the last one that the metric reads. Rows that begin and end near
each other share a call.

The blocks before the handover give NaN here. So a model that reads them in any other way than through the stream shows
that in its output, and never gives a plausible wrong number.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from jaxtyping import Bool, Int
from torch import Tensor

from headwalk.data.batches import Batch
from headwalk.data.running import run_batch
from headwalk.hosts import Host
from headwalk.hosts.arguments import with_hidden_state
from headwalk.hosts.past import Past
from headwalk.record import upload
from headwalk.studies.conditions.comparing import agree
from headwalk.studies.conditions.handover import Handover, with_only
from headwalk.studies.conditions.replay import Replay, constant
from headwalk.studies.metrics.reading import Reading
from headwalk.studies.metrics.unembedding import Columns, read_output
from headwalk.tap.stand_ins import standing_in

# What a call costs before it has computed anything, in tokens: mostly reading the weights.
_CALL_COST = 32
# The most tokens in one call. A CPU gains nothing from more.
_CPU_TOKENS = 768
_ACCELERATOR_TOKENS = 16384
# So many cached tokens take as much memory as one that runs.
_CACHED_PER_TOKEN = 8


class SkippedWhatIsNeeded(Exception):
    """The output has a NaN, or an unedited row has changed."""


class Change(NamedTuple):
    places: Int[Tensor, "read"]
    values: Tensor


class Row(NamedTuple):
    start: int
    stop: int
    condition: int
    input: int


class Call(NamedTuple):
    start: int
    stop: int
    rows: list[Row]

    @property
    def cost(self) -> int:
        return _CALL_COST + len(self.rows) * (self.stop - self.start)

    def joined(self, later: "Call") -> "Call":
        return Call(self.start, max(self.stop, later.stop), self.rows + later.rows)


def calls_for(rows: list[Row], most_tokens: int) -> Iterator[Call]:
    """Rows share a call where that costs less than two would, and fits."""
    alike: dict[tuple[int, int], list[Row]] = {}
    for row in sorted(rows):
        alike.setdefault((row.start, row.stop), []).append(row)
    calls: list[Call] = []
    for (start, stop), own in alike.items():
        call = Call(start, stop, own)
        if calls and calls[-1].joined(call).cost <= calls[-1].cost + call.cost:
            call = calls.pop().joined(call)
        calls.append(call)
    for call in calls:
        fitting = max(1, most_tokens // (call.stop - call.start + call.start // _CACHED_PER_TOKEN))
        for part in torch.arange(len(call.rows), device="cpu").chunk(-(-len(call.rows) // fitting)):
            yield call._replace(rows=call.rows[int(part[0]) : int(part[-1]) + 1])


def has_a_row_for_each_input(batch: Batch) -> bool:
    """Whether any of the batch's rows, in any order, make a batch too. A text's images have no such rows."""
    payload = batch.payload
    if not isinstance(payload, Mapping) or not all(isinstance(value, Tensor) for value in payload.values()):
        return False
    if "input_ids" in payload and any(own.shape != payload["input_ids"].shape for own in payload.values()):
        return False
    return all(value.shape[:1] == (batch.size,) for value in payload.values())


@dataclass(frozen=True, eq=False)
class Stacker:
    """Finishes one batch's handovers.

    Attributes:
        clean: What `reading` picks from the unedited run: a row for each slot that it reads, or else for each input.
        past: None where every row must run all of its tokens.
    """

    host: Host
    batch: Batch
    reading: Reading
    replay: Replay
    clean: Tensor
    past: Past | None = None
    columns: Columns | None = None

    def finish(
        self, handovers: list[Handover], unedited: Handover, checks: bool
    ) -> list[Callable[[], Tensor]]:
        """For each, a function that gives what `reading` would pick from its whole run.

        Until then only the changed part of that is kept. If it `checks`, one unedited row runs too, and must come out
        as it did in the unedited run.
        """
        changed = torch.stack([handover.changed_from(unedited) for handover in handovers]).cpu()
        most_tokens = _CPU_TOKENS if self.clean.is_cpu else _ACCELERATOR_TOKENS
        rows = self._rows(changed)
        if checks and rows:
            start = 0 if self.past is None else rows[0].stop - 1
            rows.append(rows[0]._replace(start=start, condition=len(handovers)))
        handovers = [*handovers, unedited]
        changes: list[list[Change]] = [[] for _ in handovers]
        for call in calls_for(rows, most_tokens):
            # Each condition's reads then lie together.
            call.rows.sort(key=attrgetter("condition"))
            inputs = torch.tensor([row.input for row in call.rows], device="cpu")
            found = self._run(call, inputs, handovers)
            if found.sum().isnan():
                raise SkippedWhatIsNeeded
            for condition, own in groupby(call.rows, attrgetter("condition")):
                places = self._places(call, [row.input for row in own])
                changes[condition].append(Change(places, found[: len(places)]))
                found = found[len(places) :]
        for places, values in changes.pop():
            if not agree(values, self.clean[upload(places, self.clean.device)]):
                raise SkippedWhatIsNeeded
        return [partial(self._with, own) for own in changes]

    def _with(self, changes: list[Change]) -> Tensor:
        picked = self.clean.clone()
        for places, values in changes:
            picked[upload(places, picked.device)] = values.to(picked)
        return picked

    def _rows(self, changed: Bool[Tensor, "condition batch slot"]) -> list[Row]:
        width = changed.shape[2]
        starts = torch.where(changed.any(-1), 0, width)
        stops = torch.full_like(starts, width)
        if self.past is not None:
            assert self.reading.slots is not None
            starts += changed.byte().argmax(-1)
            stops[:] = (self.reading.slots * torch.arange(1, width + 1, device="cpu")).amax(-1)
        runs = starts < stops
        table = torch.cat([starts[runs][:, None], stops[runs][:, None], runs.nonzero()], 1)
        return [Row(*row) for row in table.tolist()]

    def _slots(self, call: Call) -> slice:
        return slice(None) if self.past is None else slice(call.start, call.stop)

    def _places(self, call: Call, inputs: list[int]) -> Int[Tensor, "read"]:
        """Which rows of `clean` the call reads for these inputs."""
        slots = self.reading.slots
        if slots is None:
            return torch.tensor(inputs, device="cpu")
        places = slots.flatten().cumsum(0).view_as(slots) - 1
        own = inputs, self._slots(call)
        return places[own][slots[own]]

    def _fields(self, call: Call, inputs: Int[Tensor, "row"]) -> dict[str, Any]:
        fields = {name: table[upload(inputs, table.device)] for name, table in self.batch.payload.items()}
        if self.past is None:
            return fields
        fields = {name: table[:, : call.stop] for name, table in fields.items()}
        if not call.start:
            return fields
        return self.host.going_on_from(replace(self.past, rows=inputs, length=call.start), fields)

    def _run(self, call: Call, inputs: Int[Tensor, "row"], handovers: list[Handover]) -> Tensor:
        slots = self._slots(call)
        own = [(handovers[row.condition], row.input) for row in call.rows]
        stream = torch.stack([handover.stream[number, slots] for handover, number in own])
        attended = torch.stack([handover.attended[number, slots] for handover, number in own])

        def enter(block: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            args, kwargs = with_hidden_state(args, kwargs, stream)
            return block(*args, **kwargs)

        sublayer = handovers[0].sublayer
        unknown = torch.full_like(stream, torch.nan)
        stand_ins = {
            block: constant(with_only(self.replay.outputs[block], unknown))
            for block in self.replay.finished_before([sublayer.block])
        }
        stand_ins[sublayer.block] = enter
        stand_ins[sublayer.module] = constant(with_only(handovers[0].returned, attended))

        reading = self.reading
        if reading.slots is not None:
            reading = replace(reading, slots=reading.slots[inputs, slots])
        run = partial(run_batch, self.host, Batch(self._fields(call, inputs), None), None)
        with standing_in(stand_ins):
            return read_output(self.host, reading, run, self.columns)
