"""Run-time type checks for the public boundary."""

import inspect
import os
import reprlib
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import InitVar
from functools import cache, wraps
from types import NoneType, UnionType
from typing import Any, SupportsIndex, TypeVar, Union, Unpack, cast, get_args, get_origin, get_type_hints

import numpy as np
from torch import Tensor

from headwalk.errors import ArgumentTypeError, InputError, keeping_notes
from headwalk.select.selection import Selection


@contextmanager
def _without_nnsights_save() -> Iterator[None]:
    """nnsight mounts an unhashable `save` on `object`, and beartype hashes all of `object` as it loads."""
    mounts, save = sys.modules.get("nnsight._c.py_mount"), vars(object).get("save")
    if mounts is None or save is None or "beartype" in sys.modules:
        yield
        return
    mounts.unmount("save")
    try:
        yield
    finally:
        mounts.mount(save.__func__, "save")


with _without_nnsights_save():
    from beartype import BeartypeConf
    from beartype.door import is_bearable

F = TypeVar("F", bound=Callable[..., Any])

Indices = SupportsIndex | Iterable[SupportsIndex]
Positions = Indices | slice | Tensor | np.ndarray | Iterable[Iterable[bool]] | Selection | str | Mapping
HeadChoice = Indices | Iterable[Iterable[SupportsIndex] | str] | str | Mapping

_INTS_ARE_FLOATS = BeartypeConf(is_pep484_tower=True)
_WORDS: dict[Any, str] = {
    NoneType: "None",
    bool: "True or False",
    int: "a whole number",
    SupportsIndex: "a whole number",
    float: "a number",
    str: "a string",
    os.PathLike: "a path",
    Callable: "a function",
    Mapping: "a dict",
    Iterable: "a list",
    Iterable[SupportsIndex]: "a list of whole numbers",
    Iterable[float]: "a list of numbers",
    Iterable[str]: "a list of strings",
    Iterable[Iterable[bool]]: "a mask",
    Iterable[Iterable[SupportsIndex] | str]: "a list of (layer, head) pairs or of names such as '5.1'",
    Mapping[str, Positions]: "a dict from names to positions or selectors",
    Tensor: "a tensor",
    np.ndarray: "an array",
    Selection: "a selector",
}


def _in_words(hint: Any) -> str:
    if get_origin(hint) in (Union, UnionType):
        first, *rest = get_args(hint)
        # An edit's field also holds the edit's own parsed form, which no user passes.
        public = [kind for kind in rest if not kind.__module__.startswith("headwalk.edits.")]
        *others, last = dict.fromkeys(map(_in_words, [first, *public]))
        return f"{', '.join(others)} or {last}" if others else last
    kind = get_origin(hint) or hint
    if words := _WORDS.get(hint) or _WORDS.get(kind):
        return words
    name = getattr(kind, "__name__", str(kind))
    return f"an {name}" if name[0] in "AEIOU" else f"a {name}"


def _shown(value: Any) -> str:
    if isinstance(value, str | int | float | list | tuple | set | dict | range | slice | type | None):
        return " ".join(reprlib.repr(value).split())
    return _in_words(type(value))


def _fitting(value: Any, hint: Any, name: str, caller: str) -> Any:
    if is_bearable(value, hint, conf=_INTS_ARE_FLOATS):
        return value
    # Such as a count that came out of an array.
    if isinstance(value, np.number | np.bool_):
        return _fitting(value.item(), hint, name, caller)
    raise ArgumentTypeError(f"In {caller}, {name} takes {_in_words(hint)}, not {_shown(value)}.")


def _with_options_written_out(signature: inspect.Signature) -> inspect.Signature:
    """`**options: Unpack[Options]` as the keywords of that TypedDict, each of which is `Annotated` with its default."""
    parameters = list(signature.parameters.values())
    if not parameters or get_origin(parameters[-1].annotation) is not Unpack:
        return signature
    (options,) = get_args(parameters.pop().annotation)
    for name, annotated in options.__annotations__.items():
        hint, default = get_args(annotated)
        parameters.append(
            inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=hint)
        )
    return signature.replace(parameters=parameters)


def checked(function: F) -> F:
    """Marks a public function or class. An argument that does not fit its annotation is refused in one line, and a
    result keeps the warnings given while it was made.
    """
    if isinstance(function, type):
        function.__init__ = checked(function.__init__)  # type: ignore[misc]
        return function
    declared = inspect.signature(function)
    signature = _with_options_written_out(declared)
    options = [
        signature.parameters[name] for name in signature.parameters.keys() - declared.parameters.keys()
    ]
    defaults = {option.name: option.default for option in options}
    caller = function.__qualname__.removesuffix(".__init__")

    # An annotation may name a class that is still being defined.
    @cache
    def hints() -> dict[str, Any]:
        found = get_type_hints(function) | {option.name: option.annotation for option in options}
        return {
            name: found[name]
            for name, parameter in signature.parameters.items()
            if name in found
            and name not in ("self", "cls")
            and not isinstance(found[name], InitVar)
            and parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
        }

    @wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        try:
            bound = signature.bind(*args, **kwargs)
        except TypeError as error:
            if options:
                raise TypeError(f"{caller}() {error}") from None
            # Python's own message names the function too.
            return function(*args, **kwargs)
        for name, value in bound.arguments.items():
            if name in hints():
                bound.arguments[name] = _fitting(value, hints()[name], name, caller)
        return function(*bound.args, **(defaults | bound.kwargs))

    if options:
        vars(call)["__signature__"] = signature
    return keeping_notes(cast(F, call))


def one_of(value: str, name: str, *choices: str) -> str:
    if value not in choices:
        raise InputError(f"{name} is {' or '.join(map(repr, choices))}, not {value!r}.")
    return value
