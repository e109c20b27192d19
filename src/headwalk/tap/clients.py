"""What a tap serves. An `Observer` reads each layer's record, and an `Editor` changes it.

Each `hw.watch`, `hw.capture`, `hw.intervene` or `hw.attach` is one such client. A client names the sublayers that it
wants, and acts only on the forward calls of its own scope, which is usually the thread that attached it.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from torch import nn

from headwalk.errors import HeadwalkError, warn
from headwalk.record import AttentionCall, Tokens
from headwalk.tap.draft import LayerEdit
from headwalk.tap.forward import Forward
from headwalk.tap.sublayer import AllLayers, Sublayer
from headwalk.tap.threads import current_scope, in_side_run

if TYPE_CHECKING:
    from headwalk.tap.queue import Queue


class ForwardStopped(Exception):
    """Ends a forward call whose remaining layers nobody needs."""


class Client:
    """A `with` block or an attached handle, as the `Tap` sees it. It acts on its own sublayers, within its scope."""

    # Whether its records need x, the weights and the output; and the residual stream. Each takes more hooks.
    needs_weights = needs_residual = True

    def __init__(self, sublayers: list[Sublayer]) -> None:
        self.sublayers = {sublayer.key: sublayer for sublayer in sublayers}
        self.takes_all = isinstance(sublayers, AllLayers)
        # Those that a forward call need not run.
        self.optional_keys = {s.key for s in sublayers if s.is_optional} if self.takes_all else set()
        # The layers that were called on their own, outside any call of the model.
        self.strays: set[str] = set()
        # The stacks whose forward calls it has taken part in.
        self.stacks_begun: set[nn.Module] = set()
        # For each stack, the histories of the caches that it knew when it was detached, to go on with them later.
        self.histories: dict[nn.Module, Any] = {}
        # None is every thread.
        self.scope: Hashable = current_scope()
        self.missed_other_thread = False
        # Its host's, which may have to be loaded first.
        self.tokenizer: Callable[[], Any] = lambda: None
        # Kept alive for as long as this client is attached.
        self.owner: object = None
        # The queues that may hold entries for it, oldest first.
        self.queues: dict[Queue, None] = {}
        # From a check that could be read only after its forward call had been stopped.
        self.late_error: HeadwalkError | None = None

    def offer(self, again: Sublayer) -> None:
        """One of its modules is about to run again, as a layer that it does not have."""
        if self.takes_all:
            self.add_run(again)

    def add_run(self, again: Sublayer) -> None:
        # New objects, since other threads may be reading these.
        self.optional_keys = self.optional_keys | {again.key}
        self.sublayers = {s.key: s for s in sorted([*self.sublayers.values(), again], key=lambda s: s.layer)}

    def catch_up(self) -> None:
        """Call this before reading any result."""
        for queue in list(self.queues):
            queue.flush()

    @property
    def is_in_scope(self) -> bool:
        if self.scope is None:
            return not in_side_run()
        return self.scope == current_scope()

    @contextmanager
    def named_in_errors(self) -> Iterator[None]:
        """The user may have forgotten a handle, and would not know why a plain call of the model fails."""
        try:
            yield
        except HeadwalkError as error:
            if self.owner is not None:
                error.add_note(
                    f"This comes from {self.owner}, left by hw.attach. hw.detach(model) removes it."
                )
            raise

    def note(self, message: str) -> None:
        warn(message)

    def begin(self, forward: Forward) -> None:
        """Called before the first layer. May refuse the call."""


class Observer(Client, ABC):
    """A client that reads records. In each forward call the tap calls `begin`, `observe` at each of its sublayers,
    and then `complete` once the checks have passed, or `abandon` if they failed or some layers did not run.
    """

    # Whether the record's q, k, v and x must receive the gradients of a later backward pass.
    keeps_gradients = False
    # Whether the record must hold the heads' results.
    keeps_z = False
    # Others are shown packed rows as a padded batch, with one document in each row.
    takes_packed_rows = False
    # Whether it shows nobody a record before `complete`, and there heeds `Forward.no_transport`. Others make each
    # layer wait for its checks.
    takes_late_checks = False
    # Whether it only adds up rows, so that it may be shown many decoding steps as one call, or the host's own pattern.
    streams = False
    # Whether to end the forward call once this stack's chosen layers have run.
    stops_after: nn.Module | None = None

    def observe(
        self, forward: Forward, sublayer: Sublayer, call: AttentionCall, edits: tuple[str, ...]
    ) -> None:
        raise NotImplementedError

    def observe_layers(
        self, forward: Forward, layers: Sequence[tuple[Sublayer, AttentionCall]], edits: tuple[str, ...]
    ) -> None:
        """All those that have left the queue together. One that can take them in one go overrides this instead."""
        for sublayer, call in layers:
            self.observe(forward, sublayer, call, edits)

    @abstractmethod
    def complete(self, forward: Forward) -> None:
        """All of this observer's layers in the stack have run."""

    def can_join(self, step: Tokens, following: Tokens) -> bool:
        """Whether two decoding steps may be shown to it as one call."""
        return True

    def outlives(self, error: HeadwalkError) -> bool:
        """Whether it takes a failed check on itself, so that the model's call goes on without it."""
        return False

    def abandon(self, forward: Forward, missing: list[int]) -> None:
        """The call ended early, before the layers in `missing`."""


class Editor(Client, ABC):
    """A client that changes the run. In each forward call the tap calls `begin`, then `edits` at each sublayer."""

    @abstractmethod
    def edits(self, forward: Forward, sublayer: Sublayer) -> list[LayerEdit]: ...

    @abstractmethod
    def describe(self) -> tuple[str, ...]: ...
