"""A program that follows a release's manual keeps working: the names that it shows stay. Defaults may change."""

import json

import pytest
from folders import FIXTURES
from release.surface import surface

RELEASES = sorted(FIXTURES.glob("names-*.json"))


def signature_breaks(old, new):
    """A new parameter needs a default, and may not come before one that is passed by position."""
    kinds = {name: kind for name, kind, _ in new}
    was_required = {name for name, _, has_default in old if not has_default}
    for name, kind, _ in old:
        if kinds.get(name) not in (kind, "POSITIONAL_OR_KEYWORD"):
            yield f"{name} changed"
    for name, kind, has_default in new:
        if not (has_default or name in was_required or kind.startswith("VAR")):
            yield f"{name} is required"
    by_position = [[name for name, kind, _ in each if "POSITIONAL" in kind] for each in (old, new)]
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
        promised = json.loads(release.read_text())
        # Only headwalk makes one, and the manual says that its constructor is not public.
        promised["calls"].pop("Connection", None)
        assert list(breaks(promised, current)) == [], release.name


MODEL, LAYERS = ["model", "POSITIONAL_OR_KEYWORD", False], ["layers", "KEYWORD_ONLY", True]


@pytest.mark.parametrize(
    "new, count",
    [
        ({"watch": [MODEL, ["rows", "KEYWORD_ONLY", True], LAYERS], "more": None}, 0),
        ({}, 1),
        ({"watch": [MODEL]}, 1),
        ({"watch": [MODEL, ["layers", "KEYWORD_ONLY", False]]}, 1),
        ({"watch": [MODEL, LAYERS, ["rows", "KEYWORD_ONLY", False]]}, 1),
        ({"watch": [["first", "POSITIONAL_OR_KEYWORD", True], MODEL, LAYERS]}, 1),
    ],
)
def test_only_additions_pass(new, count):
    assert len(list(breaks({"watch": [MODEL, LAYERS]}, new))) == count
