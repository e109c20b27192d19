"""The commands. Each checks its paths first, then loads the model, then calls the public API.

Help pages and mistyped options should not wait for torch. So each command imports what it needs as it starts, and the
defaults are written out here. A test holds them to those of the Python API.
"""

import atexit
import gc
import inspect
import sys
import warnings
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial, wraps
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import headwalk as hw
from headwalk._version import __version__
from headwalk.cli import options as opt
from headwalk.errors import HeadwalkError, HeadwalkWarning, InputError
from headwalk.signals import signals_raise

if TYPE_CHECKING:
    from headwalk.cli.job import Job
else:
    Job = opt.JobOptions

Command = Callable[..., None]
app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)


@contextmanager
def _importing() -> Iterator[None]:
    """The libraries' objects all last, and searching them for garbage would add a fifth to a short command."""
    if "torch" in sys.modules:
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
        # Triton complains of any of its objects that outlive Python.
        atexit.register(gc.unfreeze)


def with_job(*left_out: str) -> Callable[[Command], Command]:
    """Give a command the `JobOptions`, less those that mean nothing to it, in place of its parameter `job`."""
    every = inspect.signature(opt.JobOptions).parameters
    shared = [option for name, option in every.items() if name not in left_out]

    def decorate(command: Command) -> Command:
        @wraps(command)
        def with_options(**values: Any) -> None:
            with _importing():
                from headwalk.cli.job import Job

            paths = [value for value in values.values() if isinstance(value, Path)]
            job = Job(**{option.name: values.pop(option.name) for option in shared})
            with job.started(paths):
                command(job=job, **values)

        own = inspect.signature(command)
        parameters = [
            new for old in own.parameters.values() for new in (shared if old.name == "job" else [old])
        ]
        vars(with_options)["__signature__"] = own.replace(parameters=parameters)
        with_options.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return with_options

    return decorate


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
    """Measure what attention layers read, and what they do to it on the way.

    Ctrl-C or SIGTERM keeps what has finished. With --out, repeating a stopped command resumes it.
    Under torchrun, the processes share the inputs.
    """


@app.command()
@with_job()
def profile(
    model: opt.Model,
    job: Job,
    stats: opt.Stats = None,
    basis: opt.BasisOption = None,
    threshold: opt.Threshold = None,
    budgets: opt.Budgets = None,
    spans: opt.Spans = None,
    queries: opt.Queries = None,
    per_input: opt.PerInput = False,
    backend: opt.BackendOption = opt.Backend.auto,
    max_rows: opt.MaxRows = None,
) -> None:
    """Print sink, transport and energy statistics for each layer."""
    from headwalk.cli.parsing import parse_stats

    chosen = parse_stats(stats, spans, queries, opt.given(basis=basis, threshold=threshold, budgets=budgets))
    job.run(
        model,
        partial(hw.profile, stats=chosen, per_input=per_input, backend=backend.value, max_rows=max_rows),
    )


@app.command()
@with_job()
def compare(model: opt.Model, other: opt.Other, job: Job, basis: opt.BasisOption = None) -> None:
    """Print how far two models' walks and transports are apart in each layer, the largest first."""
    chosen = opt.given(basis=basis)
    job.run(
        model,
        lambda first, inputs, **options: hw.compare(first, job.load(other), inputs, **chosen, **options),
    )


@app.command()
@with_job("max_length")
def sweep(
    model: opt.Model,
    job: Job,
    lengths: opt.Lengths = "16,32",
    stats: opt.Stats = None,
    basis: opt.BasisOption = None,
    threshold: opt.Threshold = None,
    budgets: opt.Budgets = None,
    spans: opt.Spans = None,
    queries: opt.Queries = None,
    per_input: opt.PerInput = False,
) -> None:
    """Profile the same inputs at several context lengths. Use --window to cut a corpus into long enough ones."""
    from headwalk.cli.parsing import parse_counts, parse_stats

    measure = partial(
        hw.length_sweep,
        lengths=parse_counts(lengths, "--lengths"),
        stats=parse_stats(
            stats, spans, queries, opt.given(basis=basis, threshold=threshold, budgets=budgets)
        ),
        per_input=per_input,
    )
    job.run(model, measure)


@app.command()
@with_job()
def ablate(
    model: opt.Model,
    job: Job,
    by: opt.ByOption = None,
    mode: opt.ModeOption = None,
    target: opt.Target = "mean_sink",
    controls: opt.Controls = "random",
    only: opt.OnlyOption = None,
    threshold: opt.Threshold = None,
    seed: opt.Seed = 0,
) -> None:
    """Print how the loss changes when the sink is ablated, beside a control token."""
    from headwalk.cli.parsing import position_or_text
    from headwalk.studies.sinks.controls import parse_controls, parse_target

    aim = position_or_text(target)
    parse_target(aim)
    others = parse_controls(name.strip().lower() for name in controls.split(","))
    if "degree" in others:
        raise InputError("The control 'degree' needs graphs, which only hw.sink_ablation takes.")
    options = opt.given(by=by, modes=mode, only=only, threshold=threshold)
    job.run(
        model, partial(hw.sink_ablation, target=aim, controls=others, seed=seed, **options), needs_head=True
    )


