"""Options that the commands share, and their parsing."""

import inspect
import re
from collections.abc import Callable, Sequence
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer

from headwalk.api.watch import DEFAULT_STATISTICS, Defaults
from headwalk.errors import InputError
from headwalk.select.per_input import matching
from headwalk.select.selection import Selection
from headwalk.stats import BY_COMMAND_NAME, Statistic
from headwalk.stats.spans import AttentionTo

_INPUT, _MODEL = "Reading inputs", "Running the model"


class Format(StrEnum):
    text = "text"
    jsonl = "jsonl"
    csv = "csv"
    parquet = "parquet"


class Dtype(StrEnum):
    float32 = "float32"
    bfloat16 = "bfloat16"
    float16 = "float16"


class Backend(StrEnum):
    auto = "auto"
    torch = "torch"
    triton = "triton"


class Basis(StrEnum):
    residual = "residual"
    stored = "stored"


class By(StrEnum):
    layer = "layer"
    head = "head"


class Mode(StrEnum):
    drop = "drop"
    renormalize = "renormalize"


class Only(StrEnum):
    has_sink = "has_sink"
    target_is_sink = "target_is_sink"


class Method(StrEnum):
    exact = "exact"
    gradient = "gradient"


def _option(help: str, panel: str | None = None, *names: str, **more: Any) -> Any:
    return typer.Option(*names, help=help, rich_help_panel=panel, **{"show_default": False, **more})


def defaults(function: Callable[..., Any]) -> dict[str, Any]:
    """A Python function's own defaults, as they would be typed."""
    found = {name: parameter.default for name, parameter in inspect.signature(function).parameters.items()}
    return {name: ",".join(value) if isinstance(value, tuple) else value for name, value in found.items()}


Model = Annotated[str, typer.Argument(help="A Hugging Face model name, or a folder.", show_default=False)]
Other = Annotated[str, typer.Argument(help="The model to compare it with.", show_default=False)]
Lengths = Annotated[str, _option("Context lengths, such as 16,64,256.", show_default=True)]
File = Annotated[
    Path | None,
    typer.Argument(
        help="Text (one input a line), JSON Lines, CSV or Parquet, or - for stdin; or an image, or a folder of "
        "images. Default: built-in texts.",
        show_default=False,
    ),
]
Out = Annotated[Path | None, _option("Save the result as JSON.")]
Html = Annotated[Path | None, _option("Write the result as one page that works offline.")]
Force = Annotated[bool, _option("Replace the files that --out and --html name.", None, "--force")]
Saved = Annotated[Path, typer.Argument(help="A file that --out or save() wrote.", show_default=False)]
Text = Annotated[str | None, _option("The text to explore, in place of a file's input.", _INPUT)]
Index = Annotated[
    int, _option("Which of the file's inputs to explore, from 0. Default: the first.", _INPUT, min=0)
]
Writes = Annotated[
    bool | None,
    _option(
        "Work out the tokens that each edge raises. Default: yes, unless that would take minutes.",
        None,
        "--writes/--no-writes",
    ),
]
ByOption = Annotated[
    By | None, _option("Ablate in one layer or head at a time. Default: all at once.", None, "--by")
]
ModeOption = Annotated[
    Mode | None, _option("Zero the token's attention, or mask it. Default: each in turn.", None, "--mode")
]
Target = Annotated[
    str, _option("mean_sink, sink (each layer's own), first or a position.", show_default=True)
]
Controls = Annotated[
    str, _option("What to ablate for comparison: random, second_sink or both.", show_default=True)
]
OnlyOption = Annotated[
    Only | None,
    _option("Keep only the inputs with a sink, or whose target is one. Default: all.", None, "--only"),
]
Pairs = Annotated[
    Path,
    typer.Argument(
        help="JSON Lines, CSV or Parquet, with the fields source (or clean), input (or corrupted), right and wrong.",
        show_default=False,
    ),
]
Sites = Annotated[str, _option("Some of z, pattern, v, q and k, such as pattern,v.", show_default=True)]
MethodOption = Annotated[
    Method,
    _option(
        "Run each patch, or estimate them all from one backward pass.", None, "--method", show_default=True
    ),
]
Verify = Annotated[
    int | None, _option("With --method gradient, how many of the largest estimates to run exactly.", min=0)
]
PatchedRows = Annotated[
    str | None, _option("The rows to patch: a position such as -1, or a text. Default: all.", None, "--at")
]
Space = Annotated[
    bool, _option("Put a space before an answer that is a word. Default: yes.", _INPUT, "--space/--no-space")
]
Seed = Annotated[int, _option("Seeds the random control.", show_default=True)]
Layers = Annotated[str | None, _option("Layers, such as 0,5-7. Default: all.")]
Stats = Annotated[
    str | None, _option(f"Some of {', '.join(BY_COMMAND_NAME)}. Default: sinks,walk,transport,energy.")
]
BasisOption = Annotated[
    Basis | None,
    _option(
        "residual gives the same transports however the weights are stored. stored takes W_V and W_O as they are, "
        "as the paper does. Default: residual.",
        None,
        "--basis",
    ),
]
Threshold = Annotated[
    float | None,
    _option(
        "The score that makes a token a sink. Default: over 0.3, and over 1.5 times uniform attention's."
    ),
]
Spans = Annotated[
    list[str] | None,
    _option("Measure the attention on a text, as NAME=TEXT or just TEXT. May be repeated.", None, "--span"),
]
Queries = Annotated[
    str | None,
    _option(
        "The rows that --span is read from: a position such as -1, or a text. Default: all.", None, "--from"
    ),
]
PerInput = Annotated[bool, _option("Keep each input's values in the saved report.", None, "--per-input")]
Quiet = Annotated[bool, _option("No progress bar.", None, "--quiet", "-q")]
FileFormat = Annotated[
    Format | None, _option("The file's format. Default: by its extension.", _INPUT, "--format")
]
Column = Annotated[str | None, _option("The column or JSON field that holds the inputs.", _INPUT)]
Encoding = Annotated[str | None, _option("The file's encoding. Default: detected.", _INPUT)]
Quotes = Annotated[
    bool | None,
    _option(
        "Whether quotes enclose CSV cells. Default: yes, where that is clear.", _INPUT, "--quotes/--no-quotes"
    ),
]
WhiteLevel = Annotated[
    float | None,
    _option("Which pixel value is white in images of more than 8 bits, such as 4095.", _INPUT, min=0),
]
MaxLength = Annotated[int | None, _option("Cut each input to this many tokens.", _INPUT, min=1)]
Window = Annotated[
    int | None, _option("Join the texts, then cut them into inputs of this many tokens.", _INPUT, min=1)
]
Limit = Annotated[int | None, _option("Use only the first this many inputs.", _INPUT, min=1)]
Bos = Annotated[
    bool | None,
    _option("Start each input with BOS. Default: as the tokenizer does.", _INPUT, "--bos/--no-bos"),
]
BatchSize = Annotated[int | None, _option("Inputs per forward call.", _MODEL, min=1)]
Device = Annotated[str | None, _option("Such as cpu or cuda:1. Default: a GPU if there is one.", _MODEL)]
DtypeOption = Annotated[
    Dtype | None, _option("Default: float32 on a CPU, the saved dtype on a GPU.", _MODEL, "--dtype")
]
BackendOption = Annotated[
    Backend, _option("Which kernels compute the statistics.", _MODEL, "--backend", show_default=True)
]
MaxRows = Annotated[
    int | None,
    _option("Estimate from this many query rows of each input. Default: all, which is exact.", min=2),
]
CheckpointSeconds = Annotated[
    float, _option("How often to save progress beside --out.", min=0, show_default=True)
]

