"""Cuts, joins and copies any record by the names of its axes.

A record is a dataclass whose tensors are annotated with their axes, such as `Float[Tensor, "batch head query d_key"]`.
It may hold other records, and tuples of tensors or records. The annotations are read once for each class, and are all
that `take`, `cat`, `map_tensors` and a saved capture go by. So a new field needs only its own line, and a tensor that
does not name its axes is refused.

These names mean the same in every record. Any other, such as `head`, is the class's own affair.

    batch       the rows of the batch. It comes first, and with at least one of the six below
    query       the rows of the attention pattern, which may be only a choice of the new tokens
    key         its columns
    new         the tokens that this forward call added
    pos         the tokens that W_V read: the new ones or, in cross-attention, the keys
    scaled_key  the newest keys, as many as have a value scale
    slot        all tokens so far, with those that a cache holds or has dropped
    edge        the edges of a sparse layer, for all inputs together
"""

from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import fields, is_dataclass
from functools import cache, partial
from types import MappingProxyType, NoneType, UnionType
from typing import Annotated, Any, NamedTuple, TypeVar, Union, get_args, get_origin, get_type_hints

import torch
from torch import Tensor
from torch.nn.functional import pad

from headwalk.record.autograd import relaid
from headwalk.record.tables import TokenIndex, gathered, selected

T = TypeVar("T")
Axes = tuple[str, ...]
# Given a tensor, the name of its field and its axes.
Change = Callable[[Tensor, str, Axes], Tensor]
Indices = Mapping[str, TokenIndex | Tensor | slice]
# By class, what to do with the inner records that are more than their tensors, such as a band of visible keys.
Handlers = Mapping[type, Callable[[Any], Any]]

TOKEN_AXES = ("query", "key", "new", "pos", "scaled_key", "slot")
_NO_HANDLERS: Handlers = MappingProxyType({})
_PLAIN = (NoneType, bool, int, float, str, ...)
# By the ids of some tensors: those tensors, which keeps the ids theirs, and the result of joining them.
_JOINED: ContextVar[dict[tuple[int, ...], tuple[Any, Tensor]] | None] = ContextVar("joined", default=None)
_UNSAVED = "serves only a running call"
# Marks a field that a saved capture leaves out. So it does any function, dict or other object that JSON cannot hold.
Unsaved = Annotated[T, _UNSAVED]


class Field(NamedTuple):
    """What one annotation declares."""

    name: str
    # The axes of its tensor, or of each tensor in its tuple.
    axes: tuple[Axes, ...]
    # The classes of the records that it may hold.
    records: tuple[type, ...]
    is_saved: bool


def _mentioned(hint: Any) -> Iterator[Any]:
    """The types and marks that an annotation is made of."""
    origin = get_origin(hint)
    if origin not in (Union, UnionType, Annotated, tuple):
        yield origin or hint
    if origin is not Callable:
        for argument in get_args(hint):
            yield from _mentioned(argument)


def _is_record(kind: Any) -> bool:
    return is_dataclass(kind) or hasattr(kind, "_fields")


def _read_field(owner: type, name: str, hint: Any) -> Field:
    kinds = list(_mentioned(hint))
    tensors = [kind for kind in kinds if getattr(kind, "array_type", None) is Tensor]
    records = [kind for kind in kinds if _is_record(kind)]
    axes = tuple(tuple(kind.dim_str.replace("#", "").split()) for kind in tensors)
    where = f"{owner.__name__}.{name}"
    if (
        hint is Any
        or Tensor in kinds
        or any("*" in kind.dim_str or "..." in kind.dim_str for kind in tensors)
    ):
        raise TypeError(f'{where} must name each of its axes, as in Float[Tensor, "batch query d"].')
    if (tensors or records) and (list in kinds or dict in kinds):
        raise TypeError(
            f"{where} keeps tensors in a list or a dict, where they would be missed. Use a tuple."
        )
    for names in axes:
        if "batch" in names and (names[0] != "batch" or set(TOKEN_AXES).isdisjoint(names)):
            raise TypeError(f"{where} must have batch first, and one of the axes {', '.join(TOKEN_AXES)}.")
    is_saved = all(kind in (*_PLAIN, *tensors, *records) for kind in kinds)
    return Field(name, axes, tuple(records), is_saved)


