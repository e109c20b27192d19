"""The commands. Each checks its paths first, then loads the model, then calls the public API."""

import sys
import warnings
from collections import deque
from contextlib import suppress
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Annotated, Any

import typer

import headwalk as hw
from headwalk._version import __version__
from headwalk.cli import options as opt
from headwalk.cli.job import Job, check_outputs, with_job
from headwalk.engine.backends import is_out_of_memory
from headwalk.errors import HeadwalkError, HeadwalkWarning, InputError
from headwalk.experiments.controls import parse_controls, parse_target
from headwalk.experiments.patching import patched_sites
from headwalk.hosts import find_host
from headwalk.hosts.huggingface.loading import silence_transformers
from headwalk.inputs.batches import Batcher
from headwalk.inputs.files.pairs import read_pairs
from headwalk.inputs.running import inference, run_batch
from headwalk.runs.checkpoints import checkpoint_file
from headwalk.runs.distributed import Group
from headwalk.signals import Guarded, stopping_like_ctrl_c
from headwalk.views.explorer import require_short

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)


def _print_version(asked: bool) -> bool:
    if asked:
        typer.echo(f"headwalk {__version__}")
        raise typer.Exit
    return asked


@app.callback()
def headwalk(
    version: Annotated[
        bool, typer.Option("--version", help="Print the version.", callback=_print_version)
    ] = False,
) -> None:
    """Measure what attention layers read, and what they do to it on the way."""


@app.command()
@with_job()
def profile(
    model: opt.Model,
    job: Job,
    stats: opt.Stats = None,
    spans: opt.Spans = None,
    queries: opt.Queries = None,
    per_input: opt.PerInput = False,
    backend: opt.BackendOption = opt.Backend.auto,
    max_rows: opt.MaxRows = None,
    checkpoint_seconds: opt.CheckpointSeconds = 60,
) -> None:
    """Print sink, transport and energy statistics for each layer.

    Ctrl-C or SIGTERM keeps what has finished. With --out, repeating a stopped command resumes it.
    Under torchrun, the processes share the inputs.
    """
    checkpoint = None if job.out is None else job.out.parent / f"{job.out.name}.checkpoint"
    check_outputs(job.file, job.out, job.html, checkpoint)
    options: dict[str, Any] = {
        "stats": opt.parse_stats(stats, spans, queries),
        "per_input": per_input,
        "backend": backend.value,
        "max_rows": max_rows,
    }
    job.run(
        model,
        partial(
            hw.profile,
            distributed=True,
            checkpoint=checkpoint,
            checkpoint_seconds=checkpoint_seconds,
            **options,
        ),
    )
    if checkpoint is not None:
        checkpoint_file(checkpoint, Group.launched()).unlink(missing_ok=True)


@app.command()
@with_job()
def compare(model: opt.Model, other: opt.Other, job: Job) -> None:
    """Print how far two models' walks and transports are apart in each layer, the largest first."""
    job.run(model, lambda first, inputs, **options: hw.compare(first, job.load(other), inputs, **options))


@app.command()
@with_job("max_length")
def sweep(
    model: opt.Model,
    job: Job,
    lengths: opt.Lengths = "16,32",
    stats: opt.Stats = None,
    spans: opt.Spans = None,
    queries: opt.Queries = None,
    per_input: opt.PerInput = False,
) -> None:
    """Profile the same inputs at several context lengths. Use --window to cut a corpus into long enough ones."""
    measure = partial(
        hw.length_sweep,
        lengths=opt.parse_lengths(lengths),
        stats=opt.parse_stats(stats, spans, queries),
        per_input=per_input,
    )
    job.run(model, lambda loaded, inputs, max_length, **options: measure(loaded, inputs, **options))


@app.command()
@with_job()
def ablate(
    model: opt.Model,
    job: Job,
    by: opt.ByOption = None,
    mode: opt.ModeOption = None,
    target: opt.Target = "sink",
    controls: opt.Controls = "random",
    only: opt.OnlyOption = None,
    seed: opt.Seed = 0,
) -> None:
    """Print how the loss changes when the sink is ablated, beside a random token."""
    modes = [chosen.value for chosen in opt.Mode if mode in (None, chosen)]
    aim = opt.position_or_text(target)
    parse_target(aim)
    others = parse_controls(name.strip().lower() for name in controls.split(","))
    if "degree" in others:
        raise InputError("The control 'degree' needs graphs, which only hw.sink_ablation takes.")
    options: dict[str, Any] = {"target": aim, "controls": others, "only": only and only.value, "seed": seed}
    job.run(model, partial(hw.sink_ablation, by=by and by.value, modes=modes, **options), needs_head=True)


