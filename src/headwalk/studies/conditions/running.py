"""`Conditions`: one batch's runs under each of several sets of edits."""

from collections.abc import Callable, Iterable
from contextlib import suppress

from torch import Tensor

from headwalk.data.batches import Batch
from headwalk.data.running import run_batch
from headwalk.edits import Edit
from headwalk.edits.applier import Applier
from headwalk.hosts.attachment import Attachment
from headwalk.record.facts import Fact
from headwalk.run.sheet import Sheet
from headwalk.studies.experiment import Experiment
from headwalk.studies.metrics.reading import Reading, Scores
from headwalk.tap import ForwardStopped


class Conditions:
    """A step makes one for its batch, and adds all of its conditions. They run once the step has returned."""

    def __init__(self, experiment: Experiment, batch: Batch, sheet: Sheet, reading: Reading) -> None:
        self._experiment = experiment
        self._batch = batch
        self._sheet = sheet
        self._reading = reading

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
        edits = list(edits)
        host = self._experiment.host

        def measure() -> Tensor:
            applier = Applier(host, edits)
            with Attachment(host, applier), suppress(ForwardStopped):
                output = run_batch(host, self._batch, self._experiment.forward)
            if keep_facts is not None:
                keep_facts(applier.facts())
            return finish(self._reading.score(self._reading.picked(output)))

        self._sheet.add_condition(table, index, measure)
