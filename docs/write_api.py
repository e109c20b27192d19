"""Writes api.md from the public signatures and docstrings."""

import inspect
import re
from pathlib import Path

import headwalk as hw
from headwalk.geometry.factored import Factored
from headwalk.operators import Operator
from headwalk.report.graphon import Graphon
from headwalk.report.kinds import Ablation, Comparison, LengthSweep, NormSweep
from headwalk.runs.capturing import Layers, Run
from headwalk.runs.watching import Probe
from headwalk.views.explorer import Explorer

PAGE = Path(__file__).with_name("api.md")
SECTIONS = {
    "Running": "profile watch capture intervene",
    "Statistics": "Sinks Walk Transport Energy Contribution Norms HeadRoles Bounds Laplacian Statistic",
    "Edits": "AblateSink Knockout Temperature ScaleToken AblateHeads LowRankOV RouteHeads "
    "CrossHeadRouting GraphonAttention",
    "Experiments": "sink_ablation norm_sweep compare length_sweep sink_tokens graphons",
    "Plain maths": "cut_norm estimate_graphon route_asymmetry",
    "Adapters": "DenseAttention EdgeAttention",
    "Results": "Result Report Connection",
    "Errors": "HeadwalkError UnsupportedModelError NotApplicableError InputError FileError HeadwalkWarning",
}
RETURNED = (
    Probe,
    Run,
    Layers,
    Operator,
    Factored,
    Explorer,
    Ablation,
    NormSweep,
    Comparison,
    LengthSweep,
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
    text, _, rest = inspect.cleandoc(thing.__doc__ or "").partition("Args:\n")
    arguments, _, after = rest.partition("\n\n")
    listed = re.sub(r"(?m)^    (\w[\w, ]*): ", r"- `\1`: ", re.sub(r"\n {8}", " ", arguments))
    return "\n\n".join(filter(None, (text.strip(), listed, after)))


def members(kind: type) -> list[str]:
    lines = []
    for name, member in vars(kind).items():
        if not name.startswith("_") and isinstance(member, property | classmethod | type(signature)):
            shown = name if isinstance(member, property) else name + signature(getattr(kind, name))
            lines.append(f"- `{shown}` {' '.join(description(getattr(kind, name)).split())}".rstrip())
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


def page() -> str:
    parts = ["# API reference", "`python dev.py api` writes this page from the docstrings."]
    for title, names in SECTIONS.items():
        parts += [
            f"## {title}",
            *(part for name in names.split() for part in section(getattr(hw, name), "hw.")),
        ]
    parts += ["## Returned objects", *(part for kind in RETURNED for part in section(kind, ""))]
    return "\n\n".join(filter(None, parts)) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
