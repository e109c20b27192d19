"""`profile`: a data set in one call."""

from collections.abc import Callable
from functools import partial
from typing import Any, SupportsIndex

from headwalk._typing import Indices, checked
from headwalk.api.watch import Probe, Stats
from headwalk.data.batches import Batcher
from headwalk.data.running import open_host, with_progress
from headwalk.files import PathLike
from headwalk.results import Report
from headwalk.run.checkpoints import Checkpoint
from headwalk.run.loop import over_batches
from headwalk.run.processes import Group
from headwalk.run.share import Shard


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
    max_rows: SupportsIndex | None = None,
    examples: SupportsIndex | None = None,
    distributed: bool = False,
    checkpoint: PathLike | None = None,
    checkpoint_seconds: float = 60.0,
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
    batcher = Batcher(
        host, inputs, tokenizer, batch_size, max_length, bos, opaque_allowed=forward is not None
    )
    group = Group.launched() if distributed else Group()
    saving = None if checkpoint is None else Checkpoint(checkpoint, group, checkpoint_seconds)
    shard, batches = (
        Shard(probe, forward, group, saving),
        with_progress(batcher, progress and group.rank == 0),
    )

    def report(interrupted: bool) -> Report | None:
        if interrupted and not shard.progress.totals.tallies:
            return None
        return shard.report({**batcher.protocol(), "interrupted": interrupted}, batcher.notes())

    return over_batches(host, batches, shard.add, report, partial(shard.run, batches, batcher))
