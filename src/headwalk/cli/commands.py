"""The commands. Each checks its paths first, then loads the model, then calls the public API."""

import sys
import warnings
from typing import Annotated, Any

import typer

from headwalk._version import __version__
from headwalk.cli import options as opt
from headwalk.errors import HeadwalkError, HeadwalkWarning
from headwalk.hosts.loading import load_model, silence_transformers
from headwalk.runs.checkpoints import checkpoint_file
from headwalk.runs.distributed import Group
from headwalk.runs.profiling import profile as run_profile

INTERRUPTED = 130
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
def profile(
    model: opt.Model,
    file: opt.File = None,
    out: opt.Out = None,
    layers: opt.Layers = None,
    stats: opt.Stats = None,
    per_input: opt.PerInput = False,
    quiet: opt.Quiet = False,
    format: opt.FileFormat = None,
    column: opt.Column = None,
    encoding: opt.Encoding = None,
    max_length: opt.MaxLength = None,
    window: opt.Window = None,
    limit: opt.Limit = None,
    bos: opt.Bos = None,
    batch_size: opt.BatchSize = None,
    device: opt.Device = None,
    dtype: opt.DtypeOption = None,
    backend: opt.BackendOption = opt.Backend.auto,
    checkpoint_seconds: opt.CheckpointSeconds = 60,
) -> None:
    """Print sink, transport and energy statistics for each layer. Ctrl-C keeps what has finished.

    With --out, a run that was stopped resumes when you repeat the command. Under torchrun, processes share the inputs.
    """
    group, checkpoint = Group.launched(), None if out is None else out.with_name(f"{out.name}.checkpoint")
    opt.check_outputs(file, out, checkpoint)
    chosen_layers, chosen_stats = opt.parse_layers(layers), opt.parse_stats(stats)
    texts = opt.load_texts(file, format, column, encoding)
    loaded = load_model(model, device, dtype)
    inputs, cutting = opt.cut_inputs(loaded, texts, window, limit, bos)
    try:
        report = run_profile(
            loaded,
            inputs,
            stats=chosen_stats,
            layers=chosen_layers,
            batch_size=batch_size,
            max_length=max_length,
            bos=None if cutting else bos,
            per_input=per_input,
            progress=not quiet,
            backend=backend.value,
            distributed=True,
            checkpoint=checkpoint,
            checkpoint_seconds=checkpoint_seconds,
        )
    except HeadwalkError as error:
        if error.partial_report is not None:
            _show(error.partial_report, cutting, out)
        raise
    _show(report, cutting, out)
    if report.protocol["interrupted"]:
        raise typer.Exit(INTERRUPTED)
    if checkpoint is not None:
        checkpoint_file(checkpoint, group).unlink(missing_ok=True)


def _show(result: Any, cutting: dict[str, Any], out: opt.Out) -> None:
    if Group.launched().rank:
        return
    result.data.attrs.update(cutting)
    try:
        if out is not None:
            result.save(out)
    finally:
        typer.echo(result)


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
