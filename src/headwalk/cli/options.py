"""The commands' options, as they are declared. parsing.py reads the values that need more than a type."""

from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer

STATISTICS = (
    "sinks, walk, transport, energy, attentionto, bounds, contribution, coverage, distance, headroles, headwrites, "
    "laplacian, maxlogit, norms, received"
)
BUDGETS = "64,256,1024"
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
    compiled = "compiled"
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


class Ablation(StrEnum):
    zero = "zero"
    mean = "mean"
    position_mean = "position_mean"


class Metric(StrEnum):
    logit_diff = "logit_diff"
    prob_diff = "prob_diff"
    log_prob = "log_prob"
    loss = "loss"
    kl = "kl"


def _option(help: str, panel: str | None = None, *names: str, **more: Any) -> Any:
    return typer.Option(*names, help=help, rich_help_panel=panel, **{"show_default": False, **more})


def given(**options: Any) -> dict[str, Any]:
    """The options that were typed, so that the rest keep Python's defaults."""
    return {
        name: value.value if isinstance(value, StrEnum) else value
        for name, value in options.items()
        if value is not None
    }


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
Parts = Annotated[
    bool | None,
    _option(
        "Work out the parts of each edge's score. Default: yes, unless that would take minutes.",
        None,
        "--parts/--no-parts",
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
        help="JSON Lines, CSV or Parquet, with the fields source (or clean), input (or corrupted), right and wrong. "
        "--ablate needs only one prompt, and --metric says which answers are needed.",
        show_default=False,
    ),
]
AblationOption = Annotated[
    Ablation | None,
    _option("Replace each head's output by this. Default: patch it from the source.", None, "--ablate"),
]
MetricOption = Annotated[
    Metric | None,
    _option(
        "logit_diff needs a right and a wrong token, prob_diff a set of each, log_prob a right answer of any length, "
        "and loss and kl no answer. Default: logit_diff.",
        None,
        "--metric",
    ),
]
Prune = Annotated[
    bool,
    _option(
        "With --ablate, also prune more and more heads, beside random orders. It takes up to 38 more runs.",
        None,
        "--prune",
    ),
]
PrunedCounts = Annotated[
    str | None,
    _option("--prune at these numbers of heads, such as 10,20,40. Default: each tenth.", None, "--prune-at"),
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
Seed = Annotated[int, _option("Seeds the random choices.", show_default=True)]
Layers = Annotated[str | None, _option("Layers, such as 0,5-7. Default: all.")]
Stats = Annotated[str | None, _option(f"Some of {STATISTICS}. Default: sinks,walk,transport,energy.")]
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
Budgets = Annotated[
    str | None,
    _option(f"For --stats coverage: how many keys a row may keep, 4 sinks included. Default: {BUDGETS}."),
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
    Backend, _option("What computes the statistics.", _MODEL, "--backend", show_default=True)
]
MaxRows = Annotated[
    int | None,
    _option("Estimate from this many query rows of each input. Default: all, which is exact.", min=2),
]
CheckpointSeconds = Annotated[
    float, _option("How often to save progress beside --out.", min=0, show_default=True)
]


@dataclass
class JobOptions:
    """The options of every command that runs a model."""

    file: File = None
    out: Out = None
    html: Html = None
    force: Force = False
    layers: Layers = None
    quiet: Quiet = False
    format: FileFormat = None
    column: Column = None
    encoding: Encoding = None
    quotes: Quotes = None
    white_level: WhiteLevel = None
    max_length: MaxLength = None
    window: Window = None
    limit: Limit = None
    bos: Bos = None
    batch_size: BatchSize = None
    device: Device = None
    dtype: DtypeOption = None
    checkpoint_seconds: CheckpointSeconds = 60.0
