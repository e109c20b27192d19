"""Writes api.md from the public signatures and docstrings, and the other pages' key tables from the statistics."""

import inspect
import re
from pathlib import Path

import headwalk as hw
from headwalk.api.attach import Handle
from headwalk.api.capture import Run
from headwalk.api.layers import Layers
from headwalk.api.watch import Probe
from headwalk.captures.linear_maps import Factored, Operator
from headwalk.captures.pairwise import PatternTile
from headwalk.record import EditTile
from headwalk.results.series import Series
from headwalk.results.views.explorer import Explorer
from headwalk.studies.circuits.edge_effects_result import EdgeEffects
from headwalk.studies.circuits.head_ablation_result import HeadAblation
from headwalk.studies.circuits.patching_result import Patching
from headwalk.studies.comparisons.results import Comparison, LengthSweep
from headwalk.studies.evaluation.result import Evaluation
from headwalk.studies.graphons.result import Graphon
from headwalk.studies.paths.result import PathPatching
from headwalk.studies.sinks.ablation_result import Ablation
from headwalk.studies.sinks.norm_sweep_result import NormSweep
from headwalk.studies.sinks.sink_sets import FoundSinks

DOCS = Path(__file__).parent
STATISTICS = [name for name in hw.__all__ if hw.Statistic in getattr(getattr(hw, name), "__mro__", ())[1:]]
KEY_TABLE = re.compile(r"(?m)^<!-- keys: (.+) -->\n(?:\n?\|.*\n)*")
SECTIONS = {
    "Running": "profile watch capture load_capture intervene attach attached detach TrainingMonitor",
    "Selectors": "each matching role recent find_sinks",
    "Statistics": " ".join([*STATISTICS, "Statistic"]),
    "Edits": "AblateSink Knockout ScaleAttention Temperature ScaleToken AblateHeads Patch KeepOnly Steer "
    "LowRankOV RouteHeads CrossHeadRouting GraphonAttention Edit",
    "Experiments": "sink_ablation set_metric norm_sweep compare length_sweep sink_tokens massive_activations graphons",
    "Circuits": "evaluate patch_heads patch_paths edge_effects logit_diff prob_diff log_prob copying_scores",
    "Plain maths": "cut_norm estimate_graphon route_asymmetry",
    "Adapters": "DenseAttention EdgeAttention",
    "Results": "Result Report series Connection overlay",
    "Errors": "HeadwalkError UnsupportedModelError NotApplicableError InputError FileError HeadwalkWarning",
}
RETURNED = (
    Probe,
    Handle,
    PatternTile,
    EditTile,
    Run,
    Layers,
    Operator,
    Factored,
    Explorer,
    FoundSinks,
    Evaluation,
    Patching,
    HeadAblation,
    PathPatching,
    EdgeEffects,
    Ablation,
    NormSweep,
    Comparison,
    LengthSweep,
    Series,
    Graphon,
)


def signature(function: object) -> str:
    bare = [
        p.replace(annotation=p.empty)
        for p in inspect.signature(function).parameters.values()
        if p.name != "self"
    ]
    return str(inspect.Signature(bare))


def description(thing: object) -> str:
    def as_list(section: re.Match[str]) -> str:
        return re.sub(r"(?m)^    (\w[\w, ]*): ", r"- `\1`: ", re.sub(r"\n {8}", " ", section[1]))

    return re.sub(
        r"(?m)^(?:Args|Attributes):\n((?:    .*\n?)+)", as_list, inspect.cleandoc(thing.__doc__ or "")
    )


def members(kind: type) -> list[str]:
    lines = []
    for name, member in vars(kind).items():
        # A built-in statistic's own way of doing what `Statistic` describes.
        if kind is not hw.Statistic and issubclass(kind, hw.Statistic) and hasattr(hw.Statistic, name):
            continue
        if not name.startswith(("_", "on_")) and isinstance(member, property | classmethod | type(signature)):
            shown = name if isinstance(member, property) else name + signature(getattr(kind, name))
            text = re.sub(r"\n+(?!\n|- `)", " ", description(getattr(kind, name)))
            lines.append(f"- `{shown}` " + re.sub(r"\n+", "\n  ", text) if text else f"- `{shown}`")
    return lines


def section(thing: object, prefix: str) -> list[str]:
    is_made_by_users = (
        prefix
        and thing not in (hw.Result, hw.Report, hw.Connection)
        and not (inspect.isclass(thing) and issubclass(thing, Exception))
    )
    call = f"`{prefix}{thing.__name__}{signature(thing)}`" if is_made_by_users else ""
    return [
        f"### {thing.__name__}",
        call,
        description(thing),
        "\n".join(members(thing)) if inspect.isclass(thing) else "",
    ]


def api_page() -> str:
    parts = [
        "# API reference",
        "Every public name. The [guides](../README.md#manual) show them in use, and "
        "[Statistics](statistics.md#notation) defines the symbols.\n"
        "`python dev.py api` writes this page from the docstrings.",
    ]
    for title, names in SECTIONS.items():
        parts += [
            f"## {title}",
            *(part for name in names.split() for part in section(getattr(hw, name), "hw.")),
        ]
    parts += ["## Returned objects", *(part for kind in RETURNED for part in section(kind, ""))]
    return "\n\n".join(filter(None, parts)) + "\n"


def key_table(marker: re.Match[str]) -> str:
    """`<!-- keys: Sinks -->` stands above a table of that statistic's keys. `others` is those with no table yet."""
    named = {
        name for path in DOCS.glob("*.md") for name in KEY_TABLE.findall(path.read_text(encoding="utf-8"))
    }
    names = [name for name in STATISTICS if name not in named] if marker[1] == "others" else [marker[1]]
    rows = [["Statistic", "Key", "Per", "Definition"], ["---"] * 4]
    for name in names:
        keys = enumerate(getattr(hw, name)._keys.items())
        rows += [["" if index else f"`{name}`", f"`{key}`", k.per, k.formula] for index, (key, k) in keys]
    lines = (f"| {' | '.join(row if len(names) > 1 else row[1:])} |\n" for row in rows)
    return f"<!-- keys: {marker[1]} -->\n\n{''.join(lines)}"


def pages() -> dict[Path, str]:
    """Every page as it should be."""
    written = {path: KEY_TABLE.sub(key_table, path.read_text(encoding="utf-8")) for path in DOCS.glob("*.md")}
    return written | {DOCS / "api.md": api_page()}


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text, encoding="utf-8")
