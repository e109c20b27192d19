"""One attention layer of a model. Each host has its own kinds."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Protocol, runtime_checkable

from torch import Tensor, nn

from headwalk.hosts.hooks import Hooks, hidden_state, with_hidden_state
from headwalk.hosts.visit import Visit


@runtime_checkable
class Visits(Protocol):
    def visit(self, site: Any) -> Visit | None:
        """The call of this layer that is under way in this thread, if any block cares about it."""


@dataclass(eq=False)
class Site(ABC):
    """One attention layer of a model."""

    layer: int
    name: str
    module: nn.Module
    block: nn.Module
    stack: nn.Module
    # The layer number of the attention layer before this one.
    previous: int | None = None
    # Whether it is the last of a stack that might then run its layers again.
    may_loop_back: bool = False

    @abstractmethod
    def install(self, tap: Visits, hooks: Hooks) -> None:
        """Add the hooks that fill in `tap.visit(self)`."""

    def affine_maps(self) -> Iterator[tuple[Tensor, Tensor]]:
        """The weight and bias of each linear layer that might compute q or k."""
        return iter(())

    def is_live(self) -> bool:
        """False while the layer runs on a placeholder whose result is thrown away."""
        return True

    def enter_block(self, visit: Visit, args: tuple, kwargs: dict) -> tuple[tuple, dict] | None:
        """The block's arguments, if an edit to the residual stream has changed them."""
        state = hidden_state(args, kwargs)
        edited = visit.edit_state("residual", state)
        return None if edited is state or edited is None else with_hidden_state(args, kwargs, edited)

    def read_residual(self, tap: Visits, hooks: Hooks) -> None:
        # The first part to run gets the stream after any edit to the block's input.
        def read(args: tuple, kwargs: dict) -> None:
            if (visit := tap.visit(self)) is not None and visit.residual is None:
                visit.residual = hidden_state(args, kwargs)

        for part in getattr(self.block, "original_component", self.block).children():
            hooks.before(part, read, first=True)
