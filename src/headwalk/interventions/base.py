"""What every edit has in common: it is planned once for a model, then asked for a step at each layer."""

import inspect
from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import Any

import torch
from jaxtyping import Bool
from torch import Tensor

from headwalk._typing import Indices
from headwalk.errors import InputError
from headwalk.hosts import Host
from headwalk.hosts.forward import Forward
from headwalk.hosts.site import Site
from headwalk.interventions.choices import Heads
from headwalk.record import AttentionCall, Selection
from headwalk.record.edit_step import EditStep
from headwalk.record.selection import whole_numbers

VALUE_BIASES = "value biases folded"
NORMS = "norms folded"


@dataclass(eq=False)
class Plan:
    """One edit, fitted to one model."""

    edit: "Edit"
    sites: list[Site]
    # By layer; a layer that is absent has all of its heads chosen.
    heads: dict[int, Bool[Tensor, "head"]] = field(default_factory=dict)
    # Whatever else the edit worked out beforehand, by layer.
    prepared: dict[int, Any] = field(default_factory=dict)
    selected_something: bool = False
    # For the protocol, where planning has shown more than the edit's own repr does.
    description: str | None = None


class Edit(ABC):
    @abstractmethod
    def _plan(self, host: Host) -> Plan: ...

    @abstractmethod
    def _step(self, plan: Plan, forward: Forward, layer: int) -> EditStep: ...

    def _changed_by(self) -> tuple[str, ...]:
        """The kinds of weight processing that change what this edit means."""
        return ()


class FixedEdit(Edit):
    """An edit that is a value: immutable, hashable, and printed as it would be written."""

    layers: tuple[int, ...] | None
    heads: Heads | None = None
    queries: Selection | None = None

    def _freeze(self, layers: Indices | None, **fields: Any) -> None:
        if fields.get("heads") is not None:
            fields["heads"] = Heads.parse(fields["heads"])
        if fields.get("queries") is not None:
            fields["queries"] = Selection.parse(fields["queries"], "queries")
        vars(self).update(fields, layers=None if layers is None else whole_numbers(layers, "layers"))

    def __setattr__(self, name: str, value: Any) -> None:
        raise AttributeError(f"{type(self).__name__} is immutable. Make a new one.")

    def __delattr__(self, name: str) -> None:
        self.__setattr__(name, None)

    def _fields(self) -> dict[str, Any]:
        return vars(self)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, FixedEdit) and (type(self), self._fields()) == (type(other), other._fields())

    def __hash__(self) -> int:
        return hash((type(self), *self._fields().values()))

    def __repr__(self) -> str:
        shown = []
        for name, parameter in inspect.signature(type(self)).parameters.items():
            value = self._fields().get(name)
            text = repr(list(value) if isinstance(value, tuple) else value)
            if parameter.kind is not parameter.KEYWORD_ONLY:
                shown.append(text)
            elif value is not None and (value != parameter.default or name == "mode"):
                shown.append(f"{name}={text}")
        return f"{type(self).__name__}({', '.join(shown)})"

    def _plan(self, host: Host) -> Plan:
        sites = host.select(self.layers)
        if self.heads is None:
            return Plan(self, sites)
        heads = self.heads.by_layer(host, sites)
        if not heads:
            raise InputError(f"{self} selects nothing: none of its (layer, head) pairs is in its layers.")
        return Plan(self, [site for site in sites if site.layer in heads], heads)


class PlannedStep(EditStep):
    def __init__(self, plan: Plan, forward: Forward, layer: int) -> None:
        self.edit: Any = plan.edit
        self.plan, self.forward, self.layer = plan, forward, layer

    def head_mask(self, call: AttentionCall) -> Bool[Tensor, "row_head"]:
        heads = self.plan.heads.get(self.layer, torch.ones(1, dtype=torch.bool, device="cpu"))
        if len(heads) not in (1, call.attention.shape[1]):
            raise InputError(
                f"Layer {self.layer} runs {call.attention.shape[1]} heads, where its config gives {len(heads)}."
            )
        return heads

    def rows(self, call: AttentionCall) -> Bool[Tensor, "batch row_head query"]:
        """On the CPU: the chosen queries of the chosen heads."""
        tokens, queries = call.tokens, self.edit.queries
        if queries is not None:
            queries.require_in_range(tokens)
        chosen = tokens.real if queries is None else queries.resolve(tokens)
        return chosen[:, None, tokens.past :] & self.head_mask(call)[:, None]

    def note(self, selected: bool | Tensor) -> bool:
        """Whether this step has anything to do. An edit that never has is an error."""
        selected = bool(selected.any() if isinstance(selected, Tensor) else selected)
        self.plan.selected_something |= selected
        return selected


def one_of(value: str, name: str, *choices: str) -> str:
    if value not in choices:
        raise InputError(f"{name} is {' or '.join(map(repr, choices))}, not {value!r}.")
    return value