_MAX_LAYER = 10_000


def parse_layers(text: str | None) -> list[int] | None:
    if text is None:
        return None
    layers: list[int] = []
    for part in text.replace(" ", "").split(","):
        span = re.fullmatch(r"(\d+)-(\d+)", part)
        if span and int(span[1]) <= int(span[2]) <= _MAX_LAYER:
            layers += range(int(span[1]), int(span[2]) + 1)
        elif re.fullmatch(r"-?\d+", part):
            layers.append(int(part))
        else:
            raise InputError(f"--layers takes numbers and ranges such as 0,5-7, not {text!r}.")
    return layers


def position_or_text(text: str) -> int | str:
    return int(text) if re.fullmatch(r"-?\d{1,9}", text) else text


def parse_rows(text: str | None) -> int | Selection | None:
    rows = None if text is None else position_or_text(text)
    return matching(rows) if isinstance(rows, str) else rows


def _attention_to(spans: list[str], queries: str | None) -> AttentionTo:
    texts: dict[str, Selection] = {}
    for span in spans:
        name, is_named, text = span.partition("=")
        if not (name := name.strip()) or name in texts or (is_named and not text):
            raise InputError(f"--span takes NAME=TEXT or TEXT, each with a name of its own, not {span!r}.")
        texts[name] = matching(text if is_named else span)
    return AttentionTo(texts, queries=parse_rows(queries))


def given(**options: Any) -> dict[str, Any]:
    """The options that were typed, so that the rest keep Python's defaults."""
    return {
        name: value.value if isinstance(value, StrEnum) else value
        for name, value in options.items()
        if value is not None
    }


def parse_stats(
    text: str | None, spans: list[str] | None, queries: str | None, settings: dict[str, Any]
) -> Sequence[Statistic]:
    """With spans and no --stats, only the spans are measured. Each setting goes to the statistics that take it."""
    names = [] if text is None else list(dict.fromkeys(name.strip().lower() for name in text.split(",")))
    if not spans and (queries is not None or "attentionto" in names):
        raise InputError(
            f"{'--from' if queries is not None else '--stats attentionto'} needs a --span NAME=TEXT."
        )
    if unknown := [name for name in names if name not in BY_COMMAND_NAME]:
        raise InputError(f"--stats has no {unknown[0]!r}. Choose from {', '.join(BY_COMMAND_NAME)}.")
    are_defaults = not names and not spans
    named = [BY_COMMAND_NAME[name] for name in names if name != "attentionto"]
    stats: list[Statistic] = []
    unused = set(settings)
    for kind in DEFAULT_STATISTICS if are_defaults else named:
        taken = settings.keys() & defaults(kind).keys()
        stats.append(kind(**{name: settings[name] for name in taken}))
        unused -= taken
    if unused:
        raise InputError(f"--{min(unused)} applies to none of the chosen statistics.")
    if spans:
        stats.append(_attention_to(spans, queries))
    return Defaults(stats) if are_defaults else stats


def parse_lengths(text: str) -> list[int]:
    if not re.fullmatch(r"\d{1,9}(,\d{1,9})*", text.replace(" ", "")):
        raise InputError(f"--lengths takes numbers such as 16,64,256, not {text!r}.")
    return [int(part) for part in text.replace(" ", "").split(",")]
