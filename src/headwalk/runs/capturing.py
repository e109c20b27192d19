"""`capture`: keep what is needed to look at a few calls in detail."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import fields, replace
from functools import cache, partial
from itertools import pairwise
from typing import Any, SupportsIndex, TypeVar
from weakref import WeakKeyDictionary

import torch
from jaxtyping import Float
from torch import Tensor

from headwalk._typing import Indices, checked
from headwalk.connection import Connection
from headwalk.errors import InputError, MissingKeyError, NotApplicableError, warn
from headwalk.geometry.ov import Factors, OVWeights
from headwalk.hooks import Forward, Observer, Sublayer
from headwalk.hosts import Host, find_host
from headwalk.record import AttentionCall
from headwalk.record.gradients import relaid
from headwalk.runs.attachment import Attachment, never_ran
from headwalk.views.explorer import Explorer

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


def _with_gradients(call: AttentionCall) -> AttentionCall:
    """Hosts hand over views of the model's tensors, and the loss's gradient passes those by."""

    def followed(record: Any, *names: str) -> dict[str, Any]:
        return {
            name: relaid(part, lambda same: same)
            for name in names
            if (part := getattr(record, name)) is not None
        }

    return replace(
        call,
        attention=replace(call.attention, **followed(call.attention, "q", "k")),
        **followed(call, "v", "x"),
    )


def _refuse(reason: str) -> Factors:
    raise NotApplicableError(reason)


class Layers(Mapping[int, Connection]):
    """One forward call's connections, by the model's own layer number."""

    def __init__(self, connections: dict[int, Connection], count: int, is_unbroken: bool) -> None:
        self._connections, self._count, self._is_unbroken = connections, count, is_unbroken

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

    def _cover_one_whole_input(self) -> bool:
        calls = [connection._call for connection in self.values()]
        return not any(c.source_tokens or c.tokens.past or c.tokens is not calls[0].tokens for c in calls)

    @checked
    def rollout(self, *, on: str = "attention", residual: float = 0.5) -> Float[Tensor, "batch query key"]:
        """How much of each token's state after the last captured layer traces back to each before the first.

        After Abnar and Zuidema (2020). Each layer's walk, or with `on="contributions"` its contributions, is
        normalised by row and mixed with `residual` of the identity. It ignores the MLPs, so it is a heuristic.
        """
        if on not in ("attention", "contributions"):
            raise InputError(f"on is 'attention' or 'contributions', not {on!r}.")
        if not 0 <= residual <= 1:
            raise InputError(f"residual is a share between 0 and 1, not {residual}.")
        calls = [connection._call for connection in self.values()]
        if not (self._is_unbroken and self._cover_one_whole_input()):
            raise InputError(
                "A rollout needs consecutive self-attention layers, on a whole input. Choose layers=."
            )
        kept = torch.diag_embed(calls[0].tokens.real.to(calls[0].attention.device, calls[0].attention.dtype))
        rolled = kept
        for connection in self.values():
            step = (connection.walk() if on == "attention" else connection.contributions()).to(kept)
            total = step.sum(-1, keepdim=True)
            rolled = (residual * kept + (1 - residual) * torch.where(total > 0, step / total, kept)) @ rolled
        return rolled

    @checked
    def explore(
        self,
        *,
        batch: SupportsIndex = 0,
        tokens: Iterable[str] | None = None,
        title: str = "headwalk explorer",
    ) -> Explorer:
        """An interactive view of one input of up to 128 tokens. `tokens` replaces the tokenizer's labels."""
        connections = list(self.values())
        if not self._cover_one_whole_input():
            raise InputError(
                "The explorer needs self-attention layers over one whole input. Choose them with layers=."
            )
        return Explorer(connections, *connections[0]._one_input(batch, tokens), title)

    def __repr__(self) -> str:
        return f"Layers({list(self)})"


