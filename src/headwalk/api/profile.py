"""`profile`: a data set in one call.

It is a `Loop` whose step measures one batch with an open `Probe`. The run does the batching, the checkpoints and the
processes, as it does for every experiment.
"""

from typing import Any, SupportsIndex, Unpack

from headwalk._typing import Indices, checked
from headwalk.api.watch import Probe, Stats
from headwalk.data.batches import Batch
from headwalk.data.running import open_host
from headwalk.results import Report
from headwalk.run.accumulator import Totals
from headwalk.run.loop import Loop, RunOptions, batcher_for
from headwalk.run.sheet import Sheet


class _Profile(Loop):
    def __init__(self, probe: Probe, inputs: Any, options: RunOptions) -> None:
        super().__init__("profile", probe._host, batcher_for(probe._host, inputs, options), options)
        self._probe = probe

    def identity(self) -> dict[str, Any]:
        return self._probe._identity()

    def resume(self, totals: Totals) -> None:
        self._probe._follow(totals)

    def step(self, batch: Batch, sheet: Sheet) -> None:
        self._probe._options.backend.inputs_ahead = self.inputs_ahead
        sheet.statistics = self._probe._measure(batch, self.forward)

    def report(self, totals: Totals) -> Report:
        protocol = {**self.batcher.protocol(), "interrupted": self.interrupted}
        return self._probe._report_of(totals, protocol, self.batcher.notes())


@checked
def profile(
    model: Any,
    inputs: Any,
    *,
    stats: Stats = None,
    layers: Indices | None = None,
    per_input: bool = False,
    backend: str = "auto",
    max_rows: SupportsIndex | None = None,
    examples: SupportsIndex | None = None,
    **options: Unpack[RunOptions],
) -> Report:
    """Run the model over `inputs`, in eval mode and no further than the last chosen layer.

    An error, Ctrl-C's `KeyboardInterrupt` or SIGTERM's `SystemExit` carries the finished batches' report as
    `partial_report`.

    Args:
        model: A loaded model, a pipeline, a `SentenceTransformer`, a Hugging Face name or a folder.
        inputs: Strings, conversations, token ids, images, sound, ready batches (padded or packed), or a `datasets`
            split.
        stats: As for `watch`.
        layers: The model's own layer numbers. `None` is all.
        tokenizer: Needed for strings, unless the model has or names one. For images or sound, it is a processor.
        batch_size: Inputs per forward call. `None` fills a budget of tokens.
        max_length: Cut each input to this many tokens.
        bos: Whether each input starts with the BOS token. `None` follows the host for strings, and leaves token ids
            as they are.
        per_input: Keep each input's values as well as their means.
        forward: `forward(model, batch)` runs a model with an unusual signature. It runs to its end.
        progress: Show a progress bar.
        backend: As for `watch`.
        max_rows, examples: As for `watch`.
        distributed: Split the inputs among the processes of torchrun or accelerate launch. Each must make
            the same call with the same inputs, and each gets the whole report.
        checkpoint: A file in which to keep the run's progress, every `checkpoint_seconds` and at the end.
            If it exists, the run resumes from it. A second run that names it meanwhile is refused.
    """
    host = open_host(model, every_tower=True)
    probe = Probe(host, stats, layers, per_input, backend, max_rows, examples)
    run = _Profile(probe, inputs, options)
    with probe:
        return run.result(run.step, run.report)
