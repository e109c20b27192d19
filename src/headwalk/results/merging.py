"""Which reports may be merged into one, or set side by side in a series.

Two reports belong together if their protocols show that they measure the same thing. To be merged they must also be of
one model, and of different inputs. A report keeps a sample of its inputs' digests for that last question. The sample is
the lowest digests, so it does not grow with the corpus, and an input that two reports share is either in both samples
or, above the lower of their two ends, is looked for in neither.
"""

import re
from collections.abc import Iterable
from typing import Any

from headwalk.errors import InputError
from headwalk.files import base_name

Protocol = dict[str, Any]

# Reports that differ in any of these measure different things.
MEASURED_ALIKE = (
    "basis",
    "statistics",
    "superseded",
    "max_rows",
    "max_length",
    "window",
    "bos",
    "chat_template",
    "processor",
    "convention",
)
# The steps of a series may differ in these too, but one mean may not mix them.
RUN_ALIKE = ("dtype", "edits", "skipped")
# Only some statistics have a basis, and `watch` does not know how its inputs were made.
_WHERE_BOTH_HAVE = ("basis", "processor")
# These give the same numbers however the weights are folded, unless they are in the stored basis.
_OF_THE_FUNCTION = {
    "Sinks",
    "Walk",
    "Transport",
    "Energy",
    "MaxLogit",
    "HeadRoles",
    "Received",
    "Bounds",
    "Distance",
    "Coverage",
}
# How many digests a report keeps.
KEPT = 256
_SEVERAL_MODELS = "The means mix several models."


def _without_entries(labels: list[str]) -> list[str]:
    """`hw.each`'s entries belong to the inputs, so runs on other inputs may have others."""
    return [re.sub(r"each\(<\d+ entries \w+>\)", "each(<entries of several runs>)", text) for text in labels]


def _comparable(protocol: Protocol, name: str) -> Any:
    """Statistics and edits are compared by their labels, which are all that a released file has of them."""
    if name not in ("statistics", "edits"):
        return protocol.get(name)
    # A label from before there was a choice names no basis, and its class may be a user's.
    return [re.sub(r"basis='stored'(, )?", "", text) for text in _without_entries(protocol[name])]


def _rests_on_convention(protocol: Protocol) -> bool:
    names = {statistic["name"] for statistic in protocol["statistic_options"]}
    return "stored" in protocol.get("basis", "") or bool(protocol["edits"] or names - _OF_THE_FUNCTION)


def difference(a: Protocol, b: Protocol, names: tuple[str, ...]) -> str | None:
    """The first of these entries, or of their statistics' settings, that matters and differs. It is in words."""
    for name in names:
        if name in _WHERE_BOTH_HAVE and not (name in a and name in b):
            continue
        if name == "convention" and not (_rests_on_convention(a) or _rests_on_convention(b)):
            continue
        if _comparable(a, name) == _comparable(b, name):
            continue
        if name == "superseded":
            return f"definition of {(a.get(name) or b[name])[0]}, which has changed since one of them was measured"
        return f"{name} ({a.get(name)!r} and {b.get(name)!r})"
    setting = first_difference(a["settings"], b["settings"])
    return None if setting is None else f"statistics' settings ({setting})"


def first_difference(a: Any, b: Any) -> str | None:
    """Between two lists of settings, or two dicts of them. What only one of them records cannot differ."""
    if isinstance(a, dict) and isinstance(b, dict):
        a, b = [a], [b]
    for mine, theirs in zip(a or [], b or [], strict=False):
        for name in sorted(mine.keys() & theirs.keys()):
            if mine[name] != theirs[name]:
                is_readable = "<" not in mine[name] + theirs[name]
                return f"{name}: {mine[name]} and {theirs[name]}" if is_readable else name
    return None


def _unlike_fingerprints(a: Protocol, b: Protocol) -> list[str]:
    # TransformerLens lays the same weights out in another way, and each convention in yet another.
    layouts = {("transformer_lens" in each["host"], each["convention"]) for each in (a, b)}
    if len(layouts) > 1:
        return []
    mine, theirs = a["fingerprint"], b["fingerprint"]
    return [name for name in mine if theirs.get(name, mine[name]) != mine[name]]


def model_difference(a: Protocol, b: Protocol) -> str | None:
    """What shows that two reports are of different models, in words."""
    if base_name(a["model"]) != base_name(b["model"]):
        return f"{a['model']} and {b['model']}"
    if differing := _unlike_fingerprints(a, b):
        return f"both are called {a['model']}, but its {' and '.join(differing)} differed"
    return None


def combined_lengths(protocols: list[Protocol]) -> dict[str, int]:
    return {
        name: combine(protocol["lengths"][name] for protocol in protocols)
        for name, combine in (("min", min), ("max", max), ("total", sum))
    }


def merged_protocol(a: Protocol, b: Protocol) -> Protocol:
    if unlike := difference(a, b, MEASURED_ALIKE + RUN_ALIKE):
        raise InputError(f"These reports cannot be merged: they differ in their {unlike}.")
    merged = b | a
    for name in ("model", "host", "backend", "headwalk"):
        merged[name] = ", ".join(sorted({*a[name].split(", "), *b[name].split(", ")}))
    if a["convention"] != b["convention"]:
        merged["convention"] = "mixed"
    for name in ("statistics", "edits"):
        if a[name] != b[name]:
            merged[name] = _without_entries(a[name])
    for name in ("edges", "rows"):
        merged[name] = "sampled" if "sampled" in (a[name], b[name]) else "exact"
    if empty := a.get("empty_inputs", 0) + b.get("empty_inputs", 0):
        merged["empty_inputs"] = empty
    mixture = [_SEVERAL_MODELS] if model_difference(a, b) else []
    mixed = dict.fromkeys(_unlike_fingerprints(a, b), "mixed")
    return merged | {
        "fingerprint": b["fingerprint"] | a["fingerprint"] | mixed,
        "inputs": a["inputs"] + b["inputs"],
        "lengths": combined_lengths([a, b]),
        "notes": list(dict.fromkeys([*a["notes"], *b["notes"], *mixture])),
        "interrupted": a["interrupted"] or b["interrupted"],
    }


def lowest(digests: Iterable[str]) -> frozenset[str]:
    return frozenset(sorted(set(digests))[:KEPT])


def shared_part(a: frozenset[str], b: frozenset[str]) -> float:
    """The share of the smaller report's inputs that the other has too. It is exact up to `KEPT` inputs."""
    if a.isdisjoint(b):
        return 0
    if ends := [max(sample) for sample in (a, b) if len(sample) >= KEPT]:
        a, b = (frozenset(digest for digest in sample if digest <= min(ends)) for sample in (a, b))
    return len(a & b) / min(len(a), len(b))
