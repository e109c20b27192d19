"""The record of how a report was measured, and the rule for combining two."""

from collections import Counter
from typing import Any

from headwalk.errors import InputError

# Reports that differ in any of these measure different things.
_MUST_MATCH = ("model", "convention", "dtype", "bos", "statistics", "edits", "skipped")


def describe_lengths(lengths: Counter[int]) -> dict[str, int]:
    tokens = sum(length * count for length, count in lengths.items())
    return {"min": min(lengths, default=0), "max": max(lengths, default=0), "total": tokens}


def merged_protocol(a: dict[str, Any], b: dict[str, Any]) -> dict[str, Any]:
    for name in _MUST_MATCH:
        if a.get(name) != b.get(name):
            raise InputError(
                f"These reports cannot be merged: their {name} differs ({a.get(name)!r} and {b.get(name)!r})."
            )
    names = [name for name in ("host", "backend", "headwalk") if name in a and name in b]
    either: dict[str, Any] = {
        name: ", ".join(sorted({*a[name].split(", "), *b[name].split(", ")})) for name in names
    }
    return {
        **a,
        **either,
        "inputs": a["inputs"] + b["inputs"],
        "lengths": {
            name: combine((a["lengths"][name], b["lengths"][name]))
            for name, combine in (("min", min), ("max", max), ("total", sum))
        },
        "max_length": a["max_length"] if a["max_length"] == b["max_length"] else None,
        "edges": "sampled" if "sampled" in (a["edges"], b["edges"]) else "exact",
        "notes": list(dict.fromkeys([*a["notes"], *b["notes"]])),
        "interrupted": a["interrupted"] or b["interrupted"],
    }
