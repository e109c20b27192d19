"""The commands. Each checks its paths first, then loads the model, then calls the public API."""

import sys
import warnings
from functools import partial
from typing import Annotated, Any

import typer

import headwalk as hw
from headwalk._version import __version__
from headwalk.cli import options as opt
from headwalk.cli.job import Job, check_outputs, with_job
from headwalk.errors import HeadwalkError, HeadwalkWarning, InputError
from headwalk.hosts.loading import silence_transformers
from headwalk.runs.checkpoints import checkpoint_file
from headwalk.runs.distributed import Group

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
@with_job
def profile(
    model: opt.Model,
    job: Job,
    stats: opt.Stats = None,
    per_input: opt.PerInput = False,
    backend: opt.BackendOption = opt.Backend.auto,
    checkpoint_seconds: opt.CheckpointSeconds = 60,
) -> None:
    """Print sink, transport and energy statistics for each layer.

    Ctrl-C keeps what has finished. With --out, repeating a stopped command resumes it.
    Under torchrun, the processes share the inputs.
    """
    checkpoint = None if job.out is None else job.out.parent / f"{job.out.name}.checkpoint"
    check_outputs(job.file, job.out, checkpoint)
    options: dict[str, Any] = {
        "stats": opt.parse_stats(stats),
        "per_input": per_input,
        "backend": backend.value,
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
@with_job
def compare(model: opt.Model, other: opt.Other, job: Job) -> None:
    """Print how far two models' walks and transports are apart in each layer, the largest first."""
    job.run(model, lambda first, inputs, **options: hw.compare(first, job.load(other), inputs, **options))


@app.command()
@with_job
def sweep(
    model: opt.Model,
    job: Job,
    lengths: opt.Lengths = "16,32",
    stats: opt.Stats = None,
    per_input: opt.PerInput = False,
) -> None:
    """Profile the same inputs at several context lengths. Use --window to cut a corpus into long enough ones."""
    if job.max_length is not None:
        raise InputError("sweep cuts the inputs to --lengths, so it takes no --max-length.")
    measure = partial(
        hw.length_sweep, lengths=opt.parse_lengths(lengths), stats=opt.parse_stats(stats), per_input=per_input
    )
    job.run(model, lambda loaded, inputs, max_length, **options: measure(loaded, inputs, **options))


def _show_warning(message: Warning | str, category: type[Warning], *where: Any, **more: Any) -> None:
    if issubclass(category, HeadwalkWarning) and not Group.launched().rank:
        typer.echo(f"warning: {message}", err=True)


def main() -> None:
    silence_transformers()
    with warnings.catch_warnings():
        warnings.showwarning = _show_warning
        try:
            app(prog_name="headwalk")
        except HeadwalkError as error:
            typer.echo(f"error: {error}", err=True)
            sys.exit(1)
