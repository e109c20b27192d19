"""`capture`: keep what is needed to look at a few calls in detail."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import fields, replace
from functools import partial
from typing import Any, SupportsIndex, TypeVar
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from headwalk._typing import Indices, checked
from headwalk.connection import Connection
from headwalk.errors import InputError, MissingKeyError, NotApplicableError, warn
from headwalk.geometry.factored import Factored
from headwalk.geometry.ov import OVWeights
from headwalk.hosts import Host, find_host
from headwalk.hosts.forward import Forward
from headwalk.hosts.tap import Observer, Site
from headwalk.record import AttentionCall
from headwalk.runs.block import Block, never_ran

T = TypeVar("T")


def _copied(record: T) -> T:
    """The model, a cache or an optimiser may go on to overwrite the tensors that a record points to."""
    tensors = {f.name: getattr(record, f.name) for f in fields(record)}  # type: ignore[arg-type]
    copies = {name: _copy(value) for name, value in tensors.items() if isinstance(value, Tensor)}
    return replace(record, **copies)  # type: ignore[type-var]


def _copy(tensor: Tensor) -> Tensor:
    # A broadcast mask stays a broadcast.
    compact = tensor[tuple(slice(0, 1) if stride == 0 else slice(None) for stride in tensor.stride())]
    return compact.detach().clone().expand(tensor.shape)


def _refuse(reason: str) -> Factored:
    raise NotApplicableError(reason)


class Layers(Mapping[int, Connection]):
    """One forward call's connections, by the model's own layer number."""

    def __init__(self, connections: dict[int, Connection], count: int) -> None:
        self._connections, self._count = connections, count

    def __getitem__(self, layer: SupportsIndex) -> Connection:
        number = layer.__index__()
        try:
            return self._connections[number + self._count if number < 0 else number]
        except KeyError:
            raise MissingKeyError(f"Layer {number} was not captured; these were: {list(self)}.") from None

    def __iter__(self) -> Iterator[int]:
        return iter(self._connections)

    def __len__(self) -> int:
        return len(self._connections)

    def __repr__(self) -> str:
        return f"Layers({list(self)})"


class _Recorder(Observer):
    def __init__(self, sites: list[Site], layer_count: int) -> None:
        super().__init__(sites)
        self.calls: list[Layers] = []
        self.unfinished_layers: list[int] = []
        self._layer_count = layer_count
        self._partial: WeakKeyDictionary[Forward, dict[int, Connection]] = WeakKeyDictionary()
        self._weights: dict[int, OVWeights] = {}
        self._qk: dict[int, Factored] = {}

    def begin(self, forward: Forward) -> None:
        forward.require_within_context()
        if forward.inputs.warning:
            warn(forward.inputs.warning)

    def observe(self, forward: Forward, site: Site, call: AttentionCall, edits: tuple[str, ...]) -> None:
        routes = None if call.routes is None else _copied(call.routes)
        call = replace(
            _copied(call), attention=_copied(call.attention), routes=routes, read_qk=self._kept_qk(site, call)
        )
        if call.weights is not None:
            # Weights that share a memo hold the same values, so one copy serves many calls.
            kept = self._weights.get(site.layer)
            if kept is None or kept.memo is not call.weights.memo:
                kept = self._weights[site.layer] = _copied(call.weights)
            call = replace(call, weights=kept)
        self._partial.setdefault(forward, {})[site.layer] = Connection(call, site.layer, site.name)

    def _kept_qk(self, site: Site, call: AttentionCall) -> Callable[[], Factored]:
        assert call.read_qk is not None
        try:
            new = call.read_qk()
        except NotApplicableError as reason:
            return partial(_refuse, str(reason))
        kept = self._qk.get(site.layer)
        if kept is None or not (torch.equal(kept.A, new.A) and torch.equal(kept.B, new.B)):
            kept = self._qk[site.layer] = new
        return partial(Factored, kept.A, kept.B)

    def complete(self, forward: Forward) -> None:
        self.calls.append(Layers(self._partial.pop(forward), self._layer_count))

    def abandon(self, forward: Forward, missing: list[int]) -> None:
        self._partial.pop(forward, None)
        self.unfinished_layers = missing


class Run(Block):
    """What `capture` returns: `run[layer]` after one forward call, `run.calls[i][layer]` after several."""

    def __init__(self, host: Host, layers: Indices | None) -> None:
        self._recorder = _Recorder(host.select(layers), host.sites[-1].layer + 1)
        super().__init__(host, self._recorder)

    @property
    def calls(self) -> list[Layers]:
        if not self._recorder.calls:
            raise never_ran(self._recorder.unfinished_layers)
        return list(self._recorder.calls)

    @property
    def layers(self) -> list[int]:
        return [site.layer for site in self._recorder.sites.values()]

    def __iter__(self) -> Iterator[int]:
        return iter(self.layers)

    @checked
    def __getitem__(self, layer: SupportsIndex) -> Connection:
        if len(self.calls) > 1:
            raise InputError(
                f"The model ran {len(self.calls)} times in the block. Use run.calls[i][{layer}]."
            )
        return self.calls[0][layer]

    def __repr__(self) -> str:
        return f"Run(layers={self.layers}, calls={len(self._recorder.calls)})"


@checked
def capture(model: Any, *, layers: Indices | None = None) -> Run:
    """Keep q, k, v and x for each forward call inside the `with` block, as `Connection` objects.

    Args:
        model: A transformers, nnsight or TransformerLens model.
        layers: The model's own layer numbers. `None` is all.
    """
    return Run(find_host(model), layers)
