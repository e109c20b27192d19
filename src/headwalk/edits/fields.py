"""What the built-in edits, each a frozen dataclass, are declared with."""

import inspect
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any, dataclass_transform

from headwalk._typing import checked
from headwalk.edits.base import E, Edit
from headwalk.record.fingerprints import digest


def _as_written(edit: Edit) -> str:
    """What the edit does, and then where. The mode always shows, since its default differs between edits."""
    shown, parameters = [], inspect.signature(type(edit)).parameters.values()
    where = [p.name for p in parameters if p.kind is p.KEYWORD_ONLY and p.name in Edit.__dataclass_fields__]
    for p in sorted(parameters, key=lambda p: p.name in where):
        value = getattr(edit, p.name, None)
        text = repr(list(value) if isinstance(value, tuple) else value)
        if p.kind is not p.KEYWORD_ONLY:
            shown.append(text)
        elif value is not None and (value != p.default or p.name == "mode"):
            shown.append(f"{p.name}={text}")
    return f"{type(edit).__name__}({', '.join(shown)})"


@dataclass_transform(frozen_default=True, field_specifiers=(field,))
def built_in(kind: type[E]) -> type[E]:
    """A frozen dataclass that checks its arguments' types, and prints as it would be written."""
    made: Any = dataclass(frozen=True, repr=False)(kind)
    made.__init__, made._description = checked(made.__init__), _as_written
    return made


def not_offered() -> Any:
    """For a field of `Edit` that means nothing to one built-in edit, or one that `_fitted` fills in."""
    return field(default=None, init=False, compare=False)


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
