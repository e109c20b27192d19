"""The names that a program which follows the manual can rely on. Run this file to record those of a release."""

import inspect
import json
import re
import warnings
from pathlib import Path

import torch
import typer
from graph_models import Net, random_graphs
from models import tiny, token_lists

import headwalk as hw
from headwalk.cli.commands import app

PROTOCOL_METHODS = (
    *("__call__", "__contains__", "__enter__", "__exit__", "__getitem__", "__iter__", "__len__"),
    "_repr_html_",
)


def _parameters(function):
    """Each one's name, its kind, and whether it has a default."""
    return [
        [p.name, p.kind.name, p.default is not p.empty]
        for p in inspect.signature(function).parameters.values()
    ]


def _members(kind, instance=None):
    found = {name: None for name in vars(instance or object) if not name.startswith("_")}
    for base in reversed([base for base in kind.__mro__ if base.__module__.startswith("headwalk")]):
        for name, member in vars(base).items():
            if not name.startswith("_") or name in PROTOCOL_METHODS:
                is_method = inspect.isfunction(member) or isinstance(member, classmethod)
                found[name] = _parameters(getattr(kind, name)) if is_method else None
    return found


def _results():
    model, inputs, quiet = tiny("llama"), token_lists(12, 14, 13), {"progress": False}
    others = [hw.Contribution(), hw.Norms(), hw.HeadRoles(), hw.Bounds(), hw.Laplacian()]
    on_graphs = [hw.Sinks(), hw.Walk(), hw.Transport(), hw.Energy(), hw.Norms(), hw.Bounds()]
    by_head = [hw.AttentionTo({"first": 0}), hw.HeadWrites(), hw.Received(), hw.MaxLogit()]
    sources, circuit = [ids[::-1] for ids in inputs], {"metric": hw.logit_diff(1, 2), "verify": 1, **quiet}
    return {
        "defaults": hw.profile(model, inputs, per_input=True, **quiet),
        "other statistics": hw.profile(model, inputs, stats=others, **quiet),
        "thresholds": hw.profile(model, inputs, stats=hw.Sinks(threshold=[0.2, 0.4]), **quiet),
        "graphs": hw.profile(Net("gat"), random_graphs(6, 7), stats=on_graphs, **quiet),
        "routes": hw.CrossHeadRouting(model).routes(model, inputs, **quiet),
        "sink_ablation": hw.sink_ablation(model, inputs, by="head", modes="drop", **quiet),
        "norm_sweep": hw.norm_sweep(model, inputs, factors=[2], **quiet),
        "compare": hw.compare(model, hw.Temperature(2.0), inputs, **quiet),
        "length_sweep": hw.length_sweep(model, inputs, lengths=[10, 12], per_input=True, **quiet),
        "graphons": hw.graphons(model, inputs, resolution=4, **quiet),
        "estimate_graphon": hw.estimate_graphon([torch.eye(4), torch.eye(5)]),
        "heads and spans": hw.profile(model, inputs, stats=by_head, max_rows=4, **quiet),
        "patch_heads": hw.patch_heads(model, inputs, sources, method="gradient", **circuit),
        "edge_effects": hw.edge_effects(model, inputs, spans={"first": 0}, **circuit),
        "series": hw.series({step: hw.profile(model, inputs, **quiet) for step in (0, 1)}),
    }


def _tables():
    given, quiet = (tiny("llama"), token_lists(12)), {"progress": False}
    return {
        "sink_tokens": hw.sink_tokens(*given, **quiet),
        "massive_activations": hw.massive_activations(*given, **quiet),
        "find_sinks": hw.find_sinks(*given, **quiet).table,
    }


def _returned(results):
    """Objects that users get without importing their class, or whose attributes only an instance has."""
    model = tiny("gpt2")
    edit = hw.intervene(model, hw.Temperature(2.0))
    with hw.watch(model) as probe, hw.capture(model) as run, edit:
        model(torch.tensor(token_lists(12)))
    parts = [probe, run, edit, run.calls[0], run[0], run[0].ov, run[0].propagator, run.explore()]
    with hw.attach(model) as handle:
        parts += [handle, next(run[0].tiles()), hw.logit_diff(1, 2), hw.set_metric("roc_auc")]
    return [*parts, hw.Transport(), hw.Energy(), hw.CrossHeadRouting(model), *results.values()]


def _option(option):
    return {
        "flags": dict.fromkeys([*option.opts, *option.secondary_opts]),
        "choices": dict.fromkeys(getattr(option.type_descriptor.annotation, "__members__", ())),
        "required": option.required,
    }


def _command(command):
    arguments = [p.name for p in command.params if p.param_type_name == "argument"]
    return {"arguments": " ".join(arguments), "options": {p.name: _option(p) for p in command.params}}


def surface():
    with warnings.catch_warnings(action="ignore"):
        results = _results()
        returned = _returned(results)
        tables = _tables()
    exported = {name: getattr(hw, name) for name in hw.__all__ if name != "__version__"}
    classes = {name: kind for name, kind in exported.items() if inspect.isclass(kind)}
    root = typer.main.get_command(app)
    return {
        "names": dict.fromkeys(hw.__all__),
        "calls": {
            name: _parameters(thing)
            for name, thing in exported.items()
            if not (name in classes and issubclass(thing, BaseException))
        },
        "bases": {
            name: {
                b.__name__: None for b in kind.__mro__ if b.__name__ in classes or b.__module__ == "builtins"
            }
            for name, kind in classes.items()
        },
        "members": {name: _members(kind) for name, kind in classes.items()}
        | {type(part).__name__: _members(type(part), part) for part in returned},
        "results": {
            name: {
                "keys": dict.fromkeys(result.keys()),
                "arrays": {str(key): " ".join(array.dims) for key, array in result.data.variables.items()},
                "protocol": dict.fromkeys(result.protocol),
                "columns": dict.fromkeys(result.to_frame().columns),
            }
            for name, result in results.items()
        }
        | {name: dict.fromkeys(table.columns) for name, table in tables.items()},
        "commands": {name: _command(command) for name, command in {"": root, **root.commands}.items()},
    }


def shown_in(manual, whole):
    """`whole` without the members, keys and columns that the manual never names."""
    words = {*re.findall(r"\w+", manual), *PROTOCOL_METHODS}

    def shown(names):
        return {name: part for name, part in names.items() if name in words}

    def of_result(result):
        is_table = "protocol" not in result
        return shown(result) if is_table else {part: shown(names) for part, names in result.items()}

    return whole | {
        "members": {name: shown(members) for name, members in whole["members"].items()},
        "results": {name: of_result(result) for name, result in whole["results"].items()},
    }


if __name__ == "__main__":
    root = Path(__file__).parents[2]
    pages = [path.read_text(encoding="utf-8") for path in (root / "README.md", *root.glob("docs/*.md"))]
    print(json.dumps(shown_in("\n".join(pages), surface()), sort_keys=True, separators=(",", ":")))
