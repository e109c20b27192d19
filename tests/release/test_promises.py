"""Programs written against a release keep working: its names, signatures, defaults, keys and flags stay."""

import json
from pathlib import Path

import pytest
from release.surface import surface

RELEASES = sorted((Path(__file__).parents[1] / "fixtures").glob("surface-*.json"))


def signature_breaks(old, new):
    """A new parameter needs a default, and may not come before one that is passed by position."""
    now, before = {name: rest for name, *rest in new}, {name: rest for name, *rest in old}
    by_position = [[name for name, kind, _ in each if "POSITIONAL" in kind] for each in (old, new)]
    yield from (f"{name} changed" for name in before if now.get(name) != before[name])
    yield from (
        f"{name} is required"
        for name, (kind, default) in now.items()
        if name not in before and default is None and not kind.startswith("VAR")
    )
    if by_position[1][: len(by_position[0])] != by_position[0]:
        yield "the order changed"


def breaks(old, new, place=""):
    if isinstance(old, dict):
        for name, part in old.items():
            yield from (
                breaks(part, new[name], f"{place}/{name}") if name in new else [f"{place}/{name} is gone"]
            )
    elif isinstance(old, list) and isinstance(new, list):
        yield from (f"{place}: {fault}" for fault in signature_breaks(old, new))
    elif old != new:
        yield f"{place} was {old}, and is {new}"


def test_every_release_is_kept():
    current = surface()
    assert RELEASES
    for release in RELEASES:
        assert list(breaks(json.loads(release.read_text()), current)) == [], release.name


MODEL, LAYERS = ["model", "POSITIONAL_OR_KEYWORD", None], ["layers", "KEYWORD_ONLY", "None"]


@pytest.mark.parametrize(
    "new, count",
    [
        ({"watch": [MODEL, ["rows", "KEYWORD_ONLY", "1"], LAYERS], "more": None}, 0),
        ({}, 1),
        ({"watch": [MODEL]}, 1),
        ({"watch": [MODEL, ["layers", "KEYWORD_ONLY", "0"]]}, 1),
        ({"watch": [MODEL, LAYERS, ["rows", "KEYWORD_ONLY", None]]}, 1),
        ({"watch": [["first", "POSITIONAL_OR_KEYWORD", "0"], MODEL, LAYERS]}, 1),
    ],
)
def test_only_additions_pass(new, count):
    assert len(list(breaks({"watch": [MODEL, LAYERS]}, new))) == count