@app.command()
@with_job("file", "column", "window", "max_length")
def patch(
    model: opt.Model,
    pairs: opt.Pairs,
    job: Job,
    sites: opt.Sites = "z",
    method: opt.MethodOption = opt.Method.exact,
    verify: opt.Verify = 0,
    rows: opt.PatchedRows = None,
    space: opt.Space = True,
) -> None:
    """Patch each head from a source prompt into its twin, and print how the right answer's lead changes."""
    check_outputs(pairs, job.out, job.html)
    if verify and method is opt.Method.exact:
        raise typer.BadParameter("--verify checks estimates, so it needs --method gradient.")
    chosen = patched_sites([site.strip().lower() for site in sites.split(",")], method.value, verify)
    records = read_pairs(pairs, space, format=job.format, encoding=job.encoding, quotes=job.quotes)
    sources, inputs, right, wrong = map(list, zip(*islice(records, job.limit), strict=True))
    measure = partial(
        hw.patch_heads,
        metric=hw.logit_diff(right, wrong),
        sites=chosen,
        method=method.value,
        verify=verify,
        queries=opt.parse_rows(rows),
    )
    job.run(model, lambda loaded, _, **options: measure(loaded, inputs, sources, **options), needs_head=True)


@app.command()
@with_job("out", "quiet", "batch_size", "limit")
def explore(
    model: opt.Model, job: Job, text: opt.Text = None, index: opt.Index = 0, writes: opt.Writes = None
) -> None:
    """Write an interactive page for one input of up to 2,048 tokens, to --html or explorer.html."""
    if text is not None and (job.file is not None or not text):
        raise InputError("Give either a file or some --text.")
    job.html = job.html or Path("explorer.html")
    loaded, inputs, cutting = job.prepare(model, None if text is None else [text])
    ((count, chosen),) = deque(enumerate(islice(inputs, index + 1), 1), maxlen=1)
    if count <= index:
        raise InputError(f"--index {index} is out of range: there are {count} inputs.")
    host = find_host(loaded)
    batch, *_ = Batcher(
        host, [chosen], batch_size=1, max_length=job.max_length, bos=None if cutting else job.bos
    ).batches()
    if "input_ids" in batch.payload:
        require_short(batch.payload["input_ids"].shape[1], "Cut it with --max-length.")
    layers = opt.parse_layers(job.layers) or host.text_layers
    with inference(host), hw.capture(loaded, layers=layers) as run:
        run_batch(host, batch, None)
    run.explore(writes=writes).save(job.html)
    typer.echo(f"Wrote {job.html}. Open it in a browser.")


@app.command()
def show(result: opt.Saved, html: opt.Html = None) -> None:
    """Print a saved report, or any other saved result."""
    check_outputs(result, html)
    loaded = hw.Result.load(result)
    typer.echo(loaded)
    if html is not None:
        loaded.to_html(html)


def _show_warning(message: Warning | str, category: type[Warning], *where: Any, **more: Any) -> None:
    if issubclass(category, HeadwalkWarning) and not Group.launched().rank:
        # The terminal may be gone, and the result has yet to be saved.
        with suppress(OSError):
            typer.echo(f"warning: {message}", err=True)


def _exit_status() -> int:
    try:
        return app(prog_name="headwalk", standalone_mode=False) or 0
    except typer.TyperException as error:
        # With no arguments, the "error" is the help page, which has already been shown.
        if message := error.format_message().strip():
            typer.echo(f"error: {message}", err=True)
        return 2
    except HeadwalkError as error:
        typer.echo(f"error: {error}", err=True)
    except (MemoryError, RuntimeError) as error:
        if not is_out_of_memory(error):
            raise
        typer.echo(
            "error: Out of memory. Lower --batch-size, or shorten the inputs with --max-length.", err=True
        )
    return 1


def main() -> None:
    silence_transformers()
    received: list[int] = []
    with warnings.catch_warnings(), Guarded(partial(stopping_like_ctrl_c, received.append)):
        warnings.showwarning = _show_warning
        status = _exit_status()
    sys.exit(128 + received[0] if received else status)
