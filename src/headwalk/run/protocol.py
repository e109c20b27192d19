"""The part of a result's protocol that every kind of run shares."""

from collections import Counter
from collections.abc import Collection
from typing import Any

from headwalk._version import __version__
from headwalk.errors import UnsupportedModelError
from headwalk.hosts import Host
from headwalk.record import AttentionCall
from headwalk.record.facts import Fact, values_of


def facts_of(call: AttentionCall, edits: tuple[str, ...]) -> set[Fact]:
    return {Fact("dtype", str(call.v.dtype).removeprefix("torch.")), Fact("edits", "; ".join(edits))}


def conditions(facts: Collection[Fact]) -> dict[str, Any]:
    edits = values_of("edits", facts)
    return {
        "dtype": ", ".join(values_of("dtype", facts)),
        "edits": [e or "none" for e in edits] if any(edits) else [],
    }


def _basis(facts: Collection[Fact]) -> dict[str, Any]:
    """Only statistics of transports have a basis. Their findings also need each layer's width."""
    entries = {
        "basis": ", ".join(values_of("basis", facts)),
        "widths": {str(fact.layer): int(fact.value) for fact in sorted(facts) if fact.kind == "width"},
    }
    return {name: value for name, value in entries.items() if value}


def _architecture(host: Host) -> str | None:
    """What all of a model's checkpoints share, whatever their names, weights and adapters."""
    if not host.sublayers:
        return None
    first = host.sublayers[0]
    name = type(first.module).__name__
    try:
        sizes = host.sizes(first)
    except UnsupportedModelError:
        return name
    return f"{name}, {sizes.heads} heads, width {sizes.width}"


def run_protocol(host: Host, lengths: Counter[int], facts: Collection[Fact]) -> dict[str, Any]:
    tokens = sum(length * count for length, count in lengths.items())
    return {
        "model": host.name,
        "host": host.library,
        "convention": host.convention(),
        "architecture": _architecture(host),
        **conditions(facts),
        **_basis(facts),
        "inputs": lengths.total(),
        "lengths": {"min": min(lengths, default=0), "max": max(lengths, default=0), "total": tokens},
        "unmeasured": dict(host.unmeasured),
        "headwalk": __version__,
    }