@cache
def declared(kind: Any) -> tuple[Field, ...]:
    """The fields that a record is built from. Those with `init=False` are caches, which a copy starts afresh."""
    hints = get_type_hints(kind, include_extras=True)
    names = [field.name for field in fields(kind) if field.init] if is_dataclass(kind) else kind._fields
    return tuple(_read_field(kind, name, hints[name]) for name in names)


def records_within(*kinds: type) -> set[type]:
    """These classes, and those of all the records that they may hold at any depth."""
    found, waiting = set(), list(kinds)
    while waiting:
        if (kind := waiting.pop()) not in found:
            found.add(kind)
            waiting += [inner for field in declared(kind) for inner in field.records]
    return found


@cache
def fields_along(kind: Any, along: Axes) -> tuple[Field, ...]:
    """The fields that lead to a tensor with one of these axes, or to any tensor if none is named."""

    def leads_there(field: Field) -> bool:
        inner_fields = [inner for record in records_within(*field.records) for inner in declared(record)]
        return any(_has_any(axes, along) for each in (field, *inner_fields) for axes in each.axes)

    return tuple(filter(leads_there, declared(kind)))


def _has_any(axes: Axes, along: Axes) -> bool:
    return not along or not set(along).isdisjoint(axes)


def as_it_is(record: T) -> T:
    """The handler for an inner record that is to be left alone."""
    return record


def map_tensors(
    record: T, change: Change, along: Axes = (), handlers: Handlers = _NO_HANDLERS, **given: Any
) -> T:
    """The record with `change` of each tensor that has one of the axes `along`, or of every tensor.

    `given` are new values for some of its own fields. An inner record that nothing changes stays the same object, and
    so keeps what it has cached.
    """
    kind: Any = record.__class__
    for field in fields_along(kind, along):
        old = getattr(record, field.name)
        if old is None or field.name in given or (old.__class__ is tuple and not old):
            continue
        if (new := _mapped(old, field, 0, change, along, handlers)) is not old:
            given[field.name] = new
    if not given:
        return record
    values = {field.name: getattr(record, field.name) for field in declared(kind)}
    return kind(**values | given)


def _mapped(value: Any, field: Field, place: int, change: Change, along: Axes, handlers: Handlers) -> Any:
    kind = value.__class__
    if kind in handlers:
        return handlers[kind](value)
    if kind is tuple:
        return tuple(_mapped(item, field, n, change, along, handlers) for n, item in enumerate(value))
    if isinstance(value, Tensor):
        return change(value, field.name, field.axes[place % len(field.axes)])
    return map_tensors(value, change, along, handlers) if isinstance(value, field.records) else value


def take(
    record: T,
    indices: Indices,
    handlers: Handlers = _NO_HANDLERS,
    keeps_gradients: bool = False,
    **given: Any,
) -> T:
    """The record with each named axis indexed, in every tensor that has it.

    A slice or a tensor of numbers picks the same entries for all inputs. A `TokenIndex` picks each input's own. With
    `keeps_gradients`, `retain_grad()` on a result gives the gradient of the values that it was taken from.
    """

    def change(table: Tensor, name: str, axes: Axes) -> Tensor:
        if keeps_gradients and table.requires_grad:
            return relaid(table, partial(taken, axes=axes, indices=indices))
        return taken(table, axes, indices)

    return map_tensors(record, change, tuple(indices), handlers, **given)


def taken(table: Tensor, axes: Axes, indices: Indices) -> Tensor:
    """`take` for one tensor."""
    by_token = {}
    for dim, axis in enumerate(axes):
        if axis not in indices:
            continue
        index = indices[axis]
        if isinstance(index, TokenIndex):
            by_token[dim] = index
        else:
            table = selected(table, dim, index)
    return gathered(table, by_token) if by_token else table


@contextmanager
def sharing_joins() -> Iterator[None]:
    """While open, tensors that have been laid end to end once are not copied again. Nobody may write to the result."""
    token = _JOINED.set({})
    try:
        yield
    finally:
        _JOINED.reset(token)


