"""What every command that runs a model does: check its paths, read its inputs, and deliver its result."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import wraps
from pathlib import Path
from typing import Any

import typer

from headwalk.cli import options as opt
from headwalk.errors import FileError, HeadwalkError, InputError, warn
from headwalk.hosts import find_host
from headwalk.hosts.loading import load_model
from headwalk.inputs.batches import Batcher
from headwalk.inputs.files import read_inputs
from headwalk.inputs.samples import SAMPLE_TEXTS
from headwalk.report import Result
from headwalk.report.storage import require_writable
from headwalk.runs.distributed import Group

INTERRUPTED = 130
Command = Callable[..., None]


def check_outputs(file: Path | None, *outputs: Path | None) -> None:
    seen = [] if file is None else [file.resolve()]
    for path in filter(None, outputs):
        if path.resolve() in seen:
            raise FileError(
                f"{path} is named twice; writing it would destroy the other file. Choose another name."
            )
        seen.append(path.resolve())
        require_writable(path)


@dataclass
class Job:
    """Each field is a command-line option."""

    file: opt.File = None
    out: opt.Out = None
    html: opt.Html = None
    layers: opt.Layers = None
    quiet: opt.Quiet = False
    format: opt.FileFormat = None
    column: opt.Column = None
    encoding: opt.Encoding = None
    max_length: opt.MaxLength = None
    window: opt.Window = None
    limit: opt.Limit = None
    bos: opt.Bos = None
    batch_size: opt.BatchSize = None
    device: opt.Device = None
    dtype: opt.DtypeOption = None

    def load(self, name: str) -> Any:
        return load_model(name, self.device, self.dtype)

    def prepare(self, name: str, texts: list[str] | None = None) -> tuple[Any, list[Any], dict[str, Any]]:
        """The model, the inputs, and how they were cut. What is cheap to check comes before the model loads."""
        check_outputs(self.file, self.out, self.html)
        opt.parse_layers(self.layers)
        inputs: list[Any] = texts or list(SAMPLE_TEXTS)
        if self.file is not None:
            inputs = read_inputs(self.file, format=self.format, column=self.column, encoding=self.encoding)
        model = self.load(name)
        if self.window is None:
            return model, inputs[: self.limit], {}
        if not all(isinstance(text, str) for text in inputs):
            raise InputError("--window cuts text, but this file holds token ids.")
        encoder = Batcher(find_host(model), inputs, bos=self.bos).encoder
        return (
            model,
            encoder.windows(inputs, self.window)[: self.limit],
            {"bos": encoder.adds_bos, "window": self.window},
        )

    def run(self, name: str, measure: Callable[..., Result]) -> None:
        """Call `measure(model, inputs, **options)`, and deliver what it gives, whole or in part."""
        (model, inputs, cutting), layers = self.prepare(name), opt.parse_layers(self.layers)
        if layers is None and (host := find_host(model)).has_decoder:
            warn("The inputs are text alone, so only the encoder is measured.")
            layers = host.text_layers
        options = {
            "layers": layers,
            "batch_size": self.batch_size,
            "max_length": self.max_length,
            "progress": not self.quiet,
        }
        try:
            result = measure(model, inputs, bos=None if cutting else self.bos, **options)
        except HeadwalkError as error:
            if error.partial_report is not None:
                self._deliver(error.partial_report, cutting)
            raise
        self._deliver(result, cutting)
        if result.protocol["interrupted"]:
            raise typer.Exit(INTERRUPTED)

    def _deliver(self, result: Result, cutting: dict[str, Any]) -> None:
        if Group.launched().rank:
            return
        result.data.attrs.update(cutting)
        try:
            if self.out is not None:
                result.save(self.out)
            if self.html is not None:
                result.to_html(self.html)
        finally:
            typer.echo(result)


def with_job(*left_out: str) -> Callable[[Command], Command]:
    """Give a command `Job`'s options, less those that mean nothing to it, in place of its parameter `job`."""
    shared = [option for name, option in inspect.signature(Job).parameters.items() if name not in left_out]

    def decorate(command: Command) -> Command:
        @wraps(command)
        def with_options(**values: Any) -> None:
            command(job=Job(**{option.name: values.pop(option.name) for option in shared}), **values)

        own = inspect.signature(command)
        parameters = [
            new for old in own.parameters.values() for new in (shared if old.name == "job" else [old])
        ]
        vars(with_options)["__signature__"] = own.replace(parameters=parameters)
        with_options.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return with_options

    return decorate
