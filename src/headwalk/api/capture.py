"""`capture`: keep what is needed to look at a few calls in detail.

While the block is open, a `Recorder` copies each chosen layer's record. When a forward call ends, those become one
`Layers`. The `Run` that the user holds is the list of these, and stands for its one entry if there is only one.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import wraps
from itertools import pairwise
from typing import Any, Concatenate, ParamSpec, SupportsIndex, TypeVar
from weakref import WeakKeyDictionary

from torch import Tensor

from headwalk._typing import Indices, checked
from headwalk.api.layers import Layers
from headwalk.captures import Connection
from headwalk.captures.files import WholeCall
from headwalk.captures.origin import Origin
from headwalk.captures.pictures import placed_pictures
from headwalk.captures.recorder import Recorder
from headwalk.errors import InputError
from headwalk.hosts import Host, find_host
from headwalk.hosts.attachment import Attachment
from headwalk.hosts.finding.norms import outer_norms
from headwalk.hosts.image_layout import placeholder_ids
from headwalk.record import AttentionCall
from headwalk.results.views.explorer import EdgeEffectsResult, Explorer
from headwalk.run.omissions import never_ran
from headwalk.tap import Forward, Hooks, Sublayer

P = ParamSpec("P")
T = TypeVar("T")


class _CallRecorder(Recorder):
    """Keeps each finished call as `Layers`, with the edits that it ran under and the images that it was given."""

    def __init__(self, host: Host, sublayers: list[Sublayer], grad: bool) -> None:
        self.calls: list[Layers] = []
        self._module = host.module
        self._count = host.sublayers[-1].layer + 1
        self._has_towers = sublayers[0].is_tower
        self._is_unbroken = all(later.previous == sublayer.layer for sublayer, later in pairwise(sublayers))
        self._given: dict[str, Any] = {}
        self._edits: WeakKeyDictionary[Forward, tuple[str, ...]] = WeakKeyDictionary()
        super().__init__(sublayers, grad, Origin.of(host))

    def saw_arguments(self, args: tuple, kwargs: dict) -> None:
        """A hook for a model of text and images, whose language model never sees the pixels."""
        if self.is_in_scope:
            self._given = {
                name: kwargs[name] for name in ("pixel_values", "image_grid_thw") if name in kwargs
            }

    def observe(
        self, forward: Forward, sublayer: Sublayer, call: AttentionCall, edits: tuple[str, ...]
    ) -> None:
        super().observe(forward, sublayer, call, edits)
        self._edits[forward] = edits

    def _continues_last_call(self, connections: dict[int, Connection]) -> bool:
        """An encoder's call and its decoder's first one make one call of the model. Towers run in any order."""
        if not self.calls:
            return False
        last = self.calls[-1]
        return max(last) < min(connections) or (self._has_towers and min(last) > max(connections))

    def keep(self, forward: Forward, connections: dict[int, Connection], final: Tensor | None) -> None:
        tokens = connections[min(connections)]._call.tokens
        given = self._given if tokens.patches is None else {"pixel_values": forward.inputs.content}
        pictures = placed_pictures(self._module, given, tokens, tuple(connections))
        count = max(self._count, max(connections) + 1)
        if self._continues_last_call(connections):
            earlier = self.calls.pop()
            connections = dict(sorted({**earlier, **connections}.items()))
            pictures = earlier._whole.pictures + pictures
        whole = WholeCall(count, self._is_unbroken, final, self._edits.pop(forward), pictures)
        self.calls.append(Layers(connections, whole))


def _on_only_call(method: Callable[Concatenate[Layers, P], T]) -> Callable[Concatenate["Run", P], T]:
    """A method of `Layers` as one of `Run`."""

    @wraps(method)
    def forwarded(self: "Run", /, *args: P.args, **kwargs: P.kwargs) -> T:
        return method(self._only_call(f".{method.__name__}()"), *args, **kwargs)

    forwarded.__doc__ = f"`Layers.{method.__name__}` for the block's one forward call."
    return forwarded


class Run(Attachment):
    """What `capture` returns: `run[layer]` after one forward call, `run.calls[i][layer]` after several.

    `run[2:5]` selects layers.
    """

    def __init__(self, host: Host, layers: Indices | None, grad: bool = False) -> None:
        self._recorder = _CallRecorder(host, host.select(layers), grad)
        super().__init__(host, self._recorder)

    @contextmanager
    def _context(self) -> Iterator[None]:
        with super()._context(), Hooks() as hooks:
            for norm in outer_norms(self._host.sublayers[-1]):
                hooks.after(norm, self._recorder.saw_norm)
            if placeholder_ids(self._host.module, ("image",)):
                hooks.before(self._host.module, self._recorder.saw_arguments)
            yield

    @property
    def calls(self) -> list[Layers]:
        self._recorder.catch_up()
        if not self._recorder.calls:
            raise never_ran(self._recorder.unfinished_layers, self._host, self._recorder)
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
    def __getitem__(self, layer: SupportsIndex | slice | list) -> Any:
        return self._only_call(f"[{layer}]")[layer]

    select = _on_only_call(Layers.select)
    to = _on_only_call(Layers.to)
    save = _on_only_call(Layers.save)
    unembed = _on_only_call(Layers.unembed)
    logit_attribution = _on_only_call(Layers.logit_attribution)
    explain_score = _on_only_call(Layers.explain_score)
    rollout = _on_only_call(Layers.rollout)

    def explore(
        self,
        *,
        batch: SupportsIndex = 0,
        tokens: Iterable[str] | None = None,
        effects: EdgeEffectsResult | None = None,
        writes: bool | None = None,
        parts: bool | None = None,
    ) -> Explorer:
        """`Layers.explore` for the block's one forward call."""
        return self._only_call(".explore()").explore(
            batch=batch, tokens=tokens, title=self._host.name, effects=effects, writes=writes, parts=parts
        )

    def __repr__(self) -> str:
        return f"Run(layers={self.layers}, calls={len(self._recorder.calls)})"


@checked
def capture(model: Any, *, layers: Indices | None = None, grad: bool = False) -> Run:
    """Keep q, k, v, z and x for each forward call inside the `with` block, as `Connection` objects.

    Args:
        model: As for `watch`.
        layers: The model's own layer numbers. `None` is all.
        grad: Keep the model's own tensors, not copies, so that `entropy()` and `energy()` carry gradients.
    """
    return Run(find_host(model), layers, grad)
