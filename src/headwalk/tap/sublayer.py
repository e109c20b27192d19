"""A `Sublayer` is one attention layer of a model, as a host has found it.

It knows where that layer's tensors pass. Its `install` puts hooks there through a `Wiring`, and in each forward call
those hooks fill in the layer's `Draft`. A "block" is the module round the attention that also holds its norm and its
skip connection, and a "stack" is the module that runs the blocks in order.
"""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from typing import Any, ClassVar

from torch import Tensor, nn

from headwalk.tap.attaching import Hooks, shadow
from headwalk.tap.draft import Draft
from headwalk.tap.forward import Forward

Arguments = tuple[tuple, dict]


@dataclass(frozen=True, eq=False)
class Wiring:
    """Adds a sublayer's hooks. Each handler runs only in calls that a client cares about, and gets the draft first."""

    hooks: Hooks
    # It may be given a point that each run of the layer passes once. Passing that again begins another run.
    draft: Callable[..., Draft | None]
    # The stack's call that is under way in this thread.
    forward: Callable[[], Forward | None]

    def _handling(self, handle: Callable[..., Any], point: str | None = None) -> Callable[..., Any]:
        def hook(*given: Any) -> Any:
            draft = self.draft(point)
            return None if draft is None else handle(draft, *given)

        return hook

    def before(self, module: nn.Module, handle: Callable[..., Arguments | None], first: bool = False) -> None:
        """`handle(draft, args, kwargs)` may return new arguments."""
        self.hooks.before(module, self._handling(handle), first)

    def entering(self, module: nn.Module, handle: Callable[..., Arguments | None]) -> None:
        """As `before`, for the attention module itself."""
        self.hooks.before(module, self._handling(handle, "entry"))

    def after(self, module: nn.Module, handle: Callable[..., Any]) -> None:
        """`handle(draft, args, output)` may return a new output."""
        self.hooks.after(module, self._handling(handle))

    def around(self, target: Any, method: str, handle: Callable[..., Any], point: str | None = None) -> None:
        """`handle(draft, original, *args, **kwargs)` stands in for the method, which may be a `point` for `draft`."""

        def call(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            draft = self.draft(point)
            if draft is None:
                return original(*args, **kwargs)
            return handle(draft, original, *args, **kwargs)

        self.hooks.enter_context(shadow(target, method, call))


@dataclass(eq=False)
class Sublayer(ABC):
    """One attention module, with the block round it and the stack of blocks that it runs in.

    A `Host` finds them, and each host has its own kinds. The `Tap` calls `install` when the first client attaches,
    `read_projections` and `read_residual` for the first that needs them, and `enter_block` in every forward call.
    """

    # The number that users know it by.
    layer: int
    name: str
    module: nn.Module
    block: nn.Module
    stack: nn.Module
    # The number of the sublayer before this one.
    previous: int | None = None
    # A walk is compared only with that of a sublayer in the same role.
    role: Hashable = None
    # Whether a call may pass it by, unless the user has asked for it by number.
    is_optional: bool = False
    # Whether its stack has inputs of its own, and may run before or after the others, or not at all.
    is_tower: bool = False
    # How often the module has already run in the same forward call. Each run adds `stride` to the layer's number.
    run: int = 0
    stride: int = 0
    # All the hooks that are on it now.
    hooks: list[Hooks] = field(default_factory=list, repr=False)
    _runs: dict[int, "Sublayer"] = field(default_factory=dict, repr=False)
    # A subclass with fields for whatever this kind of sublayer must remember between its hooks.
    draft_type: ClassVar[type[Draft]] = Draft
    # The block's argument for its mask, and the attribute by which it runs itself under gradient checkpointing.
    mask_argument: ClassVar[str]
    checkpointer: ClassVar[str]

    @property
    def key(self) -> Hashable:
        return (self.module, self.run) if self.run else self.module

    @property
    def running_block(self) -> nn.Module:
        """The module that holds the block's parts and runs them, where a library has wrapped it in `block`."""
        return self.block

    @property
    def first_run(self) -> "Sublayer":
        return self._runs.get(0, self)

    def in_run(self, run: int) -> "Sublayer":
        """The layer that this module is when it has already run so many times."""
        first = self.first_run
        if run and run not in self._runs:
            again = copy.copy(first)
            again.layer = first.layer + run * first.stride
            again.name = f"{first.name} (run {run + 1})"
            again.run = run
            again.previous = None
            self._runs.update({0: first, run: again})
        return self._runs[run] if run else first

    @abstractmethod
    def install(self, wiring: Wiring) -> None:
        """Add the hooks that take each call's draft from `start` to `finish`."""

    def read_projections(self, wiring: Wiring) -> None:
        """Add any hooks that are needed only for x and the output."""

    def affine_maps(self) -> Iterator[tuple[Tensor, Tensor]]:
        """The weight and bias of each linear layer that might compute q or k."""
        return iter(())

    def laid_out(self, draft: Draft, state: Tensor) -> Tensor | None:
        """A tensor from inside the block as `[batch, query, d]`. None unless it has one vector for each query."""
        shape = draft.call.attention.visibility.query_real.shape
        # A model may give each head a copy of the state, or flatten the batch.
        state = state[:, :, 0] if state.ndim == 4 and state.shape[:2] == shape else state
        if state.shape[:-1] == shape:
            return state
        if state.ndim > 1 and state.shape[:-1].numel() == shape.numel():
            return state.reshape(*shape, -1)
        return None

    def is_live(self) -> bool:
        """False while the layer runs on a placeholder whose result is thrown away."""
        return True

    @abstractmethod
    def enter_block(self, draft: Draft, args: tuple, kwargs: dict) -> Arguments | None:
        """The block's arguments, if an edit to the residual stream has changed them."""

    def read_residual(self, wiring: Wiring) -> None:
        """Add any hooks that are needed only for the residual stream."""


class AllLayers(list[Sublayer]):
    """A model's layers, as far as they are known before it runs. A client that has these takes any further runs too."""
