"""The two kinds of `with` block, as a tap sees them."""

from abc import ABC, abstractmethod

from torch import nn

from headwalk.errors import warn
from headwalk.hosts.forward import Forward
from headwalk.hosts.hooks import current_scope
from headwalk.hosts.site import Site
from headwalk.record import AttentionCall
from headwalk.record.edit_step import EditStep


class ForwardStopped(Exception):
    """Ends a forward call whose remaining layers nobody needs."""


class Client:
    """A `with` block. It acts on its own sites, in the thread that opened it."""

    def __init__(self, sites: list[Site]) -> None:
        self.sites = {site.module: site for site in sites}
        self.scope = current_scope()
        self.missed_other_thread = False

    def note(self, message: str) -> None:
        warn(message)

    def begin(self, forward: Forward) -> None:
        """Called before the first layer. May refuse the call."""


class Observer(Client, ABC):
    needs_weights = True
    # Whether the record's q, k, v and x must receive the gradients of a later backward pass.
    keeps_gradients = False
    # Others are shown packed rows as a padded batch, with one document in each row.
    takes_packed_rows = False
    # Whether to end the forward call once this stack's chosen layers have run.
    stops_after: nn.Module | None = None

    @abstractmethod
    def observe(self, forward: Forward, site: Site, call: AttentionCall, edits: tuple[str, ...]) -> None: ...

    @abstractmethod
    def complete(self, forward: Forward) -> None:
        """All of this observer's layers in the stack have run."""

    def abandon(self, forward: Forward, missing: list[int]) -> None:
        """The call ended early, before the layers in `missing`."""


class Editor(Client, ABC):
    @abstractmethod
    def steps(self, forward: Forward, site: Site) -> list[EditStep]: ...

    @abstractmethod
    def describe(self) -> tuple[str, ...]: ...
