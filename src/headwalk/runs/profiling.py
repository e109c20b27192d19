"""`profile`: a data set in one call."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

from headwalk._typing import Indices, checked
from headwalk.errors import HeadwalkError, InputError, warn
from headwalk.hosts.tap import ForwardStopped
from headwalk.inputs.batches import Batcher
from headwalk.inputs.running import inference, open_host, run_batch, with_progress
from headwalk.report import Report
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
    """
    host = open_host(model)
    probe = Probe(host, stats, layers, per_input, backend)
    batcher = Batcher(
        host, inputs, tokenizer, batch_size, max_length, bos, opaque_allowed=forward is not None
    )
    meter = probe._meter
    if forward is None:
        meter.stops_after = list(meter.sites.values())[-1].stack

    def report(interrupted: bool) -> Report:
        for note in batcher.notes():
            meter.note(note)
        return probe._report({"bos": batcher.bos_rule, "max_length": max_length, "interrupted": interrupted})

    try:
        with inference(host), probe:
            for batch in with_progress(batcher, progress):
                meter.next_numbers, unfinished = batch.numbers, meter.unfinished_calls
                with suppress(ForwardStopped):
                    run_batch(host, batch, forward)
                if meter.unfinished_calls > unfinished:
                    raise InputError(
                        f"forward= ended before layers {meter.unfinished_layers} ran. Pass layers=."
                    )
    except KeyboardInterrupt:
        if not meter.current_totals().tallies:
            raise
        partial = report(interrupted=True)
        warn(f"Interrupted: the report covers the {partial.protocol['inputs']} inputs that had finished.")
        return partial
    except HeadwalkError as error:
        if meter.current_totals().tallies:
            with suppress(HeadwalkError):
                error.partial_report = report(interrupted=True)
        raise
    return report(interrupted=False)
