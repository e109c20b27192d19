"""`capture`: keep what is needed to look at a few calls in detail."""

from collections.abc import Iterable, Iterator, Mapping
from functools import cache, partial
from itertools import pairwise
from typing import Any, SupportsIndex

import torch
from jaxtyping import Float
from torch import Tensor

from headwalk._typing import Indices, checked
from headwalk.connection import Connection
from headwalk.errors import InputError, MissingKeyError
from headwalk.hosts import Host, find_host
from headwalk.runs.attachment import Attachment, never_ran
from headwalk.runs.recorder import Recorder
from headwalk.views.explorer import Explorer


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


def _add_call(calls: list[Layers], count: int, is_unbroken: bool, connections: dict[int, Connection]) -> None:
    # An encoder's call and its decoder's first one make one call of the model.
    if calls and max(calls[-1]) < min(connections):
        connections = {**calls.pop(), **connections}
    calls.append(Layers(connections, count, is_unbroken))


class Run(Attachment):
    """What `capture` returns: `run[layer]` after one forward call, `run.calls[i][layer]` after several."""

    def __init__(self, host: Host, layers: Indices | None, grad: bool = False) -> None:
        sublayers = host.select(layers)
        is_unbroken = all(later.previous == sublayer.layer for sublayer, later in pairwise(sublayers))
        self._calls: list[Layers] = []
        add_call = partial(_add_call, self._calls, host.sublayers[-1].layer + 1, is_unbroken)
        self._recorder = Recorder(sublayers, grad, cache(host.tokenizer), add_call)
        super().__init__(host, self._recorder)

    @property
    def calls(self) -> list[Layers]:
        self._recorder.catch_up()
        if not self._calls:
            raise never_ran(self._recorder.unfinished_layers)
        return list(self._calls)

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
        return f"Run(layers={self.layers}, calls={len(self._calls)})"


@checked
def capture(model: Any, *, layers: Indices | None = None, grad: bool = False) -> Run:
    """Keep q, k, v and x for each forward call inside the `with` block, as `Connection` objects.

    Args:
        model: A transformers, nnsight, TransformerLens, PyG or plain torch model.
        layers: The model's own layer numbers. `None` is all.
        grad: Keep the model's own tensors, not copies, so that `entropy()` and `energy()` carry gradients.
    """
    return Run(find_host(model), layers, grad)
