"""Sublayers whose projections are linear modules, to be told apart on first use."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary, ref

from torch import Tensor, nn

from headwalk.errors import NotApplicableError
from headwalk.geometry.ov import OVWeights
from headwalk.hooks import Arguments, CallBuilder, Sublayer, Wiring, hidden_state, with_hidden_state
from headwalk.hosts.discovery import paths_to
from headwalk.hosts.projections import Layout, Projections, find_projections, input_width, linears
from headwalk.hosts.weights import affine_weights

# Weak all through: an attached projection's hooks lead back to the key, and would keep a dropped model alive.
_PROJECTIONS: WeakKeyDictionary[nn.Module, tuple[ref[nn.Module], Layout, ref[nn.Module]]] = (
    WeakKeyDictionary()
)


def _remembered(module: nn.Module) -> Projections | None:
    if (found := _PROJECTIONS.get(module)) is None:
        return None
    value, layout, output = found[0](), found[1], found[2]()
    return None if value is None or output is None else Projections(value, layout, output)


def find_cache(args: tuple, kwargs: dict) -> Any:
    return next((value for value in (*args, *kwargs.values()) if hasattr(value, "get_seq_length")), None)


@dataclass(eq=False)
class LinearBuilder(CallBuilder):
    # In cross-attention, the states that the keys come from.
    source: Tensor | None = None
    # What each linear layer took and gave before the attention function was called.
    inputs: dict[nn.Module, Tensor | None] = field(default_factory=dict)
    outputs: dict[nn.Module, Tensor] = field(default_factory=dict)


@dataclass(eq=False)
class LinearSublayer(Sublayer):
    """Notes what each linear module takes and gives. A subclass sees the attention itself, and opens the record."""

    builder_type = LinearBuilder
    # Where BERT-like models keep the output projection: after the attention module, in its parent.
    parent: nn.Module | None = None
    candidates: list[nn.Module] = field(default_factory=list)

    def install(self, wiring: Wiring) -> None:
        own = list(linears(self.module))
        nearby = list(linears(self.parent)) if self.parent is not None and own else []
        self.candidates = own + (nearby[nearby.index(own[-1]) + 1 :][:1] if nearby else [])
        wiring.before(self.module, self._enter)
        for linear in self.candidates:
            wiring.after(linear, partial(self._after_linear, linear))

    def _enter(self, builder: LinearBuilder, args: tuple, kwargs: dict) -> Arguments | None:
        if (x := hidden_state(args, kwargs)) is None:
            return None
        builder.forward.saw_cache(find_cache(args, kwargs))
        sources = (kwargs.get(name) for name in ("key_value_states", "encoder_hidden_states"))
        builder.source = next((source for source in sources if isinstance(source, Tensor)), None)
        edited = builder.edit_state("x", x)
        return None if edited is x else with_hidden_state(args, kwargs, edited)

    def _after_linear(self, linear: nn.Module, builder: LinearBuilder, args: tuple, output: Tensor) -> None:
        if builder.call is not None:
            if input_width(linear) == builder.call.attention.shape[1] * builder.call.v.shape[3]:
                builder.finish(output)
        elif builder.needs_weights:
            builder.inputs[linear], builder.outputs[linear] = args[0] if args else None, output

    def affine_maps(self) -> Iterator[tuple[Tensor, Tensor]]:
        return (affine_weights(linear) for linear in linears(self.module))

    def read_values(
        self, builder: LinearBuilder, v: Tensor, heads: int, queries: int
    ) -> tuple[Tensor, Callable[[], OVWeights]]:
        inputs, outputs, builder.inputs, builder.outputs = builder.inputs, builder.outputs, {}, {}
        projections, source = _remembered(self.module), builder.source
        # Cross-attention computes its values once, and then reads them from the cache.
        is_current = projections is not None and (projections.value in outputs or source is not None)
        if projections is None or not is_current or projections.output not in self.candidates:
            projections = find_projections(outputs, self.candidates, v, heads)
            _PROJECTIONS[self.module] = ref(projections.value), projections.layout, ref(projections.output)
        x = inputs.get(projections.value, source)
        if x is None or len(x) != len(v) or x.shape[1:-2].numel() != 1 or x.shape[-2] > v.shape[2]:
            raise NotApplicableError("the input of its value projection is not one vector per token")
        # Latent attention projects every cached token again.
        x = x.flatten(1, -2)
        x = x[:, -queries:] if source is None and x.shape[1] > queries else x
        return x, partial(projections.read, v.shape[1], heads, v.shape[3])


def find_sublayers(
    root: nn.Module,
    classify: Callable[[nn.Module], type[Sublayer] | None],
    is_stack: Callable[[nn.Module], bool],
) -> list[Sublayer]:
    """A sublayer's stack is the innermost whole model round it, and its block the innermost list entry."""
    sublayers = []
    for path in paths_to(root, classify):
        modules = [module for _, module in path]
        top = max((depth for depth, module in enumerate(modules[:-1]) if is_stack(module)), default=0)
        entries = [
            d for d in range(top + 1, len(path)) if isinstance(modules[d - 1], nn.ModuleList | nn.Sequential)
        ]
        if not entries or modules[entries[-1]] is modules[-1]:
            continue
        index = path[entries[0]][0]
        kind = classify(modules[-1])
        assert kind is not None
        name = ".".join(name for name, _ in path[1:] if name != "_original_component")
        sublayer = kind(
            int(index) if index.isdigit() else 0, name, modules[-1], modules[entries[-1]], modules[top]
        )
        if isinstance(sublayer, LinearSublayer):
            sublayer.parent = modules[-2]
        sublayers.append(sublayer)
    return sublayers
