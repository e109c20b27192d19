"""What every command that runs a model does: check its paths, read its inputs, and deliver its result."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import chain, islice, tee
from pathlib import Path
from typing import Any

import typer

from headwalk.cli.options import JobOptions
from headwalk.cli.outputs import claimed, require_distinct
from headwalk.cli.parsing import parse_layers
from headwalk.data.batches import Batcher
from headwalk.data.files import read_inputs
from headwalk.data.samples import SAMPLE_TEXTS
from headwalk.errors import InputError, noting, warn
from headwalk.hosts import find_host
from headwalk.hosts.processors import Processor
from headwalk.hosts.transformers.loading import load_model, silence_transformers
from headwalk.results import Result
from headwalk.run.checkpoints import checkpoint_file
from headwalk.run.processes import Group
from headwalk.signals import shielded

# In characters or tokens.
_READ_AHEAD = 2**19


def _first(inputs: Iterable[Any], limit: int | None) -> Iterator[Any]:
    """An empty record is no input, so it does not count. It stays, so that later inputs keep their numbers."""
    count = 0
    for value in inputs:
        yield value
        count += bool(value)
        if count == limit:
            return


def _read_ahead(inputs: Iterator[Any]) -> Iterable[Any]:
    """A list if the inputs are few, so that a bad one fails before the run and the progress bar has an end."""
    start, size = [], 0
    for value in inputs:
        start.append(value)
        content = value.get("input_ids", value) if isinstance(value, dict) else value
        size += len(content if isinstance(content, str | list) else str(content)) + 16
        if size > _READ_AHEAD:
            return chain(start, inputs)
    return start


def _plain_text(value: Any) -> str:
    if not isinstance(value, str):
        raise InputError(
            "--window cuts plain text, but this file holds token ids or conversations. Use --max-length."
        )
    return value


class Job(JobOptions):
    @property
    def checkpoint(self) -> Path | None:
        return None if self.out is None else self.out.parent / f"{self.out.name}.checkpoint"

    @contextmanager
    def started(self, paths: list[Path]) -> Iterator[None]:
        """`paths` are all that the command was given. It runs only once its outputs have been claimed."""
        require_distinct(*paths, self.checkpoint)
        with claimed([self.out, self.html], self.force):
            silence_transformers()
            yield

    def load(self, name: str, needs_head: bool = False) -> Any:
        return load_model(name, self.device, self.dtype, needs_head)

    def prepare(
        self, name: str, texts: list[str] | None = None, needs_head: bool = False
    ) -> tuple[Any, Iterable[Any], dict[str, Any]]:
        """The model, the inputs, and how they were cut. What is cheap to check comes before the model loads."""
        parse_layers(self.layers)
        inputs: Iterable[Any] = texts or list(SAMPLE_TEXTS)
        if self.file is not None:
            options = {name: getattr(self, name) for name in ("format", "column", "encoding", "quotes")}
            inputs = read_inputs(self.file, **options)
        inputs, peeked = tee(_first(inputs, self.limit if self.window is None else None))
        is_images = isinstance(next(filter(None, peeked)), Path)
        # Or it would keep every input.
        del peeked
        if self.white_level is not None:
            if not is_images:
                raise InputError("--white-level is for images, but these are texts.")
            inputs = ({"image": path, "white_level": self.white_level} for path in inputs)
        inputs = _read_ahead(inputs)
        if is_images and self.window is not None:
            raise InputError("--window cuts plain text, but these are images.")
        model = self.load(name, needs_head)
        if not is_images and "text" not in (takes := Processor(find_host(model), None).takes or {"text"}):
            way = "Give it an image or a folder of them" if "image" in takes else "Use hw.profile in Python"
            raise InputError(f"{name} reads {' and '.join(sorted(takes))}, not text. {way}.")
        if self.window is None:
            return model, inputs, {}
        encoder = Batcher(find_host(model), [], bos=self.bos).encoder
        windows = islice(encoder.windows(map(_plain_text, filter(None, inputs)), self.window), self.limit)
        # The mask says that an EOS token at either end of a window is text, not padding.
        rows = ({"input_ids": ids, "attention_mask": [1] * len(ids)} for ids in windows)
        return model, _read_ahead(rows), {"bos": encoder.adds_bos, "window": self.window}

    def run(self, name: str, measure: Callable[..., Result], needs_head: bool = False) -> None:
        """Call `measure(model, inputs, **options)`, and deliver what it gives, whole or in part."""
        # Reading the file and loading the model come before `measure`, which keeps only its own warnings.
        notes: list[str] = []
        with noting(notes.append):
            model, inputs, cutting = self.prepare(name, None, needs_head)
            layers = parse_layers(self.layers)
            if layers is None and (host := find_host(model)).has_decoder:
                warn("The inputs hold nothing for the decoder, so only the encoder is measured.")
                layers = host.text_layers
            options = {
                "layers": layers,
                "batch_size": self.batch_size,
                "max_length": self.max_length,
                "progress": not self.quiet,
                "distributed": True,
                "checkpoint": self.checkpoint,
                "checkpoint_seconds": self.checkpoint_seconds,
            }
            if self._has_checkpoint():
                self._say(f"Resuming from {self.checkpoint}.")
            try:
                result = measure(model, inputs, bos=None if cutting else self.bos, **options)
            except BaseException as error:
                if (finished := getattr(error, "partial_report", None)) is not None:
                    self._deliver(finished, cutting, tuple(notes))
                    if self._has_checkpoint():
                        self._say("What had finished is saved. Repeat the command to resume it.")
                raise
        self._deliver(result, cutting, notes)
        if self.checkpoint is not None:
            group = Group.launched()
            # Until the first process has saved the result, the checkpoints are all that there is of it.
            group.wait()
            with suppress(OSError):
                checkpoint_file(self.checkpoint, group).unlink()

    def _has_checkpoint(self) -> bool:
        return self.checkpoint is not None and checkpoint_file(self.checkpoint, Group.launched()).exists()

    def _say(self, message: str) -> None:
        if not self.quiet and not Group.launched().rank:
            # The terminal may be gone.
            with suppress(OSError):
                typer.echo(message, err=True)

    @shielded
    def _deliver(self, result: Result, cutting: dict[str, Any], notes: Iterable[str]) -> None:
        if Group.launched().rank:
            return
        result.data.attrs.update(cutting)
        for note in notes:
            result._keep_note(note)
        # Each of these is tried, whatever becomes of the ones before.
        with ExitStack() as outputs:
            outputs.callback(typer.echo, result)
            for path, write in ((self.html, result.to_html), (self.out, result.save)):
                if path is not None:
                    outputs.callback(write, path)
