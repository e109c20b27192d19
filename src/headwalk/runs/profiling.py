"""`profile`: a data set in one call."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

from headwalk._typing import Indices, checked
from headwalk.errors import HeadwalkError, warn
from headwalk.inputs.batches import Batcher
from headwalk.inputs.running import inference, open_host, with_progress
from headwalk.report import Report
from headwalk.report.storage import PathLike
from headwalk.runs.checkpoints import Checkpoint
from headwalk.runs.distributed import Group
from headwalk.runs.passes import Pass
from headwalk.runs.watching import Probe, Stats


@checked
def profile(
    model: Any,
    inputs: Any,
    *,
    stats: Stats = None,
    layers: Indices | None = None,
    tokenizer: Any = None,
    batch_size: int | None = None,
    max_length: int | None = None,
    bos: bool | None = None,
    per_input: bool = False,
    forward: Callable[[Any, Any], Any] | None = None,
    progress: bool = True,
    backend: str = "auto",
    distributed: bool = False,
    checkpoint: PathLike | None = None,
    checkpoint_seconds: float = 60.0,
) -> Report:
    """Run the model over `inputs`, in eval mode and no further than the last chosen layer.

    Ctrl-C returns the finished batches' report, with a warning and `protocol["interrupted"]` set.

    Args:
        model: A loaded model, a Hugging Face name or a folder.
        inputs: Strings, lists or tensors of token ids, ready batches, or a `datasets` split.
        stats: As for `watch`.
        layers: The model's own layer numbers. `None` is all.
        tokenizer: Needed for strings, unless the model has or names one.
        batch_size: Inputs per forward call. `None` fills a budget of tokens.
        max_length: Cut each input to this many tokens.
        bos: Whether strings start with the BOS token. `None` follows the host. Token ids are used as given.
        per_input: Keep each input's values as well as their means.
        forward: `forward(model, batch)` runs a model with an unusual signature. It runs to its end.
        progress: Show a progress bar.
        backend: As for `watch`.
        distributed: Split the inputs among the processes of torchrun or accelerate launch. Each must make
            the same call with the same inputs, and each gets the whole report.
        checkpoint: A file in which to keep the run's progress, every `checkpoint_seconds` and at the end.
            If it exists, the run resumes from it.
    """
    host = open_host(model)
    probe = Probe(host, stats, layers, per_input, backend)
    batcher = Batcher(
        host, inputs, tokenizer, batch_size, max_length, bos, opaque_allowed=forward is not None
    )
    meter = probe._meter
    if forward is None:
        meter.stops_after = list(meter.sites.values())[-1].stack

    group = Group.launched() if distributed else Group()
    work = Pass(
        host, meter, group, None if checkpoint is None else Checkpoint(checkpoint, group, checkpoint_seconds)
    )
    stop: BaseException | None = None
    with group.connected() as exchange:
        try:
            with inference(host), probe:
                work.run(with_progress(batcher, progress and group.rank == 0), forward)
        except (Exception, KeyboardInterrupt) as error:
            # The other processes are waiting to hear from this one.
            stop = error
        stop = work.merge(exchange, stop)

    def report() -> Report:
        for note in batcher.notes():
            meter.note(note)
        return probe._report(
            {"bos": batcher.bos_rule, "max_length": max_length, "interrupted": stop is not None}
        )

    if stop is None:
        return report()
    if meter.totals.tallies and isinstance(stop, KeyboardInterrupt):
        warn(f"Interrupted: the report covers the {meter.totals.lengths.total()} inputs that had finished.")
        return report()
    if meter.totals.tallies and isinstance(stop, HeadwalkError):
        with suppress(HeadwalkError):
            stop.partial_report = report()
    raise stop
