"""Sites whose projections are linear modules, to be told apart on first use."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

from torch import Tensor, nn

from headwalk.errors import NotApplicableError
from headwalk.geometry.ov import OVWeights
from headwalk.hosts.hooks import Hooks, hidden_state, with_hidden_state
from headwalk.hosts.projections import Projections, find_projections, input_width, linears
from headwalk.hosts.site import Site, Visits
from headwalk.hosts.visit import Visit
from headwalk.hosts.weights import affine_weights

_PROJECTIONS: WeakKeyDictionary[nn.Module, Projections] = WeakKeyDictionary()


def find_cache(args: tuple, kwargs: dict) -> Any:
    return next((value for value in (*args, *kwargs.values()) if hasattr(value, "get_seq_length")), None)


@dataclass(eq=False)
class LinearSite(Site):
    # Where BERT-like models keep the output projection: after the attention module, in its parent.
    parent: nn.Module | None = None
    candidates: list[nn.Module] = field(default_factory=list)

    def install(self, tap: Visits, hooks: Hooks) -> None:
        own = list(linears(self.module))
        nearby = list(linears(self.parent)) if self.parent is not None and own else []
        self.candidates = own + (nearby[nearby.index(own[-1]) + 1 :][:1] if nearby else [])
        hooks.before(self.module, partial(self._enter, tap))
        for linear in self.candidates:
            hooks.after(linear, partial(self._after_linear, tap, linear))

    def _enter(self, tap: Visits, args: tuple, kwargs: dict) -> tuple[tuple, dict] | None:
        visit, x = tap.visit(self), hidden_state(args, kwargs)
        if visit is None or x is None:
            return None
        visit.forward.saw_cache(find_cache(args, kwargs))
        sources = (kwargs.get(name) for name in ("key_value_states", "encoder_hidden_states"))
        visit.scratch["source"] = next((source for source in sources if isinstance(source, Tensor)), None)
        edited = visit.edit_state("attention_input", x)
        return None if edited is x else with_hidden_state(args, kwargs, edited)

    def _after_linear(self, tap: Visits, linear: nn.Module, args: tuple, output: Tensor) -> None:
        if (visit := tap.visit(self)) is None:
            return
        if visit.call is None:
            visit.scratch.setdefault("inputs", {})[linear] = args[0] if args else None
            visit.scratch.setdefault("outputs", {})[linear] = output
        elif input_width(linear) == visit.call.attention.shape[1] * visit.call.v.shape[3]:
            visit.finish(output)

    def affine_maps(self) -> Iterator[tuple[Tensor, Tensor]]:
        return (affine_weights(linear) for linear in linears(self.module))

    def read_values(self, visit: Visit, v: Tensor, heads: int, queries: int) -> tuple[Tensor, OVWeights]:
        inputs, outputs = visit.scratch.pop("inputs", {}), visit.scratch.pop("outputs", {})
        projections = _PROJECTIONS.get(self.module)
        source = visit.scratch.get("source")
        # Cross-attention computes its values once, and then reads them from the cache.
        is_current = projections is not None and (projections.value in outputs or source is not None)
        if projections is None or not is_current or projections.output not in self.candidates:
            projections = _PROJECTIONS[self.module] = find_projections(outputs, self.candidates, v, heads)
        x = inputs.get(projections.value, source)
        if x is None or len(x) != len(v) or x.shape[1:-2].numel() != 1 or x.shape[-2] > v.shape[2]:
            raise NotApplicableError("the input of its value projection is not one vector per token")
        # Latent attention projects every cached token again.
        x = x.flatten(1, -2)
        x = x[:, -queries:] if source is None and x.shape[1] > queries else x
        return x, projections.read(v.shape[1], heads, v.shape[3])
