"""`Conditions`: one batch's runs under each of several sets of edits.

Each gives what a whole run of the model under those edits would give, to rounding. Where it pays, and nobody else's
code is on the model, they take the shortcuts of `shortcuts.py`. Whatever goes wrong in a shortcut is run again whole,
so an error always comes from a plain run.
"""

import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from typing import Any
from weakref import WeakKeyDictionary

from torch import Tensor

from headwalk.data.batches import Batch
from headwalk.edits import Edit
from headwalk.edits.applier import Applier
from headwalk.errors import HeadwalkError
from headwalk.record.facts import Fact
from headwalk.run.sheet import Sheet
from headwalk.studies.conditions.checking import Checks
from headwalk.studies.conditions.shortcuts import Shortcut, Shortcuts, handover_layer
from headwalk.studies.experiment import Experiment
from headwalk.studies.metrics.reading import Reading, Scores
from headwalk.tap import Sublayer

_LOG = logging.getLogger("headwalk")
# The shortcuts need an unedited run and a check, so they must spare at least so many whole runs.
_LEAST_GAIN = 2.0
# A guess at the share of the work that stacking spares, in the layers after the last edited one.
_GAIN_FROM_STACKING = 0.3

# For conditions that only listen, whose shortcuts are checked on the whole output.
_ANY_OUTPUT = Reading(lambda output: output)


# They only spare repeats of a check, so a resumed run may start without them.
_CHECKS: WeakKeyDictionary[Experiment, Checks] = WeakKeyDictionary()


@dataclass(eq=False)
class _Condition:
    edits: list[Edit]
    applier: Applier


@contextmanager
def naming(name: str | None) -> Iterator[None]:
    try:
        yield
    except HeadwalkError as error:
        if name is not None:
            error.args = (f"In condition {name}: {error}",)
        raise
    except Exception as error:
        if name is not None:
            error.add_note(f"This happened in condition {name}.")
        raise


class Conditions:
    """A step makes one for its batch, and adds all of its conditions. They run once the step has returned.

    Neighbours whose last edited layer is the same run together, so add them layer by layer.
    """

    def __init__(
        self, experiment: Experiment, batch: Batch, sheet: Sheet, reading: Reading = _ANY_OUTPUT
    ) -> None:
        self._experiment = experiment
        self._host = experiment.host
        self._batch = batch
        self._sheet = sheet
        self._reading = reading
        self._all: list[_Condition] = []
        # What the metric reads, for the conditions that ran with an earlier one.
        self._waiting: dict[_Condition, Callable[[], Any]] = {}

    def add(
        self,
        table: str,
        index: tuple[int, ...],
        edits: Iterable[Edit],
        finish: Callable[[Scores], Tensor],
        *,
        name: str | None = None,
        keep_facts: Callable[[set[Fact]], None] | None = None,
    ) -> None:
        """`sheet[table][:, *index]` will be `finish` of the metric under these edits.

        An error in the run is told with the condition's `name`. `keep_facts` gets what the edits met, as
        `Applier.facts` gives it.
        """
        condition = self._new(edits, name)

        def measure() -> Tensor:
            with naming(name):
                picked = self._picked(condition)
                if keep_facts is not None:
                    keep_facts(condition.applier.facts())
                return finish(self._reading.score(picked))

        self._sheet.add_condition(table, index, measure)

    def add_listening(
        self,
        table: str,
        index: tuple[int, ...],
        edits: Iterable[Edit],
        listen: Callable[[list[Edit], list[Sublayer]], Tensor],
    ) -> None:
        """For a condition that reads the layers in place of the output.

        `listen` calls the model under the edits, and is told which sublayers will run. The others are as in the
        unedited run.
        """
        condition = self._new(edits, None)

        def measure() -> Tensor:
            if condition.applier.sublayers and self._shortcuts is not None:
                skipping, running = self._shortcuts[0].skipping_to(list(condition.applier.sublayers.values()))
                with self._or_whole(), skipping:
                    return listen(condition.edits, running)
            return listen(condition.edits, self._host.sublayers)

        self._sheet.add_condition(table, index, measure)

    def _new(self, edits: Iterable[Edit], name: str | None) -> _Condition:
        edits = list(edits)
        with naming(name):
            self._all.append(_Condition(edits, Applier(self._host, edits)))
        return self._all[-1]

    @contextmanager
    def _or_whole(self) -> Iterator[None]:
        """After an error, the batch's other conditions run whole. That also frees what the shortcuts kept."""
        try:
            yield
        except Exception as error:
            _LOG.info("A shortcut raised %r, so whole runs take its place.", error)
            self._shortcuts = None

    def _picked(self, condition: _Condition) -> Any:
        if condition not in self._waiting and condition in self._groups:
            self._run_together(self._groups[condition])
        if condition in self._waiting:
            return self._waiting.pop(condition)()
        return self._experiment.read(self._batch, self._reading, condition.applier)

    def _run_together(self, group: list[_Condition]) -> None:
        if self._shortcuts is not None:
            shortcuts, shortcut = self._shortcuts
            with self._or_whole():
                found = shortcuts.run([member.applier for member in group], shortcut)
                self._waiting = dict(zip(group, found, strict=True))

    @cached_property
    def _groups(self) -> dict[_Condition, list[_Condition]]:
        """The conditions that take a shortcut, each with all that run with it. A resumed run has the same."""
        if self._shortcuts is None:
            return {}
        shortcuts, shortcut = self._shortcuts
        most = shortcuts.conditions_at_once if shortcut >= Shortcut.STACKING else 1
        groups: dict[_Condition, list[_Condition]] = {}
        for _, alike in groupby(self._edited, lambda own: handover_layer(self._host, own.applier)):
            members = list(alike)
            for start in range(0, len(members), most):
                groups |= dict.fromkeys(members[start : start + most], members[start : start + most])
        return groups

    @cached_property
    def _edited(self) -> list[_Condition]:
        return [condition for condition in self._all if condition.applier.sublayers]

    def _spans(self) -> Iterator[Sequence[int]]:
        """For each condition, where its edited sublayers come among the model's."""
        order = {sublayer.key: index for index, sublayer in enumerate(self._host.sublayers)}
        for condition in self._edited:
            yield [order.get(key, 0) for key in condition.applier.sublayers]

    def _why_whole(self) -> str | None:
        layers = len(self._host.sublayers)
        spared = sum(min(span) + _GAIN_FROM_STACKING * (layers - 1 - max(span)) for span in self._spans())
        if spared / layers < _LEAST_GAIN:
            return "shortcuts would spare too little"
        if self._experiment.forward is not None:
            return "forward= calls the model"
        return self._host.why_calls_are_whole()

    @cached_property
    def _shortcuts(self) -> tuple[Shortcuts, Shortcut] | None:
        if (reason := self._why_whole()) is not None:
            _LOG.info("Each condition runs whole, since %s.", reason)
            return None
        first_edited = min(map(min, self._spans()))
        with self._or_whole():
            shortcuts = Shortcuts(self._host, self._batch, self._reading)
            shortcut = _CHECKS.setdefault(self._experiment, Checks()).allowed(shortcuts, first_edited)
            _LOG.info("The furthest shortcut that agrees with a whole run is %s.", shortcut.name)
            if shortcut:
                return shortcuts, shortcut
        return None