def end_to_end(tables: Sequence[Any], dim: int = 0) -> Any:
    """As `torch.cat`, but the tables may all be None, and a single one is not copied."""
    if len(tables) == 1 or tables[0] is None:
        return tables[0]
    if (known := _JOINED.get()) is None:
        return torch.cat(list(tables), dim)
    key = dim, *map(id, tables)
    if key not in known:
        known[key] = tables, torch.cat(list(tables), dim)
    return known[key][1]


def cat(records: Sequence[T], *along: str, key_margins: Sequence[tuple[int, int]] = (), **given: Any) -> T:
    """Records of one class, joined on whichever of the axes `along` each tensor has.

    They must agree in all else: a tensor with none of those axes has to be the same object in each. Where they see
    different keys, `key_margins` says how many zeros go before and after each one's, in the tensors that are joined.
    `given` are the values of fields that are not to be joined.
    """
    kind: Any = records[0].__class__
    for field in declared(kind):
        if field.name not in given:
            values = [getattr(record, field.name) for record in records]
            given[field.name] = _joined(values, field, 0, along, key_margins)
    return kind(**given)


def layout_for_cat(record: Any, along: str, same: Container[str] = (), but: Container[str] = ()) -> list[Any]:
    """Equal for records of the same sizes that `cat` can join, while they live.

    The fields named in `same` must be the same objects, at any depth. Those of its own in `but` are left out.
    """
    layout: list[Any] = []
    for field in declared(record.__class__):
        value = getattr(record, field.name)
        if value is not None and field.name not in but:
            layout += field.name, _layout(value, field, 0, along, same)
    return layout


def _layout(value: Any, field: Field, place: int, along: str, same: Container[str]) -> Any:
    kind = value.__class__
    if kind in _PLAIN:
        return value
    if kind is tuple:
        return value and [_layout(item, field, n, along, same) for n, item in enumerate(value)]
    if kind in field.records and field.name not in same:
        return kind, layout_for_cat(value, along, same)
    if field.axes and along in field.axes[place % len(field.axes)]:
        return value.shape, value.dtype, value.device
    return id(value)


def _joined(
    values: Sequence[Any], field: Field, place: int, along: Axes, key_margins: Sequence[tuple[int, int]]
) -> Any:
    first = values[0]
    kind = first.__class__
    is_one_object = len(set(map(id, values))) == 1
    if is_one_object and first is None:
        return None
    if isinstance(first, Tensor) and NoneType not in map(type, values):
        axes = field.axes[place % len(field.axes)]
        if _has_any(axes, along):
            return _joined_tensors(values, axes, along, key_margins)
    elif len(set(map(type, values))) == 1:
        if isinstance(first, field.records):
            if not is_one_object or fields_along(kind, along):
                return cat(values, *along, key_margins=key_margins)
        elif isinstance(first, tuple) and len(set(map(len, values))) == 1:
            items = enumerate(zip(*values, strict=True))
            return tuple(_joined(item, field, n, along, key_margins) for n, item in items)
        elif isinstance(first, int | float | str | range) and len(set(values)) == 1:
            return first
    if is_one_object:
        return first
    raise ValueError(f"Records that differ in {field.name} cannot be joined along {' and '.join(along)}.")


def _joined_tensors(
    tables: Sequence[Tensor], axes: Axes, along: Axes, key_margins: Sequence[tuple[int, int]]
) -> Tensor:
    if key_margins and "key" in axes:
        later_axes = (0, 0) * (len(axes) - 1 - axes.index("key"))
        tables = [
            pad(table, later_axes + margins) for table, margins in zip(tables, key_margins, strict=True)
        ]
    return end_to_end(tables, min(axes.index(axis) for axis in along if axis in axes))


def as_saved(value: Any) -> Any:
    """A record as it would come back from a file: without whatever serves only a running call."""
    kind = value.__class__
    if kind is tuple:
        return tuple(map(as_saved, value))
    if not is_dataclass(value):
        return value
    saved = {}
    for field in declared(kind):
        if field.is_saved:
            part = getattr(value, field.name)
            saved[field.name] = as_saved(part) if field.records else part
    return kind(**saved)