class _Recorder(Observer):
    """The observer behind `capture`. `observe` keeps each layer's record, and `complete` adds the call to the run."""

    def __init__(
        self, sublayers: list[Sublayer], layer_count: int, grad: bool, tokenizer: Callable[[], Any]
    ) -> None:
        super().__init__(sublayers)
        self.keeps_gradients, self._tokenizer = grad, tokenizer
        self._is_unbroken = all(later.previous == sublayer.layer for sublayer, later in pairwise(sublayers))
        self.calls: list[Layers] = []
        self.unfinished_layers: list[int] = []
        self._layer_count = layer_count
        self._partial: WeakKeyDictionary[Forward, dict[int, Connection]] = WeakKeyDictionary()
        self._weights: dict[int, OVWeights] = {}
        self._qk: dict[int, Factors] = {}

    def begin(self, forward: Forward) -> None:
        forward.require_within_context()
        if forward.inputs.warning:
            warn(forward.inputs.warning)

    def observe(
        self, forward: Forward, sublayer: Sublayer, call: AttentionCall, edits: tuple[str, ...]
    ) -> None:
        if self.keeps_gradients and not call.attention.source.requires_grad and not torch.is_grad_enabled():
            raise InputError(
                f"grad=True, but layer {sublayer.layer} ran under no_grad or reentrant checkpointing."
            )
        kept = _with_gradients(call) if self.keeps_gradients else self._detached(sublayer, call)
        self._partial.setdefault(forward, {})[sublayer.layer] = Connection(
            kept, sublayer.layer, sublayer.name, tokenizer=self._tokenizer
        )

    def _detached(self, sublayer: Sublayer, call: AttentionCall) -> AttentionCall:
        routes = None if call.routes is None else _copied(call.routes)
        call = replace(
            _copied(call),
            attention=_copied(call.attention),
            routes=routes,
            read_qk=self._kept_qk(sublayer, call),
        )
        if call.weights is not None:
            # Weights that share a memo hold the same values, so one copy serves many calls.
            kept = self._weights.get(sublayer.layer)
            if kept is None or kept.memo is not call.weights.memo:
                kept = self._weights[sublayer.layer] = _copied(call.weights)
            call = replace(call, weights=kept)
        return call

    def _kept_qk(self, sublayer: Sublayer, call: AttentionCall) -> Callable[[], Factors]:
        assert call.read_qk is not None
        try:
            new = call.read_qk()
        except NotApplicableError as reason:
            return partial(_refuse, str(reason))
        kept = self._qk.get(sublayer.layer)
        if kept is None or not (torch.equal(kept.A, new.A) and torch.equal(kept.B, new.B)):
            kept = self._qk[sublayer.layer] = new
        return partial(Factors, kept.A, kept.B)

    def complete(self, forward: Forward) -> None:
        connections = self._partial.pop(forward)
        # An encoder's call and its decoder's first one make one call of the model.
        if self.calls and max(self.calls[-1]) < min(connections):
            connections = {**self.calls.pop(), **connections}
        self.calls.append(Layers(connections, self._layer_count, self._is_unbroken))

    def abandon(self, forward: Forward, missing: list[int]) -> None:
        self._partial.pop(forward, None)
        self.unfinished_layers = missing


class Run(Attachment):
    """What `capture` returns: `run[layer]` after one forward call, `run.calls[i][layer]` after several."""

    def __init__(self, host: Host, layers: Indices | None, grad: bool = False) -> None:
        self._recorder = _Recorder(
            host.select(layers), host.sublayers[-1].layer + 1, grad, cache(host.tokenizer)
        )
        super().__init__(host, self._recorder)

    @property
    def calls(self) -> list[Layers]:
        if not self._recorder.calls:
            raise never_ran(self._recorder.unfinished_layers)
        return list(self._recorder.calls)

    @property
    def layers(self) -> list[int]:
        return [sublayer.layer for sublayer in self._recorder.sublayers.values()]

    def __iter__(self) -> Iterator[int]:
        return iter(self.layers)

    def _only_call(self, use: str) -> Layers:
        if len(self.calls) > 1:
            raise InputError(f"The model ran {len(self.calls)} times in the block. Use run.calls[i]{use}.")
        return self.calls[0]

    @checked
    def __getitem__(self, layer: SupportsIndex) -> Connection:
        return self._only_call(f"[{layer}]")[layer]

    def rollout(self, *, on: str = "attention", residual: float = 0.5) -> Float[Tensor, "batch query key"]:
        """`Layers.rollout` for the block's one forward call."""
        return self._only_call(".rollout()").rollout(on=on, residual=residual)

    def explore(self, *, batch: SupportsIndex = 0, tokens: Iterable[str] | None = None) -> Explorer:
        """`Layers.explore` for the block's one forward call."""
        return self._only_call(".explore()").explore(batch=batch, tokens=tokens, title=self._host.name)

    def __repr__(self) -> str:
        return f"Run(layers={self.layers}, calls={len(self._recorder.calls)})"


@checked
def capture(model: Any, *, layers: Indices | None = None, grad: bool = False) -> Run:
    """Keep q, k, v and x for each forward call inside the `with` block, as `Connection` objects.

    Args:
        model: A transformers, nnsight, TransformerLens, PyG or plain torch model.
        layers: The model's own layer numbers. `None` is all.
        grad: Keep the model's own tensors, not copies, so that `entropy()` and `energy()` carry gradients.
    """
    return Run(find_host(model), layers, grad)
