"""Two parsed forms of an edit's arguments: a choice of heads, and a value that is too large to print.

An edit parses its arguments as it is made, so that two ways of writing one choice give equal edits. The parsed forms
are accepted as arguments too, which lets `dataclasses.replace` make one edit from another.
"""

import re
from collections.abc import Hashable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from headwalk.errors import InputError, UnsupportedModelError
from headwalk.hosts import Host
from headwalk.record import whole_numbers
from headwalk.record.fingerprints import digest
from headwalk.tap import Sublayer

_NAME = re.compile(r"(\d+)\.(\d+)|L(\d+)\.?H(\d+)", re.IGNORECASE)
_FORMS = "head numbers, (layer, head) pairs, names such as '5.1', or a dict from each layer to its heads"


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else value


def _items(value: Any) -> list[Any]:
    value = _plain(value)
    if isinstance(value, str) or not isinstance(value, Iterable):
        return [value]
    return [_plain(item) for item in value]


def _pair(item: Any) -> tuple[int, int]:
    if isinstance(item, str) and (name := _NAME.fullmatch(item.strip())):
        item = [int(number) for number in name.groups() if number is not None]
    if isinstance(item, list | tuple) and len(item) == 2:
        layer, head = map(_plain, item)
        if type(layer) is int and type(head) is int:
            return layer, head
    raise InputError(f"heads takes {_FORMS}, all in one form. It cannot read {item!r}.")


def require_heads(numbers: list[int], count: int, layer: int) -> None:
    if outside := [head for head in numbers if not -count <= head < count]:
        raise InputError(f"Head {outside[0]} is out of range: layer {layer} has heads 0 to {count - 1}.")


@dataclass(frozen=True, repr=False)
class Heads:
    """Head numbers for every layer, or (layer, head) pairs. With neither, it is no head."""

    numbers: tuple[int, ...] = ()
    pairs: tuple[tuple[int, int], ...] = ()

    @classmethod
    def parse(cls, value: Any) -> "Heads":
        if isinstance(value, cls):
            return value
        if isinstance(value, Mapping):
            value = [(layer, head) for layer, heads in value.items() for head in _items(heads)]
        items = _items(value)
        if not items or not all(type(item) is int for item in items):
            return cls(pairs=tuple(dict.fromkeys(map(_pair, items))))
        if isinstance(value, tuple) and len(items) == 2:
            raise InputError(
                f"heads={value} could be one (layer, head) pair or two heads. Write [{value}] or {list(value)}."
            )
        return cls(numbers=whole_numbers(items, "heads"))

    def __repr__(self) -> str:
        return repr(list(self))

    def __iter__(self) -> Iterator[Any]:
        return iter(self.numbers or self.pairs)

    def by_layer(self, host: Host, sublayers: list[Sublayer]) -> dict[int, list[int]]:
        wanted = [(sublayer, head) for sublayer in sublayers for head in self.numbers]
        wanted += [(host.select(layer)[0], head) for layer, head in self.pairs]
        numbers: dict[int, list[int]] = {}
        for sublayer, head in wanted:
            # Where only a call shows how many heads there are, they are checked then.
            with suppress(UnsupportedModelError):
                require_heads([head], host.sizes(sublayer).heads, sublayer.layer)
            if sublayer in sublayers:
                numbers.setdefault(sublayer.layer, []).append(head)
        return numbers


@dataclass(frozen=True, repr=False)
class Labelled:
    """A large argument, which is printed and compared by a short label."""

    label: str
    value: Any = field(compare=False)
    # For a value that the label does not pin down.
    identity: Hashable = None

    @classmethod
    def of(cls, name: str, content: bytes, value: Any, identity: Hashable = None) -> "Labelled":
        return cls(f"{name} {digest(content)}", value, identity)

    def __repr__(self) -> str:
        return f"<{self.label}>"


def unlabelled(argument: Any) -> Any:
    return argument.value if isinstance(argument, Labelled) else argument
