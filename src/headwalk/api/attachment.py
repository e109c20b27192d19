"""The life of a `with` block: attach on entry, and leave no trace on exit."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TypeVar

from headwalk.errors import InputError
from headwalk.hosts import Host
from headwalk.hosts.unmeasured import NO_SOFTMAX
from headwalk.run.omissions import listed, stray_calls
from headwalk.signals import Guarded
from headwalk.tap import Client
from headwalk.tap.threads import current_scope

B = TypeVar("B", bound="Attachment")


class Attachment(Guarded):
    """A `with` block. While it is open, its one client is attached to the model, for the thread that opened it."""

    def __init__(self, host: Host, client: Client) -> None:
        super().__init__(self._attached)
        self._host, self._client, self._is_open = host, client, False

    def __enter__(self: B) -> B:
        if self._is_open:
            raise InputError(
                "This block is already open. Make a new one to nest it or to use another thread."
            )
        return super().__enter__()

    @contextmanager
    def _attached(self) -> Iterator[None]:
        self._client.scope, self._is_open = current_scope(), True
        try:
            with self._host.attached(self._client):
                yield
        finally:
            self._is_open = False


def never_ran(unfinished_layers: list[int], host: Host, client: Client) -> InputError:
    if unfinished_layers:
        return InputError(
            f"No forward call in the block reached layers {unfinished_layers}: it was stopped early or it failed. "
            "Pass layers= to choose the ones that run."
        )
    if client.strays:
        return InputError(stray_calls(client))
    others = [name for name, reason in host.unmeasured.items() if reason != NO_SOFTMAX]
    return InputError(
        "The model never ran inside the block. Call it as model(...) between entering and leaving the `with`, "
        "in the same thread."
        + f" To measure {listed(others)}, pass that part in place of the model."
        * bool(others)
    )