@app.command()
@with_job("file", "white_level", "window")
def patch(
    model: opt.Model,
    pairs: opt.Pairs,
    job: Job,
    ablate: opt.AblationOption = None,
    metric: opt.MetricOption = None,
    sites: opt.Sites = "z",
    method: opt.MethodOption = opt.Method.exact,
    verify: opt.Verify = None,
    rows: opt.PatchedRows = None,
    prune: opt.Prune = False,
    prune_at: opt.PrunedCounts = None,
    seed: opt.Seed = 0,
    space: opt.Space = True,
) -> None:
    """Patch each head from a source prompt into its twin, or ablate it, and print how the metric changes."""
    from headwalk.cli.parsing import parse_counts, parse_rows
    from headwalk.data.files.pairs import ANSWERS, read_pairs
    from headwalk.studies.circuits.patching import patched_sites

    if verify and method is opt.Method.exact:
        raise typer.BadParameter("--verify checks estimates, so it needs --method gradient.")
    for option, is_given in (
        ("--prune", prune or prune_at is not None),
        ("--column", job.column is not None),
    ):
        if is_given and ablate is None:
            raise typer.BadParameter(f"{option} needs --ablate, as in --ablate mean.")
    names = [site.strip().lower() for site in sites.split(",")]
    measure = partial(
        hw.patch_heads,
        sites=patched_sites(names, method.value, verify, is_ablation=ablate is not None),
        method=method.value,
        verify=verify,
        queries=parse_rows(rows),
        prune=prune if prune_at is None else parse_counts(prune_at, "--prune-at"),
        seed=seed,
    )
    name = (metric or opt.Metric.logit_diff).value
    options = {option: getattr(job, option) for option in ("column", "format", "encoding", "quotes")}
    records = read_pairs(pairs, space, name, has_sources=ablate is None, **options)
    sources, inputs, *answers = map(list, zip(*islice(records, job.limit), strict=True))
    answers = answers[: len(ANSWERS[name])]
    measure = partial(
        measure,
        sources=sources if ablate is None else ablate.value,
        metric=getattr(hw, name)(*answers) if answers else name,
    )
    job.run(model, lambda loaded, _, **options: measure(loaded, inputs, **options), needs_head=True)


@app.command()
@with_job("out", "quiet", "batch_size", "limit", "checkpoint_seconds")
def explore(
    model: opt.Model,
    job: Job,
    text: opt.Text = None,
    index: opt.Index = 0,
    writes: opt.Writes = None,
    parts: opt.Parts = None,
) -> None:
    """Write an interactive page for one input of up to 2,048 tokens, to --html or a new explorer.html."""
    from headwalk.cli.outputs import unused_name
    from headwalk.cli.parsing import parse_layers
    from headwalk.data.batches import Batcher
    from headwalk.data.running import inference, run_batch
    from headwalk.hosts import find_host
    from headwalk.results.views.explorer import require_short

    if text is not None and (job.file is not None or not text):
        raise InputError("Give either a file or some --text.")
    loaded, inputs, cutting = job.prepare(model, None if text is None else [text])
    ((count, chosen),) = deque(enumerate(islice(inputs, index + 1), 1), maxlen=1)
    if count <= index:
        raise InputError(f"--index {index} is out of range: there are {count} inputs.")
    if not chosen:
        raise InputError(f"--index {index} is an empty record.")
    host = find_host(loaded)
    batch, *_ = Batcher(
        host, [chosen], batch_size=1, max_length=job.max_length, bos=None if cutting else job.bos
    ).batches()
    if "input_ids" in batch.payload:
        require_short(batch.payload["input_ids"].shape[1], "Cut it with --max-length.")
    layers = parse_layers(job.layers) or host.text_layers
    with inference(host), hw.capture(loaded, layers=layers) as run:
        run_batch(host, batch, None)
    page = run.explore(writes=writes, parts=parts)
    path = job.html or unused_name(Path("explorer.html"))
    page.save(path)
    typer.echo(f"Wrote {path}. Open it in a browser.")


@app.command()
def show(result: opt.Saved, html: opt.Html = None, force: opt.Force = False) -> None:
    """Print a saved report, or any other saved result."""
    with _importing():
        from headwalk.cli.outputs import claimed, require_distinct

    require_distinct(result, html)
    with claimed([html], force):
        loaded = hw.Result.load(result)
        typer.echo(loaded)
        if html is not None:
            loaded.to_html(html)


def _show_warning(message: Warning | str, category: type[Warning], *where: Any, **more: Any) -> None:
    if not issubclass(category, HeadwalkWarning):
        return
    from headwalk.run.processes import Group

    if not Group.launched().rank:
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
        from headwalk.engine.sweep import is_out_of_memory

        if not is_out_of_memory(error):
            raise
        typer.echo(
            "error: Out of memory. Lower --batch-size, or shorten the inputs with --max-length.", err=True
        )
    return 1


def main() -> None:
    with warnings.catch_warnings(), signals_raise():
        warnings.showwarning = _show_warning
        sys.exit(_exit_status())
